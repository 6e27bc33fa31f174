"""Write a diagnosis down as a report, which holds no tensor."""

from __future__ import annotations

from dataclasses import replace

from whynan.backend import environment
from whynan.describe import onsets, reasons, remarks, spikes, stops
from whynan.describe.symptoms import symptom_record, value_name
from whynan.diagnose import spread
from whynan.diagnose.diagnosis import Diagnosis
from whynan.diagnose.facts import Note
from whynan.diagnose.history import place_in_run
from whynan.records import Birth, Fix, Report
from whynan.report.causes import PADDING_COLLATE
from whynan.source.places import library_place, place_fields
from whynan.support.numbers import dtype_name

# One step cannot try these, so they are given as advice.
_FOR_RAGGED_BATCH = (
    Fix(
        summary="pad the items to a common shape in a `collate_fn`",
        remark="and mask the padding in the loss",
        code=PADDING_COLLATE,
    ),
    Fix(summary="crop or resize each item to one shape in the Dataset"),
    Fix(summary="group items of equal shape with a `batch_sampler`", remark="or use `batch_size=1`"),
)


def report_of(diagnosis: Diagnosis) -> Report:
    blame, details, alarm, names = diagnosis.blame, diagnosis.details, diagnosis.capture.alarm, diagnosis.capture.names
    where, point, mask = blame.where, None if blame.birth is None else blame.birth.point, diagnosis.mask
    summary, detail = reasons.summary_and_detail(diagnosis)
    notes = blame.notes + (() if mask is None else (Note("masked", mask.name, mask.where.site),))
    symptom, clock = symptom_record(alarm, names.of_tensor(alarm.symptom.state_tensor)), diagnosis.capture.clock
    batch, settings = details.batch, details.settings + onsets.sightings(diagnosis.onset)
    if batch is not None and details.oddity is not None:
        batch = replace(batch, oddity=remarks.of_oddity(details.oddity, details.samples[0]))
    return Report(
        step=where.step,
        iteration=place_in_run.iteration_of(diagnosis),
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
        ),
        symptom=replace(symptom, iteration=clock.iteration_at(alarm.step)),
        notes=tuple(map(remarks.of_note, notes)),
        unseen=tuple(dict.fromkeys(map(remarks.of_blind_spot, diagnosis.blind_spots))),
        trail=stops.trail_of(blame.sightings + diagnosis.upstream.sightings + settings, names),
        spread=tuple(stops.downstream_stop(passage, names) for passage in details.passages),
        loss_term=spread.term_place(diagnosis.term),
        samples=details.samples,
        batch=batch,
        changes=tuple(remarks.of_difference(difference, clock) for difference in details.differences),
        history=details.readings,
        fixes=_FOR_RAGGED_BATCH if diagnosis.cause == "ragged-batch" else (),
        kernel=reasons.kernel_record(blame),
        pattern=details.pattern,
        peaks=details.peaks,
        spike=spikes.record(diagnosis),
        onset=onsets.record(diagnosis.onset, clock),
        replay=blame.exactness or ("none" if diagnosis.reproduction is None else diagnosis.reproduction.exactness),
        environment=environment.collect(),
    )
