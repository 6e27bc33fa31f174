"""The columns of a CSV or Parquet file, with the rows that pandas would give a script."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from whynan.arrays.columns import Column, column_from
from whynan.arrays.leaves import Leaf
from whynan.arrays.text_tables import read_csv

TABLE_SUFFIXES = (".csv", ".tsv", ".parquet")


@dataclass(frozen=True, slots=True)
class Table:
    """`notes` are sentences on NaNs that may come from how the file was saved."""

    columns: list[Column]
    notes: tuple[str, ...] = ()

    def leaves(self) -> Iterator[Leaf]:
        for column in self.columns:
            yield from (dataclasses.replace(leaf, notes=self.notes) for leaf in column.leaves())


def read_table(path: Path) -> Table:
    return Table(_read_parquet(path)) if path.suffix.lower() == ".parquet" else Table(*read_csv(path))


def _read_parquet(path: Path) -> list[Column]:
    from pyarrow import parquet, types

    stored = parquet.read_table(path)
    while any(types.is_struct(field.type) for field in stored.schema):
        stored = stored.flatten()
    # Without pandas' own metadata, a saved index is a column like any other.
    table = stored.to_pandas(ignore_metadata=True)
    columns = []
    for field, (_, cells) in zip(stored.schema, table.items(), strict=True):
        kind = getattr(field.type, "storage_type", field.type)
        if cells.dtype != object or not (types.is_nested(kind) or _is_binary(kind)):
            columns.append(column_from(field.name, cells))
        elif _contains(kind, _is_number) or _contains(kind, _is_binary):
            columns.append(Column(field.name, np.fromiter((_with_nans(cell, kind) for cell in cells), object)))
        else:
            columns.append(Column(field.name))
    return columns


def _is_number(kind: Any) -> bool:
    from pyarrow import types

    return any(test(kind) for test in (types.is_floating, types.is_integer, types.is_decimal, types.is_boolean))


def _is_binary(kind: Any) -> bool:
    from pyarrow import types

    return any(test(kind) for test in (types.is_binary, types.is_large_binary, types.is_fixed_size_binary))


def _contains(kind: Any, test: Any) -> bool:
    """Whether an Arrow type, or one nested in it, passes the test."""
    kind = getattr(kind, "storage_type", kind)
    return test(kind) or any(_contains(kind.field(number).type, test) for number in range(kind.num_fields))


def _with_nans(cell: Any, kind: Any) -> Any:
    """A nested cell, with NaN for each null that stands in place of numbers."""
    from pyarrow import types

    kind = getattr(kind, "storage_type", kind)
    if not _contains(kind, _is_number):
        return cell
    if cell is None:
        return np.float64("nan")
    if types.is_struct(kind):
        return {field.name: _with_nans(cell[field.name], field.type) for field in kind}
    if types.is_map(kind):
        return {key: _with_nans(value, kind.item_type) for key, value in cell}
    if _is_number(kind):
        return np.int64(cell) if types.is_signed_integer(kind) else np.float64(cell)
    if isinstance(cell, np.ndarray) and cell.dtype != object:
        return cell
    parts = [_with_nans(part, kind.value_type) for part in cell]
    is_block = all(isinstance(part, np.ndarray | np.generic) and part.shape == parts[0].shape for part in parts)
    return np.array(parts) if is_block else parts
