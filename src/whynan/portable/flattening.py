"""The ancestors of the symptom as a stored trace that another machine can run."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy
import torch

from whynan.backend.module_names import Names
from whynan.backend.tensors import HALF_TYPES, write_quietly
from whynan.portable import policy
from whynan.portable.stored_trace import StoredOp, StoredTrace, Summary, Target
from whynan.portable.views import summary_of, tensor_at
from whynan.source.places import line_key, place_of
from whynan.support.trees import map_leaves
from whynan.trace.graph import Element, Op, OutOfReach, Point, Trace, Value
from whynan.trace.probe import operands_of
from whynan.trace.view import View

_LOOKUPS = ("index", "index_select", "gather", "take", "embedding")
_LARGE_BYTES, _LOOKUP_SHARE = 1 << 20, 4
# Dropout masks must not take the room that the step needs for its weights.
_MASK_BYTES = 16 << 20


def flatten(trace: Trace, symptom: tuple[Value, Element], birth: Point | None, names: Names) -> StoredTrace:
    return _Builder(trace, birth, names).build(*symptom)


class _Builder:
    def __init__(self, trace: Trace, birth: Point | None, names: Names) -> None:
        self._trace, self._birth, self._names = trace, birth, names
        self._steps: list[StoredOp] = []
        self._storages: dict[int, torch.Tensor] = {}
        self._live: set[int] = set()
        self._room_for_masks = _MASK_BYTES
        self._labels: dict[Any, str] = {}
        # By the index of each operator that computes with data alone: the size of the largest tensor behind it.
        self._largest_of_data: dict[int, int] = {}

    def build(self, value: Value, element: Element) -> StoredTrace:
        self._note_data(value)
        ops = self._ancestors(value)
        # Latest first, so that what was read first is what remains.
        for read in [value, *(read for op in reversed(ops) if not self._is_constant(op) for read in op.inputs)]:
            if read.memory.is_leaf and read.data is not None:
                self._store(read.view, read.memory.nbytes, read.data)
        self._live = set(self._storages)
        birth = None
        for op in ops:
            if self._is_constant(op):
                self._add_constants(op)
            elif self._is_dropout_with_mask(op):
                self._add_dropout(op)
            else:
                self._add(op)
            if self._birth is not None and op is self._birth.op and not self._is_constant(op):
                birth = Target(len(self._steps) - 1, self._birth.value.view, self._birth.element)
        if self._is_drawn(value):
            self._add_constant(value, "")
        operands = operands_of(self._birth.op) if birth is not None and self._birth is not None else None
        return StoredTrace(
            self._steps, self._storages, birth, Target(len(self._steps) - 1, value.view, element), operands
        )

    def _note_data(self, symptom: Value) -> None:
        """Find the operators that neither a weight nor the birth has a part in."""
        for op in self._trace.ops[: symptom.time]:
            sizes = [self._largest_behind(value) for value in op.inputs]
            if None not in sizes and (self._birth is None or op is not self._birth.op):
                self._largest_of_data[op.index] = max([*filter(None, sizes), *(out.numel for out in op.outputs), 0])

    def _largest_behind(self, value: Value) -> int | None:
        """The size of the largest tensor that it was computed from. None unless all of them are data."""
        memory = value.memory
        owned = self._names.owner_of(memory.storage()) if memory.is_leaf else None
        is_weight = (owned is not None and owned.is_parameter) or (memory.held is not None and memory.held[0].live)
        sizes = [self._largest_of_data.get(op.index) for op, _ in self._trace.writers_of(value)]
        return None if is_weight or None in sizes else max([value.numel, *filter(None, sizes)])

    def _is_drawn(self, value: Value) -> bool:
        """Whether it is a batch, or a statistic, of a larger table. It is stored as it is, and the table is not."""
        writers = self._trace.writers_of(value)
        if not writers or value.layout is not torch.strided or (self._largest_behind(value) or 0) <= value.numel:
            return False
        op, written = writers[0]
        # A replay in another dtype has to compute a half-precision result again.
        return value.dtype not in HALF_TYPES or op.name in _LOOKUPS or value.numel < written.numel

    def _ancestors(self, value: Value) -> list[Op]:
        found: dict[int, Op] = {}
        waiting = [value]
        while waiting:
            value = waiting.pop()
            for op, _ in () if self._is_drawn(value) else self._trace.writers_of(value):
                if op.index not in found:
                    found[op.index] = op
                    waiting += [] if self._is_constant(op) else op.inputs
        return [found[index] for index in sorted(found)]

    def _is_constant(self, op: Op) -> bool:
        """Stored as its result: what cannot run elsewhere, and random fills, which differ between devices."""
        if op.is_native or not op.traits.is_builtin or op.name == "lift_fresh" or policy.refusal(op.function):
            return True
        if any(value.layout is not torch.strided for value in (*op.inputs, *op.outputs)):
            return True
        if op.name in _LOOKUPS and op.inputs[0].memory.is_leaf and op.outputs[0].data is not None:
            # Of a large embedding, the incident holds only the rows that were looked up.
            table, rows = op.inputs[0], op.outputs[0]
            is_birth = self._birth is not None and op is self._birth.op
            if table.memory.nbytes > _LARGE_BYTES and rows.numel * _LOOKUP_SHARE < table.numel and not is_birth:
                return True
        is_fill = op.traits.is_random and len(op.inputs) <= len(op.traits.written)
        return is_fill and all(value.data is not None for value in op.outputs)

    def _store(self, view: View, size: int, data: torch.Tensor | None) -> None:
        if view.storage not in self._storages:
            # NumPy's zeros take no memory until written, and a small view may lie in a huge dataset.
            self._storages[view.storage] = torch.from_numpy(numpy.zeros(size, numpy.uint8))
        if data is not None and data.numel():
            write_quietly(tensor_at(view, self._storages[view.storage]), data)

    def _add(self, op: Op) -> None:
        for value in op.inputs:
            if self._is_drawn(value):
                self._add_constant(self._loaded(op, value), self._label(op))
            self._ensure_live(value)
        args, kwargs = map_leaves((op.args, op.kwargs), Value, lambda value: value.view)
        state = op.random.get(op.outputs[0].device) if isinstance(op.random, dict) and op.outputs else op.random
        summaries = tuple(Summary(value.low, value.high) if value.numel else None for value in op.outputs)
        self._steps.append(
            StoredOp(
                op.function, args, kwargs, tuple(value.view for value in op.outputs), summaries, state, self._label(op)
            )
        )
        self._live.update(value.memory.number for value in op.outputs)

    def _is_dropout_with_mask(self, op: Op) -> bool:
        is_birth = self._birth is not None and op is self._birth.op
        is_dropout = op.name == "native_dropout" and op.named["train"] is not False
        return is_dropout and not is_birth and op.outputs[1].numel <= self._room_for_masks

    def _add_dropout(self, op: Op) -> None:
        """As its mask and the product with that, since no other device draws the same mask."""
        output, mask = op.outputs
        try:
            self._add_constant(self._loaded(op, mask), self._label(op))
        except OutOfReach:
            self._add(op)
            return
        self._room_for_masks -= mask.numel
        share_kept = 1 - op.named["p"]
        arguments = op.inputs[0], mask, 1 / share_kept if share_kept else 0.0
        product = torch.ops.aten.native_dropout_backward.default
        self._add(replace(op, function=product, args=arguments, kwargs={}, outputs=[output], random=None))

    def _ensure_live(self, value: Value) -> None:
        if value.memory.number not in self._live:
            self._store(value.view, value.memory.nbytes, None)
            self._live.add(value.memory.number)

    def _add_constants(self, op: Op) -> None:
        for value in op.outputs:
            self._add_constant(self._loaded(op, value), self._label(op))

    def _loaded(self, op: Op, value: Value) -> Value:
        if value.data is None:
            self._trace.load(op)
        return value

    def _add_constant(self, value: Value, label: str) -> None:
        if value.data is None:
            raise OutOfReach
        data, view = value.data.resolve_conj().resolve_neg(), value.view
        if 0 in view.stride:
            # The elements of an expanded view share their addresses, so only one of each can be written.
            axes = zip(view.size, view.stride, strict=True)
            size = tuple(length if stride else min(length, 1) for length, stride in axes)
            data, view = data[tuple(map(slice, size))], replace(view, size=size)
        data = data.contiguous()
        stored = View(10**9 + len(self._storages), data.dtype, view.size, data.stride(), 0, value.device)
        self._store(stored, data.nbytes, data)
        self._ensure_live(value)
        self._steps.append(
            StoredOp(torch.ops.aten.copy_.default, (view, stored), {}, (view,), (summary_of(data),), None, label)
        )

    def _label(self, op: Op) -> str:
        site = op.where.site
        key = (None if site is None else line_key(site), id(op.where.module))
        if key not in self._labels:
            place = place_of(site)
            self._labels[key] = f"{place.file}:{place.line} {self._names.of(op.where.module) or ''}".strip()
        return self._labels[key]
