"""A table that knows its keys by identity, and does not keep them alive."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

Note = TypeVar("Note")


class WeakIdMap(Generic[Note]):
    """A note per object, dropped when the object dies. Nothing is stored on the object, so it pickles as before.

    `weakref.WeakKeyDictionary` compares keys with `==`, which a tensor answers element by element, and torch's
    `WeakIdKeyDictionary` builds a wrapper object for each look-up, which is too slow for every operator.
    """

    _refer_to: Callable[..., weakref.ref[Any]] = staticmethod(weakref.ref)

    def __init__(self) -> None:
        self._notes: dict[int, tuple[weakref.ref[Any], Note]] = {}

    def get(self, owner: Any) -> Note | None:
        entry = self._notes.get(id(owner))
        return entry[1] if entry is not None and entry[0]() is owner else None

    def set(self, owner: Any, note: Note) -> Note:
        key, notes = id(owner), self._notes
        notes[key] = self._refer_to(owner, lambda _: notes.pop(key, None)), note
        return note

    def discard(self, owner: Any) -> None:
        self._notes.pop(id(owner), None)

    def ensure(self, owner: Any, make: Callable[[], Note]) -> Note:
        entry = self._notes.get(id(owner))
        return entry[1] if entry is not None and entry[0]() is owner else self.set(owner, make())

    def items(self) -> list[tuple[Any, Note]]:
        pairs = [(reference(), note) for reference, note in list(self._notes.values())]
        return [(owner, note) for owner, note in pairs if owner is not None]

    def __len__(self) -> int:
        return len(self._notes)


def strong(target: Any) -> Callable[[], Any]:
    """Called like a weak reference, but keeps its object alive."""
    return itertools.repeat(target).__next__
