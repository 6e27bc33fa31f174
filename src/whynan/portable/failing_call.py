"""One operator call that makes a non-finite value, and the test of whether a changed call still fails the same way."""

from __future__ import annotations

import contextlib
import itertools
import math
from dataclasses import dataclass, replace
from typing import Any

import torch

from whynan.backend.op_call import OpCall
from whynan.backend.random_state import borrowed_state
from whynan.backend.tensors import as_real, is_inexact
from whynan.backend.torch_compat import TorchDispatchMode
from whynan.errors import UsageError
from whynan.portable import machine, memory, policy, retarget, substitutes
from whynan.portable.stored_trace import StoredTrace
from whynan.support.trees import keyed_leaves, leaves, map_leaves
from whynan.trace.view import View

# Where a call leaves a tensor: the name of a mutated argument or "" for the result, then indices into nested lists.
OutputPath = tuple[str, tuple[int, ...]]

# Random operators are tried, and shown in the script, with this seed.
SEED = 0


class NoScript(Exception):
    """Why one operator cannot be shown on its own, as the end of a sentence."""


class NoKernel(NoScript):
    """This device refuses the call as it was recorded."""

    def __init__(self, call: OpCall) -> None:
        super().__init__(f"{call.function} cannot be run on this machine; export it where it happened")
        self.call = call


@dataclass(frozen=True, slots=True)
class FailingCall(OpCall):
    """A call on dense tensors, and where its bad value appears."""

    output_path: OutputPath
    output_device: torch.device

    def with_tensors(self, tensors: list[torch.Tensor]) -> FailingCall:
        supply = iter(tensors)
        return self.changed(torch.Tensor, lambda *_: next(supply).contiguous())

    def outputs(self) -> dict[OutputPath, torch.Tensor]:
        """Run on copies. Raises whatever the kernel does."""
        copy = self.changed(torch.Tensor, lambda _, tensor: tensor.clone())
        with borrowed_state({self.output_device: torch.Generator(self.output_device).manual_seed(SEED).get_state()}):
            returned = substitutes.invoke_untrusted(copy, memory.LIMIT_BYTES)
        return _by_path({"": returned} | copy.written, torch.Tensor)

    def output(self) -> torch.Tensor | None:
        """None if the kernel rejects the arguments."""
        try:
            return self.outputs()[self.output_path]
        except Exception:  # Most guesses at a smaller call do not fit together, and each kernel says so its own way.
            return None


def where_like(tensor: torch.Tensor, bad: float) -> torch.Tensor:
    """A mask of the elements that are the same kind of non-finite as `bad`."""
    values = as_real(tensor)
    mask = values.isnan() if math.isnan(bad) else values == bad
    return mask.any(-1) if tensor.is_complex() else mask


def from_trace(recorded: StoredTrace, device: torch.device | None) -> tuple[FailingCall, tuple[int, ...]]:
    """The call that a one-operator trace makes, and the element that went bad."""
    trace = retarget.on_device(recorded, device)
    op, birth = trace.ops[0], trace.birth
    assert birth is not None
    if op.call.traits.is_empty:
        raise NoScript("the value came from uninitialised memory, which no script can repeat")
    try:
        arguments = machine.Machine(trace, memory.LIMIT_BYTES).call_of(op).arguments
    except UsageError as error:
        raise NoScript(str(error)) from None
    arguments = map_leaves(arguments, torch.Tensor, lambda tensor: tensor.resolve_conj().resolve_neg().clone())
    call = FailingCall(op.function, arguments, ("", ()), birth.view.device)
    try:
        outputs = call.outputs()
    except Exception:
        raise NoKernel(call) from None

    # An operand that is also an output was written in place; anything else is the result in that position.
    paths = [path for path, view in _by_path(op.call.written, View).items() if view == birth.view]
    paths += [path for path, view in zip(outputs, op.outputs, strict=False) if view == birth.view]
    if not paths or tuple(outputs[paths[0]].shape) != birth.view.size:
        raise NoScript(f"{op.function} gives other outputs on this machine")
    return replace(call, output_path=paths[0]), birth.element


def inside_substitute(call: OpCall) -> tuple[FailingCall, tuple[int, ...]] | None:
    """Where a replay's substitute for `call` first makes a bad value: a call that any device can run."""
    watcher = _FirstMaker()
    with contextlib.suppress(Exception), watcher:
        substitutes.run_somehow(call, memory.LIMIT_BYTES)
    return watcher.found


class _FirstMaker(TorchDispatchMode):
    """Notes the first operator to return a NaN or an infinity of a kind that it was not given, as a mask is."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.found: tuple[FailingCall, tuple[int, ...]] | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = OpCall.of(func, args, kwargs or {})
        is_real = all(tensor.is_cpu for tensor in call.tensors) and not call.traits.is_empty
        if self.found is not None or not is_real or policy.refusal(func):
            return func(*args, **(kwargs or {}))
        before = call.changed(torch.Tensor, lambda _, tensor: tensor.detach().clone()).arguments
        returned = func(*args, **(kwargs or {}))
        given = [*leaves(before, torch.Tensor), *map(torch.tensor, leaves(before, float))]
        outputs = _by_path({"": returned} | call.written, torch.Tensor)
        for (path, output), bad in itertools.product(outputs.items(), (math.nan, math.inf, -math.inf)):
            places = where_like(output, bad).nonzero()[:1].tolist() if output.is_cpu and is_inexact(output) else []
            if places and not any(where_like(tensor, bad).any() for tensor in given if is_inexact(tensor)):
                self.found = FailingCall(func, before, path, output.device), tuple(places[0])
                break
        return returned


def _by_path(values: dict[str, Any], kind: type) -> dict[OutputPath, Any]:
    return {(keys[0], keys[1:]): leaf for keys, leaf in keyed_leaves(values) if isinstance(leaf, kind)}
