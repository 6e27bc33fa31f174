"""Checks on state that no optimizer owns: buffers, and parameters that the script writes to itself."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable
from typing import Any

from torch import Tensor

from whynan.backend import torch_compat
from whynan.backend.tensors import PendingScalar, all_finite, has_nan, is_bad, read_scalars, squared_norms
from whynan.capture.alarms import Alarm, Answer
from whynan.capture.buffers import BufferCopy
from whynan.capture.snapshots import WeightsCopy
from whynan.capture.symptoms import BadBuffer, BadParameter
from whynan.support.weak_ids import WeakIdMap
from whynan.watcher.roots import Root
from whynan.watcher.state import Watcher


class _Meant(enum.Enum):
    """Which non-finite values a tensor may hold."""

    NOTHING = enum.auto()
    INFINITIES = enum.auto()
    ANYTHING = enum.auto()

    @staticmethod
    def as_in(tensor: Tensor) -> _Meant:
        return _Meant.ANYTHING if has_nan(tensor) else _Meant.INFINITIES

    def is_exceeded_by(self, tensor: Tensor) -> bool:
        if self is _Meant.NOTHING:
            return is_bad(tensor)
        return self is _Meant.INFINITIES and has_nan(tensor)


class SideChecks:
    """Checks buffers and written parameters, in the same device sync as the update's check."""

    def __init__(self, watcher: Watcher) -> None:
        self.watcher = watcher
        self._fresh: list[tuple[Root, list[BufferCopy]]] = []
        # Poisoned between updates. A checkpoint may yet be loaded over it, so the verdict waits.
        self.suspect: Alarm | None = None
        # The tensors in which a replay found a non-finite value to be written on purpose.
        self._meant_in_buffers: dict[tuple[int, str], _Meant] = {}
        self._meant_in_parameters: WeakIdMap[_Meant] = WeakIdMap()

    def pending_norms(self, is_last: bool = False, written: WeightsCopy | None = None) -> list[PendingScalar]:
        """`written` is a fresh copy of the parameters that the script wrote to, if the caller has one."""
        watcher = self.watcher
        figures: list[PendingScalar] = []
        if not (watcher.roots.active or watcher.tapes.current.written):
            return figures
        self._fresh = [(root, root.buffers.snapshot()) for root in watcher.roots.active]
        for root, copies in self._fresh:
            figures += root.buffers.pending_norms(copies, is_last or watcher.counts.is_thorough)
        if written is not None and not len(self._meant_in_parameters):
            figures += squared_norms(written.values)
        elif watcher.tapes.current.written:
            figures += self.parameter_norms(watcher.tapes.current.written_parameters())
        return figures

    def parameter_norms(self, tensors: list[Tensor]) -> list[PendingScalar]:
        if not len(self._meant_in_parameters):
            return squared_norms(tensors)
        checked = []
        for tensor in tensors:
            meant = self._meant_in_parameters.get(tensor)
            if meant is None:
                checked.append(tensor)
            elif meant is _Meant.INFINITIES:
                checked.append(tensor.detach().clamp(-1, 1))  # Only a NaN gets through that.
        return squared_norms(checked)

    def is_harmed(self, parameter: Tensor, like: Tensor | None = None) -> bool:
        """`like` is the tensor whose next value this is."""
        meant = self._meant_in_parameters.get(parameter if like is None else like) or _Meant.NOTHING
        return meant.is_exceeded_by(parameter)

    def is_meant_in_buffer(self, table: dict[str, Any], name: str) -> bool:
        return self._meant_in_buffers.get((id(table), name)) is _Meant.ANYTHING

    def tolerate(self, parameter: Tensor) -> None:
        self._meant_in_parameters.set(parameter, _Meant.as_in(parameter))

    def forget(self, tensor: Tensor) -> None:
        self._meant_in_parameters.discard(tensor)

    def alarms(self, values: list[float]) -> list[Alarm]:
        """The alarms for these readings. Each needs a replay, since the value may have been written on purpose."""
        found = self.standing_suspect()
        if all_finite(values):
            return found
        watcher = self.watcher
        found += self.alarms_of_roots([root for root, _ in self._fresh], values)
        for parameter in watcher.tapes.current.written_parameters():
            if self.is_harmed(parameter):
                found.append(watcher.alarm(BadParameter(parameter=parameter), tentative=True, weights="overwritten"))
        return found

    def alarms_of_roots(self, roots: list[Root], values: list[float]) -> list[Alarm]:
        found = []
        for root in () if all_finite(values) else roots:
            for key, mask in root.buffers.poisoned():
                meant = self._meant_in_buffers.get((id(key[0]), key[1]))
                if meant is None or meant.is_exceeded_by(key[0][key[1]]):
                    found.append(self.watcher.alarm(BadBuffer(buffer=key, fresh=mask), tentative=True))
        return found

    def standing_suspect(self) -> list[Alarm]:
        suspect, self.suspect = self.suspect, None
        if suspect is None:
            return []
        tensor = suspect.symptom.state_tensor
        if tensor is None or not is_bad(tensor):
            return []
        return [dataclasses.replace(suspect, step=self.watcher.counts.step)]

    def keep_in_mind(self, alarms: list[Alarm]) -> None:
        self.suspect = None
        for alarm in alarms[:1]:
            self.suspect = dataclasses.replace(alarm, kept_alive=alarm.kept_alive or alarm.tape.modules())

    def raise_each(self, alarms: list[Alarm], respond: Callable[[Alarm], Answer]) -> Answer:
        for alarm in alarms:
            answer = respond(alarm)
            if answer is not Answer.HARMLESS:
                return answer
            if isinstance(alarm.symptom, BadBuffer):
                table, name = alarm.symptom.buffer
                self._meant_in_buffers[id(table), name] = _Meant.as_in(table[name])
            elif isinstance(alarm.symptom, BadParameter):
                self.tolerate(alarm.symptom.parameter)
        return Answer.HARMLESS

    def commit(self, retake: bool = False) -> None:
        """The copies just checked become the start of the next tape, unless the buffers have been put back."""
        for root, copies in self._fresh:
            root.buffers.copies = root.buffers.snapshot() if retake else copies
        self._fresh = []

    def between_updates(self) -> None:
        with torch_compat.without_function_modes():
            self.keep_in_mind(self.alarms(read_scalars([self.pending_norms()])[0]))
            self.commit()
