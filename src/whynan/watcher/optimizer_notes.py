"""What the watcher remembers of each optimizer."""

from __future__ import annotations

import itertools
import weakref
from typing import Any

import torch
from torch import Tensor

from whynan.backend import torch_compat
from whynan.backend.optimizers import WIDE_TYPES, parameters_of
from whynan.backend.tensors import are_small_and_alike, is_host
from whynan.capture.alarms import Alarm
from whynan.capture.capture import SeenOptimizer
from whynan.capture.moves import Moves
from whynan.support.sites import Site

# Up to this size, a copy of the weights costs less than any other precaution.
_CHEAP_TO_COPY_BYTES = 8 << 20
# Unlike an id, never given to a second optimizer.
_serials = itertools.count(1)


class OptimizerNotes:
    """One optimizer's counters, and what was found when its parameters were last looked at."""

    def __init__(self) -> None:
        self.serial = next(_serials)
        # The thread that last cleared or applied its gradients.
        self.thread: int | None = None
        self.group_sites: list[Site | None] = []
        self.given_rates: list[float | None] = []
        # With those of its schedulers.
        self.given_settings: set[str] = set()
        self.steps = 0
        # The updates that its parameters had before it: under another optimizer, or according to a checkpoint.
        self.earlier_steps = 0
        # Set when its parameters or state may have changed behind the watcher's back.
        self.needs_review = True
        self.steps_when_compiled = self.has_met_compiled_code = False
        self.is_small_and_plain = self.is_on_host = self.is_on_one_device = False
        # The tensors of its state when it was last looked at.
        self.state_ids: set[int] = set()
        self.is_narrow = False
        self.is_sharded = False
        # The groups of ranks that FSDP1 shards its parameters over, once they have been looked for.
        self.groups: list[Any] | None = None
        self.schedulers: list[weakref.ref[Any]] = []
        self.size = 0
        self.parameter_ids: set[int] = set()
        self.skips = 0
        self.first_skip: Alarm | None = None
        self.last_skip: Alarm | None = None
        # A step that spoiled this optimizer's gradients, kept because another optimizer stepped first.
        self.spoiled_in: Alarm | None = None
        self.moves = Moves()

    def as_seen(self, optimizer: Any) -> SeenOptimizer:
        sites, moves = tuple(self.group_sites), self.moves.in_order()
        rates = tuple(self.given_rates)
        return SeenOptimizer(optimizer, self.serial, self.steps, self.thread, sites, self.earlier_steps, moves, rates)

    def review(self, optimizer: Any) -> None:
        parameters = [p for p in parameters_of(optimizer) if not torch.nn.parameter.is_lazy(p)]
        self.is_narrow = any(parameter.dtype not in WIDE_TYPES for parameter in parameters)
        self.parameter_ids = set(map(id, parameters))
        self.is_sharded = any(map(torch_compat.is_sharded, parameters))
        self.is_small_and_plain = are_small_and_alike(parameters)
        self.is_on_host = not self.is_sharded and all(p.dtype is torch.float32 and is_host(p) for p in parameters)
        self.is_on_one_device = len({parameter.device for parameter in parameters}) == 1
        self.size = sum(parameter.numel() * parameter.element_size() for parameter in parameters)

    @property
    def total_steps(self) -> int:
        return self.earlier_steps + self.steps

    def forget_skips(self) -> None:
        self.skips, self.first_skip, self.last_skip = 0, None, None

    def note_state(self, optimizer: Any) -> None:
        states = (state for state in optimizer.state.values() if isinstance(state, dict))
        self.state_ids = {id(value) for state in states for value in state.values() if isinstance(value, Tensor)}

    def is_cheap_to_copy(self) -> bool:
        return self.size <= _CHEAP_TO_COPY_BYTES
