"""Replay a stored trace, and say whether the fault came back and where this machine first departs from the record."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from whynan.errors import UsageError
from whynan.portable import memory, retarget
from whynan.portable.machine import Machine, garbage_like
from whynan.portable.reader import StoredStep
from whynan.portable.step_format import Scope
from whynan.portable.stored_trace import StoredOp, StoredTrace, Summary, Target
from whynan.portable.views import inputs_of, summary_of
from whynan.support.excerpts import printable
from whynan.trace.view import View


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


def replay(
    stored: StoredStep,
    *,
    device: torch.device | None = None,
    dtype: torch.dtype | None = None,
    memory_limit: int = memory.LIMIT_BYTES,
    is_spike: bool = False,
) -> Outcome:
    """Run the parts, widest first, until one reproduces. A narrower one tells a faulty operator from its operands."""
    runs = []
    for scope, trace in stored.parts.items():
        runs.append(_run(scope, trace, device, dtype, memory_limit, is_spike))
        if runs[-1].reproduced:
            break
    deciding = next((run for run in runs if run.stopped_at is None), None)
    notes = (*stored.left_out, *(f"Part of the stored step was not run: {reason}." for reason in stored.unavailable))
    if deciding is None:
        return Outcome(False, None, tuple(runs), notes)
    return Outcome(deciding.reproduced, deciding.scope, tuple(runs), notes, is_spike or deciding.birth is not None)


def _run(
    scope: Scope,
    recorded: StoredTrace,
    device: torch.device | None,
    dtype: torch.dtype | None,
    limit: int,
    is_spike: bool,
) -> Run:
    trace = retarget.on_device(recorded, device)
    if dtype is not None:
        trace = retarget.in_dtype(trace, dtype)
    machine = Machine(trace, limit)
    devices = retarget.devices_of(trace)
    targets = [target for target in (trace.birth, trace.symptom) if target is not None]
    seen: dict[Target, Observation] = {}
    comparison = _Comparison()
    stopped_at = None

    with memory.capped(limit, devices):
        for index in range(-1, len(trace.ops)):
            operator = Operator(index, str(trace.ops[index].function), trace.ops[index].label) if index >= 0 else None
            try:
                if operator is not None:
                    shapes = machine.run(index)
                    comparison.add(operator, recorded.ops[index], trace.ops[index], shapes, machine)
                for target in targets:
                    if target.after == index:
                        seen[target] = Observation(operator, target.element, machine.value_at(target))
            except UsageError:
                raise
            except Exception as error:  # Kernels raise many types, and a stranger chose their arguments.
                name, label = (operator.op, operator.label) if operator else ("the stored input", "")
                stopped_at = Failure(index, name, label, printable(str(error).partition("\n")[0] or repr(error)))
                break

    came_back = all(target in seen and not math.isfinite(seen[target].value) for target in targets)
    if is_spike:
        came_back = trace.symptom in seen and _is_as_large(seen[trace.symptom].value, recorded)
    return Run(
        scope=scope,
        reproduced=came_back and stopped_at is None,
        operators=len(trace.ops),
        devices=tuple(sorted(map(str, devices))),
        birth=seen.get(trace.birth) if trace.birth else None,
        symptom=seen.get(trace.symptom) if scope == "step" else None,
        first_disagreement=comparison.first,
        stopped_at=stopped_at,
        notes=tuple(_caveats(recorded, trace, asked_for_device=device is not None)),
    )


def _is_as_large(value: float, recorded: StoredTrace) -> bool:
    """A spike's symptom is the largest element of one of the last operator's results."""
    op = recorded.ops[recorded.symptom.after] if recorded.symptom.after >= 0 else None
    pairs = () if op is None else zip(op.outputs, op.summaries, strict=True)
    sizes = [max(-s.low, s.high) for view, s in pairs if s and view.storage == recorded.symptom.view.storage]
    return bool(sizes) and abs(value) >= sizes[0] / 2


def _caveats(recorded: StoredTrace, trace: StoredTrace, *, asked_for_device: bool) -> list[str]:
    notes = []
    if not asked_for_device:
        for absent in sorted(retarget.devices_of(recorded) - retarget.devices_of(trace), key=str):
            notes.append(f"This machine has no {absent}, so {retarget.place_for(absent)} was used.")
    pairs = zip(recorded.ops, trace.ops, strict=True)
    if any(before.rng_state is not None and after.rng_state is None for before, after in pairs):
        notes.append("The random numbers differ: this device cannot load the recorded generator state.")
    for op in trace.ops:
        fills = map(garbage_like, op.outputs, op.summaries)
        if op.call.traits.is_empty and not all(map(math.isfinite, fills)):
            notes.append("Uninitialised memory that held NaN or Inf in the recording was filled with the same.")
            break
    return notes


class _Comparison:
    """Finds the first output whose range is not the recorded one, to within rounding."""

    def __init__(self) -> None:
        self.first: Disagreement | None = None
        # The coarsest rounding that each storage has been through, on either machine. A float32 loss computed from
        # float16 activations is only as repeatable as float16.
        self._epsilon: dict[int, float] = {}
        # The shape of each storage that began as garbage. Until it is filled, its pieces may still hold some.
        self._began_as_garbage: dict[int, tuple[int, ...]] = {}

    def add(
        self, operator: Operator, recorded: StoredOp, op: StoredOp, shapes: list[tuple[int, ...]], machine: Machine
    ) -> None:
        if self.first is not None:
            return
        if op.call.traits.is_empty:
            self._began_as_garbage |= {view.storage: view.size for view in op.outputs}
            return
        views = (*inputs_of(recorded), *recorded.outputs, *op.outputs)
        epsilon = max((self._epsilon_of(view) for view in views), default=0.0)
        self._epsilon |= {view.storage: epsilon for view in op.outputs}
        outputs = list(zip(op.outputs, shapes, op.summaries, strict=True))
        for view, shape, expected in outputs[:1] if op.call.traits.returns_workspace else outputs:
            if self._began_as_garbage.get(view.storage, view.size) != view.size:
                continue
            if shape != view.size:
                words = f"shape {list(view.size)}", f"shape {list(shape)}"
            elif expected and (found := summary_of(machine.tensor(view))) and not _agree(expected, found, epsilon):
                words = _describe(expected), _describe(found)
            else:
                continue
            self.first = Disagreement(operator.index, operator.op, operator.label, *words)
            return

    def _epsilon_of(self, view: View) -> float:
        own = torch.finfo(view.dtype).eps if view.dtype.is_floating_point or view.dtype.is_complex else 0.0
        return max(own, self._epsilon.get(view.storage, 0.0))


def _holds_nan(summary: Summary) -> bool:
    return math.isnan(summary.low) or math.isnan(summary.high)


def _agree(a: Summary, b: Summary, epsilon: float) -> bool:
    """Whether both ends match in about half of the dtype's digits, which leaves room for another order of summation."""
    if _holds_nan(a) or _holds_nan(b):
        return _holds_nan(a) and _holds_nan(b)
    scale = max((abs(end) for end in (a.low, a.high, b.low, b.high) if math.isfinite(end)), default=0.0)
    slack = math.sqrt(epsilon) * scale + epsilon
    return all(x == y or abs(x - y) <= slack for x, y in ((a.low, b.low), (a.high, b.high)))


def _describe(summary: Summary) -> str:
    if _holds_nan(summary):
        return "NaN"
    return (
        f"{summary.low:.9g}" if summary.low == summary.high else f"values from {summary.low:.9g} to {summary.high:.9g}"
    )
