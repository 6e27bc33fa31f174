"""The samples behind a spike. The trace suggests them, and only a run without them confirms them."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy
from numpy.typing import NDArray

from whynan.capture.capture import Capture
from whynan.capture.spikes import Figures, Spike
from whynan.diagnose.diagnosis import Culprits
from whynan.replay.experiments import Replacing, measure
from whynan.trace.axes import Axes, MicroBatch
from whynan.trace.elements import comparable
from whynan.trace.graph import Trace, Value
from whynan.trace.trail import Trail

# For leaving out each sample in turn: as long as this, or as this many runs of the step.
_SECONDS, _LEAST_RUNS = 5.0, 8
# A sample is a suspect if its values, or its share, reach this part of the largest.
_COMPARABLE = 0.1

Sizes = NDArray[numpy.float64]


class Attribution(NamedTuple):
    """What the experiments on one micro-batch showed."""

    culprits: Culprits | None = None
    # The step without the culprits, and its figures. None for a batch of one.
    without: tuple[Replacing, Figures] | None = None
    # By position: the part of the spike's figure that goes when that sample is left out.
    shares: tuple[tuple[int, float], ...] = ()


def attribute(capture: Capture, spike: Spike, replayed: Figures, trace: Trace, trail: Trail) -> Attribution:
    axes, deadline = Axes(trace), time.monotonic() + _SECONDS
    best = Attribution()
    batches = list(_batches(axes, trace, trail))
    for batch, sizes in batches:
        if batch.size > 1:
            found = _LeavingOut(capture, spike, replayed, batch, sizes).run(deadline)
            best = found if found.culprits is not None or not best.shares else best
        elif len(batches) == 1 or sizes.any():
            best = Attribution(Culprits(batch, [0]))
        if best.culprits is not None:
            break
    return best


def _batches(axes: Axes, trace: Trace, trail: Trail) -> Iterator[tuple[MicroBatch, Sizes]]:
    """The likeliest first, each with its samples' sizes at the place on the trail where they differ most."""
    values = [hop.value for hop in trail.hops if hop.sought == "large"]
    values += [trail.leaf.value] if trail.leaf is not None and trail.leaf.sought == "large" else []
    measured = sorted(filter(None, (_sizes(axes, value) for value in values)), key=lambda pair: -_contrast(pair[1]))
    labels = filter(None, (axes.label_of(seed.value) for seed in trace.seeds if seed.with_grad))
    seen = set()
    for batch, sizes in (*measured, *((label.group, numpy.zeros(label.group.size)) for label in labels)):
        if batch.seed.batch_key not in seen:
            seen.add(batch.seed.batch_key)
            yield batch, sizes


def _sizes(axes: Axes, value: Value) -> tuple[MicroBatch, Sizes] | None:
    label = axes.label_of(value)
    if label is None or value.data is None or not value.numel:
        return None
    rows = comparable(value.data).abs()
    rows = rows if label.axis is None else rows.movedim(label.axis, 0)
    sizes = numpy.zeros(label.group.size)
    numpy.maximum.at(sizes, label.ids, rows.reshape(len(label.ids), -1).amax(1).cpu().double().numpy())
    return label.group, sizes


def _contrast(sizes: Sizes) -> float:
    """A tensor that holds one sample only has none."""
    return float(sizes.max() / low) if (low := numpy.quantile(sizes, 0.25, method="lower")) > 0 else 0.0


class _LeavingOut:
    def __init__(self, capture: Capture, spike: Spike, replayed: Figures, batch: MicroBatch, sizes: Sizes) -> None:
        self._capture, self._spike, self._batch, self._sizes = capture, spike, batch, sizes
        self._whole = abs(spike.figure_in(replayed))
        self._order: list[int] = numpy.argsort(-sizes, kind="stable").tolist()
        self._results: dict[tuple[int, ...], tuple[Replacing, Figures] | None] = {}

    def run(self, deadline: float) -> Attribution:
        shares: dict[int, float] = {}
        with contextlib.suppress(TimeoutError):
            for runs, position in enumerate(self._order):
                if (runs >= _LEAST_RUNS and time.monotonic() > deadline) or not (result := self._without([position])):
                    break
                shares[position] = 1 - abs(self._spike.figure_in(result[1])) / self._whole
        listed = tuple(sorted(shares.items()))
        by_share = [at for at, share in shares.items() if share > 0 and share >= _COMPARABLE * max(shares.values())]
        by_size = [at for at in self._order if self._sizes[at] >= _COMPARABLE * self._sizes.max()]
        for suspects in (sorted(by_share, key=lambda at: -shares[at])[:1], by_share, by_size):
            result = self._without(suspects) if 0 < 2 * len(suspects) <= self._batch.size else None
            if result is not None and self._spike.is_healthy(result[1]):
                return Attribution(Culprits(self._batch, sorted(suspects)), result, listed)
        return Attribution(shares=listed)

    def _without(self, positions: list[int]) -> tuple[Replacing, Figures] | None:
        if (key := tuple(sorted(positions))) not in self._results:
            others = [position for position in self._order if position not in positions]
            variation = Replacing(self._batch, positions, others[len(others) // 2])
            result = measure(self._capture, variation)
            self._results[key] = None if result is None else (variation, result.figures)
        return self._results[key]
