"""A report as text for a terminal: one screen, or with `full` all of it."""

from __future__ import annotations

import contextlib
import shutil
from typing import TextIO

from rich.console import Console
from rich.text import Text

from whynan.records import Report
from whynan.report import full_screen, one_screen, outline, sharing

_MIN_WIDTH, _MAX_WIDTH = 60, 120


class Screen:
    """`incident` is how a command names it. Without one, no command is offered."""

    def __init__(
        self, report: Report, full: bool = False, width: int | None = None, incident: str | None = None
    ) -> None:
        self.report = outline.naming_incident(sharing.without_secrets(report), incident)
        self.full, self._incident = full, incident
        self.width = width or max(_MIN_WIDTH, min(shutil.get_terminal_size((_MAX_WIDTH, 0)).columns, _MAX_WIDTH))

    def verdict(self) -> list[Text]:
        """Everything that is known before fixes are tried."""
        return list((full_screen if self.full else one_screen).verdict(self.report, self.width))

    def ending(self, action: str = "") -> list[Text]:
        """`action` is a sentence on what becomes of the run, or of the incident."""
        if self.full:
            return list(full_screen.ending(self.report, self.width, self._incident, action))
        pointer = "" if self._incident is None else f"More: whynan show --full {self._incident}"
        return one_screen.ending(self.report, self.width, self._incident, action, pointer)

    def whole(self, action: str = "") -> list[Text]:
        return [*self.verdict(), *self.ending(action)]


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


def as_text(report: Report, full: bool = False, incident: str | None = None) -> str:
    return "\n".join(line.plain.rstrip() for line in Screen(report, full, _MAX_WIDTH, incident).whole()).rstrip()
