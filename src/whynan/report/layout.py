"""Draw the parts of a report as lines of a terminal: source with carets, tables of stops, fixes and paragraphs."""

from __future__ import annotations

import os
import re
import textwrap
from collections.abc import Iterator, Sequence

from rich.cells import cell_len
from rich.text import Text

from whynan.records import Birth, Place, Report, Stop
from whynan.report import outline
from whynan.support.excerpts import escape

BLANK = Text()
_SOURCE_INDENT = " " * 6
# The characters kept in front of the expression when its line is too long.
_LEAD_IN = 20
_COMMAND = re.compile(r"`whynan [^`]+`")


def paragraph(text: str, width: int, indent: str = "  ", later_indent: str = "  ", style: str = "") -> list[Text]:
    wrapper = textwrap.TextWrapper(width, indent, later_indent, break_on_hyphens=False, break_long_words=False)
    # A command stays on one line, so that it can be pasted. `clean` leaves no such character in a text.
    glued = _COMMAND.sub(lambda found: found[0].replace(" ", "\0"), clean(text))
    return [Text(line.replace("\0", " "), style) for line in wrapper.wrap(glued)]


def headline(report: Report) -> Text:
    return Text.assemble(("whynan: ", "bold"), (clean(outline.headline(report)), "bold red"))


def birth(place: Birth, width: int, with_operator: bool) -> list[Text]:
    name = outline.module_label(place.module, place.module_type, quote="")
    parts = (place.op, place.node and f"run by {place.node}") if with_operator else ()
    operator = "".join(f", {part}" for part in parts if part)
    title = Text.assemble("  ", (clean(outline.location(place)), "bold"), clean(f" in {name}" if name else ""))
    return [title + Text(clean(operator), "dim"), *source(place, width)] if place.file else []


def inside(library: Place, width: int) -> list[Text]:
    title = Text.assemble("  inside ", (clean(outline.location(library)), "bold"), clean(f", {library.function}"))
    return [title, *source(library, width)]


def inside_in_one_line(library: Place, width: int) -> Text:
    place = clean(f"{os.path.basename(library.file)}:{library.line}")
    code = shortened(one_line(library.expression or library.source), max(20, width - len(f"  inside {place}  ")))
    return Text.assemble("  inside ", (place, "bold"), f"  {code}")


def source(place: Place, width: int) -> Iterator[Text]:
    if place.source.strip():
        line, start, end = _fitted(place, width - len(_SOURCE_INDENT))
        carets = " " * cell_len(line[:start]) + "^" * max(1, cell_len(line[start:end]))
        yield Text(_SOURCE_INDENT + line)
        yield Text(_SOURCE_INDENT + carets, "bold red")


def stops(rows: Sequence[Stop], width: int) -> list[list[Text]]:
    """The lines for each stop, in columns that they all share."""
    shown = list(map(outline.shown_place, rows))
    places = [
        clean(outline.location(at) if at is stop else f"{os.path.basename(at.file)}:{at.line}")
        for at, stop in zip(shown, rows, strict=True)
    ]
    widest = max(map(len, places), default=0)
    room = max(20, (width - widest - 6) // 2, width - widest - 6 - max((len(stop.seen) for stop in rows), default=0))
    codes = [shortened(one_line(at.expression or at.source), room) for at in shown]
    drawn = []
    for place, code, stop in zip(places, codes, rows, strict=True):
        start = f"  {place:{widest}}  {code:{max(map(len, codes))}}  "
        first, *rest = textwrap.wrap(clean(stop.seen), max(20, width - len(start))) or [""]
        style = "dim" if stop.role == "passage" else "yellow"
        drawn.append([Text.assemble(start, (first, style)), *(Text(" " * len(start) + line, style) for line in rest)])
    return drawn


def _fitted(place: Place, room: int) -> tuple[str, int, int]:
    """The source line, cut to `room` around the expression, and where the expression lies in it."""
    source, start, end = place.source, place.column, place.end_column
    before, inside, after = clean(source[:start]).lstrip(), clean(source[start:end]), clean(source[end:])
    if len(before) + len(inside) > room and len(before) > len("...") + _LEAD_IN:
        before = "..." + before[-_LEAD_IN:]
    line = shortened(before + inside + after, room)
    return line, len(before), min(len(line), len(before) + len(inside))


def shortened(text: str, room: int) -> str:
    return text if len(text) <= room else text[: room - 3] + "..."


def one_line(text: str) -> str:
    return clean(" ".join(text.split()))


def clean(text: str) -> str:
    """Escape `text` for the terminal. A tab or a line break becomes one space, so that columns still line up."""
    return escape(re.sub(r"\s", " ", text))
