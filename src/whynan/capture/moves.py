"""How far an update moved each parameter. It is measured on a few elements of each, and only when it may matter."""

from __future__ import annotations

from collections import deque
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.nn.utils.rnn import pad_sequence

from whynan.backend import optimizers
from whynan.backend.tensors import has_storage
from whynan.support.sites import Site, calling_site

SAMPLED_ELEMENTS = 256
# An update is notable when the squared gradient norm, or the rate, has grown by this factor.
_NORM_RISE, RATE_RISE = 10.0, 2.0
_STEPS_BETWEEN_RESETS = 64
_NOTABLE_KEPT, _LATEST_KEPT = 128, 16


class Move(NamedTuple):
    """One measured update."""

    step: int
    # The optimizer's updates before it.
    number: int
    site: Site | None
    rates: tuple[float | None, ...]
    # The places, among the optimizer's parameters, of those that had a gradient.
    positions: tuple[int, ...]
    # Unread. For each of those parameters, the largest change and then the largest weight before it.
    sizes: Tensor


class Moves:
    """The measured updates of one optimizer."""

    def __init__(self) -> None:
        self._notable: deque[Move] = deque(maxlen=_NOTABLE_KEPT)
        self._latest: deque[Move] = deque(maxlen=_LATEST_KEPT)
        self._high_norm = self._high_rate = 0.0
        self.pending: tuple[Move, deque[Move]] | None = None

    def in_order(self) -> tuple[Move, ...]:
        return tuple(sorted((*self._notable, *self._latest), key=lambda move: move.step))

    def is_notable(self, number: int, squared_norm: float, rate: float | None) -> bool:
        """Called before each update. The next one is compared with this."""
        has_risen = squared_norm > self._high_norm
        if has_risen or not number % _STEPS_BETWEEN_RESETS:
            self._high_norm = _NORM_RISE * squared_norm
        if rate is not None:
            has_risen, self._high_rate = has_risen or rate > self._high_rate, RATE_RISE * rate
        return has_risen

    def begin(self, optimizer: Any, step: int, number: int, is_notable: bool, copies: dict[int, Tensor]) -> None:
        """`copies` holds, by id, the earlier values of parameters that have moved already."""
        parameters = optimizers.parameters_of(optimizer)
        stepped = [at for at, parameter in enumerate(parameters) if _can_sample(parameter)]
        device = parameters[stepped[0]].device if stepped else None
        positions = tuple(at for at in stepped if parameters[at].device == device)
        if positions:
            rates = tuple(optimizers.rate_of(group) for group in optimizer.param_groups)
            before = _samples([copies.get(id(parameters[at]), parameters[at]) for at in positions])
            self.pending = (
                Move(step, number, calling_site(), rates, positions, before),
                self._notable if is_notable else self._latest,
            )

    def finish(self, optimizer: Any, was_made: bool) -> None:
        pending, self.pending = self.pending, None
        if pending is None or not was_made:
            return
        (move, shelf), parameters = pending, optimizers.parameters_of(optimizer)
        before = move.sizes
        after = _samples([parameters[at] for at in move.positions]) if move.positions[-1] < len(parameters) else None
        if after is not None and after.shape == before.shape:
            shelf.append(move._replace(sizes=torch.stack([after - before, before]).abs().amax(2)))


def _can_sample(parameter: Tensor) -> bool:
    is_plain = type(parameter) in (Parameter, Tensor) and parameter.dtype in (*optimizers.WIDE_TYPES, torch.float16)
    return is_plain and parameter.grad is not None and has_storage(parameter) and parameter.numel() > 0


def _samples(parameters: list[Tensor]) -> Tensor:
    """A row for each, padded with zeros. With `--spikes` this runs twice in every update, so it makes few calls."""
    with torch.no_grad():
        return pad_sequence([_sample(parameter) for parameter in parameters], batch_first=True)


def _sample(parameter: Tensor) -> Tensor:
    count = parameter.numel()
    # Odd, so that it does not follow the columns of a matrix.
    gap = count // SAMPLED_ELEMENTS | 1
    if not parameter.is_contiguous():
        # In the order of memory, so that channels-last needs no copy.
        parameter = parameter.permute(sorted(range(parameter.dim()), key=parameter.stride, reverse=True)).contiguous()
    sample = parameter.as_strided((-(-count // gap),), (gap,))
    return sample if sample.dtype is torch.float32 else sample.float()
