"""Hand what the watcher knows over to a diagnosis."""

from __future__ import annotations

import sys

from whynan.backend.module_names import Names
from whynan.capture.alarms import Alarm
from whynan.capture.capture import Capture
from whynan.capture.clock import Clock
from whynan.capture.frameworks import logged_step
from whynan.capture.history import PastUpdate
from whynan.support.weak_ids import WeakIdMap
from whynan.watcher.optimizer_notes import OptimizerNotes
from whynan.watcher.state import Watcher
from whynan.watcher.tapes import EARLIER_TAPES


def capture_of(watcher: Watcher, alarm: Alarm) -> Capture:
    counts, tapes, provenance = watcher.counts, watcher.tapes, watcher.provenance
    if watcher.stretches.untaped:
        # The last write that was heard need not be the last write.
        provenance.writes = WeakIdMap()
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
        early_values=tapes.early_values,
        known_tensors=tapes.known_tensors(),
        counts_passes=counts.counts_passes,
        setup_ends=tapes.setup_ends,
        loss_lines=frozenset(provenance.loss_lines),
        shared_folder=watcher.shared_folder,
        progress=watcher.progress,
        hooks_routed_to=watcher.listener.hooks_routed_to,
    )


def clock_of(watcher: Watcher, alarm: Alarm) -> Clock:
    counts = watcher.counts
    if not counts.updates:
        return Clock(counts.step, tuple(range(alarm.step - EARLIER_TAPES - 1, counts.step)))
    past = [update for update in map(PastUpdate._make, watcher.history.updates) if update.step < counts.updates]
    notes, logged = _optimizer_behind(watcher, alarm), logged_step(sys._getframe(1))
    if logged is not None or notes is None:
        return Clock(counts.updates if logged is None else logged, tuple(update.step for update in past))
    return Clock(notes.total_steps, tuple(update.step for update in past if update.optimizer_serial == notes.serial))


def _optimizer_behind(watcher: Watcher, alarm: Alarm) -> OptimizerNotes | None:
    """The alarm's own; or else the busiest that trains a module on its tape; or else the newest."""
    if (notes := watcher.optimizers.get(alarm.updater or alarm.optimizer)) is not None:
        return notes
    weights = {id(weight) for module in alarm.tape.modules() for weight in module.parameters()}
    seen = [notes for _, notes in watcher.optimizers.items()]
    owners = [notes for notes in seen if not weights.isdisjoint(notes.parameter_ids)]
    return max(owners, key=lambda notes: notes.total_steps, default=seen[-1] if seen else None)


def names_of(watcher: Watcher) -> Names:
    roots = (root.alive() for root in list(watcher.roots.by_id.values()))
    members = [member for root in roots if root is not None for member in root.modules()]
    return Names([module for module, _ in watcher.provenance.modules.items()] + members)
