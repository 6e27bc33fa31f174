"""Which item each row of a batch holds. A collate function may reorder them, as one that sorts by length does.

The batch is collated again with some items given twice. A row that then appears twice holds one of those.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any

from torch import Tensor

from whynan.backend.tensors import has_storage
from whynan.trace.elements import comparable

Fields = dict[str, Tensor]
# A hash for each field that tells the rows apart.
_Row = tuple[int, ...]


def items_by_row(batch: Fields, items: list[Any], collate: Callable[[list[Any]], Fields | None]) -> list[int] | None:
    """For each row, the position of its item. None where they are in order, or nothing shows that they are not."""
    size = len(items)
    positions, is_certain = [0] * size, [True] * size
    for bit in (1 << power for power in range((size - 1).bit_length())):
        twice = [item for position, item in enumerate(items) if position & bit]
        rows, longer = _rows_in_both(batch, collate(items + twice) or {}, size, size + len(twice))
        if not rows or (bit == 1 and longer[:size] == rows):
            return None
        before, after = Counter(rows), Counter(longer)
        for number, row in enumerate(rows):
            positions[number] |= bit if after[row] > before[row] else 0
            is_certain[number] &= before[row] == 1
    found = {position for position, certain in zip(positions, is_certain, strict=True) if certain}
    left = sorted(set(range(size)) - found)
    if len(left) != is_certain.count(False) or len(found) != is_certain.count(True):
        return None
    # Rows that are alike cannot be told apart, and get the remaining items in order.
    return [position if certain else left.pop(0) for position, certain in zip(positions, is_certain, strict=True)]


def _rows_in_both(batch: Fields, longer: Fields, size: int, longer_size: int) -> tuple[list[_Row], list[_Row]]:
    """By the fields that have a row for each item, and whose rows owe nothing to chance or to the other items."""
    own_columns, longer_columns = [], []
    for name in batch.keys() & longer.keys():
        own, other = batch[name], longer[name]
        if not (has_storage(own) and has_storage(other)):
            continue
        # A batch of sequences may have time as its first axis.
        lengths = list(zip(own.shape, other.shape, strict=False))[:2]
        if (size, longer_size) in lengths:
            axis = lengths.index((size, longer_size))
            own_hashes, other_hashes = _hashes(own, axis), _hashes(other, axis)
            if set(own_hashes) == set(other_hashes):
                own_columns.append(own_hashes)
                longer_columns.append(other_hashes)
    return list(zip(*own_columns, strict=True)), list(zip(*longer_columns, strict=True))


def _hashes(tensor: Tensor, axis: int) -> list[int]:
    return [hash(row.tobytes()) for row in comparable(tensor).float().movedim(axis, 0).numpy(force=True)]
