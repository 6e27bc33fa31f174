"""The shapes in the items of a batch that could not be collated, in a form that a loader's worker can send."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from types import TracebackType
from typing import Any

from whynan.backend import torch_compat
from whynan.source import item_names

Shapes = dict[str, tuple[int, ...]]
# An item's shapes by field, and its name. Of built-in types only, so that any process can unpickle it.
Sketch = tuple[Shapes, str | None]
_SKETCHES = "_whynan_sketches"


def shapes_in(item: Any, path: str = "batch") -> Iterator[tuple[str, tuple[int, ...]]]:
    if hasattr(item, "shape"):
        yield path, tuple(item.shape)
    elif isinstance(item, Mapping):
        for key, value in item.items():
            yield from shapes_in(value, f'{path}["{key}"]' if isinstance(key, str) else f"{path}[{key!r}]")
    elif isinstance(item, tuple) and hasattr(item, "_fields"):
        for name, value in zip(item._fields, item, strict=False):
            yield from shapes_in(value, f"{path}.{name}")
    elif isinstance(item, list | tuple):
        if isinstance(item, list):
            yield path, (len(item),)
        for index, value in enumerate(item):
            yield from shapes_in(value, f"{path}[{index}]")


def sketches_behind(traceback: TracebackType | None) -> list[Sketch]:
    """Of the items that were being collated when an error was raised, here or in the worker that sent it."""
    while traceback is not None:
        if items := torch_compat.items_being_collated(traceback):
            return [(dict(shapes_in(item)), item_names.in_fields(item)) for item in items]
        if sent := getattr(torch_compat.error_being_reraised(traceback.tb_frame), _SKETCHES, None):
            return list(sent)
        traceback = traceback.tb_next
    return []


def send_with(carrier: Any, traceback: TracebackType | None) -> None:
    """In a worker. A stream's items cannot be fetched again, so their shapes travel with the error."""
    if sketches := sketches_behind(traceback):
        setattr(carrier, _SKETCHES, sketches)
