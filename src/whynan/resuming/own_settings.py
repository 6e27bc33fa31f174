"""A checkpoint holds the settings of its optimizers and schedulers too, and loading it would undo a patch to them."""

from __future__ import annotations

import copy
import gc
import warnings
from collections.abc import Collection
from typing import Any

from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from whynan.capture import given_settings


class OwnSettings:
    """What the script has given one optimizer and its schedulers, noted before a load."""

    def __init__(self, optimizer: Any, of_failed_job: Collection[str] | None = None) -> None:
        """A setting that the failed job was given too is left as it is loaded, since the script may count on that."""
        self._optimizer, self._of_failed_job = optimizer, of_failed_job
        self._groups = [dict(group) for group in optimizer.param_groups]
        self.schedulers = schedulers_of(optimizer)
        self._arguments = list(map(given_settings.of_scheduler, self.schedulers))
        self._schedule = _sole_schedule(self.schedulers)
        self._schedule_before = None if self._schedule is None else copy.deepcopy(self._schedule.state_dict())
        self._is_rate_changed = self._is_schedule_changed = False

    def put_back(self) -> list[str]:
        """After each load. Returns what differed, in words."""
        changes = []
        for loaded, own in zip(self._optimizer.param_groups, self._groups, strict=False):
            changed = self._changed(given_settings.of_group(loaded), given_settings.of_group(own))
            # Without a scheduler, only the failed job's rate tells a patched one from one that was moved by hand.
            if "initial_lr" not in own and self._of_failed_job is None:
                changed.pop("lr", None)
            changes += [_in_words(name, *pair) for name, pair in changed.items()]
            self._is_rate_changed |= "lr" in changed
            self._put_back_in_group(loaded, {name: value for name, (value, _) in changed.items()})
        for scheduler, arguments in zip(self.schedulers, self._arguments, strict=True):
            changed = self._changed(given_settings.of_scheduler(scheduler), arguments)
            changes += [_in_words(name, *pair) for name, pair in changed.items()]
            vars(scheduler).update({name: value for name, (value, _) in changed.items()})
            self._is_schedule_changed |= bool(changed)
            if self._is_rate_changed and hasattr(scheduler, "base_lrs"):
                scheduler.base_lrs = [group.get("initial_lr", group["lr"]) for group in self._optimizer.param_groups]
        if self._is_schedule_changed:
            self._run_schedule_again()
        return changes

    def _changed(self, loaded: dict[str, Any], own: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
        """The script's value and the loaded one."""
        differing = {name: (value, loaded[name]) for name, value in own.items() if loaded.get(name, value) != value}
        as_before = self._of_failed_job or ()
        return {
            name: pair for name, pair in differing.items() if given_settings.as_text(name, pair[0]) not in as_before
        }

    def _put_back_in_group(self, group: dict[str, Any], settings: dict[str, Any]) -> None:
        if "lr" in settings and group.get("initial_lr"):
            # A schedule has moved the rate away from the one that was given, and goes on from there.
            given = settings["lr"]
            settings = settings | {"initial_lr": given, "lr": group["lr"] * (given / group["initial_lr"])}
        group.update(settings)
        for weight in group["params"] if settings.get("amsgrad") else ():
            if state := self._optimizer.state.get(weight):
                state.setdefault("max_exp_avg_sq", state["exp_avg_sq"].clone())

    def _run_schedule_again(self) -> None:
        """The loaded rate is what the old schedule made of it."""
        if self._schedule is None:
            return
        reached = self._schedule.last_epoch
        self._schedule.load_state_dict(copy.deepcopy(self._schedule_before))
        for group, own in zip(self._optimizer.param_groups, self._groups, strict=False):
            group["lr"] = own["lr"]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns of a scheduler that steps before its optimizer.
            for _ in range(reached - self._schedule.last_epoch):
                self._schedule.step()


def schedulers_of(optimizer: Any) -> list[Any]:
    candidates = gc.get_objects() if "initial_lr" in optimizer.param_groups[0] else []
    return [each for each in candidates if issubclass(type(each), LRScheduler) and optimizer_of(each) is optimizer]


def optimizer_of(scheduler: Any) -> Any:
    """Accelerate's wrapper holds the optimizer that steps."""
    given = vars(scheduler).get("optimizer")
    return getattr(given, "__dict__", {}).get("optimizer", given)


def _sole_schedule(schedulers: list[Any]) -> Any:
    """The outermost scheduler, if there is only one and it goes by its count of steps alone."""
    inner = [part for each in schedulers for part in vars(each).get("_schedulers", ())]
    outermost = [each for each in schedulers if each not in inner]
    is_counting = len(outermost) == 1 and "last_epoch" in vars(outermost[0])
    return outermost[0] if is_counting and not isinstance(outermost[0], ReduceLROnPlateau) else None


def _in_words(name: str, own: Any, loaded: Any) -> str:
    return f"{given_settings.as_text(name, own)}, and not {given_settings.shown(loaded)}"
