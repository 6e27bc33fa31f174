"""From a spike's alarm to its diagnosis."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from whynan.backend.tensors import storage_of
from whynan.capture.capture import Capture
from whynan.capture.spikes import Figures, Spike
from whynan.capture.tape import Entry
from whynan.diagnose import blind_spots
from whynan.diagnose.diagnosis import Blame, Diagnosis, Upstream, at_line
from whynan.diagnose.facts import BlindSpot, Outlier, Reason, Sighting, SpikeEvidence
from whynan.diagnose.history import onsets
from whynan.diagnose.samples import batch_fields, items
from whynan.diagnose.spikes import culprits, departure, steps
from whynan.diagnose.spikes.departure import Departure, Healthy
from whynan.diagnose.upstream import by_source, leaf_tensors, origins
from whynan.replay.experiments import Measurement, measure
from whynan.replay.refetch import Refetched
from whynan.replay.reproducer import Reproducer
from whynan.source import expressions
from whynan.support.sites import Site
from whynan.trace import trail as trails
from whynan.trace.elements import largest_element
from whynan.trace.slicing import Link
from whynan.trace.trail import Trail

_MODULES_KEPT = 200
_WORSE = 1.1
# However low the threshold, a value has to be this many times the healthy ones to be far from them.
_FAR = 4.0


class SpikeVerdict(NamedTuple):
    """The blame and the evidence, and the batch's items if they were fetched again."""

    diagnosis: Diagnosis
    fetched: Refetched | None = None


def diagnose(capture: Capture, is_together: bool) -> SpikeVerdict | None:
    """None for a spike that is no higher than the run has been before, and that nothing abnormal explains."""
    alarm, spike = capture.alarm, capture.alarm.symptom
    assert isinstance(spike, Spike)
    if is_together:
        # The other ranks replay once, so no experiment can be made.
        found = _unexplained(capture, SpikeEvidence(), BlindSpot("spike across ranks"))
        return SpikeVerdict(replace(found, reproduction=Reproducer(capture, is_together=True).run()))
    verdict = _by_experiment(steps.before_clipping(capture), spike)
    found = verdict.diagnosis
    if spike.is_early and not (found.onset is not None and found.onset.is_after_resume):
        return None
    if spike.is_slight:
        # A batch may double a steady loss now and then. A sound update never does.
        is_clear = max(spike.figures.over(spike.usual)) > 2 * spike.factor and found.cause != "unknown"
        return verdict if is_clear or found.cause == "bad-update" else None
    is_abnormal = found.cause == "bad-update" or (found.spike is not None and found.spike.outlier is not None)
    return verdict if is_abnormal or not alarm.tentative else None


def _by_experiment(capture: Capture, spike: Spike) -> SpikeVerdict:
    reproduction, own = Reproducer(capture).run(), measure(capture)
    if own is None or spike.is_healthy(own.figures) or reproduction.symptom is None:
        is_elsewhere = own is not None and reproduction.is_local_to_rank
        spot = BlindSpot("spike on other rank" if is_elsewhere else "spike not replayed")
        found = _unexplained(capture, SpikeEvidence(), *blind_spots.of_replay(reproduction, None), spot)
        return SpikeVerdict(replace(found, reproduction=replace(reproduction, symptom=None)))
    capture.progress.begin("running the previous batch on these weights")
    before = None if spike.previous is None else steps.on_present_weights(capture, spike.previous)
    again = None if before is None else measure(before)
    again = again if again is not None and _is_conclusive(spike, again.figures) else None
    evidence = SpikeEvidence(own.figures, again and again.figures, module_shares=_module_shares(capture, own))
    if again is not None and spike.previous is not None and not spike.is_healthy(again.figures):
        if spike.follows_a_write:
            found = _unexplained(capture, evidence._replace(previous_batch=None), BlindSpot("spike after write"))
            return SpikeVerdict(replace(found, reproduction=reproduction))
        onset = onsets.since(capture, spike.previous.step)
        site = onset.update_site if onset.kind == "rate" and onset.update_site is not None else onset.site
        blame = Blame(at_line(site, "optimizer", onset.step), "bad-update", Reason("spike"))
        return SpikeVerdict(Diagnosis(capture, blame, blame.cause, reproduction, spike=evidence, onset=onset))
    if again is not None and reproduction.is_local_to_rank:
        # One rank's gradient is rougher than the mean over all ranks, so trials are held to its own.
        spike = replace(spike, usual=Figures.largest((spike.usual, again.figures)))
        capture = replace(capture, alarm=replace(capture.alarm, symptom=spike))
        reproduction = replace(reproduction, reproducer=replace(reproduction.reproducer, capture=capture))
    found = replace(_unexplained(capture, evidence), reproduction=reproduction)
    return _in_batch(found, spike, own.figures, before if again is not None else None)


def _is_conclusive(spike: Spike, again: Figures) -> bool:
    assert spike.previous is not None
    then = spike.previous.figures
    if again.loss == then.loss != 0:
        return False  # It ran on weights of its own, as it does where a script makes new tensors in each update.
    # A batch that was outside the healthy range before says nothing, unless it has got worse.
    return spike.is_healthy(again) or max(again.over(then)) > _WORSE


def _unexplained(capture: Capture, evidence: SpikeEvidence, *unseen: BlindSpot) -> Diagnosis:
    blame = Blame(at_line(capture.alarm.site, "unknown", capture.alarm.step), "unknown", Reason("spike"))
    return Diagnosis(capture, blame, spike=evidence, blind_spots=unseen)


def _in_batch(found: Diagnosis, spike: Spike, replayed: Figures, before: Capture | None) -> SpikeVerdict:
    capture, trace = found.capture, found.trace
    assert found.reproduction is not None and found.reproduction.symptom is not None and found.spike is not None
    capture.progress.begin("following the spike back")
    trail = trails.follow(trace, *found.reproduction.symptom, "large")
    capture.progress.begin("leaving out each sample")
    guilty, without, shares = culprits.attribute(capture, spike, replayed, trace, trail)
    if without is not None:
        healthy = departure.healthy_ranges(capture, without[0])
    else:
        healthy = Healthy({}, {}) if before is None else departure.healthy_ranges(before, None)
    left = departure.find(trace, trail, healthy, max(spike.margin, _FAR))
    evidence = found.spike._replace(without_culprits=without and without[1], sample_shares=shares)
    unseen = (BlindSpot("previous batch"),) if before is None else ()
    found = replace(found, culprits=guilty, spike=evidence, blind_spots=unseen)
    fetched = (batch_fields.fetched_again(found) or (None, None))[1]
    if without is None and before is None:
        return SpikeVerdict(found, fetched)  # Nothing has cleared the weights.
    if left is not None and left.amplified is not None:
        return SpikeVerdict(_near_singularity(found, spike, trail, left), fetched)
    return SpikeVerdict(_outlier(found, spike, trail, left, healthy, fetched), fetched)


def _near_singularity(found: Diagnosis, spike: Spike, trail: Trail, left: Departure) -> Diagnosis:
    assert left.amplified is not None
    (operand, index, sought), op, where = left.amplified, left.hop.op, left.hop.op.where
    if spike.slot is None and where.node is None:
        # The forward pass made the large factor, and only the backward pass multiplied by it.
        user = next((hop.op.where for hop in reversed(trail.hops[: left.position]) if hop.op.where.node), where)
        where = where._replace(phase="backward", node=user.node)
    names = [] if op.where.node or op.where.library_line else expressions.operand_names(where.site, op.name)
    name = next((name for name, given in zip(names, op.args, strict=False) if given is operand.value), None)
    value = float(operand.numbers.reshape(-1)[index])
    reason = Reason("spike", (name or "").strip("`"), left.hop.number, operands=(value, left.usual))
    birth = Link(left.point, left.hop.number, left.hop.value)
    blame = Blame(where, "near-singularity", reason, birth, found.trace, guilty=operand)
    way = trails.follow(found.trace, operand.value, operand.element(index), sought)
    upstream = Upstream(way, tuple(origins.along(found.capture, way)))
    return replace(found, blame=blame, cause=blame.cause, upstream=upstream)


def _outlier(
    found: Diagnosis, spike: Spike, trail: Trail, left: Departure | None, healthy: Healthy, fetched: Refetched | None
) -> Diagnosis:
    assert found.spike is not None
    capture = found.capture
    is_untrained = functools.partial(leaf_tensors.is_untrained, capture, found.trace)
    outlier, way = _field_out_of_range(found, trail, healthy, max(spike.margin, _FAR), fetched) or (None, None)
    if way is None and left is not None and is_untrained(left.hop.op):
        # It was too large before any weight had a part in it, as a target that the script computes may be.
        has_arrived = left.position == len(trail.hops) - 1
        outlier = Outlier("", left.hop.number, left.usual)
        way = Trail(trail.hops[: left.position + 1], trail.leaf if has_arrived else None)
    sightings: list[Sighting] = []
    if way is not None:
        in_data = list(itertools.takewhile(lambda hop: is_untrained(hop.op), reversed(way.hops)))
        sightings += origins.along(capture, Trail(tuple(reversed(in_data)), way.leaf))
        jumps = [at for at, sighting in enumerate(sightings) if sighting.hop and sighting.hop.growth and sighting.site]
        sightings = sightings[: jumps[-1] + 1] if jumps else sightings
    elif found.culprits is None:
        return found
    elif fetched is not None:
        returning = fetched.returns.get(found.culprits.positions[0])
        sightings += (Sighting("returns item", returning), *by_source.behind(returning))
    fetch, lines = batch_fields.at_birth(found)[0], [sighting for sighting in sightings if sighting.site is not None]
    seen = [sighting for sighting in lines if sighting.kind not in (*by_source.KINDS, "chosen")]
    makers = [sighting.site for sighting in seen if sighting.role == "origin"] or [each.site for each in seen]
    site = next(filter(None, (*reversed(makers), fetch and fetch.site, _model_call(found))), capture.alarm.site)
    blame = Blame(at_line(site, "data", capture.alarm.step), "outlier-sample", Reason("spike"))
    upstream, evidence = Upstream(sightings=tuple(lines)), found.spike._replace(outlier=outlier)
    return replace(found, blame=blame, cause=blame.cause, upstream=upstream, spike=evidence)


def _model_call(found: Diagnosis) -> Site | None:
    tape = found.capture.alarm.tape
    return Entry._make(tape.entries[min(tape.training_calls)]).site if tape.training_calls else None


def _field_out_of_range(
    found: Diagnosis, trail: Trail, healthy: Healthy, margin: float, fetched: Refetched | None
) -> tuple[Outlier, Trail] | None:
    """The field that the trail leads to, or else the one that is furthest out, with the way of its largest value."""
    candidates = []
    for seed in found.trace.seeds:
        data, usual = seed.value.data, healthy.fields.get(seed.name)
        if data is not None and usual and data.is_floating_point() and data.numel():
            value = float(data[largest_element(data)])
            is_followed = trail.leaf is not None and trail.leaf.value.memory is seed.value.memory
            if abs(value) > margin * usual:
                candidates.append(((seed.from_loader, is_followed, abs(value) / usual), seed, value, usual))
    if not candidates:
        return None
    _, seed, value, usual = max(candidates, key=lambda candidate: candidate[0])
    assert seed.value.data is not None
    way = trails.follow(found.trace, seed.value, largest_element(seed.value.data), "large")
    return Outlier(items.field_name(seed.name, fetched), value, usual), way


def _module_shares(capture: Capture, measured: Measurement) -> tuple[tuple[tuple[str, str | None], float], ...]:
    def owner(parameter: Tensor) -> tuple[str, str | None]:
        owned = capture.names.owner_of(storage_of(parameter))
        if owned is None:
            return "", None
        name = capture.names.of(owned.module)
        return (name, type(owned.module).__name__) if name else (owned.attribute, None)

    shares: defaultdict[tuple[str, str | None], float] = defaultdict(float)
    for parameter, square in measured.squared_norms if measured.figures.norm else ():
        shares[owner(parameter)] += square / measured.figures.norm**2
    return tuple(sorted(shares.items(), key=lambda pair: -pair[1])[:_MODULES_KEPT])
