"""Turn whatever the user named into a source of items."""

from __future__ import annotations

import os
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

from whynan.arrays import tables
from whynan.arrays.folders import list_folder
from whynan.arrays.leaves import Leaf, arrays_in
from whynan.arrays.tensor_files import read_tensors, reading, suffix_of
from whynan.commands.scan.user_code import as_usage_error, import_attribute, names_attribute
from whynan.errors import UsageError
from whynan.scanner import Index
from whynan.support.excerpts import printable
from whynan.support.numbers import plural

# Fewer files than this with one pattern of name are too few to compare with each other.
_SMALLEST_FAMILY = 4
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
            collated = list(arrays_in(self.collate([item]), ("collated",)))
            # What could not be read in the item, such as an encoded image, has now been read in its loaded form.
            if any(leaf.values is not None and not leaf.from_python for leaf in collated):
                found = [replace(leaf, may_hold_numbers=False) if leaf.is_unread else leaf for leaf in found]
            found += collated
        return found


@dataclass(frozen=True, slots=True, kw_only=True)
class Files:
    """A folder in which each readable file is one item. Only files of one family are compared with each other."""

    name: str
    folder: Path
    paths: list[str]
    families: list[str]
    # The files and folders that are no items although they may hold numbers, each with the reason.
    unread: tuple[tuple[str, str], ...] = ()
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


@dataclass(frozen=True, slots=True, kw_only=True)
class _Rows(Items):
    """A table in which each row is one item. `dataset` is the list of its columns."""

    def read(self, position: int) -> Iterable[Leaf]:
        return [leaf for column in self.dataset for leaf in column.leaves_in_row(position)]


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
    if names_attribute(text):
        return _open_object(import_attribute(text), text)
    if text.endswith(".py"):
        raise UsageError(f"say which dataset to scan, as in {printable(text)}:dataset")
    problem = "is not of a kind that whynan reads" if os.path.exists(text) else "does not exist"
    raise UsageError(f"{printable(text)} {problem}; give a folder, `module:attribute` or `file.py:attribute`")


def _open_table(path: Path) -> Items:
    with reading(path):
        table = tables.read_table(path)
    lengths = [len(column.values) for column in table.columns if column.values is not None]
    plain = [column.name for column in table.columns if column.values is None]
    notes = (f"These columns hold no numbers and were left out: {', '.join(plain)}.",) if plain else ()
    if not lengths:
        raise UsageError(" ".join((f"{printable(path)} has no column of numbers.", *map(printable, notes))))
    return _Rows(name=str(path), dataset=table.columns, length=lengths[0], notes=(*table.notes, *notes))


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
    listing = list_folder(folder)
    paths, left_out = listing.readable, listing.left_out
    kinds = [f"{count:,} {kind}" for kind, count in left_out.most_common(_KINDS_NAMED)]
    kinds += ["and other kinds"] * (len(left_out) > _KINDS_NAMED)
    notes = [f"{plural(left_out.total(), 'file')} left out: {'; '.join(kinds)}."] if left_out else []
    notes += [f"{plural(listing.hidden_folders, 'hidden folder')} left out."] if listing.hidden_folders else []
    if not paths:
        reasons = [f"{path} {reason}." for path, reason in listing.unread[:1]] + notes
        raise UsageError(
            " ".join((f"{printable(folder)} holds no file that can be scanned.", *map(printable, reasons)))
        )
    return Files(
        name=str(folder),
        folder=folder,
        paths=paths,
        families=_families(paths),
        unread=tuple(listing.unread),
        notes=tuple(notes),
    )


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
