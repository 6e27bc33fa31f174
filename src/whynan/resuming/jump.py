"""In a rehearsal: after the job's first few updates, make it stand where it stood just before its fault."""

from __future__ import annotations

import ast
import ctypes
import sys
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch.nn import Module

from whynan.backend import torch_compat, world
from whynan.backend.patches import Patches
from whynan.backend.random_state import data_random_state
from whynan.backend.structures import tensors_by_path
from whynan.capture.batches import Fetch
from whynan.channel import marks
from whynan.channel.plan import Jump
from whynan.resuming import failing_step, loadable
from whynan.resuming.job_state import JobState
from whynan.resuming.own_settings import OwnSettings
from whynan.source import syntax
from whynan.watcher.state import Watcher

# A framework may fetch a batch one step ahead. So the state is put in place again until the batch has had its turn.
_MOST_LEAPS = 3


class Jumper:
    """The script runs by itself as far as `jump.after`, so that all its objects exist."""

    def __init__(self, watcher: Watcher, jump: Jump, folder: str) -> None:
        self._watcher, self._jump, self._folder = watcher, jump, folder
        # The loop is the same on all ranks, and a process does not know its rank yet.
        self._step = self._step_of(None)
        self._state: JobState | None = None
        self._leaps = 0
        self._last_fed: Fetch | None = None
        self._ranges: list[_Range] = []
        self._training_loaders: list[Any] = []
        self._at_next_call, self._at_set_up = Patches(), Patches()

    def _step_of(self, rank: int | None) -> dict[str, Any]:
        """Where a rank has left none, any other's."""
        own = Path(self._jump.incident, failing_step.file_name(rank))
        path = own if own.exists() else min(Path(self._jump.incident).glob(failing_step.file_name("*")))
        depth = self._watcher.listener.pause() if self._watcher.listener.is_listening else None
        try:
            return dict(torch.load(path, "cpu", weights_only=True))
        finally:
            if depth is not None:
                self._watcher.listener.resume(depth)

    def arm(self) -> None:
        self._watcher.call_after_each_update(self._after_update)
        if self._step["loop"] is not None:
            # The loop's file may not have been imported yet.
            for kind in (Module, torch.optim.Optimizer):
                self._at_set_up.wrap(kind, "__init__", self._shadowing_range)

    def _shadowing_range(self, original: Any) -> Any:
        def build(*args: Any, **kwargs: Any) -> None:
            for namespace in (getattr(module, "__dict__", {}) for module in list(sys.modules.values())):
                if namespace.get("__file__") == self._step["loop"]["file"] and "range" not in namespace:
                    namespace["range"] = self._range
                    self._at_set_up.undo()
            original(*args, **kwargs)

        return build

    def _range(self, *args: Any) -> Any:
        caller = sys._getframe(1)
        call = syntax.node_at((caller.f_code, caller.f_lasti))
        if call is None or ast.unparse(call) != self._step["loop"]["call"]:
            return range(*args)
        self._ranges = [_Range(range(*args))]
        return self._ranges[0]

    def _after_update(self) -> None:
        watcher = self._watcher
        if watcher.counts.step < self._jump.after or self._leaps >= _MOST_LEAPS:
            return
        (ended,) = watcher.tapes.earlier[-1:] or [watcher.tapes.current]
        used = [fetch for fetch, _ in failing_step.training_batches(ended)]
        has_fed_all = not self._step["batches"] and (self._last_fed is None or any(f is self._last_fed for f in used))
        # An update by hand is heard of only once the next step has begun, which then is not the failing one yet.
        if self._leaps > watcher.counts.counts_passes and has_fed_all:
            self._leaps = _MOST_LEAPS
            return
        self._training_loaders = [fetch.notes for fetch in used]
        self._leap(sys._getframe(1))
        if ended.training_calls:
            # The script has yet to step its scheduler and its average for the update that has just ended.
            self._at_next_call.undo()
            self._at_next_call.wrap(Module, "__call__", self._loading_first)
        else:
            self._load()
        loadable.set_random_states(self._step["random"])

    def _leap(self, frame: FrameType) -> None:
        watcher, jump = self._watcher, self._jump
        if self._state is None:
            self._step = self._step_of(world.own_rank())
            self._state = JobState(watcher, watcher.tapes.all(), frame, can_use_all_ranks=jump.has_framework)
        self._leaps += 1
        if self._state.framework is not None:
            self._state.framework.count_on_from(jump.iteration)
        if self._leaps == 1 or not watcher.counts.counts_passes:
            _set_counters(frame, self._step["counters"])
            for counting in self._ranges:
                counting.go_to(self._step["loop"]["value"], back=max(0, self._step["loop"]["passes"] - 1))
        watcher.loaders.feed_from(self._fed)
        watcher.leap_to(jump.step, jump.iteration)
        marks.leave(self._folder, marks.JUMPED)

    def _loading_first(self, original: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            listener = self._watcher.listener
            if listener.is_listening and torch.is_grad_enabled():
                self._at_next_call.undo()
                depth = listener.pause()
                try:
                    self._load()
                    loadable.set_random_states({"torch": self._step["random at model"]["torch"]})
                finally:
                    listener.resume(depth)
            return original(*args, **kwargs)

        return call

    def _load(self) -> None:
        assert self._state is not None
        own = [OwnSettings(optimizer) for optimizer, _ in self._watcher.optimizers.items() if optimizer.param_groups]
        with torch_compat.without_function_modes():
            self._state.load(Path(self._jump.state))
        for settings in own:
            settings.put_back()
        self._watcher.note_state_replaced(part.owner for part in self._state.parts if part.key.startswith("model"))

    def _fed(self, fetch: Fetch, batch: Any) -> tuple[Fetch, Any]:
        if not (self._step["batches"] and any(fetch.notes is notes for notes in self._training_loaders)):
            return fetch, batch
        saved = self._step["batches"].pop(0)
        if "tensors" in saved:
            for name, tensor in tensors_by_path(batch, "batch", objects=2):
                tensor.data = saved["tensors"].get(name, tensor).to(tensor.device)
            self._last_fed = fetch
            return fetch, batch
        loadable.set_random_states(saved["random"])
        dataset, collate, indices = fetch.loader.dataset(), fetch.loader.collate(), saved["indices"]
        self._last_fed = fetch = fetch._replace(indices=indices, random=data_random_state())
        return fetch, torch_compat.MapFetcher(dataset, fetch.loader.is_batching, collate, False).fetch(indices)


class _Range:
    """Stands for the `range` of the script's main loop, and can be moved while it is being gone through."""

    def __init__(self, numbers: range) -> None:
        self._numbers, self._next = numbers, 0

    def __len__(self) -> int:
        return len(self._numbers)

    def __iter__(self) -> Iterator[int]:
        while self._next < len(self._numbers):
            self._next += 1
            yield self._numbers[self._next - 1]

    def go_to(self, value: int, back: int) -> None:
        """Under accumulation the loop turns once for each backward pass, and otherwise once for each update."""
        if value in self._numbers:
            self._next = max(0, self._numbers.index(value) - back)


def _set_counters(frame: FrameType, at_fault: dict[str, int]) -> None:
    """To what they were at the update before the fault. A constant, such as `steps`, has that value already."""
    for name, owner, table, key in list(failing_step.counters(frame)):
        if at_fault.get(name, 0) > table[key]:
            table[key] = at_fault[name] - (not key.endswith("epoch"))
            if sys.version_info < (3, 13) and " local " in name:
                ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(owner), 0)
