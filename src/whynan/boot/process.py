"""A process under the launcher: it leaves marks for the parent, and judges how it ends."""

from __future__ import annotations

import atexit
import contextlib
import functools
import multiprocessing.process
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from whynan import config, marks
from whynan.boot import seeds, tracebacks
from whynan.errors import FAULT_STATUS
from whynan.response.session import Session
from whynan.watcher.alarms import Alarm
from whynan.watcher.patches import hide_frame
from whynan.watcher.state import BUSY

if TYPE_CHECKING:
    from whynan.records import Report

# A rank's clean-up may wait in a collective for ranks that have gone.
_CLEAN_UP_SECONDS = 30.0


class WatchedProcess:
    prints_report = True
    writes_incident = True

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._session = Session(config.load(), self, folder)
        self._is_ending = self._has_failed = False
        self._at_end: list[Callable[[], object]] = []

    def start(self) -> None:
        seeds.after_torch(self._folder)
        self._session.start()
        marks.leave(self._folder, marks.WATCHED)
        tracebacks.hide_own_lines(self._end)
        atexit.register(lambda: self._end(getattr(sys, "last_value", None)))
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forked)
        self._hook_exits()
        if os.environ.get("WHYNAN_RERUN"):
            from whynan.boot import thorough

            thorough.arm(
                self._session.watcher, int(os.environ["WHYNAN_RERUN_FROM"]), "WHYNAN_RERUN_CHECKS" in os.environ
            )
        if os.environ.get("WHYNAN_HEADROOM"):
            from whynan.headroom import survey

            survey.arm(self._session.watcher, self._folder, int(os.environ["WHYNAN_HEADROOM"]), self._at_end)

    def _hook_exits(self) -> None:
        exit_program, run_process = sys.exit, multiprocessing.process.BaseProcess.run

        @functools.wraps(exit_program)
        def exit(status: Any = None, /) -> Any:
            self._has_failed = status not in (None, 0)
            try:
                exit_program(status)
            except BaseException as error:
                hide_frame(error)
                raise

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

        sys.exit = exit
        multiprocessing.process.BaseProcess.run = run  # type: ignore[method-assign,assignment]

    def _forked(self) -> None:
        watcher = self._session.watcher
        if watcher.listening == BUSY or watcher.owner != threading.get_ident():
            # A loader's worker, or a helper of some module's.
            watcher.retire()
        else:
            watcher.roots.active, watcher.last_reading = [], 0.0
            for _, notes in watcher.optimizers.items():
                notes.skips, notes.first_skip, notes.last_skip = 0, None, None
        self._session.forget_reports()

    def _end(self, error: BaseException | None) -> None:
        self._is_ending = True
        while self._at_end:
            self._at_end.pop()()
        self._session.end(error, self._has_failed)

    def mark_fault(self) -> None:
        marks.leave(self._folder, marks.FAULT)

    def extras(self, alarm: Alarm, report: Report) -> dict[str, bytes]:
        from whynan import reruns

        with contextlib.suppress(OSError, ValueError):
            return {
                reruns.FILE: reruns.describe(
                    self._folder, seeds.all_recorded(self._folder), report, alarm.last_clean_step
                )
            }
        return {}

    def stop(self, report: Report, folder: Path | None) -> None:
        self._session.watcher.retire()
        if folder is not None:
            self._leave_last_word(report, folder)
        if self._is_ending:
            return
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            timer = threading.Timer(_CLEAN_UP_SECONDS, os._exit, (FAULT_STATUS,))
            timer.daemon = True
            timer.start()
        raise SystemExit(FAULT_STATUS)

    def _leave_last_word(self, report: Report, folder: Path) -> None:
        from whynan.report import terminal, wording
        from whynan.response.filing import pointer_to

        line = terminal.clean(f"see the report above: {wording.headline(report)}. {pointer_to(folder)}")
        marks.leave_last_word(self._folder, line, is_alone="ranks" not in report.environment)
