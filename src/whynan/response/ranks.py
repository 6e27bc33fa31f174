"""Ranks agree through the c10d Store, outside any collective, and never wait without a limit."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from whynan import torch_compat
from whynan.watcher.snapshots import parameters_of
from whynan.watcher.state import Watcher

# For a rank that has not seen the fault, and for one that is at work on it.
_ABSENT_SECONDS, _WORKING_SECONDS = 15.0, 300.0
_POLL_SECONDS = 0.02
# The most that a rank can know. See `Diagnosis.knowledge`.
HAS_BIRTH = 2


def _world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def own_rank() -> int:
    return dist.get_rank() if _world_size() > 1 else 0


def any_rank_saw_fault(watcher: Watcher, update: Any, saw_fault: bool) -> bool:
    """One flag per update, and only where ranks would otherwise part ways: on a skip, or with sharded gradients."""
    replicated = watcher.roots.replicated if watcher.settings.on_fault == "skip" else None
    wrapper = None if replicated is None else replicated()
    if not update.notes.is_sharded and (wrapper is None or torch_compat.is_joining(wrapper)):
        return saw_fault
    if _world_size() == 1:
        return saw_fault
    flag = torch.full((1,), float(saw_fault), device=parameters_of(update.optimizer)[0].device)
    dist.all_reduce(flag, group=None if update.notes.is_sharded or wrapper is None else wrapper.process_group)
    return bool(flag.item())


class Meeting:
    """The ranks that saw a fault on one step. A Store that has gone, with its rank, counts as nobody else there."""

    def __init__(self, step: int, is_interrupted: Callable[[], bool]) -> None:
        self.size = _world_size()
        self._prefix, self._is_interrupted = f"whynan/{step}/", is_interrupted
        self._store = torch_compat.default_store() if self.size > 1 else None
        self._add("arrived")

    def _add(self, key: str, amount: int = 1) -> int:
        return self._add_to(self._prefix + key, amount)

    def _add_to(self, full_key: str, amount: int) -> int:
        if self._store is not None:
            try:
                return int(self._store.add(full_key, amount))
            except (RuntimeError, OSError):
                self._store = None
        return amount

    def _count(self, key: str) -> int:
        return self._add(key, 0)

    def _wait(self, condition: Callable[[], bool], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while self._store is not None and time.monotonic() < deadline and not self._is_interrupted():
            if condition():
                return True
            time.sleep(_POLL_SECONDS)
        return False

    def can_replay_together(self) -> bool:
        """The same answer on every rank: the first to decide, either way, decides for all."""
        if self._store is None:
            return False
        self._add("ready")
        is_complete = self._wait(
            lambda: self._count("ready") >= self.size or self._count("decided") > 0, _ABSENT_SECONDS
        )
        if self._add("decided") == 1:
            self._add("together" if is_complete and self._count("ready") >= self.size else "alone")
        self._wait(lambda: self._count("together") + self._count("alone") > 0, _ABSENT_SECONDS)
        return self._count("together") > 0

    def should_write(self, knowledge: int) -> bool:
        """True on exactly one rank: one that has the birth, or failing that one that knows most."""
        self._add(f"knows/{knowledge}")
        self._add("posted")
        if knowledge < HAS_BIRTH and self._store is not None:

            def is_claimed() -> bool:
                return self._count("claimed") > 0

            self._wait(lambda: is_claimed() or self._count("arrived") >= self.size, _ABSENT_SECONDS)
            self._wait(lambda: is_claimed() or self._count("posted") >= self._count("arrived"), _WORKING_SECONDS)
            if any(self._count(f"knows/{more}") for more in range(knowledge + 1, HAS_BIRTH + 1)):
                self._wait(is_claimed, _ABSENT_SECONDS)
        return self._add("claimed") == 1

    def withdraw(self) -> None:
        """The alarm was harmless."""
        self._add("arrived", -1)

    def finish(self) -> None:
        self._add("written")

    def wait_for_writer(self) -> None:
        """A launcher ends every rank as soon as one exits."""
        self._wait(lambda: self._count("written") > 0, _WORKING_SECONDS)

    def count_cause(self, cause: str) -> int:
        """How often any rank has seen this cause, now included; 0 without other ranks."""
        return self._add_to(f"whynan/causes/{cause}", 1) if self._store is not None else 0
