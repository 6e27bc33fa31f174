"""Walk the lists, tuples and dicts that hold a call's arguments or results. Anything else in them is a leaf."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from types import UnionType
from typing import Any

Keys = tuple[Any, ...]
_CONTAINERS = (list, tuple, dict)


def leaves(value: Any, kind: type | UnionType = object) -> list[Any]:
    """Every leaf of that kind, in order."""
    if not isinstance(value, _CONTAINERS):
        return [value] if isinstance(value, kind) else []
    return [leaf for item in (value.values() if isinstance(value, dict) else value) for leaf in leaves(item, kind)]


def keyed_leaves(value: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    """Every leaf, in order, with the keys that lead to it."""
    if not isinstance(value, _CONTAINERS):
        yield keys, value
        return
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield from keyed_leaves(item, (*keys, key))


def map_leaves(value: Any, kind: type | UnionType, change: Callable[[Any], Any]) -> Any:
    """A copy with `change` applied to each leaf of that kind. Sequences keep their type, and every dict is plain."""
    if not isinstance(value, _CONTAINERS):
        return change(value) if isinstance(value, kind) else value
    if isinstance(value, dict):
        return {key: map_leaves(item, kind, change) for key, item in value.items()}
    # A named tuple's own constructor takes its fields one by one.
    rebuild = getattr(value, "_make", type(value))
    return rebuild([map_leaves(item, kind, change) for item in value])
