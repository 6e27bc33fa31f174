"""Write a diagnosis down as a report, which holds no tensor."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from whynan.backend import environment
from whynan.describe import circumstances, fixes, onsets, reasons, remarks, spikes, stops
from whynan.describe.symptoms import symptom_record, value_name
from whynan.diagnose import spread
from whynan.diagnose.diagnosis import Diagnosis
from whynan.diagnose.facts import BlindSpot, Note
from whynan.diagnose.history import place_in_run
from whynan.records import Birth, Report
from whynan.source.places import library_place, place_fields
from whynan.support.numbers import dtype_name


def report_of(diagnosis: Diagnosis) -> Report:
    blame, details, alarm, names = diagnosis.blame, diagnosis.details, diagnosis.capture.alarm, diagnosis.capture.names
    where, point, mask = blame.where, None if blame.birth is None else blame.birth.point, diagnosis.mask
    summary, detail = reasons.summary_and_detail(diagnosis)
    notes = blame.notes + (() if mask is None else (Note("masked", mask.name, mask.where.site),))
    symptom, clock = symptom_record(alarm, names.of_tensor(alarm.symptom.state_tensor)), diagnosis.capture.clock
    batch, settings = details.batch, details.settings + onsets.sightings(diagnosis.onset)
    if batch is not None and details.oddity is not None:
        batch = replace(batch, oddity=remarks.of_oddity(details.oddity, details.samples[0]))
    facts, packages = environment.of_this_run()
    report = Report(
        step=where.step,
        iteration=place_in_run.iteration_of(diagnosis),
        counts_from_resume=clock.is_since_resume,
        stage=place_in_run.stage_of(diagnosis),
        phase=where.phase,
        cause=diagnosis.cause,
        value=value_name(alarm.symptom, blame.number),
        summary=summary,
        detail=detail,
        birth=Birth(
            **place_fields(where.site),
            module=names.of(where.module),
            module_type=None if where.module is None else type(where.module).__name__,
            op=None if point is None else point.op.label,
            dtype=None if point is None else dtype_name(point.value.dtype),
            node=where.node,
            library=library_place(where.library),
            device=None if point is None else str(point.value.device),
            operands={} if point is None else circumstances.operands_of(point.op),
        ),
        symptom=replace(symptom, iteration=clock.iteration_at(alarm.step)),
        notes=tuple(map(remarks.of_note, notes)),
        trail=stops.trail_of(blame.sightings + diagnosis.upstream.sightings + settings, names),
        spread=tuple(stops.downstream_stop(passage, names, diagnosis.term) for passage in details.passages),
        loss_term=spread.term_place(diagnosis.term),
        samples=details.samples,
        batch=batch,
        changes=tuple(remarks.of_difference(difference, clock) for difference in details.differences),
        history=tuple(replace(each, iteration=clock.iteration_at(each.step)) for each in details.readings),
        fixes=fixes.FOR_RAGGED_BATCH if diagnosis.cause == "ragged-batch" else (),
        kernel=reasons.kernel_record(blame),
        pattern=details.pattern,
        peaks=details.peaks,
        spike=spikes.record(diagnosis),
        onset=onsets.record(diagnosis.onset, clock),
        replay=blame.exactness or ("none" if diagnosis.reproduction is None else diagnosis.reproduction.exactness),
        environment=facts,
        packages=packages,
        precision=circumstances.precision_of(diagnosis),
    )
    return with_blind_spots(report, diagnosis.blind_spots)


def with_blind_spots(report: Report, spots: Iterable[BlindSpot]) -> Report:
    unseen, kinds = list(report.unseen), list(report.unseen_kinds)
    for spot in spots:
        unseen.append(remarks.of_blind_spot(spot))
        kinds.append(spot.kind)
    return replace(report, unseen=tuple(dict.fromkeys(unseen)), unseen_kinds=tuple(dict.fromkeys(kinds)))
