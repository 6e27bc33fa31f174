"""One watcher from start to end, the crash or the exit included."""

from __future__ import annotations

import contextlib
import dataclasses
import linecache
import math
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from traceback import walk_tb
from typing import Any, Literal

from torch import Tensor

from whynan.backend import device_asserts, torch_compat
from whynan.backend.free_memory import is_out_of_memory
from whynan.backend.tensors import PendingScalar, has_nan, is_bad, is_plain_float
from whynan.capture import calls
from whynan.capture.alarms import Alarm, Answer
from whynan.capture.symptoms import Crash, FailedFetch, FailedTest, LostDevice
from whynan.capture.tape import Entry
from whynan.config import Settings
from whynan.errors import Fault
from whynan.session import ranks
from whynan.session.host import Host
from whynan.session.responder import Responder
from whynan.support.sites import calling_site, raising_site
from whynan.watcher.attach import Attachment
from whynan.watcher.listener import RETIRED
from whynan.watcher.state import Watcher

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
    """Attaches a watcher to torch, passes its alarms to a responder, and judges how the program ends."""

    def __init__(self, settings: Settings, host: Host, shared_folder: str | None = None) -> None:
        settings.check()
        self._host = host
        self._owns_folder = shared_folder is None
        if self._owns_folder:
            with contextlib.suppress(OSError):
                shared_folder = tempfile.mkdtemp(prefix="whynan-")
        self.watcher = Watcher(settings, self._respond, self._add_over_ranks, shared_folder)
        self._responder = Responder(self.watcher, host)
        self._attachment = Attachment(self.watcher)
        self._wake_outer: Callable[[], None] | None = None

    def start(self) -> None:
        # A block inside a watched run has its own settings, so the outer watcher is suspended meanwhile.
        self._wake_outer = _active[-1].watcher.suspend() if _active else None
        _active.append(self)
        try:
            self._attachment.attach()
        except Exception as error:
            self.watcher.disable_after_error(error)
            self._attachment.detach()

    def _respond(self, alarm: Alarm) -> Answer:
        if not alarm.symptom.has_lost_device:
            self._attachment.updates.catch_up()
        return self._responder(alarm)

    def forget_reports(self) -> None:
        """In a forked child, they are the parent's."""
        self._responder = Responder(self.watcher, self._host)

    def _add_over_ranks(self, update: Any, flag: PendingScalar) -> PendingScalar:
        if not (update.notes.is_sharded or update.engine is not None or self.watcher.settings.drops_updates):
            return flag
        return ranks.add_over_ranks(self.watcher, update, flag)

    def end(self, error: BaseException | None = None, has_failed: bool = False) -> None:
        """Judge how the program ended, and let go of torch. `has_failed` is an exit with a status other than 0."""
        watcher = self.watcher
        if self not in _active:
            return
        self._responder.is_ending = True
        try:
            if any(isinstance(link, Fault) for link in _chain(error)):
                self._host.mark_uncaught_fault()
            elif watcher.listener.owner != RETIRED and not isinstance(error, KeyboardInterrupt):
                watcher.listener.pause()
                with torch_compat.without_function_modes():
                    self._judge_end(error, has_failed)
        except Exception as own_error:
            watcher.disable_after_error(own_error)
        finally:
            self._attachment.detach()
            position = _active.index(self)
            del _active[position]
            self._responder.close(is_process_ending=not self._owns_folder)
            if self._owns_folder and watcher.shared_folder is not None:
                shutil.rmtree(watcher.shared_folder, ignore_errors=True)
            if position < len(_active):
                # It ended before the one inside it, which now has to wake the next one out.
                _active[position]._wake_outer = self._wake_outer
            elif self._wake_outer is not None:
                self._wake_outer()

    def _judge_end(self, error: BaseException | None, has_failed: bool) -> None:
        watcher = self.watcher
        errors = list(_chain(error))
        if not any(map(device_asserts.has_lost_device, errors)):
            self._attachment.updates.catch_up()
        if watcher.listener.owner == RETIRED:
            return
        failure = watcher.loaders.failure
        site = (
            next(filter(None, (raising_site(link.__traceback__) for link in reversed(errors))), None) or calling_site()
        )
        alarm = None
        if failure is not None and any(id(link) == failure[1] for link in errors):
            symptom = FailedFetch(fetch=failure[0], error=errors[-1], had_gradients_on=failure[2])
            alarm = watcher.alarm(symptom, site=site, tentative=True)
        elif any(map(device_asserts.has_lost_device, errors)):
            alarm = watcher.alarm(LostDevice(error=errors[-1]), site=site)
        elif (tested := self._failed_test(errors, has_failed)) is not None:
            alarm = tested
        elif watcher.settings.light:
            pass  # Without a tape nothing can confirm what a message suggests.
        elif watcher.listener.is_untaped and any(
            _speaks_of_non_finite(link) and _has_at_hand(link, is_bad) for link in errors
        ):
            # No replay can reach the call that failed.
            alarm = watcher.alarm(Crash(error=errors[-1]), site=site)
        elif any(map(_speaks_of_non_finite, errors)) or (
            has_failed and not errors and not math.isfinite(watcher.pending.last_reading)
        ):
            alarm = watcher.alarm(Crash(error=errors[-1] if errors else None), site=site, tentative=True)
        elif errors and _has_at_hand(errors[-1], has_nan):
            alarm = watcher.alarm(Crash(error=errors[-1], is_unexplained=True), site=site, tentative=True)
        if alarm is not None and (broken := watcher.pending.broken) is not None:
            weights: Literal["moved", "overwritten"] = "moved" if broken.before is None else "overwritten"
            alarm = dataclasses.replace(alarm, snapshot=broken.before, weights=weights)
        if alarm is None or self._respond(alarm) is Answer.HARMLESS:
            self._attachment.updates.at_exit()

    def _failed_test(self, errors: list[BaseException], has_failed: bool) -> Alarm | None:
        """The script found its loss non-finite, and has made no update since."""
        watcher = self.watcher
        if watcher.pending.failed_test is None:
            return None
        alarm, gives_up = watcher.pending.failed_test
        assert isinstance(alarm.symptom, FailedTest)
        later = map(Entry._make, alarm.tape.entries[alarm.symptom.entry :])
        has_moved_on = alarm.tape is not watcher.tapes.current or any(entry.kind == calls.MODULE for entry in later)
        is_fatal = (bool(errors) or has_failed) and not has_moved_on
        error = errors[-1] if errors and is_fatal else None
        symptom = dataclasses.replace(alarm.symptom, ended_in_failure=is_fatal, error=error)
        newer = [tape for tape in watcher.tapes.all() if tape.first_slot > alarm.tape.first_slot]
        return dataclasses.replace(alarm, symptom=symptom, tapes=alarm.tapes + newer) if gives_up or is_fatal else None


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """The exception and those that it was raised from, outermost first."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        if isinstance(error, Exception):
            yield error
        error = error.__cause__ or error.__context__


def _has_at_hand(error: BaseException, is_suspect: Callable[[Tensor], bool]) -> bool:
    """Whether a variable of the frames that failed holds such a tensor. Only then is an error worth a replay."""
    if not isinstance(error, RuntimeError | IndexError | ValueError | AssertionError) or is_out_of_memory(error):
        return False
    variables = (value for frame, _ in walk_tb(error.__traceback__) for value in list(frame.f_locals.values()))
    return any(type(value) is Tensor and is_plain_float(value) and is_suspect(value) for value in variables)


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
