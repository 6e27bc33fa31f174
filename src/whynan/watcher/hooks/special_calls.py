"""The taped calls that need more than an entry: writes, backward passes, readouts and sources."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable
from functools import partial
from threading import get_ident
from types import FrameType
from typing import Any, Final

import torch
from torch import Tensor

from whynan.backend import torch_compat
from whynan.backend.optimizers import parameters_of
from whynan.backend.random_state import has_generator
from whynan.backend.structures import Slot, tensors_in
from whynan.backend.tensors import PendingScalar, has_storage, is_host, pending_scalar, squared_norms
from whynan.backend.torch_compat import weak_reference
from whynan.capture import calls
from whynan.capture.batches import BatchPart
from whynan.capture.provenance import Allocation, Write
from whynan.capture.tape import Held, Tape
from whynan.support.sites import user_site
from whynan.watcher.checks import risky_updates
from whynan.watcher.checks.own_tests import OwnTests
from whynan.watcher.hooks.recorder import Recorder

_COPIED_WHOLE_BYTES = 1 << 20


class Instead(enum.Enum):
    """What the mode does in place of a call."""

    # It writes to a weight, in an update that is being skipped.
    LEAVE_OUT = enum.auto()


LEAVE_OUT: Final = Instead.LEAVE_OUT
# What is left to do about a call that has been heard: something with its result, not to make it, or nothing.
Handling = Callable[[Any], None] | Instead | None


class SpecialCalls:
    """Tapes the calls that do more than compute a result."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self.watcher = recorder, recorder.watcher
        # What a GradScaler was last asked to scale.
        self.unscaled: list[tuple[Slot | None, PendingScalar]] = []
        self._own_tests = OwnTests(self.watcher)
        self._handlers = {
            calls.READOUT: self._readout,
            calls.BACKWARD: self._backward,
            calls.SOURCE: self._source,
            calls.EMPTY: self._empty,
            calls.SETTER: self._setter,
            calls.COLLECTIVE: self._collective,
        }

    def hear(self, kind: int, function: Any, args: Any, kwargs: dict[str, Any], frame: FrameType) -> Handling:
        with torch_compat.without_function_modes():
            return self._handlers.get(kind, self._general)(kind, function, args, kwargs, frame)

    def _general(self, kind: int, function: Any, args: Any, kwargs: dict[str, Any], frame: FrameType) -> Handling:
        targets = calls.targets_of(kind, function, args, kwargs)
        may_be_random = kind == calls.RANDOM or (kind in (calls.WRITE, calls.MAYBE_WRITE) and calls.is_random(function))
        if may_be_random:
            self._learn_device(args, kwargs)
            self.watcher.tapes.current.random_calls += 1
            if self.watcher.tapes.current.is_too_long():
                self.recorder.turn_if_due((), False)
        random = self.recorder.random_state() if may_be_random else None
        register = self.recorder.record(kind, function, args, kwargs, frame, random)
        is_zeroing = kind == calls.WRITE and function.__name__ in ("zero_", "_foreach_zero_")
        if is_zeroing and self.watcher.pending.losses and self._may_be_gradient(tensors_in(targets)[:1]):
            self.watcher.pending.set_losses_aside()
        if targets is None or torch_compat.is_being_traced():
            return register
        index = args[1] if function.__name__ == "__setitem__" else ...
        after = self._before_write([targets] if isinstance(targets, Tensor) else tensors_in(targets), index)
        if kind == calls.WRITE or after is LEAVE_OUT:
            return after

        def finish(result: Any) -> None:
            register(result)
            if callable(after):
                after(result)

        return finish

    def _has_gradient_to_apply(self, leaf: Tensor) -> bool:
        return bool(self.watcher.pending.losses) and leaf.grad is not None and self._may_be_gradient([leaf.grad])

    def _may_be_gradient(self, tensors: list[Tensor]) -> bool:
        """A script drops a step by zeroing its gradients, but it zeroes meters too."""
        watcher = self.watcher
        if not len(watcher.optimizers) or not all(map(has_storage, tensors)):
            return True
        if all(type(loss) is float and math.isfinite(loss) for _, loss in watcher.pending.losses):
            return bool(
                watcher.tapes.current.gradients_read
            )  # With finite losses a wrong guess only affects the history.
        storages = set(map(torch_compat.storage_id, tensors))
        ours = (other for other, notes in watcher.optimizers.items() if notes.thread in (None, get_ident()))
        weights: list[Tensor] = [weight for owner in watcher.tapes.current.modules() for weight in owner.parameters()]
        weights += [weight for optimizer in ours for weight in parameters_of(optimizer)]
        gradients = (torch_compat.local_part(weight.grad) for weight in weights if weight.grad is not None)
        return any(has_storage(gradient) and torch_compat.storage_id(gradient) in storages for gradient in gradients)

    def _learn_device(self, args: Any, kwargs: dict[str, Any]) -> None:
        device = kwargs.get("device")
        if device is None:
            device = args[0].device if args and isinstance(args[0], Tensor) else None
        if isinstance(device, int | str | torch.device) and has_generator(torch.device(device)):
            self.recorder.accelerators.add(torch.device(device))

    def _before_write(self, targets: list[Tensor], index: Any) -> Handling:
        """The entry is on the tape already. Memory that the tape only holds is copied before it changes."""
        watcher, tape, by_hand = self.watcher, self.watcher.tapes.current, self.recorder.by_hand
        write = Write(tape.entries[-1][5], watcher.counts.step)
        updated = []
        for target in targets:
            if not has_storage(target):
                tape.skip_last()
                continue
            holder = tape.holder_of(target)
            if holder is None:
                if by_hand.could_be_update() and (leaf := by_hand.own_leaf_behind(target)) is not None:
                    if not tape.updated_by_hand:
                        by_hand.begin()
                    if by_hand.is_skipping:
                        tape.skip_last()
                        return LEAVE_OUT
                    updated.append(leaf)
                if watcher.provenance.writes.get(target.untyped_storage()) is not None or not watcher.counts.step:
                    watcher.provenance.note_write(target, write, index)
                continue
            parameter = self._parameter_behind(holder, tape)
            if parameter is not None and parameter.requires_grad and by_hand.could_be_update():
                if not tape.updated_by_hand:
                    by_hand.begin()
                updated.append(parameter)
            if updated and by_hand.is_skipping:
                tape.skip_last()
                return LEAVE_OUT
            # After the check, which may stop the run before the write. An update belongs to the pass before it.
            made = write._replace(step=watcher.counts.step_of_last_pass) if updated else write
            is_state = watcher.provenance.note_write(target, made, index) or holder.live
            # One row of a replay buffer is copied, and not the buffer.
            part = target.detach()[index] if _picks_view(index) and target.nbytes > _COPIED_WHOLE_BYTES else target
            if not tape.copy_before_write(part, is_state and not (by_hand.is_wary or watcher.counts.is_rerun)):
                tape.skip_last()
        return self._checker(updated)

    def _checker(self, parameters: list[Tensor]) -> Handling:
        by_hand = self.recorder.by_hand
        if not (parameters and by_hand.is_wary):
            return None

        def check(_: Any) -> None:
            with torch_compat.without_function_modes():
                for parameter in parameters:
                    by_hand.check(parameter)

        return check

    def _parameter_behind(self, holder: Held, tape: Tape) -> Tensor | None:
        """Also notes it for the next check. Set-up may leave anything in a parameter, so that is not checked."""
        parameter = holder.fetch() if holder.live else None
        is_setup = not (self.watcher.counts.step or tape.module_calls or tape.passes)
        is_weight = isinstance(parameter, torch.nn.Parameter) or (
            parameter is not None and not self.recorder.by_hand.is_left_to_an_optimizer()
        )
        if parameter is not None and is_weight and not is_setup:
            tape.written[id(parameter)] = weak_reference(parameter)
        return parameter

    def _setter(self, kind: int, function: Any, args: Any, kwargs: dict[str, Any], frame: FrameType) -> Handling:
        watcher, by_hand = self.watcher, self.recorder.by_hand
        target, name = args[0], calls.name_of(function)
        if torch_compat.is_being_traced() or torch.nn.parameter.is_lazy(target):
            return None
        tape = watcher.tapes.current
        slot = tape.entries[self.recorder.append(kind, function, args, kwargs, frame)][2][0]
        holder = tape.held.get(slot)
        if name == "grad":
            if args[1] is None and (isinstance(target, torch.nn.Parameter) or self._has_gradient_to_apply(target)):
                watcher.pending.set_losses_aside()
        elif name == "data" and holder is not None and holder.live:
            self._parameter_behind(holder, tape)
            is_update = target.requires_grad and by_hand.could_be_update()
            if is_update and not tape.updated_by_hand:
                by_hand.begin()
            if is_update and by_hand.is_skipping:
                tape.skip_last()
                return LEAVE_OUT
            if has_storage(args[1]):
                watcher.provenance.note_write(args[1], Write(tape.entries[-1][5], watcher.counts.step))
            if not tape.keep_before_rebinding(target):
                tape.skip_last()
            return self._checker([target] if is_update else [])
        elif name == "data" and by_hand.could_be_update() and by_hand.own_leaf_behind(target) is not None:
            if not tape.updated_by_hand:
                by_hand.begin()
            return self._checker([target])
        elif holder is not None and holder.live:
            # The flag has to be what it is now, whatever it was at the start of the step.
            tape.skip_last()
            if name.startswith("requires_grad") and not target.requires_grad:
                watcher.provenance.unfreezing = Write(self.recorder.site, watcher.counts.step)
        elif name.startswith("requires_grad") and holder is not None and holder.node is None:
            if not isinstance(holder.source, BatchPart):
                # It is a weight from here on, and is held as one at its next use.
                tape.skip_last()
                watcher.tapes.hold_at_next_use(id(target))
        elif name.startswith("requires_grad") and holder is None and by_hand.could_be_update():
            self._note_new_leaf(target, slot)
        return None

    def _note_new_leaf(self, tensor: Tensor, slot: Slot) -> None:
        """`w = (w - rate * grad).requires_grad_()` is an update too, in a script that has no optimizer."""
        tape = self.watcher.tapes.current
        awaits_optimizer = len(self.recorder.updates.notes) and not self.watcher.counts.updates
        if not awaits_optimizer and tensor.grad_fn is None and tape.follows_from_gradient(slot):
            if not tape.updated_by_hand:
                self.recorder.by_hand.begin()
            if self.recorder.by_hand.is_wary or is_host(tensor):
                self.recorder.by_hand.check(tensor, slot)

    def _backward(self, kind: int, function: Any, args: Any, kwargs: dict[str, Any], frame: FrameType) -> Handling:
        if torch_compat.is_being_traced():
            return None
        watcher, recorder, tape = self.watcher, self.recorder, self.watcher.tapes.current
        if watcher.stretches.current is not None:
            watcher.stretches.end(carries_gradients=True)
        number = recorder.append(kind, function, args, kwargs, frame)
        returns_gradients = function.__name__ == "grad"
        if returns_gradients and (kwargs.get("create_graph") or len(recorder.updates.notes)):
            return partial(recorder.register, tape, number)
        losses, self.unscaled = self.unscaled, []
        if not losses:
            for root in args[:1] if isinstance(args[0], Tensor) else tensors_in(args[0]):
                if root.numel() == 1:
                    losses.append((recorder.slot_of(root), pending_scalar(root)))
        watcher.pending.add_losses(losses)
        if watcher.pending.wants_losses_ahead:
            risky_updates.send_ahead(watcher, losses)
        in_backward = recorder.updates.in_backward
        if in_backward.is_in_use:
            in_backward.before_backward()

        def finish(result: Any) -> None:
            watcher.end_backward_pass(tape)
            if in_backward.is_in_use:
                in_backward.after_backward()
            if returns_gradients:
                recorder.register(tape, number, result)
                with torch_compat.without_function_modes():
                    recorder.by_hand.returned = squared_norms(tensors_in(result))
                # `autograd.grad` does not accumulate, so an earlier loss has no part in these gradients.
                watcher.pending.replace_losses(losses)

        return finish

    def _readout(self, kind: int, function: Any, args: Any, kwargs: dict[str, Any], frame: FrameType) -> Handling:
        watcher, outputs, tensor = self.watcher, self.recorder.outputs, args[0]
        known = watcher.tapes.current.known.get(id(tensor))
        is_on_tape = known is not None and known[0]() is tensor
        if not (is_on_tape or outputs.is_alert) or torch_compat.is_being_traced():
            return None
        tape, number = watcher.tapes.current, self.recorder.append(kind, function, args[:1], None, frame)

        def finish(result: Any) -> None:
            if type(result) is float:
                tape.readings[number] = result
                watcher.pending.note_reading(result)
            if (
                is_on_tape
                and tape is watcher.tapes.current
                and (type(result) is not float or not math.isfinite(result))
            ):
                with torch_compat.without_function_modes():
                    self._own_tests.note_reading(tape, number, result, frame)
            is_ordinary = type(result) in (bool, int) or (type(result) is float and math.isfinite(result))
            if (outputs.is_alert or not is_ordinary) and tape is watcher.tapes.current:
                with torch_compat.without_function_modes():
                    outputs.judge_readout(tensor, tape.entries[number][2][0], result)

        return finish

    def _source(self, kind: int, function: Any, args: Any, kwargs: dict[str, Any], frame: FrameType) -> Handling:
        data = args[-1] if args else kwargs.get("data")
        if isinstance(data, Tensor | int | float):
            return self.recorder.record(calls.PURE, function, args, kwargs, frame)
        # Holding the tensor is cheaper than copying the list or array that it was made from.
        site = user_site(frame)

        def finish(result: Any) -> None:
            self.watcher.tapes.take_as_input(result, site)

        return finish

    def _empty(self, kind: int, function: Any, args: Any, kwargs: dict[str, Any], frame: FrameType) -> Handling:
        register = self.recorder.record(kind, function, args, kwargs, frame)
        watcher = self.watcher
        allocation = Allocation(watcher.tapes.current.entries[-1][5], watcher.counts.step, watcher.is_at_set_up)

        def finish(result: Any) -> None:
            register(result)
            with torch_compat.without_function_modes():
                if isinstance(result, Tensor) and has_storage(result):
                    watcher.provenance.note_allocation(result, allocation)

        return finish

    def _collective(self, kind: int, function: Any, args: Any, kwargs: dict[str, Any], frame: FrameType) -> Handling:
        """One rank cannot repeat a collective, so what it wrote is held like any tensor from outside."""
        watcher, site = self.watcher, user_site(frame)
        for tensor in tensors_in(args):
            if not tensor.requires_grad:
                watcher.tapes.take_as_input(tensor, site)
        if function.__name__ in ("recv", "irecv"):
            watcher.provenance.note_received(tensors_in((args, kwargs))[0])
        return None


def _picks_view(index: Any) -> bool:
    return all(part is ... or type(part) in (int, slice) for part in (index if type(index) is tuple else (index,)))
