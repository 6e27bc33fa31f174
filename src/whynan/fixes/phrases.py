"""What there is to say about a fix, each as a kind with its blanks. describe/fixes.py has the words."""

from __future__ import annotations

from typing import Literal, NamedTuple

PhraseKind = Literal[
    "expression", "joined", "both", "as constant", "earlier line", "as skipping", "in numpy", "bounds", "equal weights",
    "loses sign", "stable", "masks input", "inside domain", "reaches -1", "cut off", "biased", "adds nothing",
    "zero term", "in float32", "finite mask", "off singular", "without term", "all needed", "log-probabilities",
    "other callers", "no log later", "leave out term", "still zero", "still out of range", "zeros in input",
    "zeros in field", "zeros as data", "earlier cast", "cast to bfloat16", "moves limit", "avoids kernel",
    "large input", "dtype", "dtype setting", "float32 modules", "each needed", "crowded", "float32 somewhere",
    "search cut short", "no hook", "own gradients", "coarse state", "afresh", "averages lost", "schedule still bad",
    "mend kernel", "until mended", "any call", "in place of", "argument", "in optimizer", "last rate", "check kernel",
    "costs set-up", "not on meta", "stay lost", "fill", "fill several", "random start", "earlier steps",
    "just restored", "without state", "load state", "never decays", "clip", "line search", "warm up", "lower rate",
    "lower rate than", "rate edit", "rate edits", "not run without", "only sample", "replaced by others",
    "another will fail", "harmless item", "too many", "leave out", "several batches", "all searched", "part searched",
    "trial", "unreached expression", "spoiled before", "next birth", "wild loss", "wild norm", "wild beside another",
    "float32 run", "other samples", "the run",
]  # fmt: skip


class Phrase(NamedTuple):
    """A blank may hold another phrase."""

    kind: PhraseKind
    blanks: dict[str, object]


def phrase(kind: PhraseKind, **blanks: object) -> Phrase:
    return Phrase(kind, blanks)


def joined(first: Phrase | None, second: Phrase | None) -> Phrase:
    """At least one of the two is given."""
    if first is not None and second is not None:
        return phrase("joined", first=first, second=second)
    only = first or second
    assert only is not None
    return only
