"""Compare the failing step with the healthy ones."""

from __future__ import annotations

import functools
import math
import statistics
from collections.abc import Iterator

from whynan.capture import calls
from whynan.capture.capture import Capture
from whynan.capture.history import FieldHistory, Inputs
from whynan.capture.tape import Entry
from whynan.diagnose.diagnosis import Diagnosis
from whynan.diagnose.facts import Difference
from whynan.diagnose.samples import batch_fields
from whynan.records import Batch, BatchField, Reading
from whynan.support.numbers import dtype_name

# Growth by this factor over the best that the run had reached is divergence.
_GROWTH = 100.0
# The best level is taken from windows of this many steps, and has to be left behind by this factor from the start too.
_WINDOW, _GROWTH_FROM_START = 5, 10.0
# A batch is out of range at this many times the largest earlier value.
_OUTSIDE_RANGE = 4.0
# A setting that has held for this many healthy steps is not what changed.
_RECENT_STEPS = 50


def growth(history: tuple[Reading, ...], step: int, name: str = "loss") -> Difference | None:
    """Whether the loss, or the gradient norm, grew by orders of magnitude over the steps before `step`."""
    # An outlier on the failing step is no trend. Nor are the steps after it, whose updates a scaler skipped.
    earlier = [reading for reading in history if reading.step < step]
    series = [(r.step, abs(value)) for r in earlier if (value := getattr(r, name)) is not None and math.isfinite(value)]
    if len(series) < 2:
        return None
    values = [value for _, value in series]
    # Medians, since a loss that touches zero once makes any later one look huge.
    starts = range(max(1, len(values) - _WINDOW))
    lowest = min(statistics.median_low(values[start : start + _WINDOW]) for start in starts)
    lowest = max(min(lowest, values[0]) if len(values) <= _WINDOW else lowest, 1e-12)
    if any((getattr(reading, name) or 0) < 0 for reading in earlier):
        lowest = max(lowest, 1.0)  # A loss that has a sign, as a critic's has, is near 0 by chance.
    if values[-1] < _GROWTH * lowest or values[-1] < _GROWTH_FROM_START * values[0]:
        return None
    start, level = series[_start_of_growth(values, lowest)]
    return Difference("growth", name, values[-1], level, start, series[-1][0])


def _start_of_growth(values: list[float], lowest: float) -> int:
    """The last one near the lowest; or in a noisy figure a later dip, down to a level that was usual before."""
    last_low = max((at for at, value in enumerate(values) if value <= 2 * lowest), default=0)
    # Growth within the first window has lifted that window's median, and so the lowest too.
    while 0 < last_low < _WINDOW and values[last_low] > _GROWTH_FROM_START * values[last_low - 1]:
        last_low -= 1
    usual = max(values[max(0, last_low - 2 * _WINDOW) : last_low + 1])
    dips = (at for at in range(last_low + 1, len(values)) if values[at] < values[at - 1] and values[at] <= 2 * usual)
    return max(dips, default=last_low)


def batch_and_differences(diagnosis: Diagnosis) -> tuple[Batch | None, tuple[Difference, ...]]:
    capture, step, history = diagnosis.capture, diagnosis.blame.where.step, diagnosis.capture.readings()
    fetch, fields = batch_fields.at_birth(diagnosis)
    batch = batch_fields.measure(diagnosis.culprits, fetch, fields)
    found = [growth(history, step) or growth(history, step, "grad_norm")]
    inputs = fetch.notes.inputs if fetch else _module_inputs(capture)
    if inputs is not None and batch is not None:
        number_of_batch = fetch.number if fetch else inputs.count
        known = [(field, inputs.fields[field.name]) for field in batch.fields if field.name in inputs.fields]
        found += [change for field, past in known for change in _layout_change(field, past)][:2]
        found += [change for field, past in known for change in _range_change(field, past, number_of_batch)][:2]
    return batch, (*filter(None, found), *_setting_changes(history))


def _module_inputs(capture: Capture) -> Inputs | None:
    tape = capture.alarm.tape
    first = Entry._make(tape.entries[min(tape.training_calls)]) if tape.training_calls else None
    return capture.history.module_inputs.get(id(first.function())) if first and first.kind == calls.MODULE else None


def _layout_change(field: BatchField, past: FieldHistory) -> Iterator[Difference]:
    counts = {(tuple(shape), dtype_name(dtype)): count for (shape, dtype), count in past.layouts.items()}
    own = counts.pop((field.shape, field.dtype), 0)
    healthy = sum(counts.values())
    if own != 1 or healthy < 2 or len(counts) != 1 or healthy != past.count - 1:
        return
    shape, dtype = next(iter(counts))
    now, then = (field.dtype, dtype) if shape == field.shape else (field.shape, shape)
    yield Difference("layout", field.name, now, then, batches=healthy)


def _range_change(field: BatchField, past: FieldHistory, number_of_batch: int) -> Iterator[Difference]:
    ranges = [(float(low), float(high)) for batch, low, high in past.ranges if batch < number_of_batch]
    if not ranges or not all(math.isfinite(low) and math.isfinite(high) for low, high in ranges):
        return
    low, high = min(pair[0] for pair in ranges), max(pair[1] for pair in ranges)
    unusual = functools.partial(Difference, name=field.name, batches=len(ranges), low=low, high=high)
    if field.non_finite:
        yield unusual("non-finite", now=field.non_finite)
    elif field.finite_range is not None:
        lowest, highest = field.finite_range
        if max(-lowest, highest) > _OUTSIDE_RANGE * max(-low, high, 1e-30):
            yield unusual("out of range", now=lowest if -lowest > highest else highest)
        elif lowest == highest and math.prod(field.shape) > 1 and all(pair[0] != pair[1] for pair in ranges):
            yield unusual("constant", now=lowest)


def _setting_changes(history: tuple[Reading, ...]) -> Iterator[Difference]:
    for name in ("learning_rate", "loss_scale"):
        series = [(reading.step, value) for reading in history if (value := getattr(reading, name)) is not None]
        if len(series) < 2:
            continue
        now = series[-1][1]
        step, then = _furthest_from(now, series[-1 - _RECENT_STEPS : -1]) if math.isfinite(now) else series[-2]
        # A scaler halves its scale now and then, so only three halvings count.
        has_risen, has_fallen = now > 2 * then, name == "loss_scale" and now < then / 8
        if not math.isfinite(now) or has_risen or has_fallen:
            yield Difference("setting", name, float(now), float(then), step)


def _furthest_from(now: float, series: list[tuple[int, float]]) -> tuple[int, float]:
    """By ratio, and of equals the latest."""
    level = math.log(max(now, 1e-300))
    return max(series, key=lambda point: (abs(math.log(max(point[1], 1e-300)) - level), point[0]))
