"""A report as Markdown, to paste into a bug report.

Any string in a report may be untrusted, so each goes through `_prose`, `_code` or `_fenced` and stays text: no
link, image, HTML, heading or mention comes out of it.
"""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from whynan.records import Batch, Birth, Fix, KernelEvidence, Place, Precision, Report, Stop
from whynan.report import outline
from whynan.support.excerpts import printable

_MAX_CHARACTERS = 2000
_MAX_ITEMS = 30
_MAX_CODE_LINES = 60
_WIDTH = 100

# The keys of an environment that are asked for first, and what goes before each value.
_MACHINE = {
    "device": "", "ranks": "ranks ", "torch": "torch ", "cuda": "CUDA ", "rocm": "ROCm ", "cudnn": "cuDNN ",
    "driver": "driver ", "python": "Python ", "system": "",
}  # fmt: skip
_ARRIVED_BAD = ("bad-input", "bad-state", "ragged-batch")

# A span that the sentence marks as code, or a word that GitHub turns into a link or a mention even when it is escaped.
_CODE_IN_PROSE = re.compile(r"(?<!`)`([^`]+)`(?!`)|(?<![^\s`])([^\s`]*(?:@|://|www\.|#\d)[^\s`]*)", re.IGNORECASE)
# Markup anywhere, then what is markup only at the start of a line, then underscores other than inside a word.
_MARKUP = re.compile(r"[\\`*\[\]<>&|~#$]|^[-+=]|(?<![^\W_])_|_(?![^\W_])")
_LIST_NUMBER = re.compile(r"^(\d+)([.)])(?= |$)")


class Attachments(NamedTuple):
    """The files that go with a summary, by name."""

    archive: str
    can_be_replayed: bool
    script: str = ""
    # What the script's first line says.
    script_heading: str = ""


def render(report: Report, attached: Attachments | None = None) -> str:
    return "\n\n".join(block for block in _blocks(report, attached) if block) + "\n"


def _blocks(report: Report, attached: Attachments | None) -> Iterator[str]:
    yield f"## whynan: {_prose(outline.headline(report))}"
    yield from _birth(report.birth)
    yield _prose(report.detail)
    yield _bullets([*_first_questions(report, attached), *_facts(report)])
    bodies: dict[outline.Section, str] = {
        "onset": _bullets(map(_prose, report.onset.findings)) if report.onset else "",
        "experiments": _bullets(map(_prose, report.spike.experiments)) if report.spike else "",
        "notes": _bullets(map(_prose, report.notes)),
        "trail": _bullets(map(_stop, report.trail)),
        "spread": _bullets(map(_stop, report.spread)),
        "changes": _bullets(map(_prose, report.changes)),
        "batch": _bullets(_batch(report.batch)) if report.batch else "",
        "kernel": _bullets(_kernel(report.kernel)) if report.kernel else "",
        "fixes": _bullets(map(_fix, report.fixes)),
        # Its paths mean nothing to whoever reads a bug report.
        "resume": "",
        "unseen": _bullets(map(_prose, report.unseen)),
        "environment": _environment(report),
    }
    yield from (f"### {title}\n\n{bodies[name]}" for name, title in outline.TITLES.items() if bodies[name])


def _birth(birth: Birth) -> Iterator[str]:
    where = [_place(birth)] if birth.file else []
    if birth.module is not None:
        owner = f"in {_code(birth.module)}" if birth.module else "in the root module"
        where.append(owner + (f" ({_code(birth.module_type)})" if birth.module_type else ""))
    if where:
        yield f"Born at {' '.join(where)}:" if birth.file else f"Born {where[0]}."
    if birth.source.strip():
        before, inside, after = outline.split_source(birth)
        carets = [" " * len(before) + "^" * len(inside)] if inside else []
        yield _fenced([before + inside + after, *carets])


def _first_questions(report: Report, attached: Attachments | None) -> Iterator[str]:
    """What a maintainer would otherwise have to ask."""
    birth, facts = report.birth, report.environment
    yield f"Maths or kernel: {_maths_or_kernel(report)}"
    if known := [key for key in _MACHINE if facts.get(key, "none") != "none"]:
        yield f"Machine: {', '.join(_MACHINE[key] + _code(facts[key]) for key in known)}"
    if report.precision is not None:
        yield f"Precision: {_precision(report.precision)}"
    if birth.op:
        dtype, device = birth.dtype and f" in {_code(birth.dtype)}", birth.device and f" on {_code(birth.device)}"
        yield f"Operator: {_code(birth.op)}{dtype or ''}{device or ''}"
    if birth.operands:
        operands = [_code(f"{name}: {text}") for name, text in birth.operands.items()]
        yield f"Operands: {', '.join(_first_few(operands))}"
    if attached is not None:
        yield f"To replay: {_how_to_replay(attached, facts.get('whynan'))}"
    if attached is not None and attached.script:
        yield f"With torch alone: {_code(f'python {attached.script}')}. {_prose(attached.script_heading)}"


def _maths_or_kernel(report: Report) -> str:
    verdict = None if report.kernel is None else report.kernel.verdict
    if verdict == "kernel" or report.cause == "kernel":
        return "the kernel. It may not fail on another device, or with other versions."
    if verdict == "maths":
        return "the maths. Experiments on the operator found no fault of its kernel."
    if report.cause == "inf-arithmetic":
        return "the maths. The operator was handed an infinity, for which it has no finite answer."
    if report.cause in _ARRIVED_BAD:
        return "neither. The step was given data or state that it could not use."
    return "not settled in the run." if verdict else "not tested in the run."


def _precision(precision: Precision) -> str:
    parts = [f"autocast to {_code(', '.join(precision.autocast))}" if precision.autocast else "no autocast"]
    if precision.weights:
        parts.append(f"weights in {_code(', '.join(precision.weights))}")
    if precision.loss_scale is not None:
        parts.append(f"loss scale {precision.loss_scale:g}")
    return ", ".join(parts)


def _how_to_replay(attached: Attachments, version: str | None) -> str:
    if not attached.can_be_replayed:
        return f"not possible, since {_code(attached.archive)} holds no tensors."
    needs = f"It needs whynan{f' {_code(version)} or newer' if version else ''}, and none of the code or data."
    return f"{_code(f'whynan replay {attached.archive}')}. {needs} Without a GPU it uses the CPU."


def _environment(report: Report) -> str:
    packages = set(report.packages)
    lines = [f"{key}: {value}" for key, value in report.environment.items() if key not in packages]
    versions = " ".join(f"{key}=={value}" for key, value in report.environment.items() if key in packages)
    if versions:
        lines += ["", "imported packages:", *textwrap.wrap(versions, _WIDTH, break_on_hyphens=False)]
    return _fenced(lines) if lines else ""


def _facts(report: Report) -> Iterator[str]:
    birth = report.birth
    yield f"Cause: {_code(report.cause)}"
    if birth.node:
        yield f"Autograd node: {_code(birth.node)}"
    if birth.library:
        yield f"Library line: {_place(birth.library)}"
    if report.symptom.text:
        yield f"Symptom, at step {outline.symptom_step(report)}: {_prose(report.symptom.text)}"
    if report.loss_term:
        yield f"Loss term: {_place(report.loss_term)} {_code(report.loss_term.expression)}"
    if report.samples:
        samples = [
            f"{sample.position}"
            + ("" if sample.dataset_index is None else f" (dataset item {_code(str(sample.dataset_index))})")
            for sample in report.samples
        ]
        yield f"Samples of the batch: {', '.join(_first_few(samples))}"
    yield from map(_prose, outline.sample_contents(report))
    if report.pattern and report.pattern.words:
        pattern = report.pattern
        yield f"Bad elements: {pattern.bad} in {_code(str(list(pattern.shape)))}; {_prose(pattern.words)}"
    if report.rank:
        yield f"Rank: {report.rank}"
    if report.occurrences > 1:
        yield f"Seen {report.occurrences} times"
    yield from outline.status(report)


def _place(place: Place) -> str:
    return _code(outline.location(place))


def _stop(stop: Stop) -> str:
    shown = outline.shown_place(stop)
    head = " ".join(filter(None, (_place(shown), _code(shown.expression or shown.source))))
    return f"{head}: {_prose(stop.seen)}" if stop.seen else head


def _batch(batch: Batch) -> Iterator[str]:
    if batch.size is not None:
        yield f"Size {batch.size}" + (", the loader's default" if batch.default_batch_size else "")
    for field in batch.fields:
        words = [_code(f"{field.dtype} {list(field.shape)}")]
        if field.finite_range:
            words.append("from {:.4g} to {:.4g}".format(*field.finite_range))
        if field.non_finite:
            words.append(f"{field.non_finite} not finite")
        yield f"{_code(field.name)}: {', '.join(words)}"


def _kernel(evidence: KernelEvidence) -> Iterator[str]:
    yield f"Verdict: {_prose(evidence.verdict)}. {_prose(evidence.reason)}"
    yield from map(_prose, evidence.memory_faults)
    yield from (f"{_prose(experiment.name)}: {_prose(experiment.outcome)}" for experiment in evidence.experiments)


def _fix(fix: Fix) -> str:
    label = outline.fix_label(fix)
    # Its text was not run, but to call it "not tried" would hide the one thing that was seen.
    label = "helped" if fix.helped and label == "not tried" else label
    text = f"{_prose(label)}: {(_code if fix.is_expression else _prose)(fix.summary)}"
    code = outline.fix_code(fix).splitlines()
    if len(code) == 1:
        text += f" {_code(code[0])}"
    if remark := outline.fix_remark(fix):
        text += f" ({_prose(remark)})"
    return f"{text}\n{textwrap.indent(_fenced(code[:_MAX_CODE_LINES]), '  ', lambda _: True)}" if code[1:] else text


def _bullets(items: Iterable[str]) -> str:
    return "\n".join(f"- {item}" for item in _first_few([item for item in items if item]))


def _first_few(items: list[str]) -> list[str]:
    more = len(items) - _MAX_ITEMS
    return [*items[:_MAX_ITEMS], f"and {more} more"] if more > 0 else items


def _one_line(text: str) -> str:
    return printable(text, _MAX_CHARACTERS, replacement=" ")


def _fence_for(text: str, shortest: int) -> str:
    return "`" * max([shortest, *(len(run) + 1 for run in re.findall("`+", text))])


def _code(text: str) -> str:
    line = _one_line(text).strip()
    fence, padding = _fence_for(line, 1), " " * ("`" in line)
    return line and f"{fence}{padding}{line}{padding}{fence}"


def _fenced(lines: Iterable[str]) -> str:
    body = "\n".join(map(_one_line, lines))
    fence = _fence_for(body, 3)
    return f"{fence}text\n{body}\n{fence}"


def _prose(text: str) -> str:
    line = _one_line(text).strip()
    written, position = "", 0
    for span in _CODE_IN_PROSE.finditer(line):
        written += _escaped(line[position : span.start()])
        # Backticks that touch would be read as one longer fence.
        written += " " * written.endswith("`") + _code(span[1] or span[2])
        position = span.end()
    return _LIST_NUMBER.sub(r"\1\\\2", (written + _escaped(line[position:])).strip())


def _escaped(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", text)
