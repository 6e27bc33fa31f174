"""The whole pipeline, from a capture to a report: replay, slice, blame, follow upstream, describe, and try fixes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from whynan.backend import free_memory, torch_compat
from whynan.capture.capture import Capture
from whynan.capture.symptoms import FailedFetch
from whynan.describe import fixes
from whynan.describe.report import report_of, with_blind_spots
from whynan.diagnose import blind_spots, spread
from whynan.diagnose.birth import births, collate, explaining, false_alarms, fast_path, not_reproduced
from whynan.diagnose.diagnosis import Blame, Details, Diagnosis, Upstream, at_line
from whynan.diagnose.facts import BlindSpot, Reason, Sighting
from whynan.diagnose.history import changes, onsets
from whynan.diagnose.samples import attribution, batch_fields, items, sample_trials
from whynan.diagnose.spikes import verdict as spikes
from whynan.diagnose.upstream import choices, origins, settings
from whynan.fixes.search import FixSearch
from whynan.records import Report
from whynan.rehearsal.in_process import rehearsing
from whynan.replay.refetch import Refetched
from whynan.replay.reproducer import FULL_BUDGET, Reproducer, Reproduction, reproduce
from whynan.support.own_errors import note_swallowed
from whynan.trace import slicing
from whynan.trace.axes import Axes

_SHORT_BUDGET = 32 << 20
Result = TypeVar("Result")


def investigate(capture: Capture, is_together: bool = False) -> tuple[Report, Diagnosis] | None:
    """The verdict, without fixes, so that it can be shown early. None when the alarm turns out to be harmless."""
    with rehearsing():
        diagnosis = _diagnose(capture, is_together)
    return None if diagnosis is None else (report_of(diagnosis), diagnosis)


def with_fixes(report: Report, diagnosis: Diagnosis, seconds: float) -> Report:
    try:
        search = FixSearch(diagnosis, seconds)
        with rehearsing():
            findings = torch_compat.with_native_warnings_in_python(search.run)
        found = dict.fromkeys(map(fixes.record, findings))
    except Exception as error:
        note_swallowed()
        free_memory.release(error)
        return with_blind_spots(report, [BlindSpot("fixes failed", error=error)])
    failures = [BlindSpot("some fixes failed", error=error) for error in search.errors]
    return with_blind_spots(replace(report, fixes=(*found, *report.fixes)), failures)


def _diagnose(capture: Capture, is_together: bool) -> Diagnosis | None:
    alarm = capture.alarm
    if isinstance(alarm.symptom, FailedFetch):
        return collate.diagnose(capture, alarm.symptom.fetch, alarm.symptom.error)
    if alarm.symptom.has_lost_device:
        blame = Blame(at_line(alarm.site, "unknown", alarm.step), "unknown", Reason("lost device"))
        return Diagnosis(capture, blame, blind_spots=(BlindSpot("lost device"),))
    if not capture.has_tape or alarm.is_on_untaped_thread:
        return _without_birth(capture, None, [BlindSpot("other thread" if capture.has_tape else "no tape")])
    # A rank does not try again by itself, since all have to replay equally often.
    for budget in (FULL_BUDGET,) if is_together else (FULL_BUDGET, _SHORT_BUDGET):
        try:
            if alarm.symptom.is_finite:
                return _of_spike(capture, is_together)
            return _from_replay(reproduce(Reproducer(capture, is_together=is_together, budget=budget)))
        except Exception as error:
            failure = blind_spots.of_failure(error)
        if failure.kind != "birth out of memory":
            break
    return None if alarm.is_unproven() else _without_birth(capture, None, [failure])


def _of_spike(capture: Capture, is_together: bool) -> Diagnosis | None:
    if (verdict := spikes.diagnose(capture, is_together)) is None:
        return None
    diagnosis, fetched = verdict
    unseen = list(diagnosis.blind_spots)
    return _with_details(_with_sample_records(diagnosis, fetched, unseen), None, unseen)


def _from_replay(reproduction: Reproduction) -> Diagnosis | None:
    capture, trace = reproduction.reproducer.capture, reproduction.trace
    if reproduction.symptom is None:
        unseen = list(blind_spots.of_replay(reproduction, None))
        return None if capture.alarm.is_unproven() else _without_birth(capture, reproduction, unseen)
    capture.progress.begin("following the value back to its birth")
    chain = slicing.follow(trace, *reproduction.symptom)
    if capture.alarm.tentative and false_alarms.is_harmless(capture, trace, chain):
        return None
    chain = births.from_first_faulty_kernel(trace, births.from_own_rank(capture, trace, chain))
    blame = births.blame(capture, trace, chain)
    if blame.birth is not None and fast_path.is_at_fault(reproduction, blame.birth.point.op):
        blame = replace(blame, cause="kernel", reason=Reason("fast path"), kernel=None, guilty=None)
    unseen = [*blind_spots.of_replay(reproduction, chain), *blame.blind_spots]
    upstream = _optional(unseen, "trail", Upstream(), lambda: origins.follow(capture, blame))
    core = Diagnosis(capture, blame, births.cause_of(blame, upstream), reproduction, chain, upstream)
    onset = _optional(unseen, "onset", None, lambda: onsets.of_divergence(core))
    is_of_update = onset is not None and onset.is_from_rounding
    has_loss_grown = core.cause == "overflow" and changes.growth(capture.readings(), blame.where.step) is not None
    # Without an onset the loss has grown through something other than the updates.
    has_diverged = has_loss_grown and onset is not None
    core = replace(
        core, onset=onset, cause="underflow" if is_of_update else "divergence" if has_diverged else core.cause
    )
    term = _optional(unseen, "loss term", None, lambda: spread.loss_term(trace, blame.birth))
    mask = _optional(unseen, "mask", None, lambda: explaining.masking_op(trace, chain))
    if upstream.ends_at_trained_weight or has_loss_grown or is_of_update:
        # It built up over many steps, so neither a mask nor the samples that happened to overflow first are at fault.
        return _with_details(replace(core, term=term), None, unseen)
    axes = _optional(unseen, "sample", None, lambda: Axes(trace))
    culprits = _optional(unseen, "sample", None, lambda: attribution.attribute(core, axes)) if axes else None
    return _with_samples(replace(core, term=term, mask=mask, culprits=culprits), axes, unseen)


def _with_samples(guess: Diagnosis, axes: Axes | None, unseen: list[BlindSpot]) -> Diagnosis:
    """Check the culprits by experiment, and see what their items hold."""
    seed, fetched = _optional(unseen, "sample", None, lambda: batch_fields.fetched_again(guess)) or (None, None)
    culprits = guess.culprits
    if seed is not None and fetched is not None and sample_trials.can_settle(guess, seed):
        culprits = _optional(unseen, "sample", culprits, lambda: sample_trials.settle(guess, seed, fetched))
    diagnosis = _with_sample_records(replace(guess, culprits=culprits), fetched, unseen)
    oddity = _optional(unseen, "sample's contents", None, lambda: items.oddity(diagnosis, fetched))
    return _with_details(replace(diagnosis, details=replace(diagnosis.details, oddity=oddity)), axes, unseen)


def _with_sample_records(found: Diagnosis, fetched: Refetched | None, unseen: list[BlindSpot]) -> Diagnosis:
    if found.culprits is None:
        return found
    culprits = found.culprits._replace(reordered_keys=None if fetched is None else fetched.reordered_keys)
    diagnosis, bare = replace(found, culprits=culprits), attribution.as_records(found.trace, culprits)
    samples = _optional(unseen, "sample's contents", bare, lambda: items.records(diagnosis, fetched))
    return replace(diagnosis, details=Details(samples=samples))


def _without_birth(capture: Capture, reproduction: Reproduction | None, unseen: list[BlindSpot]) -> Diagnosis:
    blame = not_reproduced.blame(capture, reproduction)
    return _with_details(Diagnosis(capture, blame, blame.cause, reproduction), None, [*unseen, *blame.blind_spots])


def _with_details(diagnosis: Diagnosis, axes: Axes | None, unseen: list[BlindSpot]) -> Diagnosis:
    compared = _optional(unseen, "batch", None, lambda: changes.batch_and_differences(diagnosis))
    batch, differences = compared or (None, ())
    details = replace(diagnosis.details, batch=batch, readings=diagnosis.capture.readings())
    if diagnosis.spike is None:
        # These follow a non-finite value.
        details = replace(
            details,
            settings=_optional(unseen, "settings", (), lambda: tuple(settings.involved(diagnosis))),
            passages=spread.path_to_symptom(diagnosis),
            differences=differences,
            pattern=_optional(unseen, "pattern", None, lambda: spread.pattern_of(diagnosis, axes)),
            peaks=_optional(unseen, "peaks", (), lambda: spread.peaks(diagnosis)),
        )
    lines = (*diagnosis.blame.sightings, *diagnosis.upstream.sightings, *details.settings)
    chosen = _optional(unseen, "settings", list[Sighting](), lambda: list(choices.behind(diagnosis, lines)))
    details = replace(details, settings=(*details.settings, *chosen))
    if diagnosis.capture.alarm.had_no_room:
        unseen.append(BlindSpot("no room for weights"))
    diagnosis = replace(diagnosis, details=details)
    return replace(diagnosis, blind_spots=tuple(blind_spots.with_untaped(diagnosis, unseen)))


def _optional(unseen: list[BlindSpot], part: str, default: Result, work: Callable[[], Result]) -> Result:
    """The birth is worth reporting even when the work on one of the details fails."""
    try:
        return work()
    except Exception as error:
        unseen.append(blind_spots.of_failure(error, part))
        return default
