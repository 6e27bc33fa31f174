"""Optimizers that step inside backward, from a hook on each weight. No moment has all gradients ready and unapplied."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

from whynan.backend import torch_compat
from whynan.backend.optimizers import parameters_of
from whynan.backend.tensors import all_finite, read_scalars
from whynan.capture.alarms import Alarm
from whynan.capture.symptoms import BadLoss, BadParameter
from whynan.watcher.checks.side_checks import SideChecks


class BackwardUpdates:
    """Once such a step has been seen, the loss is judged before each backward pass, and the weights after it."""

    def __init__(self, side: SideChecks, count: Callable[[Any, list[float]], None]) -> None:
        self._side, self._watcher, self._count = side, side.watcher, count
        self.is_in_use = False
        # By id, those that have stepped in the pass that is running.
        self._stepped: dict[int, Any] = {}

    def note_step(self, optimizer: Any) -> None:
        self.is_in_use, self._stepped[id(optimizer)] = True, optimizer

    def before_backward(self) -> None:
        if (alarm := self._loss_alarm(self._losses())) is not None:
            self._watcher.respond(dataclasses.replace(alarm, can_skip=False))

    def after_backward(self) -> None:
        if not self._stepped:
            return
        optimizers, self._stepped = list(self._stepped.values()), {}
        weights = [weight for optimizer in optimizers for weight in parameters_of(optimizer)]
        with torch_compat.without_function_modes():
            losses, (norms,) = self._losses(), read_scalars([self._side.parameter_norms(weights)])
            harmed = None if all_finite(norms) else next(filter(self._side.is_harmed, weights), None)
            if harmed is not None and not self._watcher.has_reported_bad_weights:
                alarm = self._loss_alarm(losses) or self._watcher.alarm(BadParameter(parameter=harmed))
                self._watcher.respond(dataclasses.replace(alarm, weights="overwritten", can_skip=False))
            self._count(optimizers[0], losses)

    def _losses(self) -> list[float]:
        return read_scalars([[loss for _, loss in self._watcher.pending.losses]])[0]

    def _loss_alarm(self, losses: list[float]) -> Alarm | None:
        paired = [(slot, value) for (slot, _), value in zip(self._watcher.pending.losses, losses, strict=True)]
        bad = next(((slot, value) for slot, value in paired if not math.isfinite(value)), None)
        return None if bad is None else self._watcher.alarm(BadLoss(slot=bad[0], value=bad[1]), losses=paired)
