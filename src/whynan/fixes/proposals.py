"""What a proposed fix is: the text that would be written, and at most an experiment that speaks for it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from whynan.diagnose.diagnosis import Diagnosis
from whynan.fixes.change import Change
from whynan.fixes.healthy import HealthySteps
from whynan.fixes.phrases import Phrase, phrase
from whynan.fixes.running_edits import RunningEdit
from whynan.records import ArgumentEdit, Edit, Fix, FixEffect, FixReach, Place
from whynan.source.settings.project import Project
from whynan.source.settings.setting import InFile, Scalar, Setting
from whynan.source.text_file import TextFile

# Each with the file that it is for.
Placed = Sequence[tuple[TextFile, Edit]]


class Situation(NamedTuple):
    """What a proposer has to go on."""

    diagnosis: Diagnosis
    healthy: HealthySteps
    project: Project
    # The time for all fixes.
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
    """A fix that has not been tried yet. Without edits or arguments it is advice."""

    summary: Phrase
    remark: Phrase | None = None
    edits: Placed = ()
    arguments: Sequence[ArgumentEdit] = ()
    # The same edits, where a replay can run their text. Only these can be said to work.
    running: tuple[RunningEdit, ...] = ()
    # For any other fix: a change to the replay that stands for it. If that is no help, the fix is dropped.
    experiment: Change | None = None
    effect: FixEffect = "cures"
    reach: FixReach = "training"
    # Of the proposals that share a family, only the best is reported.
    family: str = ""
    # It acts where the trouble began, so it ranks first even if it cannot be tried on this step.
    is_at_origin: bool = False
    # It only flips a switch that the program has.
    is_switch: bool = False
    # False for one that is worth knowing of, but that must never be written into a script.
    is_patch: bool = True
    # For leaving items out: their names, and the share of the searched data that they are.
    items: Sequence[str] = ()
    failing_share: float = 0.0
    # For one that is of use only as an experiment: what to advise in its place if it is not tried.
    advice_instead: Phrase | None = None
    # For a row of births, each behind the one before: the fix of each.
    parts: tuple[Proposal, ...] = ()

    def untried(self) -> FoundFix:
        edits, lines = _completed(self.edits)
        fix = Fix(summary="", diff="\n".join(lines), reach=self.reach, items=tuple(self.items))
        if self.is_patch and (edits or not self.edits):
            fix = replace(fix, edits=edits, arguments=tuple(self.arguments))
        # A line that only names an operand does not make it a fix in two places.
        changed = [edit for edit in edits if edit.old] or edits
        if len(changed) == 1 and (self.running or self.summary.kind == "expression"):
            fix = replace(fix, place=Place(file=changed[0].file, line=changed[0].line, expression=changed[0].old))
        return FoundFix(fix, self.summary, self.remark)


def placed(script: TextFile, *edits: Edit) -> Placed:
    return [(script, edit) for edit in edits]


def changing(changes: Sequence[tuple[Setting, Scalar]]) -> Proposal:
    """Each setting gets its new value where it is set. The summary names the first."""
    edits: list[tuple[TextFile, Edit]] = []
    arguments: list[ArgumentEdit] = []
    summaries = []
    for setting, value in dict(changes).items():
        if isinstance(setting, InFile):
            edit = setting.changed_to(value)
            edits.append((setting.file, edit))
            summaries.append(
                phrase("set key" if setting.key else "set literal", key=setting.key, new=edit.new, old=edit.old)
            )
        else:
            words = setting.changed_to(value)
            arguments.append(words)
            old, new = " ".join(words.old), " ".join(words.new)
            summaries.append(
                phrase("change flag" if old and new else "add flag" if new else "drop flag", old=old, new=new)
            )
    summary = phrase("and so on", first=summaries[0]) if summaries[1:] else summaries[0]
    return Proposal(summary, edits=edits, arguments=arguments, is_switch=isinstance(changes[0][0].value, bool))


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
