"""Hooks on the ways by which weights get into a file."""

from __future__ import annotations

import functools
import inspect
import io
import os
import re
import sys
from typing import Any

import torch
from torch.nn import Module

from whynan.backend import torch_compat
from whynan.backend.optimizers import parameters_of
from whynan.backend.patches import Patches
from whynan.backend.structures import tensors_by_path
from whynan.capture import checkpoints
from whynan.support.import_hooks import when_imported
from whynan.watcher.hooks.recorder import Recorder
from whynan.watcher.wrap import Before, noting_hook, paused_hook

# Those that `torch.save` does not show the path of. By module: the class if any, the function, and its parameter.
_WRITERS_OF_CHECKPOINTS = {
    "lightning.pytorch.trainer.trainer": ("Trainer", "save_checkpoint", "filepath"),
    "pytorch_lightning.trainer.trainer": ("Trainer", "save_checkpoint", "filepath"),
    "torch.distributed.checkpoint": ("", "save", "checkpoint_id"),
}
_IN_OPTIMIZER_STATE = re.compile(r'\["state"\]\[\d+\]')


class SavingHooks:
    """Has the weights looked at before they replace a good file, and notes each checkpoint."""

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
        for module in _WRITERS_OF_CHECKPOINTS:
            patches.on_undo(when_imported(module, functools.partial(self._hook_writer, patches, module)))
        for name in ("state_dict", "__getstate__"):
            patches.wrap(Module, name, lambda original: noting_hook(watcher, original, self._handed_over))
        patches.wrap(Module, "__setstate__", lambda original: noting_hook(watcher, original, self._copied))

    def _save(self, original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        saved = args[0] if args else kwargs.get("obj", kwargs.get("tensors"))
        target = args[1] if len(args) > 1 else kwargs.get("f", kwargs.get("filename"))

        def judge() -> None:
            with torch_compat.without_function_modes():
                self._recorder.updates.catch_up()
                outputs = self._recorder.outputs
                outputs.judge_conversions()
                for result in self._saved.judge_before_saving(saved)[:1]:
                    # Predictions that are saved are as much a result as those that are read out.
                    outputs.judge_readout(result, self._recorder.slot_of(result), None)

        def afterwards(_: object) -> None:
            path = target if is_path else getattr(target, "name", None)
            if isinstance(path, str | os.PathLike):
                self._note_if_checkpoint(saved, path)
            if not is_judged_first:
                judge()

        is_path = isinstance(target, str | os.PathLike)
        # An open file has lost its old contents already, and a stop now would leave it empty.
        if is_judged_first := is_path or isinstance(target, io.BytesIO):
            judge()
        return afterwards

    def _note_if_checkpoint(self, saved: Any, path: str | os.PathLike[str]) -> None:
        """By the shapes in it, since a script may copy its weights to the host first."""
        with torch_compat.without_function_modes():
            trained = [parameters_of(optimizer) for optimizer, _ in self._watcher.optimizers.items()]
            by_hand = [weight for tape in self._watcher.tapes.all() for weight in tape.written_parameters()]
            largest = [max(weights, key=torch.numel) for weights in trained or [by_hand] if weights]
            # Each network may have a file of its own. A lone number's shape, as of a temperature, tells nothing.
            shapes = {weight.shape for weight in largest if weight.dim() > 1} or {weight.shape for weight in largest}
            paths = [name for name, tensor in tensors_by_path(saved) if tensor.shape in shapes]
        if paths:
            self._note_checkpoint(path, has_weights=not all(map(_IN_OPTIMIZER_STATE.search, paths)))

    def _hook_writer(self, patches: Patches, module: str) -> None:
        owner_name, name, parameter = _WRITERS_OF_CHECKPOINTS[module]
        owner = getattr(sys.modules[module], owner_name, sys.modules[module])
        signature = inspect.signature(getattr(owner, name))

        def note(args: tuple[Any, ...], kwargs: dict[str, Any], _: Any) -> None:
            path = signature.bind(*args, **kwargs).arguments.get(parameter)
            if isinstance(path, str | os.PathLike):
                self._note_checkpoint(path, has_weights=True)

        patches.wrap(owner, name, lambda original: noting_hook(self._watcher, original, note))

    def _note_checkpoint(self, path: str | os.PathLike[str], has_weights: bool) -> None:
        watcher = self._watcher
        latest = watcher.history.updates[-1][5] if watcher.history.updates and watcher.counts.updates else 0
        updates = [(notes.serial, notes.steps) for _, notes in watcher.optimizers.items() if notes.steps]
        if watcher.counts.step:
            updates.append((0, watcher.counts.step))
            checkpoints.note(watcher.shared_folder, os.fsdecode(path), latest, updates, has_weights)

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
