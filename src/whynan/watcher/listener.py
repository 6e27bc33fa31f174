"""Which thread the hooks listen to, and whether they listen at all."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from threading import get_ident, local
from typing import Any

from whynan.backend import torch_compat
from whynan.backend.torch_compat import function_mode_count, pop_function_mode, push_function_mode
from whynan.capture.capture import ReplayHooks
from whynan.watcher import threads

# In place of a thread's id.
BUSY, RETIRED, ENDED = 0, -1, 1


class Listener:
    """The watcher's switch: one thread is listened to, and only while the script's own code runs.

    `listening` is that thread's id, so that one comparison tells a hook whether to act. It changes like this:

        the owner's id  --pause, begin_call-->  BUSY  --resume, end_call-->  the owner's id
        the owner's id  --its thread ends-->  ENDED  --move_to_this_thread-->  a new owner's id
        any  --retire-->  RETIRED  --wake-->  the owner's id
    """

    def __init__(self) -> None:
        self.owner = self.listening = get_ident()
        self._per_thread = local()
        self._notice_end_of_thread()
        # The function mode. There is none under `--light`.
        self.mode: Any = None
        # In an untaped stretch, `resume` leaves the mode off.
        self.is_untaped = False
        # It was left off, so the first `resume` after that stretch has to put it back.
        self._is_mode_put_aside = False
        # While a CUDA graph is captured, nothing may be read.
        self.is_capturing = False
        self._depth_before_capture = -1
        # Set during a replay, to hear of the calls that the hooks otherwise pass straight on.
        self.observer: ReplayHooks | None = None

    @property
    def is_listening(self) -> bool:
        """To this thread, now."""
        return self.listening == get_ident()

    @property
    def is_between_calls(self) -> bool:
        """Whether the watch could move to another thread now."""
        return self.listening == self.owner != RETIRED

    def listen_through(self, mode: Any) -> None:
        self.mode = mode
        push_function_mode(mode)

    def begin_call(self) -> None:
        """Like `pause`, for a call that the mode has heard. torch has taken the mode off already."""
        self.listening = BUSY

    def end_call(self) -> None:
        self.listening = self.owner

    def pause(self) -> int:
        """Stop listening, and take the mode off: inside a module it would cost time and disable fast paths.

        Returns how many modes lay above it, or -1 if it was not on.
        """
        self.listening = BUSY
        if self.mode is None or not function_mode_count():
            return -1
        top = pop_function_mode()
        if top is self.mode:
            return 0
        push_function_mode(top)
        return torch_compat.remove_function_mode(self.mode)

    def resume(self, depth: int) -> None:
        self.listening = self.owner
        if self.is_untaped:
            self._is_mode_put_aside |= depth >= 0
        elif self.owner == RETIRED:
            return
        elif depth == 0:
            push_function_mode(self.mode)
        elif self._is_mode_put_aside:
            self._is_mode_put_aside = False
            if function_mode_count():
                torch_compat.insert_lowest_function_mode(self.mode)
            else:
                push_function_mode(self.mode)
        elif depth > 0:
            torch_compat.insert_function_mode(self.mode, depth)

    def begin_untaped(self) -> None:
        self.is_untaped = True

    def end_untaped(self) -> None:
        self.is_untaped = False

    def put_mode_aside(self) -> None:
        """For a caller that has taken it off itself, in an untaped stretch."""
        self._is_mode_put_aside = True

    def begin_graph_capture(self) -> None:
        self._depth_before_capture, self.is_capturing = self.pause(), True

    def end_graph_capture(self) -> None:
        if self.is_capturing and self.listening == BUSY:
            self.is_capturing = False
            self.resume(self._depth_before_capture)

    def move_to_this_thread(self) -> None:
        self._notice_end_of_thread()
        self.owner = self.listening = get_ident()
        self._is_mode_put_aside = False
        if self.mode is not None:
            torch_compat.remove_function_mode(self.mode)
            torch_compat.insert_function_mode(self.mode, function_mode_count())

    def retire(self) -> None:
        self.owner = self.listening = RETIRED

    def wake(self, owner: int, depth: int) -> None:
        self.owner = owner
        self.resume(depth)

    def _notice_end_of_thread(self) -> None:
        """The next thread often gets the same id, but it does not have the function mode."""
        thread, alive = get_ident(), weakref.ref(self)

        def release() -> None:
            if (listener := alive()) is not None and listener.owner == thread:
                listener.owner = listener.listening = ENDED

        if not hasattr(self._per_thread, "end"):
            self._per_thread.end = threads.AtThreadEnd(release)

    @contextlib.contextmanager
    def hooks_routed_to(self, replay: ReplayHooks) -> Iterator[None]:
        previous, self.observer = self.observer, replay
        try:
            yield
        finally:
            self.observer = previous
