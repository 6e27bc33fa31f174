"""Strings and numbers of a report as safe, readable HTML."""

from __future__ import annotations

import math
import re

from markupsafe import Markup

from whynan.records import Place
from whynan.report.outline import split_source
from whynan.support.excerpts import escape

_MOST_CHARACTERS = 4000
MOST_ROWS = 400
_DIFF_ROWS = ((("--- ", "+++ ", "@@", "# "), "heading"), ("+", "added"), ("-", "removed"))
_CODE_SPAN = re.compile(r"`([^`]+)`")


def visible(text: str) -> str:
    """Escape what would hide or reorder text: code copied from an untrusted report must do what it seems to."""
    return escape(text[:_MOST_CHARACTERS], keep="\n\t") + ("…" if len(text) > _MOST_CHARACTERS else "")


def prose(text: str) -> Markup:
    """A sentence in which backticks mark code."""
    parts = _CODE_SPAN.split(visible(text))
    return Markup().join(Markup("<code>{}</code>").format(part) if at % 2 else part for at, part in enumerate(parts))


def without_backticks(text: str) -> str:
    return _CODE_SPAN.sub(r"\1", text)


def capitalised(text: str) -> str:
    """Only a plain first word changes: `float16` or `model.py` would become another name."""
    first = text.partition(" ")[0].rstrip(",:.")
    return text[0].upper() + text[1:] if first.replace("-", "").isalpha() and first.islower() else text


def underlined(place: Place) -> Markup:
    """The source line without its indent, with the span marked."""
    before, inside, after = map(visible, split_source(place))
    if not inside:
        return Markup("{}").format(before or visible(place.expression))
    return Markup("{}<mark>{}</mark>{}").format(before, inside, after)


def rows(code: str, is_diff: bool = False) -> Markup:
    """Each line as a block of its own, so that it can wrap under itself. Their text together is `code` exactly."""
    drawn = []
    for line in code.removesuffix("\n").split("\n")[:MOST_ROWS]:
        kind = next((kind for start, kind in _DIFF_ROWS if is_diff and line.startswith(start)), "")
        # The parser would turn a bare carriage return into a line feed, and the patch would no longer fit its file.
        ending = Markup("&#13;\n" if line.endswith("\r") else "\n")
        drawn.append((kind, visible(line.removesuffix("\r")), ending))
    if not code.endswith("\n"):
        drawn[-1] = (*drawn[-1][:2], Markup())
    return Markup().join(Markup('<span class="row {}">{}{}</span>').format(*row) for row in drawn)


def compact_number(value: float | None, digits: int = 4) -> str:
    """Shorter than `numbers.number`, for an axis or a table cell."""
    if value is None:
        return "\N{EN DASH}"
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Inf" if value > 0 else "-Inf"
    if 1000 <= abs(value) < 1e6:
        return f"{value:,.0f}"
    # Adding zero turns -0 into 0.
    return re.sub(r"e\+?(-?)0*", r"e\1", f"{value + 0.0:.{digits}g}")


def percent(share: float) -> str:
    if 0 < share < 0.001:
        return "<0.1%"
    # Never round up to 100%: "all of it" and "nearly all of it" are different findings.
    return ">99%" if 0.995 <= share < 1 else f"{compact_number(100 * share, 3 if share >= 1 else 2)}%"
