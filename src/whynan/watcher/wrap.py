"""The two common shapes of a hook. Both fail open, and leave no frame in the script's tracebacks.

A hook of another shape puts its own work under `watcher.fail_open`, and the original under `OWN_FRAME_HIDDEN`.
"""

from __future__ import annotations

from collections.abc import Callable
from threading import get_ident
from typing import Any

from torch.amp import GradScaler
from torch.compiler import is_dynamo_compiling

from whynan.backend import torch_compat
from whynan.backend.patches import OWN_FRAME_HIDDEN, Patches, hide_frame
from whynan.watcher.listener import RETIRED
from whynan.watcher.state import Watcher

# Told of a call that is about to run. May return what to do with its result.
Before = Callable[[Any, tuple[Any, ...], dict[str, Any]], Callable[[Any], object] | None]


def paused_hook(watcher: Watcher, original: Any, before: Before | None = None, observe: str | None = None) -> Any:
    """A hook that runs `original` with the watcher paused, after a call of `before`.

    While the watcher is busy the call goes straight on, or through the observer's method `observe`.
    """

    def hook(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return original(*args, **kwargs)
        if watcher.listener.listening != get_ident():
            with OWN_FRAME_HIDDEN:
                if observe is None or watcher.listener.observer is None:
                    return original(*args, **kwargs)
                return getattr(watcher.listener.observer, observe)(original, args, kwargs)
        depth, afterwards = watcher.listener.pause(), None
        # Plain `try` blocks, since `with` would add two calls each to every step.
        try:
            try:
                afterwards = None if before is None else before(original, args, kwargs)
            except Exception as error:
                watcher.disable_after_error(error)
            try:
                result = original(*args, **kwargs)
            except BaseException as error:
                hide_frame(error)
                raise
            try:
                if afterwards is not None:
                    afterwards(result)
            except Exception as error:
                watcher.disable_after_error(error)
            return result
        finally:
            watcher.listener.resume(depth)

    return hook


def noting_hook(watcher: Watcher, original: Any, note: Callable[[Any, Any, Any], object]) -> Any:
    """A hook that calls `note(args, kwargs, result)` after `original`, whether or not the watcher is listening."""
    torch_compat.hide_from_compiler(getattr(note, "__func__", note), callees_too=True)

    def hook(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return original(*args, **kwargs)
        try:
            result = original(*args, **kwargs)
        except BaseException as error:
            hide_frame(error)
            raise
        if watcher.listener.owner != RETIRED and watcher.listener.observer is None:
            try:
                note(args, kwargs, result)
            except Exception as error:
                watcher.disable_after_error(error)
        return result

    return hook


def wrap_scalers(watcher: Watcher, patches: Patches, name: str, make: Callable[[Any], Any]) -> None:
    """A method of GradScaler, and of each subclass that overrides it, as FSDP's does. One may be imported later."""
    wrapped: set[type] = set()

    def wrap_class_of(args: tuple[Any, ...], *_: Any) -> None:
        wrap_from(type(args[0]))

    def wrap_from(kind: type) -> None:
        for each in kind.__mro__:
            if name in vars(each) and each not in wrapped:
                wrapped.add(each)
                patches.wrap(each, name, make)

    wrap_from(GradScaler)
    for kind in GradScaler.__subclasses__():
        wrap_from(kind)
    patches.wrap(GradScaler, "__init__", lambda original: noting_hook(watcher, original, wrap_class_of))
