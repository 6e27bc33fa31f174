"""Files in a run's scratch folder, by which the watched processes tell the launcher what happened."""

from __future__ import annotations

import contextlib
import os

WATCHED, FAULT = "watched", "fault"
# Left by sitecustomize, in a Python that cannot be watched.
REFUSED = "refused"
# A process died of a `Fault`. That is the end of the run only if the command fails too.
UNCAUGHT = "uncaught"
# There was a fault in evaluation, and training went on.
WENT_ON = "went-on"
# A rehearsal was given the saved state.
JUMPED = "jumped"
# A checkpoint that the job loaded would have undone a change to its settings.
KEPT_SETTINGS = "kept-settings"
# How a watched process ended.
ENDED_WELL, ENDED_BADLY = "ended-well", "ended-badly"
# Holds the id of the process that printed the report (0 if more may follow it), and a line that points to it.
_LAST_WORD = "last-word"
_LOADED = "loaded"


def was_read(number: int) -> str:
    """Left by each process that reads the plan's patched file of that number."""
    return f"read-{number}"


def leave(folder: str, mark: str) -> None:
    with contextlib.suppress(OSError):
        os.close(os.open(os.path.join(folder, mark), os.O_CREAT | os.O_WRONLY, 0o600))


def is_left(folder: str, mark: str) -> bool:
    return os.path.exists(os.path.join(folder, mark))


def leave_last_word(folder: str, line: str, is_alone: bool) -> None:
    with contextlib.suppress(OSError), open(os.path.join(folder, _LAST_WORD), "wb") as file:
        file.write(f"{os.getpid() if is_alone else 0} {line}".encode("utf-8", "backslashreplace"))


def last_word(folder: str, command_id: int) -> str:
    """A pointer to the report, which other processes' tracebacks may have buried. Empty if the command ran alone."""
    with (
        contextlib.suppress(OSError),
        open(os.path.join(folder, _LAST_WORD), encoding="utf-8", errors="replace") as file,
    ):
        writer, _, line = file.read().partition(" ")
        return "" if writer == str(command_id) else line
    return ""


def leave_loaded(folder: str, path: str) -> None:
    """The job has read tensors from this file before its first update."""
    with contextlib.suppress(OSError), open(os.path.join(folder, _LOADED), "ab") as file:
        file.write(os.fsencode(os.path.abspath(path)) + b"\0")


def loaded(folder: str) -> list[str]:
    with contextlib.suppress(OSError), open(os.path.join(folder, _LOADED), "rb") as file:
        return [os.fsdecode(path) for path in file.read().split(b"\0") if path]
    return []
