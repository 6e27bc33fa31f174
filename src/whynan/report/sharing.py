"""What of a report may be shown to others: never a secret, and if so asked nothing that came from the data."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Callable
from pathlib import PurePath
from typing import Any

from whynan.records import (
    Batch,
    BatchField,
    Birth,
    Fix,
    KernelEvidence,
    Place,
    Report,
    Resume,
    Sample,
    Stop,
    SymptomRecord,
)
from whynan.report.causes import CAUSES
from whynan.support import secrets

# The fields that quote the user's code.
_CODE_FIELDS = ("source", "expression", "example", "diff", "old", "new", "dataset")
# A shorter secret is masked only where it was recognised, since it may well be an ordinary word too.
_SHORTEST_SOUGHT = 6

# Text that says how to compute, and names nothing: a device, a dtype, a mode or an einsum's axes.
_SETTING = re.compile(
    r"cpu|mps|cuda(:\d)?|[-+]?inf|nan|mean|sum|none|batchmean|fro|b?float(16|32|64)|(bf|fp)16|(bf)?(16|32)-(mixed|true)"
    r"|(bi|tri)?linear|nearest|bicubic|reflect|replicate|constant|circular|zeros|same|valid|[a-z., ]+->[a-z. ]*"
)
# A string may run on past the line's end.
_STRING_OR_COMMENT = re.compile(r"([\"'])((?:\\.|(?!\1).)*)(\1|$)|#.*", re.MULTILINE)
_LONG_QUOTES = re.compile(r"\"\"\"|'''|\\\n")
_ROW_OF_NUMBERS = re.compile(r"(?:[-+]?\d[\d_]*\.\d*(?:e[-+]?\d+)?,\s*){3,}[-+]?\d[\w.]*")
_PLAIN_SUMMARIES = re.compile(
    r"0 / 0|b?float(16|32|64)|cast to bfloat16 and not to float16|no communication hook"
    r"|(autocast|cuDNN|MIOpen|oneDNN|(flash|memory-efficient|cuDNN's) attention) off"
    r"|b?float(16|32): (Trainer|Fabric)\(precision=\"(32-true|bf16-mixed)\"\)"
)
# The folders of a path that starts at a root, a drive, a home or a parent.
_OUTER_FOLDERS = re.compile(r"(?<![\w.)\]/\\])(?:~|\.\.|[A-Za-z]:)?[/\\]+(?:[\w.@+=-]+[/\\]+)+")
# A shorter name of an item, such as "12", would be found in every figure.
_SHORTEST_NAME = 3
# An item that happens to be called the same does not make these private.
_NAMES_OF_CODE = ("op", "dtype", "module", "module_type", "cause", "verdict", "environment", "packages", "operands")
_WHAT_WAS_LEFT_OUT = (
    "Values, keys, texts and file names of the data were left out, with every sentence that may hold one."
)


def without_secrets(report: Report) -> Report:
    """A secret is recognised in the line that holds it, and then masked in every sentence that repeats it."""
    found: set[str] = set()

    def collect(field: str, text: str) -> str:
        found.update(secrets.found_in(text, is_code=field in _CODE_FIELDS))
        return text

    def mask(field: str, text: str) -> str:
        # Columns count in a source line.
        keeps_length = field == "source"
        if field in _CODE_FIELDS:
            text = secrets.masked(text, keeps_length)
        for secret in sorted(found, key=len, reverse=True):
            if len(secret) >= _SHORTEST_SOUGHT:
                text = text.replace(secret, "*" * len(secret) if keeps_length else secrets.MASK)
        return text

    _with_texts(report, collect)
    return _with_texts(report, mask) if found else report


def for_export(report: Report) -> Report:
    """An edit that had to be masked would write the mask into a file, so it goes."""
    masked = without_secrets(report)
    fixes = tuple(
        new if (new.edits, new.arguments) == (old.edits, old.arguments) else _without_patch(new)
        for old, new in zip(report.fixes, masked.fixes, strict=True)
    )
    # The saved state stays behind, and its paths are this machine's.
    return dataclasses.replace(masked, fixes=fixes, resume=Resume())


def _without_patch(fix: Fix) -> Fix:
    return dataclasses.replace(fix, edits=(), arguments=(), diff=None)


def for_pasting(report: Report) -> Report:
    """A summary is read by anyone, where an archive may be sent to one person. It keeps the figures that explain the
    fault, and loses what names a person or a record: an item's name, key, text and files, and every outer folder."""
    names = {name for sample in report.samples for name in _names_of(sample)}
    names |= {item for fix in report.fixes for item in fix.items if not item.isdigit()}
    # A string key is quoted in sentences with or without its quotes, and a file with or without its folder.
    names |= {PurePath(name).name for name in names}
    sought = sorted((name for name in names if len(name) >= _SHORTEST_NAME), key=len, reverse=True)
    named = re.compile("|".join(rf"(?<![\w.]){re.escape(name)}(?!\w)" for name in sought) or "(?!)")

    def hide(field: str, text: str) -> str:
        if field == "file":
            return _bare_path(text)
        if field in _CODE_FIELDS:
            # Only in its strings and comments, and at the same length, since columns count in it.
            return _STRING_OR_COMMENT.sub(lambda found: _OUTER_FOLDERS.sub(_stars, named.sub(_stars, found[0])), text)
        return text if field in _NAMES_OF_CODE else _OUTER_FOLDERS.sub("", named.sub(secrets.MASK, text))

    samples = tuple(
        Sample(position=each.position, dataset_index=each.dataset_index if type(each.dataset_index) is int else None)
        for each in report.samples
    )
    hidden: Report = _with_texts(dataclasses.replace(report, samples=samples), hide)
    return hidden


def _names_of(sample: Sample) -> list[str]:
    known_by = sample.name, sample.dataset_index, sample.token, *sample.files, *sample.fields.values()
    return [name for name in known_by if isinstance(name, str)]


def without_data(report: Report) -> Report:
    """Built anew from what is known to be safe, so that a field which is added later stays out."""
    cause = CAUSES.get(report.cause)
    summary = report.summary if _PLAIN_SUMMARIES.fullmatch(report.summary) else "" if cause is None else cause.title
    birth, symptom = report.birth, report.symptom
    return Report(
        step=report.step,
        iteration=report.iteration,
        counts_from_resume=report.counts_from_resume,
        stage=report.stage,
        rank=report.rank,
        phase=report.phase,
        cause=report.cause,
        value=report.value,
        summary=summary[:1].lower() + summary[1:],
        birth=Birth(
            **_bare_place(birth),
            module=birth.module,
            module_type=birth.module_type,
            op=birth.op,
            dtype=birth.dtype,
            node=birth.node,
            library=_place_or_none(birth.library),
            device=birth.device,
            operands=birth.operands,
        ),
        symptom=SymptomRecord(kind=symptom.kind, step=symptom.step, iteration=symptom.iteration),
        notes=(_WHAT_WAS_LEFT_OUT,),
        trail=tuple(_bare_stop(stop) for stop in report.trail if not stop.is_choice),
        spread=tuple(map(_bare_stop, report.spread)),
        loss_term=_place_or_none(report.loss_term),
        samples=tuple(Sample(position=sample.position) for sample in report.samples),
        batch=None if report.batch is None else _bare_batch(report.batch),
        history=report.history,
        fixes=tuple(map(_bare_fix, report.fixes)),
        kernel=None if report.kernel is None else KernelEvidence(verdict=report.kernel.verdict),
        pattern=None if report.pattern is None else dataclasses.replace(report.pattern, tensor=""),
        replay=report.replay,
        weights=report.weights,
        occurrences=report.occurrences,
        environment=report.environment,
        packages=report.packages,
        precision=report.precision,
    )


def _bare_place(place: Place) -> dict[str, Any]:
    return {
        "file": _bare_path(place.file),
        "line": place.line,
        "function": place.function,
        "source": _bare_code(place.source),
        "column": place.column,
        "end_column": place.end_column,
        "expression": _bare_code(place.expression),
    }


def _place_or_none(place: Place | None) -> Place | None:
    return None if place is None else Place(**_bare_place(place))


def _bare_stop(stop: Stop) -> Stop:
    place, library = _bare_place(stop), _place_or_none(stop.library)
    if not stop.op:
        # Plain Python made the value there, and may spell it out.
        place |= {field: re.sub(r"(?<![\w.])\d[\w.]*", _stars, place[field]) for field in ("source", "expression")}
    place |= {"module": stop.module, "module_type": stop.module_type}
    return Stop(**place, seen=stop.op or "", op=stop.op, role=stop.role, library=library)


def _stars(found: re.Match[str]) -> str:
    return "*" * len(found[0])


def _bare_batch(batch: Batch) -> Batch:
    fields = tuple(
        BatchField(name=f"field {number}", shape=each.shape, dtype=each.dtype, non_finite=each.non_finite)
        for number, each in enumerate(batch.fields)
    )
    loader = _place_or_none(batch.loader)
    return Batch(size=batch.size, fields=fields, loader=loader, default_batch_size=batch.default_batch_size)


def _bare_fix(fix: Fix) -> Fix:
    if fix.is_expression:
        summary = f"`{_bare_code(fix.summary)}`"
    elif _PLAIN_SUMMARIES.fullmatch(fix.summary):
        summary = fix.summary
    else:
        summary = "a change"
    if places := dict.fromkeys(f"{_bare_path(edit.file)}:{edit.line}" for edit in fix.edits):
        summary += f" at {', '.join(places)}"
    return Fix(
        summary=summary,
        helped=fix.helped,
        verified=fix.verified,
        outcome=fix.outcome,
        effect=fix.effect,
        is_harmful=fix.is_harmful,
    )


def _bare_path(file: str) -> str:
    """Only a file outside the job's folder has a path that could begin with a home folder."""
    return PurePath(file).name if os.path.isabs(file) or file.startswith(os.pardir) else file


def _bare_code(code: str) -> str:
    """Of the same length, less any comment. A string may be a key or a file name, and a row of numbers a record."""

    if _LONG_QUOTES.search(code):
        # The text may begin inside such a string, and then nothing tells code from data.
        return re.sub(r"\S", "*", code)

    def blank(found: re.Match[str]) -> str:
        if found[1] is None:
            return ""
        return found[0] if _SETTING.fullmatch(found[2]) else f"{found[1]}{'*' * len(found[2])}{found[3]}"

    return _ROW_OF_NUMBERS.sub(_stars, _STRING_OR_COMMENT.sub(blank, code)).rstrip()


def _with_texts(value: Any, change: Callable[[str, str], str], field: str = "") -> Any:
    """A copy in which `change` was given each string, with the name of its field."""
    if isinstance(value, str):
        return change(field, value)
    if isinstance(value, tuple):
        return tuple(_with_texts(item, change, field) for item in value)
    if isinstance(value, dict):
        return {key: _with_texts(item, change, field) for key, item in value.items()}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = (each.name for each in dataclasses.fields(value))
        return dataclasses.replace(value, **{name: _with_texts(getattr(value, name), change, name) for name in names})
    return value
