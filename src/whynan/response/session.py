"""One watcher from start to end, the crash or the exit included."""

from __future__ import annotations

import contextlib
import linecache
import math
import re
import shutil
import tempfile
from collections.abc import Iterator
from typing import Any

from whynan import torch_compat
from whynan.config import Settings
from whynan.response.host import Host
from whynan.sites import calling_site, raising_site
from whynan.watcher.alarms import Alarm, Answer
from whynan.watcher.attach import Attachment
from whynan.watcher.state import RETIRED, Watcher

_ABOUT_NON_FINITE = re.compile(
    r"(?<![a-z])(nans?|inf|infs|infinity|infinite)(?![a-z])|finite|isnan|isinf|between 0 and 1|positive.definite"
    r"|satisfy the constraint|to be within the support|failed to converge|invalid (multinomial|numeric)",
    re.IGNORECASE,
)
_LINES_ABOVE_RAISE = 3
_active: list[Session] = []


def is_watching() -> bool:
    return bool(_active)


class Session:
    def __init__(self, settings: Settings, host: Host, shared_folder: str | None = None) -> None:
        settings.check()
        self._host = host
        self._responder: Any = None
        self.watcher = Watcher(settings, self._respond)
        self.watcher.agree = self._agree
        self._owns_folder = shared_folder is None
        self.watcher.shared_folder = shared_folder
        self._attachment = Attachment(self.watcher)
        self._suspended: tuple[int, int] | None = None

    def start(self) -> None:
        if _active:
            _active[-1]._suspend()
        _active.append(self)
        if self._owns_folder:
            with contextlib.suppress(OSError):
                self.watcher.shared_folder = tempfile.mkdtemp(prefix="whynan-")
        try:
            self._attachment.attach()
        except Exception as error:
            self.watcher.step_aside(error)
            self._attachment.detach()

    def _suspend(self) -> None:
        """A block inside a watched run has its own settings, so the outer watcher looks away meanwhile."""
        watcher = self.watcher
        self._suspended = watcher.owner, watcher.pause()
        watcher.retire()

    def _wake(self) -> None:
        if self._suspended is not None:
            (self.watcher.owner, depth), self._suspended = self._suspended, None
            self.watcher.losses = []
            self.watcher.turn_tape()
            self.watcher.resume(depth)

    def _respond(self, alarm: Alarm) -> Answer:
        if self._responder is None:
            # Loaded on the first alarm, so that a healthy run does not pay for it.
            from whynan.response.responder import Responder

            self._responder = Responder(self.watcher, self._host)
        return self._responder(alarm)  # type: ignore[no-any-return]

    def forget_reports(self) -> None:
        """In a forked child, they are the parent's."""
        self._responder = None

    def _agree(self, update: Any, saw_fault: bool) -> bool:
        if not update.notes.is_sharded and self.watcher.settings.on_fault != "skip":
            return saw_fault
        from whynan.response import ranks

        return ranks.any_rank_saw_fault(self.watcher, update, saw_fault)

    def end(self, error: BaseException | None = None, has_failed: bool = False) -> None:
        """Judge how the program ended, and let go of torch. `has_failed` is an exit with a status other than 0."""
        watcher = self.watcher
        if self not in _active:
            return
        try:
            if watcher.owner != RETIRED and not isinstance(error, KeyboardInterrupt):
                watcher.pause()
                with torch_compat.without_function_modes():
                    self._judge_end(error, has_failed)
        except Exception as own_error:
            watcher.step_aside(own_error)
        finally:
            self._attachment.detach()
            _active.remove(self)
            if self._responder is not None:
                self._responder.close()
            if self._owns_folder and watcher.shared_folder is not None:
                shutil.rmtree(watcher.shared_folder, ignore_errors=True)
            if _active:
                _active[-1]._wake()

    def _judge_end(self, error: BaseException | None, has_failed: bool) -> None:
        watcher = self.watcher
        errors = list(_chain(error))
        failure = watcher.loaders.failure
        site = (
            next(filter(None, (raising_site(link.__traceback__) for link in reversed(errors))), None) or calling_site()
        )
        alarm = None
        if failure is not None and any(id(link) == failure[1] for link in errors):
            alarm = watcher.alarm("collate", fetch=failure[0], error=errors[-1], site=site)
        elif any("device-side assert" in str(link) for link in errors):
            alarm = watcher.alarm("crash", error=errors[-1], site=site, is_device_lost=True)
        elif watcher.settings.light:
            pass  # Without a tape nothing can confirm what a message suggests.
        elif any(map(_speaks_of_non_finite, errors)) or (
            has_failed and not errors and not math.isfinite(watcher.last_reading)
        ):
            alarm = watcher.alarm("crash", error=errors[-1] if errors else None, site=site, tentative=True)
        if alarm is None or self._respond(alarm) is Answer.HARMLESS:
            self._attachment.updates.at_exit()


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """The exception and those that it was raised from, outermost first."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        if isinstance(error, Exception):
            yield error
        error = error.__cause__ or error.__context__


def _speaks_of_non_finite(error: BaseException) -> bool:
    """By its message, or by the test that raised it, as in a bare `assert loss.isfinite()`."""
    text, traceback = str(error)[:2000], error.__traceback__
    while traceback is not None and traceback.tb_next is not None:
        traceback = traceback.tb_next
    if traceback is not None:
        filename, line = traceback.tb_frame.f_code.co_filename, traceback.tb_lineno
        if linecache.getline(filename, line).lstrip().startswith(("assert", "raise")):
            text += " ".join(linecache.getline(filename, line - back) for back in range(_LINES_ABOVE_RAISE + 1))
    return _ABOUT_NON_FINITE.search(text) is not None
