"""The page's charts, as inline SVG.

Positions are percentages and only the curves are stretched, so a chart fills any width while its text keeps its size.
Colours come from the page's style sheet, by class.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from markupsafe import Markup

from whynan.records import Peak
from whynan.report.page_text import compact_number

Point = tuple[int, float]
Grid = Sequence[Sequence[float]]

# Heights in pixels. Values that are not finite have a lane of their own above the plot.
_LANE, _TOP, _BOTTOM, _HEIGHT = 27, 46, 146, 170
# In percent of the width: the ends of a curve, and where a peak's bar reaches the dtype's limit.
_LEFT, _RIGHT, _LIMIT_AT = 2.0, 98.0, 86.0
# In pixels: the side of a heat map's cell, and the height that a tick's label needs.
_CELL, _TICK_ROOM = 12, 18
_MOST_DOTS, _MOST_CELLS = 40, 64
# Magnitudes that span more than this ratio get a log scale.
_WIDE_RATIO = 100
# A series that varies by less is drawn flat, or its rounding noise would fill the chart.
_NOISE = 1e-4


@dataclass(frozen=True, slots=True)
class Scale:
    """The vertical axis of a curve."""

    name: str
    transform: Callable[[float], float]
    low: float
    high: float
    ticks: Sequence[float]

    def height(self, value: float) -> float:
        span = self.transform(self.high) - self.transform(self.low)
        share = (self.transform(value) - self.transform(self.low)) / span if span else 0.5
        return _BOTTOM - share * (_BOTTOM - _TOP)


def scale_for(values: Sequence[float]) -> Scale:
    """A scale for finite values: logarithmic when a linear one would flatten most of them."""
    low, high = min(values, default=0.0), max(values, default=0.0)
    if math.isclose(low, high, rel_tol=_NOISE):
        return Scale("", lambda _: 0.0, low, high, [high] if values else [])
    sizes = sorted(abs(value) for value in values if value)
    # Around zero the smallest size is an accident, so signed values are judged by the median.
    if sizes[-1] / _WIDE_RATIO <= (sizes[0] if low > 0 else sizes[len(sizes) // 2]):
        # Halved, so that the span of values near the ends of float64 stays finite.
        return Scale("", lambda value: value / 2, low, high, [low, high, low / 2 + high / 2])
    if low > 0:
        first, last = math.ceil(math.log10(low)), math.floor(math.log10(high))
        powers = [10.0**power for power in range(first, last + 1, max(1, (last - first) // 4))]
        return Scale("log scale", math.log10, low, high, [low, high, *powers])
    floor = math.log10(sizes[0]) - 1

    def signed_log(value: float) -> float:
        return math.copysign(math.log10(abs(value)) - floor, value) if value else 0.0

    inner = [value for value in (0.0, sorted(values)[len(values) // 2]) if low < value < high]
    return Scale("signed log scale", signed_log, low, high, [low, high, *inner])


def curve(points: Sequence[Point], scale: Scale, steps: tuple[int, int], marks: dict[str, int], label: str) -> Markup:
    """One series over the range `steps`, with a cross for each value that is not finite and a line at each mark."""
    first, last = steps

    def across(step: int) -> float:
        return _LEFT + (_RIGHT - _LEFT) * ((step - first) / (last - first) if last > first else 0.5)

    fault_at, marked = across(next(iter(marks.values()))), sorted(marks.items(), key=lambda mark: mark[1])
    words = ", ".join(f"{name} at step {step}" for name, step in marked)
    parts = [
        *_axis(scale),
        *(_tag("line", class_="fault", x1=_at(across(n)), x2=_at(across(n)), y1=16, y2=_BOTTOM + 6) for _, n in marked),
        _tag("text", words, class_="alarm", x=_at(fault_at), y=11, **_anchor(fault_at)),
        *_line([(across(step), scale.height(value) if math.isfinite(value) else None) for step, value in points]),
        *_crosses([(across(step), value) for step, value in points if not math.isfinite(value)]),
    ]
    for step in sorted({first, (first + last) // 2, last}):
        parts.append(_tag("text", str(step), x=_at(across(step)), y=_HEIGHT - 4, **_anchor(across(step))))
    return _tag("svg", Markup().join(parts), class_="curve", height=_HEIGHT, role="img", aria_label=label)


def peak_bar(peak: Peak) -> Markup:
    """A bar on a log scale from 1 to the dtype's limit. An overflow goes on past the limit in stripes."""
    share = math.log(peak.largest) / math.log(peak.limit) if peak.largest > 1 and 1 < peak.limit < math.inf else 0.0
    end = max(0.6, min(100.0, share * _LIMIT_AT))
    parts = [_tag("rect", class_="track", y=4, height=12, width=_at(_LIMIT_AT))]
    if peak.overflowed:
        parts.append(_tag("rect", class_="striped", y=4, height=12, width="100%"))
    parts.append(_tag("rect", class_="bar over" if peak.overflowed else "bar", y=4, height=12, width=_at(end)))
    parts.append(_tag("line", class_="limit", x1=_at(_LIMIT_AT), x2=_at(_LIMIT_AT), y1=0, y2=20))
    return _tag("svg", Markup().join(parts), class_="peak", height=20, aria_hidden="true")


def share_bar(share: float) -> Markup:
    track = _tag("rect", class_="track", y=4, height=12, width="100%")
    bar = _tag("rect", class_="bar", y=4, height=12, width=_at(100 * min(share, 1.0) if share > 0 else 0.0))
    return _tag("svg", track + bar, class_="peak", height=20, aria_hidden="true")


def heat_map(grid: Grid, label: str, lengths: tuple[int, ...]) -> Markup:
    """A square in each cell that holds bad elements, larger for a larger share, so that colour is not needed."""
    rows = [row[:_MOST_CELLS] for row in grid[:_MOST_CELLS]]
    width, height = _CELL * max(map(len, rows), default=0), _CELL * len(rows)
    # Against the densest cell, so that one bad sample in a large batch still shows its shape.
    densest = max((min(share, 1.0) for row in rows for share in row if share > 0), default=1.0)
    clean, bad = [], []
    for down, row in enumerate(rows):
        for across, share in enumerate(row):
            clean.append(_square(across, down, _CELL - 1))
            if share > 0:
                bad.append(_square(across, down, 3.5 + (_CELL - 4.5) * math.sqrt(min(share, 1.0) / densest)))
    paths = _tag("path", class_="track", d="".join(clean)) + _tag("path", class_="over", d="".join(bad))
    zoom = min(2.5, 400 / max(width, 2 * height, 1))
    size = {"width": round(width * zoom), "height": round(height * zoom), "viewBox": f"0 0 {width} {height}"}
    # The first and last index of each axis, at a size that the zoom leaves readable.
    index = functools.partial(_tag, "text", class_="index", font_size=f"{11 / zoom:.3g}")
    gap, line = 4 / zoom, 9 / zoom
    paths += index("0", x=0, y=-gap) + index(f"{lengths[1] - 1}", x=width, y=-gap, text_anchor="end")
    if lengths[0] > 1:
        paths += index("0", x=-gap, y=line, text_anchor="end")
        paths += index(f"{lengths[0] - 1}", x=-gap, y=height, text_anchor="end")
    return _tag("svg", paths, class_="map", role="img", aria_label=label, **size)


def _square(across: int, down: int, side: float) -> str:
    inset = (_CELL - side) / 2
    return f"M{across * _CELL + inset:.4g} {down * _CELL + inset:.4g}h{side:.3g}v{side:.3g}h-{side:.3g}z"


def _axis(scale: Scale) -> Iterator[Markup]:
    # Enough digits to tell the ticks of a nearly flat series apart.
    digits = next(
        (n for n in range(3, 7) if len({compact_number(tick, n) for tick in scale.ticks}) == len(set(scale.ticks))), 3
    )
    taken: list[float] = []
    for tick in scale.ticks:
        height = scale.height(tick)
        if all(abs(height - other) >= _TICK_ROOM for other in taken):
            taken.append(height)
            yield _tag("line", class_="grid", x1=0, x2="100%", y1=height, y2=height)
            yield _tag("text", compact_number(tick, digits), x=-6, y=height + 4, text_anchor="end")


def _line(positions: list[tuple[float, float | None]]) -> Iterator[Markup]:
    """The line breaks at a value that is not finite. A point with no neighbour needs a dot to be seen at all."""
    heights = [None, *(height for _, height in positions), None]
    moves, dots = [], []
    for (across, height), before, after in zip(positions, heights, heights[2:], strict=False):
        if height is not None:
            moves.append(f"{'M' if before is None else 'L'}{across:.2f} {height:.1f}")
            if len(positions) <= _MOST_DOTS or (before is None and after is None):
                dots.append(_tag("circle", class_="bar", cx=_at(across), cy=height, r=2.2))
    path = _tag("path", class_="line", d="".join(moves))
    yield _tag("svg", path, viewBox=f"0 0 100 {_HEIGHT}", preserveAspectRatio="none")
    yield from dots


def _crosses(bad: list[tuple[float, float]]) -> Iterator[Markup]:
    if bad:
        names = {compact_number(abs(value)) for _, value in bad}
        yield _tag("text", "/".join(sorted(names, reverse=True)), class_="alarm", x=-6, y=_LANE + 4, text_anchor="end")
    # Crosses closer than this would only blur into each other.
    for across in {round(across / 2): across for across, _ in bad}.values():
        yield _tag("svg", _tag("path", class_="cross", d="M-4-4l8 8m0-8l-8 8"), x=_at(across), y=_LANE)


def _anchor(across: float) -> dict[str, str]:
    return {"text_anchor": "start" if across < 30 else "end" if across > 70 else "middle"}


def _at(percentage: float) -> str:
    return f"{percentage:.2f}%"


def _tag(name: str, content: str = "", **attributes: object) -> Markup:
    written = Markup().join(
        Markup(' {}="{}"').format(
            key.rstrip("_").replace("_", "-"), round(value, 1) if isinstance(value, float) else value
        )
        for key, value in attributes.items()
    )
    return Markup("<{0}{1}>{2}</{0}>").format(name, written, content)
