"""Replay a stored trace, and say whether the fault came back and where this machine first departs from the record."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from whynan.backend.op_call import OpCall
from whynan.errors import UsageError
from whynan.kernels.judgement import Judgement, Verdict
from whynan.kernels.verdict import draws_random_numbers, judge_operator
from whynan.portable import answer, memory, retarget
from whynan.portable.comparison import RangeComparison
from whynan.portable.machine import Machine, garbage_like
from whynan.portable.reader import StoredStep
from whynan.portable.step_format import Scope
from whynan.portable.stored_trace import StoredTrace, Target
from whynan.portable.substitutes import Substitute
from whynan.support.excerpts import printable


@dataclass(frozen=True, slots=True)
class Operator:
    """Names one operator of the trace for the user."""

    # Its place in the trace, from 0.
    index: int
    op: str
    label: str


@dataclass(frozen=True, slots=True)
class Disagreement(Operator):
    """An operator whose output here differs from the recording."""

    recorded: str
    here: str


@dataclass(frozen=True, slots=True)
class Failure(Operator):
    """An operator that raised here."""

    error: str


@dataclass(frozen=True, slots=True)
class Observation:
    """What this machine has in an element that was not finite in the recording."""

    # None for an element of a stored input.
    after: Operator | None
    element: tuple[int, ...]
    value: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Run:
    """The replay of one part of the stored step."""

    scope: Scope
    reproduced: bool
    operators: int
    devices: tuple[str, ...]
    # Each is None if the trace has none, or stopped before it.
    birth: Observation | None
    symptom: Observation | None
    first_disagreement: Disagreement | None
    stopped_at: Failure | None
    # The operators that have no kernel here, and ran in their portable forms.
    portable_forms: tuple[str, ...]
    notes: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Outcome:
    """The result of `whynan replay`, field for field as its JSON."""

    reproduced: bool
    # The scope of the run that decided: the widest that this machine could run. None if there was none.
    scope: Scope | None
    runs: tuple[Run, ...]
    notes: tuple[str, ...]
    # False where the bad value is stored and not computed: it came from a file, from NumPy or from native code.
    ran_birth: bool = False
    verdict: Verdict = "unknown"


class Replayed(NamedTuple):
    """An outcome, with this machine's experiments on the birth's operator if that failed here too."""

    outcome: Outcome
    judgement: Judgement | None = None


def replay(
    stored: StoredStep,
    *,
    device: torch.device | None = None,
    dtype: torch.dtype | None = None,
    memory_limit: int = memory.LIMIT_BYTES,
    is_spike: bool = False,
    verdict_there: str = "unknown",
) -> Replayed:
    """Run the parts, widest first, until one reproduces. A narrower one tells a faulty operator from its operands."""
    runs: list[Run] = []
    judgement = None
    for scope, trace in stored.parts.items():
        run, judgement = _run(scope, trace, device, dtype, memory_limit, is_spike)
        runs.append(run)
        if run.reproduced:
            break
    deciding = next((run for run in runs if run.stopped_at is None), None)
    notes = (*stored.left_out, *(f"Part of the stored step was not run: {reason}." for reason in stored.unavailable))
    if deciding is None:
        return Replayed(Outcome(False, None, tuple(runs), notes))
    verdict: Verdict = "unknown"
    if not deciding.reproduced:
        judgement = None
        if dtype is None and _is_finite_on_the_same_operands(runs[-1]):
            verdict = answer.where_it_is_finite(verdict_there)
    elif judgement is not None and (birth := stored.parts[deciding.scope].birth) is not None:
        is_other_device = all(torch.device(name).type != birth.view.device.type for name in deciding.devices)
        verdict = answer.where_it_fails_again(verdict_there, judgement, is_other_device)
    ran_birth = is_spike or deciding.birth is not None
    return Replayed(Outcome(deciding.reproduced, deciding.scope, tuple(runs), notes, ran_birth, verdict), judgement)


def _is_finite_on_the_same_operands(run: Run) -> bool:
    birth, first = run.birth, run.first_disagreement
    if birth is None or birth.after is None or not math.isfinite(birth.value):
        return False
    return first is None or first.index >= birth.after.index


def _run(
    scope: Scope,
    recorded: StoredTrace,
    device: torch.device | None,
    dtype: torch.dtype | None,
    limit: int,
    is_spike: bool,
) -> tuple[Run, Judgement | None]:
    trace = retarget.on_device(recorded, device)
    if dtype is not None:
        trace = retarget.in_dtype(trace, dtype)
    machine = Machine(trace, limit)
    devices = retarget.devices_of(trace)
    targets = [target for target in (trace.birth, trace.symptom) if target is not None]
    seen: dict[Target, Observation] = {}
    comparison = RangeComparison()
    first = stopped_at = birth_call = judgement = None

    with memory.capped(limit, devices):
        for index in range(-1, len(trace.ops)):
            operator = Operator(index, str(trace.ops[index].function), trace.ops[index].label) if index >= 0 else None
            try:
                if operator is not None:
                    op = trace.ops[index]
                    if trace.birth is not None and trace.birth.after == index:
                        birth_call = machine.call_of(op).changed(torch.Tensor, lambda _, tensor: tensor.clone())
                    shapes = machine.run(index)
                    if first is None and (words := comparison.difference(recorded.ops[index], op, shapes, machine)):
                        first = Disagreement(index, operator.op, operator.label, *words)
                for target in targets:
                    if target.after == index:
                        seen[target] = Observation(operator, target.element, machine.value_at(target))
            except UsageError:
                raise
            except Exception as error:  # Kernels raise many types, and a stranger chose their arguments.
                name, label = (operator.op, operator.label) if operator else ("the stored input", "")
                stopped_at = Failure(index, name, label, printable(str(error).partition("\n")[0] or repr(error)))
                break
        came_back = stopped_at is None and not any(math.isfinite(seen[target].value) for target in targets)
        if came_back and birth_call is not None:
            judgement = _judged(birth_call, trace)

    if is_spike:
        came_back = stopped_at is None and _is_as_large(seen[trace.symptom].value, recorded)
    run = Run(
        scope=scope,
        reproduced=came_back,
        operators=len(trace.ops),
        devices=tuple(sorted(map(str, devices))),
        birth=seen.get(trace.birth) if trace.birth else None,
        symptom=seen.get(trace.symptom) if scope == "step" else None,
        first_disagreement=first,
        stopped_at=stopped_at,
        portable_forms=_substituted(trace, machine, "plain form"),
        notes=tuple(_caveats(recorded, trace, machine, asked_for_device=device is not None)),
    )
    return run, judgement


def _judged(call: OpCall, trace: StoredTrace) -> Judgement | None:
    assert trace.birth is not None
    outputs = trace.ops[trace.birth.after].outputs
    if trace.birth.view not in outputs:
        return None
    return judge_operator(call.function, *call.split(), outputs.index(trace.birth.view), trace.birth.element)


def _substituted(trace: StoredTrace, machine: Machine, how: Substitute) -> tuple[str, ...]:
    names = (str(trace.ops[index].function) for index, ways in machine.substituted.items() if how in ways)
    return tuple(dict.fromkeys(names))


def _is_as_large(value: float, recorded: StoredTrace) -> bool:
    """A spike's symptom is the largest element of one of the last operator's results."""
    op = recorded.ops[recorded.symptom.after] if recorded.symptom.after >= 0 else None
    pairs = () if op is None else zip(op.outputs, op.summaries, strict=True)
    sizes = [max(-s.low, s.high) for view, s in pairs if s and view.storage == recorded.symptom.view.storage]
    return bool(sizes) and abs(value) >= sizes[0] / 2


def _caveats(recorded: StoredTrace, trace: StoredTrace, machine: Machine, *, asked_for_device: bool) -> list[str]:
    notes = []
    if not asked_for_device:
        for absent in sorted(retarget.devices_of(recorded) - retarget.devices_of(trace), key=str):
            notes.append(f"This machine has no {absent}, so {retarget.place_for(absent)} was used.")
    if widened := _substituted(trace, machine, "float32"):
        notes.append(f"Computed in float32 and then rounded, for want of a kernel in half: {', '.join(widened)}.")
    for index, (before, op) in enumerate(zip(recorded.ops, trace.ops, strict=True)):
        if not op.call.traits.is_random or not draws_random_numbers(op.call):
            continue
        if "plain form" in machine.substituted.get(index, ()) and "dropout" not in op.call.name:
            notes.append(f"{op.function} ran without its dropout, whose mask only the recorded kernel can draw.")
        elif before.rng_state is not None and op.rng_state is None:
            notes.append("The random numbers differ: this device cannot load the recorded generator state.")
    for op in trace.ops:
        fills = map(garbage_like, op.outputs, op.summaries)
        if op.call.traits.is_empty and not all(map(math.isfinite, fills)):
            notes.append("Uninitialised memory that held NaN or Inf in the recording was filled with the same.")
            break
    return list(dict.fromkeys(notes))
