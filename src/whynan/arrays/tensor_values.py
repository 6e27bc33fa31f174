"""Measure a NumPy array or a torch tensor, a block at a time. Never imports torch."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from whynan.support.numbers import dtype_name

FLOAT16_MAX = 65504.0
# Elements converted at a time.
_BLOCK = 1 << 20


@dataclass(frozen=True, slots=True, kw_only=True)
class Measures:
    """What an array holds. Complex numbers are measured by magnitude."""

    shape: tuple[int, ...]
    dtype: str
    nans: int
    positive_infs: int
    negative_infs: int
    beyond_float16: int
    # None when nothing is finite.
    finite_range: tuple[float, float] | None
    only_zeros_and_ones: bool

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def non_finite(self) -> int:
        return self.nans + self.positive_infs + self.negative_infs

    @property
    def is_integral(self) -> bool:
        return self.dtype.startswith(("int", "uint", "bool"))

    @property
    def peak(self) -> float:
        return max(map(abs, self.finite_range or (0.0,)))

    def non_finite_words(self) -> str:
        counts = ((self.nans, "NaN"), (self.positive_infs, "+Inf"), (self.negative_infs, "-Inf"))
        return f"{', '.join(f'{count:,} {name}' for count, name in counts if count)} of {self.size:,}"


def measure(values: Any) -> Measures:
    nans = positive_infs = negative_infs = beyond = 0
    low, high, binary = math.inf, -math.inf, True
    for block in _blocks(values):
        least, most = block.min(), block.max()
        if not (np.isfinite(least) and np.isfinite(most)):
            nans += int(np.count_nonzero(np.isnan(block)))
            positive_infs += int(np.count_nonzero(block == math.inf))
            negative_infs += int(np.count_nonzero(block == -math.inf))
            block = block[np.isfinite(block)]
            if not block.size:
                continue
            least, most = block.min(), block.max()
        # A finite long double can be too large for a float.
        least, most = (min(max(float(end), -sys.float_info.max), sys.float_info.max) for end in (least, most))
        low, high = min(low, least), max(high, most)
        if most > FLOAT16_MAX or least < -FLOAT16_MAX:
            beyond += int(np.count_nonzero((block > FLOAT16_MAX) | (block < -FLOAT16_MAX)))
        binary = binary and least in (0, 1) and most in (0, 1) and bool(((block == 0) | (block == 1)).all())
    return Measures(
        shape=tuple(values.shape),
        dtype=dtype_name(values.dtype) if is_tensor(values) else values.dtype.name,
        nans=nans,
        positive_infs=positive_infs,
        negative_infs=negative_infs,
        beyond_float16=beyond,
        finite_range=(low, high) if low <= high else None,
        only_zeros_and_ones=binary,
    )


def non_finite_mask(values: Any) -> NDArray[np.bool_]:
    mask = np.empty(math.prod(values.shape), dtype=bool)
    start = 0
    for block in _blocks(values):
        mask[start : start + block.size] = ~np.isfinite(block)
        start += block.size
    return mask.reshape(tuple(values.shape))


def _blocks(values: Any) -> Iterator[NDArray[Any]]:
    """Flat, real NumPy pieces in row-major order, so that a mapped file is never converted whole."""
    size = math.prod(values.shape)
    if size > _BLOCK:
        step = _BLOCK // (size // len(values))
        for start in range(0, len(values), step or 1):
            yield from _blocks(values[start : start + step] if step else values[start])
    elif size:
        yield to_numpy(values).reshape(-1)


def to_numpy(values: Any) -> NDArray[Any]:
    if is_tensor(values):
        values = values.cpu()
        if values.is_complex():
            values = values.cdouble()
        elif values.is_floating_point() and values.element_size() < 4:
            values = values.float()  # NumPy has neither bfloat16 nor float8.
        values = values.numpy(force=True)
    array: NDArray[Any] = np.asarray(values)
    if array.dtype.kind == "c":
        return np.asarray(np.abs(array.astype(np.complex128)))
    return array.astype(np.float32) if array.dtype.name == "float16" else array


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)
