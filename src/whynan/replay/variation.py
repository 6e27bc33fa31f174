"""The places at which a trial of a fix can change a replay. This base class changes nothing."""

from __future__ import annotations

import contextlib
from collections.abc import Container, Hashable, Set
from typing import Any

import torch
from torch import Tensor

from whynan.backend.structures import Slot
from whynan.capture.tape import Held
from whynan.replay.locator import ReplayContext
from whynan.replay.sandbox import Sandbox

Autocast = tuple[tuple[str, torch.dtype], ...]


class Variation:
    """What differs between a replay and the run. Here that is at most the loss scale."""

    changes_values = False
    runs_comm_hook = True
    # What an unchanged replay of earlier tapes made again, bit for bit. This replay's versions take its place.
    remade: Set[Hashable] = frozenset()
    # What it failed to make again, as a hidden state from before the last update. That stays as the run had it.
    severed: Container[Slot] = frozenset()

    def __init__(self, scale: float | None = None) -> None:
        self._scale = scale

    def prepare(self, sandbox: Sandbox) -> None:
        """At the start of each tape. The sandbox undoes changes to modules, parameters and optimizers."""

    def before_entry(self, function: Any, args: Any) -> None:
        pass

    def before_module_call(self) -> None:
        pass

    def intercepting(self, context: ReplayContext) -> contextlib.AbstractContextManager[Any]:
        """Around each entry."""
        return contextlib.nullcontext()

    def on_replica_thread(self, context: ReplayContext) -> contextlib.AbstractContextManager[Any]:
        """Around a replica's call in `nn.DataParallel`: function modes are per thread."""
        return contextlib.nullcontext()

    def autocast(self, recorded: Autocast) -> Autocast:
        return recorded

    def loss_scale(self, recorded: float) -> float:
        return recorded if self._scale is None else self._scale

    def result(self, tensor: Tensor, args: Any) -> Tensor:
        """For each result of an entry."""
        return tensor

    def operand(self, tensor: Tensor) -> Tensor:
        """For each tensor that an entry reads, unless the entry may write to it."""
        return tensor

    def held(self, tensor: Tensor, held: Held) -> Tensor:
        """For each tensor from outside the tape that the replay has not made again."""
        return tensor

    def input(self, tensor: Tensor, held: Held) -> Tensor:
        """For each tensor from outside the tape, made again or not, unless it is a weight."""
        return tensor

    def before_update(self, optimizer: Any) -> None:
        pass
