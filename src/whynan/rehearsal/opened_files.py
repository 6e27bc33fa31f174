"""Hear which of the user's data files their code opens."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from whynan.rehearsal import in_process
from whynan.support.sites import IS_USER_FILE

_CODE = (".py", ".pyc", ".so", ".pyd")
_listeners: list[Callable[[str], object]] = []


@contextlib.contextmanager
def hearing_of_data_files(listener: Callable[[str], object]) -> Iterator[None]:
    """Inside a diagnosis that includes the native readers which a rehearsal knows. Elsewhere it is Python's `open`."""

    def hear(path: str) -> None:
        is_systems = path.startswith(("/proc/", "/sys/", "/dev/"))
        if IS_USER_FILE[path] and not path.endswith(_CODE) and not is_systems:
            listener(path)

    if (view := in_process.current_view()) is None:
        _install_audit_hook()
    else:
        view.on_open = hear
    _listeners.append(hear)
    try:
        yield
    finally:
        _listeners.remove(hear)
        if view is not None:
            view.on_open = None


@functools.cache
def _install_audit_hook() -> None:
    """It can never be taken off, so a watched run does not get it."""

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and _listeners and isinstance(arguments[0], str | os.PathLike):
            _listeners[-1](os.fsdecode(arguments[0]))

    sys.addaudithook(audit)
