"""On a card, judge a risky update just after it. Its result is read then anyway, so one wait serves both checks.

The weights are copied first, as for any such update. A bad loss still stops it beforehand: each loss is sent to the
host ahead of its backward pass, so reading it leaves the card that pass to work on.
"""

from __future__ import annotations

from whynan.backend import optimizers, torch_compat
from whynan.backend.late_scalars import LateScalars, can_be_read_late
from whynan.backend.tensors import all_finite
from whynan.capture.snapshots import snapshot_if_room
from whynan.watcher.checks.update import Update
from whynan.watcher.pending import Loss
from whynan.watcher.state import Watcher


def is_risky(update: Update) -> bool:
    """Whether it could do harm even with calm gradients."""
    return update.notes.is_narrow or not optimizers.is_trusted(update.optimizer)


def send_ahead(watcher: Watcher, losses: list[Loss]) -> None:
    """Called before each backward pass, once the script is known to make such updates."""
    scalars = [loss for _, loss in losses]
    if scalars and can_be_read_late(scalars[0]) and not watcher.listener.is_capturing:
        with torch_compat.without_function_modes():
            watcher.pending.note_losses_sent(LateScalars([scalars]))


def begin(watcher: Watcher, update: Update) -> bool:
    """Returns whether the update may go ahead before its gradients are read."""
    pending = watcher.pending
    pending.ask_for_losses_ahead()
    losses = [loss for sent in pending.losses_sent for loss in sent.read()[0]]
    if len(losses) < len(pending.losses) or not all_finite(losses) or optimizers.has_new_parameters(update.optimizer):
        return False
    update.snapshot = snapshot_if_room(update.optimizer, to_host=False)
    update.is_ahead_of_check = update.check_afterwards = update.snapshot is not None
    return update.is_ahead_of_check


def keep_weights_for_replay(watcher: Watcher, update: Update) -> None:
    """Something went wrong in a step whose update has been made."""
    if update.snapshot is not None:
        watcher.tapes.current.overwritten += update.snapshot.values


def keep_for_a_crash(watcher: Watcher, update: Update) -> None:
    """The optimizer has raised an error. The script may catch it and go on, so the copy has to leave the card."""
    if update.snapshot is not None and not update.snapshot.move_to_host():
        update.snapshot = None
    if update.doubt is None and not watcher.tapes.current.is_inside_update:
        keep_weights_for_replay(watcher, update)
    watcher.pending.note_broken_update(update.snapshot)
