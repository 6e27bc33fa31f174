"""Landlock, by which Linux refuses every write that the view missed: https://docs.kernel.org/userspace-api/landlock.html

It binds one thread and all that this starts, and is never lifted. So a throwaway thread starts the fenced process.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import struct
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

Result = TypeVar("Result")

# The same on every architecture that torch runs on.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = _PATH_BENEATH = 1
_NO_NEW_PRIVILEGES = 38
_WRITE_FILE, _TRUNCATE = 1 << 1, 1 << 14
# Bits 4 to 13: removing a folder or a file, making each kind of file, and moving one to another folder.
_CHANGE_FOLDER = (1 << 14) - (1 << 4)
# Version 1 refuses every move to another folder, and truncation can be refused from version 3.
_OLDEST_VERSION, _VERSION_WITH_TRUNCATE = 2, 3
# CUDA's driver names its threads by writing under /proc.
_WRITABLE_FILES, _SHARED_MEMORY = ("/dev", "/proc"), "/dev/shm"


@functools.cache
def _version() -> int:
    return _call(_CREATE_RULESET, None, 0, _ASK_VERSION, may_fail=True) if sys.platform == "linux" else 0


def is_available() -> bool:
    return _version() >= _OLDEST_VERSION


def start_fenced(start: Callable[[], Result], *writable: str) -> Result:
    """Call `start`. The processes that it starts can write only to those folders, to devices and to shared memory."""
    outcome = Future[Result]()

    def run() -> None:
        try:
            _fence_this_thread(writable)
            outcome.set_result(start())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join()
    return outcome.result()


def _fence_this_thread(writable: tuple[str, ...]) -> None:
    to_files = _WRITE_FILE | (_TRUNCATE if _version() >= _VERSION_WITH_TRUNCATE else 0)
    everything = to_files | _CHANGE_FOLDER
    allowed = dict.fromkeys(_WRITABLE_FILES, to_files) | dict.fromkeys((_SHARED_MEMORY, *writable), everything)
    handled = struct.pack("=Q", everything)
    with contextlib.ExitStack() as descriptors:
        ruleset = _call(_CREATE_RULESET, handled, len(handled), 0)
        descriptors.callback(os.close, ruleset)
        for folder, rights in allowed.items():
            with contextlib.suppress(FileNotFoundError):
                descriptor = os.open(folder, os.O_PATH)
                descriptors.callback(os.close, descriptor)
                _call(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
        ctypes.CDLL(None).prctl(*map(ctypes.c_long, (_NO_NEW_PRIVILEGES, 1, 0, 0, 0)))
        _call(_RESTRICT_SELF, ruleset, 0)


def _call(*arguments: int | bytes | None, may_fail: bool = False) -> int:
    words = [ctypes.c_long(argument) if isinstance(argument, int) else argument for argument in arguments]
    result: int = ctypes.CDLL(None, use_errno=True).syscall(*words)
    if result < 0 and not may_fail:
        raise OSError(ctypes.get_errno(), f"Landlock: {os.strerror(ctypes.get_errno())}")
    return result
