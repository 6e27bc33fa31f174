"""Rehearse an incident's job from the same seeds, with a patch in place."""

from __future__ import annotations

import signal
import subprocess
import time
from dataclasses import dataclass, field
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from whynan import config
from whynan.channel import loss_log, marks
from whynan.channel.plan import Plan
from whynan.child import stopping
from whynan.config import Policy
from whynan.incident import store
from whynan.launch.job_log import JobLog
from whynan.launch.rehearsals import Rehearsal
from whynan.launch.reruns import FailedJob
from whynan.launch.starts import Start
from whynan.records import Reading, Report
from whynan.source.patch import Patch
from whynan.support.secrets import masked

_INTERRUPTS = (-signal.SIGINT, -signal.SIGTERM, 128 + signal.SIGINT)


@dataclass
class CheckedRun:
    """What came of one run."""

    status: int
    log: JobLog
    # By the number of their optimizer.
    readings: dict[int, list[Reading]]
    steps: int
    # It was ended on purpose, at the last step that was asked for.
    was_stopped: bool
    was_watched: bool
    # The watched processes ended well, whatever became of a shell script around them.
    ended_well: bool = False
    fault: Report | None = None
    has_jumped: bool = False
    # A checkpoint brought old settings, and whynan put the patched ones back.
    has_kept_settings: bool = False
    # The files that it read tensors from before it began to train.
    loaded: list[str] = field(default_factory=list)
    # The patched files that no process read.
    unused: list[Path] = field(default_factory=list)

    @property
    def failure(self) -> str:
        # A wrapper's `| tee train.log` fails on the fence, through no fault of the patch.
        is_wrappers = self.ended_well and bool(self.log.refusals)
        has_failed = self.status and not (self.was_stopped or is_wrappers)
        cause = self.log.errors[-1] if self.log.errors else self.log.last_line
        return f"the job failed with status {self.status}: {masked(cause)}" if has_failed else ""

    def fails_like(self, other: CheckedRun) -> bool:
        mine, theirs = ([*run.log.errors][-1:] or [*run.log.refusals][-1:] for run in (self, other))
        return bool(mine) and mine == theirs


class Checker:
    """Runs the job out of sight, and reads the losses of the rank that failed."""

    def __init__(self, failed: FailedJob, rehearsal: Rehearsal, rank: int, seconds_past: float) -> None:
        # How long a job may go on past the last step, to reach its end.
        self.seconds_past = seconds_past
        self.failed, self.rehearsal, self._rank = failed, rehearsal, rank
        self.start = Start("as it would by itself")

    def run(
        self, patch: Patch, last_step: int, fix_seconds: float, plan: Plan | None = None, on_fault: Policy = "stop"
    ) -> CheckedRun:
        losses, reached_at = loss_log.LossLog(self._rank), list[float]()
        columns = "  step", MofNCompleteColumn(), BarColumn(), TimeElapsedColumn()
        console = Console(stderr=True)
        # Refreshed from `meanwhile` and not from a thread, since the launcher forks.
        bar = Progress(*columns, console=console, transient=True, auto_refresh=False, disable=not console.is_terminal)
        task = bar.add_task("", total=last_step + 1)

        def meanwhile(scratch: str, child: subprocess.Popen[bytes]) -> None:
            losses.catch_up(scratch)
            bar.update(task, completed=losses.steps, refresh=True)
            if not reached_at and marks.is_left(scratch, loss_log.REACHED):
                reached_at.append(time.monotonic())
            if reached_at and time.monotonic() - reached_at[0] > stopping.CLEAN_UP_SECONDS:
                child.terminate()  # Only a worker has ended, and its parent would wait for ever.

        plan = self.start.applied_to(plan or self.failed.plan())
        command = patch.command_for(plan.job.command) or plan.job.command
        plan = plan._replace(job=plan.job._replace(command=command), last_step=last_step)
        plan = plan._replace(seconds_past_last_step=self.seconds_past)
        settings = self.failed.watching_like_the_run(
            config.Settings(fix_seconds=fix_seconds, tape_all=True, on_fault=on_fault)
        )
        patched = {path: file.encoded() for path, file in patch.files.items()}
        with bar, self.rehearsal.run(plan, settings, patched, meanwhile) as (status, scratch, log):
            losses.catch_up(scratch)
            was_stopped, was_watched = (marks.is_left(scratch, mark) for mark in (loss_log.REACHED, marks.WATCHED))
            if status in _INTERRUPTS and not was_stopped:
                raise KeyboardInterrupt
            run = CheckedRun(status, log, losses.readings, losses.steps, was_stopped, was_watched)
            run.ended_well = marks.is_left(scratch, marks.ENDED_WELL) and not marks.is_left(scratch, marks.ENDED_BADLY)
            run.has_jumped, run.loaded = marks.is_left(scratch, marks.JUMPED), marks.loaded(scratch)
            run.has_kept_settings = marks.is_left(scratch, marks.KEPT_SETTINGS)
            run.unused = [path for at, path in enumerate(patched) if not marks.is_left(scratch, marks.was_read(at))]
            if any(Path(scratch).glob("*/report.json")):
                run.fault = store.read_report(store.locate(None, Path(scratch)))
        return run
