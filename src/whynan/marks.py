"""Empty files in a run's scratch folder, by which the watched processes tell the launcher what happened."""

from __future__ import annotations

import contextlib
import os

WATCHED, FAULT = "watched", "fault"
# The one file that goes the other way: the command, for a rerun.
LAUNCH = "launch.json"


def leave(folder: str, mark: str) -> None:
    with contextlib.suppress(OSError):
        os.close(os.open(os.path.join(folder, mark), os.O_CREAT | os.O_WRONLY, 0o600))


def is_left(folder: str, mark: str) -> bool:
    return os.path.exists(os.path.join(folder, mark))
