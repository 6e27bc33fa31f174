"""The name by which the owner of a dataset knows one of its items: a file, an id or a key.

A report, a scan and the list of skipped items all take it from here.
"""

from __future__ import annotations

import ast
import bisect
import functools
import os
import re
from collections.abc import Iterable, Mapping
from types import CodeType
from typing import Any

from whynan.source import scopes, syntax
from whynan.source.places import short_path

_NAMING_KEY = re.compile(r"(\w*_)?(u?u?ids?|keys?|(file_?)?names?|fnames?|files?|(file_?)?paths?|cases?|stems?)", re.I)
# These name something that many items share.
_SHARED_KEY = re.compile(
    r"label|class|categ|target|speaker|task|dataset|split|token|input|position|type|group|site", re.I
)
_LONGEST = 200


def name_of(dataset: Any, key: Any, item: Any = None, files: Iterable[str] = ()) -> str | None:
    """`item` is what the dataset gave for `key`, and `files` are those that it opened for that."""
    name = _listed(*_innermost(dataset, key)) or in_fields(item) or next(iter(files), None)
    return name and short_path(name)[:_LONGEST]


def in_fields(item: Any) -> str | None:
    """The first field that is called like a name; or in a plain tuple, the one string that is written like one."""
    item = item._asdict() if hasattr(item, "_asdict") else item
    if isinstance(item, Mapping):
        values = (value for key, value in item.items() if is_naming(key))
        return next(filter(None, map(_as_name, values)), None)
    texts = [_as_name(part) for part in item if isinstance(part, str | os.PathLike)] if type(item) is tuple else []
    return texts[0] if len(texts) == 1 and _looks_like_name(texts[0]) else None


def place_among_namesakes(item: Any, namesake: Any) -> str:
    """The named whole numbers in which it differs from another item of the same file, such as `day 122`."""
    own, other = (each._asdict() if hasattr(each, "_asdict") else each for each in (item, namesake))
    if not (isinstance(own, Mapping) and isinstance(other, Mapping)):
        return ""
    numbers = {key: value for key, value in own.items() if type(value) is int and not _SHARED_KEY.search(str(key))}
    differing = [key for key, value in numbers.items() if type(other.get(key)) is int and other[key] != value]
    return ", ".join(f"{key} {numbers[key]}" for key in differing)


def is_naming(key: object) -> bool:
    return isinstance(key, str) and bool(_NAMING_KEY.fullmatch(key)) and not _SHARED_KEY.search(key)


def _as_name(value: Any) -> str | None:
    if isinstance(value, str | os.PathLike):
        return os.fsdecode(value)
    is_whole_number = type(value) is int or ("int" in str(getattr(value, "dtype", "")) and not value.shape)
    return f"id {int(value)}" if is_whole_number else None


def _looks_like_name(text: str | None) -> bool:
    """As against a label or a sentence."""
    return text is not None and len(text.split()) == 1 and bool(re.search(r"\d|\.\w{2,5}$", text))


def _innermost(dataset: Any, key: Any) -> tuple[Any, Any]:
    """Through torch's subsets and concatenations."""
    while hasattr(key, "__index__"):
        kinds = {kind.__name__ for kind in type(dataset).__mro__}
        if "Subset" in kinds and hasattr(dataset, "indices"):
            dataset, key = dataset.dataset, dataset.indices[int(key)]
        elif "ConcatDataset" in kinds and hasattr(dataset, "cumulative_sizes"):
            part = bisect.bisect_right(dataset.cumulative_sizes, int(key))
            dataset, key = dataset.datasets[part], int(key) - [0, *dataset.cumulative_sizes][part]
        else:
            return dataset, int(key)
    return dataset, key


def _listed(dataset: Any, key: Any) -> str | None:
    """From a list of the dataset's own. That also serves for a file which native code reads, unseen."""
    code = getattr(getattr(type(dataset), "__getitem__", None), "__code__", None)
    for attribute in _looked_up_by_index(code) if code is not None and type(key) is int else ():
        entries = getattr(dataset, "__dict__", {}).get(attribute)
        is_list = isinstance(entries, list | tuple) or type(entries).__name__ == "ndarray"
        entry = entries[key] if is_list and 0 <= key < len(entries) else None  # type: ignore[arg-type, index]
        first = entry[0] if isinstance(entry, tuple | list) and entry else entry
        name = os.fsdecode(first) if isinstance(first, str | os.PathLike) else in_fields(entry)
        if name and not _SHARED_KEY.search(attribute) and (is_naming(attribute) or _looks_like_name(name)):
            return name
    return None


@functools.lru_cache(maxsize=64)
def _looked_up_by_index(code: CodeType) -> list[str]:
    """The attributes that `__getitem__` reads as `self.attribute[index]`, with the index as it was given."""
    if code.co_argcount != 2:
        return []
    (own, index), site = code.co_varnames[:2], (code, 0)
    functions = (node for node in ast.walk(syntax.tree_of(site)) if isinstance(node, ast.FunctionDef))
    bodies = [node for node in functions if node.name == code.co_name and node.lineno >= code.co_firstlineno]
    found = []
    for node in ast.walk(min(bodies, key=lambda node: node.lineno)) if bodies else ():
        if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Name) and node.slice.id == index:
            is_own = isinstance(node.value, ast.Attribute) and ast.unparse(node.value.value) == own
            if is_own and len(scopes.variable_of(site, node.slice).bindings) == 1:
                found.append(node)
    return [syntax.callee(node.value) for node in sorted(found, key=lambda node: (node.lineno, node.col_offset))]
