"""What a proposed fix is: a change to try on the failing step, and the edits that make the same change in the files."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from whynan.fixes.change import Change
from whynan.records import Edit, Fix, FixEffect
from whynan.source.user_file import UserFile

# Each with the file that it is for.
Placed = Sequence[tuple[UserFile, Edit]]


@dataclass
class Proposal:
    """A fix that has not been tried yet. `effect` is reported if it works."""

    summary: str
    # None for what one step cannot test.
    change: Change | None
    effect: FixEffect = "hides"
    remark: str = ""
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
    # The same change in general names. Programs read it from the report; people are shown the edits.
    code: str = ""

    @property
    def is_about_inputs(self) -> bool:
        return self.change is not None and bool(self.change.leave_out or self.change.on_input)

    def untried(self) -> Fix:
        edits, lines = _completed(self.edits)
        return Fix(
            summary=self.summary,
            remark=self.remark,
            code=self.code,
            diff="\n".join(lines),
            edit=edits[-1] if self.is_expression and len(edits) == 1 else None,
            edits=edits if self.is_patch else (),
        )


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
