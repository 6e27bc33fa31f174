"""`with whynan.watch():`, for notebooks and tests."""

from __future__ import annotations

import os
import threading
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any

from whynan import config
from whynan.errors import Fault, UsageError
from whynan.support import torch_support

if TYPE_CHECKING:
    from whynan.records import Report


class Halt(BaseException):
    """Unwinds the block past any `except Exception` in it. `watch` turns it into a `Fault`."""


class _BlockHost:
    prints_report = False
    trains_on = True

    def __init__(self, writes_incident: bool) -> None:
        self.writes_incident = writes_incident
        self.fault: Fault | None = None
        self.is_ending = self.has_stopped = False
        self.retire: Any = None
        self.unwind: Any = None
        self._opened_in = os.getpid(), threading.get_ident()

    def mark_fault(self) -> None:
        """Nobody waits outside."""

    def mark_uncaught_fault(self) -> None:
        """It leaves the block by itself."""

    def fail_at_end(self, report: Report, folder: Path | None) -> None:
        from whynan.session.host import fault_of

        self.fault = self.fault or fault_of(report, folder)

    def point_to(self, report: Report, folder: Path | None) -> None:
        """The `Fault` holds the report."""

    def extras(self, report: Report) -> dict[str, bytes]:
        return {}

    def stop(self, report: Report, folder: Path | None) -> None:
        from whynan.session.host import fault_of

        self.fault, self.has_stopped = fault_of(report, folder), True
        self.retire()
        if self._opened_in != (os.getpid(), threading.get_ident()) and not self.is_ending:
            # A pool hands an Exception to whoever waits for its worker. Anything else kills the worker, and hangs them.
            raise self.fault
        if not self.is_ending:
            self.unwind(str(self.fault))


class watch:
    """Watch the block, and raise `Fault` at its first real fault, with the weights intact.

    An argument that is left out comes from `WHYNAN_*` variables or `[tool.whynan]`, as for the command. With
    `incident=False` nothing is written to disk.
    """

    def __init__(
        self,
        *,
        out: str | os.PathLike[str] | None = None,
        on_fault: str | None = None,
        fix_seconds: float | None = None,
        max_skips: int | None = None,
        save_state: bool | None = None,
        tape_all: bool | None = None,
        spikes: bool | None = None,
        spike_factor: float | None = None,
        incident: bool = True,
    ) -> None:
        try:
            self._settings = config.load(
                out=out,
                tape_all=tape_all,
                spikes=spikes,
                spike_factor=spike_factor,
                on_fault=on_fault,
                fix_seconds=fix_seconds,
                max_skips=max_skips,
                save_state=save_state,
                light=False,
            )
        except UsageError as error:
            raise ValueError(str(error)) from None
        self._writes_incident = incident
        self._running: list[tuple[Any, _BlockHost]] = []

    def __enter__(self) -> None:
        import torch

        torch_support.require(torch.__version__)
        from whynan.session.session import Session

        host = _BlockHost(self._writes_incident)
        session = Session(self._settings, host)
        host.retire, host.unwind = session.watcher.listener.retire, self._unwind
        session.start()
        self._running.append((session, host))

    def _unwind(self, text: str) -> None:
        raise Halt(text)

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        __tracebackhide__ = True
        session, host = self._running.pop()
        host.is_ending = True
        session.end(error)
        if host.fault is None or isinstance(error, KeyboardInterrupt):
            return
        if error is not None and not host.has_stopped and not isinstance(error, SystemExit):
            return  # The block has failed for a reason of its own, long after a fault in evaluation.
        if error is host.fault:
            return
        if isinstance(error, Halt) and isinstance(error.__context__, KeyboardInterrupt):
            raise error.__context__ from host.fault
        if isinstance(error, Halt):
            raise host.fault.with_traceback(_without_own_frames(traceback)) from None
        raise host.fault from error


class UnboundedWatch(watch):
    """For a callback, which has no block around the training to turn a `Halt` into a `Fault`."""

    def _unwind(self, text: str) -> None:
        self.__exit__(None, None, None)

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if self._running:
            super().__exit__(kind, error, traceback)


def _without_own_frames(traceback: TracebackType | None) -> TracebackType | None:
    from whynan.support.sites import is_own

    entry = traceback
    while entry is not None and entry.tb_next is not None:
        if is_own(entry.tb_next.tb_frame.f_code):
            entry.tb_next = entry.tb_next.tb_next
        else:
            entry = entry.tb_next
    return traceback
