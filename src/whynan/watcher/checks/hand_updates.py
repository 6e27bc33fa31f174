"""Judge updates that a script writes itself, such as `weight -= rate * weight.grad`."""

from __future__ import annotations

import dataclasses
import itertools
import math
import operator
import weakref

from torch import Tensor

from whynan.backend.structures import Slot
from whynan.backend.tensors import PendingScalar, all_finite, has_storage, read_scalars, squared_norms
from whynan.backend.torch_compat import storage_id, weak_reference, without_function_modes
from whynan.capture.alarms import Answer
from whynan.capture.snapshots import WeightsCopy, weights_if_room
from whynan.capture.symptoms import BadParameter
from whynan.errors import Fault
from whynan.watcher.checks.updates import Updates, loss_alarm
from whynan.watcher.stretches import Stretch


class HandUpdates:
    """Checks the writes to parameters that follow a backward pass when no optimizer does."""

    def __init__(self, updates: Updates) -> None:
        self._updates, self._watcher = updates, updates.watcher
        # Squared norms of the gradients that `autograd.grad` returned, which no `.grad` holds.
        self.returned: list[PendingScalar] = []
        # Set when a gradient is non-finite. The script may still clean it, so each write is checked as it happens.
        self.is_wary = False
        self.is_skipping = False
        self._spare_copy: WeightsCopy | None = None
        self._verdict: tuple[object, bool] = None, False
        self._leaves: tuple[object, dict[int, weakref.ref[Tensor]]] = None, {}

    def could_be_update(self) -> bool:
        return self._watcher.tapes.current.passes > 0 and not self.is_left_to_an_optimizer()

    def is_left_to_an_optimizer(self) -> bool:
        """Whether an optimizer is going to apply this step's gradients, so that other writes are no updates.

        One may have trained an earlier stage: of other weights, or of these, and then it has fallen silent.
        """
        watcher, tape = self._watcher, self._watcher.tapes.current
        if not watcher.counts.updates or self._updates.has_fallen_silent:
            return False
        if self._verdict[0] != (watcher.tapes.turns, tape.passes):
            owned = [notes.parameter_ids for _, notes in watcher.optimizers.items()]
            weights = itertools.chain(
                (parameter for module in tape.modules() for parameter in module.parameters()),
                (held.fetch() for held in tape.held.values() if held.live),
            )
            is_unknown = not tape.passes or bool(tape.compiled_calls)
            self._verdict = (
                (watcher.tapes.turns, tape.passes),
                is_unknown or any(id(w) in ids for w in weights for ids in owned),
            )
        return self._verdict[1]

    def own_leaf_behind(self, target: Tensor) -> Tensor | None:
        tape = self._watcher.tapes.current
        if self._leaves[0] != (tape.first_slot, tape.passes):
            leaves = {
                storage_id(leaf): weak_reference(leaf) for leaf in tape.own_leaves().values() if has_storage(leaf)
            }
            self._leaves = (tape.first_slot, tape.passes), leaves
        found = self._leaves[1].get(storage_id(target)) if has_storage(target) else None
        return None if found is None else found()

    def allows_untaped(self, stretch: Stretch) -> bool:
        """After backward. A stretch that has updated the weights before is taken to do so again."""
        watcher, is_update = self._watcher, stretch.updates_by_hand and self.could_be_update()
        # Before an optimizer's own check, this look would be a second wait for the device.
        if watcher.settings.drops_updates or not (
            is_update or all(type(loss) is float for _, loss in watcher.pending.losses)
        ):
            return False
        with without_function_modes():
            losses, values = self._read(list(map(operator.call, stretch.written.values())) if is_update else None)
            if (is_finite := all_finite(losses + values)) and is_update:
                self.begin((losses, values))
        return is_finite

    def _read(self, leaves: list[Tensor | None] | None = None) -> tuple[list[float], list[float]]:
        """The losses, and the squared norms of the gradients: by default, of all weights that the tape knows."""
        watcher = self._watcher
        gradients = [leaf.grad for leaf in leaves or self._all_leaves() if leaf is not None and leaf.is_leaf]
        squares = squared_norms([gradient for gradient in gradients if gradient is not None])
        losses, values = read_scalars([[figure for _, figure in watcher.pending.losses], squares + self.returned])
        return losses, values

    def _all_leaves(self) -> list[Tensor | None]:
        tape = self._watcher.tapes.current
        leaves = [held.fetch() for held in tape.held.values() if held.live]
        leaves += [*tape.own_leaves().values()]
        leaves += [parameter for module in tape.modules() for parameter in module.parameters()]
        return list({id(leaf): leaf for leaf in leaves}.values())

    def begin(self, readings: tuple[list[float], list[float]] | None = None) -> None:
        """Called before the first write."""
        watcher, tape = self._watcher, self._watcher.tapes.current
        tape.updated_by_hand = True
        watcher.counts.count_hand_update()
        watcher.pending.take_failed_test()
        if watcher.counts.hand_updates == 1:
            self._updates.note_start()
        if tape.weights_before is None:
            trained = [leaf for leaf in self._all_leaves() if leaf is not None and leaf.requires_grad and leaf.is_leaf]
            tape.weights_before = weights_if_room(trained)
        losses, values = readings or self._read()
        total = sum(losses) if losses else None
        watcher.history.updates.append((watcher.counts.step_of_last_pass, total, sum(values), None, None, 0))
        step, answer = watcher.counts.step_of_last_pass, Answer.HARMLESS
        alarm = loss_alarm(watcher, losses, step=step)
        if watcher.looks_for_spikes and all_finite(losses + values):
            paired = [(slot, loss) for (slot, _), loss in zip(watcher.pending.losses, losses, strict=True)]
            alarm = self._updates.spikes.judge(None, step, paired, math.sqrt(sum(values)), may_doubt=True)
        self.is_wary, self.returned = not all_finite(values), []
        watcher.pending.drop_losses()
        if alarm is not None:
            self.is_wary = False
            try:
                answer = watcher.respond(alarm)
            except Fault as fault:
                self._updates.spikes.conclude(Answer.after(fault))
                raise
            self.is_skipping = answer.skips_update
        self._updates.spikes.conclude(answer)

    def check(self, parameter: Tensor, slot: Slot | None = None) -> None:
        """Called after a write while wary, or with the slot of a new tensor that replaces a parameter."""
        if self._updates.side.is_harmed(parameter):
            self.is_wary = False
            slot = slot or next(
                (s for s, leaf in self._watcher.tapes.current.own_leaves().items() if leaf is parameter), None
            )
            step = self._watcher.counts.step_of_last_pass
            alarm = self._watcher.alarm(BadParameter(parameter=parameter, slot=slot), step=step, weights="overwritten")
            self.is_skipping = self._watcher.respond(alarm).skips_update

    def end(self) -> None:
        """Called when the next step begins."""
        side, tape = self._updates.side, self._watcher.tapes.current
        self.is_wary = self.is_skipping = False
        # The copy that is checked now is the one to go back to after the next update.
        earlier, spare, self._spare_copy = tape.weights_before, self._spare_copy, None
        weights = weights_if_room(tape.written_parameters(), spare)
        alarms = side.alarms(read_scalars([side.pending_norms(written=weights)])[0])
        alarms = [dataclasses.replace(alarm, step=alarm.step - self._watcher.counts.counts_passes) for alarm in alarms]
        answer = Answer.SKIP
        try:
            answer = side.raise_each(alarms, self._watcher.respond)
        finally:
            side.commit(retake=answer.skips_update)
            self._watcher.start_new_tape()
        self._watcher.tapes.current.weights_before = weights if answer is Answer.HARMLESS else None
        if answer is Answer.HARMLESS and earlier is not None and earlier.is_worth_keeping:
            self._spare_copy = earlier
        self._watcher.announce_update()
