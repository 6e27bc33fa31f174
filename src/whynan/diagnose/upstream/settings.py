"""The lines that chose a setting which has a part in the fault: a dtype, an optimizer, a constant, a hook."""

from __future__ import annotations

import dis
import functools
import math
from collections.abc import Iterator

from whynan.backend.optimizers import learning_rate, parameters_of
from whynan.backend.tensors import HALF_TYPES, storage_of
from whynan.capture.capture import Capture
from whynan.diagnose.diagnosis import Diagnosis
from whynan.diagnose.facts import Sighting
from whynan.diagnose.upstream import constructors
from whynan.replay import comm_hooks
from whynan.source import syntax
from whynan.support.numbers import dtype_name
from whynan.support.sites import Site
from whynan.trace.graph import Op


def involved(diagnosis: Diagnosis) -> Iterator[Sighting]:
    if diagnosis.chain is None:
        return
    capture, alarm, cause = diagnosis.capture, diagnosis.capture.alarm, diagnosis.cause
    where, point = diagnosis.blame.where, None if diagnosis.blame.birth is None else diagnosis.blame.birth.point
    if cause in ("overflow", "underflow", "kernel") and point is not None and point.value.dtype in HALF_TYPES:
        yield from _precision(diagnosis, dtype_name(point.value.dtype))
    at_origins = (hop.op for hop in diagnosis.upstream.trail.hops if hop.is_origin)
    for suspect in filter(None, (where.maker, point and point.op, *at_origins)):
        arguments = _constructor_arguments(capture, suspect)
        # An epsilon has no part in an overflow.
        yield from (a for a in arguments if cause not in ("overflow", "divergence") or abs(a.number or 0) > 1e-3)
    yield from constructors.involved(diagnosis)
    if point is not None and point.op.is_native:
        yield Sighting("native call", _pointer_use(point.op), "origin")
    is_of_updates = cause == "divergence" and not (diagnosis.onset and diagnosis.onset.is_from_write)
    if alarm.optimizer is not None and (where.phase == "optimizer" or is_of_updates or alarm.weights == "moved"):
        spoiled = alarm.symptom.state_tensor if alarm.is_after_update else None
        _, site = capture.trainer_of(spoiled if alarm.is_after_update else parameters_of(alarm.optimizer)[0])
        rate, name = learning_rate(alarm.optimizer, spoiled), type(alarm.optimizer).__name__
        yield Sighting("optimizer" if rate is None else "optimizer with rate", site, "setting", name, rate)
    if where.node == comm_hooks.NODE:
        hooked = (notes.hooked for _, notes in capture.provenance.modules.items() if notes.hooked is not None)
        yield from (Sighting("communication hook", site, "setting") for site, _, _ in hooked)


def _pointer_use(op: Op) -> Site | None:
    """The first call in a custom Function's `forward` that is given a tensor's address."""
    code = getattr(
        op.function.__self__.backward if op.name == "backward" else op.function.__self__.forward, "__code__", None
    )
    uses = () if code is None else (step for step in dis.get_instructions(code) if step.argval == "data_ptr")
    return next((syntax.outermost_call((code, step.offset)) for step in uses if code is not None), None)


def _precision(diagnosis: Diagnosis, dtype: str) -> Iterator[Sighting]:
    capture, framework = diagnosis.capture, diagnosis.autocast_framework
    setting = functools.partial(Sighting, role="setting", dtype=dtype, name=framework.name if framework else "")
    if framework is not None and capture.alarm.scale is not None and capture.provenance.scaler_site is not None:
        # A framework builds its GradScaler where it is told the precision, which is not where it enters autocast.
        yield setting("framework's scaler", syntax.outermost_call(capture.provenance.scaler_site))
    else:
        yield setting("autocast" if framework is None else "framework's autocast", diagnosis.autocast_site)
    module = diagnosis.blame.where.module
    if module is None and (owned := capture.names.owner_of(storage_of(capture.alarm.symptom.state_tensor))):
        module = owned.module
    yield setting("cast", next((notes.cast for notes in capture.notes_around(module) if notes.cast), None))


def _constructor_arguments(capture: Capture, op: Op) -> Iterator[Sighting]:
    """A constant of the operator that is also an attribute of its module was chosen where the module was built."""
    module = op.where.module
    notes = None if module is None else capture.provenance.modules.get(module)
    if notes is None:
        return
    floats = (given for given in op.named.values() if type(given) is float)
    constants = [given for given in floats if given not in (0, 1) and math.isfinite(given)]
    for name, given in vars(module).items():
        if type(given) is float and given in constants:
            yield Sighting("argument", notes.built, "setting", name, given, module_type=type(module).__name__)
