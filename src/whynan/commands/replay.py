"""`whynan replay`: reproduce an incident without the user's code or data."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from whynan.backend import environment
from whynan.errors import UsageError
from whynan.incident import store, strict_json
from whynan.incident.files import GIB, IncidentError
from whynan.records import Report
from whynan.support.excerpts import printable
from whynan.support.printout import Printout, columns

if TYPE_CHECKING:
    import torch

    from whynan.kernels.judgement import Judgement
    from whynan.portable.replay import Observation, Operator, Outcome, Run

_SCOPES = {
    "step": "The step, up to its symptom",
    "birth": "The step, up to the birth",
    "operator": "The birth's operator alone, on its recorded operands",
}
_VERDICTS = {
    "step": "the fault {}",
    "birth": "the birth {}; the rest of the step was not run",
    "operator": "the birth's operator {} on its recorded operands; the rest of the step was not run",
}
# By the verdict, and whether the fault came back.
_BLAMES = {
    ("maths", True): "it is the maths, which fails anywhere: ",
    ("kernel", False): "it is that machine's kernel: ",
    ("kernel", True): "it is the kernel, and this machine's is faulty too: ",
}
_WIDTH = 120


def replay_incident(
    folder: Path, given: Path | None, device: str | None, dtype: str | None, max_gib: float | None
) -> Printout:
    """`given` is the path that the user named, and `folder` the incident that it led to."""
    if max_gib is not None and not 0 < max_gib * GIB < math.inf:
        raise UsageError("--max-memory takes a positive number of GiB")
    report = store.read_report(folder)

    # Imported late, so that a mistyped path or a damaged report is refused without the wait for torch.
    from whynan.portable import codec, memory, reader, replay

    try:
        stored = reader.read(folder)
    except IncidentError as error:
        # An archive is unpacked into a temporary folder, whose name would mean nothing to the user.
        is_archive = given is not None and given.is_file() and folder != given.parent
        raise IncidentError(str(error).replace(str(folder), str(given if is_archive else folder))) from None
    if not stored.parts and not stored.unavailable:
        raise UsageError(" ".join((f"{folder} holds nothing to replay.", *stored.left_out)))
    outcome, judgement = replay.replay(
        stored,
        device=None if device is None else _device(device),
        dtype=None if dtype is None else codec.DTYPES[dtype],
        memory_limit=memory.LIMIT_BYTES if max_gib is None else int(max_gib * GIB),
        is_spike=report.spike is not None,
        verdict_there="unknown" if report.kernel is None else report.kernel.verdict,
    )
    # After the replay, since a card is described only once it is in use.
    recorded = report.environment
    differences = environment.differences(recorded, environment.beside(recorded)) if recorded else []
    first = next((run.first_disagreement for run in outcome.runs if run.first_disagreement), None)
    rows = [{"key": key, "recorded": there, "here": here} for key, there, here in differences]
    document = asdict(outcome) | {"first_disagreement": first, "environment_differences": rows}
    lines = [*_answer(outcome, judgement, report, dtype), *_runs(outcome), ""]
    lines += _environments(report, differences, is_unexplained=not outcome.reproduced and dtype is None)
    return Printout(lines, strict_json.plain(document), outcome.reproduced)


def _device(name: str) -> torch.device:
    import torch

    from whynan.portable.retarget import is_present

    try:
        device = torch.device(name)
    except RuntimeError:
        raise UsageError(f"{name!r} is not a device; try cpu or cuda:0") from None
    if not is_present(device):
        raise UsageError(f"this machine has no device {name} to replay on")
    return device


def _answer(outcome: Outcome, judgement: Judgement | None, report: Report, dtype: str | None) -> Iterator[str]:
    """The first line, and what it rests on."""
    here = "here" + (f" in {dtype}" if dtype else "")
    if outcome.scope is None:
        yield "whynan: the stored step could not be run here, which says nothing about the fault"
        return
    if outcome.reproduced and not outcome.ran_birth:
        yield f"whynan: the stored bad value gives the same symptom {here}"
        maker = printable(report.birth.op or "What made that value")
        yield f"{maker} is not part of the incident and was not run, so this cannot tell whether it has been mended."
        return
    verb = "reproduces" if outcome.reproduced else "does not reproduce"
    blame = _BLAMES.get((outcome.verdict, outcome.reproduced), "")
    yield f"whynan: {blame}" + _VERDICTS[outcome.scope].format(f"{verb} {here}")

    last, there = outcome.runs[-1], report.kernel
    if judgement is not None:
        from whynan.describe.kernel import kernel_evidence

        yield from _wrapped(f"On this machine: {_continued(kernel_evidence(judgement, {}).reason)}")
    elif outcome.verdict == "kernel" and last.birth is not None:
        yield from _wrapped(f"On this machine: on the same operands, in the same dtype, {_observed(last.birth)}.")
    elif last.reproduced and not outcome.reproduced:
        yield "The birth's operator fails here too on its recorded operands, but this machine computes other operands."
    if there is not None and there.reason and (outcome.verdict != "maths" or there.verdict != "maths"):
        yield from _wrapped(f"On that machine: {_continued(printable(there.reason, 500))}")


def _continued(sentence: str) -> str:
    return sentence[:1].lower() + sentence[1:]


def _runs(outcome: Outcome) -> Iterator[str]:
    for run in outcome.runs:
        yield ""
        yield from _run_lines(run)
    if notes := dict.fromkeys((*outcome.notes, *(note for run in outcome.runs for note in run.notes))):
        yield ""
        yield from notes


def _environments(report: Report, differences: list[tuple[str, str, str]], is_unexplained: bool) -> Iterator[str]:
    if not report.environment:
        yield "The incident does not record its environment."
        return
    if not differences:
        yield "The two environments agree in everything that was recorded."
        if is_unexplained:
            yield "What is left is the hardware's state, or something that the script loads or sets, such as a library."
        return
    yield "How the environments differ (recorded -> here)"
    rows = [[printable(cell, 80) for cell in row] for row in differences]
    yield from columns(((key, f"{there} -> {here}") for key, there, here in rows if here != environment.ABSENT), "  ")
    # A machine with no card, or without the project's libraries, lacks dozens.
    if lacking := [f"{key}={there}" for key, there, here in rows if here == environment.ABSENT]:
        yield from _wrapped(f"Only in the recording: {', '.join(lacking)}", "  ")


def _wrapped(text: str, indent: str = "") -> list[str]:
    return textwrap.wrap(text, _WIDTH, initial_indent=indent, subsequent_indent=f"{indent}  ", break_on_hyphens=False)


def _run_lines(run: Run) -> Iterator[str]:
    yield f"{_SCOPES[run.scope]}: {run.operators} operator{'s' * (run.operators != 1)} on {', '.join(run.devices)}"
    if run.portable_forms:
        names = ", ".join(name.split(".")[1] for name in run.portable_forms)
        label = "  in portable form    "
        yield from textwrap.wrap(names, _WIDTH, initial_indent=label, subsequent_indent=" " * len(label))
    if first := run.first_disagreement:
        yield f"  first disagreement  {_name(first)}, operator {first.index + 1} of {run.operators}"
        yield f"                      recorded: {first.recorded}"
        yield f"                      here:     {first.here}"
    elif run.operators and run.stopped_at is None:
        yield "  no output's range differs from the recording"
    if run.birth:
        yield f"  birth               {_observed(run.birth)}"
    if run.symptom:
        yield f"  symptom             {_observed(run.symptom)}"
    if run.stopped_at:
        yield f"  could not run       {_name(run.stopped_at)}: {run.stopped_at.error}"


def _name(operator: Operator) -> str:
    return f"{operator.op} ({operator.label})" if operator.label else operator.op


def _observed(seen: Observation) -> str:
    source = _name(seen.after) if seen.after else "the stored input"
    value = "NaN" if math.isnan(seen.value) else f"{seen.value:.6g}"
    return f"{source} gives {value}" + (f" at {list(seen.element)}" if seen.element else "")
