"""Smaller traces cut from a larger one."""

from __future__ import annotations

from dataclasses import replace

import numpy
import torch

from whynan.backend.tensors import write_quietly
from whynan.portable.stored_trace import StoredOp, StoredTrace, Target
from whynan.portable.views import inputs_of, map_views, storage_spans, tensor_at
from whynan.support.trees import leaves, map_leaves
from whynan.trace.view import View

# Kernels choose their vector code by the address, so a cropped storage keeps its alignment.
_ALIGNMENT = 64


def cropped(trace: StoredTrace) -> StoredTrace:
    """Drop the stored bytes before and after what the trace touches: a batch is often a slice of the whole dataset."""
    spans = storage_spans(trace)
    starts = {storage: start - start % _ALIGNMENT for storage, (start, _) in spans.items()}

    def shifted(view: View) -> View:
        return replace(view, offset=max(0, view.offset - starts.get(view.storage, 0) // view.dtype.itemsize))

    # An `out=` argument is stored empty and grows when it is written, so it needs no first bytes.
    storages = {
        storage: raw[starts[storage] : spans[storage][1]]
        for storage, raw in trace.storages.items()
        if storage in spans and len(raw)
    }
    return replace(map_views(trace, shifted), storages=storages)


def up_to_birth(trace: StoredTrace, birth: Target) -> StoredTrace:
    """The birth and its ancestors."""
    needed = {birth.view.storage}
    ops: list[StoredOp] = []
    for op in reversed(trace.ops[: birth.after + 1]):
        if any(view.storage in needed for view in op.outputs):
            needed.update(view.storage for view in inputs_of(op))
            ops.append(op)
    target = replace(birth, after=len(ops) - 1)
    return StoredTrace(ops[::-1], trace.storages, target, target)


def birth_operator(trace: StoredTrace, birth: Target) -> StoredTrace:
    """The birth's operator alone, on the operands that it really had."""
    op = trace.ops[birth.after]
    numbers: dict[tuple[torch.device, int], int] = {}
    storages: dict[int, torch.Tensor] = {}

    def stored(tensor: torch.Tensor) -> View:
        number = numbers.setdefault((tensor.device, tensor.untyped_storage().data_ptr()), len(numbers))
        view = View.of(tensor, number)
        if number not in storages:
            # Not the storage itself: what lies between a view's elements may be the rest of a table.
            storages[number] = torch.from_numpy(numpy.zeros(tensor.untyped_storage().nbytes(), numpy.uint8))
        if tensor.numel():
            write_quietly(tensor_at(view, storages[number]), tensor)
        return view

    args, kwargs = map_leaves(trace.birth_operands, torch.Tensor, stored)
    # The operands may be copies, laid out differently from the views in the trace.
    operands: dict[View, View] = dict(zip(inputs_of(op), leaves((args, kwargs), View), strict=True))
    fresh: dict[int, int] = {}

    def renumbered(view: View) -> View:
        if view in operands:
            return operands[view]
        return replace(view, storage=fresh.setdefault(view.storage, len(numbers) + len(fresh)))

    if birth.view not in op.outputs:
        raise ValueError("the bad element is not in one of its outputs")
    alone = replace(op, args=tuple(args), kwargs=kwargs, outputs=tuple(renumbered(view) for view in op.outputs))
    target = Target(0, renumbered(birth.view), birth.element)
    return StoredTrace([alone], storages, target, target)
