"""Hand what the watcher knows over to a diagnosis."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from traceback import walk_tb
from types import FrameType
from typing import Any

from torch import Tensor

from whynan.backend import torch_compat
from whynan.backend.module_names import Names
from whynan.backend.tensors import has_storage, place_in_memory
from whynan.capture import step_counts
from whynan.capture.alarms import Alarm
from whynan.capture.batches import BatchPart
from whynan.capture.capture import Capture
from whynan.capture.clock import Clock
from whynan.capture.frameworks import logged_step
from whynan.capture.history import STEPS_KEPT, PastUpdate
from whynan.capture.tape import Tape
from whynan.watcher.state import Watcher


def capture_of(watcher: Watcher, alarm: Alarm) -> Capture:
    counts, tapes, provenance = watcher.counts, watcher.tapes, watcher.provenance
    if watcher.stretches.untaped:
        provenance.forget_overtaken_writes(_tensors_in_reach(watcher))
    for tape in alarm.tapes:
        _name_aliases_of_batches(tape)
    return Capture(
        untaped=tuple(dict.fromkeys(stretch.lines for stretch in watcher.stretches.untaped)),
        alarm=alarm,
        has_tape=not watcher.settings.light,
        provenance=provenance,
        history=watcher.history,
        optimizers=tuple(notes.as_seen(optimizer) for optimizer, notes in watcher.optimizers.items()),
        clock=clock_of(watcher, alarm),
        has_trained=bool(counts.passes or len(watcher.optimizers)),
        is_rerun=counts.is_rerun,
        names=names_of(watcher),
        kept_tapes=tapes.kept,
        known_tensors=tapes.known_tensors(),
        counts_passes=counts.counts_passes,
        setup_ends=tapes.setup_ends,
        loss_lines=frozenset(provenance.loss_lines),
        shared_folder=watcher.shared_folder,
        progress=watcher.progress,
        hooks_routed_to=watcher.listener.hooks_routed_to,
    )


def _name_aliases_of_batches(tape: Tape) -> None:
    """`as_subclass` makes another tensor of a batch's memory unheard. An experiment has to change that one too."""
    tensors = {slot: tensor for slot, held in tape.held.items() if (tensor := held.fetch()) is not None}
    places = {slot: place_in_memory(tensor) for slot, tensor in tensors.items() if has_storage(tensor)}
    sources = ((place, tape.held[slot].source) for slot, place in places.items())
    parts = {place: source for place, source in sources if isinstance(source, BatchPart)}
    for slot, place in places.items():
        if tape.held[slot].source is None and place in parts:
            tape.held[slot] = tape.held[slot]._replace(source=parts[place])


def _tensors_in_reach(watcher: Watcher) -> Iterator[Tensor]:
    known = (alive() for alive, _, _ in watcher.tapes.known_tensors().values())
    held = (held.fetch() for tape in watcher.tapes.all() for held in tape.held.values())
    modules = (module for module, _ in watcher.provenance.modules.items() if torch_compat.is_built(module))
    owned = (tensor for module in modules for table in torch_compat.state_tables(module) for tensor in table.values())
    return (tensor for tensor in (*known, *held, *owned) if tensor is not None)


def clock_of(watcher: Watcher, alarm: Alarm) -> Clock:
    counts, optimizer = watcher.counts, optimizer_behind(watcher, alarm)
    notes, logged = watcher.optimizers.get(optimizer), logged_step(frame_of(alarm))
    past = [update for update in map(PastUpdate._make, watcher.history.updates) if update.step < counts.updates]
    if counts.counts_passes:
        return _with_resume(watcher, alarm, None, Clock(counts.step, tuple(range(counts.step)[-STEPS_KEPT:])))
    if logged is not None:
        return Clock(logged, tuple(update.step for update in past))
    if notes is None:
        return _with_resume(watcher, alarm, None, Clock(counts.updates, tuple(update.step for update in past)))
    clock = Clock(notes.total_steps, tuple(update.step for update in past if update.optimizer_serial == notes.serial))
    return clock if notes.earlier_steps else _with_resume(watcher, alarm, optimizer, clock)


def frame_of(alarm: Alarm) -> FrameType:
    """The innermost one of the script's stack at the fault. After a crash, only the traceback still has that."""
    error = getattr(alarm.symptom, "error", None)
    frames = [frame for frame, _ in walk_tb(error.__traceback__)] if isinstance(error, BaseException) else []
    return frames[-1] if frames else sys._getframe(1)


def _with_resume(watcher: Watcher, alarm: Alarm, optimizer: Any, clock: Clock) -> Clock:
    """Add the updates of the run before. Weights from a file do not make a resume: the script has to count on."""
    provenance, since = watcher.provenance, clock.iteration_at(alarm.step)
    is_restored = optimizer is not None and provenance.optimizer_loads.get(optimizer) is not None
    if not (is_restored or provenance.has_loaded_file):
        return clock
    loads = (notes.loaded for _, notes in provenance.modules.items())
    saved = [count for load in loads if load is not None and load.file is not None for count in load.file.counts]
    counted = [count - since for count in step_counts.in_variables(frame_of(alarm))]
    # Scripts save the step that is done or the next, and a loop that has ended leaves its last.
    agreeing = [(stored, live) for stored in saved for live in counted if stored and abs(stored - live) <= 1]
    if agreeing:
        stored, live = agreeing[0]
        earlier: int | None = live if alarm.optimizer is not None else stored
    elif is_restored:
        # A smaller number may count the batches of an epoch, or those of this run with its accumulation.
        passes = since * math.ceil(watcher.counts.passes / max(watcher.counts.step, 1))
        earlier = next(iter(saved or [live for live in counted if live + since > passes + 1]), None)
    else:
        return clock
    return clock._replace(is_since_resume=True) if earlier is None else clock._replace(updates=clock.updates + earlier)


def optimizer_behind(watcher: Watcher, alarm: Alarm) -> Any:
    """The alarm's own; or else the busiest that trains a module on its tape; or else the newest."""
    if watcher.optimizers.get(own := alarm.updater or alarm.optimizer) is not None:
        return own
    weights = {id(weight) for module in alarm.tape.modules() for weight in module.parameters()}
    seen = watcher.optimizers.items()
    owners = [(optimizer, notes) for optimizer, notes in seen if not weights.isdisjoint(notes.parameter_ids)]
    return max(owners, key=lambda pair: pair[1].total_steps, default=seen[-1] if seen else (None, None))[0]


def names_of(watcher: Watcher) -> Names:
    roots = (root.alive() for root in list(watcher.roots.by_id.values()))
    members = [member for root in roots if root is not None for member in root.modules()]
    return Names([module for module, _ in watcher.provenance.modules.items()] + members)
