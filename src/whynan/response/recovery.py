"""Put back what a fault has touched, and save the last good state."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import torch

from whynan import torch_compat
from whynan.diagnose.names import Names
from whynan.replay.stage import modules_on
from whynan.watcher import finiteness
from whynan.watcher.alarms import Alarm
from whynan.watcher.snapshots import parameters_of, write_quietly
from whynan.watcher.state import Watcher


def weights_after(alarm: Alarm, will_restore: bool) -> str:
    """What will be true of the weights once the policy has acted."""
    if alarm.is_device_lost:
        return "unknown"
    if alarm.weights == "intact":
        parameters = (
            [] if alarm.optimizer is None else [p for p in parameters_of(alarm.optimizer) if p.grad is not None]
        )
        return "overwritten" if any(map(finiteness.has_nan, parameters)) else "intact"
    if will_restore and (alarm.snapshot is not None or _is_hand_update_undoable(alarm)):
        return "restored"
    return "unknown" if alarm.weights == "moved" else "overwritten"


def _is_hand_update_undoable(alarm: Alarm) -> bool:
    tape = alarm.tape
    rebound = {id(parameter) for parameter, _ in tape.rebound}
    written = tape.written_parameters() if alarm.optimizer is None and alarm.slot is None else ()
    return bool(written) and all(id(parameter) in rebound or tape.was_copied(parameter) for parameter in written)


def restore(alarm: Alarm) -> None:
    if alarm.is_device_lost:
        return
    if alarm.snapshot is not None and alarm.weights != "intact":
        alarm.snapshot.restore()
    elif alarm.weights != "intact" and _is_hand_update_undoable(alarm):
        storages = {torch_compat.storage_id(parameter) for parameter in alarm.tape.written_parameters()}
        for tensor, values in reversed(alarm.tape.overwritten):
            if torch_compat.storage_id(tensor) in storages:
                write_quietly(tensor, values)
        for parameter, data in reversed(alarm.tape.rebound):
            parameter.data = data
    for copy in reversed(alarm.tape.buffers):
        for (table, name), tensor, values in copy.parts():
            table[name] = tensor
            write_quietly(tensor, values)


def save_state(watcher: Watcher, alarm: Alarm, path: Path) -> str:
    """Returns a sentence on what was saved, or why not."""
    names = Names()
    outermost = {id(owner): owner for owner in map(names.outermost, modules_on(alarm.tapes))}.values()
    models = sorted(outermost, key=lambda module: -sum(parameter.numel() for parameter in module.parameters()))
    parameters = [parameter for model in models for parameter in model.parameters()]
    if not parameters:
        return "No state was saved: no model was seen."
    if any(map(torch_compat.is_sharded, parameters)):
        return "No state was saved: the weights are sharded across ranks."
    if any(map(finiteness.has_nan, parameters)):
        return "No state was saved: the weights hold NaN."
    state: dict[str, Any] = {"step": alarm.step}
    for kind, owners in (
        ("model", [m for m in models if m.state_dict()]),
        ("optimizer", [o for o, _ in watcher.optimizers.items()]),
    ):
        state |= {kind + (f"_{index}" if index else ""): owner.state_dict() for index, owner in enumerate(owners)}
    scratch = path.with_suffix(".partial")
    try:
        torch.save(state, scratch)
        os.replace(scratch, path)
    finally:
        scratch.unlink(missing_ok=True)
    return f"The last good state is in {path}, under the keys {', '.join(state)}."
