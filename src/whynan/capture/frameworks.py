"""The training frameworks that turn autocast on for the script: how each is told a precision, and counts updates."""

from __future__ import annotations

import functools
from types import FrameType
from typing import NamedTuple

from whynan.support.sites import IS_USER_FILE


class Framework(NamedTuple):
    """A framework, the modules by which it is recognised, and its precision settings."""

    name: str
    modules: tuple[str, ...]
    # The class that is told the precision, and its arguments, by the name of the dtype that they choose.
    constructor: str
    keywords: dict[str, dict[str, str]]
    # The attributes that lead from its trainer to the count that it logs.
    counter: tuple[str, ...] = ()

    def setting(self, dtype: str) -> str:
        return f"{self.constructor}({', '.join(f'{name}={value}' for name, value in self.keywords[dtype].items())})"


_LIGHTNING_KEYWORDS = {"float32": {"precision": '"32-true"'}, "bfloat16": {"precision": '"bf16-mixed"'}}
_FRAMEWORKS = (
    Framework(
        "Lightning", ("lightning.pytorch.", "pytorch_lightning."), "Trainer", _LIGHTNING_KEYWORDS, ("global_step",)
    ),
    Framework("Fabric", ("lightning.fabric.", "lightning_fabric."), "Fabric", _LIGHTNING_KEYWORDS),
    Framework(
        "Transformers' Trainer",
        ("transformers.trainer",),
        "TrainingArguments",
        {"float32": {"fp16": "False", "bf16": "False"}, "bfloat16": {"fp16": "False", "bf16": "True"}},
        ("state", "global_step"),
    ),
    Framework(
        "Accelerate",
        ("accelerate.",),
        "Accelerator",
        {"float32": {"mixed_precision": '"no"'}, "bfloat16": {"mixed_precision": '"bf16"'}},
    ),
)


def logged_step(frame: FrameType | None) -> int | None:
    """The counter of the innermost trainer on the stack."""
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        for framework in _FRAMEWORKS if frame.f_code.co_qualname.startswith("Trainer.") else ():
            if framework.counter and module.startswith(framework.modules):
                trainer = frame.f_locals.get("self")
                count = functools.reduce(lambda owner, name: getattr(owner, name, None), framework.counter, trainer)
                if type(count) is int:
                    return count
        frame = frame.f_back
    return None


def calling_framework(frame: FrameType | None) -> Framework | None:
    """The outermost one between `frame` and the user's code, since Transformers' Trainer works through Accelerate."""
    found = None
    while frame is not None and not IS_USER_FILE[frame.f_code.co_filename]:
        module = str(frame.f_globals.get("__name__"))
        found = next((framework for framework in _FRAMEWORKS if module.startswith(framework.modules)), found)
        frame = frame.f_back
    return found
