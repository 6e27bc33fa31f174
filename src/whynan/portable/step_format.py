"""What tape.json holds, field for field."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from whynan.incident.files import MIB

MAX_STEP_BYTES = 128 * MIB

# "step" runs to the symptom, "birth" stops at the birth, "operator" is the birth's operator on recorded operands.
Scope = Literal["step", "birth", "operator"]


@dataclass(frozen=True, slots=True)
class ViewRecord:
    """A `View`, with names for its dtype and device."""

    storage: int
    dtype: str
    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    device: str
    conjugate: bool = False
    negative: bool = False


@dataclass(frozen=True, slots=True)
class OpRecord:
    """A `StoredOp`, with its arguments encoded as JSON."""

    op: str
    args: list[Any]
    kwargs: dict[str, Any]
    outputs: list[ViewRecord]
    summaries: list[tuple[float, float] | None]
    # The name of an entry in the safetensors file.
    rng_state: str | None = None
    label: str = ""


@dataclass(frozen=True, slots=True)
class TargetRecord:
    """A `Target`. `step` is the index of an operator."""

    step: int
    view: ViewRecord
    element: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class PartRecord:
    """A `StoredTrace`. `steps` are its operators."""

    scope: Scope
    # The safetensors entry that holds each storage's first bytes.
    storages: dict[int, str]
    steps: list[OpRecord]
    birth: TargetRecord | None
    symptom: TargetRecord


@dataclass(frozen=True, slots=True)
class StepRecord:
    """The whole file."""

    format: int
    # Widest first. Each runs on its own.
    parts: list[PartRecord]
    # What was not stored and why, as sentences.
    left_out: list[str]
