"""Which kinds of fix are proposed for which cause."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import get_args

from whynan.fixes.proposals import Proposal, Situation
from whynan.fixes.propose import (
    backends,
    bad_items,
    expressions,
    float32_set,
    precision,
    settings,
    tensors,
    training,
    upstream,
)
from whynan.records import CauseName

Proposer = Callable[[Situation], Iterable[Proposal]]

_OF_SPIKES: set[CauseName] = {"outlier-sample", "near-singularity", "bad-update"}
_OF_FAULTS: set[CauseName] = set(get_args(CauseName)) - _OF_SPIKES
_ARRIVED_BAD: set[CauseName] = {"uninitialized", "bad-state", "bad-input"}

# In the order in which fixes are tried, and in which equally good ones rank.
PROPOSERS: tuple[tuple[Proposer, set[CauseName]], ...] = (
    (tensors.for_zero_weight, _OF_FAULTS - _ARRIVED_BAD),
    (settings.for_modules, _OF_FAULTS),
    (upstream.for_setting, _OF_FAULTS - _ARRIVED_BAD - {"kernel"}),
    (settings.for_leftover_batch, {"empty-reduction"}),
    (settings.for_optimizer, _OF_FAULTS),
    (training.for_updates, _OF_FAULTS | {"bad-update"}),
    (expressions.for_amplifier, {"near-singularity"}),
    (expressions.for_birth, _OF_FAULTS - {"kernel"}),
    (upstream.for_log_of_probabilities, {"domain", "underflow", "singular-gradient", "zero-division", "overflow"}),
    (expressions.for_term, _OF_FAULTS - {"divergence"}),
    (precision.for_cast, _OF_FAULTS),
    (precision.wider_dtypes, _OF_FAULTS - _ARRIVED_BAD),
    (backends.for_kernel, {"kernel"}),
    (float32_set.for_modules, {"overflow", "underflow", "kernel"}),
    (bad_items.for_samples, (_OF_FAULTS | _OF_SPIKES) - {"kernel", "divergence"}),
    (upstream.for_bad_values, _ARRIVED_BAD),
    (settings.for_kernel, {"kernel"}),
)


def proposers_for(cause: CauseName) -> list[Proposer]:
    return [proposer for proposer, causes in PROPOSERS if cause in causes]
