"""Put calls on the tape. This is the hot path: plain tuples, local names, and nothing that a call does not need."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.nn import Parameter

from whynan.backend.random_state import RandomState, random_state
from whynan.backend.structures import ATOMS, Slot, freeze, tensors_in
from whynan.backend.torch_compat import any_autocast_enabled, weak_reference, without_function_modes
from whynan.capture import calls
from whynan.capture.context import WITH_GRAD, current_context, with_choices
from whynan.capture.tape import NEARLY_FULL_BYTES, RANDOM_STATE_BYTES, Tape
from whynan.support.sites import IS_LIBRARY_FILE, IS_USER_FILE, Site, user_site
from whynan.watcher.checks.hand_updates import HandUpdates
from whynan.watcher.checks.updates import Updates

# Without gradients nothing says where a step ends, so the tape turns after this much.
_QUIET_CALLS, _QUIET_BYTES, _QUIET_ENTRIES = 32, 16 << 20, 4000
# Attention is among the calls that may draw random numbers.
_WHOLE = frozenset((calls.MODULE, calls.CALL, calls.RANDOM))


class Recorder:
    """Appends entries to the current tape, and decides when a tape has to end."""

    def __init__(self, updates: Updates) -> None:
        self.updates, self.watcher = updates, updates.watcher
        self.by_hand = HandUpdates(updates)
        self.outputs = updates.outputs
        self._tapes = self.watcher.tapes
        self.accelerators: set[torch.device] = set()
        # The tape and the line of the last entry.
        self._turn = 0
        self.site: Site | None = None
        # A spike cannot be judged without knowing of every write to weights, such as a target network's.
        if not (self.watcher.settings.tape_all or self.watcher.settings.spikes or self.watcher.counts.is_rerun):
            self.watcher.stretches.allow_untaped(self.outputs.are_finite)

    def slot_of(self, tensor: Tensor) -> Slot:
        tape = self._tapes.current
        known = tape.known.get(id(tensor))
        if known is not None and known[0]() is tensor:
            return known[1]  # type: ignore[return-value]
        with without_function_modes():
            slot = tape.hold(tensor, self._tapes.older.get(id(tensor)), self.site)
            if tape.foreign and tape.foreign[-1] == id(tensor):
                self.watcher.provenance.note_copy(tensor, tape.held[slot].fetch())
            if (node := tape.held[slot].node) is not None:
                self.watcher.stretches.note_held_graph(node[0])
            return slot

    def append(
        self,
        kind: int,
        function: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any] | None,
        frame: FrameType | None,
        random: RandomState | None = None,
        first_node: int = 0,
    ) -> int:
        """Tape a call that is about to run, and return its number. `frame` is any frame at or below the user's."""
        tape, self._turn = self._tapes.current, self._tapes.turns
        site: Site | None
        walker, library = frame, None
        while walker is not None:
            code = walker.f_code
            if IS_USER_FILE[code.co_filename]:
                site = code, walker.f_lasti
                break
            if library is None and IS_LIBRARY_FILE[code.co_filename]:
                library = code, walker.f_lasti
            walker = walker.f_back
        else:
            site = user_site(frame)
        self.site = site

        known_tensors = tape.known
        frozen = []
        for value in args:
            kind_of_value = type(value)
            if kind_of_value is Tensor or kind_of_value is Parameter:
                known = known_tensors.get(id(value))
                frozen.append(known[1] if known is not None and known[0]() is value else self.slot_of(value))
            elif kind_of_value in ATOMS or (kind_of_value is tuple and _is_constant_index(value)):
                frozen.append(value)
            else:
                frozen.append(freeze(value, self.slot_of))
        if kwargs and not ATOMS.issuperset(map(type, kwargs.values())):
            kwargs = freeze(kwargs, self.slot_of)
        if is_grad_enabled() and not any_autocast_enabled():
            context = WITH_GRAD
        else:
            context = current_context(self.watcher.provenance.autocast_site)
        if kind in _WHOLE:
            context = with_choices(context)
        del tape.deferred_frees[-3:]
        entries = tape.entries
        entries.append((kind, function, tuple(frozen), kwargs or None, context, site, random, first_node, library))
        return len(entries) - 1

    def record(self, *call: Any) -> Callable[[Any], None]:
        """`append`, for a call whose result is wanted too. Returns what to call with that result."""
        if self.watcher.listener.is_untaped:
            self.watcher.stretches.end()
        return partial(self.register, self._tapes.current, self.append(*call))

    def register_last(self, result: Any) -> None:
        """`register`, for a call during which nothing else was taped."""
        tape = self._tapes.current
        if self._turn != self._tapes.turns:
            return
        if type(result) is Tensor:
            tape.results[len(tape.entries) - 1] = slot = Slot(tape.next_slot)
            tape.next_slot += 1
            tape.known[id(result)] = weak_reference(result), slot, self.site
        else:
            self.register(tape, len(tape.entries) - 1, result)

    def register(self, tape: Tape, number: int, result: Any) -> None:
        """Give slots to the tensors that entry `number` returned."""
        if tape is not self._tapes.current or type(result) in ATOMS:
            return
        site, first, known = tape.entries[number][5], tape.next_slot, tape.known
        tensors = tensors_in(result)
        tape.next_slot = first + len(tensors)
        tape.results[number] = range(first, tape.next_slot)
        for index, tensor in enumerate(tensors, first):
            # A parameter that is handed back stays a held tensor, whose writes are watched.
            if type(tensor) is Tensor or not isinstance(tensor, Parameter):
                earlier = known.get(id(tensor))
                # A tensor that a call only hands back, as `broadcast_tensors` may, was not made here.
                source = earlier[2] if earlier is not None and earlier[0]() is tensor else site
                known[id(tensor)] = weak_reference(tensor), Slot(index), source

    def read_gradient(self, getter: Any, args: tuple[Any, ...], gradient: Tensor | None) -> None:
        """Trainers read each parameter's `.grad` several times a step. Once after each backward pass is enough."""
        tape = self._tapes.current
        known = tape.known.get(id(gradient))
        if gradient is None or (known is not None and known[0]() is gradient and known[1] in tape.gradients_read):
            return
        if tape.is_too_long():
            self.turn_if_due((), False)
            tape = self._tapes.current
        self.append(calls.PURE, getter, args, None, sys._getframe(2))
        tape.gradients_read.add(tape.next_slot)
        self.register_last(gradient)

    def random_state(self) -> RandomState:
        self._tapes.current.held_bytes += RANDOM_STATE_BYTES
        return random_state(self.accelerators)

    def turn_if_due(self, args: tuple[Any, ...], is_module: bool) -> None:
        """End the tape where no optimizer does: after a hand-written update, or when it has grown long."""
        tape = self._tapes.current
        if tape.updated_by_hand:
            with without_function_modes():
                if is_module or (is_grad_enabled() and any(t.requires_grad for t in tensors_in(args))):
                    self.by_hand.end()
                    return
        is_training = bool(tape.training_calls or tape.passes)
        if tape.is_too_long() or (is_module and tape.module_calls and tape.held_bytes > NEARLY_FULL_BYTES):
            self.turn_between_updates()
            self._tapes.current.cut_short = is_training
        elif is_module and not is_training:
            calls_allowed = _QUIET_CALLS // 4 if is_grad_enabled() else _QUIET_CALLS
            is_heavy = tape.held_bytes > _QUIET_BYTES and tape.module_calls > 0
            if (
                tape.module_calls + tape.untaped_calls >= calls_allowed
                or is_heavy
                or len(tape.entries) > _QUIET_ENTRIES
            ):
                self.turn_between_updates()

    def turn_between_updates(self) -> None:
        with without_function_modes():
            self.outputs.before_turn()
            self.updates.side.between_updates()
        self.watcher.start_new_tape()


def _is_constant_index(items: tuple[Any, ...]) -> bool:
    for item in items:
        kind = type(item)
        if kind is slice:
            if type(item.start) not in ATOMS or type(item.stop) not in ATOMS or item.step is not None:
                return False
        elif kind not in ATOMS:
            return False
    return True
