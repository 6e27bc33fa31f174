"""Edits on a file's text as Python reads it: decoded, with every line ending in a line feed."""

from __future__ import annotations

import hashlib
import io
import itertools
from collections.abc import Iterable

from whynan.records import Edit


class Misfit(ValueError):
    """The edits overlap, or the text that one of them replaces is not there."""


def digest_of(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:32]


def lines_of(text: str) -> list[str]:
    """With their ends. Unlike `str.splitlines`, and like Python, this does not break at a form feed."""
    return io.StringIO(text, newline="").readlines()


def edited(text: str, edits: Iterable[Edit]) -> str:
    """Insertions at one place keep their order."""
    starts = [0, *itertools.accumulate(map(len, lines_of(text)))]
    parts, done = list[str](), 0
    for edit in sorted(edits, key=lambda edit: (edit.line, edit.column, bool(edit.old))):
        start = starts[edit.line - 1] + edit.column if 0 < edit.line <= len(starts) else -1
        if start < done or not text.startswith(edit.old, start):
            raise Misfit(f"{edit.file}:{edit.line}")
        parts += text[done:start], edit.new
        done = start + len(edit.old)
    return "".join(parts) + text[done:]
