"""Open a stranger's stored step, or refuse it before anything runs."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from whynan.incident import store, strict_json
from whynan.incident.files import GIB, STORED_STEP, TENSORS, IncidentError
from whynan.portable import blobs, codec
from whynan.portable.step_format import MAX_STEP_BYTES, Scope, StepRecord
from whynan.portable.stored_trace import StoredTrace
from whynan.support.excerpts import printable

MAX_TENSOR_BYTES = GIB


@dataclass(frozen=True, slots=True)
class StoredStep:
    """An incident's tape.json, decoded and checked."""

    # Widest first.
    parts: dict[Scope, StoredTrace]
    # What the writer left out, and why.
    left_out: tuple[str, ...]
    # The parts that need an operator which this torch lacks.
    unavailable: tuple[str, ...]


def read(folder: Path) -> StoredStep:
    if not store.is_complete(folder):
        raise IncidentError(f"{folder} is unfinished, so it cannot be replayed; `whynan show` prints its verdict")
    if not store.has_file(folder, STORED_STEP):
        raise IncidentError(f"{folder} holds no stored step, so there is nothing to replay")
    record = strict_json.decode(store.read_file(folder, STORED_STEP, MAX_STEP_BYTES), StepRecord, folder / STORED_STEP)
    try:
        named = blobs.load(store.read_file(folder, TENSORS, MAX_TENSOR_BYTES))
    except ValueError as error:
        raise IncidentError(f"{folder / TENSORS} is damaged: {printable(error)}") from None

    parts, unavailable = {}, []
    for part in record.parts:
        try:
            parts[part.scope] = codec.decode_part(part, named)
        except codec.UnknownOperator as error:
            unavailable.append(str(error))
        except ValueError as error:
            raise IncidentError(f"{folder / STORED_STEP} is refused: {printable(error)}") from None
    left_out = tuple(printable(reason, 500) for reason in record.left_out[:10])
    return StoredStep(parts, left_out, tuple(dict.fromkeys(unavailable)))
