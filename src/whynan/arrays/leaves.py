"""Find the arrays inside a nested value, and name whatever else may hold numbers. Never imports torch."""

from __future__ import annotations

import array
import dataclasses
import datetime
import enum
import inspect
import logging
import numbers
import os
import re
import sys
import types
import uuid
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from whynan.arrays.tensor_values import is_tensor, to_numpy
from whynan.support.excerpts import describe_error

Keys = tuple[str | int, ...]
_Parts = Iterable[tuple[Any, Any]]

# Every leaf carries the keys that lead to it, so the work grows with the square of the depth.
_DEEPEST = 100
# An object with more arrays and numbers than this is no part of one item: it may be a tokenizer, or all the data.
_MOST_IN_AN_OBJECT = 4096
# Bytes up to the length of a SHA-256 digest are taken for an id or a pickled date.
_LONGEST_ID = 32
# A few bytes on disk can describe an expanded view that would take years to read.
_MOST_REPEATED = 1 << 30
# Of a larger sparse tensor, only the stored values are read.
_MOST_DENSIFIED = 1 << 26
_TYPES_WITHOUT_NUMBERS = (
    *(type, types.ModuleType, types.EllipsisType, range, slice, np.dtype, re.Pattern, logging.Logger),
    *(datetime.date, datetime.time, datetime.timedelta, datetime.tzinfo, uuid.UUID),
)
# NumPy's codes for text, dates and durations.
_KINDS_WITHOUT_NUMBERS = "USTMm"


@dataclass(frozen=True, slots=True)
class Leaf:
    """One NumPy array or dense torch tensor, under the keys that lead to it, or the `problem` with reading one.

    A leaf with both was read in part: its NaNs and Infs are real, and 0 stands in for each value that was not read.
    """

    keys: Keys
    values: Any = None
    problem: str = ""
    # False where the problem is only that this is text, a date, a setting or the like.
    may_hold_numbers: bool = True
    # Made from Python numbers, so the dtype is NumPy's guess.
    from_python: bool = False
    # Sentences on how the file may have come by its NaNs.
    notes: tuple[str, ...] = ()

    @property
    def is_unread(self) -> bool:
        return bool(self.problem) and self.may_hold_numbers


def arrays_in(value: object, keys: Keys = ()) -> Iterator[Leaf]:
    """Walk containers and the attributes of plain objects, in order. Text and None are passed over."""
    return _walk(value, keys, {})


def _walk(value: Any, keys: Keys, visited: dict[int, object]) -> Iterator[Leaf]:
    """`visited` holds each container, which keeps its id from being reused. A list can be nested inside itself."""
    if value is None or _is_text(value) or id(value) in visited:
        return
    if len(keys) > _DEEPEST:
        yield Leaf(keys, problem=f"is nested more than {_DEEPEST} levels deep")
    elif is_tensor(value) and not value.is_nested:
        yield _tensor_leaf(keys, value.detach())
    elif _holds_no_numbers(value):
        yield Leaf(keys, problem=f"is of type {type(value).__name__}, not an array", may_hold_numbers=False)
    elif (parts := _parts(value)) is not None:
        visited[id(value)] = value
        yield from _walk_parts(parts, keys, visited)
    elif _is_array(value):
        yield from _walk_array(value, keys, visited)
    elif isinstance(value, numbers.Number):
        yield _numbers_leaf(keys, value)
    elif isinstance(value, list | set | frozenset | deque):
        yield _numbers_leaf(keys, list(value))
    elif isinstance(value, bytes | bytearray):
        yield Leaf(keys, problem="holds raw bytes, which whynan cannot decode")
    elif _is_plain_object(value):
        yield from _walk_object(value, keys, visited)
    else:
        yield Leaf(keys, problem=f"is of type {type(value).__name__}, which whynan cannot look into")


def _walk_parts(parts: _Parts, keys: Keys, visited: dict[int, object]) -> Iterator[Leaf]:
    for key, part in parts:
        yield from _walk(part, (*keys, key if type(key) is int else str(key)), visited)


def _walk_array(value: Any, keys: Keys, visited: dict[int, object]) -> Iterator[Leaf]:
    try:
        values = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        yield Leaf(keys, problem=f"cannot be made a NumPy array: {describe_error(error)}")
        return
    if values.dtype.kind in "biufc":
        yield Leaf(keys, values)
    elif values.dtype.names:
        yield from _walk(values, keys, visited)
    elif values.dtype.kind == "O":
        visited[id(value)] = value
        for leaf in _walk(values.tolist(), keys, visited):
            yield dataclasses.replace(leaf, from_python=False) if leaf.keys == keys else leaf
    elif values.dtype.kind in _KINDS_WITHOUT_NUMBERS:
        yield Leaf(keys, problem=f"has dtype {values.dtype}, which is not a number type", may_hold_numbers=False)
    else:
        yield Leaf(keys, problem="has a dtype that whynan cannot read as numbers")


def _walk_object(value: object, keys: Keys, visited: dict[int, object]) -> Iterator[Leaf]:
    visited[id(value)] = value
    # The base class's method gives what is stored, in `__dict__` and in slots, and so runs no property.
    state: Any = object.__getstate__(value)
    tables = state if isinstance(state, tuple) else (state,)
    attributes = [attribute for table in tables if table for attribute in table.items()]
    found = list(islice(_walk_parts(attributes, keys, visited), _MOST_IN_AN_OBJECT + 1))
    if len(found) > _MOST_IN_AN_OBJECT:
        yield Leaf(keys, problem=f"is of type {type(value).__name__}, with more than {_MOST_IN_AN_OBJECT:,} parts")
    else:
        yield from found


def _is_text(value: object) -> bool:
    if not isinstance(value, bytes | bytearray):
        return isinstance(value, str | os.PathLike)
    try:
        value.decode()
    except UnicodeDecodeError:
        return len(value) <= _LONGEST_ID
    return True


def _holds_no_numbers(value: object) -> bool:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.dtype | torch.device | torch.layout | torch.qscheme):
        return True
    if isinstance(value, enum.Enum):
        return not isinstance(value, numbers.Number)
    return type(value) is object or isinstance(value, _TYPES_WITHOUT_NUMBERS) or inspect.isroutine(value)


def _is_array(value: object) -> bool:
    # The type is asked, since an object's own `__getattr__` may answer to any name.
    has_protocol = hasattr(type(value), "__array__") or hasattr(type(value), "__array_interface__")
    return has_protocol or isinstance(value, array.array | memoryview)


def _is_plain_object(value: object) -> bool:
    """Whether all that it holds is in attributes. That is not so for a class written in C, or for a dataset."""
    data = sys.modules.get("torch.utils.data")
    if data is not None and isinstance(value, data.Dataset | data.DataLoader):
        return False
    own_classes = type(value).__mro__[:-1]
    if any(isinstance(vars(kind).get("__new__"), types.BuiltinFunctionType) for kind in own_classes):
        return False
    return any("__dict__" in vars(kind) or "__slots__" in vars(kind) for kind in own_classes)


def _parts(value: Any) -> _Parts | None:
    """The keyed children of a container. None for anything else, and for a collection of numbers alone."""
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, tuple):
        return zip(getattr(value, "_fields", range(len(value))), value, strict=False)
    if isinstance(value, list | set | frozenset | deque):
        return None if _is_table_of_numbers(list(value)) else enumerate(value)
    if isinstance(value, types.SimpleNamespace):
        return vars(value).items()
    if dataclasses.is_dataclass(value):
        return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    if isinstance(value, np.ndarray | np.void) and value.dtype.names:
        return [(name, value[name]) for name in value.dtype.names]
    if is_tensor(value):
        return enumerate(value.unbind())
    return None


def _is_table_of_numbers(value: list[Any]) -> bool:
    """Whether a list holds only numbers, or only equally long lists of numbers."""
    rows = value if value and all(type(row) is list and len(row) == len(value[0]) for row in value) else [value]
    kinds = {kind for row in rows for kind in set(map(type, row))}
    return all(issubclass(kind, numbers.Number) and not issubclass(kind, np.timedelta64) for kind in kinds)


def _numbers_leaf(keys: Keys, value: Any) -> Leaf:
    values = np.asarray(value)
    if values.dtype.kind != "O":
        return Leaf(keys, values, from_python=True)
    # Such as the state of NumPy's default random generator. No integer is NaN.
    if all(isinstance(number, int) for number in values.flat):
        return Leaf(keys, problem="holds integers of more than 64 bits", may_hold_numbers=False)
    try:
        return Leaf(keys, values.astype(float), from_python=True)
    except (TypeError, ValueError, OverflowError):
        return Leaf(keys, problem="holds numbers that no float can stand for")


def _tensor_leaf(keys: Keys, tensor: Any) -> Leaf:
    torch = sys.modules["torch"]
    if tensor.is_meta:
        return Leaf(keys, problem="is a meta tensor, which has no values")
    try:
        if tensor.layout != torch.strided:
            if tensor.numel() > _MOST_DENSIFIED:
                stored = (tensor.coalesce() if tensor.is_sparse else tensor).values()
                return _tensor_leaf((*keys, "stored values"), stored)
            tensor = tensor.to_dense()
        if tensor.numel() > max(_MOST_REPEATED, tensor.untyped_storage().nbytes()):
            return Leaf(keys, problem=f"is a view that repeats its values to fill {tensor.numel():,} elements")
        if tensor.is_quantized:
            tensor = tensor.dequantize()
        if tensor.numel():
            to_numpy(tensor[(0,) * tensor.dim()])
    except (RuntimeError, TypeError):
        return Leaf(keys, problem=f"has dtype {tensor.dtype} and layout {tensor.layout}, which torch cannot convert")
    return Leaf(keys, tensor)
