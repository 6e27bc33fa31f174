"""What `rerun` and `fix --check` need to start a job again. It names a command, so it is signed, and never exported."""

from __future__ import annotations

import contextlib
import hashlib
import hmac
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from whynan.channel.plan import Job, Plan
from whynan.config import Settings
from whynan.errors import UsageError
from whynan.incident import files
from whynan.records import Report
from whynan.support.excerpts import printable
from whynan.support.state_folder import state_folder

FILE = files.RERUN
# A weight can have been bad for this many steps unnoticed: the watcher checks all of them only this often.
_UNSEEN_STEPS = 256
WITHOUT_BIRTH = ("unknown", "bad-state", "bad-input")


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
    # Imported late: a watched process loads this module, and only writes the file.
    import msgspec

    from whynan.incident import store
    from whynan.launch.rehearsals import shown_command

    if not store.has_file(folder, FILE):
        raise UsageError("this incident names no command: it came from an archive, or from `whynan.watch()`")
    try:
        stored = msgspec.json.decode(store.read_file(folder, FILE), type=dict[str, Any])
        job = [stored.get(name, Job._field_defaults.get(name)) for name in Job._fields]
        rest = stored.get("from_step"), stored.get("spike_factor"), str(folder.absolute() / FILE)
        failed = msgspec.convert([job, *rest], FailedJob)
    except msgspec.MsgspecError as error:
        raise UsageError(f"{FILE} is damaged: {printable(error)}") from None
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


def describe(
    job: Job, starts: dict[str, object], report: Report, last_clean_step: int | None, settings: Settings
) -> bytes:
    """The contents of rerun.json. `starts` holds each process's random state at start-up."""
    if last_clean_step is not None:
        from_step = last_clean_step
    else:
        from_step = report.step - (_UNSEEN_STEPS if report.cause in WITHOUT_BIRTH else 1)
    fields = {**job._asdict(), "from_step": max(0, from_step), "starts": starts}
    fields["spike_factor"] = settings.spike_factor if settings.spikes else None
    create_key()
    return json.dumps({**fields, "signature": _signature(fields)}).encode()


def is_own(fields: dict[str, Any]) -> bool:
    """Whether this user's whynan wrote it."""
    expected = _signature({key: value for key, value in fields.items() if key != "signature"})
    return bool(expected) and hmac.compare_digest(expected.encode(), str(fields.get("signature")).encode())


def create_key() -> None:
    """It must lie outside the incident and outlive the run."""
    with contextlib.suppress(OSError):
        state_folder().mkdir(parents=True, exist_ok=True)
        with open(os.open(state_folder() / "rerun-key", os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600), "w") as file:
            file.write(os.urandom(32).hex())


def _signature(fields: dict[str, Any]) -> str:
    try:
        key = (state_folder() / "rerun-key").read_bytes()
    except OSError:
        return ""
    return hmac.new(key, json.dumps(fields, sort_keys=True).encode(), hashlib.sha256).hexdigest() if key else ""
