"""Make edits to a file of the user's, whatever its language."""

from __future__ import annotations

import difflib
import textwrap
from collections.abc import Iterator, Sequence

from whynan.records import Edit
from whynan.source.places import short_path
from whynan.source.text import Misfit, digest_of, edited, lines_of


class TextFile:
    """Its lines end in a line feed, as a `Patch` reads them."""

    def __init__(self, path: str, text: str) -> None:
        self.name, self.text = short_path(path), text
        self._lines = lines_of(text)

    def edit(self, line: int, column: int, old: str, new: str) -> Edit:
        return Edit(file=self.name, line=line, column=column, old=old, new=new, digest=digest_of(self.text))

    def completed(self, edits: Sequence[Edit]) -> list[Edit] | None:
        """None if they do not fit together."""
        try:
            edited(self.text, edits)
        except Misfit:
            return None
        return list(edits)

    def changed_lines(self, edits: Sequence[Edit]) -> Iterator[str]:
        new = lines_of(edited(self.text, edits))
        matcher = difflib.SequenceMatcher(None, self._lines, new, autojunk=False)
        for kind, start, end, new_start, new_end in matcher.get_opcodes():
            if kind != "equal":
                signs = "-" * (end - start) + "+" * (new_end - new_start)
                lines = textwrap.dedent("".join(self._lines[start:end] + new[new_start:new_end])).split("\n")
                yield f"# {self.name}:{start + 1}"
                yield from (f"{sign} {line}" for sign, line in zip(signs, lines, strict=False) if line)
