"""Fixes that change an expression: its stable form if it has one, and otherwise a guard."""

from __future__ import annotations

import ast
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from whynan.diagnose.diagnosis import Diagnosis
from whynan.diagnose.facts import Reason, Sighting
from whynan.fixes.layers import WrittenCalls
from whynan.fixes.phrases import phrase
from whynan.fixes.proposals import Proposal, Situation
from whynan.fixes.propose import stable_forms, upstream
from whynan.fixes.propose.guards import POSITIVE, Guards, rewriting, running
from whynan.fixes.rewrites import Rewrite
from whynan.source import syntax
from whynan.source.expressions import WrittenCall, call_at
from whynan.source.user_file import UserFile, script_at


def for_birth(situation: Situation) -> Iterator[Proposal]:
    diagnosis = situation.diagnosis
    blame = diagnosis.blame
    if upstream.masks_whole_batch(diagnosis):
        yield upstream.no_guard(diagnosis, phrase("all masked"))
        return
    written = WrittenCalls(blame.trace or diagnosis.trace)
    # No trial reaches a line that ran before this step, or one inside NumPy.
    is_replayed = blame.birth is not None and blame.trace is diagnosis.trace
    for proposal in (*_stable(diagnosis, written), *_finite_mask(diagnosis, written), *_at_birth(situation, written)):
        if proposal.running and not is_replayed:
            proposal = replace(proposal, running=(), remark=phrase("earlier line"), is_at_origin=True)
        yield proposal


def _at_birth(situation: Situation, written: WrittenCalls) -> Iterator[Proposal]:
    diagnosis = situation.diagnosis
    blame, script = diagnosis.blame, script_at(diagnosis.blame.where.site)
    call = None if script is None else written.at(script)
    if script is None or call is None or upstream.mistaken_setting(diagnosis) is not None:
        return
    if diagnosis.cause == "uninitialized" and call.name in ("empty", "empty_like", "new_empty"):
        yield from rewriting(Rewrite(script, call, rename=call.name.replace("empty", "zeros")), written, "cures")
    elif call.name == "div" and blame.where.phase == "data" and _was_born_infinite(diagnosis):
        yield upstream.no_guard(diagnosis, phrase("infinite datum"))
    elif isinstance(blame.reason, Reason) and blame.reason.numpy_warning:
        for guard in _in_numpy(diagnosis, script, call, written):
            yield replace(guard, running=(), remark=phrase("in numpy"), is_at_origin=True)
    elif blame.birth is not None and diagnosis.cause != "divergence" and _is_torch_call(call):
        yield from Guards(situation, written, script, call).all()


def _was_born_infinite(diagnosis: Diagnosis) -> bool:
    """NumPy may have made a NaN of it before torch saw it, but it warns of 0 / 0 in other words."""
    reason = diagnosis.blame.reason
    is_in_numpy = isinstance(reason, Reason) and reason.numpy_warning.startswith("divide by zero")
    return is_in_numpy or math.isinf(diagnosis.blame.number or 0)


def _in_numpy(diagnosis: Diagnosis, script: UserFile, call: WrittenCall, written: WrittenCalls) -> Iterator[Proposal]:
    """Its operands were not seen, so only a result that shows them to be exactly 0 gets a guard."""
    if call.name == "div" and diagnosis.cause == "zero-division":
        # x / 1 may dwarf the healthy quotients, so x / 0 becomes 0.
        filling = "numpy.inf" if _was_born_infinite(diagnosis) else "1"
        yield from rewriting(Rewrite(script, call, 1, f"numpy.where({{0}} == 0, {filling}, {{0}})"), written, "guards")
    elif call.name in ("log", "log2", "log10") and diagnosis.blame.number == -math.inf:
        yield from rewriting(Rewrite(script, call, 0, "numpy.maximum({0}, 1e-12)"), written, "guards")


def _is_torch_call(call: WrittenCall) -> bool:
    """And not one of a library's function, whose arguments could be anything."""
    return any(hasattr(owner, call.name) for owner in (torch, torch.Tensor, torch.nn.functional))


def _stable(diagnosis: Diagnosis, written: WrittenCalls) -> Iterator[Proposal]:
    """At the birth, at a call around it, or at one of the next few lines."""
    blame, chain = diagnosis.blame, diagnosis.chain
    if blame.birth is None or blame.sought == "negative":
        return  # Such a form would lose the operand's sign.
    around = [] if blame.where.site is None else syntax.calls_around(blame.where.site)
    downstream = [] if chain is None else [link.point.op.where.site for link in reversed(chain.links[-4:])]
    for script in filter(None, map(script_at, dict.fromkeys([blame.where.site, *around, *downstream]))):
        if (form := stable_forms.stable_form_in(script, written)) is not None:
            proposal = running(script, written, form.edits(), form.assignments)
            yield replace(proposal, remark=phrase("stable"), reach="rounding", family="stable")


def _finite_mask(diagnosis: Diagnosis, written: WrittenCalls) -> Iterator[Proposal]:
    """At the line that wrote the infinity. A softmax that is written by hand fails where it subtracts the maximum."""
    birth = diagnosis.blame.birth
    is_softmax = birth is not None and ("softmax" in birth.point.op.name or birth.point.op.name == "sub")
    for sighting in diagnosis.blame.sightings if is_softmax else ():
        script, call = script_at(sighting.site), call_at(sighting.site)
        if sighting.kind == "writes" and script and call and call.name == "masked_fill" and len(call.operands) == 3:
            edit = script.replace(call.node, script.with_parts(call.node, [(call.operands[2], _finite_like(sighting))]))
            proposal = running(script, written, [edit])
            yield replace(proposal, effect="guards", remark=phrase("equal weights"), family="finite")


def _finite_like(infinity: Sighting) -> str:
    return "-1e4" if (infinity.number or 0) < 0 else "1e4"


def for_amplifier(situation: Situation) -> Iterator[Proposal]:
    """Bounds on the operand of a spike's operator, from the mildest on. The first that is enough is reported."""
    diagnosis = situation.diagnosis
    blame, script, written = diagnosis.blame, script_at(diagnosis.blame.where.site), WrittenCalls(diagnosis.trace)
    call = None if script is None else written.at(script)
    if script is None or call is None or not isinstance(blame.reason, Reason):
        return
    operand, bounds = blame.reason.operands[0], []
    data = None if blame.guilty is None else blame.guilty.value.data
    if call.name in ("exp", "expm1"):
        bounds = [f"max={limit}" for limit in (10, 5, 2, 1) if limit < operand]
    elif call.name in POSITIVE or (call.name == "div" and data is not None and data.min() >= 0):
        bounds = [f"min={size}" for size in ("1e-4", "1e-3", "1e-2", "0.1", "0.5") if float(size) > operand]
    for bound in bounds:
        rewrite = Rewrite(script, call, int(call.name == "div"), f"{{0}}.clamp({bound})")
        yield from rewriting(rewrite, written, "cures", phrase("bounds"), "clamp")


def for_term(situation: Situation) -> Iterator[Proposal]:
    """An experiment, which shows whether the rest of the loss is sound."""
    diagnosis = situation.diagnosis
    if diagnosis.term is None:
        return
    op, side = diagnosis.term
    script, call = script_at(op.where.site), call_at(op.where.site)
    if script is not None and call is not None and (op.name == "add" or side == 1):
        rewrite = Rewrite(script, call, 1 - side, only_operand=True)
        summary = phrase("leave out term", code=ast.unparse(call.operands[side]))
        for kept in rewriting(rewrite, WrittenCalls(diagnosis.trace), "hides", phrase("without term")):
            yield replace(kept, summary=summary, reach="training", is_patch=False)


def combined(parts: Sequence[Proposal]) -> Proposal | None:
    """None unless all can be run."""
    if not all(part.running for part in parts):
        return None
    if len(parts) == 1:
        return parts[0]
    effects = {part.effect for part in parts}
    first, second, *more = (part.summary for part in parts)
    return Proposal(
        phrase("several", first=first, count=len(parts) - 1) if more else phrase("both", first=first, second=second),
        phrase("all needed"),
        [edit for part in parts for edit in part.edits],
        running=tuple(edit for part in parts for edit in part.running),
        effect="hides" if "hides" in effects else "guards" if "guards" in effects else "cures",
        reach=next((part.reach for part in reversed(parts) if part.reach != "nothing"), "nothing"),
        is_patch=all(part.is_patch for part in parts),
        parts=tuple(parts),
    )
