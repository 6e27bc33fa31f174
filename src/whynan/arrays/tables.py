"""The numeric columns of a CSV or Parquet file. Where a table can be read in two ways, it is refused with the cause."""

from __future__ import annotations

import csv
import io
import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from whynan.arrays.unreadable import UnreadableFile
from whynan.support.excerpts import printable

NO_NUMBERS = "is not a column of numbers"
TABLE_SUFFIXES = (".csv", ".tsv", ".parquet")
# A comma comes last, since it may be the decimal mark.
_SEPARATORS = "\t;|,"
_LINES_LOOKED_AT = 50
# Such as 1,234.5, 12 kg, $3 or 40%: meant as a number, but not readable as one. A date is not meant so.
_LIKE_A_NUMBER = (
    r"(?!\d\d?\.\d\d?\.\d)[^\w\s]?\s?[-+\u2212(]?\d[\d.,'\s]*(?:[eE][-+]?\d+)?\)?\s?(?:[^\w\s]|[A-Za-z]{1,3})?"
)


def columns_of(path: Path) -> tuple[dict[str, NDArray[Any]], dict[str, str]]:
    """The columns of numbers, in which a missing value is NaN; and for each other column, why it is none."""
    import pandas

    table, decimal = (pandas.read_parquet(path), ".") if path.suffix.lower() == ".parquet" else _read_text_table(path)
    numbers, others = {}, {}
    for name, column in table.items():
        if column.dtype.kind in "biuf":
            numbers[str(name)] = column.to_numpy(float, na_value=np.nan) if column.hasnans else column.to_numpy()
        elif len(column) and isinstance(column.iloc[0], np.ndarray):
            numbers[str(name)] = column.to_numpy()
        else:
            others[str(name)] = _why_not_numbers(column.dropna().astype(str).str.strip(), decimal)
    return numbers, others


def _read_text_table(path: Path) -> tuple[Any, str]:
    """The table, and its decimal mark."""
    import pandas

    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UnreadableFile(path, 'is not UTF-8 text; save it as "CSV UTF-8"') from None
    start = [line for line in text.split("\n", _LINES_LOOKED_AT)[:_LINES_LOOKED_AT] if line.strip()]
    unquoted = [re.sub(r'"[^"]*"', "", line) for line in start]
    separator = next((mark for mark in _SEPARATORS if 2 * sum(mark in line for line in unquoted) > len(start)), ",")
    # A spreadsheet saves an empty row as a line of separators.
    text = re.sub(rf'(?m)^(?:[ {re.escape(separator)}]|"")*$', "", text)
    rows = [
        [cell for cell in row if cell.strip()] for row in csv.reader(start, delimiter=separator) if "".join(row).strip()
    ]
    if len(rows[0]) == 1 and len(rows) > 2 and 2 * sum(len(row) > 1 for row in rows) > len(rows):
        if separator == "," and all(re.fullmatch(r"-?\d+(,\d+)?", line.strip()) for line in start[1:]):
            raise UnreadableFile(path, "has one name above rows with commas; write decimal points, or name each column")
        raise UnreadableFile(path, f"starts with {printable(rows[0][0])!r}, which is not its header; remove that line")
    decimal = "," if separator != "," and re.search(rf"(?m)(^|{re.escape(separator)})\"?-?\d+,\d", text) else "."
    options = {"sep": separator, "decimal": decimal, "skipinitialspace": True, "low_memory": False}
    first = pandas.read_csv(io.StringIO(text), header=None, nrows=1, **options)
    has_names = any(dtype.kind not in "iuf" for dtype in first.dtypes)
    table = pandas.read_csv(io.StringIO(text), header=0 if has_names else None, **options)
    if not isinstance(table.index, pandas.RangeIndex):
        raise UnreadableFile(path, "has more cells in its rows than names in its first line; is that line a title?")
    # A separator at the end of each line makes a column with no name and no values.
    blank = [name for name, cells in table.items() if not str(name).isalpha() and cells.isna().all()]
    table = table.drop(columns=[name for name in blank if not has_names or name.startswith("Unnamed")])
    return table.rename(columns=lambda name: str(name).strip()), decimal


def _why_not_numbers(cells: Any, decimal: str) -> str:
    """One cell of text makes a whole column of numbers text, and that hides its NaNs."""
    import pandas

    plain = cells if decimal == "." else cells.str.replace(".", "?", regex=False).str.replace(",", ".")
    odd = cells[pandas.to_numeric(plain, errors="coerce").isna()]
    if len(odd) and 2 * cells.str.fullmatch(_LIKE_A_NUMBER).sum() >= len(cells):
        advice = f"write plain numbers with {'a decimal comma' if decimal == ',' else 'a decimal point'}, or NA"
        return f"looks like numbers, but has {printable(odd.iloc[0])!r} in row {odd.index[0]}; {advice}"
    return NO_NUMBERS
