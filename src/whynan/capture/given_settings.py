"""The settings that a script gives its optimizers and schedulers, as text that can be compared between two runs."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

# These belong to the run so far, and not to the script.
_OF_THE_RUN = ("params", "param_names", "initial_lr", "optimizer", "last_epoch")
_CYCLED = ("momentum", "betas")


def of_group(group: Mapping[str, Any]) -> dict[str, Any]:
    """The rate is the one that was given, from before a schedule moved it."""
    moved = _CYCLED if "base_momentum" in group else ()
    settings = {**group, "lr": group.get("initial_lr", group.get("lr"))}
    return {name: value for name, value in settings.items() if name not in (*_OF_THE_RUN, *moved) and _is_plain(value)}


def of_scheduler(scheduler: Any) -> dict[str, Any]:
    """The arguments of its class that it keeps under their own names."""
    names = inspect.signature(type(scheduler).__init__).parameters
    kept = vars(scheduler)
    return {name: kept[name] for name in names if name in kept and name not in _OF_THE_RUN and _is_plain(kept[name])}


def as_text(name: str, value: Any) -> str:
    return f"{name} is {shown(value)}"


def shown(value: Any) -> str:
    """A scheduler keeps its milestones in a `Counter`."""
    if isinstance(value, float):
        return f"{value:.12g}"
    return str(sorted(value) if isinstance(value, Mapping) else value)


def as_texts(settings: Mapping[str, Any]) -> set[str]:
    return {as_text(name, value) for name, value in settings.items()}


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple | list | Mapping):
        return all(isinstance(part, int | float) for part in value)
    return value is None or isinstance(value, int | float | str)
