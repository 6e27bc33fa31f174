"""What can be said of a fault from its alarm alone. This touches no tensor, since the memory may be full."""

from __future__ import annotations

import math

from whynan.capture.alarms import Alarm
from whynan.capture.spikes import Spike
from whynan.capture.symptoms import ConvertedOutput, FailedTest, SavedCopy, Symptom
from whynan.records import Birth, Report, SymptomKind, SymptomRecord
from whynan.source.places import place_fields
from whynan.support.excerpts import describe_error
from whynan.support.numbers import number, plural, roughly

SYMPTOMS: dict[SymptomKind, str] = {
    "loss": "The loss was {value} when the update was due.",
    "gradient": "The gradient of {parameter} was not finite.",
    "parameter": "A non-finite value {reached} {parameter}.",
    "optimizer-state": "A non-finite value {reached} the optimizer's state{key} for {parameter}.",
    "buffer": "A non-finite value reached {buffer}.",
    "scaler": "{scaler} skipped {updates} in a row, down to a scale of {scale}.",
    "output": "With gradients off, the script read out a non-finite result.",
    "crash": "The program exited with an error after reading a non-finite value.",
    "collate": "The program died of {error}",
    "device": "A kernel's assert ended the device. The line shown is where that surfaced, which may be later.",
    "peer": "Another rank saw a fault in this update.",
    "spike": "The {figure} was {value}, which is {ratio} times {earlier}.",
}


def symptom_record(alarm: Alarm, name: str | None = None) -> SymptomRecord:
    """`name` is that of the symptom's parameter or buffer."""
    symptom, kind = alarm.symptom, alarm.symptom.kind
    if isinstance(symptom, Spike):
        return SymptomRecord(kind=kind, text=_of_spike(symptom), step=alarm.step)
    template, error = SYMPTOMS[kind], getattr(symptom, "error", None)
    if isinstance(symptom, FailedTest):
        ending = "made no update after that" if error is None else "died of {error}"
        template = f"The script's own test found a value that was {{value}}, and it {ending}."
        kind = "crash" if symptom.is_fatal else kind
    elif isinstance(symptom, ConvertedOutput):
        fields = place_fields(alarm.site)
        call = f"`{fields['expression']}` at {fields['file']}:{fields['line']}" if fields else f"`{symptom.by}`"
        text = f"With gradients off, {call} turned it into a result that looks valid."
        return SymptomRecord(kind=kind, text=text, step=alarm.step)
    elif isinstance(symptom, SavedCopy):
        text = f"The script was about to save `{symptom.key}` with a non-finite value in it."
        return SymptomRecord(kind=kind, text=text, step=alarm.step)
    elif kind == "crash" and error is not None:
        template = SYMPTOMS["collate"]
    text = template.format(
        value="not finite" if symptom.value is None else number(symptom.value),
        parameter=f"`{name}`" if name else "a parameter",
        buffer=f"the buffer `{name}`" if name else "a buffer",
        key=getattr(symptom, "key", ""),
        reached="was about to reach" if alarm.is_after_update and alarm.weights == "intact" else "reached",
        scaler="GradScaler" if alarm.engine is None else "DeepSpeed",
        updates=plural(getattr(symptom, "count", 0), "update"),
        scale=number(alarm.scale or 0),
        error="" if error is None else describe_error(error),
    )
    return SymptomRecord(kind=kind, text=text, step=alarm.step)


def _of_spike(spike: Spike) -> str:
    value, usual = spike.figure_in(spike.figures), spike.figure_in(spike.usual)
    return SYMPTOMS["spike"].format(
        figure="loss" if spike.is_of_loss else "gradient norm before clipping",
        value=number(value),
        ratio=roughly(abs(value) / usual),
        earlier=f"the largest in {spike.window} earlier updates"
        if spike.window > 1
        else f"the earlier {number(usual)}",
    )


def value_name(symptom: Symptom, born: float | None = None) -> str:
    if symptom.is_finite:
        return "spike"
    value = symptom.value if born is None else born
    return "non-finite" if value is None else "NaN" if math.isnan(value) else "Inf"


def bare_report(alarm: Alarm, rank: int, failure: Exception | None = None) -> Report:
    """The report that stands until a diagnosis replaces it. Its line is where the fault showed."""
    outcome = "did not finish" if failure is None else f"failed ({describe_error(failure)})"
    return Report(
        step=alarm.step,
        rank=rank,
        value=value_name(alarm.symptom),
        summary="birth not seen",
        detail="The line shown is where the fault was noticed.",
        birth=Birth(**place_fields(alarm.site)),
        symptom=symptom_record(alarm),
        unseen=(f"The birth: the diagnosis {outcome}.",),
        unseen_kinds=("birth interrupted" if failure is None else "birth failed",),
    )
