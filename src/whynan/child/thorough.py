"""In a rerun, from the step in question on: copy everything, compile nothing, and look before a kernel can assert."""

from __future__ import annotations

from typing import Any

from whynan.backend import device_asserts, torch_compat
from whynan.support.import_hooks import when_imported
from whynan.watcher.state import Watcher


class _CheckFirst(torch_compat.EagerDispatchMode):
    """Turns an assert that would end the device into an ordinary error, at the line that it is about."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        device_asserts.check(func, args, kwargs or {})
        return func(*args, **(kwargs or {}))


def arm(watcher: Watcher, from_step: int, checks_first: bool) -> None:
    watcher.be_thorough_from(from_step)
    is_armed = False

    def when_due() -> None:
        nonlocal is_armed
        if is_armed or watcher.counts.step < from_step:
            return
        is_armed = True
        watcher.be_thorough_from(from_step)
        when_imported(torch_compat.DYNAMO_PACKAGE, torch_compat.stay_eager)
        if checks_first:
            torch_compat.push_dispatch_mode(_CheckFirst())

    watcher.call_after_each_update(when_due)
    when_due()
