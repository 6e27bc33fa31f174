"""What the experiments on a kernel showed, as kinds and numbers. `describe.kernel` words them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

from whynan.kernels.blocks import Fill, Side
from whynan.records import Pattern
from whynan.support.trees import Keys

Verdict = Literal["kernel", "maths", "unknown"]
FaultKind = Literal["read", "write", "unwritten", "uninitialised"]
RerunKind = Literal[
    "fresh-copy",
    "again",
    "repeats",
    "poisoned-zones",
    "float64",
    "float32",
    "zeroed-operands",
    "attention-maths-path",
    "plain-form",
    "no-cudnn",
    "no-onednn",
    "cpu",
]
GroundsKind = Literal[
    # For the verdict "kernel".
    "memory-fault",
    "repeats-disagree",
    "repeats-differ-in-count",
    "never-again",
    "other-implementation",
    "small-operands",
    # For "maths".
    "uninitialised",
    "view",
    "random",
    "masked-row",
    "beyond-limit",
    "at-limit",
    "order-of-sums",
    "bad-in-float64",
    "bad-operand",
    "intermediate",
    "same-every-time",
    # For "unknown".
    "side-effects",
    "experiments-failed",
    "rerun-failed",
    "no-float64",
    "random-results",
    "hidden-state",
]


class Buffer(NamedTuple):
    """A tensor or array that a kernel takes, returns, or allocates for itself."""

    role: Literal["operand", "result", "scratch"]
    # An operand's position or keyword and the keys inside it, a result's position, or a scratch buffer's shape.
    keys: Keys


@dataclass(frozen=True, slots=True)
class MemoryFault:
    """An access outside a buffer, or to a part of it that nothing has written."""

    kind: FaultKind
    buffer: Buffer
    side: Side = Side.INSIDE
    # How far out of bounds it reaches, or how many elements were never written.
    elements: int | None = None
    distance_bytes: int | None = None
    # It reaches the end of the guard zone, and may go further.
    leaves_zone: bool = False
    # For "unwritten": the buffer's size, and the first such element.
    total: int = 0
    first: tuple[int, ...] = ()
    # For a write: it puts back the number that it found, as adding 0 does.
    keeps_value: bool = False
    # For any other: the results that change with what that memory holds, and where.
    spoiled: tuple[tuple[Buffer, Pattern], ...] = ()


@dataclass(frozen=True, slots=True)
class Rerun:
    """One experiment: the call again, with one thing changed."""

    kind: RerunKind
    # For one of torch's operators: the bad element in each run.
    values: tuple[complex, ...] = ()
    # For native code: how many values were not finite.
    non_finite: int | None = None
    # For "poisoned-zones": what the guard zones held.
    fill: Fill | None = None
    # What the run raised, quoted.
    error: str | None = None


@dataclass(frozen=True, slots=True)
class Grounds:
    """The evidence that decided. Each kind sets the fields that it needs."""

    kind: GroundsKind
    # Of the bad element.
    dtype: str = ""
    # The float64 result, the other implementation's result, or a bound on the intermediates.
    value: complex = 0
    runs: int = 0
    finite_runs: int = 0
    implementation: RerunKind | None = None
    error: str = ""


@dataclass(frozen=True, slots=True)
class Judgement:
    """Whether a non-finite value is the fault of the kernel or of the maths, and the evidence."""

    verdict: Verdict
    reason: Grounds
    experiments: tuple[Rerun, ...] = ()
    memory_faults: tuple[MemoryFault, ...] = ()
