"""Look at the weights whenever the script saves them, and when it ends. That also finds a write that no tape saw."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from whynan.backend import torch_compat
from whynan.backend.tensors import (
    all_finite,
    has_nan,
    has_nan_or_positive_infinity,
    is_bad,
    is_plain_float,
    read_scalars,
    squared_norms,
)
from whynan.capture.alarms import Alarm
from whynan.capture.symptoms import BadBuffer, BadParameter, SavedCopy, SavedFromSetUp
from whynan.support.weak_ids import WeakIdMap
from whynan.watcher.checks.side_checks import SideChecks

# A script may take a `state_dict` on every step, as for a moving average. Those looks get this much of its time.
_LOOK_SECONDS, _LOOK_SHARE = 0.5, 0.002

# The same for a module and for its copies.
_Kind = tuple[type, str, tuple[int, ...]]


class SavedWeights:
    """A tensor counts as spoiled only if it was finite when training began."""

    def __init__(self, side: SideChecks) -> None:
        self._side, self._watcher = side, side.watcher
        self._seen_in_training: WeakIdMap[bool] = WeakIdMap()
        self._bad_from_the_start: set[_Kind] = set()
        self._began, self._spent = time.monotonic(), 0.0

    def note_start(self) -> None:
        """Called at an optimizer's first update."""
        fresh = [module for module in self._modules() if not self._seen_in_training.get(module)]
        self.note_loaded(fresh)
        for module in fresh:
            self._seen_in_training.set(module, True)

    def note_loaded(self, modules: list[Module]) -> None:
        self._bad_from_the_start |= {_kind(module, name, tensor) for module, name, tensor in _bad_state(modules)}

    def note_copy(self, module: Module) -> None:
        if self._watcher.counts.step:
            self._seen_in_training.set(module, True)

    def judge_before_saving(self, saved: Any) -> list[Tensor]:
        """Returns the non-finite tensors in it that are no weights."""
        named = dict(_floats_in(saved))
        if _are_finite(list(named.values())):
            return []
        bad = {key: tensor for key, tensor in named.items() if is_bad(tensor)}
        # What is saved may be a copy, on the host or in another dtype.
        shapes = {tensor.shape for tensor in bad.values()}
        alarms = [alarm for alarm, tensor in self._alarms(self._modules(), True) if tensor.shape in shapes]
        self._side.raise_each(alarms or list(self._alarms_for_copies(bad))[:1], self._watcher.respond)
        weight_shapes = {tensor.shape for _, _, tensor in _state(self._modules())}
        return [tensor for tensor in bad.values() if tensor.shape not in weight_shapes]

    def _alarms_for_copies(self, bad: dict[str, Tensor]) -> Iterator[Alarm]:
        """For an average that is kept in a dict, or a cast that overflows. The weight itself is finite then."""
        watcher = self._watcher
        trained = [] if watcher.has_reported_bad_weights else [module for module, _ in self._seen_in_training.items()]
        for module, name, weight in _state(trained):
            for key, copy in bad.items():
                if copy.shape != weight.shape or re.findall(r"\w+", key)[-1:] != [name] or is_bad(weight):
                    continue
                is_overflow = bool(weight.abs().max() > torch.finfo(copy.dtype).max)
                if is_overflow or isinstance(weight, torch.nn.Parameter):
                    alive, slot, _ = watcher.tapes.current.known.get(id(copy), (None, None, None))
                    symptom = SavedCopy(parameter=copy, key=key, slot=slot if alive and alive() is copy else None)
                    yield watcher.alarm(symptom, tentative=True, kept_alive=[module])

    def keep_in_mind(self, saved: Any) -> None:
        """For weights on their way to a file that may be open already, which a stop would leave empty."""
        started = time.monotonic()
        if self._side.suspect is None and self._spent <= _LOOK_SECONDS + _LOOK_SHARE * (started - self._began):
            modules = list(saved.modules()) if isinstance(saved, Module) else self._modules()
            self._side.keep_in_mind([alarm for alarm, _ in self._alarms(modules, False)])
            self._spent += time.monotonic() - started

    def at_exit(self) -> None:
        if self._watcher.counts.step:
            alarms = [alarm for alarm, _ in self._alarms(self._modules(), False)]
            self._side.raise_each(alarms, self._watcher.respond)

    def _modules(self) -> list[Module]:
        known = (*self._watcher.provenance.modules.items(), *self._seen_in_training.items())
        return list({id(module): module for module, _ in known}.values())

    def _alarms(self, modules: list[Module], is_saving: bool) -> Iterator[tuple[Alarm, Tensor]]:
        watcher = self._watcher
        for module, name, tensor in () if watcher.has_reported_bad_weights else _bad_state(modules):
            is_new = self._seen_in_training.get(module) and _kind(module, name, tensor) not in self._bad_from_the_start
            buffers = torch_compat.buffer_table(module)
            if is_saving and self._has_overflowed(module, name, tensor):
                yield watcher.alarm(SavedCopy(parameter=tensor, key=name), kept_alive=[module]), tensor
            elif name in buffers:
                if is_new and has_nan(tensor) and not self._side.is_meant_in_buffer(buffers, name):
                    yield watcher.alarm(BadBuffer(buffer=(buffers, name)), tentative=True, kept_alive=[module]), tensor
            elif self._side.is_harmed(tensor) and (is_new or is_saving):
                symptom = (BadParameter if is_new else SavedFromSetUp)(parameter=tensor)
                yield watcher.alarm(symptom, tentative=True, weights="overwritten", kept_alive=[module]), tensor

    def _has_overflowed(self, module: Module, name: str, tensor: Tensor) -> bool:
        """In a cast after training, as for an export in float16. A mask's large constant is negative."""
        notes = self._watcher.provenance.modules.get(module)
        overflow = None if notes is None else notes.overflows.get(name)
        return overflow is not None and overflow.step > 0 and has_nan_or_positive_infinity(tensor)


def _floats_in(saved: Any, path: str = "") -> Iterator[tuple[str, Tensor]]:
    """A whole module may be saved, alone or as a part of a checkpoint."""
    if isinstance(saved, Module):
        named = [*saved.named_parameters(path), *saved.named_buffers(path)]
        yield from ((key, tensor) for key, tensor in named if is_plain_float(tensor))
    elif isinstance(saved, Mapping | list | tuple):
        for key, part in saved.items() if isinstance(saved, Mapping) else enumerate(saved):
            yield from _floats_in(part, f"{path}.{key}" if path else str(key))
    elif isinstance(saved, Tensor) and is_plain_float(saved):
        yield path, saved


def _state(modules: list[Module]) -> list[tuple[Module, str, Tensor]]:
    owned = (
        (module, name, tensor)
        for module in modules
        for table in torch_compat.state_tables(module)
        for name, tensor in table.items()
    )
    return [(module, name, tensor) for module, name, tensor in owned if tensor is not None and is_plain_float(tensor)]


def _bad_state(modules: list[Module]) -> list[tuple[Module, str, Tensor]]:
    state = _state(modules)
    return [] if _are_finite([tensor for _, _, tensor in state]) else [each for each in state if is_bad(each[2])]


def _are_finite(tensors: list[Tensor]) -> bool:
    return all_finite(read_scalars([squared_norms(tensors)])[0])


def _kind(module: Module, name: str, tensor: Tensor) -> _Kind:
    return type(module), name, tuple(tensor.shape)
