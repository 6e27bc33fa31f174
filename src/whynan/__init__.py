"""Find where a NaN was born in a PyTorch run, why, and what fixes it."""

from __future__ import annotations

import importlib

__version__ = "0.1.0"
__all__ = ["Fault", "Report", "check_kernel", "scan", "watch"]

# Not `typing.TYPE_CHECKING`: this module loads at the start of every watched process, and has to be quick.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from whynan.api import watch
    from whynan.commands.scan import scan
    from whynan.errors import Fault
    from whynan.kernels import check_kernel
    from whynan.records import Report

_HOMES = {
    "Fault": "errors",
    "Report": "records",
    "check_kernel": "kernels",
    "scan": "commands.scan",
    "watch": "api",
    "load_ipython_extension": "integrations.ipython",
    "unload_ipython_extension": "integrations.ipython",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'whynan' has no attribute {name!r}")
    return getattr(importlib.import_module(f"whynan.{_HOMES[name]}"), name)
