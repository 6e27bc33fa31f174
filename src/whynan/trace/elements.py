"""Read and find single elements of a tensor, whatever its dtype."""

from __future__ import annotations

import numpy
import torch
from torch import Tensor

from whynan.backend.tensors import without_float8
from whynan.trace.graph import Element, OutOfReach, Value
from whynan.trace.parking import Parked


def comparable(data: Tensor) -> Tensor:
    """The data in a dtype that every comparison takes. A complex element counts as its magnitude."""
    if data.is_complex():
        return torch.where(data.isnan(), torch.nan, data.abs())
    return without_float8(data) if data.is_floating_point() else data.float()


def to_number(scalar: Tensor) -> float:
    return float(comparable(scalar)) if scalar.is_complex() else float(scalar)


def number_at(value: Value, element: Element) -> float:
    data = value.kept.host if isinstance(value.kept, Parked) else value.kept
    if data is None:
        raise OutOfReach
    return to_number(data[element])


def unravel(flat_index: int, shape: tuple[int, ...]) -> Element:
    return tuple(map(int, numpy.unravel_index(flat_index, shape)))


def _first_of(mask: Tensor) -> Element | None:
    return unravel(int(mask.reshape(-1).to(torch.uint8).argmax()), tuple(mask.shape)) if mask.any() else None


def largest_element(data: Tensor) -> Element:
    return unravel(int(comparable(data).abs().argmax()), tuple(data.shape))


def worst_element(data: Tensor, among: Tensor | None = None) -> Element | None:
    """A NaN if there is one, else an infinity."""
    numbers = comparable(data)
    allowed = True if among is None or among.shape != numbers.shape else among.to(numbers.device)
    found = _first_of(numbers.isnan() & allowed)
    return _first_of(numbers.isinf() & allowed) if found is None else found
