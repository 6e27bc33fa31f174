"""Guards for one call of torch's. Each touches only the places where an operand lies on the edge of its domain."""

from __future__ import annotations

import ast
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from whynan.fixes.layers import WrittenCalls
from whynan.fixes.phrases import Phrase, phrase
from whynan.fixes.proposals import Proposal, Situation, placed
from whynan.fixes.propose import upstream
from whynan.fixes.propose.operands import OperandValues
from whynan.fixes.rewrites import Rewrite, can_fill, filled
from whynan.fixes.running_edits import RunningEdit
from whynan.records import Edit, FixEffect
from whynan.source.expressions import WrittenCall
from whynan.source.settings.setting import number_text
from whynan.source.syntax import callee
from whynan.source.user_file import UserFile
from whynan.trace.graph import Trace, Value
from whynan.trace.reach import born_mask

POSITIVE = ("log", "log2", "log10", "sqrt", "rsqrt", "pow", "reciprocal")
_DIVIDING = ("div", "rsqrt", "reciprocal")
_BOUNDED = ("acos", "asin", "atanh", "erfinv")
_DOMAINS = dict.fromkeys(_BOUNDED, (-1.0, 1.0)) | {"log1p": (-1.0, math.inf), "acosh": (1.0, math.inf)}
_DOMAINS |= {name: (0.0, math.inf) for name in POSITIVE if name != "reciprocal"}
# The smallest powers of ten that still differ from 1 when they are taken from it.
_STEPS_FROM_ONE = {torch.float16: ("1e-3",), torch.bfloat16: ("1e-2",)}
_MEANS = (
    "mean",
    "cross_entropy",
    "nll_loss",
    "mse_loss",
    "l1_loss",
    "smooth_l1_loss",
    "binary_cross_entropy_with_logits",
)
_ADDING_UP = ("add", "mul", "div", "sum", "mean", "stack", "cat", "to_copy", "clone")
_KEYWORDS_OF_A_PLAIN_MEAN = {"ignore_index", "label_smoothing", "beta", "pos_weight", "reduction"}
_FAR_ABOVE_ONE = 8.0
# A healthy exponential can be of any size, so a higher floor would change some healthy step.
_SMALLEST_PROBABILITY = 1e-37
_SUMMED = {"reduction": '"sum"'}


def running(
    script: UserFile, written: WrittenCalls, edits: Sequence[Edit], earlier: Sequence[ast.AST] = ()
) -> Proposal:
    """For edits whose first replaces the expression at the script's site."""
    summary = phrase("expression", code=edits[0].new)
    run = RunningEdit(script, written, edits, earlier)
    return Proposal(summary, edits=placed(script, *edits), running=(run,), reach="nothing")


def rewriting(
    rewrite: Rewrite, written: WrittenCalls, effect: FixEffect, remark: Phrase | None = None, family: str = ""
) -> Iterator[Proposal]:
    if rewrite.is_possible:
        yield replace(running(rewrite.script, written, rewrite.edits()), effect=effect, remark=remark, family=family)


def _is_source(trace: Trace, value: Value) -> bool:
    return not any(op.inputs for op, _ in trace.writers_of(value))


class Guards:
    """Those that suit the call at a birth."""

    def __init__(self, situation: Situation, written: WrittenCalls, script: UserFile, call: WrittenCall) -> None:
        assert situation.diagnosis.blame.birth is not None
        self._situation, self._diagnosis = situation, situation.diagnosis
        self._written, self._script, self._call = written, script, call
        self._point = situation.diagnosis.blame.birth.point
        self._dtype = self._point.value.dtype if self._point.value.dtype.is_floating_point else torch.float32
        self._guarded = 1 if call.name == "div" else 0

    @functools.cached_property
    def _values(self) -> OperandValues:
        earlier = self._situation.healthy.earlier_operands(self._script.site, self._call.name, self._guarded)
        return OperandValues(self._diagnosis, earlier)

    @property
    def _is_from_exp(self) -> bool:
        """It can be too small even for float64, and then the trail cannot say what it would have been."""
        return any(hop.op.name == "exp" and hop.sought == "zero" for hop in self._diagnosis.upstream.trail.hops)

    def _wrap(
        self, operand: int | None, template: str, effect: FixEffect, remark: Phrase | None = None, family: str = ""
    ) -> Iterator[Proposal]:
        return rewriting(Rewrite(self._script, self._call, operand, template), self._written, effect, remark, family)

    def _with(self, keyword: str, value: str, remark: Phrase) -> Iterator[Proposal]:
        return rewriting(Rewrite(self._script, self._call, keywords={keyword: value}), self._written, "guards", remark)

    def all(self) -> Iterator[Proposal]:
        diagnosis, name = self._diagnosis, self._call.name
        cause, where, mask = diagnosis.cause, diagnosis.blame.where, diagnosis.mask
        if mask is not None and mask.name in ("tril", "triu") and name == "exp":
            masked = f"{{0}}.{mask.name}({mask.named.get('diagonal') or ''})"
            yield from self._wrap(0, masked, "cures", phrase("masks input"))
        if cause == "inf-arithmetic":
            yield from self._for_infinities()
        elif self._diagnosis.blame.is_of_plain_number:
            return  # It has no `clamp`, and the mistake is in whatever computes it.
        elif (advice := self._if_far_outside()) is not None:
            yield advice
        elif (name == "div" or name in POSITIVE) and upstream.is_infinite_target(diagnosis):
            yield upstream.no_guard(diagnosis, phrase("is target"))
        elif name == "div" or name in POSITIVE:
            yield from self._for_zeros() if cause != "overflow" or name in _DIVIDING else ()
        elif name in _DOMAINS:
            for size in _STEPS_FROM_ONE.get(self._dtype, ("1e-7", "1e-6")):
                bounds = f"-1 + {size}, 1 - {size}" if name in _BOUNDED else f"min={_DOMAINS[name][0]:g} + {size}"
                yield from self._wrap(0, f"{{0}}.clamp({bounds})", "guards", phrase("inside domain"), "clamp")
        elif name in ("exp", "expm1"):
            for limit in (math.floor(math.log(torch.finfo(self._dtype).max) * 0.9), 20):
                yield from self._wrap(0, f"{{0}}.clamp(max={limit})", "hides", phrase("cut off"), "clamp")
        elif name == "ctc_loss":
            yield from self._with("zero_infinity", "True", phrase("adds nothing"))
        elif cause == "empty-reduction":
            yield from self._for_one_element() if name in ("std", "var") else self._for_mean_of_nothing()
        is_cast = self._point.op.name in ("to_copy", "copy")
        is_of_range = cause in ("overflow", "underflow") and self._dtype is torch.float16
        if is_of_range and not (where.node or where.library or is_cast):
            widened = self._wrap(0, "{0}.float()", "cures", phrase("in float32"))
            yield from (replace(proposal, reach="rounding") for proposal in widened)

    def _if_far_outside(self) -> Proposal | None:
        """Unless the result is masked there, so that the script means such values to occur."""
        if self._call.name not in _DOMAINS or self._diagnosis.mask is not None or self._diagnosis.cause != "domain":
            return None
        if (excess := self._values.far_outside(*_DOMAINS[self._call.name])) is None:
            return None
        figures = phrase("far outside", number=excess.number, count=excess.outside, total=excess.total)
        return upstream.no_guard(self._diagnosis, figures)

    def _for_infinities(self) -> Iterator[Proposal]:
        chain = self._diagnosis.chain
        # An infinity that is written in this very expression is a number, which has no `clamp`.
        if chain is not None and chain.end == "literal" and chain.links[-1] is self._diagnosis.blame.birth:
            return
        for position in range(len(self._call.operands)):
            yield from self._wrap(position, "{0}.clamp(-1e4, 1e4)", "guards", phrase("finite mask"), "finite")

    def _for_zeros(self) -> Iterator[Proposal]:
        diagnosis, name, point = self._diagnosis, self._call.name, self._point
        operands = self._call.operands
        if diagnosis.mask is not None and isinstance(next(iter(operands[self._guarded :]), None), ast.Name):
            safe = "{0}.where({0} != 0, 1.0)" if diagnosis.blame.sought == "zero" else "{0}.where({0} > 0, 1.0)"
            yield from self._wrap(self._guarded, safe, "cures", phrase("masks input"))
        is_whole = point.value.data is not None and point.op.where.node is None and bool(born_mask(point).all())
        is_constant = name.startswith("log") and is_whole and (diagnosis.cause == "underflow" or self._is_from_exp)
        is_derivative = diagnosis.cause == "singular-gradient"
        effect: FixEffect = "cures" if is_derivative else "guards"
        is_one_too_small = name == "div" and self._would_one_stand_out()
        for template, family in [] if is_one_too_small else self._templates_for_zeros():
            for guard in self._wrap(self._guarded, template, effect, None, family):
                if is_constant:
                    guard = replace(guard, effect="hides", remark=phrase("as constant"), is_patch=False)
                yield guard
        # With 1 for a divisor a term of the loss is a bare sum, which can outweigh the rest of the batch.
        if is_one_too_small or (name == "div" and self._is_infinite_term()):
            filling = "where({0} != 0" if self._values.is_integer else "masked_fill({0} == 0"
            yield from self._wrap(1, f'{{0}}.{filling}, float("inf"))', effect, phrase("zero quotient"), "ones")

    def _would_one_stand_out(self) -> bool:
        """Whether x / 1 would dwarf the healthy quotients, as the weight of a class with no samples would."""
        is_infinite = math.isinf(self._diagnosis.blame.number or 0) and self._point.op.where.node is None
        return is_infinite and self._values.typical_size > _FAR_ABOVE_ONE and not self._is_under_a_log()

    def _is_infinite_term(self) -> bool:
        """Whether x / 0 is only scaled and added up on its way into the loss, so that 0 in its place leaves it out."""
        diagnosis, chain = self._diagnosis, self._diagnosis.chain
        if chain is None or not diagnosis.capture.alarm.symptom.is_in_loss or self._values.is_integer:
            return False
        later = itertools.takewhile(lambda link: link is not diagnosis.blame.birth, chain.links)
        return math.isinf(diagnosis.blame.number or 0) and all(link.point.op.name in _ADDING_UP for link in later)

    def _templates_for_zeros(self) -> list[tuple[str, str]]:
        """Each with its family. No epsilon is added, since that would change every healthy value."""
        name, values = self._call.name, self._values
        if name == "pow" and self._point.op.where.node is None and math.isinf(self._diagnosis.blame.number or 0):
            name = "rsqrt"  # The exponent is negative.
        sizes = values.epsilons(1e-12 if "sqrt" in name else 1e-8)
        if name.startswith("log") and self._is_from_exp and self._dtype is not torch.float16:
            sizes = [_SMALLEST_PROBABILITY]
        clamps = [(f"{{0}}.clamp(min={number_text(size)})", "clamp") for size in sizes]
        ones = [("{0}.masked_fill({0} == 0, 1)", "ones")]
        if name in ("sqrt", "pow"):
            return clamps
        if values.is_count:
            return [("{0}.clamp(min=1)", "ones"), *ones]
        if name.startswith("log") or name == "rsqrt":
            return clamps + ones
        if not values.is_never_negative:
            return ones  # A clamp would turn a negative divisor round.
        if self._is_under_a_log():
            return clamps
        if values.are_whole_numbers:
            ones.append(("{0}.clamp(min=1)", "ones"))  # For an operand that cannot be written twice.
        # An epsilon would turn x / 0 into a huge number.
        if not math.isnan(self._diagnosis.blame.number or 0):
            return ones
        can_be_one = Rewrite(self._script, self._call, self._guarded, ones[0][0]).is_possible
        return ones if can_be_one and self._may_divide_more_than_zero() else ones + clamps

    def _may_divide_more_than_zero(self) -> bool:
        """The numerator has a source that the divisor lacks, as under fixed statistics. Next time it need not be 0."""
        trace, op = self._diagnosis.blame.trace, self._point.op
        if trace is None or op.name != "div" or len(op.inputs) != 2 or op.where.node is not None:
            return False
        top, bottom = (
            {id(value.memory) for value in trace.upstream_of([operand]) if _is_source(trace, value)}
            for operand in op.inputs
        )
        return not top <= bottom

    def _is_under_a_log(self) -> bool:
        """There a huge quotient is harmless, and a small one would be the opposite of the truth."""
        calls = (self._written.at(self._script, call) for call in self._script.calls() if callee(call) == "log")
        return any(call is not None and self._call.node in call.operands[:1] for call in calls)

    def _for_one_element(self) -> Iterator[Proposal]:
        """Without the correction the deviation of one element is 0. Larger selections keep theirs."""
        operand, *others = self._call.operands
        axes = others[:1] or [keyword.value for keyword in self._call.keywords if keyword.arg in ("dim", "axis")]
        if not can_fill("{0}{0}", operand) or (axes and isinstance(axes[0], ast.Tuple | ast.List)):
            return
        size = "{0}.shape[{1}]" if axes else "{0}.numel()"
        correction = filled(self._script, f"int({size} > 1)", operand, *map(self._script.text_of, axes))
        yield from self._with("correction", correction, phrase("one element"))

    def _for_mean_of_nothing(self) -> Iterator[Proposal]:
        script, node, chain = self._script, self._call.node, self._diagnosis.chain
        if self._call.name not in _MEANS or chain is None or not isinstance(node, ast.Call):
            return
        if (quotient := self._as_sum_over_count(node)) is not None:
            proposal = running(script, self._written, [script.replace_expression(node, quotient)])
            yield replace(proposal, effect="guards", remark=phrase("zero term"))
            return
        later = (link.point.op for link in chain.links[:-1])
        is_term = any(op.name in ("add", "sub", "stack", "cat") and len(op.inputs) > 1 for op in later)
        for zeroed in self._wrap(None, "{0}.nan_to_num()", "hides", phrase("any nan")):
            yield replace(zeroed, is_patch=is_term)

    def _as_sum_over_count(self, node: ast.Call) -> str | None:
        """None where weights, axes or a repeated operand are in the way."""
        script, name, operands = self._script, self._call.name, self._call.operands
        keywords = {keyword.arg: keyword.value for keyword in node.keywords}
        if len(operands) != (1 if name == "mean" else 2) or not keywords.keys() <= _KEYWORDS_OF_A_PLAIN_MEAN:
            return None
        if not can_fill("{0}{0}", operands[-1]):
            return None
        if name == "mean":
            return filled(script, "{0}.sum() / max({0}.numel(), 1)", operands[0])
        count = filled(script, "max({0}.numel(), 1)", operands[1])
        if name in ("cross_entropy", "nll_loss"):
            ignored = script.text_of(keywords["ignore_index"]) if "ignore_index" in keywords else "-100"
            count = filled(script, "({0} != {1}).sum().clamp(min=1)", operands[1], ignored)
        return f"{script.with_keywords(node, _SUMMED)} / {count}"
