"""Find the count of steps that a resumed script keeps itself, where no optimizer or framework has one."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

from whynan.support.sites import IS_USER_FILE

_COUNTER = re.compile(
    r"_?((global|cur|current|train|training|completed|num|n)_)?(steps?|iters?|iterations?|it|updates?)(_(num|idx|count))?"
)


def in_checkpoint(loaded: Any) -> tuple[int, ...]:
    """At its top, or in a section of it such as "meta"."""
    if not isinstance(loaded, dict):
        return ()
    sections = [loaded, *(part for part in loaded.values() if isinstance(part, dict))]
    return tuple(count for section in sections for count in _counts_in(section))


def in_variables(frame: FrameType | None) -> Iterator[int]:
    """Those of the user's frames, innermost first, and the attributes of their `self`."""
    while frame is not None:
        if IS_USER_FILE[frame.f_code.co_filename]:
            variables = frame.f_locals
            yield from _counts_in(variables)
            yield from _counts_in(getattr(variables.get("self"), "__dict__", {}))
        frame = frame.f_back


def _counts_in(table: Mapping[Any, Any]) -> list[int]:
    numbers = ((name, value) for name, value in list(table.items()) if type(value) is int and type(name) is str)
    return [value for name, value in numbers if is_counter(name)]


def is_counter(name: str) -> bool:
    return _COUNTER.fullmatch(name) is not None
