"""Mark where the global random generators stand, cheaply enough to do it at every step.

Python and NumPy build their 625 words of state one by one, which takes a tenth of a small step. So a mark copies their
memory, and is decoded only at a fault. Nothing is ever written there. If a first decoding differs from the generator's
own answer, its layout is not the one expected, and it is asked every time.
"""

from __future__ import annotations

import ctypes
import functools
import random
import struct
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy

from whynan.backend.random_state import RandomState, random_state

# Called, it gives the state as the generator's own method would have.
Mark = Callable[[], Any]
_WORDS = 624
_PYTHON_TWISTER, _NUMPY_TWISTER = struct.Struct(f"i{_WORDS}I"), struct.Struct(f"{_WORDS}Ii")
# Whether NumPy holds the second of a pair of normal numbers, and that number.
_SPARE_NORMAL = struct.Struct("id")


class RandomMarks(NamedTuple):
    """torch's generators, Python's, and NumPy's if it has been used."""

    torch: RandomState
    python: Mark
    numpy: Mark | None

    def states(self) -> tuple[RandomState, Any, Any]:
        return self.torch, self.python(), None if self.numpy is None else self.numpy()


def mark_all() -> RandomMarks:
    has_numpy = "numpy.random" in sys.modules
    of_numpy = _numpy_marker(numpy.random.get_bit_generator())() if has_numpy else None  # type: ignore[attr-defined]
    return RandomMarks(random_state(set()), _python_marker()(), of_numpy)


def _memory(address: int, layout: struct.Struct) -> memoryview:
    return memoryview((ctypes.c_char * layout.size).from_address(address))


def _by_asking(ask: Callable[[], Any]) -> Mark:
    state = ask()
    return lambda: state


@functools.cache
def _python_marker() -> Callable[[], Mark]:
    generator: Any = random._inst
    if type(generator).__basicsize__ >= object.__basicsize__ + _PYTHON_TWISTER.size:
        twister = _memory(id(generator) + object.__basicsize__, _PYTHON_TWISTER)

        def mark() -> Mark:
            return partial(_python_state, twister.tobytes(), generator.gauss_next)

        if mark()() == generator.getstate():
            return mark
    return partial(_by_asking, random.getstate)


def _python_state(twister: bytes, spare_normal: float | None) -> tuple[Any, ...]:
    position, *words = _PYTHON_TWISTER.unpack(twister)
    return random.Random.VERSION, (*words, position), spare_normal


@functools.lru_cache(maxsize=1)
def _numpy_marker(bits: Any) -> Callable[[], Mark]:
    """The cache keeps `bits`, and so its memory, alive."""
    ask = partial(numpy.random.get_state, legacy=False)
    if type(bits) is numpy.random.MT19937 and (offset := _offset_of_spare_normal()) > 0:
        twister = _memory(bits.ctypes.state_address, _NUMPY_TWISTER)
        spare = _memory(id(numpy.random.mtrand._rand) + offset, _SPARE_NORMAL)

        def mark() -> Mark:
            return partial(_numpy_state, twister.tobytes(), spare.tobytes())

        if _as_lists(mark()()) == _as_lists(ask()):
            return mark
    return partial(_by_asking, ask)


def _offset_of_spare_normal() -> int:
    """Found in a generator of whynan's own, as the flag and the number that it holds after one draw."""
    probe = numpy.random.RandomState(0)
    probe.standard_normal()
    whole = ctypes.string_at(id(probe), type(probe).__basicsize__)
    return whole.find(_SPARE_NORMAL.pack(1, probe.get_state(legacy=False)["gauss"]))


def _numpy_state(twister: bytes, spare: bytes) -> dict[str, Any]:
    *words, position = _NUMPY_TWISTER.unpack(twister)
    has_spare, normal = _SPARE_NORMAL.unpack(spare)
    state = {"key": numpy.array(words, numpy.uint32), "pos": position}
    return {"bit_generator": "MT19937", "state": state, "has_gauss": has_spare, "gauss": normal}


def _as_lists(state: Any) -> list[Any]:
    return [state["state"]["key"].tolist(), state["state"]["pos"], state["has_gauss"], state["gauss"]]
