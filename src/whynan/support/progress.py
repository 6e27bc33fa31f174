"""Tell the user what a long diagnosis is doing."""

from __future__ import annotations

import contextlib
import math
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import TextIO

from whynan.support.messages import say

FIRST_WORD_SECONDS, INTERVAL_SECONDS = 5.0, 10.0
STALL_SECONDS = 60.0


class Progress:
    """The current stage of a diagnosis, and the deadline that a signal has set for it."""

    def __init__(self) -> None:
        self.doing = ""
        # Counted by the replay that is running.
        self.operators = 0
        # Set when a signal asks the process to end.
        self.is_hurried = False
        self.deadline = math.inf

    def begin(self, doing: str) -> None:
        self.doing, self.operators = doing, 0

    def calm_down(self) -> None:
        self.is_hurried, self.deadline = False, math.inf

    def hurry(self, seconds: float) -> None:
        self.is_hurried, self.deadline = True, min(self.deadline, time.monotonic() + seconds)

    @contextlib.contextmanager
    def shown(self) -> Iterator[None]:
        """Print the stage now and then during the block, from a thread: one operator or wait can take long."""
        has_ended = threading.Event()
        # The stream as it is now: a replay redirects it.
        ticker = threading.Thread(target=self._tick, args=(has_ended, sys.stderr), daemon=True)
        with contextlib.suppress(RuntimeError):  # No room for a thread's stack, or Python is shutting down.
            ticker.start()
        try:
            yield
        finally:
            has_ended.set()
            if ticker.is_alive():
                ticker.join()

    @contextlib.contextmanager
    def unless_stalled(self, give_up: Callable[[], object]) -> Iterator[None]:
        """Call `give_up`, from a thread, if no operator of the block's replay ends for `STALL_SECONDS`."""
        has_ended = threading.Event()

        def keep_watch() -> None:
            counted = self.operators
            while not has_ended.wait(STALL_SECONDS):
                if self.operators == counted:
                    give_up()
                counted = self.operators

        threading.Thread(target=keep_watch, daemon=True).start()
        try:
            yield
        finally:
            has_ended.set()

    def _tick(self, has_ended: threading.Event, stream: TextIO) -> None:
        started, pause = time.monotonic(), FIRST_WORD_SECONDS
        while not has_ended.wait(pause):
            pause = INTERVAL_SECONDS
            count = f", {self.operators:,} operators so far" if self.operators else ""
            say(f"{self.doing}{count} ({time.monotonic() - started:.0f} s into the diagnosis)", stream)
