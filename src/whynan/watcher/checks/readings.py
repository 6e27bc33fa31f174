"""All the numbers that an update's check needs, measured on the device and brought over in one wait."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from whynan.backend import free_memory, optimizers, torch_compat
from whynan.backend.tensors import (
    PendingScalar,
    is_bad,
    non_finite_flag,
    pending_scalar,
    small_squared_norm,
    squared_norms,
)
from whynan.watcher.checks.outputs import Outputs
from whynan.watcher.checks.side_checks import SideChecks
from whynan.watcher.checks.update import Update


class Readings(NamedTuple):
    """What an update is judged by."""

    losses: list[float]
    squared_norms: list[float]
    side_checks: list[float]
    others_squared_norms: list[float]
    largest_outputs: list[float]
    # The rest hold one number at most.
    scale: list[float]
    norm_before_clipping: list[float]
    # With sharded weights: how many ranks have read anything that might be a fault.
    ranks_in_doubt: list[float]


def measure(side: SideChecks, outputs: Outputs, update: Update, others: list[Any]) -> list[list[PendingScalar]]:
    """The fields of `Readings`, not yet read. `others` are the optimizers whose turn it is not."""
    watcher, notes = side.watcher, update.notes
    losses, gradients = [loss for _, loss in watcher.pending.losses], optimizers.gradients_of(update.optimizer)
    scale = None if update.scaler is None else torch_compat.scale_tensor(update.scaler)
    update.is_scaled = scale is not None and not torch_compat.has_unscaled(update.scaler, update.optimizer)
    unclipped = watcher.pending.take_norm_before_clipping()
    try:
        own = small_squared_norm(gradients) if notes.is_small_and_plain else squared_norms(gradients)
        foreign = squared_norms([gradient for other in others for gradient in optimizers.gradients_of(other)])
        of_side, of_outputs = side.pending_norms(), outputs.pending_flags()
        scales = [] if scale is None else [pending_scalar(scale)]
    except (MemoryError, RuntimeError) as error:
        if not free_memory.is_out_of_memory(error):
            raise
        # One wait for each, and next to no memory.
        own, scales = [math.nan] if any(map(is_bad, gradients)) else [], [] if scale is None else [float(scale)]
        losses, foreign, of_side, of_outputs = list(map(float, losses)), [], [], []
    doubts = []
    # A spike is finite, so there the ranks can agree only after each has judged its readings.
    if notes.is_sharded and update.engine is None and not watcher.looks_for_spikes:
        doubt = 1.0 if side.suspect is not None else non_finite_flag([*losses, *own, *of_side])
        doubts.append(watcher.add_over_ranks(update, doubt))
    return [losses, own, of_side, foreign, of_outputs, scales, [] if unclipped is None else [unclipped], doubts]
