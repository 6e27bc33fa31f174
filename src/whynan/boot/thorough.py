"""In a rerun, from the step in question on: copy everything, compile nothing, and look before a kernel can assert."""

from __future__ import annotations

from typing import Any

from whynan import torch_compat
from whynan.import_hooks import when_imported
from whynan.watcher.state import Watcher

_ASSERTING = ("aten::multinomial", "aten::binary_cross_entropy", "aten::bernoulli", "aten::poisson")


class _CheckFirst(torch_compat.EagerDispatchMode):
    """On a GPU these operators assert inside the kernel, which kills the device. On the host it is just an error."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_asserting = isinstance(func, torch_compat.OpOverload) and torch_compat.qualified_name(func) in _ASSERTING
        if is_asserting and not args[0].isfinite().all():
            raise RuntimeError(f"{func} was given a value that is not finite")
        return func(*args, **(kwargs or {}))


def arm(watcher: Watcher, from_step: int, checks_first: bool) -> None:
    watcher.thorough_from = from_step

    def when_due() -> None:
        if watcher.step < from_step:
            return
        watcher.after_update = [callback for callback in watcher.after_update if callback is not when_due]
        when_imported(torch_compat.DYNAMO_PACKAGE, torch_compat.stay_eager)
        if checks_first:
            torch_compat.push_dispatch_mode(_CheckFirst())

    watcher.after_update.append(when_due)
    when_due()
