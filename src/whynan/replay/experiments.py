"""Experiments on a batch: run its step on another choice of items, find those that fail, and measure the result."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from whynan.backend.structures import Slot, tensors_in
from whynan.backend.tensors import as_float, has_storage, read_scalars, squared_norms
from whynan.capture.batches import BatchPart, Fetch
from whynan.capture.capture import Capture
from whynan.capture.spikes import Figures
from whynan.capture.tape import Held
from whynan.replay.replayer import Replayer
from whynan.replay.result import ReplayResult
from whynan.replay.undo_mode import NeedsOtherRanks, UndoMode
from whynan.replay.variation import Variation
from whynan.support.weak_ids import WeakIdMap
from whynan.trace.axes import MicroBatch

Item = TypeVar("Item")


class OtherItems(Variation):
    """Puts other items, collated into `fields`, in the place of a loader's batch."""

    changes_values = True

    def __init__(
        self, fetch: Fetch, fields: dict[str, Tensor], scale: float | None = None, in_every_micro_batch: bool = False
    ) -> None:
        super().__init__(scale)
        self._fetch, self._fields, self._is_everywhere = fetch, fields, in_every_micro_batch

    def held(self, tensor: Tensor, held: Held) -> Tensor:
        part = held.source
        if not isinstance(part, BatchPart) or part.name not in self._fields:
            return tensor
        is_chosen = part.fetch.notes is self._fetch.notes if self._is_everywhere else part.fetch is self._fetch
        return self._fields[part.name].to(tensor.device) if is_chosen else tensor


class Replacing(Variation):
    """Puts another sample of the batch in the place of some. Unlike a cut, this keeps shapes and random draws."""

    changes_values = True

    def __init__(self, batch: MicroBatch, positions: Sequence[int], substitute: int) -> None:
        super().__init__()
        self._batch, self._rows = batch, [substitute if row in positions else row for row in range(batch.size)]

    def held(self, tensor: Tensor, held: Held) -> Tensor:
        return tensor if _is_of_another_batch(held, self._batch) else self.replaced(tensor)

    def result(self, tensor: Tensor, args: Any) -> Tensor:
        return self.operand(tensor)

    def operand(self, tensor: Tensor) -> Tensor:
        """Without a loader, any tensor may be part of the batch, and the script may write to a row at any time."""
        return tensor if self._batch.seed.from_loader else self.replaced(tensor)

    def replaced(self, tensor: Tensor) -> Tensor:
        if tensor.requires_grad or not has_storage(tensor) or tensor.shape[:1] != (self._batch.size,):
            return tensor
        # What was computed from replaced rows needs no change, and may be a view that the step writes through.
        replaced = tensor[self._rows]
        return tensor if replaced.equal(tensor) else replaced


class CuttingOut(Variation):
    """Shortens the batch by some samples: the loader's, or else each tensor that is the first to have its length."""

    changes_values = True

    def __init__(self, batch: MicroBatch, positions: Sequence[int]) -> None:
        super().__init__()
        self._batch, self._rows = batch, [row for row in range(batch.size) if row not in positions]
        self._is_cut: WeakIdMap[bool] = WeakIdMap()
        # The script picked samples by position after the cut, so it may have got others than in the run.
        self.has_picked_shifted_rows = False

    def before_entry(self, function: Any, args: Any) -> None:
        if getattr(function, "__name__", "") not in ("__getitem__", "__setitem__"):
            return
        tensor, key = args[:2]
        rows = key[0] if isinstance(key, tuple) and key else key
        follows_cut = self._is_cut.get(rows) if isinstance(rows, Tensor) else _is_every_row(rows)
        if self._is_cut.get(tensor) and tensor.shape[:1] == (len(self._rows),) and not follows_cut:
            self.has_picked_shifted_rows = True

    def held(self, tensor: Tensor, held: Held) -> Tensor:
        return tensor if _is_of_another_batch(held, self._batch) else self._cut(tensor, ())

    def result(self, tensor: Tensor, args: Any) -> Tensor:
        return tensor if self._batch.seed.from_loader else self._cut(tensor, args)

    def _cut(self, tensor: Tensor, args: Any) -> Tensor:
        if self._is_cut.get(tensor):
            return tensor
        if not any(map(self._is_cut.get, tensors_in(args))):
            if not tensor.dim() or len(tensor) != self._batch.size or tensor.requires_grad:
                return tensor
            tensor = tensor[self._rows]
        self._is_cut.set(tensor, True)
        return tensor


def _is_of_another_batch(held: Held, batch: MicroBatch) -> bool:
    return batch.seed.from_loader and getattr(held.source, "fetch", None) is not batch.seed.group


def _is_every_row(key: object) -> bool:
    return key is None or key is ... or (isinstance(key, slice) and key.start is key.stop is key.step is None)


def repeated(items: Sequence[Item], size: int) -> list[Item]:
    """To fill a batch, since the tape has its size baked in."""
    return list(itertools.islice(itertools.cycle(items), size))


def failing_alone(items: Sequence[Item], fails: Callable[[Sequence[Item]], bool]) -> list[Item]:
    """By bisection, of items that are known to fail together."""
    if len(items) == 1:
        return list(items)
    halves = items[: len(items) // 2], items[len(items) // 2 :]
    return [item for half in halves if fails(half) for item in failing_alone(half, fails)]


class Measurement(NamedTuple):
    """What one such run gave."""

    figures: Figures
    # Each parameter with the squared norm of its gradient.
    squared_norms: list[tuple[Tensor, float]]


def measure(capture: Capture, variation: Variation | None = None, deadline: float = math.inf) -> Measurement | None:
    """None if the step cannot be run to its end."""
    undo_mode = UndoMode()
    undo_mode.deadline = deadline
    replayer = Replayer(capture, undo_mode, variation)
    slots = [slot for slot, _ in capture.alarm.losses if slot is not None]
    with replayer.playing(slots) as result:
        if any(isinstance(error, NeedsOtherRanks) for _, error in result.errors):
            return None
        gradients = result.gradients()
        if not (gradients or slots) or any(slot not in result.values for slot in slots):
            return None
        if result.errors and not gradients:
            return None
        squares = squared_gradient_norms(result, replayer.pending_scale)
        norm = math.sqrt(sum(square for _, square in squares))
        return Measurement(Figures(total_loss(result, slots) or 0.0, norm), squares)


def total_loss(result: ReplayResult, slots: Sequence[Slot]) -> float | None:
    values = [as_float(result.values[slot]) for slot in slots if result.values[slot].numel() == 1]
    return sum(values) if values else None


def squared_gradient_norms(result: ReplayResult, scale: float) -> list[tuple[Tensor, float]]:
    """Each parameter with its own, unscaled."""
    gradients = result.gradients()
    parts = read_scalars([squared_norms([gradient]) for gradient in gradients.values()])
    return [(parameter, sum(part) / scale**2) for parameter, part in zip(gradients, parts, strict=True)]
