"""A fault as the watcher saw it, and what the watcher is told to do about it."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from whynan.backend import engines, torch_compat
from whynan.backend.optimizers import parameters_of
from whynan.backend.random_marks import RandomMarks
from whynan.backend.structures import Slot
from whynan.capture.snapshots import UpdateSnapshot
from whynan.capture.symptoms import Symptom
from whynan.capture.tape import Tape
from whynan.errors import Fault
from whynan.records import Report
from whynan.support.sites import Site


class Answer(enum.Enum):
    """What the watcher does next. To stop the run, the handler raises instead."""

    HARMLESS = enum.auto()
    GO_ON = enum.auto()
    SKIP = enum.auto()
    # An earlier update is to blame, so dropping this one will not end the trouble.
    SKIP_ON_DAMAGED_WEIGHTS = enum.auto()

    @property
    def skips_update(self) -> bool:
        return self in (Answer.SKIP, Answer.SKIP_ON_DAMAGED_WEIGHTS)

    @staticmethod
    def dropping(report: Report) -> Answer:
        return Answer.SKIP if report.onset is None else Answer.SKIP_ON_DAMAGED_WEIGHTS

    @staticmethod
    def after(error: BaseException) -> Answer:
        """The update was not made, since this was raised."""
        return Answer.dropping(error.report) if isinstance(error, Fault) else Answer.SKIP


class Lag(NamedTuple):
    """Of an update that was judged late, when the script had gone on by one step."""

    # These put its rates, schedulers and scaler back.
    undo: list[Callable[[], object]]
    random_at_start: RandomMarks | None


@dataclass(frozen=True, eq=False)
class Alarm:
    """A symptom, with the step and the update in which it showed."""

    symptom: Symptom
    step: int
    # Oldest first. The fault showed on `tape`; later ones are only undone.
    tapes: list[Tape]
    tape: Tape
    site: Site | None = None
    # A replay has to confirm it: the value may be a literal, or have nothing to do with the crash.
    tentative: bool = False
    is_on_untaped_thread: bool = False
    # The losses that went to backward in this step, and what a scaler multiplied them by.
    losses: Sequence[tuple[Slot | None, float]] = ()
    scale: float | None = None
    # The optimizer that a replay may step, with its closure and a copy of what it overwrote.
    optimizer: Any = None
    closure: Any = None
    snapshot: UpdateSnapshot | None = None
    # The optimizer whose update it is, even where a replay has no use for it, and DeepSpeed's engine around that.
    updater: Any = None
    engine: Any = None
    can_skip: bool = True
    # "moved" is for an optimizer such as L-BFGS, which changes the weights between calls of its closure.
    weights: Literal["intact", "moved", "overwritten"] = "intact"
    # The weights would have been copied before the update, had there been room.
    lacked_room: bool = False
    # In a row of a scaler's skips, the alarm of the first.
    first_skip: Alarm | None = None
    # A tape holds large modules weakly. These must last until an alarm that is raised later has been diagnosed.
    kept_alive: Sequence[Any] = ()
    lag: Lag | None = None

    @property
    def is_after_update(self) -> bool:
        return self.symptom.is_after_update

    @property
    def is_sharded(self) -> bool:
        if self.engine is not None:
            return self.is_after_update or engines.shards_weights(self.engine)
        return self.optimizer is not None and any(map(torch_compat.is_sharded, parameters_of(self.optimizer)))

    @property
    def has_lost_weights(self) -> bool:
        """Whether the weights that the forward pass used are gone or sharded, so that only the update can run again."""
        is_lost = self.snapshot is None or self.tape.is_inside_update or self.is_sharded
        return self.is_after_update and self.weights != "intact" and is_lost

    @property
    def had_no_room(self) -> bool:
        is_by_hand = self.weights == "overwritten" and self.tape.updated_by_hand and self.optimizer is None
        return self.lacked_room or (is_by_hand and self.tape.weights_before is None)

    def is_unproven(self) -> bool:
        """Whether it has to be dropped if no replay confirms it."""
        return self.tentative and not self.symptom.stands_without_replay()
