"""Decide what to blame, from where the slice ended."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch

from whynan import kernels
from whynan.backend import optimizers
from whynan.backend.tensors import has_nan
from whynan.capture.batches import BatchPart
from whynan.capture.capture import Capture
from whynan.capture.provenance import NumpyWarning
from whynan.diagnose.birth import bad_inputs, explaining, faulty_kernels
from whynan.diagnose.diagnosis import Blame, Upstream, at_line
from whynan.diagnose.facts import BlindSpot, Explanation, Note, Reason, Sighting
from whynan.diagnose.upstream import leaf_tensors, origins, remaking
from whynan.diagnose.upstream.leaf_tensors import InDataset
from whynan.kernels.judgement import Judgement
from whynan.records import CauseName
from whynan.replay.refetch import Refetched
from whynan.source import expressions
from whynan.trace import slicing
from whynan.trace.elements import worst_element
from whynan.trace.graph import Element, Point, Trace, Value, batch_part
from whynan.trace.probe import operands_of
from whynan.trace.slicing import Chain, Link
from whynan.trace.trail import Lead

_MOVES = ("_to_copy", "clone", "copy", "cat", "stack", "index", "index_select", "constant_pad_nd")
_LAYERS = ("convolution", "mm", "addmm", "native_batch_norm", "native_layer_norm", "native_group_norm")


def blame(capture: Capture, trace: Trace, chain: Chain) -> Blame:
    found = _through_state(capture, chain, _blame_end(capture, trace, chain))
    if found.cause == "kernel" and found.birth is not None:
        found = replace(found, notes=(*found.notes, *faulty_kernels.other_failures(capture, trace, chain, found.birth)))
    return found if found.number is not None else replace(found, number=chain.number)


def cause_of(blame: Blame, upstream: Upstream) -> CauseName:
    """Why the operand was like that can give the cause another name."""
    return "uninitialized" if upstream.is_unwritten else "underflow" if upstream.underflow else blame.cause


def _through_state(capture: Capture, chain: Chain, found: Blame) -> Blame:
    """Name the parameter or buffer that the value was written into at set-up, on its way to the symptom."""
    writes = (link for link in reversed(chain.links) if link.point.op.where.phase == "setup")
    holders = ((link, leaf_tensors.owner_of(capture, link.point.value)) for link in writes)
    link, owned = next(((link, owned) for link, owned in holders if owned is not None), (None, None))
    if link is None or owned is None or found.state is not None or link is chain.links[0]:
        return found
    name = capture.names.of_owned(owned)
    if isinstance(found.reason, Reason) and found.reason.kind == "input" and not found.reason.numpy_warning:
        reason = Reason("written state", name, link.number)
        return Blame(link.point.op.where, "bad-state", reason, arrived=found.arrived, state=owned)
    return replace(found, notes=(*found.notes, Note("written into", name, link.point.op.where.site)))


def _blame_end(capture: Capture, trace: Trace, chain: Chain) -> Blame:
    alarm = capture.alarm
    if not chain.links and alarm.is_after_update and optimizers.is_foreign(alarm.optimizer):
        reason = Reason("optimizer's kernel", type(alarm.optimizer).__name__)
        where = at_line(alarm.site, "optimizer", alarm.step)
        return Blame(where, "unknown", reason, blind_spots=(BlindSpot("optimizer's kernel"),))
    if chain.leaf is not None and chain.end == "leaf":
        return _blame_leaf(capture, trace, chain, *chain.leaf)
    last = chain.links[-1]
    if chain.end == "computed":
        return _blame_operator(trace, last)
    if chain.end == "literal":
        return _blame_literal(capture, trace, chain)
    if chain.end == "empty":
        return _at_link(last, "uninitialized", Reason("empty", last.point.op.name, chain.number))
    if chain.end == "collective":
        return _at_link(last, "unknown", Reason("collective"), blind_spots=(BlindSpot("other rank"),))
    return _at_link(last, "unknown", Reason("outside write"))


def _at_link(link: Link, cause: CauseName, reason: Reason | Explanation, **rest: Any) -> Blame:
    return Blame(link.point.op.where, cause, reason, link, **rest)


def _blame_operator(trace: Trace, link: Link) -> Blame:
    point, op = link.point, link.point.op
    explanation, guilty = explaining.explain_birth(point)
    kernel = _judge(point)
    if kernel.verdict == "kernel":
        return _at_link(link, "kernel", Reason("kernel", op.label), kernel=kernel)
    return _at_link(link, explanation.cause, explanation, trace=trace, guilty=guilty, kernel=kernel)


def _judge(point: Point) -> Judgement:
    args, kwargs = operands_of(point.op)
    if point.op.is_native:
        return kernels.judge_native(point.op.function, args, kwargs)
    return kernels.judge_operator(point.op.function, args, kwargs, point.output_number, point.element)


def _blame_literal(capture: Capture, trace: Trace, chain: Chain) -> Blame:
    """The value came into torch as a plain number."""
    last, op = chain.links[-1], chain.links[-1].point.op
    if (function := _torch_function_behind(chain)) is not None:
        return _at_link(chain.links[-2], "domain", Reason("undefined", function))
    optimizer = capture.alarm.optimizer
    rate = optimizers.non_finite_rate(optimizer) if optimizer is not None and op.where.phase == "optimizer" else None
    if rate is None and math.isinf(chain.number):
        return _blame_infinity(trace, chain, [Sighting("writes", op.where.site, "origin", number=chain.number, op=op)])
    reason = Reason("python number", op.name, math.nan) if rate is None else Reason("learning rate", number=rate)
    in_numpy = bad_inputs.blame_first_warning(capture, reason, op.where.phase, op.where.step)
    unseen = (BlindSpot("python number"),)
    found = in_numpy or _at_link(last, "bad-input" if rate is None else "bad-state", reason, blind_spots=unseen)
    return replace(found, number=reason.number)


def _torch_function_behind(chain: Chain) -> str | None:
    """Some of torch's functions, such as `logdet`, pick a NaN of their own with `where`."""
    ops = [link.point.op for link in chain.links[-2:]]
    is_picked = [op.name for op in ops] == ["where", "scalar_tensor"] and ops[0].where.site == ops[1].where.site
    call = expressions.call_at(ops[0].where.site) if is_picked and math.isnan(chain.number) else None
    return call.name if call is not None and call.name != "where" and hasattr(torch, call.name) else None


def _blame_infinity(trace: Trace, chain: Chain, sightings: Iterable[Sighting]) -> Blame:
    """An infinity that was written on purpose is innocent. The operator that had no answer for it is blamed."""
    link = explaining.blamed_for_infinity(chain)
    trace.load(link.point.op)
    reason = explaining.explain_infinity(link, chain.number)
    mask = explaining.mask_behind(trace, chain)
    found = _at_link(link, "inf-arithmetic", reason, number=link.number, sightings=tuple(sightings))
    return replace(found, trace=trace, mask=mask)


def _blame_leaf(capture: Capture, trace: Trace, chain: Chain, value: Value, element: Element) -> Blame:
    """The value was bad before the replay began."""
    part, owned = batch_part(value), leaf_tensors.owner_of(capture, value)
    reader = chain.links[-1] if chain.links else None
    in_item: list[Sighting] = []
    unseen: tuple[BlindSpot, ...] = ()
    if part is not None and (entered := leaf_tensors.enter_dataset(capture, value, element, part)) is None:
        unseen = (BlindSpot("stream" if part.fetch.indices is None else "other batch"),)
        arrival = Reason("batch", part.name, chain.number)
        if (found := bad_inputs.blame_first_warning(capture, arrival, "data", part.fetch.step)) is not None:
            step = part.fetch.step if reader is None else reader.point.op.where.step
            return replace(found, where=found.where._replace(step=step), arrived=value)
    elif part is not None and entered is not None:
        inner = slicing.follow(entered.fetched.trace, entered.field, entered.element)
        step = part.fetch.step if reader is None else reader.point.op.where.step
        if (found := _blame_dataset(capture, entered, inner, Reason("batch", part.name, chain.number))) is not None:
            return replace(found, where=found.where._replace(step=step), arrived=value)
        in_item += origins.through_item(capture, entered, inner)
        if inner.end == "leaf" and inner.leaf is not None and (found := blame_earlier_making(capture, *inner.leaf)):
            return replace(found, arrived=value, notes=(Note("reached model", part.name),))
    if (found := _blame_original(capture, trace, chain, value, element)) is not None:
        return found
    if part is None and (found := blame_earlier_making(capture, value, element)) is not None:
        name = "" if owned is None else capture.names.of_owned(owned)
        use = capture.alarm.site if reader is None else reader.point.op.where.site
        waiting = Note("waited in" if name else "waited", name, use)
        return replace(found, arrived=value, state=owned, notes=(*found.notes, waiting))
    is_mask = chain.number == -math.inf and (owned is None or not owned.is_parameter or chain.nan_maker is not None)
    is_mask &= (part is None or _is_usually_masked(part)) and not _goes_straight_into_a_layer(chain)
    if is_mask and reader is not None and leaf_tensors.unwritten_site(capture, value) is None:
        found = _blame_infinity(trace, chain, origins.of_leaf(capture, Lead(value, element, "value")))
    else:
        found = bad_inputs.blame(capture, value, reader, chain.number)
    if found.cause == "bad-input" and found.where.phase == "data" and chain.links:
        # A table may have been cut or copied many steps before this row of it was used.
        uses = (link.point.op for link in reversed(chain.links) if link.point.op.name not in _MOVES)
        found = replace(found, where=found.where._replace(step=next(uses, chain.links[0].point.op).where.step))
    is_unconfirmed = part is not None and bool(unseen) and found.cause == "bad-input"
    if is_unconfirmed and capture.untaped and value.memory.held is not None and value.memory.held[0].version:
        found = bad_inputs.made_unseen(found)  # Something has written to the batch since it was made.
    return replace(found, sightings=(*in_item, *found.sightings), blind_spots=unseen + found.blind_spots)


def blame_earlier_making(capture: Capture, leaf: Value, element: Element) -> Blame | None:
    """The birth of a value that was bad before the step, if its making can be run again."""
    if (remade := remaking.of(capture, leaf, element)) is None:
        return None
    chain = slicing.follow(remade.trace, remade.value, remade.element)
    found = None
    if chain.end == "computed" or (chain.end == "empty" and remade.is_cached):
        found = blame(capture, remade.trace, chain)
    elif chain.leaf is not None and chain.links:
        found = bad_inputs.blame_numpy_behind(capture, chain.links[-1].point.op.where.site, chain.number)
    notes = (Note("cached"),) if remade.is_cached else ()
    return found and replace(found, notes=notes)


def _blame_original(capture: Capture, trace: Trace, chain: Chain, copy: Value, element: Element) -> Blame | None:
    """A moving average, or a target network, is not to blame for what it was copied from."""
    original, owned = leaf_tensors.original_of(capture, copy, element), leaf_tensors.owner_of(capture, copy)
    # Two modules may have been loaded from each other.
    if original is None or owned is None or leaf_tensors.original_of(capture, *original[:2]) is not None:
        return None
    found = _blame_leaf(capture, trace, chain, original.value, original.element)
    if isinstance(found.reason, Reason) and found.reason.kind == "state":
        return None  # No more is known of the original than of its copy.
    notes = [note for note in found.notes if note.kind != "waited in"]
    notes.append(Note("copied", capture.names.of_owned(owned), original.site))
    return replace(found, arrived=copy, state=owned, notes=tuple(notes))


def from_own_rank(capture: Capture, trace: Trace, chain: Chain) -> Chain:
    """What another rank sent may be its answer to a bad value that this one made, as a pipeline's gradient is."""
    if chain.leaf is None or not capture.provenance.received.get(chain.leaf[0].memory.storage()):
        return chain
    sent = {id(value.memory) for value in (*trace.model_outputs, *trace.upstream_of(trace.model_outputs))}
    bad = (op for op in trace.ops if any(value.was_bad and id(value.memory) in sent for value in op.outputs))
    first = next((op for op in bad if not op.traits.is_empty), None)
    for value in trace.load(first).outputs if first is not None else ():
        element = None if value.data is None else worst_element(value.data)
        if element is not None and (own := slicing.follow(trace, value, element)).end == "computed":
            return own
    return replace(chain, end="collective") if chain.links else chain


def from_first_faulty_kernel(trace: Trace, chain: Chain) -> Chain:
    """A faulty kernel fails on finite operands too, which makes it look like the birth of a NaN that it was handed."""
    while chain.end == "computed":
        point = chain.links[-1].point
        operands = [(value, value.data) for value in point.op.inputs if value.is_inexact and value.data is not None]
        handed = [(value, start) for value, data in operands if has_nan(data) and (start := worst_element(data))]
        if not handed or _judge(point).verdict != "kernel":
            break
        earlier = slicing.follow(trace, *handed[0])
        if earlier.end != "computed":
            break
        chain = replace(earlier, links=chain.links + earlier.links, later_failures=(*chain.later_failures, point.op))
    return chain


def _goes_straight_into_a_layer(chain: Chain) -> bool:
    """A mask is added to scores or picks among them. It is never a layer's input."""
    names = (link.point.op.name for link in reversed(chain.links))
    return next((name for name in names if name not in _MOVES), "") in _LAYERS


def _is_usually_masked(part: BatchPart) -> bool:
    """Whether this field held -inf in an earlier batch too, as an attention mask does."""
    past = part.fetch.notes.inputs.fields.get(part.name)
    return past is not None and any(n < part.fetch.number and float(low) == -math.inf for n, low, _ in past.ranges)


def _blame_dataset(capture: Capture, entered: InDataset, chain: Chain, arrival: Reason) -> Blame | None:
    """The birth, if it is in the code that made the batch."""
    if chain.end in ("computed", "empty") and chain.links[-1].point.op.where.site is not None:
        return replace(blame(capture, entered.fetched.trace, chain), notes=(Note("reached model", arrival.name),))
    warnings = _warnings_for(entered.fetched, entered.position) if chain.leaf is not None else []
    return bad_inputs.blame_numpy(warnings, arrival, "data")


def _warnings_for(fetched: Refetched, position: int | None) -> list[NumpyWarning]:
    """A line that warns for the healthy items as well is no suspect."""
    own = fetched.warnings.get(position) or fetched.warnings.get(None, [])
    others = [
        {warning.site for warning in fetched.warnings.get(other, [])}
        for other in range(len(fetched.items))
        if other != position
    ]
    return [warning for warning in own if not (others and all(warning.site in sites for sites in others))]
