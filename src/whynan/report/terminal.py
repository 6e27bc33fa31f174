"""A report as one screen of text."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TextIO

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from whynan.records import Batch, Birth, Fix, KernelEvidence, Place, Report, Stop
from whynan.report import outline, pattern_map, sharing
from whynan.support.excerpts import escape
from whynan.support.numbers import number

BLANK = Text()
_MIN_WIDTH, _MAX_WIDTH = 60, 120
# How many of each are shown without `full`, so that a report fits one screen.
_TRAIL_LINES, _FIXES, _FIELDS, _CODE_LINES = 5, 6, 3, 3
_SOURCE_INDENT = " " * 6
# The characters kept in front of the expression when its line is too long.
_LEAD_IN = 20
_COMMAND = re.compile(r"`whynan [^`]+`")
_OUTCOME_STYLES = {"works": "bold green", "no help": "red", "harmful": "red"}


class Screen:
    """Lays a report out as styled lines. With `full`, nothing is left out to fit one screen.

    `incident` is how a command names it. Without one, no command is offered: it would act on some other incident.
    """

    def __init__(
        self, report: Report, full: bool = False, width: int | None = None, incident: str | None = None
    ) -> None:
        self.report = outline.naming_incident(sharing.without_secrets(report), incident)
        self.full, self._incident = full, incident
        self.width = width or max(_MIN_WIDTH, min(shutil.get_terminal_size((_MAX_WIDTH, 0)).columns, _MAX_WIDTH))

    def verdict(self) -> Iterator[Text]:
        """Everything that is known before fixes are tried."""
        report = self.report
        yield Text.assemble(("whynan: ", "bold"), (clean(outline.headline(report)), "bold red"))
        yield BLANK
        onset = self._paragraphs(*report.onset.findings) if report.onset is not None else []
        if onset and report.spike is None:
            yield from (Text(outline.TITLES["onset"], "bold"), *onset, BLANK, Text("Where it ended", "bold"))
        yield from self._birth()
        yield from onset if report.spike is not None else ()
        yield from self._paragraphs(" ".join(filter(None, (report.detail, outline.samples(report)))))
        yield from self._paragraphs(*outline.sample_contents(report), *self._notes())
        if report.pattern is not None and (self.full or report.cause == "kernel"):
            yield from (Text("    " + line) for line in pattern_map.draw(report.pattern, ascii_only=True))
        bodies: dict[outline.Section, Iterable[Text]] = {
            "experiments": self._paragraphs(*report.spike.experiments) if report.spike is not None else (),
            "trail": self._stops(self._trail()),
            "spread": self._stops(report.spread) if self.full else (),
            "kernel": self._paragraphs(*_kernel_lines(report.kernel)) if report.kernel and self.full else (),
            "changes": self._paragraphs(*report.changes),
            "batch": self._paragraphs(*_batch_lines(report.batch, self.full)),
            "unseen": self._paragraphs(*report.unseen),
        }
        for name in outline.SCREEN_ORDER:
            if body := list(bodies[name]):
                yield from (BLANK, Text(outline.SCREEN_TITLES[name], "bold"), *body)

    def fixes(self) -> Iterator[Text]:
        ranked = outline.ranked(self.report.fixes)
        surplus = [fix for fix in ranked if fix.verified and not fix.is_harmful][_FIXES // 2 :]
        shown = ranked if self.full else [fix for fix in ranked if fix not in surplus][:_FIXES]
        if not shown:
            return
        yield BLANK
        is_advice = all(outline.fix_label(fix) == "not tried" for fix in shown)
        yield Text("What to do" if is_advice else "Fixes, and what each did on this step", "bold")
        for before, fix in zip((None, *shown), shown, strict=False):
            is_repeat = not self.full and before is not None and fix.remark == before.remark
            yield from self._fix(replace(fix, remark="") if is_repeat else fix, self.full or before is None, is_advice)
        outcomes = {fix.outcome for fix in shown if fix.is_patch}
        if outcomes and self._incident is not None:
            purpose = "To try it on the whole run, and then write it: whynan fix --check --apply"
            if outcomes == {"no help"}:
                purpose = "To try them with further fixes, on the whole run: whynan fix --check"
            yield Text(clean(f"  {purpose} {self._incident}"))

    def footer(self, more: str) -> Iterator[Text]:
        yield BLANK
        cause = self.report.cause
        cures = f"Usual cures: whynan explain {cause}" if more and cause != "unknown" else ""
        parts = list(filter(None, (outline.footer(self.report), cures)))
        for line in (*([" ".join(parts)] if len(" ".join(parts)) <= self.width else parts), more):
            if line:
                yield Text(clean(line))

    def whole(self, more: str = "") -> list[Text]:
        return [*self.verdict(), *self.fixes(), *self.footer(more)]

    def _birth(self) -> Iterator[Text]:
        birth = self.report.birth
        if not birth.file:
            return
        name = f"{birth.module} ({birth.module_type})" if birth.module else birth.module_type
        owner = f" in {name}" if name else ""
        operator = "".join(f", {part}" for part in (birth.op, birth.node and f"run by {birth.node}") if part)
        yield Text.assemble("  ", (clean(f"{birth.file}:{birth.line}"), "bold"), clean(owner), (clean(operator), "dim"))
        yield from self._source(birth)
        library = birth.library
        if library is not None and (self.full or outline.is_library_line(library)):
            yield Text.assemble(
                "  inside ", (clean(f"{library.file}:{library.line}"), "bold"), clean(f", {library.function}")
            )
            yield from self._source(library)

    def _source(self, place: Place) -> Iterator[Text]:
        if place.source.strip():
            line, start, end = _fitted(place, self.width - len(_SOURCE_INDENT))
            carets = " " * cell_len(line[:start]) + "^" * max(1, cell_len(line[start:end]))
            yield Text(_SOURCE_INDENT + line)
            yield Text(_SOURCE_INDENT + carets, "bold red")

    def _notes(self) -> Iterator[str]:
        report, pattern = self.report, self.report.pattern
        is_telling = self.full or report.cause in ("kernel", "bad-input", "unknown")
        if pattern is not None and len(pattern.shape) > 1 and is_telling:
            yield f"The bad elements of {list(pattern.shape)}: {pattern.words}."
        if report.loss_term is not None and report.loss_term.expression:
            yield f"In the loss, the term `{_one_line(report.loss_term.expression)}` carries it."
        yield from report.notes
        if report.symptom.text and (self.full or report.symptom.kind != "loss" or not report.birth.op):
            later = f" That was at step {outline.symptom_step(report)}." if report.symptom.step > report.step else ""
            yield report.symptom.text.rstrip(".") + "." + later

    def _trail(self) -> tuple[Stop, ...]:
        trail, birth = self.report.trail, self.report.birth
        if self.full:
            return trail
        if self.report.cause == "bad-update":
            return ()  # The onset has named these lines.
        # A line that only hands the value on, with no operator of its own, is left to `--full`.
        telling = [s for s in trail if s.role != "passage" or (s.op and _line_of(s) != _line_of(birth))]
        # Past the last origin the lines only show a healthy value on its way.
        last = max((index for index, stop in enumerate(telling) if stop.role == "origin"), default=len(telling))
        telling = [stop for index, stop in enumerate(telling) if index <= last or stop.role == "setting"]
        chosen = sorted(range(len(telling)), key=lambda index: telling[index].role == "passage")[:_TRAIL_LINES]
        return tuple(telling[index] for index in sorted(chosen))

    def _stops(self, stops: tuple[Stop, ...]) -> Iterator[Text]:
        if not stops:
            return
        shown = list(map(outline.shown_place, stops))
        places = [
            clean(f"{os.path.basename(at.file) if at is not stop else at.file}:{at.line}")
            for at, stop in zip(shown, stops, strict=True)
        ]
        room = max(20, (self.width - max(map(len, places)) - 6) // 2)
        codes = [_shortened(_one_line(at.expression or at.source), room) for at in shown]
        for place, code, stop in zip(places, codes, stops, strict=True):
            start = f"  {place:{max(map(len, places))}}  {code:{max(map(len, codes))}}  "
            lines = textwrap.wrap(clean(stop.seen), max(20, self.width - len(start))) or [""]
            yield Text.assemble(start, (lines[0], "dim" if stop.role == "passage" else "yellow"))
            yield from (Text(" " * len(start) + line, "yellow") for line in lines[1:])

    def _fix(self, fix: Fix, with_code: bool, is_advice: bool) -> Iterator[Text]:
        label = "  " if is_advice else f"  {outline.fix_label(fix):11}"
        summary, remark = _one_line(outline.fix_title(fix)), clean(outline.fix_remark(fix))
        if is_advice and remark:
            summary, remark = f"{summary} ({remark})", ""
        fits = len(label) + len(summary) + len(remark) + 3 <= self.width
        lines = textwrap.wrap(summary, self.width - len(label)) or [""]
        yield Text.assemble(
            (clean(label), _OUTCOME_STYLES.get(outline.fix_label(fix), "dim")),
            lines[0],
            (f"   {remark}" if fits and remark else "", "dim"),
        )
        indent, deeper = " " * len(label), " " * (len(label) + 2)
        yield from (Text(indent + line) for line in lines[1:])
        if remark and not fits:
            yield from (Text(deeper + line, "dim") for line in textwrap.wrap(remark, self.width - len(deeper)))
        # The title of a fix to one expression says it all.
        text = outline.fix_code(fix)
        if with_code and text and (self.full or fix.place is None):
            code = text.splitlines()
            if self.full or (len(code) <= _CODE_LINES and max(map(len, code)) + len(deeper) <= self.width):
                yield from (Text(deeper + clean(line), "cyan") for line in code)
            elif not fix.is_patch and self._incident is not None:
                yield Text(clean(f"{deeper}its code: whynan show --full {self._incident}"), "cyan")

    def _paragraphs(self, *texts: str) -> list[Text]:
        wrapper = textwrap.TextWrapper(self.width, "  ", "  ", break_on_hyphens=False, break_long_words=False)
        # A command stays on one line, so that it can be pasted. `clean` leaves no such character in a text.
        glued = (_COMMAND.sub(lambda found: found[0].replace(" ", "\0"), clean(text)) for text in texts)
        return [Text(line.replace("\0", " ")) for text in glued for line in wrapper.wrap(text)]


def _line_of(place: Birth | Stop) -> tuple[str, int]:
    shown = place.library if place.library is not None and outline.is_library_line(place.library) else place
    return shown.file, shown.line


def _kernel_lines(kernel: KernelEvidence) -> list[str]:
    return [f"{kernel.verdict.capitalize()}. {kernel.reason}", *(f"{e.name}: {e.outcome}" for e in kernel.experiments)]


def _batch_lines(batch: Batch | None, full: bool) -> list[str]:
    if batch is None or not batch.fields:
        return []
    parts = []
    for field in batch.fields[: None if full else _FIELDS]:
        span = " from {} to {}".format(*map(number, field.finite_range)) if field.finite_range else ""
        bad = f", {field.non_finite:,} not finite" if field.non_finite else ""
        parts.append(" ".join(filter(None, (field.name, field.dtype, str(list(field.shape))))) + span + bad)
    hidden = len(batch.fields) - len(parts)
    lines = parts if full else ["; ".join(parts) + (f"; {hidden} more" if hidden else "")]
    if batch.loader is not None:
        default = ", whose `batch_size` was left at the default of 1" if batch.default_batch_size else ""
        lines.append(f"From the loader built at {batch.loader.file}:{batch.loader.line}{default}.")
    return lines


def _fitted(place: Place, room: int) -> tuple[str, int, int]:
    """The source line, cut to `room` around the expression, and where the expression lies in it."""
    source, start, end = place.source, place.column, place.end_column
    before, inside, after = clean(source[:start]).lstrip(), clean(source[start:end]), clean(source[end:])
    if len(before) + len(inside) > room and len(before) > len("...") + _LEAD_IN:
        before = "..." + before[-_LEAD_IN:]
    line = _shortened(before + inside + after, room)
    return line, len(before), min(len(line), len(before) + len(inside))


def _shortened(text: str, room: int) -> str:
    return text if len(text) <= room else text[: room - 3] + "..."


def _one_line(text: str) -> str:
    return clean(" ".join(text.split()))


def clean(text: str) -> str:
    """Escape `text` for the terminal. A tab or a line break becomes one space, so that columns still line up."""
    return escape(re.sub(r"\s", " ", text))


def show(lines: list[Text], stream: TextIO) -> None:
    encoding = getattr(stream, "encoding", None) or "utf-8"
    console = Console(file=stream, highlight=False, soft_wrap=True, force_jupyter=False)
    with console.capture() as captured:
        for line in lines:
            console.print(line)
    # One write, so that ranks and progress bars do not break into it.
    with contextlib.suppress(AttributeError, OSError, ValueError):
        stream.write(captured.get().encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()


def as_text(report: Report, more: str = "", full: bool = False, incident: str | None = None) -> str:
    return "\n".join(line.plain.rstrip() for line in Screen(report, full, _MAX_WIDTH, incident).whole(more)).rstrip()
