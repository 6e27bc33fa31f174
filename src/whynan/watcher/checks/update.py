"""One optimizer update, while it runs."""

from __future__ import annotations

from types import CellType, FrameType
from typing import Any

from torch import Tensor

from whynan.backend.late_scalars import LateScalars
from whynan.capture.alarms import Alarm
from whynan.capture.snapshots import UpdateSnapshot, snapshot_if_room
from whynan.watcher.optimizer_notes import OptimizerNotes


class Update:
    """One outermost `optimizer.step` or `scaler.step`, while it runs."""

    # One is made for every step, so what most steps never change starts as a class attribute.
    closure: Any = None
    closure_calls: int = 0
    snapshot: UpdateSnapshot | None = None
    lacks_room: bool = False
    check_afterwards: bool = False
    # A bad loss or gradient that this optimizer might cope with.
    doubt: Alarm | None = None
    # The frame that runs the step, and how to resume the watcher after it: None if it was paused already.
    frame: FrameType | None = None
    depth: int | None = None
    # With `--on-fault skip`: what lets the step be left out, and whether it is.
    step_cell: CellType | None = None
    is_skipped: bool = False
    # For an update that is judged one step late: on the device, whether the optimizer has to leave it out.
    gate: Tensor | None = None
    # Readings that arrive with a wait that is made anyway: the scaler's, or that for the update's result.
    awaited: LateScalars | None = None
    is_ahead_of_check: bool = False
    # Whether the gradients were measured with the scaler's factor in them.
    is_scaled: bool = False

    def __init__(self, optimizer: Any, notes: OptimizerNotes, scaler: Any = None, engine: Any = None) -> None:
        self.optimizer, self.notes, self.scaler, self.engine = optimizer, notes, scaler, engine

    @property
    def needs_check_afterwards(self) -> bool:
        return (self.check_afterwards or self.doubt is not None) and not self.is_skipped

    def weights_before(self) -> dict[int, Tensor]:
        """By id, the copies of those that it has moved already."""
        if self.snapshot is None or not self.is_ahead_of_check:
            return {}
        return {id(tensor): copy for tensor, copy in self.snapshot.values}

    def snapshot_on_host(self) -> UpdateSnapshot | None:
        return snapshot_if_room(self.optimizer, to_host=True)
