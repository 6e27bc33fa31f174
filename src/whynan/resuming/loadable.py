"""Put a state into the few types that `torch.load` takes with `weights_only=True`."""

from __future__ import annotations

import random
from collections import Counter, OrderedDict
from typing import Any

import numpy
import torch
from torch import Tensor

_PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size)


class Unloadable(Exception):
    """The value holds an object that only a full unpickling could bring back."""


def loadable(value: Any) -> Any:
    if type(value) in _PLAIN:
        return value
    if isinstance(value, Tensor):
        return value.detach()
    if isinstance(value, numpy.generic):
        return value.item()
    if isinstance(value, list | tuple | set):
        kind = next(kind for kind in (list, tuple, set) if isinstance(value, kind))
        return kind(map(loadable, value))
    if not isinstance(value, dict):
        raise Unloadable(type(value).__name__)
    table: Any = (type(value) if type(value) in (OrderedDict, Counter) else dict)()
    for key, item in value.items():
        table[loadable(key)] = loadable(item)
    if type(value) is OrderedDict:
        vars(table).update(vars(value))  # A module's versions.
    return table


def of_random_states(states: tuple[Any, ...]) -> dict[str, Any]:
    """Given those of torch, Python and NumPy. Each is what its library's own function to set the state takes."""
    of_torch, python, legacy = states
    by_device = of_torch if isinstance(of_torch, dict) else {torch.device("cpu"): of_torch}
    found = {"torch": by_device[torch.device("cpu")], "python": python}
    found |= {"numpy": _of_arrays(legacy)} if legacy is not None else {}
    return found | {str(device): state for device, state in by_device.items() if device.type != "cpu"}


def set_random_states(states: dict[str, Any]) -> None:
    for name, state in states.items():
        if name == "python":
            random.setstate(state)
        elif name == "numpy":
            numpy.random.set_state(state)
        elif name == "torch":
            torch.set_rng_state(state)
        else:
            getattr(torch, torch.device(name).type).set_rng_state(state, name)


def of_generator(generator: Any) -> Any:
    if type(generator) is random.Random:
        return generator.getstate()
    if type(generator) is torch.Generator:
        return generator.get_state()
    is_legacy = type(generator) is numpy.random.RandomState
    return _of_arrays(generator.get_state(legacy=False) if is_legacy else generator.bit_generator.state)


def _of_arrays(state: Any) -> Any:
    """NumPy takes lists in place of the arrays in a generator's state."""
    if isinstance(state, dict):
        return {key: _of_arrays(item) for key, item in state.items()}
    return state.tolist() if isinstance(state, numpy.ndarray) else state
