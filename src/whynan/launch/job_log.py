"""Keep what a rehearsed job prints, and pass it on if the user is to see it."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import threading
import time
from collections import deque
from pathlib import Path
from typing import TextIO

from whynan.support.state_folder import state_folder

_LOGS_IN_STATE_FOLDER = 10
_BLOCK_BYTES, _LONGEST_LINE, _REFUSALS_KEPT = 1 << 16, 4096, 3
# A daemon that the job has left behind may hold its output open for ever.
_DRAIN_SECONDS = 2.0
# How shells, C, Rust and SQLite report what the fence does.
_REFUSAL = re.compile(rb"(?i)permission denied|readonly database")
_ERROR = re.compile(r"(?:\[rank\d+\]: *)?([\w.]*(?:Error|Exception): .+)")


class JobLog:
    """The output of one run. `path` is None if it could not be kept."""

    def __init__(self, incident: Path | None, is_shown: bool) -> None:
        self.path, self._file = _create(incident)
        self.refusals: deque[str] = deque(maxlen=_REFUSALS_KEPT)
        self.last_line = ""
        # The last lines of Python's tracebacks.
        self.errors: deque[str] = deque(maxlen=_REFUSALS_KEPT)
        self._threads: list[threading.Thread] = []
        self._job_ends: list[int] = []
        for stream in (sys.stdout, sys.stderr) if is_shown else (None,):
            ours, theirs = _terminal() if stream is not None and stream.isatty() else os.pipe()
            self._job_ends.append(theirs)
            self._threads.append(threading.Thread(target=self._copy, args=(ours, stream), daemon=True))

    @property
    def descriptors(self) -> tuple[int, int]:
        """For the job's standard output and standard error."""
        return self._job_ends[0], self._job_ends[-1]

    def let_go_of_descriptors(self) -> None:
        for descriptor in self._job_ends:
            os.close(descriptor)

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def finish(self) -> None:
        deadline = time.monotonic() + _DRAIN_SECONDS
        for thread in self._threads:
            if thread.ident is not None:
                thread.join(max(0, deadline - time.monotonic()))
        if self._file is not None and not any(thread.is_alive() for thread in self._threads):
            os.close(self._file)

    def _copy(self, source: int, stream: TextIO | None) -> None:
        unfinished = b""
        # A terminal reports its end as an error.
        with contextlib.suppress(OSError):
            while block := os.read(source, _BLOCK_BYTES):
                # Neither a full disk nor a reader that has gone may stop the job.
                with contextlib.suppress(OSError):
                    if self._file is not None:
                        os.write(self._file, block)
                with contextlib.suppress(OSError, ValueError):
                    if stream is not None:
                        stream.buffer.write(block)
                        stream.buffer.flush()
                *lines, unfinished = re.split(rb"[\r\n]", unfinished[-_LONGEST_LINE:] + block)
                self._note(lines)
        self._note([unfinished])
        os.close(source)

    def _note(self, lines: list[bytes]) -> None:
        for line in filter(bytes.strip, lines):
            self.last_line = line[-_LONGEST_LINE:].decode(errors="replace").strip()
            if error := _ERROR.match(self.last_line):
                self.errors.append(error[1])
            if _REFUSAL.search(line) and self.last_line not in self.refusals:
                self.refusals.append(self.last_line)


def _terminal() -> tuple[int, int]:
    """So that the job draws its colours and bars as it would without a log."""
    if sys.platform == "win32":
        return os.pipe()
    import termios
    import tty

    ours, theirs = os.openpty()
    tty.setraw(theirs)
    with contextlib.suppress(termios.error):
        termios.tcsetwinsize(theirs, termios.tcgetwinsize(sys.stderr))
    return ours, theirs


def _create(incident: Path | None) -> tuple[Path | None, int | None]:
    """In the incident, or else among the latest few in the state folder."""
    for folder in filter(None, (incident, state_folder() / "logs")):
        with contextlib.suppress(OSError):
            folder.mkdir(0o700, parents=True, exist_ok=True)
            numbers = sorted(int(found[1]) for name in os.listdir(folder) if (found := _number_in(name)))
            for number in numbers[: 1 - _LOGS_IN_STATE_FOLDER] if folder != incident else ():
                (folder / f"rehearsal-{number}.log").unlink(missing_ok=True)
            path = folder / f"rehearsal-{max(numbers, default=0) + 1}.log"
            return path, os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o600)
    return None, None


def _number_in(name: str) -> re.Match[str] | None:
    return re.fullmatch(r"rehearsal-(\d+)\.log", name)
