"""Ranks agree through the c10d Store, outside any collective, and never wait without a limit."""

from __future__ import annotations

import contextlib
import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from whynan.backend import engines, torch_compat, world
from whynan.backend.optimizers import parameters_of
from whynan.backend.tensors import PendingScalar
from whynan.capture.alarms import Alarm
from whynan.diagnose.knowledge import Knowledge
from whynan.support.progress import Progress
from whynan.watcher.optimizer_notes import OptimizerNotes
from whynan.watcher.state import Watcher

# For a rank that has not seen the fault, and for one that is at work on it.
_ABSENT_SECONDS, _WORKING_SECONDS = 15.0, 300.0
_POLL_SECONDS, _FAREWELL_SECONDS = 0.02, 1.0


def add_over_ranks(watcher: Watcher, update: Any, flag: PendingScalar) -> PendingScalar:
    """Only where ranks would otherwise part ways: on a skip, or with sharded gradients. The sum is not read."""
    if update.engine is not None and not update.is_skipped:
        return flag
    groups = _groups_of(watcher, update.optimizer, update.engine)
    if not groups:
        return flag
    weights = update.engine.parameters() if update.engine is not None else parameters_of(update.optimizer)
    device = torch_compat.device_for_collective(groups[0], next(iter(weights)).device)
    total = torch.empty(1, dtype=torch.float32, device=device).fill_(flag)
    for group in groups:
        dist.all_reduce(total, group=group)
    return total[0]


def is_agreed(watcher: Watcher, alarm: Alarm) -> bool:
    """Whether that flag tells every rank concerned of this fault."""
    if alarm.updater is None or (alarm.engine is not None and not alarm.can_skip):
        return False
    return bool(_groups_of(watcher, alarm.updater, alarm.engine))


def _groups_of(watcher: Watcher, optimizer: Any, engine: Any) -> list[Any]:
    """The groups of ranks that make this optimizer's updates together. A model that one rank trains alone has none."""
    notes, drops_updates = watcher.optimizers.get(optimizer), watcher.settings.drops_updates
    if world.size() == 1 or notes is None:
        return []
    if engine is not None:
        return [engine.data_parallel_group] if drops_updates or engines.shards_weights(engine) else []
    if notes.is_sharded:
        mesh = getattr(next(filter(torch_compat.is_sharded, parameters_of(optimizer))), "device_mesh", None)
        return _groups_of_wrapper(watcher, notes) if mesh is None else list(mesh.get_all_groups())
    for wrapper in watcher.roots.replicated if drops_updates else ():
        if not notes.parameter_ids.isdisjoint(map(id, wrapper.parameters())):
            return [] if torch_compat.is_joining(wrapper) else [wrapper.process_group]
    return []


def _groups_of_wrapper(watcher: Watcher, notes: OptimizerNotes) -> list[Any]:
    """FSDP1 may be given a group that leaves ranks out. Those would never take part in a flag over all."""
    if notes.groups is None:
        modules = (module for module, _ in watcher.provenance.modules.items() if torch_compat.fsdp_groups(module))
        owners = (module for module in modules if not notes.parameter_ids.isdisjoint(map(id, module.parameters())))
        notes.groups = next(map(torch_compat.fsdp_groups, owners), [])
    return notes.groups


class Meetings:
    """Gives each fault a meeting of the ranks that saw it."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._last: Meeting | None = None

    def join(self, step: int) -> Meeting:
        """One step may have several faults, as in evaluation, so each meeting on it is numbered."""
        last = self._last
        number = last.number + (not last.is_withdrawn) if last is not None and last.step == step else 0
        self._last = Meeting(step, number, self._progress)
        return self._last


class Meeting:
    """The ranks that saw one fault. A Store that has gone, with its rank, counts as nobody else there."""

    def __init__(self, step: int, number: int, progress: Progress) -> None:
        self.step, self.number, self.size = step, number, world.size()
        self.is_writer = self.size == 1
        self.is_withdrawn = self._has_given_notice = False
        self._prefix, self._progress = f"whynan/{step}/{number}/", progress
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
        self._progress.begin("waiting for the other ranks")
        deadline = time.monotonic() + seconds
        while self._store is not None and time.monotonic() < min(deadline, self._progress.deadline):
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

    def has_everyone(self) -> bool:
        return self.size == 1 or self._wait(lambda: self._count("arrived") >= self.size, _ABSENT_SECONDS)

    def has_everyone_concluded(self) -> bool:
        """Asked by the writer: whether all other ranks are waiting to hear from it. They may still be diagnosing."""
        if not self.has_everyone():
            return False
        return self.size == 1 or self._wait(lambda: self._count("listening") >= self.size - 1, _WORKING_SECONDS)

    def tell(self, topic: str, text: str) -> None:
        """Only the first word on a topic counts."""
        if self._store is not None and self.is_first_to(f"telling/{topic}"):
            with contextlib.suppress(RuntimeError, OSError):
                self._store.set(f"{self._prefix}text/{topic}", os.fsencode(text))
                self._add(f"told/{topic}")

    def hear(self, topic: str) -> str:
        """From the writer. Empty if there is none."""
        self._add("listening")
        self._wait(lambda: self._count(f"told/{topic}") > 0 or not self._count("claimed"), _WORKING_SECONDS)
        if self._store is not None and self._count(f"told/{topic}"):
            with contextlib.suppress(RuntimeError, OSError):
                return os.fsdecode(self._store.get(f"{self._prefix}text/{topic}"))
        return ""

    def gather(self, stage: str) -> None:
        self._add(stage)
        if self.size > 1 and not self._wait(lambda: self._count(stage) >= self.size, _WORKING_SECONDS):
            raise TimeoutError("another rank did not write its part")

    def is_first_to(self, task: str) -> bool:
        return self._add(task) == 1

    def post_notice(self, folder: Path | None) -> None:
        """The first rank there records the fault at once. Another may turn out to know more."""
        if self._store is not None and folder is not None:
            with contextlib.suppress(RuntimeError, OSError):
                self._store.set(self._prefix + "notice", os.fsencode(folder))
                self._add("noticed")
            self._has_given_notice = True

    def choose_writer(self, knowledge: Knowledge, cause: str | None) -> None:
        """Exactly one rank: one that has the birth, or failing that one that knows most.

        In a run that goes on, `cause` is given, and a rank that has found a birth of another cause writes too.
        """
        self._add(f"knows/{knowledge.value}")
        self._add("posted")
        if knowledge < Knowledge.BIRTH and self._store is not None:

            def is_claimed() -> bool:
                return self._count("claimed") > 0

            self._wait(lambda: is_claimed() or self._count("arrived") >= self.size, _ABSENT_SECONDS)
            self._wait(lambda: is_claimed() or self._count("posted") >= self._count("arrived"), _WORKING_SECONDS)
            if any(self._count(f"knows/{more}") for more in range(knowledge + 1, Knowledge.BIRTH + 1)):
                self._wait(is_claimed, _ABSENT_SECONDS)
        self.is_writer = self.is_first_to("claimed")
        if knowledge == Knowledge.BIRTH and cause is not None:
            self.is_writer = self.is_first_to(f"claimed/{cause}")
        if self.is_writer and self._has_given_notice:
            self._add("kept")

    def withdraw(self) -> None:
        """The alarm was harmless."""
        self.is_withdrawn = True
        self._add("arrived", -1)

    def part(self, incident: Path | None) -> None:
        """A launcher ends every rank as soon as one exits, so the others wait for the writer."""
        if not self.is_writer:
            self._wait(lambda: self._count("written") > 0 or not self._count("claimed"), _WORKING_SECONDS)
            self._add("left")
            return
        if incident is not None and self._store is not None and self._count("noticed"):
            # Its rank would remove it too, but may be ended before it has finished a diagnosis of its own.
            with contextlib.suppress(RuntimeError, OSError):
                notice = Path(os.fsdecode(self._store.get(self._prefix + "notice")))
                if notice != incident and notice.parent == incident.parent and not self._count("kept"):
                    shutil.rmtree(notice)
        self._add("written")
        # This rank may hold the Store, and the others would print its going as an error.
        self._wait(lambda: self._count("left") >= self._count("posted") - 1, _FAREWELL_SECONDS)

    def count_cause(self, cause: str) -> int:
        """How often any rank has seen this cause, now included; 0 without other ranks."""
        return self._add_to(f"whynan/causes/{cause}", 1) if self._store is not None else 0
