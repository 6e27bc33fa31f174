"""The sentences and the record for a spike: what the experiments showed, and what they led to."""

from __future__ import annotations

from collections.abc import Iterator

from whynan.capture.spikes import Spike
from whynan.describe import onsets
from whynan.diagnose.diagnosis import Diagnosis
from whynan.diagnose.facts import Reason, SpikeEvidence
from whynan.records import Share, SpikeRecord
from whynan.support.numbers import number, plural


def figure_name(spike: Spike) -> str:
    return "loss" if spike.is_of_loss else "gradient norm"


def summary_and_detail(diagnosis: Diagnosis) -> tuple[str, str]:
    evidence, clock = diagnosis.spike, diagnosis.capture.clock
    assert evidence is not None
    if diagnosis.onset is not None:
        step = clock.iteration_at(diagnosis.onset.counted_as)
        return f"the update at step {step} damaged the weights{onsets.circumstance(diagnosis.onset)}", ""
    if diagnosis.cause == "near-singularity":
        return _near_singularity(diagnosis)
    count = 0 if diagnosis.culprits is None else len(diagnosis.culprits.positions)
    if diagnosis.cause == "outlier-sample":
        subject = "one sample is" if count == 1 else f"{count} samples are" if count else "the batch is"
        if (outlier := evidence.outlier) is None:
            return f"{subject} unlike the others", "No field of the batch was seen to be far out of its range."
        name = f"`{outlier.field}`" if outlier.field else "A value here"
        detail = f"{name} reaches {number(outlier.number)}, where {_healthy(evidence)} reached {number(outlier.usual)}"
        return f"{subject} far out of range", f"{detail} at most."
    return "the cause was not found", "The line shown is where the spike was noticed."


def _healthy(evidence: SpikeEvidence) -> str:
    return "the previous batch" if evidence.without_culprits is None else "the other samples"


def _near_singularity(diagnosis: Diagnosis) -> tuple[str, str]:
    blame, reason, evidence = diagnosis.blame, diagnosis.blame.reason, diagnosis.spike
    assert blame.birth is not None and isinstance(reason, Reason) and evidence is not None
    op, (operand, usual) = blame.birth.point.op, reason.operands
    name = op.name if op.where.maker is None else op.where.maker.name
    actor = f"`{op.name}`" if op.where.maker is None else f"`{op.name}` in the derivative of `{name}`"
    given = f"`{reason.name}` is {number(operand)}, so {actor}" if reason.name else ""
    given = given or f"Given {number(operand)}, {actor}"
    detail = f"{given} gives {number(reason.number)}. For {_healthy(evidence)} it gave {number(usual)} at most."
    if blame.where.phase == "backward" and op.where.node is None:
        detail += " The backward pass multiplies the gradient by that."
    where = " in the backward pass" if blame.where.phase == "backward" else ""
    return f"`{name}` amplified an ordinary value{where}", detail


def record(diagnosis: Diagnosis) -> SpikeRecord | None:
    spike, evidence = diagnosis.capture.alarm.symptom, diagnosis.spike or SpikeEvidence()
    if not isinstance(spike, Spike):
        return None
    return SpikeRecord(
        figure=figure_name(spike),
        value=spike.figure_in(spike.figures),
        usual=spike.figure_in(spike.usual),
        factor=spike.factor,
        experiments=tuple(_experiments(diagnosis, spike, evidence)),
        sample_shares=tuple(Share(name=str(at), share=share) for at, share in evidence.sample_shares),
        module_shares=tuple(
            Share(name=name, share=share, module_type=kind) for (name, kind), share in evidence.module_shares
        ),
    )


def _experiments(diagnosis: Diagnosis, spike: Spike, evidence: SpikeEvidence) -> Iterator[str]:
    name = figure_name(spike)
    if (again := evidence.previous_batch) is not None and spike.previous is not None:
        is_weights, then = diagnosis.cause == "bad-update", spike.previous.figures
        ratios = again.over(spike.usual)
        # The figure that decided, which need not be the one that raised the alarm.
        is_loss = ratios.loss > spike.margin if is_weights else spike.is_of_loss
        label, now, before = ("loss", again.loss, then.loss) if is_loss else ("gradient norm", again.norm, then.norm)
        verdict = "The weights are to blame" if is_weights else "The last update is not to blame"
        yield f"{verdict}: on these weights the previous batch has a {label} of {number(now)}. It had {number(before)}."
    if evidence.without_culprits is not None and diagnosis.culprits is not None:
        which = "those samples" if diagnosis.culprits.positions[1:] else "that sample"
        value = number(spike.figure_in(evidence.without_culprits))
        yield f"With another sample in place of {which}, the {name} is {value}, which is in the healthy range."
    elif evidence.sample_shares:
        yield f"No few samples account for it: {plural(len(evidence.sample_shares), 'sample')} were left out in turn."
