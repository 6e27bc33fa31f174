"""`--light`: no tape and no mode. The loss is read on every update, and the rest as often as is almost free."""

from __future__ import annotations

import math
import time
from threading import get_ident
from typing import Any

import torch
from torch import Tensor

from whynan.backend import optimizers, torch_compat
from whynan.backend.late_scalars import LateScalars, can_be_read_late
from whynan.backend.optimizers import parameters_of
from whynan.backend.patches import OWN_FRAME_HIDDEN, Patches
from whynan.backend.tensors import PendingScalar, has_nan, pending_scalar, read_scalars, squared_norms
from whynan.capture.symptoms import BadBuffer, BadLoss
from whynan.support.weak_ids import WeakIdMap
from whynan.watcher.checks import update_results
from whynan.watcher.checks.update import Update
from whynan.watcher.checks.updates import Updates
from whynan.watcher.optimizer_notes import OptimizerNotes
from whynan.watcher.state import Watcher
from whynan.watcher.wrap import noting_hook, wrap_scalers

# The share of the run's time that full checks may take.
_BUDGET = 0.0015


class LightUpdates(Updates):
    """Checks updates without a tape, within a fixed share of the run's time."""

    def __init__(self, watcher: Watcher) -> None:
        super().__init__(watcher)
        self.skips_check = self._count_if_routine
        self._due = 0.0
        watcher.counts.note_clean_step(-1)
        # The id of an optimizer whose step has no other inside it.
        self._routine, self._routine_notes = 0, OptimizerNotes()
        self._unscaled: PendingScalar | None = None
        self._late_loss: tuple[LateScalars, int] | None = None
        # Modules with buffers, and which of those were free of NaN at the last look.
        self._with_buffers: WeakIdMap[set[str]] = WeakIdMap()

    def install(self, patches: Patches) -> None:
        watcher = self.watcher
        patches.wrap(torch.autograd, "backward", self._backward_hook)
        wrap_scalers(watcher, patches, "scale", lambda original: noting_hook(watcher, original, self._scaled))
        patches.wrap(torch.nn.Module, "register_buffer", lambda original: noting_hook(watcher, original, self._buffer))

    def _buffer(self, args: tuple[Any, ...], kwargs: Any, _: Any) -> None:
        self._with_buffers.ensure(args[0], set)

    def _scaled(self, args: tuple[Any, ...], kwargs: Any, _: Any) -> None:
        if len(args) > 1 and isinstance(args[1], Tensor):
            self._unscaled = pending_scalar(args[1])

    def _backward_hook(self, original: Any) -> Any:
        watcher, note_loss = self.watcher, torch_compat.hide_from_compiler(LightUpdates._note_loss, callees_too=True)

        def backward(tensors: Any, *args: Any, **kwargs: Any) -> Any:
            with OWN_FRAME_HIDDEN:
                result = original(tensors, *args, **kwargs)
            if watcher.listener.owner == get_ident() and type(tensors) is Tensor and not watcher.listener.is_capturing:
                with watcher.fail_open:
                    note_loss(self, tensors)
            return result

        return backward

    def _note_loss(self, root: Tensor) -> None:
        """Only the last loss: without a tape there is no telling whether earlier ones were dropped."""
        loss, self._unscaled = self._unscaled, None
        self.watcher.pending.replace_losses([(None, pending_scalar(root) if loss is None else loss)])
        self.in_backward.after_backward()

    def _count_if_routine(self, optimizer: Any) -> bool:
        watcher = self.watcher
        if (
            id(optimizer) != self._routine
            or watcher.listener.listening != get_ident()
            or time.perf_counter() > self._due
        ):
            return False
        if len(watcher.pending.losses) != 1 or not self._is_finite_so_far(watcher.pending.losses[0][1]):
            return False
        watcher.pending.drop_losses()
        watcher.counts.count_update()
        self._routine_notes.steps += 1
        return True

    def _is_finite_so_far(self, loss: PendingScalar) -> bool:
        """A card's loss is read one update late, since `--light` promises no intact weights."""
        if not can_be_read_late(loss) or self.watcher.settings.drops_updates:
            return math.isfinite(loss)
        self.catch_up()
        self._late_loss = LateScalars([[loss]]), self.watcher.counts.step
        return True

    def catch_up(self) -> None:
        late, self._late_loss = self._late_loss, None
        if late is not None and not math.isfinite(loss := late[0].read()[0][0]):
            symptom = BadLoss(slot=None, value=loss)
            self.watcher.respond(self.watcher.alarm(symptom, step=late[1], weights="overwritten", can_skip=False))

    def judge(self, update: Update) -> None:
        watcher, started = self.watcher, time.perf_counter()
        if started < self._due and not (update.notes.is_sharded or update.notes.skips or watcher.is_demanding):
            loss = watcher.pending.losses[0][1] if watcher.pending.losses else 0.0
            if self._is_finite_so_far(loss):
                watcher.pending.drop_losses()
                return
        self.catch_up()
        update.notes.needs_review |= watcher.counts.last_clean_step not in (
            watcher.counts.updates - 1,
            watcher.counts.updates,
        )
        if watcher.pending.losses and not any(p.grad is not None for p in parameters_of(update.optimizer)):
            watcher.pending.drop_losses()
        super().judge(update)
        self._check_buffers()
        if not update.notes.skips:
            watcher.counts.note_clean_step(watcher.counts.updates)
        is_routine = optimizers.is_well_known(update.optimizer) and not (update.notes.is_sharded or update.engine)
        self._routine = id(update.optimizer) if is_routine and not watcher.is_demanding else 0
        self._routine_notes = update.notes
        self._due = started + (time.perf_counter() - started) / _BUDGET if watcher.counts.updates else 0.0

    def _prepare(self, update: Update, squared_norm: float, reviewing: bool) -> None:
        if not update.notes.steps:
            update_results.tolerate_masks(self.side, update.optimizer)
        update.check_afterwards = not optimizers.is_well_known(update.optimizer) or update.notes.is_narrow

    def _check_buffers(self) -> None:
        found = [
            (table, name, clean)
            for module, clean in self._with_buffers.items()
            for table in [torch_compat.buffer_table(module)]
            for name, buffer in table.items()
            if type(buffer) is Tensor and buffer.is_floating_point()
        ]
        # One wait for all of them. A sum of squares is NaN only if an element is.
        squares = read_scalars([squared_norms([table[name] for table, name, _ in found])])[0]
        for table, name, clean in found:
            if not (math.isnan(sum(squares)) and has_nan(table[name])):
                clean.add(name)
            elif name in clean:
                clean.discard(name)
                self.watcher.respond(self.watcher.alarm(BadBuffer(buffer=(table, name))))

    def next_closure_call(self, update: Update) -> None:
        """There is no tape to turn."""

    def count(self, update: Update) -> None:
        update.notes.steps += 1
        self.watcher.counts.count_update()

    def abandon(self, update: Update, error: BaseException) -> None:
        self.watcher.pending.drop_losses()
        update.notes.forget_skips()

    def at_exit(self) -> None:
        self.catch_up()
        self._check_buffers()
        for optimizer, notes in self.notes.items():
            update = Update(optimizer, notes)
            if notes.steps and not update_results.is_finite(self.side, update):
                update_results.raise_for_result(self.side, update)
        super().at_exit()
