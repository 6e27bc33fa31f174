"""What there is to say about a fix, each as a kind with its blanks. describe/fixes.py has the words."""

from __future__ import annotations

from typing import Literal, NamedTuple

PhraseKind = Literal[
    "expression", "joined", "both", "as constant", "earlier line", "in numpy", "bounds", "equal weights", "stable",
    "masks input", "inside domain", "cut off", "adds nothing", "zero term", "in float32", "finite mask", "without term",
    "all needed", "log-probabilities", "leave out term", "earlier cast", "cast to bfloat16", "moves limit",
    "avoids kernel", "large input", "dtype", "dtype setting", "float32 modules", "each needed", "crowded",
    "float32 somewhere", "search cut short", "no hook", "own gradients", "coarse state", "afresh", "averages lost",
    "schedule still bad", "mend kernel", "until mended", "any call", "in place of", "argument", "in optimizer",
    "last rate", "check kernel", "not on meta", "random start", "earlier steps", "just restored", "without state",
    "load state", "never decays", "clip", "warm up", "lower rate", "lower rate than", "harmless item", "too many",
    "beyond the item", "common to items", "one shape", "mend write", "lower decay",
    "leave out", "all searched", "part searched", "trial", "unreached expression", "spoiled before", "next birth",
    "wild loss", "wild norm", "wild beside another", "other samples", "previous batch", "set key", "set literal",
    "change flag", "add flag", "drop flag", "and so on", "changes healthy", "mistake upstream", "mistake upstream from",
    "far outside", "earlier state", "lost values", "mend data", "invented values", "other readers", "one element",
    "negative rate", "climbs", "own clipping", "lower rate by", "in dtype", "is target", "infinite datum", "any nan",
    "source not found", "other value", "computed from it", "multiplies rate", "decay", "autocast off", "backend off",
    "zero quotient", "one behind another", "several", "drop last", "one item left", "all masked",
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
