"""Kernel or maths: run the guilty operator again, one change at a time, and see what the bad element does.

A kernel is blamed only when repeats disagree, when another implementation in the same dtype is finite, or when the
operands are too small for any intermediate to overflow. A float64 result that fits is never enough by itself.
"""

from __future__ import annotations

import cmath
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeGuard

import torch
from torch import Tensor

from whynan.backend import atomics, torch_compat
from whynan.backend.op_call import OpCall
from whynan.backend.operators import CONVOLUTIONS, MASK_PARAMETERS, MATMULS, POOLS
from whynan.backend.random_state import KeptRandomness
from whynan.backend.switches import turned_off
from whynan.backend.tensors import dense, is_inexact, non_finite, widened
from whynan.kernels import bounds
from whynan.kernels.judgement import Grounds, Judgement, Rerun, RerunKind, Verdict
from whynan.kernels.native import judge_native
from whynan.kernels.plain_forms import plain_form_of
from whynan.kernels.reruns import promoted, run_in_float64, run_on_copies, run_portably
from whynan.support.excerpts import describe_error
from whynan.support.numbers import dtype_name
from whynan.support.trees import leaves

REPEATS = 3
# Within this share of a dtype's largest value, rounding alone decides whether a result overflows.
NEAR_THE_LIMIT = 0.98
# Outputs that are scratch space, left partly unwritten on purpose.
SCRATCH_OUTPUTS = {("ctc_loss", 1), ("scaled_dot_product_efficient_attention", 1)}

Decision = tuple[Verdict, Grounds]
Run = Callable[[], list[Tensor]]


def judge_operator(
    op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], output: int, element: tuple[int, ...]
) -> Judgement:
    """Judge `op`, whose `output`-th tensor was seen non-finite at `element`. Never raises, and changes no operand."""
    inquiry = _Inquiry(OpCall.of(op, args, kwargs), output, tuple(element))
    try:
        # This raises for a higher-order operator, which has no schema and so gets no verdict.
        if not torch_compat.qualified_name(op).startswith("aten::"):
            return inquiry.judge_custom_operator()
        verdict, reason = inquiry.decide()
    except Exception as error:
        verdict, reason = "unknown", Grounds("experiments-failed", error=describe_error(error))
    return Judgement(verdict, reason, tuple(inquiry.experiments))


def fails_on_harmless_operands(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether `op`, with zeros for what is not finite, still makes a bad value where nothing can overflow. One run."""
    call = OpCall.of(op, args, kwargs)
    call = call.changed(Tensor, lambda _, leaf: leaf.detach().nan_to_num(0, 0, 0) if is_inexact(leaf) else leaf)
    result = run_on_copies(call)[0]
    bad = non_finite(result)
    if not bad.any():
        return False
    element = tuple(int(index) for index in torch.unravel_index(bad.flatten().byte().argmax(), bad.shape))
    return _Inquiry(call, 0, element).safe_bound(call, result.dtype, None) is not None


class _Inquiry:
    """The experiments on one bad element."""

    def __init__(self, call: OpCall, output: int, element: tuple[int, ...]) -> None:
        self.call = call
        self.output = output
        self.element = element
        self.experiments: list[Rerun] = []

    def judge_custom_operator(self) -> Judgement:
        """Nothing is known of its intermediates, so float64 is only quoted; guard zones and repeats decide."""
        judgement = judge_native(self.call.function, *self.call.split())
        if judgement.verdict == "maths" and not draws_random_numbers(self.call):
            self._try("float64", partial(run_in_float64, self.call))
        return replace(judgement, experiments=(*judgement.experiments, *self.experiments))

    def decide(self) -> Decision:
        call = self.call
        if decision := self._decide_without_running():
            return decision
        randomness = KeptRandomness.around(call.arguments)
        elements = [self._element_of(run_on_copies(call, randomness)) for _ in range(REPEATS)]
        repeats, dtype = tuple(widened(element).item() for element in elements), elements[0].dtype
        self.experiments += [Rerun("fresh-copy", repeats[:1]), Rerun("repeats", repeats[1:])]
        if randomness.drawn:
            return "maths", Grounds("random")
        exact = self._try("float64", partial(run_in_float64, call))
        if torch.finfo(dtype).bits < 32:
            self._try("float32", lambda: run_on_copies(promoted(call, torch.float32)))
        alternatives = {kind: self._try(kind, run) for kind, run in _other_implementations(call)}

        name, limit = dtype_name(dtype), torch.finfo(dtype).max
        if _is_finite(exact) and abs(exact) > NEAR_THE_LIMIT * limit:
            return "maths", Grounds("beyond-limit" if abs(exact) > limit else "at-limit", name, exact)
        if _is_finite(exact) and self._can_overflow_by_order(limit):
            return "maths", Grounds("order-of-sums", name, exact)
        if finite := sum(map(cmath.isfinite, repeats)):
            if exact is not None and not cmath.isfinite(exact) and self.safe_bound(call, dtype, exact) is None:
                return "maths", Grounds("bad-in-float64", name, exact)
            return "kernel", Grounds("repeats-disagree", runs=REPEATS, finite_runs=finite)
        if (finite_call := self._without_non_finite_operands()) is None:
            return "maths", Grounds("bad-operand")
        for kind, value in alternatives.items():
            if _is_finite(exact) and _is_finite(value) and self._is_finite_by_merit(finite_call, dtype, value, exact):
                return "kernel", Grounds("other-implementation", name, value, implementation=kind)
        if (largest := self.safe_bound(finite_call, dtype, exact)) is not None:
            return "kernel", Grounds("small-operands", name, largest)
        if exact is None:
            return "unknown", Grounds("no-float64")
        return "maths", Grounds("intermediate" if cmath.isfinite(exact) else "bad-in-float64", name, exact)

    def _decide_without_running(self) -> Decision | None:
        call = self.call
        if call.traits.has_side_effects:
            return "unknown", Grounds("side-effects")
        if call.traits.is_empty or (call.name, self.output) in SCRATCH_OUTPUTS:
            return "maths", Grounds("uninitialised")
        if (
            call.function.is_view
            or torch.Tag.inplace_view in call.function.tags
            or call.name.startswith(("as_strided", "resize"))
        ):
            return "maths", Grounds("view")
        if draws_random_numbers(call):
            return "maths", Grounds("random")
        if bounds.has_row_with_nothing_to_attend_to(call):
            return "maths", Grounds("masked-row")
        return None

    def safe_bound(self, call: OpCall, dtype: torch.dtype, exact: complex | None) -> float | None:
        """The largest intermediate, if it and every operand fit the narrowest dtype in play with room to spare."""
        if call.name in POOLS and not _is_finite(exact):
            return None  # A window that lies wholly in the padding is non-finite in any precision.
        dtypes = [dtype, *(tensor.dtype for tensor in leaves(call.inputs, Tensor) if is_inexact(tensor))]
        limit = min(torch.finfo(each).max for each in dtypes)
        if bounds.largest_operand(call) > limit:
            return None
        largest = bounds.largest_intermediate(call, self.output, self.element)
        return largest if largest is not None and largest <= limit / 2 else None

    def _can_overflow_by_order(self, limit: float) -> bool:
        if not atomics.adds_in_any_order(self.call.name, self.call.device):
            return False
        return bounds.largest_partial_sum(self.call, self.output, self.element) > NEAR_THE_LIMIT * limit

    def _is_finite_by_merit(self, finite_call: OpCall, dtype: torch.dtype, value: complex, exact: complex) -> bool:
        """Whether another implementation's finite `value` is more than luck.

        Luck is a wrong finite answer to an ill-conditioned problem, or an order of summation that just avoids
        overflowing the float32 in which every back end accumulates.
        """
        limits = torch.finfo(dtype)
        largest = bounds.largest_intermediate(finite_call, self.output, self.element) or bounds.crude_bound(finite_call)
        is_right = cmath.isclose(value, exact, rel_tol=0.1, abs_tol=math.sqrt(limits.eps))
        return is_right and largest < max(limits.max, torch.finfo(torch.float32).max)

    def _without_non_finite_operands(self) -> OpCall | None:
        """The call with zeros for its infinities and NaNs, or None if that cures the element."""
        inputs = self.call.inputs
        replaced = []

        def zeroed(name: str, leaf: Tensor) -> Tensor:
            if name not in inputs or name in MASK_PARAMETERS or not is_inexact(leaf):
                return leaf
            if leaf.layout != torch.strided or leaf.element_size() == 1 or leaf.isfinite().all():
                return leaf
            replaced.append(name)
            return leaf.detach().nan_to_num(0, 0, 0)

        finite_call = self.call.changed(Tensor, zeroed)
        if not replaced:
            return self.call
        value = self._try("zeroed-operands", partial(run_on_copies, finite_call))
        return None if value is None or cmath.isfinite(value) else finite_call

    def _element_of(self, outputs: list[Tensor]) -> Tensor:
        if not 0 <= self.output < len(outputs):
            raise IndexError(f"it has no output {self.output}")
        # A copy, since a view would keep the whole output alive.
        return dense(outputs[self.output])[self.element].clone()

    def _try(self, kind: RerunKind, run: Run) -> complex | None:
        """Record one experiment, and return the bad element's value in it. None if it could not run."""
        try:
            value = widened(self._element_of(run())).item()
        except Exception as error:
            self.experiments.append(Rerun(kind, error=describe_error(error)))
            return None
        self.experiments.append(Rerun(kind, (value,)))
        return value


def _is_finite(value: complex | None) -> TypeGuard[complex]:
    return value is not None and cmath.isfinite(value)


def draws_random_numbers(call: OpCall) -> bool:
    named = call.with_defaults
    # Attention and recurrent layers carry torch's tag for the sake of a dropout that is usually off.
    has_dropout_off = named.get("dropout_p", named.get("dropout")) == 0
    return bool(leaves(named, torch.Generator)) or (call.traits.is_random and not has_dropout_off)


def _other_implementations(call: OpCall) -> Iterator[tuple[RerunKind, Run]]:
    if plain_form_of(call):
        kind: RerunKind = "no-cudnn" if "cudnn" in call.name else "plain-form"
        yield "attention-maths-path" if "attention" in call.name else kind, partial(run_portably, call)
    elif call.device.type == "cuda" and call.name in CONVOLUTIONS and torch.backends.cudnn.enabled:
        yield "no-cudnn", partial(_run_without, torch.backends.cudnn, call)
    elif call.device.type == "cpu" and call.name in CONVOLUTIONS + MATMULS and _uses_onednn():
        yield "no-onednn", partial(_run_without, torch.backends.mkldnn, call)
    # Half-precision convolutions and matmuls can be very slow on a CPU, and the size of the operands decides those.
    if call.device.type != "cpu" and call.name not in CONVOLUTIONS + MATMULS:
        yield "cpu", lambda: run_portably(call.on_cpu())


def _uses_onednn() -> bool:
    return bool(torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled)


def _run_without(backend: Any, call: OpCall) -> list[Tensor]:
    with turned_off(backend):
        return run_on_copies(call)
