"""What the watcher hands over when it sees a fault."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from whynan import torch_compat
from whynan.sites import Site
from whynan.watcher.batches import Fetch
from whynan.watcher.buffers import BufferKey
from whynan.watcher.snapshots import UpdateSnapshot, parameters_of
from whynan.watcher.structures import Slot
from whynan.watcher.tape import Tape


class Answer(enum.Enum):
    """What the watcher does next. To stop the run, the handler raises instead."""

    HARMLESS = enum.auto()
    GO_ON = enum.auto()
    SKIP = enum.auto()


@dataclass
class Alarm:
    # One of the kinds of `records.Symptom`.
    kind: str
    step: int
    # Oldest first. The fault showed on `tape`; later ones are only undone.
    tapes: list[Tape]
    tape: Tape
    site: Site | None = None
    # The bad value: a slot, a parameter (or its gradient, or a key of its state), or a buffer.
    slot: Slot | None = None
    parameter: Tensor | None = None
    state_key: str | None = None
    buffer: BufferKey | None = None
    mask: Tensor | None = None
    value: float | None = None
    # The losses that went to backward in this step.
    losses: list[tuple[Slot | None, float]] = field(default_factory=list)

    optimizer: Any = None
    closure: Any = None
    snapshot: UpdateSnapshot | None = None
    # The update's gradients, where the check came after the script had dropped them.
    gradients: list[tuple[Tensor, Tensor]] | None = None
    weights: str = "intact"
    scale: float | None = None
    skips: int = 0
    first_skip: Alarm | None = None
    error: BaseException | None = None
    is_device_lost: bool = False
    fetch: Fetch | None = None
    # A replay has to confirm it: the value may be a literal, or have nothing to do with the crash.
    tentative: bool = False
    kept_alive: list[Any] = field(default_factory=list)
    # The last step on which everything was checked and found finite.
    last_clean_step: int | None = None

    @property
    def is_after_update(self) -> bool:
        """Whether an optimizer made the bad value, from a finite loss and finite gradients."""
        return self.kind in ("parameter", "optimizer-state") and self.optimizer is not None

    @property
    def is_sharded(self) -> bool:
        return self.optimizer is not None and any(map(torch_compat.is_sharded, parameters_of(self.optimizer)))

    @property
    def has_lost_weights(self) -> bool:
        """Whether the weights that the forward pass used are gone or sharded, so that only the update can run again."""
        return self.is_after_update and (self.snapshot is None or self.tape.is_inside_update or self.is_sharded)
