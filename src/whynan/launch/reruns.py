"""What `rerun` and `fix --check` need to start a job again."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from whynan.channel.plan import Job, Plan
from whynan.channel.rerun_file import WITHOUT_BIRTH, is_own
from whynan.config import Settings
from whynan.errors import UsageError
from whynan.incident import store
from whynan.incident.files import RERUN
from whynan.launch.rehearsals import shown_command
from whynan.records import Report
from whynan.support.excerpts import printable


class FailedJob(NamedTuple):
    """The job of an incident. `file` holds its random states."""

    job: Job
    from_step: int
    # None if the run was not watched for spikes.
    spike_factor: float | None
    file: str

    def watching_like_the_run(self, settings: Settings) -> Settings:
        factor = self.spike_factor
        return settings._replace(spikes=factor is not None, spike_factor=factor or settings.spike_factor)

    def plan(self) -> Plan:
        """Each process starts from its recorded random state."""
        return Plan(self.job, starts_file=self.file)

    def plan_in_full(self, report: Report, from_step: int) -> Plan:
        """Besides, everything is copied and checked from that step on."""
        return self.plan()._replace(thorough_from=from_step, checks_asserts=report.symptom.kind == "device")


def job_of(folder: Path, is_trusted: bool) -> FailedJob:
    if not store.has_file(folder, RERUN):
        raise UsageError("this incident names no command: it came from an archive, or from `whynan.watch()`")
    try:
        stored = msgspec.json.decode(store.read_file(folder, RERUN), type=dict[str, Any])
        job = [stored.get(name, Job._field_defaults.get(name)) for name in Job._fields]
        rest = stored.get("from_step"), stored.get("spike_factor"), str(folder.absolute() / RERUN)
        failed = msgspec.convert([job, *rest], FailedJob)
    except msgspec.MsgspecError as error:
        raise UsageError(f"{RERUN} is damaged: {printable(error)}") from None
    if not (is_trusted or is_own(stored)):
        refusal = "this incident was not made by you on this machine."
        raise UsageError(f"{refusal} With --trust it would run: {shown_command(failed.job)}")
    if not failed.job.command or not os.path.isdir(failed.job.folder):
        raise UsageError(f"the run's folder, {printable(failed.job.folder)}, is gone")
    return failed


def own_job_of(folder: Path) -> FailedJob | None:
    try:
        return job_of(folder, is_trusted=False)
    except UsageError:
        return None


def is_same_fault(recorded: Report, again: Report, is_strict: bool) -> bool:
    """A rehearsal tapes everything, so it may find a birth that the run did not. A job that resumes fails sooner.

    After a jump to the failure the step proves nothing, and a state that fits badly can cause a fault of its own.
    """
    is_same_birth = (recorded.birth.file, recorded.birth.line) == (again.birth.file, again.birth.line)
    if is_strict:
        return (is_same_birth and recorded.cause == again.cause) or recorded.cause in WITHOUT_BIRTH
    is_same_step = recorded.symptom.step == again.symptom.step
    return is_same_birth or is_same_step or recorded.cause in (*WITHOUT_BIRTH, again.cause)
