"""The tape that is being written, the few before it, and the tensors that have outlived theirs."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from whynan.backend import torch_compat
from whynan.backend.torch_compat import weak_reference
from whynan.capture.kept_tapes import KeptTapes
from whynan.capture.tape import Known, Tape
from whynan.watcher.counts import Counts

EARLIER_TAPES = 3
# Casting or loading a model starts a new tape, so set-up may take several.
_SETUP_TAPES = 16
_EARLIER_BYTES = 64 << 20
# State that is copied on every step would otherwise be there once for each tape.
_EARLIER_STATE_BYTES = 2 << 20
_SWEEP_INTERVAL, _SMALL_TABLE = 8, 256


class Tapes:
    """At each turn the current tape becomes an earlier one, and the oldest is let go."""

    def __init__(self) -> None:
        self.current = Tape(0, 0, 0)
        self.earlier: list[Tape] = []
        self.turns = 0
        # Tensors from earlier tapes, or from outside any, that are still alive.
        self.older: dict[int, Known] = {}
        self._older_limit = 1024
        self.kept = KeptTapes()
        # The first slot of the tape on which the first optimizer was built, and the number of the next entry.
        self.setup_ends = (0, 0)

    def all(self) -> list[Tape]:
        """Oldest first."""
        return [*self.earlier, self.current]

    def turn(self, counts: Counts, is_dropping: bool) -> Tape:
        old = self.current
        self.current = new = Tape(counts.updates or counts.step, counts.passes, old.next_slot)
        self.turns += 1
        old.deferred_frees.clear()
        old.weights_before = None
        if counts.is_thorough:
            new.keeps_everything = True
        elif old.large_inputs or old.overwritten:
            old.let_go_of_inputs()
        new.calls_before = old.calls_before + old.module_calls
        is_setup = self.turns <= _SETUP_TAPES and not (old.step or old.passes_before or old.calls_before)
        if (is_setup or old.new_parameters or counts.is_rerun) and not is_dropping:
            with torch_compat.without_function_modes():
                self.kept.note_bad_values(old, with_masks=counts.is_rerun)
                if is_setup:
                    self.kept.note_set_up(old)
        self._carry_tensors_over(old, new)
        earlier = self.earlier
        earlier.append(old)
        if len(earlier) > EARLIER_TAPES:
            new.deferred_frees += earlier.pop(0).entries
        if old.held_bytes > _EARLIER_BYTES // EARLIER_TAPES or (old.step and old.state_bytes > _EARLIER_STATE_BYTES):
            del earlier[:-1]
        if is_dropping:
            self.earlier = []
        return new

    def _carry_tensors_over(self, old: Tape, new: Tape) -> None:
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

    def discard(self) -> None:
        """Let go of everything, with no work that could fail."""
        self.turns += 1
        self.current, self.earlier, self.older = Tape(0, 0, 0), [], {}

    def note_end_of_setup(self) -> None:
        self.setup_ends = self.current.first_slot, len(self.current.entries)

    def take_as_input(self, tensor: Tensor, source: Any) -> None:
        """A replay is to hold this tensor, and not compute it. `source` is the line or the batch that it came from."""
        self.current.known.pop(id(tensor), None)
        self.older[id(tensor)] = weak_reference(tensor), None, source

    def hold_at_next_use(self, key: int) -> None:
        """For the tensor with this id, which the current tape knows."""
        self.older[key] = self.current.known.pop(key)

    def distrust_results(self) -> None:
        """An unheard write may change them, so at their next use they are held and not computed again."""
        tape = self.current
        for key, (alive, slot, _) in list(tape.known.items()):
            tensor = alive()
            if tensor is None:
                del tape.known[key]
            elif not (tensor.requires_grad or slot in tape.held):
                self.hold_at_next_use(key)

    def known_tensors(self) -> dict[int, Known]:
        pairs = (*self.older.items(), *self.current.known.items())
        return {key: known for key, known in pairs if known[0]() is not None}

    def forget(self, tensor: Tensor) -> None:
        """Drop every weak reference to `tensor`."""
        self.current.known.pop(id(tensor), None)
        self.older.pop(id(tensor), None)
        self.current.deferred_frees.clear()
        for tape in self.all():
            tape.forget_weakly_held(tensor)
