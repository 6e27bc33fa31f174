"""Read a report that an earlier release stored, with nothing in it lost."""

from __future__ import annotations

from dataclasses import dataclass, replace

from whynan.incident import strict_json
from whynan.records import Edit, Fix, Place, Report

# Those releases stored no kinds. These are the words in which they said that a rerun would see more.
_KINDS_BY_WORDS = {
    "`--light` keeps no tape": "no tape",
    "`whynan rerun` checks the operands": "lost device",
    "`whynan rerun` checks the earlier steps": "earlier step for rerun",
    "`whynan rerun` tapes them": "untaped",
    "`whynan rerun` keeps them": "lost weights",
}


@dataclass
class _DroppedFromFix:
    code: str = ""
    edit: Edit | None = None


@dataclass
class _DroppedFromReport:
    fixes: tuple[_DroppedFromFix, ...] = ()


def decode_report(data: bytes, source: object) -> Report:
    report = strict_json.decode(data, Report, source)
    dropped = strict_json.decode(data, _DroppedFromReport, source)
    fixes = tuple(map(_migrated, report.fixes, dropped.fixes))
    kinds = (kind for sentence in report.unseen for words, kind in _KINDS_BY_WORDS.items() if words in sentence)
    return replace(report, fixes=fixes, unseen_kinds=report.unseen_kinds or tuple(kinds))


def _migrated(fix: Fix, dropped: _DroppedFromFix) -> Fix:
    if (edit := dropped.edit) is not None:
        place = Place(file=edit.file, line=edit.line, expression=edit.old)
        fix = replace(fix, place=place, is_expression=fix.summary == edit.new)
    # Beside a diff, the code only repeated that.
    return replace(fix, example=dropped.code) if dropped.code and not fix.diff else fix
