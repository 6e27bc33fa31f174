"""Recognise an Inf that a checkpoint holds on purpose: "no limit", or "no best score yet"."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from whynan.arrays.leaves import Leaf
from whynan.arrays.tensor_values import measure

_BOUND = re.compile(r"(?i)^(max|min)_|(^|_)(best|worse|worst|clip|limit|threshold|patience)(_|$)")
_SETTINGS = re.compile(r"(?i)(^|_)(args|hparams|hyper_parameters|config|cfg)$")
# Lightning's ModelCheckpoint and EarlyStopping keep theirs as tensors.
_BOUND_TENSORS = ("kth_value", "best_score")


def with_settings_set_aside(leaves: Iterable[Leaf], file_name: str) -> Iterator[Leaf]:
    """NaN is never a setting, and neither is an Inf under any other name, such as `loss`."""
    for leaf in leaves:
        if leaf.values is not None and _has_a_settings_name(leaf, file_name):
            measures = measure(leaf.values)
            if measures.non_finite and not measures.nans:
                yield Leaf(leaf.keys, problem="is Inf, which is taken for a setting", may_hold_numbers=False)
                continue
        yield leaf


def _has_a_settings_name(leaf: Leaf, file_name: str) -> bool:
    # A distributed checkpoint joins its keys with points.
    names = [part for key in leaf.keys if isinstance(key, str) for part in key.split(".")]
    if not names:
        return False
    if not leaf.from_python:
        return leaf.values.ndim == 0 and names[-1] in _BOUND_TENSORS
    is_among_settings = any(_SETTINGS.search(name) for name in (file_name.partition(".")[0], *names[:-1]))
    # A list of two is a range. A longer one is a history.
    return is_among_settings or (leaf.values.size <= 2 and _BOUND.search(names[-1]) is not None)
