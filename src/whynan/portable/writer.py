"""Store as much of a trace as can be replayed and fits."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch

from whynan.incident import store, strict_json
from whynan.incident.files import MIB, STORED_STEP, TENSORS
from whynan.portable import blobs, codec, narrowing
from whynan.portable.step_format import MAX_STEP_BYTES, PartRecord, Scope, StepRecord
from whynan.portable.stored_trace import StoredTrace
from whynan.records import FORMAT
from whynan.support.excerpts import printable
from whynan.support.numbers import describe_size

LIMIT_BYTES = 256 * MIB

_SUBJECTS = {
    "step": "The whole step",
    "birth": "The path up to the birth",
    "operator": "The birth's operator with its operands",
}


def write(folder: Path, trace: StoredTrace, limit_bytes: int = LIMIT_BYTES) -> None:
    """Write tape.json and at most `limit_bytes` of tensors. The file says what was left out and why.

    Only a failure to write raises. The birth's operator is stored on its own as well as within the step, since it
    can still be run where the step cannot.
    """
    parts = _Parts(limit_bytes)
    birth = trace.birth
    # First, so that it has first claim on the room.
    if birth is not None and birth.after >= 0 and trace.birth_operands is not None:
        parts.add("operator", lambda: narrowing.birth_operator(trace, birth))
    if not parts.add("step", lambda: trace) and birth is not None:
        parts.add("birth", lambda: narrowing.up_to_birth(trace, birth))

    # The tensors go first: a tape.json that exists has everything that it names.
    with store.writing(folder, TENSORS) as scratch:
        blobs.save(scratch, parts.blobs)
    record = StepRecord(FORMAT, parts.records[::-1], parts.left_out)
    store.write_file(folder, STORED_STEP, strict_json.encode(record, indent=None))


@dataclass
class _Parts:
    limit_bytes: int
    records: list[PartRecord] = field(default_factory=list)
    blobs: dict[str, torch.Tensor] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)

    def add(self, scope: Scope, make: Callable[[], StoredTrace]) -> bool:
        try:
            record, named = codec.encode_part(scope, narrowing.cropped(make()))
            size = sum(len(blob) for blob in (self.blobs | named).values())
            if size > self.limit_bytes:
                raise ValueError(
                    f"it would take the tensors to {describe_size(size)}, "
                    f"over the limit of {describe_size(self.limit_bytes)}"
                )
            # Whatever the reader would refuse is found now, while a narrower part can still take its place.
            codec.decode_part(record, named)
            if len(strict_json.encode(record, indent=None)) > MAX_STEP_BYTES - MIB:
                raise ValueError(f"its operators take more than {describe_size(MAX_STEP_BYTES)} to describe")
            on_host = {name: blob.cpu() for name, blob in named.items()}
        except Exception as error:  # A trace can hold anything that torch can, and the verdict matters more than it.
            self.left_out.append(f"{_SUBJECTS[scope]} was not stored: {printable(error, 400)}.")
            return False
        self.records.append(record)
        self.blobs |= on_host
        return True
