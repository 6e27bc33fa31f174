"""Which dataset a batch is from, and where in it a sample lies when the loader's indices do not say."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy
import torch
from torch import Tensor

from whynan.backend.tensors import has_storage, same_bits
from whynan.capture.batches import Fetch
from whynan.source import syntax

# Bounds on the search for the arrays or lists behind a loader.
_DEPTH, _LONGEST_LIST, _LARGEST_ARRAY = 4, 200_000, 256 << 20
_LONGEST_NAME = 40


def name_of(fetch: Fetch) -> str | None:
    """What the script calls it, where the script itself built the loader."""
    site = fetch.notes.site
    if site is None or (given := syntax.dataset_given_to(syntax.node_at(site))) is None:
        return None
    name = " ".join(syntax.text_of(site, given).split())
    return name if 0 < len(name) <= _LONGEST_NAME else None


def row_holding(fetch: Fetch, row: list[Tensor]) -> int | None:
    """For a loader that yields whole batches: the one place in its data that has this sample's very values."""
    largest = max(filter(has_storage, row), key=Tensor.numel, default=None)
    if largest is None or largest.numel() < 2:
        return None
    wanted = largest.detach().as_subclass(Tensor).cpu()
    places = {index for table in _tables(fetch.loader.dataset()) for index in _matches(table, wanted)}
    return places.pop() if len(places) == 1 else None


def _tables(dataset: Any) -> Iterator[Any]:
    level, seen = [dataset], set[int]()
    for _ in range(_DEPTH + 1):
        fresh = [value for value in {id(value): value for value in level}.values() if id(value) not in seen]
        seen.update(map(id, fresh))
        yield from (value for value in fresh if isinstance(value, list | numpy.ndarray | Tensor))
        level = [part for value in fresh for part in _parts(value)]


def _parts(value: Any) -> list[Any]:
    if isinstance(value, list | tuple | dict):
        parts = list(value.values() if isinstance(value, dict) else value)
        return parts if len(parts) < 8 else []
    is_code = isinstance(value, type | torch.nn.Module | type(torch) | Tensor)
    return [] if is_code or not type(value).__dictoffset__ else list(vars(value).values())


def _matches(table: Any, wanted: Tensor) -> list[int]:
    if isinstance(table, list):
        items = enumerate(table[:_LONGEST_LIST])
        parts = ((index, part) for index, item in items for part in (item if type(item) in (tuple, list) else (item,)))
        return [
            index for index, part in parts if _is_numeric(part, wanted.shape) and same_bits(_like(part, wanted), wanted)
        ]
    if not table.ndim or not _is_numeric(table, (len(table), *wanted.shape)) or table.nbytes > _LARGEST_ARRAY:
        return []
    rows = _like(table, wanted)
    is_equal = (rows == wanted) | (rows.isnan() & wanted.isnan())
    return is_equal.reshape(len(rows), -1).all(1).nonzero().flatten().tolist()


def _is_numeric(value: Any, shape: tuple[int, ...]) -> bool:
    is_array = isinstance(value, numpy.ndarray) and value.dtype.kind in "biuf"
    return (is_array or (isinstance(value, Tensor) and has_storage(value))) and tuple(value.shape) == tuple(shape)


def _like(value: Any, wanted: Tensor) -> Tensor:
    tensor = value.detach().as_subclass(Tensor) if isinstance(value, Tensor) else torch.from_numpy(value.copy())
    return tensor.to("cpu", wanted.dtype)
