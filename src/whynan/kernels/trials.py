"""One call of a kernel between guard zones. Every zone holds zeros, except those that are poisoned."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from whynan.backend.operators import traits_of
from whynan.backend.random_state import KeptRandomness
from whynan.backend.torch_compat import OpOverload
from whynan.kernels.allocations import allocations_between_zones
from whynan.kernels.blocks import Block, Extent, Fill, Side, copy_into_blocks, fill_value
from whynan.kernels.judgement import Buffer
from whynan.kernels.values import snapshot
from whynan.support.trees import keyed_leaves, leaves

# Blocks are numbered as they are made, operands first, so a number means the same buffer in every run.
Zone = tuple[int, Side]


@dataclass(frozen=True, slots=True)
class Poison:
    """What the guard zones hold in one trial."""

    fill: Fill = Fill.ZERO
    # None poisons every zone.
    zones: Collection[Zone] | None = None
    # This many elements next to the data stay zero.
    spare: int = 0


class BufferWithZones(NamedTuple):
    """A buffer, and the size of its guard zones."""

    buffer: Buffer
    itemsize: int
    zone_elements: int


@dataclass(slots=True)
class Trial:
    """Copies of what the call returned and of its operands afterwards, and what it did to the guard zones."""

    returned: dict[Buffer, Tensor] = field(default_factory=dict)
    operands: dict[Buffer, Tensor] = field(default_factory=dict)
    buffers: list[BufferWithZones] = field(default_factory=list)
    zones: list[Zone] = field(default_factory=list)
    # Elements written out of bounds, as `Block.overwritten` counts them.
    writes: dict[Zone, int] = field(default_factory=dict)
    error: Exception | None = None

    @property
    def results(self) -> dict[Buffer, Tensor]:
        return self.returned | self.operands


def declared_outputs(fn: Callable[..., Any], kwargs: Mapping[str, Any]) -> list[str]:
    if isinstance(fn, OpOverload):
        return list(traits_of(fn).out_parameters)
    return ["out"] if "out" in kwargs else []


class Bench:
    """Calls `fn` again and again on fresh copies of its operands, with the same random draws."""

    def __init__(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        outputs: Collection[int | str] = (),
        guard_bytes: int | None = None,
    ) -> None:
        self._fn = fn
        self._guard_bytes = guard_bytes
        self.operands: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        self.outputs = outputs
        self.randomness = KeptRandomness.around(self.operands)
        self.runs = 0

    def run(self, poison: Poison) -> Trial:
        self.runs += 1
        trial = Trial()
        operands, blocks = copy_into_blocks(self.operands, self._guard_bytes)
        named = list(keyed_leaves(operands))
        buffers = []
        for number, block in enumerate(blocks):
            paths = [path for path, leaf in named if any(leaf is made for made in block.copies)]
            buffers.append(Buffer("operand", paths[0]))
            _fill_zones(block, number, all(path[0] in self.outputs for path in paths), poison, trial)
        for original, made in zip(leaves(self.operands), leaves(operands), strict=True):
            if isinstance(original, Tensor) and original.is_leaf and original.requires_grad:
                made.requires_grad_()

        def copy_between_zones(extent: Extent, uninitialised: bool) -> Any:
            block = Block([extent], self._guard_bytes)
            _fill_zones(block, len(blocks), uninitialised, poison, trial)
            blocks.append(block)
            return block.copies[0]

        args = [value for key, value in operands.items() if isinstance(key, int)]
        kwargs = {key: value for key, value in operands.items() if isinstance(key, str)}
        returned = None
        _synchronise(blocks)
        try:
            with self.randomness, allocations_between_zones(copy_between_zones):
                returned = self._fn(*args, **kwargs)
            _synchronise(blocks)
        except Exception as error:
            trial.error = error

        results = [(leaf, kept) for leaf in leaves(returned) if (kept := snapshot(leaf)) is not None]
        trial.returned = {Buffer("result", (index,)): kept for index, (_, kept) in enumerate(results)}
        in_memory = [(path, leaf) for path, leaf in named if hasattr(leaf, "shape")]
        trial.operands = {
            Buffer("operand", path): kept for path, leaf in in_memory if (kept := snapshot(leaf)) is not None
        }
        buffers += [_allocated_buffer(block, [leaf for leaf, _ in results]) for block in blocks[len(buffers) :]]
        for number, (buffer, block) in enumerate(zip(buffers, blocks, strict=True)):
            trial.buffers.append(
                BufferWithZones(buffer, block.dtype.itemsize, block.zone_bytes // block.dtype.itemsize)
            )
            trial.writes |= {(number, side): far for side in block.sides_with_zones if (far := block.overwritten(side))}
        return trial

    def before_and_after(self, trial: Trial) -> Iterator[tuple[Buffer, Tensor | None, Tensor]]:
        """Each operand before and after the trial. An output, or an operand that was resized, has no before."""
        for path, original in keyed_leaves(self.operands):
            buffer = Buffer("operand", path)
            if (after := trial.operands.get(buffer)) is not None and (before := snapshot(original)) is not None:
                is_comparable = before.shape == after.shape and path[0] not in self.outputs
                yield buffer, before if is_comparable else None, after


def _fill_zones(block: Block, number: int, uninitialised: bool, poison: Poison, trial: Trial) -> None:
    for side in block.sides_with_zones + ([Side.INSIDE] if uninitialised else []):
        trial.zones.append((number, side))
        fill = poison.fill if poison.zones is None or (number, side) in poison.zones else Fill.ZERO
        if fill is not Fill.ZERO or side is Side.INSIDE:
            block.fill(side, fill_value(fill, block.dtype, number), poison.spare)


def _allocated_buffer(block: Block, results: list[Any]) -> Buffer:
    for index, result in enumerate(results):
        if block.holds(result):
            return Buffer("result", (index,))
    return Buffer("scratch", tuple(block.copies[0].shape))


def _synchronise(blocks: list[Block]) -> None:
    """Native code may launch on a stream that torch does not know."""
    for device in {block.device for block in blocks if block.device.type != "cpu"}:
        torch.get_device_module(device).synchronize(*([] if device.type == "mps" else [device]))
