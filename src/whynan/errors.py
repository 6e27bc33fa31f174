"""The errors that whynan raises on purpose."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from whynan.records import Report

FAULT_STATUS = 3
USAGE_STATUS = 2


class UsageError(Exception):
    """Bad input from the user. The command line prints the message and exits with status 2."""


class Fault(Exception):
    """A watched block went non-finite. `incident` is the folder that was written, if any."""

    def __init__(self, message: str, report: Report, incident: Path | None = None) -> None:
        super().__init__(message)
        self.report = report
        self.incident = incident

    def __reduce__(self) -> tuple[type[Fault], tuple[str, Report, Path | None]]:
        return Fault, (str(self), self.report, self.incident)
