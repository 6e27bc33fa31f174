"""Word the kernel-or-maths verdict.

`operand_names` maps an operand's position to its name in the user's call. Any other is called "operand 0" and so on.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import asdict

from whynan.kernels.findings import fault_text
from whynan.kernels.judgement import GroundsKind, Judgement, Rerun, RerunKind
from whynan.records import Experiment, KernelEvidence

_REASONS: dict[GroundsKind, str] = {
    "memory-fault": "With the memory around its tensors watched, it {faults[0]}.",
    "repeats-disagree": "Repeats disagree: the element is finite in {finite_runs} of {runs} runs on equal operands.",
    "repeats-differ-in-count": "Repeats on the same operands disagree on which values are finite.",
    "never-again": "Repeats disagree: it was non-finite once, and finite in {runs} runs on equal operands.",
    "other-implementation": "Run {how}, still in {dtype}, the same operands give {shown}.",
    "small-operands": (
        "The operands are too small to overflow {dtype}: "
        "no square, sum or product on the way to this element exceeds {value:.3g}."
    ),
    "uninitialised": "This memory is uninitialised by design, and may hold anything.",
    "view": "It computes nothing: it only shows memory that already held the value.",
    "random": "It draws random numbers, so a re-run that differs is no sign of a fault.",
    "masked-row": "The mask hides a whole row, and a softmax over nothing has no value.",
    "beyond-limit": "In float64 the result is {shown}, beyond the limit of {dtype}.",
    "at-limit": "In float64 the result is {shown}, at the limit of {dtype}.",
    "order-of-sums": (
        "In float64 the result is {shown}, but the terms are added in any order, and are large enough "
        "for a partial sum to overflow {dtype}."
    ),
    "bad-in-float64": "In float64 the result is {shown} too.",
    "bad-operand": "The bad value comes from an infinity or NaN among the operands.",
    "intermediate": (
        "Every repeat is non-finite. Float64 gives {shown}, but an intermediate can overflow, "
        "underflow or round away in {dtype}."
    ),
    "same-every-time": "It gives as many non-finite values on every re-run, whatever lies in the memory around it.",
    "side-effects": "It acts outside this process, so it was not run again.",
    "experiments-failed": "The experiments could not run: {error}.",
    "rerun-failed": "It could not be run again: {error}.",
    "no-float64": "Every repeat is non-finite, and there is no float64 result to compare with.",
    "random-results": "It has no memory fault, and its results are random, so re-runs cannot be compared.",
    "hidden-state": (
        "It was finite in {runs} runs on equal operands and showed no memory fault, "
        "so the bad value depended on something other than its operands."
    ),
}
_RERUNS: dict[RerunKind, str] = {
    "fresh-copy": "on a fresh copy",
    "again": "again",
    "repeats": "{runs} more times",
    "poisoned-zones": "with {fill.value} in the guard zones",
    "float64": "in float64",
    "float32": "in float32",
    "zeroed-operands": "with zeros for the non-finite operands",
    "attention-maths-path": "on the maths path of attention",
    "plain-form": "in its plain form",
    "no-cudnn": "with cuDNN off",
    "no-onednn": "with oneDNN off",
    "cpu": "on the CPU",
}


def kernel_evidence(judgement: Judgement, operand_names: Mapping[int, str]) -> KernelEvidence:
    reason = judgement.reason
    faults = tuple(fault_text(fault, operand_names) for fault in judgement.memory_faults)
    how = reason.implementation and _RERUNS[reason.implementation]
    sentence = _REASONS[reason.kind].format(**asdict(reason), shown=_number(reason.value), faults=faults, how=how)
    experiments = tuple(map(_experiment, judgement.experiments))
    return KernelEvidence(verdict=judgement.verdict, reason=sentence, experiments=experiments, memory_faults=faults)


def kernel_detail(judgement: Judgement, operand_names: Mapping[int, str]) -> str:
    """The report's `detail`, for the verdict "kernel"."""
    sentences = ["The kernel is to blame, not the maths.", kernel_evidence(judgement, operand_names).reason]
    faults = judgement.memory_faults
    in_reason = faults[:1] if judgement.reason.kind == "memory-fault" else ()
    sentences += [f"It {fault_text(fault, operand_names)}." for fault in faults if fault not in in_reason]
    exact = next((rerun.values[0] for rerun in judgement.experiments if rerun.kind == "float64" and rerun.values), None)
    if isinstance(exact, float) and math.isfinite(exact):
        sentences.append(f"In float64 the same call gives {_number(exact)}.")
    return " ".join(sentences)


def _experiment(rerun: Rerun) -> Experiment:
    if rerun.error is not None:
        is_native = rerun.kind in ("again", "poisoned-zones")
        outcome = f"raised {rerun.error}" if is_native else f"could not run ({rerun.error})"
    elif rerun.values:
        outcome = ", ".join(map(_number, rerun.values))
    else:
        outcome = f"{rerun.non_finite} non-finite" if rerun.non_finite else "finite"
    return Experiment(name=_RERUNS[rerun.kind].format(runs=len(rerun.values), fill=rerun.fill), outcome=outcome)


def _number(value: complex) -> str:
    return f"{value:.6g}".replace("nan", "NaN")
