"""Tracebacks and warnings read as they do under plain Python."""

from __future__ import annotations

import contextlib
import io
import sys
import warnings
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import Any

from whynan.child.failing import Notice
from whynan.support.sites import OWN_FOLDER, is_own

# While a function mode is active, a torch function written in Python calls this function of `torch.overrides`, which
# calls the mode, which calls the torch function again. Plain Python shows neither this frame nor the first call.
_TORCH_DETOUR = "handle_torch_function"
# Exceptions can be chained in a cycle.
_LONGEST_CHAIN = 100


def hide_own_lines(after_crash: Callable[[BaseException], None]) -> None:
    print_error, show_warning = sys.excepthook, warnings.showwarning

    def excepthook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        if isinstance(error, Notice):
            return  # Passed on by the script's own hook. The report has been printed.
        link: BaseException | None = error
        for _ in range(_LONGEST_CHAIN):
            if link is None:
                break
            link.__traceback__ = _without_detours(link.__traceback__)
            link = link.__cause__ or link.__context__
        print_error(kind, error, error.__traceback__)
        if not hasattr(sys, "ps1"):  # At an interactive prompt, an error does not end the program.
            # The hook that torch.distributed puts around this one holds stderr back, and the rank may be killed first.
            is_held_back = isinstance(sys.stderr, io.StringIO)
            with contextlib.redirect_stderr(sys.__stderr__ if is_held_back else sys.stderr):
                after_crash(error)

    def showwarning(message: Any, category: Any, filename: str, lineno: int, *rest: Any, **named: Any) -> None:
        frame = _caller_of_hooks(sys._getframe(1)) if filename.startswith(OWN_FOLDER) else None
        if frame is not None:
            filename, lineno = frame.f_code.co_filename, frame.f_lineno
        show_warning(message, category, filename, lineno, *rest, **named)

    sys.excepthook = excepthook
    if not sys.warnoptions:
        warnings.showwarning = showwarning


def _without_detours(traceback: TracebackType | None) -> TracebackType | None:
    """Drop whynan's frames and each detour, except one that leads to the user's own `__torch_function__`."""
    entries: list[TracebackType] = []
    while traceback is not None:
        if traceback.tb_frame.f_code.co_name == _TORCH_DETOUR and entries:
            following = traceback.tb_next
            if following is not None and following.tb_frame.f_code.co_name != "__torch_function__":
                entries.pop()
                traceback = following
                continue
        if not is_own(traceback.tb_frame.f_code):
            entries.append(traceback)
        traceback = traceback.tb_next
    for entry, following in zip(entries, [*entries[1:], None], strict=False):
        entry.tb_next = following
    return entries[0] if entries else None


def _caller_of_hooks(frame: FrameType | None) -> FrameType | None:
    """The frame that a warning would have named if whynan's hooks were not in between."""
    while frame is not None and not is_own(frame.f_code):
        frame = frame.f_back
    while frame is not None and (is_own(frame.f_code) or frame.f_code.co_name == _TORCH_DETOUR):
        # Above a detour is the first call of torch's function, and above that its caller.
        is_detour = frame.f_code.co_name == _TORCH_DETOUR
        frame = frame.f_back
        if is_detour and frame is not None and frame.f_code.co_name != _TORCH_DETOUR:
            return frame.f_back
    return frame
