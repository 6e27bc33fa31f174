"""Running tallies over all items. Apart from the items' names, their size depends only on `max_listed`."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from whynan.arrays.leaves import Keys
from whynan.commands.scan.examine import SMALLEST_CONSTANT, FieldSummary, ItemSummary, constant_value

K = TypeVar("K", bound=Hashable)

MOST_FIELDS = 4096
BUCKETS_PER_OCTAVE = 2
_MOST_GROUPS = 64
_MOST_NAMES = 2_000_000


@dataclass(slots=True)
class Tally:
    """How many items had something, and what was seen in the first few, by position."""

    count: int = 0
    seen: dict[int, str] = field(default_factory=dict)
    _latest: int = -1

    def add(self, position: int, detail: str, most: int) -> None:
        if position != self._latest:
            self._latest = position
            self.count += 1
            if len(self.seen) < most:
                self.seen[position] = detail


@dataclass(slots=True)
class Groups(Generic[K]):
    """Items grouped by some property. Once there are many groups, new ones are lumped together under None."""

    tallies: dict[K | None, Tally] = field(default_factory=dict)

    def add(self, key: K, position: int, detail: str, most: int) -> None:
        has_room = key in self.tallies or len(self.tallies) < _MOST_GROUPS
        self.tallies.setdefault(key if has_room else None, Tally()).add(position, detail, most)

    @property
    def count(self) -> int:
        return sum(tally.count for tally in self.tallies.values())


@dataclass(slots=True)
class FieldTallies:
    """The tallies of one field over all items."""

    name: str
    family: str
    count: int = 0
    is_integral: bool = True
    only_zeros_and_ones: bool = True
    # Has two axes longer than 1 in some item.
    is_image: bool = False
    largest_size: int = 0
    non_finite: Tally = field(default_factory=Tally)
    beyond_float16: Tally = field(default_factory=Tally)
    no_elements: Tally = field(default_factory=Tally)
    zeros: Tally = field(default_factory=Tally)
    ones: Tally = field(default_factory=Tally)
    other_constants: Tally = field(default_factory=Tally)
    flat_channel: Tally = field(default_factory=Tally)
    # By the logarithm of the largest magnitude.
    peaks: dict[int, Tally] = field(default_factory=dict)
    shapes: Groups[tuple[int, ...]] = field(default_factory=Groups)
    ranks: Groups[int] = field(default_factory=Groups)
    # The sizes of each axis, by rank and axis.
    sizes: dict[tuple[int, int], Groups[int]] = field(default_factory=dict)
    dtypes: Groups[str] = field(default_factory=Groups)

    def add(self, position: int, summary: FieldSummary, most: int, compare: bool) -> None:
        """`compare` is false where these tallies pool unrelated fields, so that only their own faults count."""
        measures = summary.measures
        is_image = sum(size > 1 for size in measures.shape) >= 2
        self.count += 1
        if measures.non_finite:
            self.non_finite.add(position, f"{measures.non_finite_words()}: {summary.where}", most)
        # Large integers are nearly always ids. A 16-bit image is the one kind that gets cast to float.
        if measures.beyond_float16 and (not measures.is_integral or (is_image and measures.dtype == "uint16")):
            detail = f"{measures.beyond_float16:,} of {measures.size:,} values, up to {measures.peak:,.6g} in magnitude"
            self.beyond_float16.add(position, detail, most)
        if not compare:
            return
        self._add_shape(position, measures.shape, most)
        if not summary.from_python:
            self.dtypes.add(measures.dtype, position, f"dtype {measures.dtype}", most)
        if measures.size == 0:
            self.no_elements.add(position, f"shape {list(measures.shape)}", most)
            return
        self.is_image |= is_image
        self.is_integral &= measures.is_integral
        self.largest_size = max(self.largest_size, measures.size)
        if (value := constant_value(measures)) is not None:
            tally = self.zeros if value == 0 else self.ones if value == 1 else self.other_constants
            tally.add(position, f"all {measures.size:,} values are {value + 0.0:.6g}", most)
            return
        self.only_zeros_and_ones &= measures.only_zeros_and_ones
        if summary.flat_channel is not None:
            channel, value = summary.flat_channel
            self.flat_channel.add(position, f"index {channel} of axis 0 is all {value + 0.0:.6g}", most)
        if measures.peak:
            bucket = round(math.log2(measures.peak) * BUCKETS_PER_OCTAVE)
            self.peaks.setdefault(bucket, Tally()).add(position, f"largest magnitude {measures.peak:.4g}", most)

    def _add_shape(self, position: int, shape: tuple[int, ...], most: int) -> None:
        detail = f"shape {list(shape)}"
        self.shapes.add(shape, position, detail, most)
        self.ranks.add(len(shape), position, detail, most)
        for axis, size in enumerate(shape):
            self.sizes.setdefault((len(shape), axis), Groups()).add(size, position, detail, most)

    @property
    def is_codes(self) -> bool:
        """Whether it is a vector of ids, labels or flags."""
        return not self.is_image and (self.is_integral or self.only_zeros_and_ones)

    @property
    def is_tiny(self) -> bool:
        return self.largest_size < SMALLEST_CONSTANT


@dataclass(slots=True)
class ScanTallies:
    """The tallies of a whole scan."""

    max_listed: int
    ignored: frozenset[str]
    scanned: int = 0
    # Each of these is by family: "item" for a dataset, a pattern of file names for a folder.
    family_sizes: dict[str, int] = field(default_factory=dict)
    load_errors: dict[str, Tally] = field(default_factory=dict)
    layouts: dict[str, Groups[frozenset[str]]] = field(default_factory=dict)
    fields: dict[str, FieldTallies] = field(default_factory=dict)
    # By field: the items in which it went unread, or why it has no numbers to check.
    unread: dict[str, Tally] = field(default_factory=dict)
    without_numbers: dict[str, str] = field(default_factory=dict)
    # What the first file with anything to say about its NaNs said.
    file_notes: tuple[int, tuple[str, ...]] | None = None
    ignored_fields: set[str] = field(default_factory=set)
    has_too_many_fields: bool = False
    # By position. Whether an item is listed is known only at the end, so all are kept, up to a bound.
    names: dict[int, str] = field(default_factory=dict)

    def add(self, family: str, item: ItemSummary) -> None:
        position = self.scanned
        self.scanned += 1
        self.family_sizes[family] = self.family_sizes.get(family, 0) + 1
        if item.name and len(self.names) < _MOST_NAMES:
            self.names[position] = item.name
        if item.error:
            self.load_errors.setdefault(family, Tally()).add(position, item.error, self.max_listed)
            return
        names = set()
        for summary in item.fields:
            name = _field_name(family, summary.keys)
            if self._ignores(family, summary.keys):
                continue
            if name not in self.fields and len(self.fields) >= MOST_FIELDS:
                self.has_too_many_fields = True
                self._field(f"{family}[...]", family).add(position, summary, self.max_listed, compare=False)
            else:
                names.add(name)
                self._field(name, family).add(position, summary, self.max_listed, compare=not summary.is_partly_read)
        for keys, problem in item.unread:
            if not self._ignores(family, keys):
                name = _field_name(family, keys)
                # The item does not lack this field.
                names.add(name)
                has_room = name in self.unread or len(self.unread) < MOST_FIELDS
                self.unread.setdefault(name if has_room else f"{family}[...]", Tally()).add(position, problem, 1)
        self.layouts.setdefault(family, Groups()).add(frozenset(names), position, "other fields", self.max_listed)
        for keys, problem in item.without_numbers:
            if not self._ignores(family, keys) and len(self.without_numbers) < MOST_FIELDS:
                self.without_numbers.setdefault(_field_name(family, keys), problem)
        if item.notes and self.file_notes is None:
            self.file_notes = position, item.notes

    def _ignores(self, family: str, keys: Keys) -> bool:
        """Whether the caller left out this field or one that holds it. Each name that is used is remembered."""
        if not self.ignored:
            return False
        holders = [keys[:length] for length in range(1, len(keys))]
        names = self.ignored.intersection(_field_name(family, each) for each in (*holders, keys))
        self.ignored_fields |= names
        return bool(names)

    def _field(self, name: str, family: str) -> FieldTallies:
        if name not in self.fields:
            self.fields[name] = FieldTallies(name, family)
        return self.fields[name]


def _field_name(family: str, keys: Keys) -> str:
    return family + "".join(f"[{key}]" if isinstance(key, int) else f'["{key}"]' for key in keys)
