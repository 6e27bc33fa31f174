"""A checkpoint holds the settings of its optimizers and schedulers too, and loading it would undo a patch to them."""

from __future__ import annotations

import inspect
import math
from collections.abc import Iterable
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

# These belong to the run so far, and not to the script.
_OF_THE_RUN = ("params", "param_names", "lr", "optimizer", "last_epoch")


class OwnSettings:
    """What the script has given its optimizers and schedulers, noted before a load."""

    def __init__(self, owners: Iterable[Any], is_rate_changed: bool = False) -> None:
        """Without a scheduler, only `is_rate_changed` tells a patched rate from one that the run has moved by hand."""
        self._trusts_rate = is_rate_changed
        self._groups: dict[int, tuple[Any, list[dict[str, Any]]]] = {}
        self._arguments: dict[int, tuple[Any, dict[str, Any]]] = {}
        self.add(owners)

    def add(self, owners: Iterable[Any]) -> None:
        for owner in owners:
            if isinstance(owner, torch.optim.Optimizer):
                self._groups[id(owner)] = owner, [dict(group) for group in owner.param_groups]
            elif isinstance(owner, LRScheduler):
                names = {*inspect.signature(type(owner).__init__).parameters, "base_lrs"}.difference(_OF_THE_RUN)
                self._arguments[id(owner)] = owner, {name: vars(owner)[name] for name in names & vars(owner).keys()}

    def put_back(self) -> dict[str, tuple[Any, Any]]:
        """Returns the loaded value and the script's, of each plain number that differed."""
        differences = dict[str, tuple[Any, Any]]()
        for optimizer, groups in self._groups.values():
            for loaded, own in zip(optimizer.param_groups, groups, strict=False):
                differences |= _differences(loaded, own)
                # A schedule has moved the rate away from the one that was given, and goes on from there.
                if "initial_lr" in own and loaded.get("initial_lr"):
                    loaded["lr"] = loaded["lr"] * (own["initial_lr"] / loaded["initial_lr"])
                elif self._trusts_rate:
                    differences |= {"lr": (loaded["lr"], own["lr"])} if loaded["lr"] != own["lr"] else {}
                    loaded["lr"] = own["lr"]
                loaded.update({name: value for name, value in own.items() if name not in _OF_THE_RUN})
        for scheduler, arguments in self._arguments.values():
            differences |= _differences(vars(scheduler), arguments)
            vars(scheduler).update(arguments)
        return differences


def _differences(loaded: dict[str, Any], own: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    pairs = {name: (loaded.get(name, value), value) for name, value in own.items() if name not in _OF_THE_RUN}
    numbers = {name: pair for name, pair in pairs.items() if all(isinstance(each, int | float) for each in pair)}
    return {name: pair for name, pair in numbers.items() if not math.isclose(*pair)}
