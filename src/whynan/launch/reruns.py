"""What `rerun` and `fix --check` need to start a run again. It names a command, so it is signed, and never exported."""

from __future__ import annotations

import contextlib
import hashlib
import hmac
import json
import os
import shlex
from pathlib import Path
from typing import Any, NamedTuple

from whynan.config import Settings
from whynan.errors import UsageError
from whynan.incident import files
from whynan.launch import marks
from whynan.records import Report
from whynan.support.excerpts import printable

FILE = files.RERUN
# A weight can have been bad for this many steps unnoticed: the watcher checks all of them only this often.
_UNSEEN_STEPS = 256
WITHOUT_BIRTH = ("unknown", "bad-state", "bad-input")


class Plan(NamedTuple):
    """How to start the run again. `file` holds its random states."""

    command: list[str]
    folder: str
    hash_seed: str
    from_step: int
    # None if the run was not watched for spikes.
    spike_factor: float | None
    file: str

    @property
    def path(self) -> Path:
        return Path(self.folder)

    @property
    def shown_command(self) -> str:
        return printable(shlex.join(self.command), 1000)

    def watching_like_the_run(self, settings: Settings) -> Settings:
        factor = self.spike_factor
        return settings._replace(spikes=factor is not None, spike_factor=factor or settings.spike_factor)

    def variables(self) -> dict[str, str]:
        """The environment in which each process starts from its recorded random state."""
        return {"PYTHONHASHSEED": self.hash_seed, "WHYNAN_RERUN": self.file}


def in_full_from(step: int, report: Report) -> dict[str, str]:
    """The environment in which everything is copied and checked, from that step on."""
    return {"WHYNAN_RERUN_FROM": str(step)} | ({"WHYNAN_RERUN_CHECKS": "1"} if report.symptom.kind == "device" else {})


def plan_of(folder: Path, is_trusted: bool) -> Plan:
    # Imported late: a watched process loads this module, and only writes plans.
    import msgspec

    from whynan.incident import store

    if not store.has_file(folder, FILE):
        raise UsageError("this incident names no command: it came from an archive, or from `whynan.watch()`")
    try:
        stored = msgspec.json.decode(store.read_file(folder, FILE), type=dict[str, Any])
        plan = msgspec.convert([*map(stored.get, Plan._fields[:-1]), str(folder.absolute() / FILE)], Plan)
    except msgspec.MsgspecError as error:
        raise UsageError(f"{FILE} is damaged: {printable(error)}") from None
    if not (is_trusted or is_own(stored)):
        refusal = "this incident was not made by you on this machine."
        raise UsageError(f"{refusal} With --trust it would run: {plan.shown_command}")
    if not plan.command or not os.path.isdir(plan.folder):
        raise UsageError(f"the run's folder, {printable(plan.folder)}, is gone")
    return plan


def own_plan_of(folder: Path) -> Plan | None:
    try:
        return plan_of(folder, is_trusted=False)
    except UsageError:
        return None


def describe(
    run_folder: str, starts: dict[str, object], report: Report, last_clean_step: int | None, settings: Settings
) -> bytes:
    """The contents of rerun.json. `starts` holds each process's random state at start-up."""
    launch = json.loads(Path(run_folder, marks.LAUNCH).read_text(encoding="utf-8"))
    if last_clean_step is not None:
        from_step = last_clean_step
    else:
        from_step = report.step - (_UNSEEN_STEPS if report.cause in WITHOUT_BIRTH else 1)
    plan = {**launch, "from_step": max(0, from_step), "starts": starts}
    plan["spike_factor"] = settings.spike_factor if settings.spikes else None
    return json.dumps({**plan, "signature": _signature(plan, create=True)}).encode()


def is_own(plan: dict[str, Any]) -> bool:
    """Whether this user's whynan wrote it."""
    expected = _signature({key: value for key, value in plan.items() if key != "signature"}, create=False)
    return bool(expected) and hmac.compare_digest(expected.encode(), str(plan.get("signature")).encode())


def _signature(plan: dict[str, Any], create: bool) -> str:
    # The key must lie outside the incident and outlive the run. The standard library has no call for a per-user
    # state folder, so these are the XDG and Windows conventions, as docs/reference.md promises.
    base = os.environ.get("XDG_STATE_HOME") or os.environ.get("LOCALAPPDATA") or os.path.expanduser("~/.local/state")
    path = Path(base, "whynan", "rerun-key")
    try:
        if create:
            path.parent.mkdir(parents=True, exist_ok=True)
            with (
                contextlib.suppress(FileExistsError),
                open(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600), "w") as file,
            ):
                file.write(os.urandom(32).hex())
        key = path.read_bytes()
    except OSError:
        return ""
    return hmac.new(key, json.dumps(plan, sort_keys=True).encode(), hashlib.sha256).hexdigest() if key else ""
