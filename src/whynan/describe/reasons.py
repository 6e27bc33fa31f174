"""The summary and the detail of a report: why the value was bad."""

from __future__ import annotations

import math
import re

from whynan.describe import onsets, spikes
from whynan.describe.kernel import kernel_detail, kernel_evidence
from whynan.describe.phrases import fill, shape_or_absence
from whynan.diagnose.diagnosis import Blame, Diagnosis
from whynan.diagnose.facts import RaggedItems, Reason, ReasonKind
from whynan.records import KernelEvidence
from whynan.source import expressions
from whynan.support.numbers import dtype_name, number, places, plural

_UNWRITTEN, _FROM_OUTSIDE = "memory that was never written", "a write from outside torch"
_STATE = "{subject} holds {held} before it is used."
REASONS: dict[ReasonKind, tuple[str, str]] = {
    "kernel": ("a fault in {name}", "{kernel}"),
    "optimizer's kernel": (
        _FROM_OUTSIDE,
        "The gradients were finite. The value is there after the step of {name}, and no torch operator wrote it.",
    ),
    "outside write": (
        _FROM_OUTSIDE,
        "This tensor was finite when it was made. Something that is no torch operator wrote to it afterwards.",
    ),
    "undefined": ("outside the domain of {name}", "`{name}` has no value for this input, and returns NaN to say so."),
    "collective": ("from another rank", "The value arrived in a collective."),
    "learning rate": ("the learning rate is {number}", "The learning rate is {number}."),
    "python number": ("a number given to `{name}` is {number}", "A number given to `{name}` is {number}."),
    "written infinity": ("{arithmetic}", "This expression computes {arithmetic}{places}."),
    "infinity meets": ("{arithmetic}", "An infinity from upstream meets {arithmetic}{places}."),
    "masked row": ("softmax over a row of -inf", "Every entry of a row is masked with -inf, which gives NaN{places}."),
    "infinite operand": (
        "{name} of {arithmetic}",
        "`{name}` was given {arithmetic} from upstream, and gave {number}{places}.",
    ),
    "empty": (_UNWRITTEN, "`{name}` does not write its memory, which held {number} when it was read."),
    "never written": (_UNWRITTEN, "{tensor} was made with `empty`, and holds {held}. Nothing was seen to write it."),
    "partly written": (
        _UNWRITTEN,
        "{tensor} was made with `empty`, and holds {held}. Only a part of it was seen written.",
    ),
    "batch": ("the batch arrived bad", "`{name}` already holds {held}."),
    "file": ("a file holds it", "`{file}`{key} holds {held}."),
    "input": ("the input arrived bad", "A tensor used here already holds {held}."),
    "kept": ("a tensor that the module keeps was already bad", "It holds {held}, and is no input of this call."),
    "made unseen": ("birth not seen", "A tensor used here already holds {held}. It was made where no tape reaches."),
    "state": ("{state} was already bad", _STATE),
    "checkpoint": ("{state} was already bad", _STATE + " It was so in {source}, under the key `{key}`.{other_keys}"),
    "cast overflow": (
        "a cast to {dtype} overflows",
        "`{name}` held {number}, which this cast of the module made infinite. It was still not finite at the fault.",
    ),
    "fast path": (
        "torch's fused inference path",
        "The same step is finite after `torch.backends.mha.set_fastpath_enabled(False)`, which makes the layer take "
        "the path that it takes in training.",
    ),
    "written state": ("{number} is written into {name}", "This line writes {number} into `{name}`."),
    "spike": ("the cause was not found", "The line shown is where the spike was noticed."),
    "not seen": ("birth not seen", "{survivor}"),
    "compiled only": ("only the compiled code shows it", "{survivor}"),
    "does not recur": ("it does not recur", "{survivor}"),
    "lost device": (
        "a device-side assert",
        "A kernel refused its input. That may be a NaN, or something else, such as an index out of range.",
    ),
}
# What reached torch, for a value that NumPy had warned about.
_FROM_NUMPY = {
    "input": "The input",
    "batch": "`{name}`",
    "learning rate": "The learning rate",
    "python number": "A number given to `{name}`",
}
_SYMBOLS = {"mul": " * ", "add": " + ", "sub": " - ", "div": " / "}


def summary_and_detail(diagnosis: Diagnosis) -> tuple[str, str]:
    blame, reason, upstream = diagnosis.blame, diagnosis.blame.reason, diagnosis.upstream
    if diagnosis.spike is not None:
        return spikes.summary_and_detail(diagnosis)
    if isinstance(reason, RaggedItems):
        return "items differ in shape", _ragged(reason)
    summary, detail = _worded(reason, blame) if isinstance(reason, Reason) else (reason.summary, reason.detail)
    if (flush := upstream.underflow) is not None:
        detail += f" It would be {number(flush.number)}, which rounds to 0 in {dtype_name(flush.dtype)}."
    if upstream.is_unwritten:
        detail += " The value comes from memory that was never written."
    if diagnosis.onset is not None:
        began = onsets.summary(diagnosis.onset, diagnosis.capture.clock)
        is_whole_story = diagnosis.cause in ("divergence", "overflow") or diagnosis.onset.is_from_rounding
        return began if is_whole_story else f"{began}; then {summary}", detail
    return summary, detail


def kernel_record(blame: Blame) -> KernelEvidence | None:
    return None if blame.kernel is None else kernel_evidence(blame.kernel, _operand_names(blame))


def _worded(reason: Reason, blame: Blame) -> tuple[str, str]:
    if reason.numpy_warning:
        when = ", for the first time in the run, on this step" if reason.is_first_warning else ""
        if reason.is_old_warning:
            when = ", earlier in the run. No other line has warned since training began"
        rest = ' was already {number} when it reached torch. NumPy warned "{numpy_warning}" here{when}.'
        return f"NumPy: {reason.numpy_warning}", fill(_FROM_NUMPY[reason.kind] + rest, reason, when=when)
    where = places(reason.bad, reason.total)
    first = "NaN" if math.isnan(reason.number) else "an infinity"
    survivor = f"Of the run's own tensors that still exist, this is the first to hold {first}{where}."
    state = f"state{reason.state_key} of {reason.name or 'a parameter'}" if reason.state_key else reason.name
    blanks = {
        "places": where,
        "held": number(reason.number) + where,
        "arithmetic": _SYMBOLS.get(reason.name, "").join(map(number, reason.operands)),
        "tensor": f"`{reason.name}`" if reason.name else "This tensor",
        "state": state or "a parameter",
        "subject": f"`{state}`" if state else "A parameter that no module owns",
        "key": re.sub(r'^\["([^"]*)"\]$', r"\1", reason.key) if reason.kind == "checkpoint" else reason.key,
        "source": fill("`{file}`", reason) if reason.file else "the state that was loaded here",
        "other_keys": f" So it is under {plural(reason.other_bad_keys, 'more key')}." if reason.other_bad_keys else "",
        "survivor": survivor if reason.bad else "The birth was not found.",
        "kernel": "" if blame.kernel is None else kernel_detail(blame.kernel, _operand_names(blame)),
    }
    summary, detail = REASONS[reason.kind]
    return fill(summary, reason, **blanks), fill(detail, reason, **blanks)


def _operand_names(blame: Blame) -> dict[int, str]:
    """The operands as the user wrote them, where the blamed line is the very call of a faulty Function."""
    function, *names = expressions.operand_names(blame.where.site, "apply") or [None]
    if function is None or not isinstance(blame.reason, Reason):
        return {}
    is_that_call = f"{function.strip('`').rpartition('.')[2]}.apply" == blame.reason.name
    return {position: name for position, name in enumerate(names) if name and is_that_call}


def _ragged(ragged: RaggedItems) -> str:
    def has(position: int) -> str:
        name = ragged.names[position] if ragged.names else None
        item = f"item {ragged.items[position]}" + (f" (`{name}`)" if name else "")
        return f"{item} has {shape_or_absence(ragged.shapes[position])}"

    usual = min(set(range(len(ragged.items))) - set(ragged.odd_positions))
    others = ", ".join(f"`{other}`" for other in ragged.other_fields[:3])
    detail = f"`{ragged.field}` cannot be stacked: {'; '.join(map(has, ragged.odd_positions[:4]))}, while {has(usual)}."
    return f"{detail} Also ragged: {others}." if others else detail
