"""Why an operator made a non-finite value from finite ones. Each rule keeps its sentence beside its test."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from whynan.backend.operators import CTC_LOSSES
from whynan.diagnose.facts import Explanation
from whynan.support.numbers import number, places, plural


@dataclass(frozen=True, slots=True)
class Argument:
    """One operand, as far as the bad element depends on it."""

    # What the user called it, in backticks, if that is known.
    text: str | None
    low: float
    high: float
    count: int = 1
    # Over the whole tensor.
    zeros: int = 0
    total: int = 1

    @property
    def extreme(self) -> float:
        return self.low if -self.low > self.high else self.high


@dataclass(frozen=True, slots=True)
class Evidence:
    """One bad element of an operator's output, and what it was computed from. `bad` of `total` elements are like it."""

    name: str
    dtype: str
    limit: float
    result: float
    # The same element computed in float64, if that could be done.
    true_value: float | None
    # By parameter name, in the operator's order.
    arguments: dict[str, Argument]
    options: dict[str, object] = field(default_factory=dict)
    bad: int = 1
    total: int = 1

    def nth(self, position: int) -> Argument:
        return list(self.arguments.values())[position]

    @property
    def epsilon(self) -> object:
        """cuDNN's operators spell it out."""
        return self.options.get("eps", self.options.get("epsilon"))

    @property
    def where(self) -> str:
        return places(self.bad, self.total)


class Rule(NamedTuple):
    """One way in which operators go non-finite. `explain` returns None where it does not apply."""

    # Empty for a rule that any operator may meet.
    ops: tuple[str, ...]
    explain: Callable[[Evidence], Explanation | None]


def _is_zero(argument: Argument, role: str) -> str:
    return f"{argument.text or role} is 0{places(max(argument.zeros, 1), argument.total)}."


def _division(e: Evidence) -> Explanation | None:
    top, bottom = {"addcdiv": (1, 2), "reciprocal": (None, 0)}.get(e.name, (0, 1))
    if e.nth(bottom).low != 0:
        return None
    summary = f"{e.options.get('numerator') or 1 if top is None else number(e.nth(top).low)} / 0"
    return Explanation("zero-division", summary, _is_zero(e.nth(bottom), "The divisor"), bottom, "zero")


def _power(e: Evidence) -> Explanation | None:
    base = e.nth(0)
    exponent = {"sqrt": 0.5, "rsqrt": -0.5}.get(e.name) or e.nth(1).low
    call = f"{e.name}({number(base.low)})" if e.name != "pow" else f"({number(base.low)}) ** {number(exponent)}"
    if base.low == 0 and exponent < 0:
        return Explanation("zero-division", call.replace("(0) ", "0 "), _is_zero(base, "The base"), 0, "zero")
    if base.low < 0 and exponent != int(exponent):
        detail = f"{base.text or 'The base'} is negative{e.where}, and has no real power of {number(exponent)}."
        return Explanation("domain", call, detail, 0, "negative")
    return None


def _logarithm(e: Evidence) -> Explanation | None:
    position = 1 if e.name == "xlogy" else 0
    argument, edge = e.nth(position), -1.0 if e.name == "log1p" else 0.0
    call = f"{'log' if position else e.name}({number(argument.low)})"
    if argument.low > edge:
        return None
    if argument.low == 0:
        return Explanation("domain", call, _is_zero(argument, "The argument"), position, "zero")
    detail = f"{argument.text or 'The argument'} is {'' if argument.low == edge else 'below '}{number(edge)}{e.where}."
    return Explanation("domain", call, detail, position, "value" if argument.low == edge else "negative")


_RANGES = {
    "acos": "from -1 to 1",
    "asin": "from -1 to 1",
    "atanh": "strictly between -1 and 1",
    "erfinv": "strictly between -1 and 1",
    "logit": "strictly between 0 and 1",
    "special_ndtri": "strictly between 0 and 1",
    "acosh": "of 1 or more",
    "lgamma": "other than 0 and the negative integers",
    "digamma": "other than 0 and the negative integers",
}


def _out_of_range(e: Evidence) -> Explanation | None:
    argument = e.nth(0)
    if e.true_value is not None and math.isfinite(e.true_value):
        return None
    detail = f"{e.name} takes values {_RANGES[e.name]}. {argument.text or 'Its argument'} is outside that{e.where}."
    return Explanation(
        "domain", f"{e.name}({number(argument.low)})", detail, 0, "zero" if argument.low == 0 else "value"
    )


def _too_few(e: Evidence) -> Explanation | None:
    argument, correction = e.nth(0), e.options.get("correction")
    correction = 1 if not isinstance(correction, int | float) else correction
    if argument.count > correction:
        return None
    kind = "deviation" if e.name.startswith("std") else "variance"
    detail = (
        f"{argument.text or 'The input'} has {plural(argument.count, 'element')} to reduce, and the unbiased {kind} "
        f"divides by {argument.count} - {correction:g}. An epsilon added afterwards cannot help."
    )
    return Explanation("empty-reduction", f"{kind} of {plural(argument.count, 'element')}", detail, 0, "shape")


_NO_MEANS = ("logsumexp", "median", "nanmedian")


def _nothing_to_reduce(e: Evidence) -> Explanation | None:
    empty = next((position for position, argument in enumerate(e.arguments.values()) if argument.total == 0), None)
    if empty is None:
        return None
    subject = e.nth(empty).text or "The input"
    if e.name in _NO_MEANS:
        detail = f"{subject} has no elements, and `{e.name}` gives {number(e.result)} for none."
        return Explanation("empty-reduction", f"{e.name} of nothing", detail, empty, "shape")
    detail = f"{subject} has no elements, so their mean is 0 / 0."
    return Explanation("empty-reduction", "mean of nothing", detail, empty, "shape")


def _all_ignored(e: Evidence) -> Explanation | None:
    target, ignored = e.arguments["target"], e.options.get("ignore_index")
    if target.total and target.low == target.high == ignored:
        detail = f"All {target.total:,} targets are {ignored}, the ignored index, so the mean loss is 0 / 0."
        return Explanation("empty-reduction", "every target is ignored", detail, 1, "value")
    if e.options.get("total_weight") == 0 and "weight" in e.arguments and target.total:
        detail = "The class weights of the targets in this batch sum to 0, and the mean loss divides by that."
        return Explanation("zero-division", "0 / 0", detail, 2, "zero")
    return None


def _no_alignment(e: Evidence) -> Explanation | None:
    if e.result != math.inf:
        return None
    lengths = e.options.get("lengths")
    counts = ": {} frames for {} labels".format(*lengths) if isinstance(lengths, tuple) else ""
    detail = f"CTC found no alignment{e.where}{counts}. A target needs a frame per label, and one more per repeat."
    guilty = list(e.arguments).index("input_lengths") if "input_lengths" in e.arguments else None
    return Explanation("domain", "log(0) in the CTC loss", detail, guilty, "value")


def _flat_norm(e: Evidence) -> Explanation | None:
    variance = e.arguments.get("running_var")
    if variance is not None and variance.low < 0 and not e.options.get("training"):
        detail = f"The running variance is {number(variance.low)}, and the norm takes its square root."
        return Explanation(
            "domain", "root of a negative variance", detail, list(e.arguments).index("running_var"), "negative"
        )
    if e.epsilon == 0 and e.true_value is not None and not math.isfinite(e.true_value):
        return Explanation("zero-division", "0 / 0", "The input is constant and the norm's `eps` is 0.", 0, "value")
    return None


def _fused_update(e: Evidence) -> Explanation | None:
    squares, gradient = e.arguments.get("exp_avg_sqs") or e.arguments["state_sums"], e.arguments["grads"]
    if e.epsilon != 0 or squares.low != 0 or gradient.low != 0:
        return None
    detail = (
        f"The gradient and the sum of its squares are 0{e.where}, and the update divides by that plus an `eps` of 0."
    )
    return Explanation("zero-division", "0 / 0", detail, list(e.arguments).index("grads"), "zero")


def _singular_matrix(e: Evidence) -> Explanation | None:
    if "det" in e.name or "cholesky" in e.name:
        detail = f"{e.nth(0).text or 'The matrix'} is singular or not positive definite."
        return Explanation("domain", "a matrix outside the domain", detail, 0, "value")
    return Explanation(
        "zero-division", "a singular matrix", f"{e.nth(0).text or 'The matrix'} has no inverse.", 0, "value"
    )


def _overflow(e: Evidence) -> Explanation | None:
    if not e.arguments:
        return None
    largest = max(range(len(e.arguments)), key=lambda position: abs(e.nth(position).extreme))
    extreme, limit = e.nth(largest).extreme, f"{e.dtype}'s {number(e.limit)}"
    summary = f"{e.dtype} overflow"
    if e.name in ("exp", "expm1", "sinh", "cosh"):
        detail = f"{e.name}({number(extreme)}) is above {limit}{e.where}. It overflows past {math.log(e.limit):.1f}."
        return Explanation("overflow", f"{e.name}({number(extreme)}) overflows {e.dtype}", detail, 0, "large")
    true_value = e.true_value
    if true_value is not None and math.isfinite(true_value) and abs(true_value) > e.limit:
        detail = f"{number(true_value)} is {'above' if true_value > 0 else 'beyond'} {limit}{e.where}."
        return Explanation("overflow", summary, detail, None, "large")
    can_overflow = abs(extreme) * abs(extreme) * max(argument.count for argument in e.arguments.values()) > e.limit
    if can_overflow or (math.isinf(e.result) and e.name in ("pow", "div", "mul", "prod", "cumprod", "exp2")):
        detail = f"An operand reaches {number(extreme)}, and a step on the way to the result passes {limit}{e.where}."
        return Explanation("overflow", summary, detail, None, "large")
    return None


def _subnormal_divisor(e: Evidence) -> Explanation | None:
    """A complex division squares its divisor on the way."""
    divisor = e.nth(1)
    if not e.dtype.startswith("complex") or not 0 < divisor.low**2 * e.limit < 1:
        return None
    detail = f"{divisor.text or 'The divisor'} is only {number(divisor.low)}{e.where}. Its square rounds to 0."
    return Explanation("underflow", "a divisor too small to square", detail, 1, "small")


def _lost_epsilon(e: Evidence) -> Explanation | None:
    epsilon = e.epsilon
    is_cured_by_width = e.true_value is not None and math.isfinite(e.true_value)
    if e.dtype == "float16" and isinstance(epsilon, float) and 0 < epsilon < 3e-8 and is_cured_by_width:
        detail = f"`eps` is {number(epsilon)}, which rounds to 0 in float16."
        return Explanation("underflow", "an epsilon rounds to 0", detail, 0, "value")
    return None


_NORMS = ("native_batch_norm", "native_batch_norm_legit_no_training", "cudnn_batch_norm", "native_layer_norm")
_MATRICES = ("linalg_slogdet", "linalg_cholesky_ex", "linalg_inv_ex", "linalg_solve_ex", "linalg_solve_triangular")

# The first rule that has an explanation wins.
RULES = (
    Rule(("std", "var", "std_mean", "var_mean"), _too_few),
    Rule(("nll_loss_forward", "nll_loss2d_forward"), _all_ignored),
    Rule((), _nothing_to_reduce),
    Rule(("div", "floor_divide", "remainder", "fmod", "reciprocal", "addcdiv"), _division),
    Rule(("pow", "sqrt", "rsqrt"), _power),
    Rule(("log", "log2", "log10", "log1p", "xlogy"), _logarithm),
    Rule(tuple(_RANGES), _out_of_range),
    Rule(CTC_LOSSES, _no_alignment),
    Rule((*_NORMS, "native_group_norm", "miopen_batch_norm", "fused_rms_norm"), _flat_norm),
    Rule(("fused_adam", "fused_adamw", "fused_adagrad"), _fused_update),
    Rule(_MATRICES, _singular_matrix),
    Rule(("div",), _subnormal_divisor),
    Rule((), _overflow),
    Rule((), _lost_epsilon),
)


def explain(evidence: Evidence) -> Explanation:
    for rule in RULES:
        if (not rule.ops or evidence.name in rule.ops) and (explanation := rule.explain(evidence)) is not None:
            return explanation
    ranges = ", ".join(f"{number(a.low)} to {number(a.high)}" for a in evidence.arguments.values())
    detail = f"`{evidence.name}` gave {number(evidence.result)}{evidence.where} from finite operands"
    return Explanation(
        "unknown", f"{evidence.name} of finite values", f"{detail} ({ranges})." if ranges else f"{detail}."
    )


def in_backward(explanation: Explanation, evidence: Evidence, forward: str, at: float | None) -> Explanation:
    """The same finding, said of the derivative of the forward operator `forward`, whose operand was `at`."""
    true_value = evidence.true_value
    is_singular = explanation.cause in ("zero-division", "domain") or (
        explanation.cause == "unknown" and true_value is not None and not math.isfinite(true_value)
    )
    if not is_singular:
        return explanation._replace(detail=f"In the derivative of `{forward}`: {explanation.detail}")
    point = "" if at is None else f" at {number(at)}"
    computes = "" if explanation.cause == "unknown" else f": backward computes {explanation.summary}"
    detail = f"`{forward}` has no finite derivative{point}{computes}{evidence.where}."
    return explanation._replace(cause="singular-gradient", summary=f"the derivative of {forward}{point}", detail=detail)
