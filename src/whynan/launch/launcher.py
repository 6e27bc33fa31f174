"""The thin parent. It never imports torch: it starts the command, passes signals on, and sets the exit status."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from typing import IO, NamedTuple

from whynan import config
from whynan.errors import FAULT_STATUS, USAGE_STATUS, UsageError
from whynan.launch import interpreter, marks
from whynan.launch.signals import forwarded_to
from whynan.support.messages import say

_SITE_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "site")
_POLL_SECONDS = 0.2


class Hidden(NamedTuple):
    """For a run that is out of the user's sight: where its output goes, and what is called while it lasts."""

    output: IO[bytes]
    meanwhile: Callable[[str, subprocess.Popen[bytes]], None]


def launch(
    command: list[str],
    settings: config.Settings,
    variables: Mapping[str, str] | None = None,
    folder: str | None = None,
    afterwards: Callable[[str, int], int] | None = None,
    hidden: Hidden | None = None,
) -> int:
    """Run `command` watched, in `folder`. `afterwards` sees the run's scratch folder, and may change the status."""
    interpreter.refuse_if_unreachable(command)
    try:
        scratch_folder = tempfile.TemporaryDirectory(prefix="whynan-", ignore_cleanup_errors=True)
    except OSError as error:
        advice = "Set TMPDIR to one that is writable."
        raise UsageError(f"cannot make a temporary folder: {error.strerror}. {advice}") from None
    with scratch_folder as scratch:
        start_folder = folder or os.getcwd()
        environment = _environment(scratch, start_folder, {**settings.as_variables(), **(variables or {})})
        with contextlib.suppress(OSError), open(os.path.join(scratch, marks.LAUNCH), "w", encoding="utf-8") as file:
            json.dump({"command": command, "folder": start_folder, "hash_seed": environment["PYTHONHASHSEED"]}, file)
        command_id, status = _wait_for(command, environment, folder, hidden)
        if marks.is_left(scratch, marks.FAULT) or (status > 0 and marks.is_left(scratch, marks.UNCAUGHT)):
            status = FAULT_STATUS
            if hidden is None and (last_word := marks.last_word(scratch, command_id)):
                say(last_word)
        elif marks.is_left(scratch, marks.REFUSED):
            status = USAGE_STATUS
        elif not marks.is_left(scratch, marks.WATCHED) and status >= 0:
            say(
                "nothing was watched: no process of this command imported torch where whynan could see it. "
                "If a wrapper replaces PYTHONPATH, keep its old value, or install whynan into the script's environment."
            )
        if afterwards is not None:
            status = afterwards(scratch, status)
    return _die_of(-status) if status < 0 else status


def _environment(scratch: str, start_folder: str, variables: dict[str, str]) -> dict[str, str]:
    # A run that is launched from inside a rerun, a check or a survey is not one itself.
    special = ("WHYNAN_RERUN", "WHYNAN_CHECK", "WHYNAN_HEADROOM")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(special)} | variables
    if not environment.get("PYTHONHASHSEED", "").isdigit():
        # Still random, but known, so that a rerun iterates over sets in the same order. 0 would turn it off.
        environment["PYTHONHASHSEED"] = str(int.from_bytes(os.urandom(4)) or 1)
    search_path = os.pathsep.join(filter(None, (_SITE_FOLDER, environment.get("PYTHONPATH"))))
    environment["WHYNAN_HOME"] = sys.prefix
    return environment | {"PYTHONPATH": search_path, "WHYNAN_RUN": scratch, "WHYNAN_START_FOLDER": start_folder}


def _wait_for(
    command: list[str], environment: dict[str, str], folder: str | None, hidden: Hidden | None
) -> tuple[int, int]:
    """The command's process id and its exit status."""
    # A question that nobody sees must not wait for an answer.
    source, sink = (None, None) if hidden is None else (subprocess.DEVNULL, hidden.output)
    try:
        child = subprocess.Popen(
            command, env=environment, cwd=folder, close_fds=False, stdin=source, stdout=sink, stderr=sink
        )
    except OSError as error:
        hint = " To run a script, put `python` before it." if command[0].endswith(".py") else ""
        raise UsageError(f"cannot run {command[0]}: {error.strerror}.{hint}") from None
    with forwarded_to(child):
        while hidden is not None and child.poll() is None:
            hidden.meanwhile(environment["WHYNAN_RUN"], child)
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(_POLL_SECONDS)
        return child.pid, child.wait()


def _die_of(number: int) -> int:
    """Die of the signal that ended the command, so that a shell sees the same status."""
    with contextlib.suppress(OSError, ValueError):
        signal.signal(number, signal.SIG_DFL)
    with contextlib.suppress(AttributeError, OSError):
        sys.stderr.flush()
    os.kill(os.getpid(), number)
    return 128 + number
