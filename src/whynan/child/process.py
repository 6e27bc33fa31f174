"""A process under the launcher: it leaves marks for the parent, and judges how it ends."""

from __future__ import annotations

import atexit
import contextlib
import functools
import math
import multiprocessing.process
import os
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from whynan import config
from whynan.backend import torch_compat, world
from whynan.backend.patches import OWN_FRAME_HIDDEN, hide_frame
from whynan.channel import loss_log, marks, rerun_file
from whynan.channel import plan as plans
from whynan.child import failing, seeds, stopping, tracebacks
from whynan.errors import FAULT_STATUS
from whynan.incident import store
from whynan.incident.files import RERUN
from whynan.records import Report
from whynan.report import outline
from whynan.session.session import Session
from whynan.support.excerpts import printable

# How often a script may catch the stop and ask for another update, before it is ended without its `finally` blocks.
_STOPS_RAISED = 3


class WatchedProcess:
    """The `Host` of a session that covers a whole process."""

    prints_report = True
    writes_incident = True

    def __init__(self, folder: str) -> None:
        self._folder, self._plan = folder, plans.read(folder)
        self.trains_on = self._plan is None or self._plan.starts_file is None
        self._session = Session(config.load(), self, folder)
        self._is_ending = self._has_failed = False
        self._stops = 0
        self._at_end: list[Callable[[], object]] = []

    def start(self) -> None:
        seeds.after_torch(self._folder)
        self._session.start()
        marks.leave(self._folder, marks.WATCHED)
        tracebacks.hide_own_lines(self._end)
        self._own_excepthook = sys.excepthook
        atexit.register(lambda: self._end(getattr(sys, "last_value", None)))
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forked)
        self._hook_exits()
        if self._plan is not None:
            self._follow(self._plan)

    def _follow(self, plan: plans.Plan) -> None:
        watcher = self._session.watcher
        watcher.counts.expect_onset_at(plan.onset_step)
        if plan.last_step is not None:
            self._log_losses_until(plan.last_step, plan.seconds_past_last_step)
        if plan.thorough_from is not None:
            from whynan.child import thorough

            thorough.arm(watcher, plan.thorough_from, plan.checks_asserts)
        if plan.jump is not None:
            from whynan.resuming.jump import Jumper

            Jumper(watcher, plan.jump, self._folder).arm()
        if plan.handover is not None:
            from whynan.resuming.handover import Giver, SettingsKeeper

            SettingsKeeper(plan.handover.given_settings, self._folder).arm()
            if plan.handover.checkpoint:
                Giver(plan.handover.checkpoint).arm()
        if plan.survey_steps is not None:
            from whynan.child import survey

            survey.arm(watcher, self._folder, plan.survey_steps, self._at_end)

    def _log_losses_until(self, last_step: int, seconds_past: float) -> None:
        watcher = self._session.watcher
        writer = loss_log.LossWriter(self._folder, watcher.history.updates)
        deadline = math.inf

        def after_update() -> None:
            nonlocal deadline
            writer.write(world.own_rank())
            if watcher.counts.step > last_step:
                deadline = min(deadline, time.monotonic() + seconds_past)
            if time.monotonic() >= deadline:
                marks.leave(self._folder, loss_log.REACHED)
                raise SystemExit(0)

        watcher.call_after_each_update(after_update)

    def _hook_exits(self) -> None:
        exit_program, exit_at_once, run_process = sys.exit, os._exit, multiprocessing.process.BaseProcess.run

        @functools.wraps(exit_program)
        def exit(status: Any = None, /) -> Any:
            self._has_failed = status not in (None, 0)
            with OWN_FRAME_HIDDEN:
                exit_program(status)

        # `mp.spawn` catches a child's exception, and a forked child skips `atexit`.
        @functools.wraps(run_process)
        def run(process: Any) -> None:
            try:
                run_process(process)
            except BaseException as error:
                hide_frame(error)
                self._end(error)
                raise
            self._end(None)

        @functools.wraps(exit_at_once)
        def _exit(status: int) -> Any:
            try:
                if self._session.watcher.pending.failed_test is not None:
                    self._has_failed = status != 0
                    self._end(None)
            finally:
                exit_at_once(status)

        sys.exit, os._exit = exit, _exit
        multiprocessing.process.BaseProcess.run = run  # type: ignore[method-assign,assignment]

    def _forked(self) -> None:
        self._session.watcher.after_fork()
        self._session.forget_reports()

    def _end(self, error: BaseException | None) -> None:
        self._is_ending = True
        while self._at_end:
            self._at_end.pop()()
        has_failed = self._has_failed or (isinstance(error, SystemExit) and error.code not in (None, 0))
        has_died = error is not None and not isinstance(error, SystemExit)
        if multiprocessing.parent_process() is None:
            marks.leave(self._folder, marks.ENDED_BADLY if has_failed or has_died else marks.ENDED_WELL)
        self._session.end(error, has_failed)

    def mark_fault(self) -> None:
        marks.leave(self._folder, marks.FAULT)

    def mark_uncaught_fault(self) -> None:
        marks.leave(self._folder, marks.UNCAUGHT)

    def fail_at_end(self, report: Report, folder: Path | None) -> None:
        marks.leave(self._folder, marks.WENT_ON)
        self._leave_last_word(report, folder, is_last=False)

    def point_to(self, report: Report, folder: Path | None) -> None:
        self._leave_last_word(report, folder, is_last=True)

    def _leave_last_word(self, report: Report, folder: Path | None, is_last: bool) -> None:
        if folder is not None:
            pointer = f"More: whynan show {store.as_argument(folder)}"
            line = printable(f"see the report above: {outline.headline(report)}. {pointer}", 1000)
            marks.leave_last_word(self._folder, line, is_alone=is_last and not world.is_distributed())

    def extras(self, report: Report) -> dict[str, bytes]:
        watcher = self._session.watcher
        with contextlib.suppress(OSError, ValueError):
            if self._plan is not None:
                starts = seeds.all_recorded(self._folder)
                described = rerun_file.describe(
                    self._plan.job, starts, report, watcher.counts.last_clean_step, watcher.settings
                )
                return {RERUN: described}
        return {}

    def stop(self, report: Report, folder: Path | None) -> None:
        self._session.watcher.listener.retire()
        try:
            self.mark_fault()
            if not self._is_ending:
                self._spread_stop()
                failing.tell_at_exit(failing.Notice(outline.headline(report), report, folder), self._own_excepthook)
        finally:
            if not self._is_ending:
                self._raise_stop()

    def _spread_stop(self) -> None:
        torch_compat.register_step_pre_hook(self._raise_stop)
        if world.is_distributed():
            stopping.exit_later()  # Ranks have a launcher, which ends the others.
        else:
            self._at_end.append(stopping.wake_parent)
        stopping.wake_main_thread()

    def _raise_stop(self, *_: Any) -> None:
        """Again at each later update: a bare `except`, or a pool, may have swallowed it."""
        self._stops += 1
        if self._stops > _STOPS_RAISED and threading.current_thread() is threading.main_thread():
            stopping.wake_parent()
            with contextlib.suppress(AttributeError, OSError, ValueError):
                sys.stdout.flush()
            os._exit(FAULT_STATUS)
        # A tracker learns the status by wrapping this function.
        sys.exit(FAULT_STATUS)
