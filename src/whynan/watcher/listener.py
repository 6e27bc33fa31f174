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
    """The watcher's switch: one thread is listened to, and only while the script's own code runs."""

    def __init__(self) -> None:
        self.owner = get_ident()
        self._per_thread = local()
        self._notice_end_of_thread()
        # The owner's thread while the script's own code runs. One comparison tells every hook whether to act.
        self.listening = self.owner
        self.mode: Any = None
        self.is_capturing = False
        # While resting, the mode stays off after a pause. It is then owed, until the rest has ended.
        self.is_resting = self.owes_mode = False
        # Set during a replay, to hear of the calls that the hooks otherwise pass straight on.
        self.observer: ReplayHooks | None = None

    @property
    def is_listening(self) -> bool:
        """To this thread, now."""
        return self.listening == get_ident()

    def pause(self) -> int:
        """Stop listening, and take the mode off: inside a module it would cost time and disable fast paths."""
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
        if self.is_resting:
            self.owes_mode |= depth >= 0
        elif self.owner == RETIRED:
            return
        elif depth == 0:
            push_function_mode(self.mode)
        elif self.owes_mode:
            self.owes_mode = False
            (torch_compat.insert_lowest_function_mode if function_mode_count() else push_function_mode)(self.mode)
        elif depth > 0:
            torch_compat.insert_function_mode(self.mode, depth)

    def retire(self) -> None:
        self.owner = self.listening = RETIRED

    def _notice_end_of_thread(self) -> None:
        """The next thread often gets the same id, but it does not have the function mode."""
        thread, alive = get_ident(), weakref.ref(self)

        def release() -> None:
            if (listener := alive()) is not None and listener.owner == thread:
                listener.owner = listener.listening = ENDED

        if not hasattr(self._per_thread, "end"):
            self._per_thread.end = threads.AtThreadEnd(release)

    @contextlib.contextmanager
    def _hooks_routed_to(self, replay: ReplayHooks) -> Iterator[None]:
        previous, self.observer = self.observer, replay
        try:
            yield
        finally:
            self.observer = previous
