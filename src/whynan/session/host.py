"""What differs between a run under the launcher and a `with whynan.watch():` block."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import Protocol

from whynan.errors import Fault
from whynan.records import Report
from whynan.report import outline
from whynan.support.own_errors import note_swallowed


class Host(Protocol):
    """The surroundings of a session, which decide how it stops."""

    prints_report: bool
    writes_incident: bool
    # False in a rehearsal, whose training is thrown away.
    trains_on: bool

    def mark_fault(self) -> None:
        """Called as soon as a fault is sure to end the run, since the process may be killed before it gets further."""

    def mark_uncaught_fault(self) -> None:
        """A `Fault` that was raised into the script has ended it."""

    def fail_at_end(self, report: Report, folder: Path | None) -> None:
        """For a fault in evaluation, after which training goes on."""

    def point_to(self, report: Report, folder: Path | None) -> None:
        """For the fault that ends the run, whose report other processes' tracebacks may bury."""

    def extras(self, report: Report) -> dict[str, bytes]:
        """More files for the incident."""

    def stop(self, report: Report, folder: Path | None) -> None:
        """Raise something that the script's `except Exception` will not catch. Returns if the run is over anyway."""


def fault_of(report: Report, folder: Path | None) -> Fault:
    try:
        from whynan.report import terminal

        incident = None if folder is None else shlex.quote(str(folder))
        text = terminal.as_text(report, incident=incident)
    except Exception:
        note_swallowed()
        text = outline.in_one_line(report)
    return Fault(text.removeprefix("whynan: "), report, folder)
