"""Give a trainer a checkpoint as if the script had named it, and keep any checkpoint from undoing a patch."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Collection
from typing import Any

import torch
from torch.optim import lr_scheduler
from torch.optim.lr_scheduler import LRScheduler

from whynan.backend import torch_compat, world
from whynan.backend.optimizers import rate_of
from whynan.backend.patches import OWN_FRAME_HIDDEN, Patches
from whynan.channel import marks
from whynan.resuming import own_settings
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

    def __init__(self, checkpoint: str) -> None:
        self._checkpoint = checkpoint
        self._entries = Patches()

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
            call.arguments[parameter] = self._checkpoint
            with OWN_FRAME_HIDDEN:
                return original(*call.args, **call.kwargs)

        return train


class SettingsKeeper:
    """Until the first update, lets no load undo a setting that has changed since the job failed."""

    def __init__(self, of_failed_job: Collection[str], run_folder: str) -> None:
        self._of_failed_job, self._run_folder = of_failed_job, run_folder
        self._patches = Patches()
        self._own: dict[Any, OwnSettings] = {}
        self._is_loading = self._is_over = False

    def arm(self) -> None:
        kinds = [
            each for each in vars(lr_scheduler).values() if isinstance(each, type) and issubclass(each, LRScheduler)
        ]
        for kind in (torch.optim.Optimizer, *kinds):
            if "load_state_dict" in vars(kind):
                self._patches.wrap(kind, "load_state_dict", self._keeping)
        torch_compat.register_step_post_hook(self._after_update)

    def _keeping(self, original: Any) -> Any:
        def load_state_dict(owner: Any, *args: Any, **kwargs: Any) -> Any:
            optimizer = own_settings.optimizer_of(owner) if isinstance(owner, LRScheduler) else owner
            # One scheduler may load others.
            if self._is_loading or not hasattr(optimizer, "param_groups"):
                return original(owner, *args, **kwargs)
            own = self._own.get(optimizer)
            # Accelerate loads an optimizer's own state back into it, perhaps before it has a scheduler.
            if own is None or not own.schedulers:
                own = self._own[optimizer] = OwnSettings(optimizer, self._of_failed_job)
            self._is_loading = True
            try:
                result = original(owner, *args, **kwargs)
                changes = dict.fromkeys(own.put_back())
            finally:
                self._is_loading = False
            if changes:
                marks.leave(self._run_folder, marks.KEPT_SETTINGS)
            if changes and not world.own_rank():
                say(f"the script's settings stand in place of the checkpoint's: {'; '.join(changes)}.")
            return result

        return load_state_dict

    def _after_update(self, optimizer: Any, *_: Any) -> None:
        if torch.compiler.is_dynamo_compiling() or self._is_over:
            return
        # torch's distributed checkpoint makes a step at a rate of 0 before it loads, to allocate the state.
        if any(rate_of(group) != 0 for group in optimizer.param_groups):
            self._is_over = True
            self._patches.undo()
            self._own.clear()
