"""What a report says and in which order. The screen, Markdown and the page only decide how it looks."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Literal

from whynan.incident.store import shown_path
from whynan.records import Batch, Fix, Place, Report, Stop
from whynan.support.excerpts import printable
from whynan.support.loss_range import ROUNDING
from whynan.support.numbers import number, plural
from whynan.support.sites import TORCH_LIBRARIES

Section = Literal[
    "onset",
    "experiments",
    "notes",
    "trail",
    "spread",
    "changes",
    "batch",
    "kernel",
    "fixes",
    "resume",
    "unseen",
    "environment",
]

TITLES: dict[Section, str] = {
    "onset": "Where it began",
    "experiments": "The batch or the weights",
    "notes": "Notes",
    "trail": "Where the value came from",
    "spread": "Where it went",
    "changes": "What changed",
    "batch": "The batch",
    "kernel": "Kernel or maths",
    "fixes": "Fixes",
    "resume": "How to go on",
    "unseen": "Not seen",
    "environment": "Environment",
}
SCREEN_TITLES: dict[Section, str] = TITLES | {"trail": "Where it came from", "unseen": "Could not see"}
# Markdown has every section, in the order of `TITLES`. On the screen fixes come after these: they take time to try.
SCREEN_ORDER: tuple[Section, ...] = ("experiments", "trail", "spread", "kernel", "changes", "batch", "unseen")
# The page's sections in order, by the name of their template: the title, and the word in the navigation bar.
PAGE_SECTIONS = {
    "path": ("The path of the value", "Path"),
    "fixes": (TITLES["fixes"], "Fixes"),
    "resume": (TITLES["resume"], "Go on"),
    "shares": ("Shares of the spike", "Shares"),
    "kernel": ("Maths or kernel", "Kernel"),
    "batch": (TITLES["batch"], "Batch"),
    "pattern": ("The bad elements", "Bad elements"),
    "history": ("The steps before", "History"),
    "peaks": ("Half precision", "Half precision"),
    "unseen": ("What was not seen", "Not seen"),
    "cause": ("About this cause", "Cause"),
    "environment": (TITLES["environment"], "Environment"),
}

_PHASES = {
    "forward": "in the forward pass",
    "backward": "in the backward pass",
    "optimizer": "in the update",
    "data": "in the data",
}
_REPLAYS = {
    "exact": "The replay was exact.",
    "inexact": "The replay differed from the run, so its numbers may too.",
    "vanished": "The fault did not recur in the replay.",
}
_WEIGHTS = {
    "intact": "Weights are intact.",
    "restored": "The weights had changed and were put back.",
    "overwritten": "Weights were overwritten, and could not be put back.",
    "non-finite": "Some parameters or buffers are not finite.",
    "diverged": "The weights are finite, but training has spoiled them.",
}
_EFFECTS = {"cures": "cures the fault", "guards": "guards the degenerate case", "hides": "hides the cause"}
_LISTED_SAMPLES, _DESCRIBED_SAMPLES, _QUOTED_CHARACTERS, _LISTED_PLACES = 6, 2, 100, 3
_NAMED_SAMPLES = 3
_ON_AN_INCIDENT = re.compile(r"(?<=`)whynan (?:rerun|fix|show|replay|export)(?: --[a-z]+)*(?=`)")


def naming_incident(report: Report, incident: str | None) -> Report:
    """With `incident` added to each command in its advice, which would otherwise act on the newest."""
    if incident is None:
        return report

    def named(sentence: str) -> str:
        return _ON_AN_INCIDENT.sub(lambda command: f"{command[0]} {incident}", sentence)

    fixes = tuple(replace(fix, remark=named(fix.remark)) for fix in report.fixes)
    return replace(report, unseen=tuple(map(named, report.unseen)), notes=tuple(map(named, report.notes)), fixes=fixes)


def headline(report: Report) -> str:
    """One line that stands alone."""
    when = _when(report)
    if report.rank or report.environment.get("ranks", "1") != "1":
        when += f" on rank {report.rank}"
    if report.cause == "ragged-batch":
        return f"{when} could not make a batch: {report.summary}"
    if report.symptom.kind == "device":
        return f"{when} died of {report.summary}"
    if report.value == "spike":
        return f"{when} spiked: {report.summary}"
    words = (when, f"went {report.value}", _PHASES.get(report.phase, ""))
    return " ".join(filter(None, words)) + (f": {report.summary}" if report.summary else "")


def _when(report: Report) -> str:
    count = headline_step(report)
    if report.value == "spike":
        return f"step {count}"
    if report.stage == "inference":
        return "inference" if report.iteration is None else f"batch {count} of inference"
    if report.stage == "evaluation":
        return f"evaluation after {plural(count, 'step')}" if count else "evaluation before training"
    if report.stage == "setup" or (report.stage is None and report.phase == "setup"):
        return "set-up"
    return f"step {count}" + (" after the resume" if report.counts_from_resume else "")


def headline_step(report: Report) -> int:
    """When the value was born, or when a spike showed."""
    if report.value == "spike" and report.onset is not None:
        return symptom_step(report)
    return report.step if report.iteration is None else report.iteration


def root_cause(report: Report) -> str:
    """The cause whose cures apply. Where the headline blames the updates, the failing operator is only their end."""
    blames_updates = report.onset is not None and report.onset.reason != "coarse moment" and report.spike is None
    return "divergence" if blames_updates else report.cause


def iteration_at(report: Report, step: int) -> int:
    """A step of the run, by the count that the headline uses. Past the fault, the count goes on at its latest pace."""
    counted = [(each.step, each.iteration) for each in report.history if each.iteration is not None]
    if step == report.symptom.step or not counted:
        return step - report.symptom.step + symptom_step(report)
    known, iteration = min(counted, key=lambda pair: abs(pair[0] - step))
    (first, at_first), (last, at_last) = counted[-2:][0], counted[-1]
    return iteration + round((step - known) * ((at_last - at_first) / (last - first) if last != first else 1))


def symptom_step(report: Report) -> int:
    """When the fault showed, by the count that the headline uses."""
    return report.symptom.step if report.symptom.iteration is None else report.symptom.iteration


def module_label(name: str | None, kind: str | None = None, quote: str = "`") -> str:
    """A Sequential numbers its children, and a bare number would not read as a name. The root has only its kind."""
    if not name:
        return kind or ""
    named = f"{'layer ' if name[0].isdigit() else ''}{quote}{name}{quote}"
    return f"{named} ({kind})" if kind else named


def shown_place(stop: Stop) -> Place:
    """What was seen inside a library is about the library's line, and not about the user's call of it."""
    return stop.library or stop


def is_library_line(place: Place) -> bool:
    """False for the inside of one of torch's layers, which says nothing that the user's own line does not."""
    package, _, rest = place.file.partition(os.sep)
    return package != "torch" or rest.startswith(TORCH_LIBRARIES)


def in_one_line(report: Report) -> str:
    """The fallback for when the full screen cannot be drawn."""
    place = f", at {report.birth.file}:{report.birth.line}" if report.birth.file else ""
    return printable(f"{headline(report)}{place}. {report.detail}".rstrip(), 1000)


def split_source(place: Place) -> tuple[str, str, str]:
    """The source line without its indent: before, inside and after the span. Without a span, all of it is before."""
    source = place.source.rstrip()
    indent = len(source) - len(source.lstrip())
    start, end = max(place.column, indent), min(place.end_column, len(source))
    return (source[indent:start], source[start:end], source[end:]) if start < end else (source[indent:], "", "")


def samples(report: Report) -> str:
    shown, size = report.samples[:_LISTED_SAMPLES], None if report.batch is None else report.batch.size
    if not shown:
        return ""
    if len(report.samples) == size != 1:
        return "Every sample of the batch."
    if size and len(report.samples) > max(_LISTED_SAMPLES, size / 4):
        # With so many, it is no single item that has to be looked at.
        return f"It is so for {len(report.samples)} of the batch's {size} samples."
    more = f" and {len(report.samples) - len(shown)} more" if len(report.samples) > len(shown) else ""
    ending = "s" if len(report.samples) > 1 else ""
    text = f"Sample{ending} {', '.join(str(sample.position) for sample in shown)}{more} of the batch"
    if all(sample.dataset_index is not None for sample in shown):
        text += f", dataset item{ending} {', '.join(str(sample.dataset_index) for sample in shown)}"
        dataset = None if report.batch is None else report.batch.dataset
        if dataset not in (None, "dataset") and all(sample.index_in_split is None for sample in shown):
            text += f" of `{dataset}`"
    names = [_quoted(sample.name) for sample in shown[:_NAMED_SAMPLES] if sample.name]
    return text + (f": {', '.join(names)}{' and others' if shown[_NAMED_SAMPLES:] else ''}." if names else ".")


def sample_contents(report: Report) -> list[str]:
    """What is odd about the data, and then what else each sample is known by."""
    lines = [report.batch.oddity] if report.batch is not None and report.batch.oddity else []
    name = None if report.batch is None else report.batch.dataset
    split = f"`{name}`" if name else "the evaluation split" if report.stage == "evaluation" else "its split"
    for sample in report.samples[:_DESCRIBED_SAMPLES]:
        files = [file for file in sample.files if not (sample.name and file.endswith(sample.name))]
        parts = [] if sample.index_in_split is None else [f"item {sample.index_in_split} of {split}"]
        parts += [] if sample.token is None else [f"looks up the bad row {_quoted(sample.token)}"]
        parts += [f"{_quoted(key)} is {_quoted(text)}" for key, text in sample.fields.items() if text != sample.name]
        parts += [f"read from {', '.join(map(_quoted, files))}"] if files else []
        which = f"Sample {sample.position}" if sample.dataset_index is None else f"Item {sample.dataset_index}"
        lines += [f"{which}: {'; '.join(parts)}."] if parts else []
    return lines


def can_be_scanned_for(report: Report) -> bool:
    """Whether `whynan scan` would find other items like the responsible ones."""
    batch = report.batch
    has_items = any(sample.dataset_index is not None for sample in report.samples)
    has_loader = batch is not None and batch.loader is not None
    is_in_the_item = report.cause in ("bad-input", "ragged-batch") or bool(batch and batch.oddity)
    return has_items and has_loader and is_in_the_item and report.cause != "kernel"


def location(place: Place) -> str:
    """A setting may be chosen in no file."""
    return f"{place.file}:{place.line}" if place.file else "command line"


def bad_elements(report: Report) -> str:
    pattern = report.pattern
    return f"The bad elements of {list(pattern.shape)}: {pattern.words}." if pattern and len(pattern.shape) > 1 else ""


def loss_term(report: Report) -> str:
    """Other terms may be bad too, through births of their own."""
    term = "" if report.loss_term is None else " ".join(report.loss_term.expression.split())
    return term and f"It reaches the loss through the term `{term}`."


def symptom(report: Report) -> str:
    is_later = symptom_step(report) > (report.step if report.iteration is None else report.iteration)
    when = f" That was at step {symptom_step(report)}." if is_later and report.spike is None else ""
    return report.symptom.text and f"{report.symptom.text.rstrip('.')}.{when}"


def loader(batch: Batch) -> str:
    default = ", whose `batch_size` was left at the default of 1" if batch.default_batch_size else ""
    return "" if batch.loader is None else f"The batch is from the loader built at {location(batch.loader)}{default}."


def _quoted(text: str) -> str:
    """As code, which no renderer reads as markup. A backtick inside would end that."""
    short = text if len(text) <= _QUOTED_CHARACTERS else text[:_QUOTED_CHARACTERS] + "..."
    return f"""`{" ".join(short.replace("`", "'").split()) or " "}`"""


def ranked(fixes: Iterable[Fix]) -> list[Fix]:
    """Those that work or can be checked, those that did not help, and advice. Otherwise the report's order stands."""
    fixes = list(fixes)
    # Advice that leads the report is about the origin.
    leading = fixes[:1] if fixes and fixes[0].diff is not None else []
    rest = fixes[len(leading) :]
    return leading + sorted(
        rest, key=lambda fix: 1 if fix.outcome == "no help" else 0 if fix.verified or fix.helped or fix.is_patch else 2
    )


def candidates(report: Report) -> list[Fix]:
    """The fixes that can be written as a patch, best first. An earlier release's were not judged as they are now."""
    return [fix for fix in report.fixes if fix.is_patch and fix.reach is not None and not fix.is_harmful]


def fix_code(fix: Fix) -> str:
    return fix.diff or fix.example


def fix_label(fix: Fix) -> str:
    if fix.is_harmful:
        return "harmful"
    # Where no edit was looked for, the lack of one says nothing.
    is_experiment = (fix.verified or fix.helped) and not fix.is_patch and fix.diff is not None
    return "experiment" if is_experiment else fix.outcome


def fix_places(fix: Fix) -> str:
    """The lines that it changes, less those where it only adds an import or a function."""
    edits = [edit for edit in fix.edits if edit.old] or fix.edits
    places = list(dict.fromkeys(f"{edit.file}:{edit.line}" for edit in edits))
    if not places and fix.place is not None:
        return f"{fix.place.file}:{fix.place.line}"
    return ", ".join(places[:_LISTED_PLACES]) + (" and more" if places[_LISTED_PLACES:] else "")


def fix_title(fix: Fix) -> str:
    summary, places = " ".join(fix.summary.split()), fix_places(fix)
    return (f"`{summary}`" if fix.is_expression else summary) + (f" at {places}" if places else "")


def fix_remark(fix: Fix, is_brief: bool = False) -> str:
    """What a fix does, and how far it moves the results. A brief one gives no percentages."""
    effect = None if fix.is_harmful else _EFFECTS.get(fix.effect or "")
    parts = [": ".join(filter(None, (effect, fix.remark)))]
    if fix_label(fix) == "experiment" or (fix.helped and not fix.is_harmful):
        # An export without data has no edits, and no diff to show that any were looked for.
        may_be_patch = fix.is_patch or fix.diff is None
        parts.insert(0, "the step was finite in an experiment" if may_be_patch else "finite, but not a patch")
    moves = (("loss", fix.loss_change), ("gradients", fix.gradient_change))
    measured = [(name, change) for name, change in moves if change is not None]
    if measured and fix.reach is not None and not fix.is_harmful and max(change for _, change in measured) < ROUNDING:
        parts.append("healthy batches stay as they are")
    elif measured and not any(change for _, change in measured):
        parts.append(f"same {' and '.join(name for name, _ in measured)} as {fix.compared_with}")
    elif measured and not is_brief:
        by = " and ".join(f"{_percent(change)} in {name}" for name, change in measured)
        parts.append(f"differs by {by} from {fix.compared_with}")
    return "; ".join(filter(None, parts))


def status(report: Report, is_brief: bool = False) -> list[str]:
    """How the replay went, and what became of the weights. A brief one mentions only a replay that went wrong."""
    replay = None if is_brief and report.replay == "exact" else _REPLAYS.get(report.replay)
    return list(filter(None, (replay, _WEIGHTS.get(report.weights))))


def saved_work(report: Report) -> str:
    """What the job can go on from."""
    resume, sentences = report.resume, []
    if resume.state is not None:
        lacking = f", but for {', '.join(resume.missing)}" if resume.missing else ""
        sentences.append(f"The state before this step is saved{lacking}.")
    elif resume.not_saved and report.weights not in ("diverged", "overwritten"):
        sentences.append(f"No state was saved: {resume.not_saved}.")
    if resume.checkpoint is not None:
        distance = plural(resume.steps_back or 0, "step")
        sentences.append(f"Your newest good checkpoint is {shown_path(Path(resume.checkpoint))}, {distance} back.")
    if spoiled := [shown_path(Path(each.path)) for each in resume.checkpoints if each.is_spoiled]:
        names = spoiled[0] + (
            f" and {len(spoiled) - 1} more" if spoiled[2:] else f" and {spoiled[1]}" if spoiled[1:] else ""
        )
        sentences.append(
            f"Do not go on from {names}, which {'are' if spoiled[1:] else 'is'} from after the harm began."
        )
    return " ".join(sentences)


def footer(report: Report, is_brief: bool = False) -> str:
    repeats = [f"Seen {report.occurrences} times."] if report.occurrences > 1 else []
    return " ".join(status(report, is_brief) + repeats)


def _percent(share: float) -> str:
    if math.isinf(share):
        return "all of it"
    if not share < 10:
        return f"a factor of {number(share)}"
    return "under 0.001%" if 0 < share < 1e-5 else f"{100 * share:.0f}%" if share >= 0.1 else f"{100 * share:.2g}%"
