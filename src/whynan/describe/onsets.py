"""The sentences and the record for the update at which training went wrong."""

from __future__ import annotations

from collections.abc import Iterator

from whynan.capture.clock import Clock
from whynan.describe.phrases import fill
from whynan.diagnose.facts import Moved, Onset, OnsetKind, Sighting
from whynan.records import OnsetRecord, ParameterMove
from whynan.source.places import place_of
from whynan.support.numbers import number, roughly

# For each kind: the end of the headline, the sentence, and what its line does.
_KINDS: dict[OnsetKind, tuple[str, str, str]] = {
    "rate": (", at a learning rate of {rate}", "", "sets up the optimizer"),
    "schedule": (
        ", when the learning rate rose to {rate}",
        "The rate had been {number} at step {then_step}.",
        "sets the learning rate",
    ),
    "lost state": (
        ", just after a resume without the optimizer's state",
        "{site} loaded the weights, but the optimizer's state was not loaded, so its averages started from nothing.",
        "loads the weights only",
    ),
    "restored state": (
        ", just after a resume",
        "{site} had just restored the optimizer's state from a checkpoint.",
        "restores the optimizer's state",
    ),
    "new optimizer": (
        ", just after the optimizer was replaced",
        "{site} built a new optimizer for weights that were trained before, so its averages started from nothing.",
        "builds a new optimizer",
    ),
    "unfrozen": (
        ", just after a layer was unfrozen",
        "{site} had just added {parameter} to the training.",
        "unfreezes it",
    ),
    "second moment": (
        ", when the optimizer's second moment had decayed",
        "The step for {parameter} was {number} times the rate: the optimizer divides by a running average of squared "
        "gradients, and that average was far below the new gradient.",
        "sets up the optimizer",
    ),
}


def circumstance(onset: Onset) -> str:
    return fill(_KINDS[onset.kind][0], onset) if onset.rate is not None or onset.kind != "rate" else ""


def summary(onset: Onset, clock: Clock) -> str:
    step = clock.iteration_at(onset.counted_as)
    lead = f"training diverged from step {step}" if onset.is_gradual else f"the update at step {step} was too large"
    return lead + circumstance(onset)


def sightings(onset: Onset | None) -> tuple[Sighting, ...]:
    if onset is None:
        return ()
    lines = ((onset.site, onset.kind), (onset.schedule, "schedule"), (onset.rate_site, "rate"))
    return tuple(Sighting("onset", site, "setting", _KINDS[kind][2]) for site, kind in lines)  # type: ignore[index]


def record(onset: Onset | None, clock: Clock) -> OnsetRecord | None:
    if onset is None:
        return None
    return OnsetRecord(
        step=onset.step,
        iteration=clock.iteration_at(onset.counted_as),
        reason=onset.kind,
        learning_rate=onset.rate,
        place=place_of(onset.site),
        moves=tuple(ParameterMove(parameter=m.name, change=m.change, weight=m.weight) for m in onset.moved),
        findings=tuple(filter(None, _findings(onset, clock))),
    )


def _findings(onset: Onset, clock: Clock) -> Iterator[str]:
    step = clock.iteration_at(onset.counted_as)
    yield f"The loss began to grow after step {step}." if onset.is_gradual else ""
    if onset.rate is not None:
        place = place_of(onset.rate_site)
        line = f", set at {place.file}:{place.line}" if place.file else ""
        yield f"The learning rate at step {step} was {number(onset.rate)}{line}."
    parameter = f"`{onset.name}`" if onset.name else "a parameter"
    yield fill(
        _KINDS[onset.kind][1],
        onset,
        parameter=parameter,
        number=roughly(onset.number),
        then_step=clock.iteration_at(onset.then_step),
    )
    if onset.measured_step is None:
        yield "How far the parameters moved was not measured."
        return
    measured = clock.iteration_at(onset.measured_step)
    update = (
        "That update"
        if onset.measured_step == onset.step
        else f"The first update measured after that, at step {measured},"
    )
    yield f"{update} moved {'; '.join(map(_move, onset.moved))}."


def _move(moved: Moved) -> str:
    name = f"`{moved.name}`" if moved.name else f"a parameter of shape {list(moved.parameter.shape)}"
    against = f"against weights of up to {roughly(moved.weight)}" if moved.weight else "from 0"
    return f"{name} by up to {roughly(moved.change)}, {against}"
