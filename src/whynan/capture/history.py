"""A bounded memory of healthy steps, to compare the failing one with."""

from __future__ import annotations

import math
from collections import deque
from typing import Any, NamedTuple

import torch
from torch import Tensor

from whynan.backend.structures import tensors_by_path
from whynan.backend.tensors import has_storage
from whynan.records import Reading

STEPS_KEPT = 1000
_LAYOUTS_KEPT = 64
_FIELDS_KEPT = 32
# Ranges cost a pass over the batch, so they are taken for the first batches and then now and again.
_FIRST_RANGES, _RANGE_INTERVAL = 16, 64

Layout = tuple[tuple[int, ...], torch.dtype]


class FieldHistory:
    """The layouts and ranges that one field of the batch has had."""

    def __init__(self) -> None:
        self.layouts: dict[Layout, int] = {}
        self.count = 0
        # The batch's number, and its smallest and largest value, unread.
        self.ranges: deque[tuple[int, Tensor, Tensor]] = deque(maxlen=32)


class Inputs:
    """The shapes and ranges of the batches from one source."""

    def __init__(self) -> None:
        self.fields: dict[str, FieldHistory] = {}
        self.count = 0
        self._last_shape: tuple[int, ...] = ()

    @property
    def rows(self) -> int:
        """In the last batch. A vector may as well be one sample as many, so it has none."""
        return self._last_shape[0] if len(self._last_shape) > 1 else 0

    def note(self, tensors: list[tuple[str, Tensor]]) -> int:
        self.count += 1
        with_range = self.count <= _FIRST_RANGES or self.count % _RANGE_INTERVAL == 0
        for name, tensor in tensors[:_FIELDS_KEPT]:
            field = self.fields.get(name)
            if field is None and len(self.fields) < _FIELDS_KEPT:
                field = self.fields[name] = FieldHistory()
            if field is None or tensor.is_nested:
                continue
            layout, layouts = (tensor.shape, tensor.dtype), field.layouts
            field.count += 1
            if tensor is tensors[0][1]:
                self._last_shape = layout[0]
            if len(layouts) < _LAYOUTS_KEPT or layout in layouts:
                layouts[layout] = layouts.get(layout, 0) + 1
            if with_range and has_storage(tensor) and tensor.numel() and _is_ordered(tensor.dtype):
                field.ranges.append((self.count, *tensor.detach().aminmax()))
        return self.count


def _is_ordered(dtype: torch.dtype) -> bool:
    return dtype in (torch.uint8, torch.int32, torch.int64) or (dtype.is_floating_point and dtype.itemsize > 1)


class PastUpdate(NamedTuple):
    """The cheap measurements of one update. The watcher stores bare tuples in this order, which are quicker to make."""

    step: int
    loss: float | None
    squared_gradient_norm: float
    learning_rate: float | None
    loss_scale: float | None
    optimizer_serial: int

    def as_reading(self) -> Reading:
        step, loss, squared_norm, rate, scale, _ = self
        return Reading(step=step, loss=loss, grad_norm=math.sqrt(squared_norm), learning_rate=rate, loss_scale=scale)


class History:
    """The latest updates, and the inputs of the models that train without a loader."""

    def __init__(self) -> None:
        self.updates: deque[tuple[Any, ...]] = deque(maxlen=STEPS_KEPT)
        # The arguments of the first module call with gradients in each step, by that module's id.
        self.module_inputs: dict[int, Inputs] = {}
        self.last_inputs = Inputs()

    def note_call(self, module_id: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if (inputs := self.module_inputs.get(module_id)) is None:
            if len(self.module_inputs) >= 16:
                self.module_inputs.clear()
            inputs = self.module_inputs[module_id] = Inputs()
        self.last_inputs = inputs
        is_single = len(args) == 1 and not kwargs and type(args[0]) is Tensor
        inputs.note([("input", args[0])] if is_single else named_inputs(args, kwargs))


def named_inputs(args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> list[tuple[str, Any]]:
    named = [(f"input {index}" if len(args) > 1 else "input", value) for index, value in enumerate(args)]
    return [
        leaf for name, value in (*named, *(kwargs or {}).items()) for leaf in tensors_by_path(value, name, objects=1)
    ]
