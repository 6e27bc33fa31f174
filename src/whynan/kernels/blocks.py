"""Memory with a guard zone on each side, and copies of tensors and arrays that live in it.

| before | the elements, and any gaps that strides leave between them | after |
"""

from __future__ import annotations

import copy
import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from whynan.backend.tensors import copy_into
from whynan.support.trees import leaves, map_leaves

# A guard zone is twice its buffer's size, within these bounds in bytes.
SMALLEST_ZONE = 16 * 1024
LARGEST_ZONE = 4 * 1024 * 1024
# A copy keeps its address modulo this, since vectorised kernels choose their path by alignment.
ALIGNMENT = 64


class Side(enum.Enum):
    """A zone of a block."""

    BEFORE = "before"
    AFTER = "after"
    BETWEEN = "between"
    # The elements of an output, before the kernel has written them.
    INSIDE = "inside"


class Fill(enum.Enum):
    """What a zone is filled with. NaN survives a weight of zero, but a max or a min may ignore it, hence the rest."""

    ZERO = "0"
    NAN = "NaN"
    HIGH = "a huge value"
    LOW = "a huge negative value"
    # Arithmetic makes it a quiet NaN, so even `+= 0` changes its bits. A -0.0 would survive `+= 0 * x` for x below 0.
    SIGNALLING = "a signalling NaN"


def fill_value(fill: Fill, dtype: torch.dtype, block: int) -> Tensor:
    """One element. HIGH differs from block to block, or a copy from one guard zone into another would not show."""
    if fill is Fill.SIGNALLING:
        return _signalling_nan(dtype)
    value: float
    if fill is Fill.ZERO:
        value = 0
    elif dtype.is_floating_point or dtype.is_complex:
        huge = min(1e30, torch.finfo(dtype).max / 2)
        value = {Fill.NAN: math.nan, Fill.HIGH: huge * (1 - block % 31 / 64), Fill.LOW: -huge}[fill]
    elif dtype == torch.bool:
        value = fill is not Fill.HIGH or block % 2
    elif dtype.itemsize <= 2:
        limits = torch.iinfo(dtype)
        value = {Fill.NAN: limits.max, Fill.HIGH: 101 - block % 31, Fill.LOW: limits.min}[fill]
    else:
        # Wide integers are often indices, and a huge one would turn a stray read into a crash.
        value = {Fill.NAN: 1, Fill.HIGH: 2 + block % 7, Fill.LOW: -1}[fill]
    return torch.tensor([value], dtype=torch.float64, device="cpu").to(dtype)


def _signalling_nan(dtype: torch.dtype) -> Tensor:
    """Infinity with its lowest bit set, made from bits since a cast would quieten it. -0 for a dtype without one."""
    part = dtype.to_real()
    if not part.is_floating_point or part.itemsize == 1:
        return torch.tensor([-0.0], device="cpu").to(dtype)
    infinity = torch.full((dtype.itemsize // part.itemsize,), math.inf, dtype=part, device="cpu")
    integer = {2: torch.int16, 4: torch.int32, 8: torch.int64}[part.itemsize]
    return (infinity.view(integer) + 1).view(dtype)


@dataclass(frozen=True, slots=True, eq=False)
class Extent:
    """The addresses that one tensor or array spans. `strides` are in bytes."""

    value: Any
    dtype: torch.dtype
    device: torch.device
    address: int
    strides: tuple[int, ...]

    @property
    def low(self) -> int:
        return self.address + sum(min(0, reach) for reach in self._reaches())

    @property
    def high(self) -> int:
        return self.address + sum(max(0, reach) for reach in self._reaches()) + self.dtype.itemsize

    def _reaches(self) -> list[int]:
        return [(size - 1) * stride for size, stride in zip(self.value.shape, self.strides, strict=True)]


def extent_of(value: Any) -> Extent | None:
    """None for anything that is not plain strided memory with at least one element."""
    if type(value) in (Tensor, torch.nn.Parameter):
        if value.layout != torch.strided or value.is_nested or value.is_quantized:
            return None
        if not value.numel() or not value.data_ptr():  # Meta tensors and autograd's symbolic zeros have no memory.
            return None
        strides = tuple(stride * value.element_size() for stride in value.stride())
        return Extent(value, value.dtype, value.device, value.data_ptr(), strides)
    if type(value) in (np.ndarray, np.memmap) and value.size:
        try:
            dtype = torch.from_numpy(np.ndarray(0, value.dtype)).dtype
        except (TypeError, ValueError):
            return None
        return Extent(value, dtype, torch.device("cpu"), value.ctypes.data, value.strides)
    return None


class Block:
    """Zeroed memory between guard zones, for extents that overlap, so that their copies overlap in the same way."""

    def __init__(self, extents: Sequence[Extent], guard_bytes: int | None = None) -> None:
        self.extents = extents
        self.dtype = max((extent.dtype for extent in extents), key=lambda dtype: dtype.itemsize)
        self.device = extents[0].device
        self._low = min(extent.low for extent in extents)
        self.size = _round_up(max(extent.high for extent in extents) - self._low, self.dtype.itemsize)
        wanted = guard_bytes or min(max(2 * self.size, SMALLEST_ZONE), LARGEST_ZONE)
        self.zone_bytes = _round_up(wanted, ALIGNMENT)
        shift = self._low % ALIGNMENT
        self._bytes = torch.zeros(shift + self.size + 2 * self.zone_bytes, dtype=torch.uint8, device=self.device)[
            shift:
        ]
        self._owned = self._owned_bytes()
        self._fills: dict[Side, tuple[Tensor, int]] = {}
        self.copies = [self._place(extent) for extent in extents]

    @property
    def sides_with_zones(self) -> list[Side]:
        return [Side.BEFORE, Side.AFTER] + ([] if self._owned is None else [Side.BETWEEN])

    def holds(self, value: Any) -> bool:
        extent = extent_of(value)
        start = self._bytes.data_ptr() + self.zone_bytes
        return extent is not None and extent.device == self.device and start <= extent.address < start + self.size

    def fill(self, side: Side, element: Tensor, spare: int = 0) -> None:
        """Fill one side with `element`, but for the `spare` elements nearest to the data."""
        self._fills[side] = (element.view(torch.uint8).to(self.device), spare)
        zone, mask = self._zone(side)
        zone.copy_(self._expected(side) if mask is None else torch.where(mask, self._expected(side), zone))

    def overwritten(self, side: Side) -> int:
        """How many elements away the farthest write on this side lies; between elements, how many were written."""
        zone, mask = self._zone(side)
        expected = self._expected(side)
        if mask is not None:
            expected = torch.where(mask, expected, zone)
        if torch.equal(zone, expected):
            return 0
        changed = zone != expected
        places = changed.view(-1, self.dtype.itemsize).any(1).nonzero().flatten()
        if side is Side.BETWEEN:
            return len(places)
        return int(places[-1]) + 1 if side is Side.AFTER else self.zone_bytes // self.dtype.itemsize - int(places[0])

    def _zone(self, side: Side) -> tuple[Tensor, Tensor | None]:
        if side is Side.BEFORE:
            return self._bytes[: self.zone_bytes], None
        if side is Side.AFTER:
            return self._bytes[self.zone_bytes + self.size :], None
        middle = self._bytes[self.zone_bytes : self.zone_bytes + self.size]
        return middle, (self._owned if side is Side.INSIDE or self._owned is None else ~self._owned)

    def _expected(self, side: Side) -> Tensor:
        zone, _ = self._zone(side)
        if side not in self._fills:
            return torch.zeros_like(zone)
        pattern, spare = self._fills[side]
        expected = pattern.repeat(len(zone) // len(pattern))
        spared = min(spare * len(pattern), len(zone))
        expected.narrow(0, len(zone) - spared if side is Side.BEFORE else 0, spared).zero_()
        return expected

    def _owned_bytes(self) -> Tensor | None:
        """Which bytes between the zones belong to an element. None when all do."""
        first = self.extents[0].value
        is_contiguous = first.flags.c_contiguous if isinstance(first, np.ndarray) else first.is_contiguous()
        if is_contiguous and first.nbytes == self.size:
            return None
        owned = torch.zeros(self.size, dtype=torch.bool, device=self.device)
        for extent in self.extents:
            sizes = [size if stride else 1 for size, stride in zip(extent.value.shape, extent.strides, strict=True)]
            strides = [abs(stride) for stride in extent.strides]
            owned.as_strided([*sizes, extent.dtype.itemsize], [*strides, 1], extent.low - self._low).fill_(True)
        return None if owned.all() else owned

    def _place(self, extent: Extent) -> Any:
        source = extent.value
        start = self.zone_bytes + extent.address - self._low
        if isinstance(source, np.ndarray):
            array = np.ndarray(source.shape, source.dtype, self._bytes.numpy().data, start, source.strides)
            array[...] = source
            return array
        # A storage of its own, cut from the block, makes the copy look like any other tensor: offset 0, exact size.
        start += int(self._bytes.storage_offset())
        storage = self._bytes.untyped_storage()[start : start + extent.high - extent.low]
        tensor = torch.empty(0, dtype=source.dtype, device=self.device).set_(storage, 0, source.shape, source.stride())
        copy_into(tensor, source.detach())
        return tensor


def copy_into_blocks(operands: Any, guard_bytes: int | None = None) -> tuple[Any, list[Block]]:
    """Copy every tensor and array in `operands`, keeping strides, alignment and overlaps."""
    distinct = {id(leaf): leaf for leaf in leaves(operands)}
    extents = [extent for leaf in distinct.values() if (extent := extent_of(leaf))]
    blocks = [Block(group, guard_bytes) for group in _overlapping_groups(extents)]
    copies = {id(e.value): made for block in blocks for e, made in zip(block.extents, block.copies, strict=True)}

    def copy_of(leaf: Any) -> Any:
        if id(leaf) in copies:
            return copies[id(leaf)]
        if isinstance(leaf, Tensor):
            return leaf.detach().clone()
        return copy.copy(leaf) if isinstance(leaf, np.ndarray) else leaf

    return map_leaves(operands, object, copy_of), blocks


def _overlapping_groups(extents: list[Extent]) -> list[list[Extent]]:
    """Groups, and the extents within each, keep the order given."""
    groups: list[list[Extent]] = []
    end = 0
    for extent in sorted(extents, key=lambda extent: (str(extent.device), extent.low)):
        if groups and groups[-1][0].device == extent.device and extent.low < end:
            groups[-1].append(extent)
            end = max(end, extent.high)
        else:
            groups.append([extent])
            end = extent.high
    position = {extent: index for index, extent in enumerate(extents)}
    ordered = [sorted(group, key=position.__getitem__) for group in groups]
    return sorted(ordered, key=lambda group: position[group[0]])


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit
