"""Give a trainer a checkpoint to resume from, as if the script had named it."""

from __future__ import annotations

import functools
import gc
import inspect
import sys
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from whynan.backend import torch_compat, world
from whynan.backend.optimizers import rate_of
from whynan.backend.patches import OWN_FRAME_HIDDEN, Patches
from whynan.channel.plan import Handover
from whynan.resuming.own_settings import OwnSettings
from whynan.support.import_hooks import when_imported
from whynan.support.messages import say

# By the module of a `Trainer`: its method that trains, and the parameter that takes a checkpoint.
_ENTRIES = {
    "transformers.trainer": ("train", "resume_from_checkpoint"),
    "lightning.pytorch.trainer.trainer": ("fit", "ckpt_path"),
    "pytorch_lightning.trainer.trainer": ("fit", "ckpt_path"),
}


class Giver:
    """Acts on the first call only. A later one trains another stage, or another model."""

    def __init__(self, handover: Handover) -> None:
        self._handover = handover
        self._entries, self._loading = Patches(), Patches()
        self._own: list[OwnSettings] = []

    def arm(self) -> None:
        for module in _ENTRIES:
            when_imported(module, functools.partial(self._hook, module))

    def _hook(self, module: str) -> None:
        method, parameter = _ENTRIES[module]
        self._entries.wrap(sys.modules[module].Trainer, method, functools.partial(self._resuming, parameter))

    def _resuming(self, parameter: str, original: Any) -> Any:
        def train(*args: Any, **kwargs: Any) -> Any:
            self._entries.undo()
            call = inspect.signature(original).bind(*args, **kwargs)
            call.arguments[parameter] = self._handover.checkpoint
            self._keep_own_settings()
            with OWN_FRAME_HIDDEN:
                return original(*call.args, **call.kwargs)

        return train

    def _keep_own_settings(self) -> None:
        def noting_settings(original: Any) -> Any:
            def load(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
                given = [rate_of({"lr": group.get("initial_lr", group["lr"])}) for group in optimizer.param_groups]
                referrers = gc.get_objects() if "initial_lr" in optimizer.param_groups[0] else []
                schedulers = [
                    each
                    for each in referrers
                    if issubclass(type(each), LRScheduler) and vars(each).get("optimizer") is optimizer
                ]
                self._own.append(OwnSettings([optimizer, *schedulers], given[0] not in self._handover.given_rates))
                return original(optimizer, *args, **kwargs)

            return load

        self._loading.wrap(torch.optim.Optimizer, "load_state_dict", noting_settings)
        torch_compat.register_step_pre_hook(self._before_update)

    def _before_update(self, *_: Any) -> None:
        if torch.compiler.is_dynamo_compiling() or not self._own:
            return
        self._loading.undo()
        own, self._own = self._own, []
        differences = {name: pair for settings in own for name, pair in settings.put_back().items()}
        changes = ", ".join(f"{name} is {new}, and not {old}" for name, (old, new) in differences.items())
        if changes and not world.own_rank():
            say(f"the script's settings stand in place of the checkpoint's: {changes}.")
