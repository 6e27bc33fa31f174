"""A report in about twenty lines, which end on one thing to do. Whatever does not fit is left to `show --full`."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterator
from typing import NamedTuple

from rich.text import Text

from whynan.arrays import pattern_map
from whynan.records import Fix, Place, Report, Stop
from whynan.report import layout, outline
from whynan.report.layout import BLANK, clean
from whynan.report.next_step import leading_patches, next_step

# The verdict is printed before fixes are tried, so it has to leave them room.
_SCREEN_ROWS, _VERDICT_ROWS, _DIFF_LINES = 23, 16, 4


class Need(enum.IntEnum):
    """The order in which parts get their room."""

    ALWAYS = enum.auto()
    # Where the user chose the value, which is the end of the trail.
    SETTING = enum.auto()
    # The mistake and the sample.
    ANSWER = enum.auto()
    # What keeps the answer from being misread.
    CAVEAT = enum.auto()
    EVIDENCE = enum.auto()
    IF_ROOM = enum.auto()


class Piece(NamedTuple):
    """Lines that are shown together or not at all. A title is drawn above the first part that has it."""

    need: Need
    lines: list[Text]
    title: str = ""
    # Shown in their place if they get no room.
    in_brief: tuple[Text, ...] = ()


def verdict(report: Report, width: int) -> list[Text]:
    parts = [part for part in (*_of_the_birth(report, width), *_of_the_trail(report, width)) if part.lines]
    chosen: set[int] = set()
    for number in sorted(range(len(parts)), key=lambda number: parts[number].need):
        with_it = [parts[other] for other in sorted({*chosen, number})]
        if parts[number].need is Need.ALWAYS or _rows(_drawn(with_it), width) <= _VERDICT_ROWS:
            chosen.add(number)
    shown = (part if at in chosen else part._replace(lines=list(part.in_brief)) for at, part in enumerate(parts))
    return _drawn([part for part in shown if part.lines])


def _rows(lines: list[Text], width: int) -> int:
    """A headline or a command is left whole, for the terminal to wrap."""
    return sum(max(1, math.ceil(line.cell_len / width)) for line in lines)


def _drawn(parts: list[Piece]) -> list[Text]:
    lines, title = list[Text](), ""
    for part in parts:
        if part.title != title:
            title = part.title
            lines += [BLANK, Text(title, "bold")]
        lines += part.lines
    return lines


def _of_the_birth(report: Report, width: int) -> Iterator[Piece]:
    def said(need: Need, text: str) -> Piece:
        return Piece(need, layout.paragraph(text, width))

    birth, onset = report.birth, report.onset
    yield Piece(Need.ALWAYS, [layout.headline(report), BLANK, *layout.birth(birth, width, with_operator=False)])
    if birth.library is not None and outline.is_library_line(birth.library):
        # The user's own line may be no more than `trainer.train()`.
        in_brief = layout.inside_in_one_line(birth.library, width)
        yield Piece(Need.CAVEAT, layout.inside(birth.library, width), in_brief=(in_brief,))
    yield said(Need.ALWAYS, " ".join(filter(None, (report.detail, outline.samples(report)))))
    findings = () if onset is None else onset.findings
    for finding in findings:
        # The last is how far the weights moved.
        is_measure = onset is not None and bool(onset.moves) and finding is findings[-1]
        yield said(Need.EVIDENCE if is_measure else Need.ANSWER, finding)
    for number, sentence in enumerate(outline.sample_contents(report)):
        yield said(Need.ANSWER if number < 2 else Need.IF_ROOM, sentence)
    yield from (said(Need.CAVEAT, note) for note in report.notes)
    if (pattern := outline.bad_elements(report)) and report.cause in ("kernel", "bad-input", "unknown"):
        yield said(Need.EVIDENCE if report.cause == "kernel" else Need.IF_ROOM, pattern)
    if report.pattern is not None and report.cause == "kernel":
        yield Piece(Need.IF_ROOM, [Text("    " + line) for line in pattern_map.draw(report.pattern, ascii_only=True)])
    is_plain = report.symptom.kind in ("loss", "gradient") and report.symptom.step <= report.step and bool(birth.op)
    if not is_plain:
        yield said(Need.EVIDENCE, outline.symptom(report))
    yield from (said(Need.EVIDENCE, sentence) for sentence in (report.spike.experiments if report.spike else ()))
    yield from (said(Need.EVIDENCE, change) for change in report.changes)
    if report.loss_term is not None and report.loss_term.expression:
        yield said(Need.IF_ROOM, outline.loss_term(report))
    if report.batch is not None and report.batch.default_batch_size and report.batch.loader is not None:
        yield said(Need.IF_ROOM, outline.loader(report.batch))


def _of_the_trail(report: Report, width: int) -> Iterator[Piece]:
    stops = _telling_stops(report)
    origins = [stop for stop in stops if stop.role == "origin"]
    for stop, lines in zip(stops, layout.stops(stops, width), strict=True):
        if stop.is_choice:
            need = Need.SETTING
        elif report.onset is not None:
            # The onset has named the lines that matter. The others only show weights that had grown already.
            need = Need.IF_ROOM
        elif stop.role == "setting" or stop in origins[:1] + origins[-2:]:
            need = Need.ANSWER
        else:
            need = Need.EVIDENCE if stop.role == "origin" else Need.IF_ROOM
        yield Piece(need, lines, outline.SCREEN_TITLES["trail"])
    for number, sentence in enumerate(report.unseen):
        need = Need.EVIDENCE if number else Need.CAVEAT
        yield Piece(need, layout.paragraph(sentence, width), outline.SCREEN_TITLES["unseen"])


def _telling_stops(report: Report) -> list[Stop]:
    birth = _line_of(report.birth.library, report.birth.file, report.birth.line)
    # A line that only hands the value on, with no operator of its own, tells nothing.
    stops = [
        stop
        for stop in report.trail
        if stop.role != "passage" or (stop.op and _line_of(stop.library, stop.file, stop.line) != birth)
    ]
    if report.cause == "bad-update":
        return [stop for stop in stops if stop.is_choice]
    # Past the last origin the lines only show a healthy value on its way.
    last = max((index for index, stop in enumerate(stops) if stop.role == "origin"), default=len(stops))
    return [stop for index, stop in enumerate(stops) if index <= last or stop.role == "setting"]


def _line_of(library: Place | None, file: str, line: int) -> tuple[str, int]:
    return (library.file, library.line) if library is not None and outline.is_library_line(library) else (file, line)


def ending(report: Report, width: int, incident: str | None, action: str, pointer: str) -> list[Text]:
    """`action` is what becomes of the run, and `pointer` where the rest of the report is."""
    patches = leading_patches(report)
    state = " ".join(filter(None, (outline.footer(report, is_brief=True), outline.saved_work(report), action)))
    state = state.replace("Weights are intact. The state before this step is saved", "Weights are intact and saved")
    *status, last_line = [line.plain for line in layout.paragraph(state, width, "", "")] or [""]
    status += [f"{last_line} {pointer}".strip()] if len(last_line) + len(pointer) < width else [last_line, pointer]
    to_do = _next(report, width, incident)
    last = [BLANK, *(Text(clean(line)) for line in status if line), *to_do]
    if not patches:
        return last
    # A path is as long as it is, so the lines that hold one count once.
    room = _SCREEN_ROWS - _rows(verdict(report, width), width) - len(last) - 1
    # Which way round a faulty kernel costs least depends on the card, so the reader gets the choice.
    forms = _forms_of(patches, width, alternatives=2 if report.cause == "kernel" else 1)
    return [BLANK, *next((form for form in forms if len(form) <= room), forms[-1]), *last]


def _forms_of(patches: list[Fix], width: int, alternatives: int) -> list[list[Text]]:
    """Ways to show the best patch, the fullest first."""
    best, title = patches[0], outline.fix_title(patches[0])
    how = "it ran on this step" if best.verified else "" if best.helped else "not tried yet"
    remark = "; ".join(filter(None, (how, outline.fix_remark(best, is_brief=True))))
    described = layout.paragraph(f"Fix: {title} ({remark})", width, "")
    forms = [described, layout.paragraph(f"Fix: {title} ({how or 'it helped in an experiment'})", width, "")]
    diff = [Text("  " + clean(line), "cyan") for line in (best.diff or "").splitlines() if not line.startswith("#")]
    if diff and _rows(diff, width) == len(diff) <= _DIFF_LINES:
        # The diff of a fix to one expression says all that its title does.
        placed = layout.paragraph(f"Fix at {outline.fix_places(best)}: {remark}", width, "")
        forms.insert(0, (placed if best.is_expression else described) + diff)
    others = [fix for fix in patches[1:] if not (fix.is_expression and best.is_expression)]
    if others:
        titles = [outline.fix_title(fix) for fix in others[:alternatives] if fix is others[0] or len(fix.edits) == 1]
        forms.insert(0, forms[0] + layout.paragraph(f"Or: {'; or '.join(titles)}", width, ""))
    return forms


def _next(report: Report, width: int, incident: str | None) -> list[Text]:
    command, advice = next_step(report, incident)
    if advice:
        return layout.paragraph(f"Next: {advice}", width, "", style="bold")
    return [Text(clean(f"Next: {command}"), "bold")] if command else []
