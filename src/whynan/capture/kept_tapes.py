"""Keep the tapes whose results may matter much later: those of set-up, and any that left a non-finite value behind.

No alarm is raised for such a value. Until something goes wrong with it, it may be meant.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from whynan.backend.structures import Slot
from whynan.backend.tensors import StorageMap, has_storage, is_plain_float, pending_scalar, read_scalars
from whynan.capture import calls
from whynan.capture.batches import BatchPart
from whynan.capture.context import NO_GRAD
from whynan.capture.tape import Entry, Tape
from whynan.support.trees import leaves
from whynan.support.weak_ids import strong

_BAD_VALUES_KEPT = 8
# What a tape of set-up may keep alive for the whole run.
_SET_UP_BYTES = 1 << 20
# Any other call refers to the script's own objects, which must stay free to die.
_COMPUTING = (calls.PURE, calls.RANDOM, calls.WRITE, calls.MAYBE_WRITE, calls.EMPTY)
_LEFT_OUT = tuple(Entry(calls.SKIPPED, None, (), None, NO_GRAD, None, None, 0, None))
_GONE = strong(None)


class Maker(NamedTuple):
    """The tape, and the slot on it, that left a tensor behind."""

    tape: Tape
    slot: Slot


class KeptTapes:
    """Finds the tape that made a tensor, long after that tape has ended."""

    def __init__(self) -> None:
        self.of_set_up: list[Tape] = []
        # Both by storage.
        self._made_at_set_up: StorageMap[list[Maker]] = StorageMap()
        self._made_bad: StorageMap[Maker] = StorageMap()

    def makers_of(self, storage: object) -> list[Maker]:
        """The tape that made it non-finite first, and then the latest."""
        bad = self._made_bad.get(storage)
        return [*([] if bad is None else [bad]), *reversed(self._made_at_set_up.get(storage) or [])]

    def has_seen_go_bad(self, storage: object) -> bool:
        return self._made_bad.get(storage) is not None

    def note_set_up(self, tape: Tape) -> None:
        kept = _lightened(tape)
        self.of_set_up.append(kept)
        for slot, tensor in left_behind(tape):
            self._made_at_set_up.ensure(tensor.untyped_storage(), list).append(Maker(kept, slot))

    def note_bad_values(self, tape: Tape, with_masks: bool) -> None:
        """In one device sync. Without `with_masks`, -inf is passed over: healthy set-up makes it all the time."""
        left = [(slot, tensor) for slot, tensor in left_behind(tape) if is_plain_float(tensor)]
        ends = (Tensor.max, Tensor.min) if with_masks else (Tensor.max,)
        extremes = read_scalars([[pending_scalar(end(tensor.detach())) for end in ends] for _, tensor in left])
        for (slot, tensor), numbers in zip(left, extremes, strict=True):
            is_bad = not all(math.isfinite(number) or (number < 0 and not with_masks) for number in numbers)
            has_room = len(self._made_bad) < _BAD_VALUES_KEPT
            if is_bad and has_room and self._made_bad.get(tensor.untyped_storage()) is None:
                self._made_bad.set(tensor.untyped_storage(), Maker(without_state(tape), slot))


def without_state(tape: Tape) -> Tape:
    """A replay long afterwards must not put the modules back to how they were then."""
    kept = copy.copy(tape)
    kept.buffers, kept.generators, kept.rebound, kept.kept_alive, kept.attributes = [], [], [], [], {}
    kept.known = {}
    return kept


def _lightened(tape: Tape) -> Tape:
    """Only its torch calls, and the smallest of the tensors that they took from outside."""
    kept, room = without_state(tape), _SET_UP_BYTES
    kept.entries = [entry if entry[0] in _COMPUTING else _LEFT_OUT for entry in tape.entries]
    kept.held, kept.written, kept.deferred_frees, kept.large_inputs = {}, {}, [], ()
    kept.weights_before = kept.loss_scale = None
    storages, used = set[int](), set(leaves([entry[2:4] for entry in kept.entries], Slot))
    for slot, held in tape.held.items():
        is_needed = slot in used and not held.live and not isinstance(held.source, BatchPart)
        tensor = held.fetch() if is_needed else None
        if tensor is not None and has_storage(tensor) and tensor.untyped_storage().nbytes() <= room:
            room -= tensor.untyped_storage().nbytes()
            storages.add(id(tensor.untyped_storage()))
            kept.held[slot] = held._replace(fetch=strong(tensor.detach()), node=None)
        else:
            kept.held[slot] = held._replace(fetch=_GONE, source=None)
    kept.overwritten = [pair for pair in tape.overwritten if id(pair[0].untyped_storage()) in storages]
    return kept


def left_behind(tape: Tape) -> Iterator[tuple[Slot, Tensor]]:
    """Results that are still alive, also as parameters, and tensors from outside that were written to."""
    entries = enumerate(map(Entry._make, tape.entries))
    blank = {slot for number, entry in entries if entry.kind == calls.EMPTY for slot in tape.results_of(number)}
    for slot, tensor in tape.survivors().items():
        if slot not in tape.held and slot not in blank and tensor.grad_fn is None and has_storage(tensor):
            yield Slot(slot), tensor
    for slot, alive, dtype in tape.new_parameters:
        if (storage := alive()) is not None and slot not in blank:
            yield slot, torch.empty(0, dtype=dtype, device=storage.device).set_(storage)
    yield from tape.written_inputs()
