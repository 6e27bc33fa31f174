"""Hear which of the user's data files their code opens."""

from __future__ import annotations

import builtins
import contextlib
import io
import os
from collections.abc import Callable, Iterator
from typing import Any

from whynan.rehearsal import in_process
from whynan.support.sites import IS_USER_FILE

_CODE = (".py", ".pyc", ".so", ".pyd")


@contextlib.contextmanager
def hearing_of_data_files(listener: Callable[[str], object]) -> Iterator[None]:
    """Inside a diagnosis that includes the native readers which a rehearsal knows. Elsewhere it is Python's `open`."""

    def hear(path: str) -> None:
        is_systems = path.startswith(("/proc/", "/sys/", "/dev/"))
        if IS_USER_FILE[path] and not path.endswith(_CODE) and not is_systems:
            listener(path)

    if (view := in_process.current_view()) is None:
        with _hearing_of_open(hear):
            yield
        return
    view.on_open = hear
    try:
        yield
    finally:
        view.on_open = None


@contextlib.contextmanager
def _hearing_of_open(hear: Callable[[str], None]) -> Iterator[None]:
    """Not with an audit hook, which can never be taken off, and slows the whole process down."""
    original = builtins.open

    def open_file(file: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(file, str | os.PathLike):
            hear(os.fsdecode(file))
        return original(file, *args, **kwargs)

    builtins.open = io.open = open_file
    try:
        yield
    finally:
        builtins.open = io.open = original
