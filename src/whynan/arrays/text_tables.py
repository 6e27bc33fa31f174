"""Choose the options with which pandas reads a CSV file. One that can be read in two ways is refused with the cause."""

from __future__ import annotations

import csv
import io
import re
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from whynan.arrays.columns import SPREADSHEET_ERROR, Column, column_from
from whynan.arrays.unreadable import UnreadableFile
from whynan.support.excerpts import printable
from whynan.support.numbers import plural

# A comma comes last, since it may be the decimal mark.
_SEPARATORS = "\t;|,"
_LINES_LOOKED_AT = 50
# Cells with letters that are no names: 1e-3, and what stands for a missing value.
_NO_NAME = re.compile(rf"[-+]?[\d.,]+[eE][-+]?\d+|(?i:#?n/?a|<na>|null|none)|{SPREADSHEET_ERROR.pattern}")
# Fewer fractions than this can be in rising order by chance.
_SHORTEST_SERIES = 4


def read_csv(path: Path) -> tuple[list[Column], tuple[str, ...]]:
    """Every column that pandas finds, with every row; and notes on NaNs that may come from how the file was saved."""
    import pandas

    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UnreadableFile(path, 'is not UTF-8 text; save it as "CSV UTF-8"') from None
    lines = text.split("\n", _LINES_LOOKED_AT)[:_LINES_LOOKED_AT]
    separator = _separator_of(lines)
    decimal = _decimal_mark(text, separator)

    def read(**options: Any) -> Any:
        source = io.StringIO(text)
        return pandas.read_csv(
            source, sep=separator, decimal=decimal, skipinitialspace=True, low_memory=False, **options
        )

    # A spreadsheet saves each empty row above its header as a line of separators.
    top = next((number for number, line in enumerate(lines) if line.strip(f' "{separator}')), None)
    has_header = False
    if top is not None:
        _refuse_a_title(path, lines[top:], separator)
        first_row = read(skiprows=top, header=None, nrows=1, dtype=str, keep_default_na=False).iloc[0].tolist()
        below = _columns(read(skiprows=top, nrows=_LINES_LOOKED_AT), decimal)
        has_header = _is_header([cell.strip() for cell in first_row], below, decimal)
    table = read(skiprows=top) if has_header else read(header=None)
    if table.empty:
        raise UnreadableFile(path, "has no rows below its header")
    return _columns(table, decimal), _notes(table, lines, separator)


def _columns(table: Any, decimal: str) -> list[Column]:
    return [column_from(str(name), cells, decimal) for name, cells in table.items()]


def _separator_of(lines: list[str]) -> str:
    unquoted = [re.sub(r'"[^"]*"', "", line) for line in lines if line.strip()]
    return next((mark for mark in _SEPARATORS if 2 * sum(mark in line for line in unquoted) > len(unquoted)), ",")


def _decimal_mark(text: str, separator: str) -> str:
    def has_cell(pattern: str) -> bool:
        edge = re.escape(separator)
        return re.search(rf'(?m)(?:^|{edge})[ "]*[-+]?{pattern}(?:[eE][-+]?\d+)?[ "]*(?:$|{edge})', text) is not None

    if separator == "," or "," not in text or not has_cell(r"\d+,\d+"):
        return "."
    if has_cell(r"(?![1-9]\d{0,2},\d{3}\b)\d+,\d+"):
        return ","
    # Every comma could mark thousands, as in 1,234. Semicolons are what a spreadsheet writes beside decimal commas.
    return "," if separator == ";" and not has_cell(r"\d+\.\d+") else "."


def _refuse_a_title(path: Path, lines: list[str], separator: str) -> None:
    first, *rest = [row for row in csv.reader(lines, delimiter=separator, skipinitialspace=True) if any(row)]
    is_lone_name = not any(first[1:]) and not re.fullmatch(r"(?i)[-+\d.,e]+|nan|-?inf|", first[0])
    filled = [sum(map(bool, row)) for row in rest]
    if is_lone_name and len(rest) > 1 and 2 * sum(count > 1 for count in filled) > len(rest) + 1:
        if separator == "," and all(re.fullmatch(r"(-?\d+(,\d+)?)?", line.strip()) for line in lines[1:]):
            raise UnreadableFile(path, "has one name above rows with commas; write decimal points, or name each column")
        raise UnreadableFile(path, f"starts with {printable(first[0])!r}, which is not its header; remove that line")
    # pandas would take the first cells for an index, and give each name to the column after its own.
    if rest and len(rest[0]) > len(first):
        question = "is that line a title?" if rest[0][-1] else "do the rows end with a separator?"
        raise UnreadableFile(path, f"has more cells in its rows than names in its first line; {question}")


def _is_header(first_row: list[str], below: list[Column], decimal: str) -> bool:
    """Whether the first row holds names. What stands above a column of text says nothing either way."""
    above = [cell for cell, column in zip(first_row, below, strict=True) if column.values is not None]
    if any(cell.lower() in ("nan", "inf", "-inf") for cell in above):
        return False
    if any(map(_is_name, above)):
        return True
    has_text = len(above) < len(first_row)
    # `to_csv` leaves the name of its index blank, and numbers the columns that have no names: `,0,1`.
    first_column = below[0].values
    has_blank_corner = first_column is not None and not first_row[0]
    has_fractions = first_column is not None and first_column.dtype.kind == "f"
    names = above[1:] if has_blank_corner else above
    if not names:
        return not has_fractions
    if names == [str(number) for number in range(len(names))]:
        # A lone 0 above whole numbers is more likely a label.
        return len(first_row) > 1 or has_fractions
    has_index = has_blank_corner and first_column is not None and first_column[:2].tolist() == [0, 1]
    return (has_text or has_index) and _is_series([name.replace(decimal, ".") for name in names])


def _is_name(cell: str) -> bool:
    return any(map(str.isalpha, cell)) and not _NO_NAME.fullmatch(cell)


def _is_series(names: list[str]) -> bool:
    """Such as years or wavelengths, which name the columns of a wide table."""
    try:
        numbers = [float(name) for name in names]
    except ValueError:
        return False
    is_rising = all(left < right for left, right in pairwise(numbers))
    return is_rising and (len(numbers) >= _SHORTEST_SERIES or all(map(str.isdigit, names)))


def _notes(table: Any, lines: list[str], separator: str) -> tuple[str, ...]:
    notes = []
    is_missing = table.isna().to_numpy()
    ends_with_separator = all(line.rstrip(" ").endswith(separator) for line in lines[:-1] if line.strip())
    if len(table.columns) > 1 and ends_with_separator and is_missing[:, -1].all():
        notes.append(
            f"Each line ends with a separator, so pandas reads a last column of NaN, {str(table.columns[-1])!r}. "
            "If it is no data, remove those separators or pass `usecols`."
        )
    empty_rows = np.flatnonzero(is_missing.all(axis=1))
    if len(empty_rows) and len(table.columns) > 1:
        notes.append(
            f"Every cell is empty or NaN in {plural(len(empty_rows), 'row')}, first in row {empty_rows[0]}. "
            "A spreadsheet saves a blank row as a line of separators, which pandas reads as NaN. "
            'If such rows are no data, delete them or call `dropna(how="all")`.'
        )
    return tuple(notes)
