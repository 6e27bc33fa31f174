"""Hear when one of the script's functions returns, without wrapping it and without slowing it down.

A profiler is on only until the function is called. It leaves an object on the new frame, which dies with that frame.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from whynan.backend import torch_compat

# The profiler slows everything down, so a call that does not come soon is not waited for.
_MOST_EVENTS = 400


class _LastWill:
    """In the place of a frame's trace function, which nothing calls while no debugger runs."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback

    def __call__(self, *_: Any) -> None:
        """A debugger has been started since."""

    def __del__(self) -> None:
        self._callback()


class ReturnListener:
    """For the next call of `code` on this thread. `callback` may come late, if a traceback has kept the frame."""

    def __init__(self, code: CodeType, callback: Callable[[], None]) -> None:
        self._code, self._callback = code, callback
        self._events = 0
        self.has_returned = False
        if sys.getprofile() is None and sys.gettrace() is None:
            sys.setprofile(self)

    def __call__(self, frame: FrameType, event: str, _: Any) -> None:
        self._events += 1
        is_called = event == "call" and frame.f_code is self._code
        if is_called:
            frame.f_trace = _LastWill(self._returned)
        if is_called or self._events > _MOST_EVENTS:
            sys.setprofile(None)

    def _returned(self) -> None:
        self.has_returned = True
        self._callback()

    def stop(self) -> None:
        if sys.getprofile() is self:
            sys.setprofile(None)


for _method in (ReturnListener.__call__, ReturnListener._returned, _LastWill.__del__):
    torch_compat.hide_from_compiler(_method, callees_too=True)
