"""Make a stop reach the whole program. It is raised where the fault was seen, which may be a thread or a pool's worker.

Whoever waits for that worker would wait for ever, so it is sent a signal that ends it too. This module is loaded in
every Python of the command, with or without torch.
"""

from __future__ import annotations

import contextlib
import os
import signal
import sys
from types import FrameType

from whynan.channel import marks
from whynan.errors import FAULT_STATUS

# Ignored by default, so it does no harm to a process without whynan. Windows has none.
_WAKE = getattr(signal, "SIGURG", None)
# How long a stopped thread gets for its `finally` blocks before the main thread is stopped. A pool's never ends.
_THREAD_SECONDS = 3.0
# After this the process is ended by force: clean-up may wait for ever for a rank or a thread that has gone.
CLEAN_UP_SECONDS = 30.0


def listen(folder: str) -> None:
    def stop(number: int, frame: FrameType | None) -> None:
        threading = sys.modules.get("threading")
        is_leaving = isinstance(sys.exception(), SystemExit) or (threading and not threading.main_thread().is_alive())
        if is_leaving or not marks.is_left(folder, marks.FAULT):
            return
        wake_parent()
        if (processes := sys.modules.get("multiprocessing")) is not None:
            # Python waits for these at exit. A pool ends its own, which are daemons.
            for child in processes.active_children():
                if not child.daemon:
                    child.terminate()
        raise SystemExit(FAULT_STATUS)

    if _WAKE is not None:
        signal.signal(_WAKE, stop)


def wake_parent() -> None:
    """Stop the parent too, if `multiprocessing` started this process."""
    processes = sys.modules.get("multiprocessing")
    parent = None if processes is None else processes.parent_process()
    if _WAKE is not None and parent is not None and parent.is_alive():
        with contextlib.suppress(OSError):
            os.kill(parent.pid, _WAKE)


def wake_main_thread() -> None:
    """Stop the main thread too, if this is another."""
    import threading

    stopped, main = threading.current_thread(), threading.main_thread()

    def wake() -> None:
        stopped.join(_THREAD_SECONDS)
        if _WAKE is not None and main.ident is not None:
            signal.pthread_kill(main.ident, _WAKE)
        # The stopped thread may still be saving a checkpoint, so it gets much longer than other clean-up.
        stopped.join(10 * CLEAN_UP_SECONDS)
        exit_later()

    if stopped is not main:
        threading.Thread(target=wake, daemon=True).start()


def exit_later() -> None:
    import threading

    timer = threading.Timer(CLEAN_UP_SECONDS, os._exit, (FAULT_STATUS,))
    timer.daemon = True
    timer.start()
