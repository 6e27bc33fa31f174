"""Turn whatever the user named into a source of items."""

from __future__ import annotations

import functools
import os
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from whynan.arrays import checkpoints, tables
from whynan.arrays.tensor_files import read_tensors, reading, suffix_of
from whynan.arrays.tensor_values import Leaf, arrays_in
from whynan.arrays.unreadable import missing_extra
from whynan.errors import UsageError
from whynan.support.excerpts import printable
from whynan.support.numbers import plural
from whynan.tools.scanner.results import Index
from whynan.tools.scanner.user_code import as_usage_error, import_attribute

# Fewer files than this with one pattern of name are too few to compare with each other.
_SMALLEST_FAMILY = 4
# In a folder, a .bin may as well hold raw tokens, and an index only repeats the shards beside it.
_ONLY_IF_NAMED = (".bin", checkpoints.INDEX_SUFFIX)
_KINDS_NAMED = 8
_EXPECTED = "a Dataset, a DataLoader, a function that returns one, or a folder"


@dataclass(frozen=True, slots=True, kw_only=True)
class Items:
    """A dataset. `length` is None for a stream, which can only be read in order."""

    name: str
    dataset: Any
    length: int | None
    # A loader's own collate function, and whether the loader stacks items with the default one instead.
    collate: Callable[[list[Any]], Any] | None = None
    is_stacked: bool = False
    notes: tuple[str, ...] = ()

    def index(self, position: int) -> Index:
        return position

    def family(self, position: int) -> str:
        return "item"

    def read(self, position: int) -> Iterable[Leaf]:
        return self.unpack(self.dataset[position])

    def unpack(self, item: object) -> Iterable[Leaf]:
        if item is None:
            raise ValueError("the item is None")
        found = list(arrays_in(item))
        # Some loaders hand paths or text to the collate function, which does all the loading.
        if self.collate is not None and all(leaf.problem or leaf.from_python for leaf in found):
            found += arrays_in(self.collate([item]), ("collated",))
        return found


@dataclass(frozen=True, slots=True, kw_only=True)
class Files:
    """A folder in which each readable file is one item. Only files of one family are compared with each other."""

    name: str
    folder: Path
    paths: list[str]
    families: list[str]
    notes: tuple[str, ...] = ()

    @property
    def length(self) -> int:
        return len(self.paths)

    def index(self, position: int) -> Index:
        return self.paths[position]

    def family(self, position: int) -> str:
        return self.families[position]

    def read(self, position: int) -> Iterator[Leaf]:
        return read_tensors(self.folder / self.paths[position])


@dataclass(frozen=True, slots=True)
class _Rows:
    columns: dict[str, Any]

    def __getitem__(self, position: int) -> dict[str, Any]:
        return {name: column[position] for name, column in self.columns.items()}


Source = Items | Files


def open_source(source: object) -> Source:
    if not isinstance(source, str | os.PathLike):
        return _open_object(source, getattr(source, "__name__", type(source).__name__))
    text = os.fsdecode(source)
    if os.path.isdir(text):
        return _open_folder(Path(text))
    if os.path.isfile(text) and suffix_of(text) in tables.TABLE_SUFFIXES:
        return _open_table(Path(text))
    if os.path.isfile(text) and suffix_of(text):
        path = Path(text)
        return Files(name=text, folder=path.parent, paths=[path.name], families=[path.name])
    if re.fullmatch(r".+:\w+(\.\w+)*", text):
        return _open_object(import_attribute(text), text)
    if text.endswith(".py"):
        raise UsageError(f"say which dataset to scan, as in {printable(text)}:dataset")
    problem = "is not of a kind that whynan reads" if os.path.exists(text) else "does not exist"
    raise UsageError(f"{printable(text)} {problem}; give a folder, `module:attribute` or `file.py:attribute`")


def _open_table(path: Path) -> Items:
    with reading(path):
        numbers, others = tables.columns_of(path)
    plain = [name for name, reason in others.items() if reason == tables.NO_NUMBERS]
    notes = tuple(f"The column {name} was left out: it {why}." for name, why in others.items() if name not in plain)
    notes += (f"These columns hold no numbers and were left out: {', '.join(plain)}.",) if plain else ()
    if not numbers:
        raise UsageError(" ".join((f"{printable(path)} has no column of numbers.", *map(printable, notes[:1]))))
    length = max(map(len, numbers.values()), default=0)
    return Items(name=str(path), dataset=_Rows(numbers), length=length, notes=notes)


def _open_object(value: Any, name: str) -> Source:
    if isinstance(value, type) or (callable(value) and not _has_items(value)):
        with as_usage_error(f"calling {printable(name)} with no arguments"):
            value = value()
    if isinstance(value, str | os.PathLike) and os.path.isdir(value):
        return _open_folder(Path(value))
    data = sys.modules.get("torch.utils.data")
    collate, is_stacked = None, False
    if data is not None and isinstance(value, data.DataLoader):
        if value.batch_sampler is not None and value.collate_fn is not data.default_collate:
            collate = value.collate_fn
        else:
            is_stacked = (getattr(value.batch_sampler, "batch_size", None) or 1) > 1
        value = value.dataset
    if isinstance(value, Mapping | str | bytes) or not _has_items(value):
        raise UsageError(f"{printable(name)} is of type {type(value).__name__}; give {_EXPECTED}")
    # Such as (train, valid, test). Only the start is looked at, since a list may itself be a large dataset.
    parts = value[:8] if isinstance(value, tuple | list) else ()
    if data is not None and any(isinstance(part, data.Dataset | data.DataLoader) for part in parts):
        raise UsageError(f"{printable(name)} holds several datasets; scan one at a time")
    # An IterableDataset inherits a `__getitem__` that only raises.
    is_stream = data is not None and isinstance(value, data.IterableDataset)
    length = None
    if not is_stream and hasattr(value, "__getitem__") and hasattr(value, "__len__"):
        with as_usage_error(f"len({printable(name)})"):
            length = len(value)
    elif not isinstance(value, Iterable):
        raise UsageError(f"{printable(name)} has neither `__len__` nor `__iter__`, so its items cannot be listed")
    return Items(name=name, dataset=value, length=length, collate=collate, is_stacked=is_stacked)


def _has_items(value: object) -> bool:
    return hasattr(value, "__getitem__") or hasattr(value, "__iter__")


def _open_folder(folder: Path) -> Files:
    paths: list[str] = []
    refused: list[OSError] = []
    visited, left_out, hidden = set(), Counter[str](), 0
    needs = functools.cache(missing_extra)
    for parent, children, names in os.walk(folder, onerror=refused.append, followlinks=True):
        # Datasets are often put together from links, and a link can point back up.
        if (real := os.path.realpath(parent)) in visited:
            children.clear()
            continue
        visited.add(real)
        hidden += sum(child.startswith(".") for child in children)
        children[:] = sorted(child for child in children if not child.startswith("."))
        inside = Path(parent).relative_to(folder)
        for name in names:
            if kind := _why_left_out(name, needs):
                left_out[kind] += 1
            else:
                paths.append((inside / name).as_posix())
    notes = [f"{len(refused):,} folders could not be listed, such as: {refused[0]}"] if refused else []
    kinds = [f"{count:,} {kind}" for kind, count in left_out.most_common(_KINDS_NAMED)]
    kinds += ["and other kinds"] * (len(left_out) > _KINDS_NAMED)
    notes += [f"{plural(left_out.total(), 'file')} left out: {'; '.join(kinds)}."] if left_out else []
    notes += [f"{plural(hidden, 'hidden folder')} left out."] if hidden else []
    if not paths:
        raise UsageError(" ".join((f"{printable(folder)} holds no file that can be scanned.", *map(printable, notes))))
    paths.sort()
    return Files(name=str(folder), folder=folder, paths=paths, families=_families(paths), notes=tuple(notes))


def _why_left_out(name: str, needs: Callable[[str], str]) -> str:
    """The kind of file that it is counted as. Empty for one that is read."""
    suffix = suffix_of(name)
    if name.startswith(".") and name != checkpoints.DISTRIBUTED_METADATA:
        return "hidden"
    if name.endswith(".distcp"):
        return ".distcp (read through their .metadata)"
    if suffix is None:
        return os.path.splitext(name)[1].lower() or "without a suffix"
    if suffix in _ONLY_IF_NAMED:
        return f"{suffix} (read only if you name the file)"
    return f"{suffix} (to read them: {needs(suffix)})" if needs(suffix) else ""


def _families(paths: list[str]) -> list[str]:
    """Group `case_01/mask.npy` with `case_02/mask.npy`, and apart from `case_01/image.npy`."""
    patterns = [sys.intern(re.sub(r"\d+", "*", path)) for path in paths]
    counts = Counter(patterns)
    common = defaultdict(list)
    for pattern, count in counts.items():
        if count >= _SMALLEST_FAMILY:
            common[_whole_folder(pattern)].append(pattern)
    family = {}
    for pattern, count in counts.items():
        siblings = common[_whole_folder(pattern)]
        if count >= _SMALLEST_FAMILY:
            family[pattern] = pattern
        else:
            family[pattern] = siblings[0] if len(siblings) == 1 else _whole_folder(pattern)
    # A family that took in other names is called after its folder.
    for pattern, chosen in list(family.items()):
        if chosen != pattern:
            family[pattern] = family[chosen] = _whole_folder(pattern)
    return [family[pattern] for pattern in patterns]


def _whole_folder(pattern: str) -> str:
    path = PurePosixPath(pattern)
    return str(path.with_name(f"*{path.suffix}"))
