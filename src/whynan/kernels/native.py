"""Kernel or maths, for native code that cannot be looked into."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from whynan.backend.operators import traits_of
from whynan.backend.tensors import non_finite
from whynan.backend.torch_compat import OpOverload
from whynan.kernels.blocks import Fill
from whynan.kernels.judgement import Grounds, Judgement, Rerun, RerunKind, Verdict
from whynan.kernels.memory import MemorySearch
from whynan.kernels.trials import Bench, Trial, declared_outputs
from whynan.kernels.values import mostly_agree
from whynan.support.excerpts import describe_error


def judge_native(fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Judgement:
    """Judge `fn`, which was seen to give a non-finite value from operands equal to these. Never raises."""
    if isinstance(fn, OpOverload) and traits_of(fn).has_side_effects:
        return Judgement("unknown", Grounds("side-effects"))
    try:
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            bench = Bench(fn, args, kwargs, declared_outputs(fn, kwargs))
            search = MemorySearch(bench)
            faults, _ = search.find_faults()
            reruns = [_rerun("fresh-copy", bench, search.clean), _rerun("again", bench, search.repeat)]
            reruns += [_rerun("poisoned-zones", bench, trial, fill) for fill, trial in search.poisoned.items()]
            counts = [rerun.non_finite for rerun in reruns if rerun.non_finite is not None]
            verdict, reason = _decide(fn, bench, search, bool(faults), counts)
    except Exception as error:
        return Judgement("unknown", Grounds("rerun-failed", error=describe_error(error)))
    return Judgement(verdict, reason, tuple(reruns), faults)


def _decide(
    fn: object, bench: Bench, search: MemorySearch, has_faults: bool, counts: list[int]
) -> tuple[Verdict, Grounds]:
    if min(counts) == max(counts) > 0:
        return "maths", Grounds("same-every-time")
    if has_faults:
        return "kernel", Grounds("memory-fault")
    if bench.randomness.drawn or _looks_random(search):
        return "unknown", Grounds("random-results")
    if max(counts) > 0:
        return "kernel", Grounds("repeats-differ-in-count")
    # An operator promises to depend on its operands alone. Other code may rightly read state that has since changed.
    if isinstance(fn, OpOverload):
        return "kernel", Grounds("never-again", runs=len(counts))
    return "unknown", Grounds("hidden-state", runs=len(counts))


def _looks_random(search: MemorySearch) -> bool:
    """Whether most of a result's finite values change from run to run, as under a private generator."""
    for buffer, first in search.clean.returned.items():
        second = search.repeat.returned.get(buffer)
        if second is not None and second.shape == first.shape:
            finite = ~(non_finite(first) | non_finite(second))
            if not mostly_agree(first, second, finite):
                return True
    return False


def _rerun(kind: RerunKind, bench: Bench, trial: Trial, fill: Fill | None = None) -> Rerun:
    """Count the non-finite values in what was returned, and in operands where they were finite before."""
    if trial.error is not None:
        return Rerun(kind, fill=fill, error=describe_error(trial.error))
    masks = list(map(non_finite, trial.returned.values()))
    for _, before, after in bench.before_and_after(trial):
        masks.append(non_finite(after) if before is None else non_finite(after) & ~non_finite(before))
    return Rerun(kind, non_finite=sum(int(mask.sum()) for mask in masks), fill=fill)
