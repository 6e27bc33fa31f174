"""Say where the bad elements of a tensor lie.

The words name a region, one clause for each axis. The region holds every bad element, and each index it names
holds at least one. Unless the words end in "(n of those m elements)", everything in the region is bad.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from whynan.records import Pattern

Mask = NDArray[np.bool_]

# The most rows and columns of cells in a report's maps.
_GRID = (16, 32)
_MOST_LISTED = 4
# In elements: NumPy's reductions are slow along an axis this short, and per-cell counts below a row this long.
_SHORT_AXIS, _LONG_ROW = 8, 4096


@dataclass(frozen=True, slots=True)
class _Axis:
    """What to call the positions along one axis."""

    one: str
    many: str
    suffix: str = ""
    first: str = "first"
    last: str = "last"


_SAMPLES = _Axis("sample", "samples")
_CHANNELS = _Axis("channel", "channels")
_ELEMENTS = _Axis("element", "elements")
_ROWS = _Axis("row", "rows", first="top", last="bottom")
_COLUMNS = _Axis("column", "columns")


def describe(bad: Mask, batch_axis: int | None = 0, most_cells: tuple[int, int] = _GRID) -> Pattern:
    """Describe a boolean mask of any rank. `batch_axis` counts samples; None, or an axis it lacks, means none does."""
    bad = np.asarray(bad, dtype=bool, order="C")
    count = int(np.count_nonzero(bad))
    if count == 0:
        return Pattern(words="nowhere", shape=bad.shape)
    if bad.ndim == 0:
        return Pattern(words="the only element", bad=1)
    batch = batch_axis % bad.ndim if batch_axis is not None and -bad.ndim <= batch_axis < bad.ndim else None
    height, width = (1, *bad.shape)[-2:]
    return Pattern(
        words=_words(bad, count, batch),
        shape=bad.shape,
        bad=count,
        plane=_shares(bad.reshape(-1, height, width, 1), most_cells),
        by_sample=_shares(bad.reshape(1, *bad.shape[:2], -1), most_cells) if batch == 0 and bad.ndim >= 2 else (),
    )


def _words(bad: Mask, count: int, batch: int | None) -> str:
    if count == bad.size:
        return "the only element" if count == 1 else "every element"
    axes = [_name_axis(axis, bad.ndim, batch) for axis in range(bad.ndim)]
    has_plane = axes[-2:] == [_ROWS, _COLUMNS] and min(bad.shape[-2:]) > 1
    leading = bad.any(axis=(-2, -1)) if has_plane else bad
    clauses, region = [], 1
    for axis, hit in enumerate(_hits_by_axis(np.asarray(leading))):
        region *= int(np.count_nonzero(hit))
        if hit.size > 1:
            clauses.append(_clause(hit, axes[axis]))
    if has_plane:
        words, area = _plane_words(_fold(bad.reshape(-1, math.prod(bad.shape[-2:]))).reshape(bad.shape[-2:]))
        clauses.append(words)
        region *= area
    return ", ".join(clauses) + ("" if region == count else f" ({count:,} of those {region:,} elements)")


def _name_axis(axis: int, rank: int, batch: int | None) -> _Axis:
    if axis == batch:
        return _SAMPLES
    if rank == 1:
        return _ELEMENTS
    if axis == rank - 1:
        return _COLUMNS
    if axis == rank - 2:
        return _ROWS
    if axis == 1 and batch == 0:
        return _CHANNELS
    return _Axis("index", "indices", f" of axis {axis}")


def _hits_by_axis(bad: Mask) -> list[Mask]:
    """For each axis, which of its indices hold a bad element."""
    hits = []
    rest = bad.reshape(-1)
    for size in bad.shape:
        table = rest.reshape(size, -1)
        hits.append(_fold(table.T))
        rest = _fold(table)
    return hits


def _fold(table: Mask) -> Mask:
    """`table.any(axis=0)`. NumPy is many times slower when it loops over a very short axis innermost."""
    rows, columns = table.shape
    if rows <= _SHORT_AXIS:
        folded = table[0]
        for row in table[1:]:
            folded = folded | row
        return np.asarray(folded)
    if columns <= _SHORT_AXIS:
        return np.array([column.any() for column in table.T])
    return np.asarray(table.any(axis=0))


def _clause(hit: Mask, axis: _Axis) -> str:
    words = _which(hit, axis)
    return words if words.startswith(("every", "only")) else f"{words} only"


def _which(hit: Mask, axis: _Axis) -> str:
    """Name the true positions of a vector. It may be huge, so they are never all listed in memory."""
    count = int(np.count_nonzero(hit))
    first, last = _span(hit)
    if count == hit.size:
        return f"every {axis.one}{axis.suffix}"
    if count == last - first + 1:
        if first == 0 or last == hit.size - 1:
            end = axis.first if first == 0 else axis.last
            return f"{end} {axis.one}{axis.suffix}" if count == 1 else f"{end} {count:,} {axis.many}{axis.suffix}"
        if count == 1:
            return f"{axis.one} {first}{axis.suffix}"
        if count > 2:
            return f"{axis.many} {first} to {last}{axis.suffix}"
    if count <= _MOST_LISTED:
        return f"{axis.many} {_listed(hit)}{axis.suffix}"
    if hit.size - count <= _MOST_LISTED:
        return f"every {axis.one}{axis.suffix} but {axis.one if count == hit.size - 1 else axis.many} {_listed(~hit)}"
    stride, uneven = divmod(last - first, count - 1)
    if not uneven and hit[first : last + 1 : stride].all():
        return f"{axis.many} {first} to {last}{axis.suffix} in steps of {stride}"
    return f"only {count:,} of {hit.size:,} {axis.many}{axis.suffix} (from {first} to {last})"


def _span(hit: Mask) -> tuple[int, int]:
    return int(hit.argmax()), hit.size - 1 - int(hit[::-1].argmax())


def _listed(hit: Mask) -> str:
    *others, last = (str(index) for index in np.flatnonzero(hit))
    return f"{', '.join(others)} and {last}" if others else last


def _plane_words(footprint: Mask) -> tuple[str, int]:
    """Words for the last two axes, and how many positions they cover."""
    area = int(np.count_nonzero(footprint))
    rows, columns = _fold(footprint.T), _fold(footprint)
    if area < footprint.size and (shape := _triangle(footprint, area) or _lines(footprint, area)):
        return shape, area
    box = int(np.count_nonzero(rows)) * int(np.count_nonzero(columns))
    if box == footprint.size:
        return "every row and column", box
    return f"{_clause(rows, _ROWS)}, {_clause(columns, _COLUMNS)}", box


def _triangle(footprint: Mask, area: int) -> str | None:
    size = footprint.shape[0]
    if size != footprint.shape[1] or size < 3:
        return None
    if area == size and footprint.diagonal().all():
        return "the diagonal"
    for reach, gap in (("", 1), ("on and ", 0)):
        if area == (size - gap) * (size - gap + 1) // 2:
            for side, plane in (("above", footprint), ("below", footprint.T)):
                if all(plane[row, row + gap :].all() for row in range(size)):
                    return f"{reach}{side} the diagonal"
    return None


def _lines(footprint: Mask, area: int) -> str | None:
    """Words for a footprint of whole rows and columns, with at most one stub along an edge."""
    clean = ~footprint
    rows, columns = ~_fold(clean.T), ~_fold(clean)
    row_count, column_count = int(np.count_nonzero(rows)), int(np.count_nonzero(columns))
    if row_count == column_count == 0:
        return None
    height, width = footprint.shape
    left_over = area - (row_count * width + column_count * height - row_count * column_count)
    if not left_over and row_count == column_count == 2 and rows[[0, -1]].all() and columns[[0, -1]].all():
        return "the border"
    parts = [_which(rows, _ROWS)] if row_count else []
    if column_count == 1 and (columns[0] or columns[-1]):
        parts.append("the left edge" if columns[0] else "the right edge")
    elif column_count:
        parts.append(_which(columns, _COLUMNS))
    if left_over:
        stub = _stub(footprint, rows, columns, left_over)
        if stub is None:
            return None
        parts.append(stub)
    return " and ".join(parts)


def _stub(footprint: Mask, rows: Mask, columns: Mask, left_over: int) -> str | None:
    """Name a run from a corner, at most half an edge long, if it holds all that `rows` and `columns` leave over."""
    edges = (
        ("left edge", footprint[:, 0], rows, columns[0], ("head", "foot")),
        ("right edge", footprint[:, -1], rows, columns[-1], ("head", "foot")),
        ("top row", footprint[0], columns, rows[0], ("left end", "right end")),
        ("bottom row", footprint[-1], columns, rows[-1], ("left end", "right end")),
    )
    for name, edge, crossing, is_whole, ends in edges:
        if is_whole:
            continue
        for end, direction in zip(ends, (1, -1), strict=True):
            length = int(edge[::direction].argmin())
            if 2 * length <= edge.size and length - np.count_nonzero(crossing[::direction][:length]) == left_over:
                return f"the {end} of the {name}"
    return None


def _shares(bad: Mask, most_cells: tuple[int, int]) -> tuple[tuple[float, ...], ...]:
    """The share of bad elements in each cell of a grid laid over the middle two of four axes."""
    outer, height, width, inner = bad.shape
    columns = list(pairwise(_cell_edges(width, most_cells[1])))
    grid = []
    for top, bottom in pairwise(_cell_edges(height, most_cells[0])):
        band = bad[:, top:bottom]
        # Counting cell by cell needs no memory, but crawls when each cell is a short run in a long stride.
        if width * inner >= _LONG_ROW or width <= _SHORT_AXIS:
            counts = [int(np.count_nonzero(band[:, :, left:right])) for left, right in columns]
        else:
            per_column = band.sum(axis=(0, 1), dtype=np.int64).sum(axis=1)
            counts = [int(per_column[left:right].sum()) for left, right in columns]
        depth = outer * (bottom - top) * inner
        grid.append(tuple(n / (depth * (right - left)) for n, (left, right) in zip(counts, columns, strict=True)))
    return tuple(grid)


def _cell_edges(size: int, most: int) -> list[int]:
    cells = min(size, most)
    return [cell * size // cells for cell in range(cells + 1)]
