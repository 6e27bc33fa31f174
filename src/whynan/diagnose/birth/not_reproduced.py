"""A fault that no replay repeated. The tensors of the run itself may still say something."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Literal

import torch

from whynan import kernels
from whynan.backend import torch_compat
from whynan.backend.tensors import has_nan, has_storage, is_bad, non_finite
from whynan.capture import calls
from whynan.capture.alarms import Alarm
from whynan.capture.capture import Capture
from whynan.capture.tape import Entry
from whynan.diagnose.diagnosis import Blame, at_line
from whynan.diagnose.facts import BlindSpot, Note, Reason
from whynan.replay.reproducer import Reproduction
from whynan.trace.graph import Op, Trace
from whynan.trace.probe import operands_of

_NATIVE_CALLS = 8


def blame(capture: Capture, reproduction: Reproduction | None) -> Blame:
    alarm, tape = capture.alarm, capture.alarm.tape
    if reproduction is not None and (found := _blame_native_code(reproduction.trace)) is not None:
        return found
    found = _first_bad_survivor(alarm)
    if reproduction is None or reproduction.errors or reproduction.severed or alarm.has_lost_weights:
        return found
    if reproduction.stale:
        return found  # It ran on another input than the step did.
    if capture.untaped:
        return found  # The replay lacks part of the step, so it is no sign of anything that it stayed finite.
    if (recurrent := next(filter(_draws_dropout_of_its_own, reproduction.trace.ops), None)) is not None:
        layer = "" if recurrent.where.module is None else type(recurrent.where.module).__name__
        return replace(found, exactness="inexact", blind_spots=(BlindSpot("cudnn dropout", layer),))
    modules = (module for root in tape.modules() for module in root.modules())
    is_compiled = bool(tape.compiled_calls) or any(map(torch_compat.is_compiled_module, modules))
    if reproduction.is_local_to_rank and not is_compiled:
        return replace(found, exactness="vanished")  # It may have come from another rank.
    kind: Literal["compiled only", "does not recur"] = "compiled only" if is_compiled else "does not recur"
    assert isinstance(found.reason, Reason)
    notes = [Note(kind)]
    if torch.backends.cudnn.benchmark and any(map(_is_convolution_on_a_card, reproduction.trace.ops)):
        # cuDNN keeps its choices for each thread, and a replay runs backward on another.
        notes.append(Note("cudnn searches"))
    return replace(found, reason=found.reason._replace(kind=kind), notes=tuple(notes), exactness="vanished")


def _is_convolution_on_a_card(op: Op) -> bool:
    return "convolution" in op.name and any(value.device.type == "cuda" for value in op.outputs)


def _first_bad_survivor(alarm: Alarm) -> Blame:
    """The first taped call whose result still exists and holds a NaN, or failing that an infinity."""
    tape = alarm.tape
    alive = tape.survivors()
    made = ((number, slot) for number in sorted(tape.results) for slot in tape.results_of(number))
    results = [(number, alive[slot]) for number, slot in made if slot in alive and slot not in tape.held]
    bad = [(number, t) for number, t in results if has_storage(t) and t.is_floating_point() and is_bad(t)]
    if not bad:
        return Blame(at_line(alarm.site, "unknown", alarm.step), "unknown", Reason("not seen"), exactness="none")
    number, tensor = min(bad, key=lambda pair: not has_nan(pair[1]))
    entry, mask, nans = Entry._make(tape.entries[number]), non_finite(tensor), int(tensor.isnan().sum())
    module = entry.function() if entry.kind == calls.MODULE else None
    reason = Reason("not seen", "", math.nan if nans else math.inf, nans or int(mask.sum()), mask.numel())
    where = at_line(entry.site, "forward", alarm.step)._replace(module=module)
    return Blame(where, "unknown", reason, original_mask=mask, exactness="none")


def _draws_dropout_of_its_own(op: Op) -> bool:
    return op.name in ("cudnn_rnn", "miopen_rnn") and bool(op.named["train"] and op.named["dropout"])


def _blame_native_code(trace: Trace) -> Blame | None:
    """A read out of bounds comes and goes with what lies there. Guard zones show it on any call."""
    suspects = {
        op.function: op
        for op in trace.ops
        if op.has_data and (op.is_native or not op.traits.is_builtin) and not op.traits.is_collective
    }
    for op in list(suspects.values())[:_NATIVE_CALLS]:
        kernel = kernels.judge_native(op.function, *operands_of(op))
        if kernel.verdict == "kernel":
            reason, notes = Reason("kernel", op.label), (Note("memory fault"),)
            return Blame(op.where, "kernel", reason, kernel=kernel, exactness="vanished", notes=notes)
    return None
