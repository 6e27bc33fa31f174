"""Find or confirm the responsible items by experiment: collate another choice of them, and replay the step.

This needs no knowledge of the batch's layout, so it also serves items that span several rows, such as pairs and graphs.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import replace

from whynan.capture.batches import Fetch
from whynan.diagnose.diagnosis import Culprits, Diagnosis
from whynan.replay import refetch
from whynan.replay.experiments import OtherItems, failing_alone, repeated
from whynan.replay.refetch import Refetched
from whynan.trace import slicing
from whynan.trace.axes import MicroBatch
from whynan.trace.graph import BatchInput, Op
from whynan.trace.slicing import Chain

_SECONDS = 20.0


class _Inconclusive(Exception):
    """The step cannot be run on another choice of items."""


def can_settle(diagnosis: Diagnosis, seed: BatchInput) -> bool:
    """Ranks that replay together must all replay equally often, and a kernel's fault is no sample's doing."""
    reproduction = diagnosis.reproduction
    if reproduction is None or reproduction.reproducer.is_together or not seed.group.loader.is_batching:
        return False
    if diagnosis.cause in ("kernel", "uninitialized") or diagnosis.capture.alarm.is_after_update:
        return False
    if diagnosis.culprits is not None and diagnosis.culprits.is_by_position:
        return False
    # A value that arrived in a row of the batch needs no proof.
    is_in_batch = diagnosis.blame.arrived is not None and diagnosis.state is None
    return not (is_in_batch and diagnosis.culprits is not None and diagnosis.culprits.batch.seed.from_loader)


def settle(diagnosis: Diagnosis, seed: BatchInput, fetched: Refetched) -> Culprits | None:
    """The diagnosis's culprits, corrected where an experiment contradicts them or they are rows and not items."""
    guess, size = diagnosis.culprits, len(fetched.items)
    is_of_items = guess is not None and guess.batch.seed.shares_batch_with(seed)
    if size < 2 or (guess is not None and is_of_items and guess.are_all):
        return guess if is_of_items or guess is None else Culprits(MicroBatch(seed, size), [0])
    trials = _Trials(diagnosis, seed.group, fetched)
    try:
        if guess is not None and is_of_items and not trials.fails([p for p in range(size) if p not in guess.positions]):
            return guess
        guilty = failing_alone(range(size), trials.fails)
        # If the step fails without them too, or no item fails by itself, then no item is to blame.
        if not 0 < len(guilty) < size or trials.fails([p for p in range(size) if p not in guilty]):
            # A random draw, such as a dropout mask, can still single out a position.
            is_drawn = any(hop.op.traits.is_random for hop in diagnosis.upstream.trail.hops if hop.is_origin)
            return guess._replace(is_by_position=True) if guess is not None and is_of_items and is_drawn else None
    except (_Inconclusive, TimeoutError):
        return guess
    return Culprits(guess.batch if guess is not None and is_of_items else MicroBatch(seed, size), guilty)


class _Trials:
    def __init__(self, diagnosis: Diagnosis, fetch: Fetch, fetched: Refetched) -> None:
        assert diagnosis.reproduction is not None and diagnosis.chain is not None
        self._original, self._birth = diagnosis.reproduction, _end_of(diagnosis.chain)
        self._fetch, self._items = fetch, fetched.items
        self._deadline = time.monotonic() + _SECONDS

    def fails(self, positions: Sequence[int]) -> bool:
        """Whether the same birth recurs with these items only, repeated to fill the batch."""
        chosen = repeated(positions, len(self._items))
        fields = refetch.collated(self._fetch, [self._items[position] for position in chosen])
        if fields is None:
            raise _Inconclusive
        reproducer = self._original.reproducer
        scale = None if reproducer.variation is None else reproducer.variation.loss_scale(1.0)
        again = replace(reproducer, variation=OtherItems(self._fetch, fields, scale), deadline=self._deadline).run()
        if any(not self._original.has_failed_at(site) for site, _ in again.errors):
            # A taped call may have this batch's number of rows in it. It is enough that the birth's operator ran.
            same = [op for op in again.trace.ops if ("computed", _identity(op)) == self._birth]
            if not same:
                raise _Inconclusive
            return any(value.was_bad for op in same for value in op.outputs)
        return again.symptom is not None and _end_of(slicing.follow(again.trace, *again.symptom)) == self._birth


def _end_of(chain: Chain) -> object:
    return chain.end, _identity(chain.links[-1].point.op) if chain.links else None


def _identity(op: Op) -> object:
    return op.name, op.where.site, op.where.library, op.where.module
