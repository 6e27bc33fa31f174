"""Run an incident's job again from the same seeds, with a patch in place and the user's files untouched."""

from __future__ import annotations

import json
import signal
import subprocess
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from whynan import config
from whynan.incident import store
from whynan.launch import launcher, loss_log, marks, stand_ins, stopping
from whynan.launch.reruns import Plan
from whynan.patch.files import Patch
from whynan.records import Reading, Report

_INTERRUPTS = (-signal.SIGINT, -signal.SIGTERM, 128 + signal.SIGINT)


@dataclass
class CheckedRun:
    """What came of one run."""

    # By the number of their optimizer.
    readings: dict[int, list[Reading]] = field(default_factory=dict)
    steps: int = 0
    # It was ended on purpose, at the last step that was asked for.
    was_stopped: bool = False
    status: int = 0
    fault: Report | None = None
    last_output: str = ""
    was_watched: bool = False
    # The patched files that no process ran.
    unused: list[Path] = field(default_factory=list)

    @property
    def failure(self) -> str:
        has_failed = self.status and not self.was_stopped
        return f"the job failed with status {self.status}: {self.last_output}" if has_failed else ""


def run_with(
    patch: Patch, plan: Plan, last_step: int, rank: int, fix_seconds: float, watching: dict[str, str] | None = None
) -> CheckedRun:
    """`watching` is the environment of a rerun, if this is to be one."""
    log, run, reached_at = loss_log.LossLog(rank), CheckedRun(), list[float]()
    columns = "  step", MofNCompleteColumn(), BarColumn(), TimeElapsedColumn()
    console = Console(stderr=True)
    with (
        tempfile.TemporaryDirectory(prefix="whynan-check-") as name,
        open(Path(name, "output"), "w+b") as output,
        # Refreshed from `meanwhile` and not from a thread, since the launcher forks.
        Progress(*columns, console=console, transient=True, auto_refresh=False, disable=not console.is_terminal) as bar,
    ):
        folder, task = Path(name), bar.add_task("", total=last_step + 1)
        copies = {str(path): str(folder / f"{number}.py") for number, path in enumerate(patch.files)}
        for file, copy in zip(patch.files.values(), copies.values(), strict=True):
            Path(copy).write_bytes(file.encoded())

        def meanwhile(scratch: str, child: subprocess.Popen[bytes]) -> None:
            log.catch_up(scratch)
            bar.update(task, completed=log.steps, refresh=True)
            reached_at.extend([time.monotonic()] if not reached_at and marks.is_left(scratch, loss_log.REACHED) else [])
            if reached_at and time.monotonic() - reached_at[0] > stopping.CLEAN_UP_SECONDS:
                child.terminate()  # Only a worker has ended, and its parent would wait for ever.

        def afterwards(scratch: str, status: int) -> int:
            log.catch_up(scratch)
            run.was_stopped, run.was_watched = (
                marks.is_left(scratch, mark) for mark in (loss_log.REACHED, marks.WATCHED)
            )
            if status in _INTERRUPTS and not run.was_stopped:
                raise KeyboardInterrupt
            run.unused = [
                Path(path) for path, copy in copies.items() if not marks.is_left(scratch, stand_ins.mark_of(copy))
            ]
            run.status = status
            return 0

        variables = {**plan.variables(), stand_ins.VARIABLE: json.dumps(copies), loss_log.VARIABLE: str(last_step)}
        variables |= watching or {}
        settings = config.Settings(out=folder / "incidents", fix_seconds=fix_seconds, tape_all=True)
        settings = plan.watching_like_the_run(settings)
        launcher.launch(plan.command, settings, variables, plan.folder, afterwards, launcher.Hidden(output, meanwhile))
        if any(settings.out.glob("*/report.json")):
            run.fault = store.read_report(store.locate(None, settings.out))
        output.seek(max(0, output.seek(0, 2) - 4096))
        run.last_output = "".join(output.read().decode(errors="replace").strip().splitlines()[-1:])
    run.readings, run.steps = log.readings, log.steps
    return run
