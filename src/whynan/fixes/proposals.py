"""What a proposed fix is: a change to try on the failing step, and the edits that make the same change in the files."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from whynan.fixes.change import Change
from whynan.fixes.phrases import Phrase
from whynan.records import Edit, Fix, FixEffect, Place
from whynan.source.user_file import UserFile

# Each with the file that it is for.
Placed = Sequence[tuple[UserFile, Edit]]


class Budget(NamedTuple):
    """The time for all fixes."""

    seconds: float
    deadline: float


class FoundFix(NamedTuple):
    """A fix for the report. describe/fixes.py fills its texts in from these phrases."""

    fix: Fix
    summary: Phrase
    remark: Phrase | None = None
    compared_with: Phrase | None = None

    def but(self, **fields: Any) -> FoundFix:
        return self._replace(fix=replace(self.fix, **fields))

    def remarking(self, remark: Phrase | None) -> FoundFix:
        return self._replace(remark=remark)


@dataclass
class Proposal:
    """A fix that has not been tried yet. `effect` is reported if it works."""

    summary: Phrase
    # None for what one step cannot test.
    change: Change | None
    effect: FixEffect = "hides"
    remark: Phrase | None = None
    edits: Placed = ()
    # Of the proposals that share a family, only the best is reported.
    family: str = ""
    # It acts where the trouble began, so it ranks first even if it cannot be tried on this step.
    is_at_origin: bool = False
    # False for one that is worth knowing of, but that must never be written into a script unasked.
    is_patch: bool = True
    # It deals with the cases that were found, and there may be more.
    is_partial: bool = False
    # Whether it rewrites an expression, and is no setting.
    is_expression: bool = False

    @property
    def is_about_inputs(self) -> bool:
        return self.change is not None and bool(self.change.leave_out or self.change.on_input)

    def untried(self) -> FoundFix:
        edits, lines = _completed(self.edits)
        fix = Fix(summary="", diff="\n".join(lines), edits=edits if self.is_patch else ())
        if self.is_expression and len(edits) == 1:
            fix = replace(fix, place=Place(file=edits[0].file, line=edits[0].line, expression=edits[0].old))
        return FoundFix(fix, self.summary, self.remark)


def placed(script: UserFile, *edits: Edit) -> Placed:
    return [(script, edit) for edit in edits]


def _completed(edits: Placed) -> tuple[tuple[Edit, ...], Iterable[str]]:
    """The edits with their imports, and the lines that they change. Nothing unless every file comes out sound."""
    scripts = {script.name: script for script, _ in edits}
    result: list[Edit] = []
    lines: list[str] = []
    for name, script in scripts.items():
        own = script.completed(list(dict.fromkeys(edit for _, edit in edits if edit.file == name)))
        if own is None:
            return (), ()
        result += own
        lines += script.changed_lines(own)
    return tuple(result), lines
