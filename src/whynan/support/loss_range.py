"""What a run's loss and gradients were like while it was healthy, and whether other figures lie in that range."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from whynan.records import Reading
from whynan.support.numbers import number

# The share of a loss, or of the gradients, by which rounding alone may change it.
ROUNDING, ROUNDING_IN_HALF = 1e-4, 1e-2
# A figure this many times the largest healthy one is finite in name only.
_WILD = 100.0
# A loss that stays this many times the largest healthy one has not come back.
_HIGH = 4.0
# A run whose loss has grown this much from its first is no longer healthy.
_GROWN = 10.0
_HEALTHY_STEPS, _LAST_STEPS = 50, 10


class Usual(NamedTuple):
    """The median and the largest size of a figure over the healthy steps."""

    median: float
    largest: float

    @staticmethod
    def of(values: Iterable[float | None]) -> Usual | None:
        """Of the first values only, and not of the blow-up that may have led to the fault."""
        sizes = [abs(value) for value in values if value is not None and math.isfinite(value)][:_HEALTHY_STEPS]
        healthy = list(itertools.takewhile(lambda size: size <= _GROWN * max(sizes[0], 1), sizes))
        return Usual(statistics.median_low(healthy), max(healthy)) if healthy else None

    def is_wild(self, value: float) -> bool:
        return abs(value) > _WILD * max(self.largest, 1)

    def is_high(self, loss: float) -> bool:
        """A loss may fall as far as it likes."""
        return loss > _HIGH * (self.largest or 1)


def complaint(readings: Sequence[Reading], usual: Usual | None) -> str:
    """What is wrong with one optimizer's finite run, if anything. Without `usual`, its start is taken as healthy."""
    losses = [(reading.step, reading.loss) for reading in readings if reading.loss is not None]
    usual = usual or Usual.of(loss for _, loss in losses)
    if losses and usual is not None:
        step, peak = max(losses, key=lambda pair: pair[1])
        end = statistics.median_low(loss for _, loss in losses[-_LAST_STEPS:])
        healthy = f"where about {number(usual.median)} is usual"
        if peak > 0 and usual.is_wild(peak):
            return f"the loss reaches {number(peak)} at step {step}, {healthy}"
        if usual.is_high(end):
            return f"the loss ends near {number(end)}, {healthy}"
    dead = list(itertools.takewhile(lambda reading: reading.grad_norm == 0, reversed(readings)))
    is_solved = bool(losses) and abs(losses[-1][1]) <= ROUNDING * abs(losses[0][1])
    if len(dead) >= _LAST_STEPS and not is_solved:
        return f"every gradient is 0 from step {dead[-1].step} on, so nothing is learnt"
    return ""


def relapse(readings: Sequence[Reading]) -> str:
    """For a cure of a divergence: whether the loss still climbs, though it stays finite. Any scale will do."""
    losses = [reading.loss for reading in readings if reading.loss is not None]
    if len(losses) < 2 * _LAST_STEPS or min(losses) <= 0:
        return ""
    levels = [statistics.median_low(losses[at - _LAST_STEPS : at]) for at in range(_LAST_STEPS, len(losses) + 1)]
    # Once next to nothing is left of the first loss, a few times that is only noise.
    if levels[-1] > _HIGH * min(levels) and levels[-1] > levels[0] / _GROWN:
        return f"the loss falls to {number(min(levels))}, and then climbs back to {number(levels[-1])}"
    return ""
