"""The guilty samples beside healthy ones, for the page."""

from __future__ import annotations

from typing import Any

import numpy
from torch import Tensor

from whynan.backend.tensors import has_storage
from whynan.diagnose.diagnosis import Diagnosis
from whynan.diagnose.samples import attribution
from whynan.diagnose.samples.batch_fields import at_birth, on_tape
from whynan.report import previews


def previews_of(diagnosis: Diagnosis) -> list[previews.Preview]:
    if diagnosis.culprits is None:
        return []
    (batch, positions, *_), alarm = diagnosis.culprits, diagnosis.capture.alarm
    fields = _as_arrays(at_birth(diagnosis)[1], batch.size)
    # With no healthy sample in this batch, one from the step before is shown for comparison.
    tapes = alarm.tapes[: alarm.tapes.index(alarm.tape)] if diagnosis.culprits.are_all else []
    earlier = _as_arrays(on_tape(tapes[-1])[1], None) if tapes else None
    return previews.make(fields, positions, attribution.dataset_indices(diagnosis.trace, diagnosis.culprits), earlier)


def _as_arrays(fields: list[tuple[str, Tensor]], size: int | None) -> list[tuple[str, numpy.ndarray[Any, Any]]]:
    usable = [
        (name, t.detach().cpu()) for name, t in fields[:8] if has_storage(t) and t.dim() and size in (None, len(t))
    ]
    return [
        (name, (t.abs() if t.is_complex() else t.float() if t.is_floating_point() else t).numpy()) for name, t in usable
    ]
