"""Which kinds of fix are proposed for which cause."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import get_args

from whynan.diagnose.diagnosis import Diagnosis
from whynan.fixes.proposals import Budget, Proposal
from whynan.fixes.propose import bad_items, float32_set, guards, precision, settings, tensors, training
from whynan.records import CauseName

Proposer = Callable[[Diagnosis, Budget], Iterable[Proposal]]

_OF_SPIKES: set[CauseName] = {"outlier-sample", "near-singularity", "bad-update"}
_OF_FAULTS: set[CauseName] = set(get_args(CauseName)) - _OF_SPIKES
_OF_RANGE: set[CauseName] = {"overflow", "underflow", "kernel"}


def _quick(propose: Callable[[Diagnosis], Iterable[Proposal]]) -> Proposer:
    """For one that runs no search, and so needs no budget."""
    return lambda diagnosis, _: propose(diagnosis)


# In the order in which fixes are tried, and in which equally good ones rank.
PROPOSERS: tuple[tuple[Proposer, set[CauseName]], ...] = (
    (float32_set.before_other_fixes, _OF_RANGE),
    (_quick(tensors.for_state), _OF_FAULTS - {"bad-input"}),
    (_quick(settings.for_modules), _OF_FAULTS),
    (_quick(settings.for_optimizer), _OF_FAULTS),
    (_quick(training.for_updates), _OF_FAULTS | {"bad-update"}),
    (_quick(guards.for_amplifier), {"near-singularity"}),
    (_quick(guards.for_expression), _OF_FAULTS - {"kernel"}),
    (_quick(guards.for_term), _OF_FAULTS - {"divergence"}),
    (_quick(precision.for_cast), _OF_FAULTS),
    (_quick(precision.wider_dtypes), _OF_FAULTS - {"uninitialized", "bad-state", "bad-input"}),
    (float32_set.after_the_setting, _OF_RANGE),
    (bad_items.for_samples, (_OF_FAULTS | _OF_SPIKES) - {"kernel", "divergence"}),
    (_quick(tensors.for_state), {"bad-input"}),
    (_quick(settings.for_kernel), {"kernel"}),
)


def proposers_for(cause: CauseName) -> list[Proposer]:
    return [proposer for proposer, causes in PROPOSERS if cause in causes]
