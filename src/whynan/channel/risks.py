"""What a survey found, as the plain records that a process leaves for `whynan headroom`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

FLOAT16_LIMIT = 65504.0
# Activations grow as training goes on, so a quarter of the limit is worth a warning.
NEAR_LIMIT = FLOAT16_LIMIT / 4

# "autocast": a product or convolution, which autocast runs in float16. "half": any module's output, which is float16
# once the weights are. "singularity": an operand near a point where the operator has no finite result.
RiskKind = Literal["autocast", "half", "singularity"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Risk:
    """One operator that came close to failing, with the worst value seen there."""

    kind: RiskKind
    module: str | None
    file: str
    line: int
    expression: str
    op: str
    value: float
    # Larger is closer to failing: the share of the limit, or how many times nearer than counts as near.
    closeness: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Survey:
    """What `whynan headroom` saw. `largest` is the largest activation."""

    steps: int
    module_calls: int
    largest: float
    risks: tuple[Risk, ...]
