"""Several births may reach one symptom, as when each layer overflows for another sample. The first is wanted.

Walking back finds one of them. Whether an earlier one matters too is settled by carrying its bad elements forward.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from whynan.backend.tensors import non_finite
from whynan.support.trees import leaves
from whynan.trace.elements import comparable
from whynan.trace.graph import Op, Point, Trace, Value
from whynan.trace.probe import FINITE_FILL, run_whole

# For each value as it was read, by id: the elements that are bad because of one birth.
Taint = dict[int, Tensor]


def bad_ancestors(trace: Trace, symptom: Value) -> list[Op]:
    """The operators with a non-finite output that `symptom` descends from, in order."""
    found: dict[int, Op] = {}
    waiting = [symptom]
    while waiting:
        for op, written in trace.writers_of(waiting.pop()):
            if written.was_bad and op.index not in found:
                found[op.index] = op
                waiting += op.inputs
    return [found[index] for index in sorted(found)]


def is_computed_source(trace: Trace, op: Op) -> bool:
    """Whether every input of `op` is finite, so that a bad output is its own."""
    scalars = (number for given in op.named.values() for number in leaves(given, float))
    if not op.inputs or op.traits.is_empty or op.traits.is_collective or not all(map(math.isfinite, scalars)):
        return False
    if any(written.was_bad for value in op.inputs for _, written in trace.writers_of(value)):
        return False
    return not any(value.data is not None and _bad(value).any() for value in op.inputs if value.memory.is_leaf)


def taint_from(source: Op, ops: list[Op], symptom: Value) -> Taint | None:
    """None if nothing of `source` reaches the symptom. `ops` are the symptom's bad ancestors, with their values."""
    # For each storage, a flag per element that says whether it is tainted now.
    shadows: dict[int, Tensor] = {}
    taint: Taint = {}

    def shadow_of(value: Value) -> Tensor:
        key = id(value.memory)
        if key not in shadows:
            shadows[key] = torch.zeros(
                value.memory.nbytes // value.dtype.itemsize + 1, dtype=torch.bool, device=value.device
            )
        return shadows[key].as_strided(value.size, value.view.stride, value.view.offset)

    def read(value: Value) -> Tensor | None:
        mask = shadow_of(value) & _bad(value) if id(value.memory) in shadows and value.is_inexact else None
        if mask is not None and mask.any():
            taint[id(value)] = mask
        return taint.get(id(value))

    for op in (op for op in ops if op.index >= source.index):
        reached = [value for value in op.inputs if read(value) is not None]
        if op is source:
            masks = [_bad(value) for value in op.outputs]
        elif reached:
            masks = _passed_on(op, taint)
        else:
            masks = [torch.zeros((), dtype=torch.bool) for _ in op.outputs]
        for value, mask in zip(op.outputs, masks, strict=False):
            if value.is_inexact and value.numel and (id(value.memory) in shadows or mask.any()):
                shadow_of(value).copy_(mask)
    return taint if read(symptom) is not None else None


def _passed_on(op: Op, taint: Taint) -> list[Tensor]:
    """What is bad with the tainted inputs alone, less what the operator makes bad by itself."""
    bad = {id(value): _bad(value) for value in op.inputs if value.is_inexact}
    is_alone = all(not mask.any() or (key in taint and taint[key].equal(mask)) for key, mask in bad.items())
    others = {key: mask & ~taint[key] if key in taint else mask for key, mask in bad.items()}
    with_taint = [_bad(value) for value in op.outputs] if is_alone else _bad_once_replaced(op, others)
    if not any(_infinite(value).any() for value in op.outputs if value.was_bad) and not op.traits.is_pointwise:
        # Nothing overflowed here. If a NaN is this operator's own after all, the walk back finds that out.
        return with_taint
    return [mask & ~own for mask, own in zip(with_taint, _bad_once_replaced(op, bad), strict=False)]


def born_here(op: Op) -> list[Tensor]:
    """For each output, the elements that are bad whatever the operator is handed in place of its bad inputs."""
    bad = {id(value): _bad(value) for value in op.inputs if value.is_inexact and value.data is not None}
    if not any(mask.any() for mask in bad.values()):
        return [_bad(value) for value in op.outputs]
    return [mask & _bad(value) for mask, value in zip(_bad_once_replaced(op, bad), op.outputs, strict=False)]


def _bad_once_replaced(op: Op, masks: dict[int, Tensor]) -> list[Tensor]:
    """The outputs' bad elements, once the masked input elements are made finite."""

    def replaced(value: Value) -> Tensor:
        assert value.data is not None
        return value.data.masked_fill(masks[id(value)], FINITE_FILL) if id(value) in masks else value.data

    outputs = run_whole(op, replaced)
    if outputs is None:
        return [torch.zeros_like(_bad(value)) for value in op.outputs]
    return [non_finite(output) for output in outputs]


def _infinite(value: Value) -> Tensor:
    assert value.data is not None
    return comparable(value.data).isinf()


def _bad(value: Value) -> Tensor:
    assert value.data is not None
    return non_finite(value.data)


def born_mask(point: Point) -> Tensor:
    """The elements that this operator made bad in the same way, leaving out those it was handed bad."""
    assert point.value.data is not None
    numbers = comparable(point.value.data)
    mask = ~numbers.isfinite()
    outputs = zip(point.op.outputs, born_here(point.op), strict=False) if point.op.has_data else ()
    born = next((own for value, own in outputs if value is point.value), mask)
    if not born[point.element]:
        return numbers.isnan() if numbers[point.element].isnan() else mask
    # A log makes -inf of zeros, and `mask * -inf` of ones. Unlike the NaN beside it, that may well be harmless.
    makes_both = point.op.name.startswith(("log", "pow", "rsqrt")) or any(map(math.isinf, leaves(point.op.args, float)))
    return born & numbers.isnan() if makes_both and numbers[point.element].isnan() else born
