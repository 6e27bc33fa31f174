"""The update at which training went wrong: how far it moved which parameters, and what was special about it."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from whynan.backend import optimizers
from whynan.backend.tensors import has_storage, storage_of
from whynan.capture.capture import Capture, SeenOptimizer
from whynan.capture.history import PastUpdate
from whynan.capture.moves import RATE_RISE, Move
from whynan.diagnose.diagnosis import Diagnosis
from whynan.diagnose.facts import Difference, Moved, Onset
from whynan.diagnose.history import changes
from whynan.diagnose.upstream import leaf_tensors, origins
from whynan.records import Reading
from whynan.source import syntax

# Something that happened more updates ago than this is not what made an update special.
RECENT_UPDATES = 10
# An update is oversized if it moves a parameter by this many times its largest weight.
_OVERSIZED = 5.0
# Updates that move no parameter by this share of its largest weight do not explain a sudden huge value.
_SMALL_MOVE = 0.1
# An adaptive optimizer moves a weight by about the rate at most, unless its average of squares is too low.
_BEYOND_RATE = 2.5
_LEAP, _STILL_LOW, _NOISE = 20.0, 100.0, 2.0
_FAR_BEYOND_RATE = _FAR_BEYOND_TRAINED = 100.0
# Raw pixels, counts and prices stay below this.
_HUGE = 1e4
_SECOND_MOMENTS = ("exp_avg_sq", "square_avg")
_LISTED = 3
# The causes that weights which have grown out of range can lead to.
_ARITHMETIC = ("overflow", "underflow", "zero-division", "domain", "singular-gradient", "inf-arithmetic")


def of_divergence(diagnosis: Diagnosis) -> Onset | None:
    """For a NaN or an infinity that followed growth of the loss, or one oversized update."""
    capture, step = diagnosis.capture, diagnosis.blame.where.step
    if diagnosis.cause not in _ARITHMETIC or diagnosis.blame.where.phase in ("setup", "data"):
        return None
    growth = changes.growth(capture.readings(), step)
    if diagnosis.cause == "overflow" and (coarse := _with_coarse_moment(capture, step)) is not None:
        return coarse
    if growth is not None and (negative := _with_negative_rate(capture, growth.then_step)) is not None:
        return negative
    if growth is not None and (untrained := _with_untrained_weight(diagnosis, growth.then_step)) is not None:
        return untrained
    if growth is None and not (diagnosis.cause == "overflow" and diagnosis.upstream.ends_at_trained_weight):
        return None
    start = step - RECENT_UPDATES if growth is None else _start_of(capture, growth)
    measured = [(seen, move) for seen, move in _moves(capture) if start <= move.step < step]
    for seen, move in measured:
        is_early = growth is None or move.step <= start + 1
        if is_early and _size_of(_moved(capture, seen, move)[0]) > _OVERSIZED:
            return _onset(capture, seen, move.step, move)
    if growth is None:
        return None
    are_moves_small = all(_size_of(_moved(capture, seen, move)[0]) < _SMALL_MOVE for seen, move in measured)
    if are_moves_small and _is_large_without_training(diagnosis):
        return None
    trainer = next((seen for seen in capture.optimizers if seen.optimizer is capture.alarm.optimizer), None)
    mover, first = _largest_first_move(capture, trainer, measured)
    if mover is not None and mover is not trainer:
        start = next((past.step for past in _updates_of(capture, mover) if past.step >= start), start)
    return _onset(capture, mover, start, first)._replace(is_gradual=True)


def _largest_first_move(
    capture: Capture, trainer: SeenOptimizer | None, measured: list[tuple[SeenOptimizer, Move]]
) -> tuple[SeenOptimizer | None, Move | None]:
    """Where several optimizers apply one backward pass, that of the one which moved its weights most."""
    mover = trainer
    for own in (move for seen, move in measured if seen is trainer and len(capture.optimizers) > 1):
        of_that_pass = [(seen, move) for seen, move in measured if _counted_as(capture, move.step) == own.step]
        if len(of_that_pass) > 1:
            mover, _ = max(of_that_pass, key=lambda pair: _size_of(_moved(capture, *pair)[0]))
            break
    return mover, next((move for seen, move in measured if seen is mover), None)


def _start_of(capture: Capture, growth: Difference) -> int:
    """A noisy loss may happen to rise just before the rate leaps, which is then where the trouble begins."""
    level, readings = growth.then if isinstance(growth.then, float) else 0.0, capture.readings()
    for before, reading in itertools.pairwise(readings):
        has_leapt = (reading.learning_rate or 0) > _LEAP * (before.learning_rate or math.inf) > 0
        is_still_low = reading.loss is not None and abs(reading.loss) < _STILL_LOW * level
        if has_leapt and is_still_low and reading.step > growth.then_step:
            return reading.step
    return _raise_just_after(readings, growth.then_step) or _raise_before(capture, growth.then_step) or growth.then_step


def _raise_just_after(readings: Sequence[Reading], step: int) -> int | None:
    """The step at which a steady rate was more than doubled, if the loss was still within its noise then."""
    earlier = [reading for reading in readings if reading.step <= step and reading.loss is not None][-RECENT_UPDATES:]
    rates = {reading.learning_rate or 0 for reading in earlier}
    if not rates or not 0 < max(rates) < RATE_RISE * min(rates):
        return None
    usual = _NOISE * max(abs(reading.loss or 0) for reading in earlier)
    later = (reading for reading in readings if reading.step > step and reading.loss is not None)
    calm = itertools.takewhile(lambda reading: abs(reading.loss or 0) <= usual, later)
    return next((reading.step for reading in calm if (reading.learning_rate or 0) > RATE_RISE * max(rates)), None)


def _raise_before(capture: Capture, step: int) -> int | None:
    """The step that brought the rate to what it is at `step`, if that doubled it and the loss has crept up since."""
    readings = [reading for reading in capture.readings() if reading.step <= step and reading.loss is not None]
    rate = readings[-1].learning_rate if readings else None
    at_rate = list(itertools.takewhile(lambda reading: reading.learning_rate == rate, reversed(readings)))
    before = readings[: len(readings) - len(at_rate)][-RECENT_UPDATES:]
    if rate is None or not before or not rate >= 2 * (before[-1].learning_rate or math.inf) > 0:
        return None
    then, since = (statistics.median(abs(each.loss or 0) for each in part) for part in (before, at_rate))
    return at_rate[-1].step if since > 2 * then else None


def _with_negative_rate(capture: Capture, start: int) -> Onset | None:
    """From the first update at a rate below 0, if the rate was so when the loss began to grow."""
    rates = [(reading.step, reading.learning_rate or 0) for reading in capture.readings() if reading.step <= start + 1]
    negative = list(itertools.takewhile(lambda pair: pair[1] < 0, reversed(rates)))
    trainer = next((seen for seen in capture.optimizers if seen.optimizer is capture.alarm.optimizer), None)
    if not negative or trainer is None:
        return None
    plain = _plain_onset(capture, trainer, negative[-1][0], None)
    return plain._replace(kind="negative rate", site=plain.rate_site)


def _with_untrained_weight(diagnosis: Diagnosis, start: int) -> Onset | None:
    """The large value comes from a weight that the script writes itself, as a target network's, and from no update."""
    capture, leaf = diagnosis.capture, diagnosis.upstream.trail.leaf
    if leaf is None or not (size := leaf.large_size):
        return None
    owned = leaf_tensors.owner_of(capture, leaf.value)
    write = capture.provenance.writes.get(leaf.value.memory.storage())
    if owned is None or write is None or not write.step or write.site is None:
        return None
    # An average of weights that have themselves diverged is no larger than they are.
    if not size > _FAR_BEYOND_TRAINED * _largest_trained_weight(capture):
        return None
    name, counted_as = capture.names.of_owned(owned), _counted_as(capture, start)
    return Onset("untrained weight", start, write.site, counted_as=counted_as, is_gradual=True, name=name, number=size)


def _is_large_without_training(diagnosis: Diagnosis) -> bool:
    """The trained weights are ordinary, and a value that the step did not compute from them is huge by itself."""
    capture, trail = diagnosis.capture, diagnosis.upstream.trail
    large = [hop for hop in trail.hops if hop.sought == "large"]
    sizes = [abs(hop.number) for hop in large[-1:] if leaf_tensors.is_untrained(capture, diagnosis.trace, hop.op)]
    if trail.leaf is not None:
        sizes.append(trail.leaf.large_size)
    # A loss seldom takes more than the fourth power, so a smaller value does not account for the largest on the trail.
    needed = max(_HUGE, max((abs(hop.number) for hop in large), default=0) ** 0.25)
    return max(sizes, default=0) > needed and _largest_trained_weight(capture) <= origins.LARGE_WEIGHT


def _largest_trained_weight(capture: Capture) -> float:
    """Infinite if none can be read, or if one is NaN."""
    trained = (weight for seen in capture.optimizers for weight in optimizers.parameters_of(seen.optimizer))
    sizes = [float(weight.detach().abs().max()) for weight in trained if has_storage(weight) and weight.numel()]
    return max(sizes) if sizes and all(map(math.isfinite, sizes)) else math.inf


def _with_coarse_moment(capture: Capture, step: int) -> Onset | None:
    """An update far beyond the rate, by an optimizer whose float16 averages of squares can be seen to round to 0."""
    for seen, move in _moves(capture):
        for moved in _moved(capture, seen, move)[:1] if move.step < step else ():
            state = seen.optimizer.state.get(moved.parameter, {})
            squares = next((state[key] for key in _SECOND_MOMENTS if key in state), None)
            is_coarse = squares is not None and squares.dtype is torch.float16 and bool((squares == 0).any())
            if is_coarse and moved.rate and moved.change > _FAR_BEYOND_RATE * moved.rate:
                plain = _plain_onset(capture, seen, move.step, move)
                return plain._replace(kind="coarse moment", name=moved.name, number=moved.change / moved.rate)
    return None


def since(capture: Capture, step: int) -> Onset:
    """Of the updates from `step` on, the one that moved its weights most."""
    measured = [(seen, move) for seen, move in _moves(capture) if move.step >= step]
    trainer = next((seen for seen in capture.optimizers if seen.optimizer is capture.alarm.optimizer), None)
    seen, move = max(measured, key=lambda pair: _size_of(_moved(capture, *pair)[0]), default=(trainer, None))
    return _onset(capture, seen, step if move is None else move.step, move)


def _moves(capture: Capture) -> list[tuple[SeenOptimizer, Move]]:
    pairs = ((seen, move) for seen in capture.optimizers for move in seen.moves)
    known = (pair for pair in pairs if pair[1].positions[-1] < len(optimizers.parameters_of(pair[0].optimizer)))
    return sorted(known, key=lambda pair: pair[1].step)


def _size_of(moved: Moved) -> float:
    return moved.change / moved.scale if moved.scale else math.inf if moved.change else 0.0


def _moved(capture: Capture, seen: SeenOptimizer, move: Move) -> list[Moved]:
    """The largest move against the weight first."""
    parameters, (moves, weights) = optimizers.parameters_of(seen.optimizer), move.sizes.tolist()
    groups = [number for number, group in enumerate(seen.optimizer.param_groups) for _ in group["params"]]
    # A bias may start at zero, and then any move would be huge against it.
    floor, found = statistics.median_high(weights), []
    for position, change, weight in zip(move.positions, moves, weights, strict=True):
        parameter, group = parameters[position], groups[position]
        rate = move.rates[group] if group < len(move.rates) else None
        if move.number == seen.steps - 1 and rate and capture.alarm.weights == "intact":
            change = max(change, rate * _last_adam_step(seen.optimizer, group, parameter))
        name = capture.names.of_tensor(parameter) or ""
        found.append(Moved(parameter, position, group, name, change, weight, max(weight, floor), rate))
    return sorted(found, key=_size_of, reverse=True)


def _last_adam_step(optimizer: Any, group: int, parameter: Tensor) -> float:
    """As a multiple of the rate. It follows from the state, and so covers a row that the sampled elements missed."""
    state, settings = optimizer.state.get(parameter, {}), optimizer.param_groups[group]
    if type(optimizer).__name__ not in ("Adam", "AdamW") or not has_storage(state.get("exp_avg", Tensor())):
        return 0.0
    if not optimizers.is_well_known(optimizer) or settings["amsgrad"] or "step" not in state:
        return 0.0
    first, second = (1 - float(beta) ** float(state["step"]) for beta in settings["betas"])
    return float((state["exp_avg"] / first / ((state["exp_avg_sq"] / second).sqrt() + settings["eps"])).abs().max())


def _onset(capture: Capture, seen: SeenOptimizer | None, step: int, move: Move | None) -> Onset:
    if seen is None:
        return Onset("rate", step, capture.alarm.site, counted_as=step)
    plain, updates = _plain_onset(capture, seen, step, move), _updates_of(capture, seen)
    moved = [] if move is None else _moved(capture, seen, move)
    # The history holds the failing step too, if it got as far as the optimizer.
    number = seen.steps - 1 - sum(step < past.step < capture.alarm.step for past in updates)
    risen = list(_after_rise(capture, seen, plain, [past for past in updates if past.step <= step]))
    reasons = (
        _with_growing_decay(capture, seen, plain, moved),
        _after_unfreezing(capture, seen, plain, move, moved),
        # A warm-up rises too, so only a leap of the rate counts for more than a resume just before it.
        (onset for onset in risen if (onset.rate or 0) > _LEAP * onset.number > 0),
        _after_resume(capture, seen, plain, number),
        risen,
        _with_low_second_moment(seen, plain, moved, number),
    )
    return next((onset for each in reasons for onset in each), plain)


def _updates_of(capture: Capture, seen: SeenOptimizer) -> list[PastUpdate]:
    return [past for past in map(PastUpdate._make, capture.history.updates) if past.optimizer_serial == seen.serial]


def _plain_onset(capture: Capture, seen: SeenOptimizer, step: int, move: Move | None) -> Onset:
    moved = [] if move is None else _moved(capture, seen, move)
    # The history has only the first group's rate.
    rates = [past.learning_rate for past in _updates_of(capture, seen) if past.step <= step]
    is_measured = move is not None and move.step == step
    group, rate = (moved[0].group, moved[0].rate) if is_measured else (0, rates[-1] if rates else None)
    if not is_measured and moved and rate is not None and (ratio := _fixed_ratio(seen, moved[0].group)) is not None:
        group, rate = moved[0].group, rate * ratio
    site = next(iter(seen.group_sites[group:] or seen.group_sites), None) or capture.alarm.site
    schedule = capture.provenance.schedulers.get(seen.optimizer)
    is_as_given = rate is not None and rate in seen.given_rates[group : group + 1]
    return Onset(
        "rate",
        step,
        site,
        rate,
        tuple(moved[:_LISTED]),
        None if move is None else move.step,
        rate_site=site if is_as_given else syntax.sole_store_under("lr", capture.alarm.site) or schedule,
        optimizer=seen.optimizer,
        update_site=None if move is None else move.site,
        counted_as=_counted_as(capture, step),
        measured_as=0 if move is None else _counted_as(capture, move.step),
        schedule=schedule,
    )


def _fixed_ratio(seen: SeenOptimizer, group: int) -> float | None:
    """Of a group's rate to the first group's, if it was the same in every measured update."""
    pairs = [(move.rates[group], move.rates[0]) for move in seen.moves if group < len(move.rates)]
    ratios = [own / first for own, first in pairs if own is not None and first]
    is_fixed = len(ratios) == len(seen.moves) > 1 and math.isclose(min(ratios), max(ratios), rel_tol=1e-6)
    return ratios[0] if is_fixed else None


def _counted_as(capture: Capture, step: int) -> int:
    with_loss = (past.step for past in map(PastUpdate._make, capture.history.updates) if past.loss is not None)
    return max((other for other in with_loss if other <= step), default=step)


def _with_growing_decay(capture: Capture, seen: SeenOptimizer, plain: Onset, moved: list[Moved]) -> Iterator[Onset]:
    """Only the present decay is known, so the measured move has to bear it out."""
    for largest in sorted(moved, key=lambda each: each.weight)[-1:]:
        decay = seen.optimizer.param_groups[largest.group].get("weight_decay")
        share = decay * (largest.rate or 0) if isinstance(decay, int | float) else 0
        if share > 2 and math.isclose(largest.change, share * largest.weight, rel_tol=0.3):
            site = syntax.sole_store_under("weight_decay", capture.alarm.site) or plain.site
            yield plain._replace(kind="weight decay", site=site, number=float(decay), factor=1 - share)


def _after_resume(capture: Capture, seen: SeenOptimizer, plain: Onset, number: int) -> Iterator[Onset]:
    restored = capture.provenance.optimizer_loads.get(seen.optimizer)
    if restored is not None and 0 <= plain.step - restored.step <= RECENT_UPDATES:
        yield plain._replace(kind="restored state", site=restored.site)
    if restored is not None or number > RECENT_UPDATES or not any(seen.optimizer.state.values()):
        return
    owners = (capture.names.owner_of(storage_of(weight)) for weight in optimizers.parameters_of(seen.optimizer))
    loads = [None if owned is None else leaf_tensors.load_of(capture, owned) for owned in owners]
    if loads and all(loads) and (last := loads[-1]) is not None:
        yield plain._replace(kind="lost state", site=last[0].site)
    elif seen.earlier_steps:
        yield plain._replace(kind="new optimizer")


def _after_unfreezing(
    capture: Capture, seen: SeenOptimizer, plain: Onset, move: Move | None, moved: list[Moved]
) -> Iterator[Onset]:
    if move is None or not (before := [other for other in seen.moves if other.number < move.number - RECENT_UPDATES]):
        return
    trained = {position for other in before for position in other.positions}
    fresh, thawed = [each for each in moved if each.position not in trained], capture.provenance.unfreezing
    if fresh and fresh[0].group >= len(before[-1].rates) and fresh[0].group < len(seen.group_sites):
        site = seen.group_sites[fresh[0].group]
    elif fresh and thawed is not None and 0 <= move.step - thawed.step <= RECENT_UPDATES:
        site = thawed.site
    else:
        return
    yield plain._replace(kind="unfrozen", site=site, name=fresh[0].name)


def _after_rise(capture: Capture, seen: SeenOptimizer, plain: Onset, earlier: list[PastUpdate]) -> Iterator[Onset]:
    group = plain.moved[0].group if plain.moved and plain.measured_step == plain.step else 0
    rates = [(past.step, past.learning_rate) for past in earlier[-RECENT_UPDATES:]]
    if not group and rates and rates[-1][1] and plain.rate:
        # The history has the first group's rate, of which the guilty group's may be a fixed multiple.
        multiple = plain.rate / rates[-1][1]
        rates = [(step, rate and rate * multiple) for step, rate in rates]
    if group:
        rates = [(m.step, m.rates[group]) for m in seen.moves if m.step <= plain.step and group < len(m.rates)]
    known = [(rate, -step) for step, rate in rates[-RECENT_UPDATES:] if rate is not None]
    if known and plain.rate is not None and plain.rate > RATE_RISE * max(min(known)[0], 0):
        site = syntax.sole_store_under("lr", capture.alarm.site) or plain.schedule
        low, step = min(known)
        before = next(rate for rate, _ in reversed(known) if not math.isclose(rate, plain.rate))
        risen = plain._replace(kind="schedule", site=site or plain.site, rate_site=site, number=low)
        yield risen._replace(then_step=_counted_as(capture, -step), factor=plain.rate / before if before else math.nan)


def _with_low_second_moment(seen: SeenOptimizer, plain: Onset, moved: list[Moved], number: int) -> Iterator[Onset]:
    adaptive = [
        m for m in moved if m.rate and any(k in seen.optimizer.state.get(m.parameter, ()) for k in _SECOND_MOMENTS)
    ]
    beyond, name = max(((each.change / (each.rate or 1), each.name) for each in adaptive), default=(0.0, ""))
    # Weight decay moves large weights by more than the rate, too.
    has_grown = plain.measured_step != plain.step
    if beyond > _BEYOND_RATE and number > RECENT_UPDATES and not has_grown:
        yield plain._replace(kind="second moment", name=name, number=beyond)
