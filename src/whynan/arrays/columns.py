"""Tell a table's columns of numbers from its columns of text, and find the cells that could not be read."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from whynan.arrays.leaves import Leaf, arrays_in
from whynan.support.excerpts import printable

SPREADSHEET_ERROR = re.compile(r"#[A-Z/0]+[!?]|Err:\d+|#{3,}")
_PLAIN = r"[-+]?(?:(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?|nan|inf)"
_WITH_MARKS = r"(?:\d{1,3}(?:,\d\d)*(?:[.,'\u2019 ]\d{3})+|\d+)(?:[.,]\d+)?(?:[eE][-+]?\d+)?"
# Dates, times, ranks and seats also have letters after a number: 3 May, 9am, 1st, 12C.
_NO_UNIT = r"(?i: ?(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec|am|pm|st|nd|rd|th)$)|[AC-JLN-Z]$"
_UNIT = rf"(?!{_NO_UNIT}) ?(?:[%$€£¥₹]|°?[^\W\d_]{{1,3}}(?:/[^\W\d_]{{1,3}})?)"
_MEANT_AS_NUMBERS = re.compile(
    "|".join(
        (
            rf"[-+\u2212(<>~]? ?(?:[$€£¥₹] ?)?-?{_WITH_MARKS}(?:{_UNIT})?[-)]?",  # 1,234.5 or 12 kg or ($3)
            rf"[\w.]*[\[(][\[(\s]*{_PLAIN}(?![^\W\dj])(?s:.*)[\])]",  # [0.5, nan] or tensor(0.5)
            rf"(?:{_PLAIN}\s+){{3,}}{_PLAIN}",  # 70 80 82 72
            SPREADSHEET_ERROR.pattern,
        )
    )
)
# What pandas calls a column of Python objects that are all numbers or missing.
_NUMBER_OBJECTS = ("floating", "integer", "mixed-integer-float", "decimal", "boolean", "empty")


@dataclass(frozen=True, slots=True)
class Column:
    """`values` has one entry a row, in which a missing value is NaN. It is None for a column of text or dates."""

    name: str
    values: NDArray[Any] | None = None
    # The rows whose cell is no number although it should be, and what is wrong. Their entry in `values` is 0.
    unread_rows: NDArray[np.bool_] | None = None
    problem: str = ""

    def leaves(self) -> Iterator[Leaf]:
        if self.values is None:
            yield Leaf((self.name,), problem="is not a column of numbers", may_hold_numbers=False)
        elif self.unread_rows is None:
            yield from arrays_in(self.values, (self.name,))
        else:
            yield Leaf((self.name,), None if self.unread_rows.all() else self.values, self.problem)

    def leaves_in_row(self, row: int) -> Iterator[Leaf]:
        if self.unread_rows is not None and self.unread_rows[row]:
            yield Leaf((self.name,), problem=self.problem)
        elif self.values is not None:
            yield from arrays_in(self.values[row], (self.name,))


def column_from(name: str, cells: Any, decimal: str = ".") -> Column:
    """`cells` is a pandas Series of single values."""
    import pandas

    if cells.dtype.kind in "biuf":
        return Column(name, cells.to_numpy(float, na_value=np.nan) if cells.hasnans else cells.to_numpy())
    if cells.dtype.kind in "Mm":
        return Column(name)
    cells = cells.astype(object) if cells.dtype == "category" else cells
    kind = pandas.api.types.infer_dtype(cells)
    # Whole numbers that pandas left as objects are too long for 64 bits, and so are ids.
    if kind in _NUMBER_OBJECTS and (kind != "integer" or cells.hasnans):
        return Column(name, cells.to_numpy(float, na_value=np.nan))
    return _text_column(name, cells.reset_index(drop=True), decimal)


def _text_column(name: str, cells: Any, decimal: str) -> Column:
    """For one cell of text, pandas leaves a whole column of numbers as text, and that would hide its NaNs."""
    import pandas

    texts = cells.dropna().astype(str).str.strip()
    # Beside decimal commas, a point may well mark thousands.
    plain = texts if decimal == "." else texts.str.replace(".", "?", regex=False).str.replace(",", ".")
    parsed = pandas.to_numeric(plain.astype(object), errors="coerce")
    odd = texts[parsed.isna() & (texts.str.lower() != "nan")]
    is_ids = odd.empty and texts.str.isdigit().all()
    if is_ids or not _is_mostly_numbers(texts, odd):
        return Column(name)
    values = parsed.reindex(cells.index).to_numpy(float, copy=True)
    if odd.empty:
        return Column(name, values)
    unread_rows = cells.index.isin(odd.index)
    values[unread_rows] = 0
    others = f" and other text in {len(odd) - 1:,} more" if len(odd) > 1 else ""
    problem = (
        f"looks like numbers, but has {printable(odd.iloc[0], 40)!r} in row {odd.index[0]}{others}; "
        f"write plain numbers with a decimal {'comma' if decimal == ',' else 'point'}, or NA"
    )
    return Column(name, values, unread_rows, problem)


def _is_mostly_numbers(texts: Any, odd: Any) -> bool:
    """By cells or by distinct values, since one word such as `?` may fill most of a column of numbers."""
    words = [text for text in odd.unique() if not _MEANT_AS_NUMBERS.fullmatch(unicodedata.normalize("NFKC", text))]
    return bool(2 * len(words) <= texts.nunique() or 2 * odd.isin(words).sum() <= len(texts))
