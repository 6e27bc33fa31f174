"""When the birth happened, as the user counts: the stage, and the iteration."""

from __future__ import annotations

from whynan.capture import calls
from whynan.capture.alarms import Alarm
from whynan.capture.batches import BatchPart
from whynan.capture.symptoms import FailedFetch
from whynan.capture.tape import Entry
from whynan.diagnose.diagnosis import Diagnosis
from whynan.diagnose.facts import Reason
from whynan.diagnose.samples import batch_fields
from whynan.records import Stage


def stage_of(diagnosis: Diagnosis) -> Stage:
    capture, symptom = diagnosis.capture, diagnosis.capture.alarm.symptom
    if diagnosis.blame.where.phase == "setup" and not _came_in_a_checkpoint(diagnosis):
        return "setup"
    # A teacher that runs without gradients inside a training step is still training.
    if not (symptom.is_in_evaluation or (symptom.is_fatal and _died_without_gradients(capture.alarm))):
        return "training"
    return "evaluation" if capture.has_trained else "inference"


def _died_without_gradients(alarm: Alarm) -> bool:
    if isinstance(alarm.symptom, FailedFetch):
        if not alarm.symptom.had_gradients_on:
            return True
        sources = (held.source for held in reversed(alarm.tape.held.values()))
        last_batch = next((source for source in sources if isinstance(source, BatchPart)), None)
        # What the model did with another loader's batch, as in a validation just before, says nothing of this one.
        if last_batch is not None and last_batch.fetch.notes is not alarm.symptom.fetch.notes:
            return False
    entries = map(Entry._make, reversed(alarm.tape.entries))
    last_call = next((entry for entry in entries if entry.kind == calls.MODULE), None)
    return last_call is not None and not last_call.context.grad


def iteration_of(diagnosis: Diagnosis) -> int | None:
    """None for inference where nothing says what a batch is."""
    capture, where = diagnosis.capture, diagnosis.blame.where
    if diagnosis.cause == "bad-update" and diagnosis.onset is not None:
        return capture.clock.iteration_at(diagnosis.onset.counted_as)
    if stage_of(diagnosis) == "setup":
        return 0
    if stage_of(diagnosis) != "inference":
        return capture.clock.iteration_at(capture.alarm.step if _came_in_a_checkpoint(diagnosis) else where.step)
    if (fetch := batch_fields.at_birth(diagnosis)[0]) is not None:
        return fetch.number - 1
    if where.module_calls is None and diagnosis.chain is not None and diagnosis.chain.links:
        where = diagnosis.chain.links[-1].point.op.where
    return where.module_calls if len(capture.alarm.tape.modules()) == 1 else None


def _came_in_a_checkpoint(diagnosis: Diagnosis) -> bool:
    """Such a value was born in another run. In this one it became a fault when it was used."""
    reason = diagnosis.blame.reason
    return isinstance(reason, Reason) and reason.kind == "checkpoint"
