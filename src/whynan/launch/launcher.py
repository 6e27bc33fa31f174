"""The thin parent. It never imports torch: it starts the command, passes signals on, and sets the exit status."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable

from whynan import config
from whynan.channel import marks
from whynan.channel import plan as plans
from whynan.channel.plan import Job, Plan
from whynan.errors import FAULT_STATUS, USAGE_STATUS, UsageError
from whynan.launch import environments, interpreter
from whynan.launch.signals import forwarded_to
from whynan.support.messages import say

_SITE_FOLDER = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "child", "site")

# Starts a job in an environment, waits for it, and returns its process id and its exit status.
Runner = Callable[[Job, dict[str, str]], tuple[int, int]]


def launch(command: list[str], settings: config.Settings, folder: str | None = None) -> int:
    """Run the user's own job, watched, in their own files."""
    return launch_plan(Plan(Job(command, folder or os.getcwd())), settings)


def launch_plan(plan: Plan, settings: config.Settings) -> int:
    with temporary_folder() as scratch:
        status = watch(plan, settings, scratch, _run_in_the_open)
    return exit_status(status)


def temporary_folder() -> tempfile.TemporaryDirectory[str]:
    try:
        return tempfile.TemporaryDirectory(prefix="whynan-", ignore_cleanup_errors=True)
    except OSError as error:
        raise no_temporary_folder(error) from None


def no_temporary_folder(error: OSError) -> UsageError:
    return UsageError(f"cannot make a temporary folder: {error.strerror}. Set TMPDIR to one that is writable.")


def watch(plan: Plan, settings: config.Settings, scratch: str, run: Runner, is_shown: bool = True) -> int:
    """The job's status, or whynan's own for it. A signal that ended it gives its negative number."""
    interpreter.refuse_if_unreachable(plan.job.command)
    environment = environments.restored(plan.job, os.environ)
    job = plan.job if plan.job.environment is not None else environments.recorded(plan.job, environment)
    hash_seed = job.hash_seed or environment.get("PYTHONHASHSEED", "")
    if not hash_seed.isdigit():
        # Still random, but known, so that a rerun iterates over sets in the same order. 0 would turn it off.
        hash_seed = str(int.from_bytes(os.urandom(4)) or 1)
    job = job._replace(hash_seed=hash_seed)
    with contextlib.suppress(OSError):
        plans.write(scratch, plan._replace(job=job))
    environment |= settings.as_variables() | {
        "PYTHONHASHSEED": hash_seed,
        "PYTHONPATH": os.pathsep.join(filter(None, (_SITE_FOLDER, environment.get("PYTHONPATH")))),
        plans.RUN_VARIABLE: scratch,
        "WHYNAN_HOME": sys.prefix,
        "WHYNAN_START_FOLDER": job.folder,
    }
    command_id, status = run(job, environment)
    has_fault = marks.is_left(scratch, marks.FAULT) or (status > 0 and marks.is_left(scratch, marks.UNCAUGHT))
    # A job that a signal ended, long after a fault in evaluation, has to look so to its scheduler.
    if has_fault or (0 <= status < 128 and marks.is_left(scratch, marks.WENT_ON)):
        if is_shown and (last_word := marks.last_word(scratch, command_id)):
            say(last_word)
        return FAULT_STATUS
    if marks.is_left(scratch, marks.REFUSED):
        return USAGE_STATUS
    if plan.is_watched and is_shown and not marks.is_left(scratch, marks.WATCHED) and status >= 0:
        say(
            "nothing was watched: no process of this command imported torch where whynan could see it. "
            "If a wrapper replaces PYTHONPATH, keep its old value, or install whynan into the script's environment."
        )
    return status


def start(
    job: Job, environment: dict[str, str], streams: tuple[int | None, int | None, int | None] = (None, None, None)
) -> subprocess.Popen[bytes]:
    source, output, errors = streams
    try:
        return subprocess.Popen(
            job.command, env=environment, cwd=job.folder, close_fds=False, stdin=source, stdout=output, stderr=errors
        )
    except OSError as error:
        hint = " To run a script, put `python` before it." if job.command[0].endswith(".py") else ""
        raise UsageError(f"cannot run {job.command[0]}: {error.strerror}.{hint}") from None


def _run_in_the_open(job: Job, environment: dict[str, str]) -> tuple[int, int]:
    child = start(job, environment)
    with forwarded_to(child):
        return child.pid, child.wait()


def exit_status(status: int) -> int:
    """Dies of the signal that ended the command, if one did, so that a shell sees the same status."""
    if status >= 0:
        return status
    with contextlib.suppress(OSError, ValueError):
        signal.signal(-status, signal.SIG_DFL)
    with contextlib.suppress(AttributeError, OSError):
        sys.stderr.flush()
    os.kill(os.getpid(), -status)
    return 128 - status
