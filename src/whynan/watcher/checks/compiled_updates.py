"""Compiled code may step an optimizer without its hooks. The versions of its parameters give that away."""

from __future__ import annotations

import gc
from collections.abc import Callable
from typing import Any

import torch

from whynan.backend import torch_compat
from whynan.capture.snapshots import UpdateSnapshot, snapshot_if_room
from whynan.watcher.checks.update import Update
from whynan.watcher.checks.updates import Updates
from whynan.watcher.optimizer_notes import OptimizerNotes


class CompiledUpdates:
    """Checks the updates that happen inside compiled code."""

    def __init__(self, updates: Updates) -> None:
        self.updates, self.watcher = updates, updates.watcher
        self._has_sought_optimizers = False

    def expect(self) -> Callable[[], None]:
        """Called before compiled code runs. Returns what to call after it."""
        updates, count = self.updates, self.watcher.counts.updates
        if not self._has_sought_optimizers:
            # One that was built before a `watch` block shows itself to no hook, if it only steps in compiled code.
            self._has_sought_optimizers = True
            for found in () if len(updates.notes) else gc.get_objects():
                if issubclass(type(found), torch.optim.Optimizer) and "param_groups" in vars(found):
                    updates.notes_of(found)
        marks = [(o, notes, _version_mark(o), _snapshot(o, notes)) for o, notes in updates.notes.items()]

        def check() -> None:
            for optimizer, notes, mark, snapshot in marks if self.watcher.counts.updates == count else ():
                if _version_mark(optimizer) != mark:
                    notes.review(optimizer)
                    update = Update(optimizer, notes)
                    update.snapshot, update.check_afterwards = snapshot, True
                    update.lacks_room = snapshot is None and (notes.steps_when_compiled or not notes.steps)
                    notes.steps_when_compiled = True
                    updates.finish(update)

        return check


def _version_mark(optimizer: Any) -> int:
    ends = [group["params"][end] for group in optimizer.param_groups if group["params"] for end in (0, -1)]
    return sum(map(torch_compat.version_of, ends))


def _snapshot(optimizer: Any, notes: OptimizerNotes) -> UpdateSnapshot | None:
    """Until compiled code has been seen to step it, only on the chance that it will."""
    if notes.needs_review:
        notes.review(optimizer)
    is_first_chance, notes.has_met_compiled_code = not notes.has_met_compiled_code, True
    if notes.steps_when_compiled or (notes.needs_review and notes.is_cheap_to_copy()):
        return snapshot_if_room(optimizer, to_host=False)
    return snapshot_if_room(optimizer, to_host=True) if notes.needs_review and is_first_chance else None
