"""All that a report knows, as lines of a terminal: `whynan show --full`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from rich.text import Text

from whynan.arrays import pattern_map
from whynan.records import Batch, Fix, KernelEvidence, Report
from whynan.report import layout, outline
from whynan.report.layout import BLANK, clean
from whynan.support.numbers import number

_OUTCOME_STYLES = {"works": "bold green", "no help": "red", "harmful": "red"}


def verdict(report: Report, width: int) -> Iterator[Text]:
    def said(*texts: str) -> list[Text]:
        return [line for text in texts for line in layout.paragraph(text, width)]

    yield from (layout.headline(report), BLANK)
    onset = [] if report.onset is None else said(*report.onset.findings)
    if onset and report.spike is None:
        yield from (Text(outline.TITLES["onset"], "bold"), *onset, BLANK, Text("Where it ended", "bold"))
    yield from layout.birth(report.birth, width, with_operator=True)
    yield from () if report.birth.library is None else layout.inside(report.birth.library, width)
    yield from () if report.spike is None else onset
    yield from said(" ".join(filter(None, (report.detail, outline.samples(report)))), *outline.sample_contents(report))
    yield from said(outline.bad_elements(report), outline.loss_term(report), *report.notes, outline.symptom(report))
    if report.pattern is not None:
        yield from (Text("    " + line) for line in pattern_map.draw(report.pattern, ascii_only=True))
    bodies: dict[outline.Section, Iterable[Text]] = {
        "experiments": () if report.spike is None else said(*report.spike.experiments),
        "trail": (line for lines in layout.stops(report.trail, width) for line in lines),
        "spread": (line for lines in layout.stops(report.spread, width) for line in lines),
        "kernel": () if report.kernel is None else said(*_kernel_lines(report.kernel)),
        "changes": said(*report.changes),
        "batch": () if report.batch is None else said(*_batch_lines(report.batch)),
        "unseen": said(*report.unseen),
    }
    for name in outline.SCREEN_ORDER:
        if body := list(bodies[name]):
            yield from (BLANK, Text(outline.SCREEN_TITLES[name], "bold"), *body)


def ending(report: Report, width: int, incident: str | None, action: str) -> Iterator[Text]:
    fixes = outline.ranked(report.fixes)
    is_advice = all(outline.fix_label(fix) == "not tried" for fix in fixes)
    if fixes:
        yield from (BLANK, Text("What to do" if is_advice else "Fixes, and what each did on this step", "bold"))
    for fix in fixes:
        yield from _fix(fix, width, "  " if is_advice else f"  {outline.fix_label(fix):11}")
    outcomes = {fix.outcome for fix in fixes if fix.is_patch}
    if outcomes and incident is not None:
        purpose = "To try it on the whole run, and then write it: whynan fix --check --apply"
        if outcomes == {"no help"}:
            purpose = "To try them with further fixes, on the whole run: whynan fix --check"
        yield Text(clean(f"  {purpose} {incident}"))
    if work := outline.saved_work(report):
        yield from (BLANK, Text(outline.TITLES["resume"], "bold"), *layout.paragraph(work, width))
        yield from (Text("    " + clean(line), "cyan") for line in report.resume.lines)
        if incident is not None:
            yield Text(clean(f"  Once the cause is mended: whynan resume {incident}"))
    cause = outline.root_cause(report)
    cures = "" if cause == "unknown" else f"Usual cures: whynan explain {cause}"
    yield BLANK
    yield from (Text(clean(line)) for line in (outline.footer(report), action, cures) if line)


def _fix(fix: Fix, width: int, label: str) -> Iterator[Text]:
    indent, deeper = " " * len(label), " " * (len(label) + 2)
    first, *rest = layout.paragraph(outline.fix_title(fix), width, indent, indent) or [Text(indent)]
    yield Text.assemble((clean(label), _OUTCOME_STYLES.get(outline.fix_label(fix), "dim")), first[len(label) :])
    yield from (*rest, *layout.paragraph(outline.fix_remark(fix), width, deeper, deeper, "dim"))
    yield from (Text(deeper + clean(line), "cyan") for line in outline.fix_code(fix).splitlines())


def _kernel_lines(kernel: KernelEvidence) -> list[str]:
    return [f"{kernel.verdict.capitalize()}. {kernel.reason}", *(f"{e.name}: {e.outcome}" for e in kernel.experiments)]


def _batch_lines(batch: Batch) -> Iterator[str]:
    for field in batch.fields:
        span = " from {} to {}".format(*map(number, field.finite_range)) if field.finite_range else ""
        bad = f", {field.non_finite:,} not finite" if field.non_finite else ""
        yield " ".join(filter(None, (field.name, field.dtype, str(list(field.shape))))) + span + bad
    if batch.fields:
        yield outline.loader(batch)
