"""Maths or kernel, from what the recording machine found and what this one does. Where they conflict, neither."""

from __future__ import annotations

from whynan.kernels.judgement import GroundsKind, Judgement, Verdict

# No kernel could give a finite result. The other grounds for "maths" only mean that no fault of the kernel was shown.
_PROOFS: frozenset[GroundsKind] = frozenset({"beyond-limit", "bad-in-float64", "bad-operand"})


def where_it_fails_again(there: str, here: Judgement, is_other_device: bool) -> Verdict:
    """`there` is the report's verdict. That it fails again proves nothing by itself: this may be the same kernel."""
    verdicts = {there, here.verdict}
    if here.reason.kind == "uninitialised" or verdicts >= {"maths", "kernel"}:
        return "unknown"
    if here.verdict == "kernel":
        return "kernel"
    is_shown = here.reason.kind in _PROOFS or is_other_device
    return "maths" if "maths" in verdicts and is_shown else "unknown"


def where_it_is_finite(there: str) -> Verdict:
    """On the same operands, in the same dtype. Rounding or an order of sums could do that too, so `there` decides."""
    return "kernel" if there == "kernel" else "unknown"
