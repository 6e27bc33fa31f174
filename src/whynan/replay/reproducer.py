"""Replay the step under the tracer, find the symptom in it, and check the replay against the run."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from whynan.backend import atomics, free_memory, torch_compat, world
from whynan.backend.optimizers import parameters_of
from whynan.backend.structures import Slot
from whynan.backend.tensors import as_float, non_finite, same_bits
from whynan.capture import calls
from whynan.capture.alarms import Alarm
from whynan.capture.capture import Capture
from whynan.capture.symptoms import BadGradient, Crash, EndlessSkips
from whynan.capture.tape import Entry
from whynan.records import Exactness
from whynan.replay import crashes
from whynan.replay.replayer import Replayer
from whynan.replay.result import ReplayResult
from whynan.replay.tracer import Tracer
from whynan.replay.undo_mode import NeedsOtherRanks
from whynan.replay.variation import Variation
from whynan.support.sites import Site
from whynan.trace.elements import largest_element, worst_element
from whynan.trace.graph import Element, Op, Trace, Value

FULL_BUDGET = 512 << 20
# The budget counts outputs. Inputs and the work on them take as much again, several times.
_ROOM_PER_BUDGET = 6
# Atomic adds that overflow in some orders only get this many more chances to.
_ORDERS_TRIED = 8
_MAX_PASSES = 8
_OWN_STEP_HOOKS = 2


@dataclass(frozen=True)
class Reproduction:
    """One traced replay, and where in it the symptom showed, if it did."""

    reproducer: Reproducer
    trace: Trace
    symptom: tuple[Value, Element] | None
    exactness: Exactness
    # The calls that failed, and the lines whose tensors had changed or had lost their graph.
    errors: list[tuple[Site | None, Exception]]
    stale: list[Site | None]
    severed: dict[Slot, Site | None]
    is_local_to_rank: bool
    remade: set[Hashable]
    # The tensor in which the symptom was looked for, whether or not it is bad.
    shown: Value | None

    @property
    def needs_other_ranks(self) -> bool:
        return any(isinstance(error, NeedsOtherRanks) for _, error in self.errors)

    def has_failed_at(self, site: Site | None) -> bool:
        return any(site == failed for failed, _ in self.errors)


@dataclass(frozen=True)
class Reproducer:
    """One way to replay a captured step under the tracer."""

    capture: Capture
    variation: Variation | None = None
    poisons_empty: bool = False
    with_step_hooks: bool = False
    # Every rank is replaying, so collectives can run. They have to stay in step, so there is one pass only.
    is_together: bool = False
    budget: int = FULL_BUDGET
    deadline: float = math.inf

    def run(self) -> Reproduction:
        tracer = self._tracer(None, self.budget)
        reproduction = self._pass(tracer)
        passes = 0

        def again(index: int) -> Trace | None:
            nonlocal passes
            passes += 1
            if passes > _MAX_PASSES:
                return None
            tracer.trace.release()
            # A share of the whole, so that the number of passes does not grow with the model.
            budget = max(self.budget, tracer.total_bytes // 4) if self.budget >= FULL_BUDGET else self.budget
            return self._pass(self._tracer(index, budget)).trace

        tracer.trace.replay_until = None if self.is_together else again
        return reproduction

    def stop_at(self, index: int, action: Callable[[Op], object]) -> None:
        """Replay up to an operator, and call `action` from there."""
        tracer = self._tracer(index, self.budget)
        tracer.on_stop = action
        self._pass(tracer)

    def _tracer(self, until: int | None, budget: int) -> Tracer:
        budget *= _MAX_PASSES if self.is_together else 1
        on_cards = free_memory.spare_on_cards()
        keeps_on_host = on_cards < _ROOM_PER_BUDGET * budget or (self.budget < FULL_BUDGET and on_cards < math.inf)
        if keeps_on_host or on_cards == math.inf:
            budget = int(min(budget, free_memory.spare_bytes() / _ROOM_PER_BUDGET))
        tracer = Tracer(budget, until, self.is_together, keeps_on_host)
        # An engine runs its collectives even as the only rank, and they cannot hang then.
        tracer.allows_collectives |= world.is_distributed() and world.size() == 1
        tracer.poisons_empty, tracer.deadline = self.poisons_empty, self.deadline
        return tracer

    def _pass(self, tracer: Tracer) -> Reproduction:
        alarm, symptom = self.capture.alarm, self.capture.alarm.symptom
        self.capture.progress.begin("replaying the step")
        replayer = Replayer(self.capture, tracer, self.variation)
        survivors = alarm.tape.survivors()
        keep = [
            slot
            for slot in (symptom.slot, *(slot for slot, _ in alarm.losses), *map(Slot, survivors))
            if slot is not None
        ]
        keep = [slot for slot in keep if slot is symptom.slot or slot not in alarm.tape.held]
        until = symptom.slot if symptom.is_in_loss and not self.is_together else None
        exactness: Exactness = "unchecked"
        with replayer.playing(keep, until) as result:
            is_whole, value = not tracer.has_stopped, None
            if is_whole:
                exactness = self._exactness(result, survivors, has_gradients=until is None)
                if alarm.is_after_update:
                    replayer.update(self.with_step_hooks)
                tensor = symptom.tensor_in(result)
                value = None if tensor is None else tracer.observe(tensor)
        found = self._find_symptom(tracer.trace, value) if is_whole else None
        flaws = result.errors, result.stale, result.severed
        return Reproduction(self, tracer.trace, found, exactness, *flaws, result.is_local_to_rank, result.remade, value)

    def _find_symptom(self, trace: Trace, value: Value | None) -> tuple[Value, Element] | None:
        symptom, data = self.capture.alarm.symptom, None if value is None else value.data
        if isinstance(symptom, Crash):
            return crashes.value_behind(symptom, trace)
        if symptom.is_finite:
            return None if value is None or data is None else (value, largest_element(data))
        element = None if data is None else worst_element(data, symptom.bad_elements(data))
        if value is not None and element is not None:
            return value, element
        return _sent_to_others(trace) if self.is_together else None

    def _exactness(self, result: ReplayResult, survivors: dict[int, Tensor], has_gradients: bool) -> Exactness:
        """NaN equal to NaN proves nothing, so "exact" needs a finite value that matches."""
        alarm = self.capture.alarm
        if alarm.has_lost_weights:
            return "inexact" if alarm.snapshot is None else "unchecked"
        numbers = result.readings + [
            (run, as_float(result.values[slot])) for slot, run in alarm.losses if slot in result.values
        ]
        entries = enumerate(map(Entry._make, alarm.tape.entries))
        computed = {slot for n, entry in entries if entry.kind == calls.MODULE for slot in alarm.tape.results_of(n)}
        pairs = [
            (tensor, result.values[slot])
            for slot, tensor in survivors.items()
            if slot in computed and slot in result.values
        ]
        are_comparable = alarm.snapshot is None and self.variation is None and not result.is_local_to_rank
        are_comparable &= alarm.lag is None  # The gradients are the next step's by now.
        if has_gradients and are_comparable and type(alarm.symptom) is BadGradient:
            # This optimizer's only: another network may hold older gradients too.
            own = ((result.sandbox.gradients.get(id(p)), p.grad) for p in parameters_of(alarm.optimizer))
            pairs += [(first, second) for first, second in own if first is not None and second is not None]
        if not all(repr(a) == repr(b) for a, b in numbers) or not all(same_bits(a, b) for a, b in pairs):
            return "inexact"
        has_finite = any(math.isfinite(a) for a, _ in numbers) or any(not non_finite(a).all() for a, _ in pairs)
        return "exact" if has_finite else "unchecked"


def _sent_to_others(trace: Trace) -> tuple[Value, Element] | None:
    """With sharded gradients, the bad elements that this rank made may all belong to other ranks."""
    for op in trace.ops:
        for value in op.inputs[1:] if op.traits.is_collective and "reduce" in op.name else ():
            if value.data is not None and (element := worst_element(value.data)) is not None:
                return value, element
    return None


def _adds_float16_in_any_order(op: Op) -> bool:
    result = op.outputs[0] if op.outputs else None
    return result is not None and result.dtype is torch.float16 and atomics.adds_in_any_order(op.name, result.device)


def reproduce(plain: Reproducer) -> Reproduction:
    """Try the likeliest replay first, and others until one shows the symptom."""
    alarm = plain.capture.alarm
    attempts = [plain]
    if alarm.symptom.is_row_of_skips:
        # At a scale of 1 the ordinary overflows are gone, and what remains is what stops the learning.
        captures = (replace(plain.capture, alarm=skip) for skip in (_first_skip(alarm), alarm) if skip)
        attempts = [replace(plain, capture=capture, variation=Variation(1.0)) for capture in captures]
    first = attempts[0].run()
    if first.symptom is not None or plain.is_together:
        return first
    if any(op.traits.is_empty and op.where.site is not None and op.where.library is None for op in first.trace.ops):
        # Unwritten memory holds something else each time.
        attempts.append(replace(attempts[-1], poisons_empty=True))
    if alarm.is_after_update and sum(map(len, torch_compat.step_hook_tables(alarm.optimizer))) > _OWN_STEP_HOOKS:
        # The script's step hooks are left out, unless the fault is theirs.
        attempts.append(replace(plain, with_step_hooks=True))
    if any(map(_adds_float16_in_any_order, first.trace.ops)):
        attempts += [attempts[0]] * _ORDERS_TRIED
    others = (attempt.run() for attempt in attempts[1:])
    return next((other for other in others if other.symptom is not None), first)


def _first_skip(last: Alarm) -> Alarm | None:
    """The step of the first skip in the row, with what is known of the row by now."""
    first = last.first_skip
    if first is None:
        return None
    assert isinstance(last.symptom, EndlessSkips)
    return replace(
        first,
        symptom=replace(last.symptom, parameter=first.symptom.state_tensor),
        optimizer=last.optimizer,
        scale=last.scale,
        tentative=last.tentative,
        tapes=list(dict.fromkeys([*first.tapes, last.tape])),
    )
