"""Find, save and restore random generators: torch's, NumPy's and Python's."""

from __future__ import annotations

import contextlib
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import numpy
import torch
from torch import Tensor

from whynan.backend.structures import ATOMS
from whynan.support.sites import IS_USER_FILE
from whynan.support.trees import leaves, map_leaves

# Bounds on the search for generators, which would otherwise walk a whole dataset.
_DEPTH, _LONGEST_LIST = 4, 64

# The CPU generator's state alone, or a state per device.
RandomState = Tensor | dict[torch.device, Tensor]
_cpu_random_state = torch.default_generator.get_state


class KeptRandomness:
    """A block that leaves the global generators, those of `devices`, and `generators` as it found them."""

    def __init__(self, devices: Iterable[torch.device] = (), generators: Iterable[Any] = ()) -> None:
        self._accelerators = set(filter(has_generator, devices))
        self._generators = list(generators)
        # Whether any use of the block drew from a global generator or from a `torch.Generator`.
        self.drawn = False

    @classmethod
    def around(cls, operands: Any) -> KeptRandomness:
        """For a call with these operands."""
        return cls((tensor.device for tensor in leaves(operands, Tensor)), leaves(operands, torch.Generator))

    def __enter__(self) -> None:
        self._before = self._comparable_states()
        self._rewinds: list[Callable[[], object]] = [
            *map(rewinder, self._generators),
            partial(set_data_random_state, data_random_state()),
            partial(set_random_state, random_state(self._accelerators)),
        ]

    def __exit__(self, *_: object) -> None:
        self.drawn |= self._comparable_states() != self._before
        for rewind in self._rewinds:
            rewind()

    def _comparable_states(self) -> tuple[Any, ...]:
        own = [generator.get_state() for generator in self._generators if type(generator) is torch.Generator]
        states = random_state(self._accelerators), numpy.random.get_state(legacy=False), own
        return random.getstate(), map_leaves(states, Tensor | numpy.ndarray, lambda state: state.tolist())


@contextlib.contextmanager
def borrowed_state(state: RandomState) -> Iterator[None]:
    """Draw from `state` inside the block, and leave the program's own sequence where it was."""
    with KeptRandomness(state if isinstance(state, dict) else ()):
        set_random_state(state)
        yield


def is_generator(value: Any) -> bool:
    kind = type(value)
    if kind is torch.Generator or kind is random.Random:
        return True
    # NumPy imports this package lazily. Until it has, none of its generators exists.
    numpy_random = sys.modules.get("numpy.random")
    return numpy_random is not None and (kind is numpy_random.Generator or kind is numpy_random.RandomState)


def rewinder(generator: Any) -> Callable[[], object]:
    """A function that puts `generator` back to its present state."""
    if type(generator) is random.Random:
        return partial(generator.setstate, generator.getstate())
    if hasattr(generator, "bit_generator"):
        return partial(setattr, generator.bit_generator, "state", generator.bit_generator.state)
    return partial(generator.set_state, generator.get_state())


def within_reach_of(owners: Iterable[Any]) -> list[Any]:
    """Generators among the owners' attributes, a few objects down, and among the globals of the user's classes."""
    found, seen = list[Any](), set[int]()
    level = list(owners)
    for _ in range(_DEPTH + 1):
        fresh = {id(value): value for value in level if type(value) not in ATOMS and id(value) not in seen}
        seen.update(fresh)
        found += filter(is_generator, fresh.values())
        level = [part for value in fresh.values() for part in _parts_of(value)]
    return found


def _parts_of(value: Any) -> list[Any]:
    kind = type(value)
    if issubclass(kind, list | tuple | dict):
        items = dict.values(value) if issubclass(kind, dict) else value
        return list(items) if len(items) <= _LONGEST_LIST else []
    if issubclass(kind, type):
        return [member for member in vars(value).values() if _is_users_function(member) or is_generator(member)]
    if _is_users_function(value):
        named = (value.__globals__.get(name) for name in value.__code__.co_names)
        return [other for other in named if is_generator(other) or _is_users_function(other)]
    is_plain = bool(kind.__dictoffset__) and not issubclass(kind, Tensor | ModuleType)
    return [kind, *vars(value).values()] if is_plain else []


def _is_users_function(value: Any) -> bool:
    return type(value) is FunctionType and IS_USER_FILE[value.__code__.co_filename]


def random_state(accelerators: set[torch.device]) -> RandomState:
    """The state of torch's global generators. It costs no sync: a GPU's is a seed and an offset on the host."""
    has_cuda = torch.cuda.is_initialized()
    if not (accelerators or has_cuda):
        return _cpu_random_state()
    states = {d: _backend(d).get_rng_state(d) for d in accelerators if not (has_cuda and d.type == "cuda")}
    if torch.cuda.is_initialized():
        # Every GPU's, since replicas and compiled code draw on devices that no taped call names.
        states |= {generator.device: generator.get_state() for generator in torch.cuda.default_generators}
    return {**states, torch.device("cpu"): _cpu_random_state()}


def set_random_state(state: RandomState) -> None:
    for device, value in (state if isinstance(state, dict) else {torch.device("cpu"): state}).items():
        if device.type == "cpu":
            torch.default_generator.set_state(value)
        elif not _backend(device).get_rng_state(device).equal(value):
            # Only if it has moved: cuDNN seeds its own dropout anew whenever the generator is set.
            _backend(device).set_rng_state(value, device)


def has_generator(device: torch.device) -> bool:
    return device.type != "cpu" and hasattr(_backend(device), "get_rng_state")


def _backend(device: torch.device) -> Any:
    return getattr(torch, device.type, None)


def data_random_state() -> tuple[Any, ...]:
    """The three generators that augmentations draw from."""
    legacy = numpy.random.get_state(legacy=False) if "numpy.random" in sys.modules else None
    return torch.default_generator.get_state(), random.getstate(), legacy


def set_data_random_state(state: tuple[Any, ...]) -> None:
    torch.default_generator.set_state(state[0])
    random.setstate(state[1])
    if state[2] is not None:
        numpy.random.set_state(state[2])
