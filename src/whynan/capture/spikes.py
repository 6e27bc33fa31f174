"""A finite jump of the loss or of the gradient norm, with the figures and the step that it is compared with."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from whynan.backend.structures import Slot
from whynan.backend.tensors import has_storage
from whynan.capture.symptoms import ReplayedStep, Symptom
from whynan.capture.tape import Tape


class Figures(NamedTuple):
    """The loss of one update, and its gradient norm before clipping. One that was not measured is 0."""

    loss: float = 0.0
    norm: float = 0.0

    @staticmethod
    def largest(series: Iterable[Figures]) -> Figures:
        return Figures(*(max(map(abs, column)) for column in zip(*series, strict=True)))

    def over(self, usual: Figures) -> Figures:
        """As multiples of `usual`. Where that is 0 there is nothing to compare with."""
        return Figures(*(abs(mine / theirs) if theirs else 0.0 for mine, theirs in zip(self, usual, strict=True)))


class PastStep(NamedTuple):
    """An update that was made, with what is needed to run its batch again."""

    step: int
    tapes: list[Tape]
    losses: Sequence[tuple[Slot | None, float]]
    figures: Figures


@dataclass(frozen=True, eq=False, kw_only=True)
class Spike(Symptom):
    """One of the figures is more than `factor` times `usual`, the largest in `window` earlier updates."""

    kind = "spike"
    is_finite = True
    figures: Figures
    usual: Figures
    factor: float
    window: int
    previous: PastStep | None
    # It came too early in the run to stand out by itself, so it counts only if a resume is to blame.
    is_early: bool = False
    # It met only the threshold for a steady run, or the step has a new term. So it counts only if its cause is found.
    is_slight: bool = False
    # The script loaded or overwrote weights after the previous update.
    follows_a_write: bool = False

    @property
    def margin(self) -> float:
        """The healthy range ends this many times above the usual: halfway to a spike, on a log scale."""
        return math.sqrt(self.factor)

    @property
    def is_of_loss(self) -> bool:
        return self.figures.over(self.usual).loss > self.factor

    def figure_in(self, figures: Figures) -> float:
        return figures.loss if self.is_of_loss else figures.norm

    def is_healthy(self, figures: Figures) -> bool:
        return all(ratio <= self.margin for ratio in figures.over(self.usual))

    def tensor_in(self, replay: ReplayedStep) -> Tensor | None:
        if self.slot is not None:
            return replay.values.get(self.slot)
        dense = filter(has_storage, replay.gradients().values())
        return max(dense, key=lambda gradient: float(gradient.norm()), default=None)
