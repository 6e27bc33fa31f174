"""The values of the operand at a birth: whether they lie on the domain's edge, and how small the healthy ones get."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from whynan.diagnose.diagnosis import Diagnosis
from whynan.trace.elements import comparable

# An operand is on the edge if it misses the domain by no more than this many roundings.
_ROUNDINGS = 16
# An epsilon lies this far below the smallest healthy value, since later batches may have smaller ones.
_MARGIN, _MARGIN_IN_HALF = 1e-4, 1e-1
_WHOLE_NUMBERS = 8
_SUMS = ("sub", "add", "rsub", "sum", "addmm", "mm", "bmm", "addcmul")


class Excess(NamedTuple):
    """The value that lies furthest outside the domain, and how many are clearly outside."""

    number: float
    outside: int
    total: int


class OperandValues:
    """In the failing step, and in the one before if that is known. All are finite."""

    def __init__(self, diagnosis: Diagnosis, earlier: list[Tensor]) -> None:
        assert diagnosis.blame.birth is not None
        point = diagnosis.blame.birth.point
        op = point.op.where.maker or point.op
        operand = (op.inputs[-1] if op.name == "div" else op.inputs[0]) if op.inputs else point.value
        self.is_integer = not operand.is_inexact
        self.dtype = operand.dtype if operand.dtype.is_floating_point else torch.float32
        self.is_known = operand.data is not None
        self._is_sum = any(hop.op.name == "sum" for hop in diagnosis.upstream.trail.hops[:1])
        self._failing = _finite([] if operand.data is None else [operand.data])
        self._all = torch.cat([self._failing, _finite(earlier)])
        self._sizes = self._all[self._all != 0].abs()
        # A difference is only as exact as what it was taken of.
        terms = (term for hop in diagnosis.upstream.trail.hops[:4] if hop.op.name in _SUMS for term in hop.op.inputs)
        sizes = _finite([term.data for term in terms if term.data is not None]).abs()
        self._largest_term = float(sizes.max()) if len(sizes) else 0.0

    @property
    def is_never_negative(self) -> bool:
        return self.is_known and not bool((self._all < 0).any())

    @property
    def is_count(self) -> bool:
        """A few whole numbers prove little, unless a sum made them."""
        if self.is_integer or not self.is_never_negative:
            return self.is_never_negative
        return self.are_whole_numbers and (self._is_sum or len(self._sizes) >= _WHOLE_NUMBERS)

    @property
    def are_whole_numbers(self) -> bool:
        return len(self._sizes) > 0 and bool((self._all % 1 == 0).all())

    @property
    def typical_size(self) -> float:
        """Of those that are not 0. Without any, 0."""
        return float(self._sizes.median()) if len(self._sizes) else 0.0

    def far_outside(self, low: float, high: float) -> Excess | None:
        """None if rounding can explain every value outside these bounds."""
        scale = max(self._largest_term, abs(low), self.typical_size)
        beyond = torch.maximum(low - self._failing, self._failing - high)
        is_outside = beyond > _ROUNDINGS * torch.finfo(self.dtype).eps * scale
        if not is_outside.any():
            return None
        return Excess(float(self._failing[beyond.argmax()]), int(is_outside.sum()), len(beyond))

    def epsilons(self, usual: float) -> list[float]:
        """Powers of ten, largest first. `usual` is what people write for this operator in float32."""
        is_half = self.dtype is torch.float16
        positive = self._all[self._all > 0]
        size, least = (1e-4, 1e-7) if is_half else (usual, 1e-30)
        if len(positive):
            below_all = float(positive.min()) * (_MARGIN_IN_HALF if is_half else _MARGIN)
            size = min(size, 10.0 ** math.floor(math.log10(below_all)))
        return list(dict.fromkeys(max(each, least) for each in (size, size * _MARGIN)))


def _finite(tensors: list[Tensor]) -> Tensor:
    parts = [comparable(tensor).flatten().to("cpu", torch.float64) for tensor in tensors if not tensor.is_complex()]
    numbers = torch.cat([torch.zeros(0, dtype=torch.float64), *parts])
    return numbers[numbers.isfinite()]
