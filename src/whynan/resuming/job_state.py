"""All that a job needs to go on, in its framework's form or in whynan's own."""

from __future__ import annotations

import os
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from whynan.capture.tape import Tape
from whynan.replay.sandbox import modules_on
from whynan.resuming import frameworks, parts, plain_state
from whynan.resuming.plain_state import PlainState
from whynan.watcher.capturing import names_of
from whynan.watcher.state import Watcher

# In a framework's checkpoint, what that leaves to the script.
_OWN_PARTS = "whynan.pt"


class JobState:
    """The objects of a job that is in the middle of an update, as seen from `frame`."""

    def __init__(self, watcher: Watcher, tapes: list[Tape], frame: FrameType | None, can_use_all_ranks: bool) -> None:
        names = names_of(watcher)
        models = list({id(model): model for model in map(names.outermost, modules_on(tapes))}.values())
        self.parts = parts.find(frame, models, [optimizer for optimizer, _ in watcher.optimizers.items()])
        # With several ranks, a framework writes its checkpoint on all of them.
        self.framework = frameworks.find(frame) if can_use_all_ranks else None
        self._plain = PlainState(self.parts if self.framework is None else self.framework.leaves_out(self.parts))
        self._has_plain_file = self.framework is None or isinstance(self.framework, frameworks.AccelerateState)

    @property
    def file_name(self) -> str:
        return (self.framework or self._plain).file_name

    @property
    def needs_all_ranks(self) -> bool:
        return self.framework is not None or self._plain.needs_all_ranks

    @property
    def missing(self) -> list[str]:
        return self._plain.missing

    def averages(self) -> list[parts.Part]:
        """Those that the script updates itself, after the optimizer."""
        kinds = torch.optim.swa_utils.AveragedModel
        return [part for part in self.parts if part.key.startswith("average") or isinstance(part.owner, kinds)]

    def size(self) -> int:
        return plain_state.size_of(self.parts)

    def _plain_path(self, path: Path) -> Path:
        return path if self.framework is None else path / _OWN_PARTS

    def save(self, path: Path, extras: dict[str, Any], is_writer: bool) -> None:
        if self.framework is not None:
            self.framework.save(path)
        if self._has_plain_file:
            self._plain.save(self._plain_path(path), extras, is_writer)

    def checkpoint_in(self, path: Path) -> Path:
        """The Trainer makes a folder of its own there, named for the step."""
        is_nested = isinstance(self.framework, frameworks.TrainerState)
        return path / max(name for name in os.listdir(path) if name.startswith("checkpoint-")) if is_nested else path

    def load(self, path: Path) -> None:
        if self.framework is not None:
            self.framework.load(path)
        if self._has_plain_file:
            self._plain.load(self._plain_path(path))

    def lines(self, path: Path, random_names: list[str], rank: str) -> list[str]:
        if self.framework is None:
            return self._plain.lines(path, random_names, rank)
        own = self._plain.lines(self._plain_path(path), [], rank) if self._has_plain_file else []
        return [self.framework.line(path), *own]
