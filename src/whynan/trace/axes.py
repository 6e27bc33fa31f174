"""Which axis of each traced value counts samples, carried from the batch through views and operators."""

from __future__ import annotations

import bisect
from typing import Any, NamedTuple

import numpy
import torch
from numpy.typing import NDArray

from whynan.backend.operators import MATRIX_PRODUCTS, MOVES
from whynan.trace.graph import BatchInput, Op, Trace, Value
from whynan.trace.probe import reduced_axes
from whynan.trace.view import View

# Up to this size, an operator that moves elements is run again to see where each sample goes.
_MOVE_ELEMENTS = 1 << 22
# How many of a value's latest writes to ask for a label. A buffer filled in a loop has thousands.
_WRITES_CONSULTED = 4


class MicroBatch(NamedTuple):
    """The samples of one forward pass: the first input in which they were seen, and their number."""

    seed: BatchInput
    size: int


class Label(NamedTuple):
    """Which samples of a micro-batch a value holds, and along which axis."""

    group: MicroBatch
    # None when the whole value belongs to one sample.
    axis: int | None
    # The sample at each index of that axis.
    ids: NDArray[numpy.int64]


class _InputsInMemory:
    """Batches may be slices of one tensor, so an input only speaks for its own bytes. A loop may make thousands."""

    def __init__(self) -> None:
        # Sorted by first byte, and then by the order in which they came.
        self._inputs: list[tuple[int, int, int, Value, Label]] = []
        self._longest = 0

    def add(self, value: Value, label: Label) -> None:
        start, end = value.view.byte_range
        bisect.insort(self._inputs, (start, len(self._inputs), end, value, label))
        self._longest = max(self._longest, end - start)

    def covering(self, value: Value) -> list[tuple[Value, Label]]:
        """Oldest first."""
        start, end = value.view.byte_range
        near = self._inputs[
            bisect.bisect_left(self._inputs, (end - self._longest,)) : bisect.bisect_left(self._inputs, (start + 1,))
        ]
        near.sort(key=lambda entry: entry[1])
        return [(seen, label) for _, _, last, seen, label in near if end <= last and seen.time <= value.time]


class Axes:
    """The labels of a trace's values."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._propagate(0)
        # A sequence layer that finds the supposed samples on its time axis shows that the batch is time-major.
        labels = filter(None, map(self.label_of, trace.time_major))
        if any(label.axis == 0 and not label.group.seed.from_loader for label in labels):
            self._propagate(1)

    def _propagate(self, batch_axis: int) -> None:
        trace, self._batch_axis = self._trace, batch_axis
        self._of_outputs: dict[int, Label] = {}
        self._of_inputs: dict[int, _InputsInMemory] = {}
        self._batches: dict[object, MicroBatch] = {}
        waiting = sorted(trace.seeds, key=lambda given: given.value.time)[::-1]
        for op in trace.ops:
            while waiting and waiting[-1].value.time <= op.index:
                self._label_input(waiting.pop())
            labels = [(value, label) for value in op.inputs if (label := self.label_of(value)) is not None]
            # The other outputs of these are per channel or per weight.
            outputs = op.outputs[:1] if "backward" in op.name or "batch_norm" in op.name else op.outputs
            for output in outputs if labels else ():
                if (label := _label_of_output(op, labels, output)) is not None:
                    self._of_outputs[id(output)] = label

    def _label_input(self, given: BatchInput) -> None:
        size = given.value.size
        batch = self._batches.get(given.batch_key)
        existing = None if given.from_loader else self.label_of(given.value)
        # What a rollout gathered without gradients becomes a batch of its own when it is trained on.
        if existing is not None and (existing.group.seed.with_grad or not given.with_grad):
            # The other inputs of this call belong to the same batch.
            if batch is None and existing.axis is not None:
                self._batches[given.batch_key] = MicroBatch(given, existing.group.size)
            return
        if batch is None:
            count = self._count_samples(given)
            if count is None:
                return
            batch = self._batches[given.batch_key] = MicroBatch(given, count)
        axes = (0, 1) if given.from_loader else (min(self._batch_axis, len(size) - 1),)
        axis = next((axis for axis in axes if 0 <= axis < len(size) and size[axis] == batch.size), None)
        if batch.size > 1 and axis is None:
            return
        label = Label(batch, None if batch.size == 1 else axis, numpy.arange(batch.size))
        self._of_inputs.setdefault(id(given.value.memory), _InputsInMemory()).add(given.value, label)

    def _count_samples(self, given: BatchInput) -> int | None:
        size = given.value.size
        if not given.from_loader:
            # A vector may as well be one sample as many.
            return size[self._batch_axis] if len(size) > 1 else None
        indices = given.group.indices
        if given.group.loader.is_batching and isinstance(indices, list | tuple):
            return len(indices)
        return 1 if indices is not None and not self._is_whole_batch(given) else size[0] if size else None

    def _is_whole_batch(self, given: BatchInput) -> bool:
        """A loader that does no batching may yield batches all the same, and then a model takes them as they are."""
        seeds, leading = self._trace.seeds, given.value.size[:1]
        fields = [seed.value.size for seed in seeds if seed.shares_batch_with(given)]
        is_taken = any(not seed.from_loader and seed.value.size in fields and seed.value.size[1:] for seed in seeds)
        return is_taken and all(size[:1] == leading for size in fields)

    def label_of(self, value: Value) -> Label | None:
        if id(value) in self._of_outputs:
            return self._of_outputs[id(value)]
        in_memory = self._of_inputs.get(id(value.memory))
        inputs = [] if in_memory is None else in_memory.covering(value)
        writes = [
            (written, self._of_outputs.get(id(written)))
            for _, written in self._trace.writers_of(value, _WRITES_CONSULTED)
        ]
        for source, label in (*reversed(inputs), *writes):
            if label is not None and (mapped := _as_seen_by(value.view, source.view, label)) is not None:
                return mapped
        return None


def _as_seen_by(view: View, source: View, label: Label) -> Label | None:
    """The label of `source`, for another view of the same memory."""
    if view.geometry == source.geometry:
        return label
    if label.axis is None:
        # One sample's slice of a larger tensor says nothing of the rest.
        return label if view.numel <= source.numel or label.group.size == 1 else None
    if view.numel == 0:
        return None
    sample_axis = label.axis

    def ids_along(length: int, stride: int) -> NDArray[numpy.int64]:
        addresses = (view.offset + numpy.arange(length) * stride) * view.dtype.itemsize
        return label.ids.take(_index_along(source, sample_axis, addresses), mode="clip")

    lines = enumerate(map(ids_along, view.size, view.stride))
    varying = [Label(label.group, axis, ids) for axis, ids in lines if (ids != ids[0]).any()]
    if len(varying) > 1:
        return None
    return varying[0] if varying else Label(label.group, None, ids_along(1, 0))


def _index_along(view: View, axis: int, addresses: NDArray[numpy.int64]) -> NDArray[numpy.int64]:
    rest = addresses // view.dtype.itemsize - view.offset
    for other in sorted(range(len(view.size)), key=lambda other: -view.stride[other]):
        if other == axis:
            break
        if view.size[other] > 1 and view.stride[other]:
            rest = rest % view.stride[other]
    return rest // max(view.stride[axis], 1)


def _label_of_output(op: Op, labels: list[tuple[Value, Label]], output: Value) -> Label | None:
    if op.name in MOVES and any(label.group.size > 1 for _, label in labels):
        moved = [value for value in op.inputs if op.parameter_of(value) in ("self", "tensors")]
        if all(any(value is labelled for labelled, _ in labels) for value in moved):
            return _moved(op, {id(value): label for value, label in labels if value in moved}, output)
    for value, label in sorted(labels, key=lambda pair: pair[1].axis is None):
        if label.axis is None:
            agree = all(other.axis is None and other.ids[0] == label.ids[0] for _, other in labels)
            return label if agree else None
        axis = _surviving_axis(op, value, label.axis, output)
        if axis is not None and 0 <= axis < len(output.size) and output.size[axis] == len(label.ids):
            return label._replace(axis=axis)
    return None


def _surviving_axis(op: Op, value: Value, axis: int, output: Value) -> int | None:
    if op.traits.is_pointwise:
        return axis + len(output.size) - len(value.size)
    if op.name in MATRIX_PRODUCTS:
        from_end = len(op.inputs) - op.inputs.index(value)
        if from_end > 2:
            return axis + len(output.size) - len(value.size)
        # The left factor's last axis is summed over, and the right factor's last but one.
        summed = len(value.size) - (1 if from_end == 2 else 2)
        return None if axis == summed else axis
    if output.numel < value.numel and value is op.inputs[0] and op.name not in MOVES and (axes := reduced_axes(op)):
        if axis in axes:
            return None
        return axis if len(output.size) == len(value.size) else axis - sum(other < axis for other in axes)
    length = value.size[axis]
    if axis < len(output.size) and output.size[axis] == length:
        return axis
    return output.size.index(length) if output.size.count(length) == 1 and op.name not in MOVES else None


def _moved(op: Op, labels: dict[int, Label], output: Value) -> Label | None:
    """Run an operator that only moves elements on the sample numbers themselves."""
    batches = {id(label.group): label.group for label in labels.values()}
    if len(batches) != 1:
        return None

    def numbered(_: str, value: Value) -> Any:
        label = labels.get(id(value))
        if label is None:
            return None if value.data is None else value.data.cpu()
        shape = [length if axis == label.axis else 1 for axis, length in enumerate(value.size)]
        return torch.from_numpy(label.ids.astype(numpy.int32)).reshape(shape).expand(value.size)

    has_indices = all(value.data is not None for value in op.inputs if id(value) not in labels)
    if output.numel > _MOVE_ELEMENTS or not has_indices or "out" in op.kwargs:
        value, label = op.inputs[0], labels[id(op.inputs[0])]
        is_kept = label.axis is not None and output.size[: label.axis + 1] == value.size[: label.axis + 1]
        return label if is_kept and op.name in ("cat", "stack", "repeat") else None
    ids = op.call.changed(Value, numbered).invoke()
    if ids.numel() == 0:
        return None
    batch = next(iter(batches.values()))
    varying = [axis for axis in range(ids.dim()) if (ids != ids.narrow(axis, 0, 1)).any()]
    if len(varying) > 1:
        return None
    line = ids[tuple(slice(None) if axis in varying else 0 for axis in range(ids.dim()))]
    return Label(batch, varying[0] if varying else None, line.reshape(-1).long().numpy())
