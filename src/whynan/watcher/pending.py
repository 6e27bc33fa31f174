"""What the script has done towards its next update."""

from __future__ import annotations

from typing import NamedTuple

from whynan.backend.late_scalars import LateScalars
from whynan.backend.random_marks import RandomMarks, mark_all
from whynan.backend.structures import Slot
from whynan.backend.tensors import PendingScalar
from whynan.capture.alarms import Alarm
from whynan.capture.snapshots import UpdateSnapshot

Loss = tuple[Slot | None, PendingScalar]
_LOSSES_KEPT = 4096


class FailedOwnTest(NamedTuple):
    """The script found its loss non-finite, and whether it gives up then."""

    alarm: Alarm
    gives_up: bool


class BrokenUpdate(NamedTuple):
    """The optimizer raised an error, perhaps after it had moved some of the weights."""

    before: UpdateSnapshot | None


class PendingUpdate:
    """Backward passes add losses. Clearing the gradients sets them aside, and an update's check uses them up."""

    def __init__(self) -> None:
        # The unscaled losses behind the gradients accumulated so far.
        self.losses: list[Loss] = []
        # The same, after the script cleared some gradients, which need not be the ones that it goes on to apply.
        self.cleared_losses: list[Loss] = []
        # For an update that is judged after it is made: each pass's losses, on their way to the host.
        self.wants_losses_ahead = False
        self.losses_sent: list[LateScalars] = []
        # What the script's clipping found since the last backward pass.
        self._norms_before_clipping: list[PendingScalar] = []
        # The last number that the script read from a tensor.
        self.last_reading = 0.0
        self.failed_test: FailedOwnTest | None = None
        self.broken: BrokenUpdate | None = None
        # As of the last update; or if a pass over a loader has begun or ended since, as of that.
        self.random_at_start: RandomMarks | None = None
        self._random_after_backward: RandomMarks | None = None

    def note_start(self) -> None:
        self.random_at_start, self._random_after_backward = self._random_after_backward or mark_all(), None

    def note_backward_before_hand_update(self) -> None:
        """Such an update is heard of only when the next step has begun, and has drawn its batch."""
        self._random_after_backward = mark_all()

    def add_losses(self, losses: list[Loss]) -> None:
        self.losses, self.cleared_losses = self.losses[-_LOSSES_KEPT:] + losses, []

    def ask_for_losses_ahead(self) -> None:
        self.wants_losses_ahead = True

    def note_losses_sent(self, sent: LateScalars) -> None:
        self.losses_sent = [*self.losses_sent[-_LOSSES_KEPT:], sent]

    def replace_losses(self, losses: list[Loss]) -> None:
        self.losses = losses

    def drop_losses(self) -> None:
        self.losses = []

    def set_losses_aside(self) -> None:
        """The script has cleared gradients."""
        if self.losses:
            self.cleared_losses, self.losses = self.losses, []

    def recall_cleared_losses(self) -> None:
        """An update is due all the same, so they may be its losses."""
        self.losses, self.cleared_losses = self.losses or self.cleared_losses, []

    def forget_all_losses(self) -> None:
        self.losses, self.cleared_losses = [], []

    def note_clipping(self, norm: PendingScalar) -> None:
        if len(self._norms_before_clipping) < 2:
            self._norms_before_clipping.append(norm)

    def take_norm_before_clipping(self) -> PendingScalar | None:
        """None after several clips too, since each may cover a part of the weights only."""
        norms, self._norms_before_clipping = self._norms_before_clipping, []
        return norms[0] if len(norms) == 1 else None

    def forget_clipping(self) -> None:
        self._norms_before_clipping.clear()

    def note_reading(self, number: float) -> None:
        self.last_reading = number

    def note_failed_test(self, alarm: Alarm, gives_up: bool) -> None:
        self.failed_test = FailedOwnTest(alarm, gives_up)

    def note_giving_up(self, alarm: Alarm) -> None:
        """The script has taken the branch of its test that leaves."""
        if self.failed_test is not None:
            self.note_failed_test(alarm, gives_up=True)

    def take_failed_test(self) -> FailedOwnTest | None:
        """The script has moved on from it."""
        failed, self.failed_test = self.failed_test, None
        return failed

    def note_broken_update(self, before: UpdateSnapshot | None) -> None:
        self.broken = BrokenUpdate(before)

    def end_update(self) -> None:
        self.cleared_losses, self.losses_sent = [], []
        self.failed_test = self.broken = None
