"""Fixes that change the expression at the birth: its stable form if it has one, and otherwise a guard."""

from __future__ import annotations

import ast
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from whynan.diagnose.diagnosis import Diagnosis
from whynan.diagnose.facts import Reason
from whynan.fixes.change import Change
from whynan.fixes.layers import WrittenCalls
from whynan.fixes.phrases import Phrase, phrase
from whynan.fixes.proposals import Proposal
from whynan.fixes.propose import log_probabilities, stable_forms
from whynan.fixes.rewrites import Rewrite, Rewriting
from whynan.records import FixEffect
from whynan.source import expressions
from whynan.source.expressions import WrittenCall
from whynan.source.user_file import UserFile, script_at
from whynan.trace.reach import born_mask

_POSITIVE = ("log", "log2", "log10", "sqrt", "rsqrt", "pow", "reciprocal")
_BOUNDED = ("acos", "asin", "atanh", "erfinv")
_MEANS = (
    "mean",
    "cross_entropy",
    "nll_loss",
    "mse_loss",
    "l1_loss",
    "smooth_l1_loss",
    "binary_cross_entropy_with_logits",
)
# By the name of NumPy's function: the operand to guard, and the guards.
_IN_NUMPY = {
    "div": (1, ("({0} + 1e-6)", "numpy.where({0} == 0, 1, {0})")),
    **dict.fromkeys(("log", "log2", "log10", "pow", "power"), (0, ("numpy.maximum({0}, 1e-6)",))),
    "sqrt": (0, ("numpy.maximum({0}, 0)",)),
    **dict.fromkeys(("acos", "asin"), (0, ("numpy.clip({0}, -1, 1)",))),
    "exp": (0, ("numpy.minimum({0}, 20)",)),
}


def for_expression(diagnosis: Diagnosis) -> Iterator[Proposal]:
    blame, chain = diagnosis.blame, diagnosis.chain
    written = WrittenCalls(blame.trace or diagnosis.trace)
    if blame.birth is not None:
        downstream = [] if chain is None else [link.point.op.where.site for link in reversed(chain.links[-4:])]
        yield from _stable(
            diagnosis, written, list(filter(None, map(script_at, dict.fromkeys([blame.where.site, *downstream]))))
        )
    yield from _finite_mask(diagnosis)
    script = script_at(blame.where.site)
    call = None if script is None else written.at(script)
    if script is None or call is None:
        return
    if diagnosis.cause == "uninitialized" and call.name in ("empty", "empty_like", "new_empty"):
        zeroed = _if_possible(Rewrite(script, call, rename=call.name.replace("empty", "zeros")), "cures")
        yield from (p if blame.birth is not None else replace(p, change=None, is_at_origin=True) for p in zeroed)
    elif isinstance(blame.reason, Reason) and blame.reason.numpy_warning and call.name in _IN_NUMPY:
        operand, templates = _IN_NUMPY[call.name]
        for template in templates:
            guards = _if_possible(Rewrite(script, call, operand, template), "hides", phrase("in numpy"))
            yield from (replace(guard, change=None, is_at_origin=True) for guard in guards)
    elif blame.birth is not None and diagnosis.cause != "divergence" and _is_torch_call(call):
        is_replayed = blame.trace is diagnosis.trace
        for guard in _Guards(diagnosis, script, call).all():
            yield (
                guard if is_replayed else replace(guard, change=None, remark=phrase("earlier line"), is_at_origin=True)
            )


def for_amplifier(diagnosis: Diagnosis) -> Iterator[Proposal]:
    """Bounds on the operand of a spike's operator, from the mildest on. The first that is enough is reported."""
    blame, script = diagnosis.blame, script_at(diagnosis.blame.where.site)
    call = None if script is None else WrittenCalls(diagnosis.trace).at(script)
    if script is None or call is None or not isinstance(blame.reason, Reason):
        return
    operand = blame.reason.operands[0]
    if call.name in ("exp", "expm1"):
        bounds = [f"max={limit}" for limit in (10, 5, 2, 1) if limit < operand]
    else:
        is_positive = blame.guilty is not None and (data := blame.guilty.value.data) is not None and data.min() >= 0
        is_known = call.name in _POSITIVE or (call.name == "div" and is_positive)
        bounds = [
            f"min={size}" for size in ("1e-4", "1e-3", "1e-2", "0.1", "0.5") if is_known and float(size) > operand
        ]
    for bound in bounds:
        rewrite = Rewrite(script, call, int(call.name == "div"), f"{{0}}.clamp({bound})")
        yield from _if_possible(rewrite, "cures", phrase("bounds"), "clamp")


def _is_torch_call(call: WrittenCall) -> bool:
    """And not one of a library's function, whose arguments could be anything."""
    return any(hasattr(owner, call.name) for owner in (torch, torch.Tensor, torch.nn.functional))


def _finite_mask(diagnosis: Diagnosis) -> Iterator[Proposal]:
    """At the line that wrote the infinity."""
    birth = diagnosis.blame.birth
    for sighting in diagnosis.blame.sightings if birth is not None and "softmax" in birth.point.op.name else ():
        script, call = script_at(sighting.site), expressions.call_at(sighting.site)
        if sighting.kind == "writes" and script and call and call.name == "masked_fill" and len(call.operands) == 3:
            finite = Rewrite(script, call, 2, "-1e4" if (sighting.number or 0) < 0 else "1e4")
            yield rewritten([finite], "hides", phrase("equal weights"), "finite")


def _stable(diagnosis: Diagnosis, written: WrittenCalls, scripts: list[UserFile]) -> Iterator[Proposal]:
    assert diagnosis.blame.birth is not None
    forms = list(filter(None, (stable_forms.stable_form_in(script, written) for script in scripts)))
    for form in forms:
        if diagnosis.blame.sought == "negative":
            yield rewritten([form], "hides", phrase("loses sign"), "stable")
        else:
            yield rewritten([form], "cures", phrase("stable"), "stable")
    op = diagnosis.blame.where.maker or diagnosis.blame.birth.point.op
    for rewrites, function, has_one_caller in (
        () if forms else log_probabilities.across_functions(diagnosis, written, op)
    ):
        remark = phrase("log-probabilities" if has_one_caller else "other callers", function=function)
        proposal = rewritten(rewrites, "cures", remark)
        yield replace(proposal, summary=phrase("no log later", code=proposal.edits[0][1].new), is_patch=has_one_caller)


class _Guards:
    """The guards that suit one call of torch's."""

    def __init__(self, diagnosis: Diagnosis, script: UserFile, call: WrittenCall) -> None:
        assert diagnosis.blame.birth is not None
        self._diagnosis, self._script, self._call = diagnosis, script, call
        self._point = diagnosis.blame.birth.point
        self._dtype = self._point.value.dtype if self._point.value.dtype.is_floating_point else torch.float32
        # The second size is for when the first is lost in the dtype, or its derivative still overflows.
        self._sizes = ("1e-4", "1e-2") if self._dtype is torch.float16 else ("1e-6", "1e-3")

    def _wrap(
        self, operand: int | None, template: str, effect: FixEffect, remark: Phrase | None, family: str = ""
    ) -> Iterator[Proposal]:
        return _if_possible(Rewrite(self._script, self._call, operand, template), effect, remark, family)

    def _with(self, keywords: dict[str, object], effect: FixEffect, remark: Phrase | None) -> Iterator[Proposal]:
        return _if_possible(Rewrite(self._script, self._call, keywords=keywords), effect, remark)

    def all(self) -> Iterator[Proposal]:
        diagnosis, name, cause, where = (
            self._diagnosis,
            self._call.name,
            self._diagnosis.cause,
            self._diagnosis.blame.where,
        )
        if (mask := diagnosis.mask) is not None and mask.name in ("tril", "triu") and name == "exp":
            masked = f"{{0}}.{mask.name}({mask.named.get('diagonal') or ''})"
            yield from self._wrap(0, masked, "cures", phrase("masks input"))
        if cause == "inf-arithmetic":
            yield from self._for_infinities()
        elif name == "div" or name in _POSITIVE:
            yield from self._for_zeros()
        elif name in _BOUNDED:
            for size in self._sizes:
                inside = f"{{0}}.clamp(-1 + {size}, 1 - {size})"
                yield from self._wrap(0, inside, "cures", phrase("inside domain"), "clamp")
        elif name == "log1p":
            yield from self._wrap(0, f"{{0}}.clamp(min=-1 + {self._sizes[0]})", "hides", phrase("reaches -1"))
        elif name in ("exp", "expm1"):
            for limit in (math.floor(math.log(torch.finfo(self._dtype).max) * 0.9), 20, 5):
                yield from self._wrap(
                    0,
                    f"{{0}}.clamp(max={limit})",
                    "hides",
                    phrase("cut off"),
                    "clamp",
                )
        elif name in ("std", "var") and cause == "empty-reduction":
            yield from self._with({"correction": 0}, "cures", phrase("biased"))
        elif name == "ctc_loss":
            yield from self._with({"zero_infinity": True}, "hides", phrase("adds nothing"))
        elif name in _MEANS and cause == "empty-reduction":
            zeroed = self._wrap(None, "{0}.nan_to_num()", "hides", phrase("zero term"))
            later = (link.point.op for link in (diagnosis.chain.links[:-1] if diagnosis.chain else ()))
            is_term = any(op.name in ("add", "sub", "stack", "cat") and len(op.inputs) > 1 for op in later)
            yield from (p if is_term else replace(p, remark=phrase("as skipping"), is_patch=False) for p in zeroed)
        is_cast = self._point.op.name in ("to_copy", "copy")
        if cause == "overflow" and self._dtype is torch.float16 and not (where.node or where.library or is_cast):
            yield from self._wrap(0, "{0}.float()", "cures", phrase("in float32"))

    def _for_infinities(self) -> Iterator[Proposal]:
        chain, effect = self._diagnosis.chain, "hides" if "softmax" in self._call.name else "cures"
        # An infinity that is written in this very expression is a number, which has no `clamp`.
        is_written_here = (
            chain is not None and chain.end == "literal" and chain.links[-1] is self._diagnosis.blame.birth
        )
        for position in range(0 if is_written_here else len(self._call.operands)):
            remark = phrase("finite mask")
            yield from self._wrap(position, "{0}.clamp(-1e4, 1e4)", effect, remark, "finite")  # type: ignore[arg-type]

    def _for_zeros(self) -> Iterator[Proposal]:
        diagnosis, name, point = self._diagnosis, self._call.name, self._point
        guarded, is_zero = int(name == "div"), diagnosis.blame.sought == "zero"
        is_name = guarded < len(self._call.operands) and isinstance(self._call.operands[guarded], ast.Name)
        if diagnosis.mask is not None and is_name:
            safe = "{0}.where({0} != 0, 1.0)" if is_zero else "{0}.where({0} > 0, 1.0)"
            yield from self._wrap(guarded, safe, "cures", phrase("masks input"))
        flush = diagnosis.upstream.underflow
        is_at_edge = diagnosis.cause == "singular-gradient" or (flush is not None and flush.is_constant)
        effect: FixEffect = "cures" if is_at_edge else "hides"
        remark = phrase("still zero" if is_zero else "still out of range")
        remark = phrase("off singular") if is_at_edge else remark
        is_whole = point.value.data is not None and point.op.where.node is None and bool(born_mask(point).all())
        is_constant = name.startswith("log") and is_whole and diagnosis.cause == "underflow"
        guards = [(f"({{0}} + {size})", "epsilon") for size in self._sizes]
        guards += [(f"{{0}}.clamp(min={size})", "clamp") for size in self._sizes if name != "div"]
        if not is_at_edge and (math.isinf(diagnosis.blame.number or 0) or not is_zero):
            # For a count, a total or a scale. A tiny epsilon would turn x / 0 into a huge finite number.
            is_count = (
                name == "div" and diagnosis.blame.guilty is not None and not diagnosis.blame.guilty.value.is_inexact
            )
            ones = "{0}.masked_fill({0} == 0, 1)" if is_zero else "{0}.masked_fill({0} <= 0, 1)"
            if is_zero or name != "div":
                # No trial will show whether an epsilon does harm in a line that ran before this step.
                is_first = name == "div" and diagnosis.blame.arrived is not None
                guards.insert(0 if is_first else len(guards), ("{0}.clamp(min=1)" if is_count else ones, ""))
        for template, family in guards:
            for guard in self._wrap(guarded, template, effect, remark, family):
                yield (
                    replace(guard, effect="hides", remark=phrase("as constant"), is_patch=False)
                    if is_constant
                    else guard
                )


def for_term(diagnosis: Diagnosis) -> Iterator[Proposal]:
    if diagnosis.term is None:
        return
    op, side = diagnosis.term
    script, call = script_at(op.where.site), expressions.call_at(op.where.site)
    if script is not None and call is not None and (op.name == "add" or side == 1):
        for kept in _if_possible(Rewrite(script, call, 1 - side, only_operand=True), "hides", phrase("without term")):
            yield replace(kept, summary=phrase("leave out term", code=ast.unparse(call.operands[side])), is_patch=False)


def _if_possible(
    rewrite: Rewrite, effect: FixEffect, remark: Phrase | None = None, family: str = ""
) -> Iterator[Proposal]:
    if rewrite.is_possible:
        yield rewritten([rewrite], effect, remark, family)


def rewritten(rewrites: Sequence[Rewriting], effect: FixEffect, remark: Phrase | None, family: str = "") -> Proposal:
    edits = [(rewrite.script, edit) for rewrite in rewrites for edit in rewrite.edits()]
    summary = phrase("expression", code=edits[0][1].new)
    return Proposal(summary, Change(rewrites=tuple(rewrites)), effect, remark, edits, family, is_expression=True)


def agrees_with(first: Proposal, second: Proposal) -> bool:
    """One variable must not get two different guards, which would make it two variables."""
    rewrites = [rewrite for each in (first, second) if each.change is not None for rewrite in each.change.rewrites]
    guards = [rewrite for rewrite in rewrites if isinstance(rewrite, Rewrite) and rewrite.operand is not None]
    pairs = {
        (guard.script.site[0], ast.dump(guard.call.operands[guard.operand or 0]), guard.template) for guard in guards
    }
    return len(pairs) == len({pair[:2] for pair in pairs})


def combined(first: Proposal, second: Proposal) -> Proposal:
    assert first.change is not None and second.change is not None
    return Proposal(
        phrase("both", first=first.summary, second=second.summary),
        Change(rewrites=first.change.rewrites + second.change.rewrites),
        "cures" if first.effect == second.effect == "cures" else "hides",
        phrase("all needed"),
        [*first.edits, *second.edits],
        is_patch=first.is_patch and second.is_patch,
    )
