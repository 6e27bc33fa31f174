"""The state of the answer to one alarm."""

from __future__ import annotations

import dataclasses
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from whynan.capture.alarms import Alarm
from whynan.records import Report

if TYPE_CHECKING:
    from whynan.diagnose.diagnosis import Diagnosis
    from whynan.session.ranks import Meeting

ENDING_POLICIES = ("stop", "pdb")


@dataclasses.dataclass
class Response:
    """How far the answer to one alarm has got."""

    alarm: Alarm
    report: Report
    is_certain: bool
    # What is done about this fault, which is not always what `--on-fault` asks for, and then why not.
    policy: str = "stop"
    refusal: str = ""
    diagnosis: Diagnosis | None = None
    # For a repeat: the report that was printed for this fault.
    first_report: Report | None = None
    meeting: Meeting | None = None
    folder: Path | None = None
    # A `Publication`, on the rank that writes the report.
    publication: Any = None
    is_reported: bool = False
    # The run goes on only because the fault leaves training unharmed, so it still has to end as a failure.
    fails_the_run: bool = False
    # By `time.monotonic`.
    began: float = dataclasses.field(default_factory=time.monotonic)

    @property
    def ends_the_run(self) -> bool:
        return self.policy in ENDING_POLICIES
