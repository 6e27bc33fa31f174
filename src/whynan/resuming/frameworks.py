"""A framework's own checkpoint, as of just before the step that is running: saving it, and loading it in mid-run."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any, ClassVar

import torch

from whynan.backend import engines
from whynan.resuming import parts


class FrameworkState:
    """The base of all. `owner` is the object that writes and reads the checkpoint."""

    name: ClassVar[str]
    # The start of the module's name, and the class, by which the owner is known.
    modules: ClassVar[tuple[str, ...]]
    class_name: ClassVar[str] = "Trainer"
    file_name: ClassVar[str] = "state"
    # With the names that a script would use, unless it has one for the owner.
    loading: ClassVar[str]
    usual_name: ClassVar[str] = "trainer"

    def __init__(self, owner: Any, variable: str) -> None:
        self.owner, self._variable = owner, variable or self.usual_name

    @classmethod
    def is_owner(cls, value: Any) -> bool:
        kinds = type(value).__mro__
        return any(kind.__name__ == cls.class_name and kind.__module__.startswith(cls.modules) for kind in kinds)

    def line(self, path: Path) -> str:
        return self.loading.format(owner=self._variable, path=repr(os.fspath(path)))

    def save(self, path: Path) -> None:
        raise NotImplementedError

    def load(self, path: Path) -> None:
        """Weights, optimizers, schedulers and the scaler, but not the place in the data."""
        raise NotImplementedError

    def leaves_out(self, found: list[parts.Part]) -> list[parts.Part]:
        """Those that the script would have to save itself."""
        return []

    def count_on_from(self, updates: int) -> None:
        """Called at the end of an update that the framework is about to count."""

    def one_update_back(self) -> contextlib.AbstractContextManager[object]:
        """In this block its counts are those of before the last update."""
        return contextlib.nullcontext()

    @property
    def resumes_after_fetching(self) -> bool:
        """Whether it puts the random state back only once it has the step's batches."""
        return False


class TrainerState(FrameworkState):
    """Transformers."""

    name, modules = "Transformers' Trainer", ("transformers.",)
    loading = "{owner}.train(resume_from_checkpoint={path})"

    def save(self, path: Path) -> None:
        trainer = self.owner
        # It would otherwise write among the user's checkpoints, delete the oldest of those, and upload this one.
        changes = {"output_dir": os.fspath(path), "save_total_limit": None, "push_to_hub": False}
        with _changed(trainer.args, changes | {"save_only_model": False}):
            trainer._save_checkpoint(trainer.model_wrapped, None)

    def load(self, path: Path) -> None:
        trainer = self.owner
        trainer._load_from_checkpoint(os.fspath(path))
        trainer._load_optimizer_and_scheduler(os.fspath(path))
        trainer._load_scaler(os.fspath(path))

    def count_on_from(self, updates: int) -> None:
        self.owner.state.global_step = updates - 1

    def one_update_back(self) -> contextlib.AbstractContextManager[object]:
        state = self.owner.state
        epoch = state.epoch * (state.global_step - 1) / max(state.global_step, 1)
        return _changed(state, {"global_step": state.global_step - 1, "epoch": round(epoch, 9)})

    @property
    def resumes_after_fetching(self) -> bool:
        return (self.owner.state.epoch or 0) % 1 > 0 and not self.owner.args.ignore_data_skip


class LightningState(FrameworkState):
    """Lightning, under either of its names."""

    name, modules, file_name = "Lightning", ("lightning.pytorch.", "pytorch_lightning."), "state.ckpt"
    loading = "{owner}.fit(..., ckpt_path={path})"

    def save(self, path: Path) -> None:
        loop = self.owner.fit_loop.epoch_loop
        batches, updates = loop.batch_progress, _automatic_loop(loop).optim_progress.optimizer
        # Its counters say that a step has begun, and the gradients that it has gathered for that are not saved.
        gathered = batches.current.completed % self.owner.accumulate_grad_batches
        with contextlib.ExitStack() as undo:
            undo.enter_context(_changed(batches, {"is_last_batch": False}))
            for progress, undone in ((batches, gathered), (updates.step, 0), (updates.zero_grad, 0)):
                for tracker in (progress.total, progress.current):
                    undo.enter_context(_changed(tracker, dict.fromkeys(vars(tracker), tracker.completed - undone)))
            self.owner.save_checkpoint(path, weights_only=False)

    def load(self, path: Path) -> None:
        trainer, saved = self.owner, torch.load(path, "cpu", weights_only=False)
        trainer.strategy.load_model_state_dict(saved)
        trainer.strategy.load_optimizer_state_dict(saved)
        for settings, state in zip(trainer.lr_scheduler_configs, saved["lr_schedulers"], strict=True):
            settings.scheduler.load_state_dict(state)
        if (precision := type(trainer.precision_plugin).__qualname__) in saved:
            trainer.precision_plugin.load_state_dict(saved[precision])

    @contextlib.contextmanager
    def one_update_back(self) -> Iterator[None]:
        loop, size = self.owner.fit_loop.epoch_loop, self.owner.accumulate_grad_batches
        updates = _automatic_loop(loop).optim_progress.optimizer.step
        with contextlib.ExitStack() as undo:
            undo.enter_context(_changed(loop, {"_batches_that_stepped": loop._batches_that_stepped - 1}))
            for progress, back in ((loop.batch_progress, size), (updates, 1)):
                # At the start of an epoch its own count is 0, and the step that is left out belongs to the one before.
                for tracker in (progress.total, progress.current):
                    undo.enter_context(_changed(tracker, {"completed": max(0, tracker.completed - back)}))
            yield

    def count_on_from(self, updates: int) -> None:
        loop = self.owner.fit_loop.epoch_loop
        _automatic_loop(loop).optim_progress.optimizer.step.total.completed = updates - 1
        _manual_loop(loop).optim_step_progress.total.completed = updates - 1


def _automatic_loop(epoch_loop: Any) -> Any:
    """Lightning 1 keeps its two loops one level further down."""
    return getattr(epoch_loop, "automatic_optimization", None) or epoch_loop.batch_loop.optimizer_loop


def _manual_loop(epoch_loop: Any) -> Any:
    return getattr(epoch_loop, "manual_optimization", None) or epoch_loop.batch_loop.manual_loop


class AccelerateState(FrameworkState):
    """It saves what it has prepared, and what was registered with it."""

    name, modules, class_name, usual_name = "Accelerate", ("accelerate.",), "Accelerator", "accelerator"
    loading = "{owner}.load_state({path})"

    def save(self, path: Path) -> None:
        project = self.owner.project_configuration
        # With names of its own choice, it would write among the user's checkpoints, and delete the oldest.
        with _changed(project, {"automatic_checkpoint_naming": False, "iteration": project.iteration}):
            self.owner.save_state(os.fspath(path))

    def load(self, path: Path) -> None:
        self.owner.load_state(os.fspath(path))

    def leaves_out(self, found: list[parts.Part]) -> list[parts.Part]:
        owner = self.owner
        saved = [*owner._optimizers, *owner._schedulers, *owner._custom_objects, owner.scaler]
        saved += [getattr(wrapper, "optimizer", None) for wrapper in owner._optimizers]
        saved += [wrapper.scheduler for wrapper in owner._schedulers]
        saved += [module for model in owner._models for module in model.modules()]
        return [part for part in found if not any(part.owner is other for other in saved)]


class DeepSpeedState(FrameworkState):
    """For a script that calls the engine itself."""

    name, modules, class_name, usual_name = "DeepSpeed", (engines.MODULE,), engines.CLASS, "engine"
    loading = "{owner}.load_checkpoint({path})"

    def save(self, path: Path) -> None:
        with _changed(self.owner, self._counts_before_a_skip()):
            self.owner.save_checkpoint(os.fspath(path))

    def _counts_before_a_skip(self) -> dict[str, int]:
        """whynan hears of an update that the engine skipped only once the engine has counted it."""
        engine, callers = self.owner, (frame.f_code.co_qualname for frame in parts.frames_from(sys._getframe()))
        if not (engines.has_skipped(engine) and f"{engines.CLASS}.step" in callers):
            return {}
        return {
            "global_steps": engine.global_steps - 1,
            "skipped_steps": engine.skipped_steps - 1,
            "global_samples": engine.global_samples - engine.train_batch_size(),
        }

    def load(self, path: Path) -> None:
        self.owner.load_checkpoint(os.fspath(path))


def find(frame: FrameType | None) -> FrameworkState | None:
    """A trainer that is at work on the stack, or else an object of the script's through which it trains."""
    named = list(parts.named_objects(frame))
    methods = (each for each in parts.frames_from(frame) if each.f_code.co_qualname.startswith("Trainer."))
    running: list[Any] = [each.f_locals.get("self") for each in methods]
    others = [value for _, value in named]
    for kind, values in (
        (TrainerState, running),
        (LightningState, running),
        (AccelerateState, others),
        (DeepSpeedState, others),
    ):
        for owner in filter(kind.is_owner, values):
            if kind is not AccelerateState or owner._models:
                return kind(owner, next((name for name, value in named if value is owner), ""))
    return None


@contextlib.contextmanager
def _changed(owner: Any, values: dict[str, Any]) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for name, value in values.items():
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield
