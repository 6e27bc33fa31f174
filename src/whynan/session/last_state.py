"""`--save-state`: the last good weights and optimizer state, in one file in the incident."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from whynan.backend import torch_compat
from whynan.backend.tensors import has_nan
from whynan.capture.alarms import Alarm
from whynan.incident import store
from whynan.incident.files import STATE, staged
from whynan.replay.sandbox import modules_on
from whynan.support.excerpts import describe_error
from whynan.watcher.capturing import clock_of, names_of
from whynan.watcher.state import Watcher


def save_last_state(watcher: Watcher, alarm: Alarm, incident: Path | None, is_spoiled: bool) -> str:
    """Returns a sentence on what was saved, or why not."""
    if alarm.symptom.has_lost_device:
        return "No state was saved: the device can no longer be read."
    names = names_of(watcher)
    outermost = {id(owner): owner for owner in map(names.outermost, modules_on(alarm.tapes))}.values()
    models = sorted(outermost, key=lambda module: -sum(parameter.numel() for parameter in module.parameters()))
    parameters = [parameter for model in models for parameter in model.parameters()]
    if not parameters:
        return "No state was saved: no model was seen."
    if any(map(torch_compat.is_sharded, parameters)):
        return "No state was saved: the weights are sharded across ranks."
    if any(map(has_nan, parameters)):
        return "No state was saved: the weights hold NaN."
    state: dict[str, Any] = {"step": clock_of(watcher, alarm).iteration_at(alarm.step)}
    try:
        for kind, owners in (
            ("model", [m for m in models if m.state_dict()]),
            # An engine's optimizer has only this rank's share of the state.
            ("optimizer", [o for o, _ in watcher.optimizers.items() if alarm.engine is None]),
        ):
            state |= {kind + (f"_{index}" if index else ""): owner.state_dict() for index, owner in enumerate(owners)}
        path = (incident or store.create(watcher.settings.out)) / STATE
        with staged(path) as scratch, scratch.open("wb") as file:
            torch.save(state, file)
    except (OSError, RuntimeError) as error:
        return f"could not save the state: {describe_error(error)}"
    which = "present state, whose weights are spoiled," if is_spoiled else "last good state"
    return f"The {which} is in {path}, under the keys {', '.join(state)}."
