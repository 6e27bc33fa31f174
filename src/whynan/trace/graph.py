"""The flat record of a replay. Data flows by memory address, so views need no entries of their own."""

from __future__ import annotations

import bisect
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from whynan.backend.op_call import OpCall
from whynan.backend.operators import Traits, named_arguments
from whynan.capture.batches import BatchPart
from whynan.capture.tape import Held
from whynan.records import Phase
from whynan.support.sites import IS_LIBRARY_FILE, Site
from whynan.support.trees import leaves
from whynan.trace.parking import Parked
from whynan.trace.view import View

Element = tuple[int, ...]
# An integer tensor up to this size is never dropped.
_SMALL_INDEX = 1 << 14


class Memory:
    """One storage. It is a leaf if it existed before the replay."""

    __slots__ = ("held", "is_leaf", "nbytes", "number", "readers", "storage", "tensor", "times", "writes")

    def __init__(self, number: int, storage: Callable[[], Any], nbytes: int, is_leaf: bool) -> None:
        self.number, self.storage, self.nbytes, self.is_leaf = number, storage, nbytes, is_leaf
        # In order: the operator's index, and what it wrote. None for a write made outside any operator.
        self.times: list[int] = []
        self.writes: list[tuple[Op | None, Value]] = []
        # Values whose data is a view of the live storage, and must be copied before it changes.
        self.readers: list[Value] = []
        # The tape's record of this tensor, if it came from outside the step, and its whole value.
        self.held: tuple[Held, Value] | None = None
        # For a leaf: the tensor object that it was first seen through, weakly.
        self.tensor: Callable[[], Tensor | None] | None = None


@dataclass(eq=False, slots=True)
class Value:
    """A tensor as one operator saw or left it."""

    memory: Memory
    view: View
    # It shows the writes of operators with a lower index.
    time: int
    layout: torch.layout = torch.strided
    kept: Tensor | Parked | None = None
    # For outputs: the least and greatest element, NaN if there is one.
    low: float = 0.0
    high: float = 0.0

    @property
    def data(self) -> Tensor | None:
        """On its own device. If it was parked on the host, each access makes a new copy."""
        return self.kept.on_device() if isinstance(self.kept, Parked) else self.kept

    @property
    def dtype(self) -> torch.dtype:
        return self.view.dtype

    @property
    def size(self) -> tuple[int, ...]:
        return self.view.size

    @property
    def device(self) -> torch.device:
        return self.view.device

    @property
    def numel(self) -> int:
        return self.view.numel

    @property
    def is_inexact(self) -> bool:
        return self.dtype.is_floating_point or self.dtype.is_complex

    @property
    def was_bad(self) -> bool:
        return not (math.isfinite(self.low) and math.isfinite(self.high))


class Where(NamedTuple):
    """Where in the program an operator ran."""

    # The user's lines, innermost first. In backward, those of the forward call that made the node.
    stack: tuple[Site, ...] = ()
    library: Site | None = None
    module: torch.nn.Module | None = None
    phase: Phase = "forward"
    step: int = 0
    autocast_site: Site | None = None
    node: str | None = None
    # In backward, the operator whose derivative this is.
    maker: Op | None = None
    # How many calls of root modules the run had made before.
    module_calls: int | None = None

    @property
    def library_line(self) -> Site | None:
        """`library`, unless that is only the inside of one of torch's layers."""
        return self.library if self.library and IS_LIBRARY_FILE[self.library[0].co_filename] else None

    @property
    def site(self) -> Site | None:
        return self.stack[0] if self.stack else None


@dataclass(eq=False, slots=True)
class Op:
    """One call of an operator. `args` and `kwargs` hold a `Value` in place of each tensor."""

    index: int
    function: Any
    traits: Traits
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: list[Value]
    outputs: list[Value]
    where: Where
    # The generators' state before a random operator.
    random: Any = None
    # A custom Function whose result no operator wrote.
    is_native: bool = False
    has_data: bool = True
    # Its values outlive `Trace.release`.
    pinned: bool = False

    @property
    def name(self) -> str:
        return self.traits.name

    @property
    def label(self) -> str:
        return f"{self.function.__self__.__name__}.{self.name}" if self.is_native else str(self.function)

    @property
    def named(self) -> dict[str, Any]:
        return named_arguments(self.traits, self.args, self.kwargs)

    @property
    def call(self) -> OpCall:
        """With a `Value` in place of each tensor."""
        return OpCall(self.function, self.named)

    def parameter_of(self, value: Value) -> str:
        return next(name for name, given in self.named.items() if any(v is value for v in leaves(given, Value)))


class Point(NamedTuple):
    """One element of one operator's output."""

    op: Op
    value: Value
    element: Element

    @property
    def output_number(self) -> int:
        return self.op.outputs.index(self.value)


class BatchInput(NamedTuple):
    """A tensor whose first axis is taken to count samples."""

    value: Value
    # What the samples are: a loader's `Fetch`, or the number of a module call.
    group: Any
    name: str
    from_loader: bool
    with_grad: bool = True

    @property
    def batch_key(self) -> object:
        return self.from_loader, id(self.group) if self.from_loader else self.group

    def shares_batch_with(self, other: BatchInput) -> bool:
        return self.batch_key == other.batch_key


class OutOfReach(MemoryError):
    """The values of an operator were dropped to save memory, and could not be made again."""


@dataclass(eq=False)
class Trace:
    """One replay, operator by operator."""

    ops: list[Op] = field(default_factory=list)
    # The tensors from which `Axes` follows the samples.
    seeds: list[BatchInput] = field(default_factory=list)
    # Values that the script read out, and results of module calls without gradients.
    readouts: list[Value] = field(default_factory=list)
    model_outputs: list[Value] = field(default_factory=list)
    # Inputs of layers that take time on the first axis and samples on the second.
    time_major: list[Value] = field(default_factory=list)
    # The operator that raised, which has no outputs.
    failed: Op | None = None
    # Replays up to an operator's index and gives that trace, whose last operators still have their values.
    replay_until: Callable[[int], Trace | None] | None = None

    def writer_of(self, value: Value, element: Element) -> Point | None:
        """The operator that last wrote this element before `value` was seen. None if it came from outside."""
        memory, address = value.memory, value.view.address(element)
        for position in range(bisect.bisect_left(memory.times, value.time) - 1, -1, -1):
            op, written = memory.writes[position]
            found = written.view.element_at(address)
            if found is not None:
                return None if op is None else Point(op, written, found)
        return None

    def writers_of(self, value: Value, limit: int | None = None) -> list[tuple[Op, Value]]:
        """The operators whose writes may show in `value`, latest first."""
        memory, (start, end) = value.memory, value.view.byte_range
        found = []
        for position in range(bisect.bisect_left(memory.times, value.time) - 1, -1, -1):
            op, written = memory.writes[position]
            low, high = written.view.byte_range
            if value.numel == 0 or (low < end and start < high):
                if op is not None:
                    found.append((op, written))
                if len(found) == limit or (low <= start and end <= high and written.view.dense_bytes == high - low):
                    break
        return found

    def upstream_of(self, values: Iterable[Value]) -> Iterator[Value]:
        """These values and all that they were computed from, nearest first."""
        waiting, seen = deque(values), set[int]()
        while waiting:
            yield (value := waiting.popleft())
            for op, _ in self.writers_of(value):
                waiting += () if op.index in seen else op.inputs
                seen.add(op.index)

    def load(self, op: Op) -> Op:
        """Make sure that `op` has its values."""
        if op.has_data:
            return op
        again = None if self.replay_until is None else self.replay_until(op.index)
        if again is None or len(again.ops) <= op.index or again.ops[op.index].function is not op.function:
            raise OutOfReach
        for mine, theirs in zip(self.ops, again.ops, strict=False):
            pairs = list(zip(mine.inputs + mine.outputs, theirs.inputs + theirs.outputs, strict=False))
            if theirs.has_data and not mine.has_data and all(a.view.geometry == b.view.geometry for a, b in pairs):
                mine.has_data = True
                for value, fresh in pairs:
                    value.kept = fresh.kept
        if not op.has_data:
            raise OutOfReach
        return op

    def release(self) -> None:
        for op in self.ops:
            if op.has_data and not op.pinned:
                drop_data(op)


def drop_data(op: Op) -> None:
    """Free an operator's values. Leaves stay, as they cost nothing, and so do the small indices that `Axes` needs."""
    op.has_data = False
    for value in (*op.inputs, *op.outputs):
        is_untouched_leaf = value.memory.is_leaf and not (value.memory.times and value.memory.times[0] < value.time)
        if not is_untouched_leaf and (value.is_inexact or value.numel > _SMALL_INDEX):
            value.kept = None


def batch_part(value: Value) -> BatchPart | None:
    held = value.memory.held
    return held[0].source if held is not None and isinstance(held[0].source, BatchPart) else None
