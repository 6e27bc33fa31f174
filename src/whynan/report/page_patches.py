"""The patches that the page offers for copying: what `whynan fix` prints, wherever a page can carry that exactly.

They are made from the user's files as the page is drawn. Their lines of context are thus in no report or export.
"""

from __future__ import annotations

import re
from typing import NamedTuple

from whynan.records import Edit, Report
from whynan.report import outline
from whynan.report.page_text import MOST_ROWS, visible
from whynan.source.patch import Patch, Refusal
from whynan.support import secrets

_KEY = re.compile(r"([\w-]+)[\"']?\s*[:=]")


class PagePatch(NamedTuple):
    """A unified diff, and the folder that its paths count from. None is the one in which the job began."""

    text: str
    folder: str | None


def patches_of(report: Report, unchanged: Patch) -> dict[tuple[Edit, ...], PagePatch]:
    """By their edits, so that a fix in which a secret is masked later finds none."""
    patches, start = {}, unchanged.folder.resolve()
    for fix in outline.candidates(report):
        try:
            patch = unchanged.with_edits(fix.edits)
            text = patch.diff(start).decode()
        except (Refusal, UnicodeDecodeError):
            continue
        if text and _can_be_shown(text) and not _may_hold_secret(patch, text):
            base = patch.base(start)
            patches[fix.edits] = PagePatch(text, None if base == start else str(base))
    return patches


def _can_be_shown(text: str) -> bool:
    """A character that had to be spelled out, or a line that was cut, would no longer match the file."""
    lines = text.replace("\r\n", "\n").split("\n")
    return len(lines) <= MOST_ROWS and all(visible(line) == line for line in lines)


def _may_hold_secret(patch: Patch, text: str) -> bool:
    """A configuration file needs no quotes around a value, so there the name of the key has to do."""
    has_settings = any(path.suffix != ".py" for path in patch.files)
    return secrets.masked(text) != text or (has_settings and any(map(secrets.is_secret_name, _KEY.findall(text))))
