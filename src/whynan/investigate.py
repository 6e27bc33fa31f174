"""From an alarm to a report: replay, slice, explain, follow upstream."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass

import torch

from whynan.diagnose import births, changes, collate, explaining, origins, reporting, samples, slicing, spread, vanished
from whynan.diagnose.axes import Axes
from whynan.diagnose.finding import Finding
from whynan.diagnose.slicing import Chain
from whynan.diagnose.symptoms import Observation, Observer
from whynan.records import Birth, Report, Symptom
from whynan.replay.guard import NeedsOtherRanks
from whynan.replay.player import Missing
from whynan.replay.trace import Element, OutOfReach, Value
from whynan.replay.variation import Variation
from whynan.source import place_fields, place_of
from whynan.watcher import finiteness
from whynan.watcher.alarms import Alarm
from whynan.watcher.state import Watcher, describe_error, show_if_debugging

_SHORT_BUDGET = 32 << 20


@dataclass
class Diagnosis:
    report: Report
    finding: Finding
    symptom: tuple[Value, Element] | None = None

    @property
    def knowledge(self) -> int:
        """2 with a birth, 1 with a value that arrived bad and may be another rank's doing, 0 with neither."""
        finding, chain = self.finding, self.finding.chain
        if self.report.cause in ("ragged-batch", "kernel") or (
            finding.arrived is not None and origins.batch_part(finding.arrived)
        ):
            return 2
        return 0 if chain is None or chain.end == "collective" else 1 if chain.end in ("leaf", "unseen") else 2


def investigate(watcher: Watcher, alarm: Alarm, is_together: bool = False) -> Diagnosis | None:
    """None when the alarm turns out to be harmless. A failure of the diagnosis still gives a report."""
    if alarm.fetch is not None:
        return _ragged_batch(watcher, alarm)
    if alarm.is_device_lost:
        return _lost_device(watcher, alarm)
    if watcher.settings.light:
        return _without_birth(Finding(watcher, alarm), "`--light` keeps no tape. `whynan rerun` finds the birth.")
    try:
        try:
            return _diagnose(Observer(watcher, alarm, is_together=is_together))
        except (MemoryError, torch.OutOfMemoryError):
            if is_together:
                raise
        return _diagnose(Observer(watcher, alarm, budget=_SHORT_BUDGET))
    except (MemoryError, torch.OutOfMemoryError, OutOfReach):
        reason = "The birth: there was not enough memory to replay the step."
    except Exception as error:
        show_if_debugging()
        reason = f"The birth: the diagnosis failed ({describe_error(error)})."
    return None if _is_unproven(alarm) else _without_birth(Finding(watcher, alarm), reason)


def _diagnose(observer: Observer) -> Diagnosis | None:
    observer, observation = _reproduce(observer)
    alarm = observer.alarm
    finding = Finding(observer.watcher, alarm, trace=observation.trace, replay=observation.exactness)
    finding.poisons_empty, finding.failed_sites = observer.poisons_empty, {site for site, _ in observation.errors}
    finding.is_together = observer.is_together
    finding.needs_other_ranks = any(isinstance(error, NeedsOtherRanks) for _, error in observation.errors)
    _note_blind_spots(finding, observation)
    if observation.symptom is None:
        if _is_unproven(alarm):
            return None
        vanished.examine(finding, observation)
        return Diagnosis(reporting.report_of(finding), finding)

    finding.chain = chain = slicing.follow(observation.trace, *observation.symptom)
    if alarm.tentative and _is_harmless(finding, chain):
        return None
    births.blame(finding, observation.trace, chain)
    if finding.explanation.cause == "overflow" and changes.growth(changes.history_of(finding), finding.where.step):
        finding.explanation = finding.explanation._replace(cause="divergence", summary="training diverged")
    if (earlier := chain.unchecked_source) is not None:
        place = place_of(earlier.where.site)
        inside = finding.names.of(earlier.where.module)
        where = f"{place.file}:{place.line}" + (f" in {inside}" if inside else "")
        finding.unseen.append(f"Whether an earlier non-finite value, from {where}, matters too: memory was short.")
    origins.name_settings(finding)
    finding.term = spread.loss_term(finding)
    finding.mask = explaining.masking_op(observation.trace, chain)
    if finding.mask is not None:
        finding.notes.append(explaining.masking_note(finding.mask))

    axes, source = Axes(observation.trace), reporting.source_of(finding)
    if source is not None and (finding.state is None or finding.birth is not None):
        links = chain.links[: chain.links.index(finding.birth) + 1] if finding.birth in chain.links else chain.links
        finding.samples = samples.responsible(axes, source, [link.seen for link in reversed(links)], finding.trail)
    return Diagnosis(reporting.report_of(finding, axes), finding, observation.symptom)


def _reproduce(observer: Observer) -> tuple[Observer, Observation]:
    """Try the likeliest replay first, and others until one shows the symptom."""
    alarm = observer.alarm
    attempts = [observer]
    if alarm.kind == "scaler":
        # At a scale of 1 the ordinary overflows are gone, and what remains is what stops the learning.
        first = alarm.first_skip and dataclasses.replace(
            alarm.first_skip,
            optimizer=alarm.optimizer,
            skips=alarm.skips,
            scale=alarm.scale,
            tentative=alarm.tentative,
            tapes=list(dict.fromkeys([*alarm.first_skip.tapes, alarm.tape])),
        )
        attempts = [
            dataclasses.replace(observer, alarm=skip, variation=Variation(1.0)) for skip in (first, alarm) if skip
        ]
    observation = attempts[0].observe()
    if observation.symptom is not None or observer.is_together:
        return attempts[0], observation
    if any(
        op.traits.is_empty and op.where.site is not None and op.where.library is None for op in observation.trace.ops
    ):
        # Unwritten memory holds something else each time.
        attempts.append(dataclasses.replace(attempts[-1], poisons_empty=True))
    for attempt in attempts[1:]:
        if (other := attempt.observe()).symptom is not None:
            return attempt, other
    return attempts[0], observation


def _is_harmless(finding: Finding, chain: Chain) -> bool:
    if finding.alarm.kind == "scaler":
        return False
    if finding.alarm.kind == "output":
        seen = [(link.seen, link.point) for link in chain.links]
        outputs = finding.trace.module_outputs
        passes_module = any(
            v.memory is out.memory and point.op.index < out.time for v, point in seen for out in outputs
        )
        if not passes_module and not (chain.leaf and any(out.memory is chain.leaf[0].memory for out in outputs)):
            return True
    if finding.alarm.kind == "crash" and math.isnan(chain.number):
        return False
    return births.is_meant(finding, chain)


def _is_unproven(alarm: Alarm) -> bool:
    """Without a replay to confirm it, a doubtful alarm stands only on a NaN that is really there."""
    if not alarm.tentative or alarm.kind == "output":
        return False
    tensor = alarm.parameter if alarm.buffer is None else alarm.buffer[0].get(alarm.buffer[1])
    return (
        alarm.kind in ("crash", "scaler") or alarm.is_after_update or tensor is None or not finiteness.has_nan(tensor)
    )


def _note_blind_spots(finding: Finding, observation: Observation) -> None:
    def at(site: object) -> str:
        place = place_of(site)  # type: ignore[arg-type]
        return f"{place.file}:{place.line}"

    expected = finding.alarm.kind == "crash"
    # What set-up made and threw away is missed by nobody, once the symptom has shown.
    errors = [pair for pair in observation.errors if observation.symptom is None or not isinstance(pair[1], Missing)]
    for site, error in errors[: 0 if expected else 1]:
        why = "it needs the other ranks" if isinstance(error, NeedsOtherRanks) else describe_error(error)
        finding.unseen.append(f"The call at {at(site)} could not be replayed: {why}.")
    finding.unseen += [f"A tensor used at {at(site)} has changed since." for site in observation.stale[:1]]
    if observation.symptom is None:
        finding.unseen += [
            f"A tensor used at {at(site)} was made where the tape does not reach." for site in observation.severed[:1]
        ]
    if finding.alarm.tape.cut_short:
        finding.unseen.append("The start of the step: it was too long to keep.")
    if finding.alarm.has_lost_weights and finding.alarm.snapshot is None:
        finding.unseen.append("The weights from before the update. `whynan rerun` keeps them.")


def _without_birth(finding: Finding, reason: str) -> Diagnosis:
    finding.unseen.append(reason)
    vanished.examine(finding, None)
    return Diagnosis(reporting.report_of(finding), finding)


def _ragged_batch(watcher: Watcher, alarm: Alarm) -> Diagnosis | None:
    assert alarm.fetch is not None
    finding = Finding(watcher, alarm)
    found = collate.diagnose(finding, alarm.fetch)
    if found is None:
        return None
    report = dataclasses.replace(
        reporting.report_of(finding), samples=found[0], batch=found[1], fixes=found[2], changes=()
    )
    return Diagnosis(report, finding)


def _lost_device(watcher: Watcher, alarm: Alarm) -> Diagnosis:
    """After a device-side assert no tensor on that device can be read."""
    report = Report(
        step=alarm.step,
        summary="a device-side assert",
        detail="A kernel refused its input. That may be a NaN, or something else, such as an index out of range.",
        birth=Birth(**place_fields(alarm.site)),
        symptom=Symptom(
            kind="device", text="The line shown is where the error surfaced, which may be later.", step=alarm.step
        ),
        unseen=("Anything on the device. `whynan rerun` checks the operands before the kernel runs.",),
    )
    return Diagnosis(report, Finding(watcher, alarm))
