"""How far an update moved each parameter. It is measured on a few elements of each, and only when it may matter."""

from __future__ import annotations

from collections import deque
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from whynan.backend import optimizers, torch_compat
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

    def begin(self, optimizer: Any, step: int, number: int, is_notable: bool) -> None:
        parameters = optimizers.parameters_of(optimizer)
        stepped = [at for at, parameter in enumerate(parameters) if _can_sample(parameter)]
        positions = tuple(at for at in stepped if parameters[at].device == parameters[stepped[0]].device)
        if positions:
            rates = tuple(optimizers.rate_of(group) for group in optimizer.param_groups)
            before = torch.cat([_sample(parameters[at]) for at in positions])
            self.pending = (
                Move(step, number, calling_site(), rates, positions, before),
                self._notable if is_notable else self._latest,
            )

    def finish(self, optimizer: Any, was_made: bool) -> None:
        pending, self.pending = self.pending, None
        if pending is None or not was_made:
            return
        (move, shelf), parameters = pending, optimizers.parameters_of(optimizer)
        samples = [_sample(parameters[at]) for at in move.positions if at < len(parameters)]
        lengths, before = list(map(len, samples)), move.sizes.float()
        if sum(lengths) == len(before):
            parts = [*(torch.cat(samples).float() - before).split(lengths), *before.split(lengths)]
            shelf.append(move._replace(sizes=torch.stack(torch_compat.foreach_norm(parts, torch.inf)).view(2, -1)))


def _can_sample(parameter: Tensor) -> bool:
    is_plain = type(parameter) in (Parameter, Tensor) and parameter.dtype in (*optimizers.WIDE_TYPES, torch.float16)
    return is_plain and parameter.grad is not None and has_storage(parameter) and parameter.numel() > 0


def _sample(parameter: Tensor) -> Tensor:
    # In the order of memory, so that no layout needs a copy.
    order = sorted(range(parameter.dim()), key=parameter.stride, reverse=True)
    # Odd, so that it does not follow the columns of a matrix.
    return parameter.detach().permute(order).reshape(-1)[:: parameter.numel() // SAMPLED_ELEMENTS | 1]
