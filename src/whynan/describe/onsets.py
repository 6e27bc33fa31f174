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
    "negative rate": (
        ", when the learning rate turned negative",
        "A negative rate climbs the loss.",
        "sets the learning rate",
    ),
    "coarse moment": (
        ": the optimizer's second moment rounds to 0 in float16",
        "The step for {parameter} was {number} times the rate. The optimizer divides by a running average of squared "
        "gradients, which it keeps in float16, and which is 0 in places.",
        "sets up the optimizer",
    ),
    "untrained weight": (
        ", through a weight that no optimizer trains",
        "{parameter} has reached {number}, far beyond every weight that an optimizer trains. {site} writes to it.",
        "writes to that weight",
    ),
    "weight decay": (
        ": its weight decay multiplied the weights by {factor}",
        "The weight decay is {number}, and an update takes that times the rate off each weight.",
        "sets the weight decay",
    ),
    "lost state": (
        ", on loaded weights without the optimizer's state",
        "{site} loaded the weights, but no state was loaded for the optimizer, so its averages started from nothing.",
        "loads the weights only",
    ),
    "restored state": (
        ", just after the optimizer's state was restored",
        "{site} restored that state.",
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
    is_gradual = onset.is_gradual or onset.kind == "negative rate"
    lead = f"training diverged from step {step}" if is_gradual else f"the update at step {step} was too large"
    return lead + circumstance(onset)


def sightings(onset: Onset | None) -> tuple[Sighting, ...]:
    if onset is None:
        return ()
    lines = (
        (onset.site, _KINDS[onset.kind][2]),
        (onset.schedule, "builds the schedule"),
        (onset.rate_site, "sets the rate"),
    )
    return tuple(Sighting("onset", site, "setting", does) for site, does in lines)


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
        return
    measured = clock.iteration_at(onset.measured_as)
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
