"""rerun.json, which a failing process writes. It names a command, so it is signed, and never exported."""

from __future__ import annotations

import contextlib
import hashlib
import hmac
import json
import os
from typing import Any

from whynan.channel.plan import Job
from whynan.config import Settings
from whynan.records import Report
from whynan.support.state_folder import state_folder

# A weight can have been bad for this many steps unnoticed: the watcher checks all of them only this often.
_UNSEEN_STEPS = 256
WITHOUT_BIRTH = ("unknown", "bad-state", "bad-input")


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
