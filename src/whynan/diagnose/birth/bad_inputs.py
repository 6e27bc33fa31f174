"""Blame a value that was bad before torch computed anything with it: state, a file, NumPy, or the batch."""

from __future__ import annotations

import math
from dataclasses import replace

from whynan.backend import optimizers
from whynan.backend.module_names import Owned
from whynan.backend.optimizers import parameters_of
from whynan.backend.tensors import non_finite, storage_of
from whynan.backend.torch_compat import version_of
from whynan.capture.capture import Capture
from whynan.capture.provenance import Load, NumpyWarning
from whynan.diagnose.diagnosis import Blame, at_line
from whynan.diagnose.facts import BlindSpot, BlindSpotKind, Note, Reason, Sighting
from whynan.diagnose.upstream import by_source, leaf_tensors, origins
from whynan.records import CauseName, Phase
from whynan.source.places import line_key
from whynan.support.sites import Site
from whynan.trace.elements import worst_element
from whynan.trace.graph import Value, batch_part
from whynan.trace.slicing import Link
from whynan.trace.trail import Lead

_NUMPY_DOMAINS = ("log", "sqrt", "power", "arccos", "arcsin", "arctanh")
# These make no NaN from finite numbers, so the birth lies before them.
_NEED_AN_INFINITY = tuple(
    f"invalid value encountered in {kind}{function}"
    for kind in ("", "scalar ")
    for function in ("add", "subtract", "multiply", "reduce", "matmul", "dot")
)


def blame(capture: Capture, value: Value, reader: Link | None, number: float) -> Blame:
    """`value` already had `number` in it when `reader` used it."""
    assert value.data is not None
    owned = leaf_tensors.owner_of(capture, value)
    name = "" if owned is None else capture.names.of_owned(owned)
    reason = Reason("input", name, number, int(non_finite(value.data).sum()), value.numel)
    return replace(_blame_source(capture, value, owned, reader, reason), arrived=value, state=owned)


def _blame_source(capture: Capture, value: Value, owned: Owned | None, reader: Link | None, reason: Reason) -> Blame:
    step = capture.alarm.step if reader is None else reader.point.op.where.step
    if (blank := leaf_tensors.unwritten_site(capture, value)) is not None:
        assert blank.blank is not None
        allocation = blank.blank[0]
        where = at_line(allocation.site, "setup" if allocation.is_at_set_up else "forward", allocation.step)
        return Blame(
            where, "uninitialized", reason._replace(kind="never written" if blank.unwritten else "partly written")
        )
    if (part := batch_part(value)) is not None:
        return Blame(at_line(part.fetch.site, "data", step), "bad-input", reason._replace(kind="batch", name=part.name))
    if owned is not None and (found := blame_cast(capture, owned)) is not None:
        return found
    if (found := blame_numpy_behind(capture, leaf_tensors.made_at(capture, value, owned), reason.number)) is not None:
        return found
    if owned is not None:
        return _blame_state(capture, value, owned, reader, reason)
    if leaf_tensors.parameter_of(capture, value) is not None:
        return _blame_state(capture, value, None, reader, reason._replace(name=leaf_tensors.name_in_use(value, reader)))
    if (place := _place_in_optimizer(capture, value)) is not None:
        return _blame_state(capture, value, None, reader, reason._replace(name=place[0], state_key=place[1]))
    if (stored := capture.provenance.file_of_storage(value.memory.storage())) is not None:
        file, key = stored
        return Blame(
            at_line(file.site, "data", step), "bad-input", reason._replace(kind="file", file=file.path, key=key)
        )
    held = value.memory.held
    site = None if held is None else leaf_tensors.made_at(capture, value, owned) or held[0].first_use
    if (write := capture.provenance.writes.get(value.memory.storage())) is not None and write.step:
        site = write.site  # A tensor that is filled during training, as a replay buffer is.
    site = site or (None if reader is None else reader.point.op.where.site) or capture.alarm.site
    unseen = BlindSpot("earlier step for rerun" if leaf_tensors.can_rerun_reach(capture, value) else "outside torch")
    found = Blame(at_line(site, "data", step), "bad-input", reason, blind_spots=(unseen,))
    if held is None and reader is not None and reader.point.op.where.module is not None:
        # No caller handed it over: the module keeps it, in an attribute, a container or a global.
        found = replace(found, where=reader.point.op.where, cause="bad-state", reason=reason._replace(kind="kept"))
    elif capture.untaped:
        found = made_unseen(found)
    return blame_first_warning(capture, reason, "data", step) or _blame_old_warning(capture, reason, step) or found


def made_unseen(blame: Blame) -> Blame:
    """For a value that a stretch which was not taped may have made from finite data."""
    assert isinstance(blame.reason, Reason)
    where, reason = blame.where._replace(phase="unknown"), blame.reason._replace(kind="made unseen")
    return replace(blame, where=where, cause="unknown", reason=reason)


def blame_cast(capture: Capture, owned: Owned) -> Blame | None:
    """A cast in place made an infinity in it, and no checkpoint has been loaded over that."""
    notes = capture.provenance.modules.get(owned.module)
    overflow = None if notes is None else notes.overflows.get(owned.attribute)
    load, key = leaf_tensors.load_of(capture, owned) or (None, "")
    if overflow is None or (load is not None and (load.step > overflow.step or key in load.bad_keys)):
        return None
    reason = Reason("cast overflow", capture.names.of_owned(owned), overflow.number, dtype=overflow.dtype)
    where = at_line(overflow.site, "forward" if overflow.step else "setup", overflow.step)
    return Blame(where, "overflow", reason, number=math.inf)


def _blame_old_warning(capture: Capture, reason: Reason, step: int) -> Blame | None:
    """A value can wait in a replay buffer. This needs one line alone to have warned since training began."""
    warnings = [warning for warning in capture.provenance.numpy.first.values() if 0 < warning.step < step]
    if len({warning.site and line_key(warning.site) for warning in warnings}) != 1:
        return None
    found = blame_numpy(warnings, reason._replace(is_old_warning=True), "data")
    return found and replace(found, blind_spots=(BlindSpot("way from numpy"),))


def blame_first_warning(capture: Capture, reason: Reason, phase: Phase, step: int) -> Blame | None:
    """A line of NumPy that warned on this step, and on no healthy one."""
    warnings = [warning for warning in capture.provenance.numpy.first.values() if warning.step == step]
    warnings = [
        warning for warning in warnings if phase != "data" or reason.kind != "batch" or not warning.is_at_set_up
    ]
    return blame_numpy(warnings, reason._replace(is_first_warning=True), phase)


def blame_numpy(warnings: list[NumpyWarning], reason: Reason, phase: Phase) -> Blame | None:
    """None if no warning has a line. `reason` says what the bad value was when it reached torch."""
    if not warnings or warnings[0].site is None:
        return None
    site, text, step, library, _ = warnings[0]
    where = at_line(site, phase, step)._replace(library=library)
    found = Blame(where, _cause_of_warning(text), reason._replace(numpy_warning=text))
    return replace(found, sightings=tuple(by_source.behind(site)))


def blame_numpy_behind(capture: Capture, site: Site | None, number: float) -> Blame | None:
    """A line that NumPy has warned of, among those that compute what came into torch at `site`."""
    warned = {line_key(warning.site): warning for warning in capture.provenance.numpy.first.values() if warning.site}
    if site is None or not warned:
        return None
    behind = list(by_source.all_behind(site))
    lines = [line and line_key(line) for line in (site, *(sighting.site for sighting in behind))]
    warnings = sorted((warned[line] for line in lines if line in warned), key=list(warned.values()).index)
    phase: Phase = "setup" if warnings and warnings[0].is_at_set_up else "data"
    if warnings and warnings[0].text.endswith(_NEED_AN_INFINITY):
        earlier = blame_first_warning(capture, Reason("input", number=number), phase, warnings[0].step)
        if earlier is not None and earlier.cause != "bad-input":
            return replace(earlier, number=number)
    found = blame_numpy(warnings, Reason("input", number=number), phase)
    if found is None:
        return None
    # Inside a lambda, only the way from torch leads on to the operand.
    further = by_source.nearest(behind[lines.index(line_key(warnings[0].site or site)) :])
    return replace(found, number=number, sightings=found.sightings or tuple(further))


def _cause_of_warning(text: str) -> CauseName:
    """NumPy gives nothing but its message, such as "invalid value encountered in log"."""
    function = text.split()[-1]
    if "overflow" in text:
        return "overflow"
    if function.startswith(_NUMPY_DOMAINS):
        return "domain"
    if "empty" in text or "freedom" in text:
        return "empty-reduction"
    return "zero-division" if function.endswith("divide") or function == "reciprocal" else "bad-input"


def _place_in_optimizer(capture: Capture, value: Value) -> tuple[str, str] | None:
    """The name of the parameter whose optimizer state holds `value`, and the key there."""
    optimizer = capture.alarm.optimizer
    for parameter in [] if optimizer is None else parameters_of(optimizer):
        for key, tensor in optimizers.state_tensors(optimizer, parameter):
            if (storage := storage_of(tensor)) is not None and storage is value.memory.storage():
                return capture.names.of_tensor(parameter) or "", key
    return None


def _blame_state(capture: Capture, value: Value, owned: Owned | None, reader: Link | None, reason: Reason) -> Blame:
    """For a parameter or buffer. Without `owned`: a parameter that no module owns, or the optimizer's state."""
    assert value.data is not None
    if (spoiled := _load_that_spoiled(capture, owned, reason)) is not None:
        load, key = spoiled
        file, key_in_file = load.bad_keys[key] or (None, key)
        path = "" if file is None else file.path
        reason = reason._replace(kind="checkpoint", file=path, key=key_in_file, other_bad_keys=len(load.bad_keys) - 1)
        reading = Sighting("reads file", None if file is None else file.site, "origin", file=path)
        where = at_line(load.site, "forward" if load.step else "setup", load.step)
        return Blame(where, "bad-state", reason, sightings=(reading,))
    alarm = capture.alarm
    where = at_line(alarm.site, "optimizer", alarm.step) if reader is None else reader.point.op.where
    sightings = tuple(origins.of_leaf(capture, Lead(value, worst_element(value.data), "bad")))
    found = Blame(where, "bad-state", reason._replace(kind="state"), sightings=sightings)
    parameter = leaf_tensors.parameter_of(capture, value)
    is_unwritten = parameter is not None and not parameter.is_inference() and not version_of(parameter)
    # A write through `.data` does not show in the version.
    write = capture.provenance.writes.get(value.memory.storage())
    if is_unwritten and not capture.untaped and write is None:
        return replace(found, notes=(Note("made bad"),))
    # What is written during training, as an average is, may have gone bad at any of those writes.
    is_from_setup = any(sighting.kind == "wrote" for sighting in sightings) and not (write and write.step)
    is_written_in_step = reader is not None and reader.point.value is value
    if is_written_in_step or (is_from_setup and not capture.trainer_of(parameter)[0]):
        return found
    kind: BlindSpotKind = "earlier step for rerun" if leaf_tensors.can_rerun_reach(capture, value) else "earlier step"
    return replace(found, blind_spots=(BlindSpot(kind),) if alarm.step else ())


def _load_that_spoiled(capture: Capture, owned: Owned | None, reason: Reason) -> tuple[Load, str] | None:
    """The `load_state_dict` that was given the bad values, and their key."""
    if owned is not None:
        loaded = leaf_tensors.load_of(capture, owned)
        return loaded if loaded is not None and loaded[1] in loaded[0].bad_keys else None
    load = capture.provenance.optimizer_loads.get(capture.alarm.optimizer) if reason.state_key else None
    return next(((load, key) for key in load.bad_keys if key.endswith(reason.state_key)), None) if load else None
