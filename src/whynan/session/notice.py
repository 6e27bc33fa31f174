"""The first word of a fault, said and recorded before any diagnosis, in case the process gets no further.

Nothing here touches a tensor or imports anything, since the memory may be full or a package missing.
"""

from __future__ import annotations

import contextlib
from pathlib import Path

from whynan.incident import store
from whynan.records import Report
from whynan.support.messages import say


def announce(report: Report, world: int) -> None:
    rank = f" on rank {report.rank}" if world > 1 else ""
    step = report.step if report.iteration is None else report.iteration
    since = " after the resume" if report.counts_from_resume else ""
    say(f"a fault at step {step}{since}{rank}. {report.symptom.text.rstrip('.')}. Diagnosing it.")


def record(report: Report, out: Path) -> Path | None:
    """The new incident's folder. If it cannot be written, the full report will say so."""
    with contextlib.suppress(OSError):
        folder = store.create(out)
        with contextlib.suppress(OSError):
            store.write_report(folder, report)
        return folder
    return None
