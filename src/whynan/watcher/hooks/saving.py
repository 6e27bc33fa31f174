"""Hooks on the ways by which weights get into a file."""

from __future__ import annotations

import io
import os
import sys
from typing import Any

import torch
from torch.nn import Module

from whynan.backend import torch_compat
from whynan.backend.patches import Patches
from whynan.support.import_hooks import when_imported
from whynan.watcher.hooks.recorder import Recorder
from whynan.watcher.wrap import Before, noting_hook, paused_hook


class SavingHooks:
    """Has the weights looked at before they replace a good file."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._saved, self._watcher = recorder, recorder.updates.saved, recorder.watcher

    def install(self, patches: Patches) -> None:
        watcher = self._watcher

        def paused(owner: Any, name: str, before: Before) -> None:
            patches.wrap(owner, name, lambda original: paused_hook(watcher, original, before))

        def hook_safetensors() -> None:
            paused(sys.modules["safetensors.torch"], "save_file", self._save)

        paused(torch, "save", self._save)
        patches.on_undo(when_imported("safetensors.torch", hook_safetensors))
        for name in ("state_dict", "__getstate__"):
            patches.wrap(Module, name, lambda original: noting_hook(watcher, original, self._handed_over))
        patches.wrap(Module, "__setstate__", lambda original: noting_hook(watcher, original, self._copied))

    def _save(self, original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        saved = args[0] if args else kwargs.get("obj", kwargs.get("tensors"))
        target = args[1] if len(args) > 1 else kwargs.get("f", kwargs.get("filename"))

        def judge(_: object = None) -> None:
            with torch_compat.without_function_modes():
                outputs = self._recorder.outputs
                outputs.judge_conversions()
                for result in self._saved.judge_before_saving(saved)[:1]:
                    # Predictions that are saved are as much a result as those that are read out.
                    outputs.judge_readout(result, self._recorder.slot_of(result), None)

        if isinstance(target, str | os.PathLike | io.BytesIO):
            judge()
            return None
        return judge  # An open file has lost its old contents already, and a stop now would leave it empty.

    def _handed_over(self, args: tuple[Any, ...], kwargs: dict[str, Any], _: Any) -> None:
        """To pickle, NumPy or an exporter, perhaps. Where everything is taped, each write has been noted already."""
        watcher = self._watcher
        # Each part of a model is asked in turn, with a prefix.
        if (
            watcher.listener.is_untaped
            and watcher.listener.is_listening
            and not kwargs.get("prefix")
            and len(args) == 1
        ):
            depth = watcher.listener.pause()
            try:
                self._saved.keep_in_mind(args[0])
            finally:
                watcher.listener.resume(depth)

    def _copied(self, args: tuple[Any, ...], kwargs: Any, _: Any) -> None:
        self._saved.note_copy(args[0])
