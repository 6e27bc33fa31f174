"""Run a decoded trace one operator at a time."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from whynan.backend.op_call import OpCall
from whynan.backend.operators import outputs_of
from whynan.backend.random_state import KeptRandomness, borrowed_state
from whynan.backend.tensors import copy_into
from whynan.portable import memory, substitutes
from whynan.portable.stored_trace import StoredOp, StoredTrace, Summary, Target
from whynan.portable.views import inputs_of, storage_spans, tensor_at, worst_part
from whynan.support.trees import leaves
from whynan.trace.view import View

# For each output of an operator, the shape that this machine gave it. None for one that it has no match for.
Shapes = list[tuple[int, ...] | None]

# Their outputs after the first are notes for the backward pass, which each device's kernel shapes in its own way.
_NOTES_DIFFER_BY_DEVICE = (
    *("native_batch_norm", "native_batch_norm_legit", "native_batch_norm_legit_no_training"),
    *("batch_norm_with_update", "batch_norm_no_update"),
    *("log_sigmoid_forward", "embedding_bag", "embedding_bag_forward_only", "ctc_loss"),
)


class Machine:
    """The storages of one run. Each is allocated at its first use and freed after its last."""

    def __init__(self, trace: StoredTrace, memory_limit: int) -> None:
        memory.check_declared(trace, memory_limit)
        self._trace = trace
        self._memory_limit = memory_limit
        self._sizes = {storage: end for storage, (_, end) in storage_spans(trace).items()}
        self._live: dict[int, torch.Tensor] = {}
        self._last_used: defaultdict[int, list[int]] = defaultdict(list)
        for storage, (_, last) in memory.lifetimes(trace).items():
            self._last_used[last].append(storage)
        # Workspaces that a plain form does not make.
        self._unmade: set[int] = set()
        # Notes for the backward pass that this device's kernel keeps in another shape, by their recorded view.
        self._in_own_shape: dict[View, torch.Tensor] = {}
        # By the operator's index.
        self.substituted: dict[int, frozenset[substitutes.Substitute]] = {}

    def tensor(self, view: View) -> torch.Tensor:
        if not view.numel:
            return torch.empty(view.size, dtype=view.dtype, device=view.device)
        if view.storage not in self._live:
            size, stored = self._sizes[view.storage], self._trace.storages.get(view.storage)
            self._live[view.storage] = (
                torch.zeros(size, dtype=torch.uint8, device=view.device)
                if stored is None
                else stored[:size].to(view.device, copy=True)
            )
        return tensor_at(view, self._live[view.storage])

    def value_at(self, target: Target) -> float:
        if target.view.storage in self._unmade or target.view in self._in_own_shape:
            raise substitutes.NotPortable("the bad element lies in an output that only the recorded kernel has")
        return worst_part(self.tensor(target.view)[target.element])

    def call_of(self, op: StoredOp) -> OpCall:
        """With tensors in place of views."""
        own = self._in_own_shape
        call = op.call.changed(View, lambda _, view: own[view] if view in own else self.tensor(view))
        overrides: dict[str, Any] = {"pin_memory": False} if "pin_memory" in call.arguments else {}
        if op.outputs and not call.tensors:
            # A factory without these would use this process's defaults rather than those of the recording.
            for name in ("dtype", "device"):
                if name in call.traits.parameters and call.arguments.get(name) is None:
                    overrides[name] = getattr(op.outputs[0], name)
        return OpCall(call.function, call.arguments | overrides)

    def run(self, index: int) -> Shapes:
        freed = self._last_used.pop(index - 1, ())
        for storage in freed:
            self._live.pop(storage, None)
        self._in_own_shape = {view: own for view, own in self._in_own_shape.items() if view.storage not in freed}
        op = self._trace.ops[index]
        if op.call.traits.is_empty:
            for view, summary in zip(op.outputs, op.summaries, strict=True):
                tensor = self.tensor(view)
                copy_into(tensor, tensor.new_full((), garbage_like(view, summary)).expand(view.size))
            return [view.size for view in op.outputs]

        call = self.call_of(op)
        randomness: AbstractContextManager[None] = nullcontext()
        if op.outputs and op.rng_state is not None:
            randomness = borrowed_state({op.outputs[0].device: op.rng_state.clone()})
        elif call.traits.is_random:
            randomness = KeptRandomness(view.device for view in op.outputs)
        reads_unmade = any(view.storage in self._unmade for view in inputs_of(op))
        with randomness:
            ran = substitutes.run_somehow(call, self._memory_limit, needs_plain_form=reads_unmade)
        if ran.substitutes:
            self.substituted[index] = ran.substitutes
        if "plain form" in ran.substitutes:
            return self._store_by_shape(op, ran.returned)
        return self._store_in_order(op, ran)

    def _store_in_order(self, op: StoredOp, ran: substitutes.Ran) -> Shapes:
        returned, shapes = ran.returned, Shapes(view.size for view in op.outputs)
        if len(leaves(returned, torch.Tensor)) > len(op.outputs) and "output_mask" in ran.call.arguments:
            # Some back ends return gradients that were not asked for.
            returned = list(itertools.compress(returned, ran.call.arguments["output_mask"]))
        results = leaves(returned, torch.Tensor)
        if "float32" in ran.substitutes:
            # Otherwise the outputs beyond the results are mutated arguments, which the kernel has already written.
            results = outputs_of(returned, leaves(ran.call.written, torch.Tensor))
        for position, (result, view) in enumerate(zip(results, op.outputs, strict=False)):
            if tuple(result.shape) == view.size:
                _store_result(result, self.tensor(view))
            elif position and op.call.name in _NOTES_DIFFER_BY_DEVICE:
                self._in_own_shape[view], shapes[position] = result, None
            else:
                shapes[position] = tuple(result.shape)
        return shapes

    def _store_by_shape(self, op: StoredOp, results: list[torch.Tensor]) -> Shapes:
        """A kernel and its plain form order their outputs alike, and either may have some that the other lacks."""
        shapes: Shapes = [None] * len(op.outputs)
        start = 0
        for result in results:
            fitting = (position for position in range(start, len(shapes)) if _fits(result, op.outputs[position]))
            if (position := next(fitting, None)) is not None:
                _store_result(result, self.tensor(op.outputs[position]))
                shapes[position], start = tuple(result.shape), position + 1
        if results and not start:
            raise substitutes.NotPortable("its portable form gives outputs of other shapes")
        known = self._live.keys() | self._trace.storages.keys()
        self._unmade |= {view.storage for view in op.outputs if view.numel and view.storage not in known}
        return shapes


def _fits(result: torch.Tensor, view: View) -> bool:
    return tuple(result.shape) == view.size and result.is_floating_point() == view.dtype.is_floating_point


def garbage_like(view: View, recorded: Summary | None) -> float:
    """What stands in for uninitialised memory: the non-finite value that it held, or else zero."""
    if recorded is None or not (view.dtype.is_floating_point or view.dtype.is_complex):
        return 0
    return next((bound for bound in (recorded.high, recorded.low) if not math.isfinite(bound)), 0)


def _store_result(result: torch.Tensor, destination: torch.Tensor) -> None:
    """Put a result in its recorded layout, which later views rely on whatever strides this kernel chose."""
    if result.data_ptr() != destination.data_ptr() or result.stride() != destination.stride():
        copy_into(destination, result)
