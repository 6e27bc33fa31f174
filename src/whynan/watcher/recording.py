"""What has been recorded of the run so far: tapes, counters, losses and notes."""

from __future__ import annotations

import sys
from typing import Any

from whynan.backend import torch_compat
from whynan.backend.module_names import Names
from whynan.backend.structures import Slot
from whynan.backend.tensors import PendingScalar
from whynan.capture import early_values
from whynan.capture.alarms import Alarm
from whynan.capture.batches import Loaders
from whynan.capture.clock import Clock
from whynan.capture.early_values import EarlyValue
from whynan.capture.frameworks import logged_step
from whynan.capture.history import History, PastUpdate
from whynan.capture.provenance import Provenance
from whynan.capture.symptoms import Symptom
from whynan.capture.tape import Known, Tape
from whynan.support.sites import Site, calling_site
from whynan.support.weak_ids import WeakIdMap
from whynan.watcher.optimizer_notes import OptimizerNotes
from whynan.watcher.roots import Roots

_EARLIER_TAPES = 3
# Casting or loading a model starts a new tape, so set-up may take several.
_SETUP_TAPES = 16
_EARLIER_BYTES = 64 << 20
# State that is copied on every step would otherwise be there once for each tape.
_EARLIER_STATE_BYTES = 2 << 20
_SWEEP_INTERVAL, _SMALL_TABLE = 8, 256


class Recording:
    """The watcher's memory. Only code under watcher/ writes to it."""

    def __init__(self) -> None:
        # From this step on, everything is copied and checked, whatever it costs.
        self.thorough_from = sys.maxsize
        # In the rerun of a divergence: the step at which it began.
        self.onset_step: int | None = None
        self.updates = 0
        self.passes = 0
        self.hand_updates = 0
        self.turns = 0
        self.tape = Tape(0, 0, 0)
        self.earlier: list[Tape] = []
        # Tensors from earlier tapes that are still alive.
        self.older: dict[int, Known] = {}
        # The unscaled losses behind the gradients accumulated so far.
        self.losses: list[tuple[Slot | None, PendingScalar]] = []
        # The same, after the script cleared some gradients, which need not be the ones that it goes on to apply.
        self.cleared_losses: list[tuple[Slot | None, PendingScalar]] = []
        self.last_reading = 0.0
        # The slots of the non-finite results that evaluation on earlier tapes has left behind.
        self.bad_results: set[int] = set()
        # The lines that compute the training loss from the models' outputs.
        self.loss_lines: set[Site | None] = set()
        # A fault has been reported that left weights non-finite, so finding them so is no news.
        self.has_reported_bad_weights = False
        # What the script's clipping found since the last backward pass. A single one is the whole gradient's norm.
        self.norms_before_clipping: list[PendingScalar] = []
        # Under `--light`: the last step on which everything was checked and found finite.
        self.last_clean_step: int | None = None
        # The script's last test that found its loss non-finite, until an update follows, and whether it gives up then.
        self.failed_test: tuple[Alarm, bool] | None = None
        # The first slot of the tape on which the first optimizer was built, and the number of the next entry.
        self.setup_ends = (0, 0)
        self.roots = Roots()
        self.optimizers: WeakIdMap[OptimizerNotes] = WeakIdMap()
        self.loaders = Loaders()
        self.history = History()
        self.provenance = Provenance()
        self.provenance.numpy.step = lambda: self.step
        # Both by storage: the tapes that left a non-finite value behind, and the last optimizer of a parameter.
        self.early_values: WeakIdMap[EarlyValue] = WeakIdMap()
        self.trained_by: WeakIdMap[OptimizerNotes] = WeakIdMap()
        self._older_limit = 1024

    @property
    def counts_passes(self) -> bool:
        return self.updates == 0 and self.hand_updates > 0

    @property
    def step(self) -> int:
        return self.updates or (self.passes if self.counts_passes else 0)

    @property
    def is_thorough(self) -> bool:
        return self.updates >= self.thorough_from

    @property
    def is_rerun(self) -> bool:
        return self.thorough_from != sys.maxsize

    def clear_losses(self) -> None:
        if self.losses:
            self.cleared_losses, self.losses = self.losses, []

    def _drop_tapes(self) -> None:
        self.start_new_tape(is_dropping=True)
        self.earlier = []

    def start_new_tape(self, is_dropping: bool = False) -> None:
        old = self.tape
        self.tape = new = Tape(self.updates or self.step, self.passes, old.next_slot)
        self.turns += 1
        old.deferred_frees.clear()
        old.weights_before = None
        if self.updates >= self.thorough_from:
            new.keeps_everything = True
        elif old.large_inputs or old.overwritten:
            old.let_go_of_inputs()
        new.calls_before = old.calls_before + old.module_calls
        is_setup = self.turns <= _SETUP_TAPES and not (old.step or old.passes_before or old.calls_before)
        if (is_setup or old.new_parameters or self.thorough_from != sys.maxsize) and not is_dropping:
            with torch_compat.without_function_modes():
                early_values.note(self.early_values, old, with_masks=self.is_rerun)
        older = self.older
        for key, known in old.known.items():
            if known[0]() is not None:
                older[key] = known
        for key in old.foreign:
            if key in older:
                older[key] = older[key][0], None, older[key][2]
        new.deferred_frees, old.known = [*old.known.values()], {}
        # The entry of a freed batch still keeps its dataset alive, so a small table is swept often.
        if len(older) > self._older_limit or (not self.turns % _SWEEP_INTERVAL and len(older) < _SMALL_TABLE):
            self.older = {key: known for key, known in older.items() if known[0]() is not None}
            self._older_limit = 1024 + 2 * len(self.older)
        earlier = self.earlier
        earlier.append(old)
        if len(earlier) > _EARLIER_TAPES:
            new.deferred_frees += earlier.pop(0).entries
        if old.held_bytes > _EARLIER_BYTES // _EARLIER_TAPES or (old.step and old.state_bytes > _EARLIER_STATE_BYTES):
            del earlier[:-1]
        if self.roots.active:
            for root in self.roots.active:
                root.idle_tapes += 1
            self.roots.active = [root for root in self.roots.active if root.idle_tapes <= _EARLIER_TAPES]
            for root in self.roots.active:
                new.buffers += root.buffers.copies
        self.provenance.numpy.listen()

    def forget_tensor(self, tensor: Any) -> None:
        """Drop every weak reference to `tensor`."""
        self.tape.known.pop(id(tensor), None)
        self.older.pop(id(tensor), None)
        self.tape.deferred_frees.clear()
        for tape in (*self.earlier, self.tape):
            tape.forget_weakly_held(tensor)

    def alarm(self, symptom: Symptom, **details: Any) -> Alarm:
        details.setdefault("site", calling_site())
        details.setdefault("step", self.step)
        self.tape.is_evidence = True
        if symptom.has_update and not details.get("tentative"):
            # A NaN in the output of this step is not one that healthy training carries.
            for root in self.roots.by_id.values():
                root.training_maxima = [] if root.first_trained == self.step else root.training_maxima
        return Alarm(symptom, tapes=[*self.earlier, self.tape], tape=self.tape, **details)

    def clock(self, alarm: Alarm) -> Clock:
        if not self.updates:
            return Clock(self.step, tuple(range(alarm.step - _EARLIER_TAPES - 1, self.step)))
        notes = self.optimizers.get(alarm.updater or alarm.optimizer)
        if notes is None:
            weights = {id(weight) for module in alarm.tape.modules() for weight in module.parameters()}
            seen = [notes for _, notes in self.optimizers.items()]
            owners = [notes for notes in seen if not weights.isdisjoint(notes.parameter_ids)]
            notes = max(owners, key=lambda notes: notes.total_steps, default=seen[-1] if seen else None)
        past = [update for update in map(PastUpdate._make, self.history.updates) if update.step < self.updates]
        if (logged := logged_step(sys._getframe(1))) is not None or notes is None:
            return Clock(self.updates if logged is None else logged, tuple(update.step for update in past))
        return Clock(
            notes.total_steps, tuple(update.step for update in past if update.optimizer_serial == notes.serial)
        )

    def names(self) -> Names:
        roots = (root.alive() for root in list(self.roots.by_id.values()))
        members = [member for root in roots if root is not None for member in root.modules()]
        return Names([module for module, _ in self.provenance.modules.items()] + members)

    def be_thorough_from(self, step: int) -> None:
        self.thorough_from = step
        self.tape.keeps_everything |= self.step >= step
