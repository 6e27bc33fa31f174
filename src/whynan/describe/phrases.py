"""Fill a sentence's blanks from the fields of its fact."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

from whynan.source.places import place_of
from whynan.support.excerpts import describe_error
from whynan.support.numbers import number


def fill(template: str, fact: NamedTuple, **extra: object) -> str:
    """Numbers, shapes, files, sites and errors each have one way to be written."""
    blanks = {name: _written(name, value) for name, value in fact._asdict().items() if f"{{{name}}}" in template}
    return template.format_map(blanks | extra)


def _written(name: str, value: Any) -> object:
    if name in ("site", "reader"):
        place = place_of(value)
        return f"{place.file if name == 'site' else os.path.basename(place.file)}:{place.line}"
    if name == "file":
        return os.path.basename(value)
    if isinstance(value, Exception):
        return describe_error(value)
    return number(value) if isinstance(value, float) else list(value) if isinstance(value, tuple) else value


def shape_or_absence(shape: tuple[int, ...] | None) -> str:
    return "no such field" if shape is None else f"shape {list(shape)}"
