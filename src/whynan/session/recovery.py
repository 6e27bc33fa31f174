"""Put back what a fault has touched."""

from __future__ import annotations

from torch import Tensor

from whynan.backend import torch_compat
from whynan.backend.optimizers import parameters_of
from whynan.backend.tensors import has_nan, is_backed, is_bad, non_finite, storage_of, write_quietly
from whynan.backend.torch_compat import local_part
from whynan.capture.alarms import Alarm
from whynan.records import WeightsState


def weights_after(alarm: Alarm, will_restore: bool) -> WeightsState:
    """What will be true of the weights once the policy has acted."""
    if alarm.symptom.has_lost_device:
        return "unknown"
    if alarm.weights == "intact":
        parameters = (
            [] if alarm.optimizer is None else [p for p in parameters_of(alarm.optimizer) if p.grad is not None]
        )
        return "overwritten" if any(map(has_nan, parameters)) else "intact"
    if will_restore and (alarm.snapshot is not None or _is_hand_update_undoable(alarm) or _has_weights_before(alarm)):
        return "restored"
    return "unknown" if alarm.weights == "moved" else "overwritten"


def described_weights(alarm: Alarm, will_restore: bool, is_spoiled: bool) -> WeightsState:
    """For the report. "Intact" invites the user to save them, so it also means that they are finite and in range."""
    state = weights_after(alarm, will_restore)
    if alarm.weights != "intact" or state == "unknown":
        return state
    modules = alarm.tape.modules()
    tensors: list[Tensor] = [tensor for module in modules for tensor in module.parameters()]
    tensors += [] if alarm.optimizer is None else parameters_of(alarm.optimizer)
    # A weight that no module has. One from before the first call may have been replaced since, as by a load.
    own = (held.fetch() for held in alarm.tape.held.values() if held.live and (alarm.step or not modules))
    tensors += [tensor for tensor in own if tensor is not None]
    readable = (
        t for t in {id(t): t for t in tensors}.values() if storage_of(t) is not None and is_backed(local_part(t))
    )
    if any(map(is_bad, readable)) or (not will_restore and has_spoiled_buffer(alarm)):
        return "non-finite"
    return "diverged" if is_spoiled else state


def _is_hand_update_undoable(alarm: Alarm) -> bool:
    tape = alarm.tape
    rebound = {id(parameter) for parameter, _ in tape.rebound}
    written = tape.written_parameters() if alarm.optimizer is None and alarm.symptom.slot is None else ()
    return bool(written) and all(id(parameter) in rebound or tape.was_copied(parameter) for parameter in written)


def _has_weights_before(alarm: Alarm) -> bool:
    tape, spoiled = alarm.tape, alarm.symptom.state_tensor
    written = tape.written_parameters()
    is_covered = tape.weights_before is not None and tape.weights_before.covers(written)
    return is_covered and any(weight is spoiled for weight in written)


def restore(alarm: Alarm, keeps_finite_buffers: bool) -> None:
    """A script that skips an update by itself keeps the statistics of that batch, which is right if they are finite."""
    if alarm.symptom.has_lost_device:
        return
    for undo in alarm.lag.undo if alarm.lag is not None else ():
        undo()
    if alarm.snapshot is not None and alarm.weights != "intact":
        alarm.snapshot.restore()
    elif alarm.weights != "intact" and _is_hand_update_undoable(alarm):
        storages = {torch_compat.storage_id(parameter) for parameter in alarm.tape.written_parameters()}
        for tensor, values in reversed(alarm.tape.overwritten):
            if torch_compat.storage_id(tensor) in storages:
                write_quietly(tensor, values)
        for parameter, data in reversed(alarm.tape.rebound):
            parameter.data = data
    elif alarm.weights != "intact" and alarm.tape.weights_before is not None and _has_weights_before(alarm):
        alarm.tape.weights_before.restore(alarm.tape.written_parameters())
    if keeps_finite_buffers and not has_spoiled_buffer(alarm):
        return
    for copy in reversed(alarm.tape.buffers):
        for (table, name), tensor, values in copy.parts():
            table[name] = tensor
            write_quietly(tensor, values)


def has_spoiled_buffer(alarm: Alarm) -> bool:
    """Evaluation does that too, to the running statistics of a model that was left in training mode."""
    parts = (part for copy in alarm.tape.buffers for part in copy.parts())
    return any(_has_gone_bad(table.get(name), values) for (table, name), _, values in parts)


def _has_gone_bad(now: Tensor | None, before: Tensor) -> bool:
    if now is None or not is_bad(now):
        return False
    return now.shape != before.shape or bool((non_finite(now) & ~non_finite(before)).any())
