"""Replay a step as if one of the script's caches were empty, so that what it holds is computed in plain sight."""

from __future__ import annotations

import contextlib
import functools
import gc
import sys
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.nn import Module

from whynan.backend import torch_compat
from whynan.backend.tensors import storage_of
from whynan.replay.locator import ReplayContext
from whynan.replay.variation import Variation
from whynan.support.sites import IS_USER_FILE

# Inside it, one cache does not hold the tensor.
Forgetting = Callable[[], contextlib.AbstractContextManager[None]]
_CACHED_FUNCTION = type(functools.cache(id))
# A longer container holds data.
_LONGEST_CACHE = 1024


class WithoutCaches(Variation):
    """The script's own code then finds its cache empty, and fills it again."""

    def __init__(self, caches: list[Forgetting]) -> None:
        super().__init__()
        self._caches = caches

    @contextlib.contextmanager
    def intercepting(self, context: ReplayContext) -> Iterator[None]:
        with contextlib.ExitStack() as remembering:
            for forgetting in self._caches:
                remembering.enter_context(forgetting())
            yield


def holding(storage: object, modules: list[Module]) -> list[Forgetting]:
    """The attributes, tables and cached functions that hold this memory, in these modules and the user's files."""
    files = [file for file in list(sys.modules.values()) if _is_users_file(file)]
    classes = {kind for module in modules for kind in type(module).__mro__[:-2]}
    found: list[Forgetting] = []
    for owner in (*modules, *classes, *files):
        buffers = torch_compat.buffer_table(owner) if isinstance(owner, Module) else {}
        for name, value in [*vars(owner).items(), *buffers.items()]:
            if type(value) is _CACHED_FUNCTION and _holds(gc.get_referents(value), storage, depth=3):
                found.append(functools.partial(_replaced, owner, name, value.__wrapped__))
            elif issubclass(type(value), dict) and value is not buffers and _holds(value, storage, depth=2):
                found.append(functools.partial(_emptied, value))
            elif not issubclass(type(value), dict) and not isinstance(owner, type) and _holds(value, storage, depth=1):
                is_property = isinstance(getattr(type(owner), name, None), functools.cached_property)
                found.append(functools.partial(_unset, buffers if name in buffers else vars(owner), name, is_property))
    return found


def _is_users_file(file: object) -> bool:
    path = getattr(file, "__dict__", {}).get("__file__")
    return isinstance(path, str) and IS_USER_FILE[path]


def _holds(value: Any, storage: object, depth: int) -> bool:
    if type(value) is Tensor:
        return storage_of(value) is storage
    if not (depth and issubclass(type(value), dict | list | tuple) and len(value) <= _LONGEST_CACHE):
        return False
    return any(_holds(part, storage, depth - 1) for part in (value.values() if isinstance(value, dict) else value))


@contextlib.contextmanager
def _replaced(owner: Any, name: str, stand_by: Any) -> Iterator[None]:
    write = functools.partial(setattr, owner) if isinstance(owner, type) else vars(owner).__setitem__
    original = vars(owner)[name]
    write(name, stand_by)
    try:
        yield
    finally:
        write(name, original)


@contextlib.contextmanager
def _emptied(table: dict[Any, Any]) -> Iterator[None]:
    contents = dict(table)
    table.clear()
    try:
        yield
    finally:
        table.clear()
        table.update(contents)


@contextlib.contextmanager
def _unset(table: dict[str, Any], name: str, is_property: bool) -> Iterator[None]:
    """`functools.cached_property` computes a missing attribute, and a script's own code one that is None."""
    contents = {name: table[name]} if name in table else {}
    if is_property:
        table.pop(name, None)
    else:
        table[name] = None
    try:
        yield
    finally:
        table.pop(name, None)
        table.update(contents)
