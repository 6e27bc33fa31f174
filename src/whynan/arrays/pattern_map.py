"""A pattern as a small map for the terminal, and the words for a map's axes, which the page uses too."""

from __future__ import annotations

import math
from itertools import zip_longest

from whynan.records import Pattern
from whynan.support.numbers import plural

# Along each side of a map. A grid in an untrusted report may have more.
MOST_CELLS = 64
_SHADES = "·░▒█"
_ASCII_SHADES = ".:+#"

Grid = tuple[tuple[float, ...], ...]


def draw(pattern: Pattern, ascii_only: bool = False) -> list[str]:
    """A line for each row of the grid, with the legend at their right. No lines when the words already say it all."""
    shape = pattern.shape
    if pattern.bad <= 1 or not shape:
        return []
    shades = _ASCII_SHADES if ascii_only else _SHADES
    views = []
    if len(shape) != 2 or not pattern.by_sample:
        views.append((pattern.plane, plane_axes(shape), (1, *shape)[-2:]))
    if len(shape) >= 2:
        views.append((pattern.by_sample, sample_axes(shape), shape[:2]))
    for grid, axes, lengths in views:
        lines = _shade(grid, shades)
        if len(set("".join(lines))) > 1:
            between = "".join(f"{shade} " for shade in shades[1:-1] if shade in "".join(lines))
            key = f"{shades[0]} none bad, {between and f'{between}fewer, '}{shades[-1]} densest"
            width = max(map(len, lines))
            legend = (axes if (len(lines), width) == lengths else f"{axes}, in {len(lines)} by {width} cells", key)
            return [f"{line:{width}}  {label}".rstrip() for line, label in zip_longest(lines, legend, fillvalue="")]
    return []


def plane_axes(shape: tuple[int, ...]) -> str:
    if len(shape) == 1:
        return f"{plural(shape[0], 'element')} across"
    return f"{plural(shape[-2], 'row')} down, {plural(shape[-1], 'column')} across"


def sample_axes(shape: tuple[int, ...]) -> str:
    return f"{plural(shape[0], 'sample')} down, {plural(shape[1], second_axis(shape))} across"


def second_axis(shape: tuple[int, ...]) -> str:
    return {2: "column", 3: "row"}.get(len(shape), "channel")


def _shade(grid: Grid, shades: str) -> list[str]:
    """Shade against the densest cell, so that one bad sample in a large batch still shows its shape."""
    rows = [[min(1.0, share) if share > 0 else 0.0 for share in row[:MOST_CELLS]] for row in grid[:MOST_CELLS]]
    densest = max((share for row in rows for share in row), default=0.0) or 1.0
    levels = len(shades) - 1
    return ["".join(shades[math.ceil(share / densest * levels)] for share in row) for row in rows]
