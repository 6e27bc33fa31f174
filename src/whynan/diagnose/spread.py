"""What happened downstream of the birth: the path to the symptom, the term of the loss, peaks and pattern."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import replace

import torch

from whynan.arrays import pattern
from whynan.diagnose.diagnosis import Diagnosis
from whynan.diagnose.facts import Passage
from whynan.diagnose.upstream import leaf_tensors
from whynan.records import Pattern, Peak, Place
from whynan.source import expressions, syntax
from whynan.source.places import line_key, place_of
from whynan.trace.axes import Axes
from whynan.trace.graph import Op, Trace, Value, batch_part
from whynan.trace.probe import Probe
from whynan.trace.slicing import Link

_PASSAGES, _PEAKS = 6, 200
# Below this a float16 value is taken for a mask, such as `finfo.min`, and not for an activation.
_MASK_LEVEL = -6e4


def path_to_symptom(diagnosis: Diagnosis) -> tuple[Passage, ...]:
    """One operator for each line: the first two, where the value turned to NaN, and the last three."""
    blame, links = diagnosis.blame, [] if diagnosis.chain is None else diagnosis.chain.links
    if blame.birth in links:
        links = links[: links.index(blame.birth)]
    by_line: dict[tuple[tuple[str, int], bool], Passage] = {}
    previous, birth_line = (
        blame.number,
        blame.where.site and line_key(blame.where.library_line or blame.where.site),
    )
    source = None if blame.birth is None else blame.birth.point.op
    for link in reversed(links):
        op, before, source = link.point.op, source, link.point.op
        if _sums_gradients(op, before):
            continue
        turns_nan = previous is not None and math.isnan(link.number) and not math.isnan(previous)
        previous = link.number
        if op.where.site is not None:
            key = line_key(op.where.library_line or op.where.site), op.where.node is not None
            if turns_nan or not (key in by_line or key[0] == birth_line):
                by_line[key] = Passage(op, link.number, turns_nan)
    lines = list(by_line.values())
    turning = [passage for passage in lines[2:-3] if passage.turns_nan]
    return tuple(lines if len(lines) <= _PASSAGES else [*lines[:2], *turning[:1], *lines[-3:]])


def _sums_gradients(op: Op, source: Op | None) -> bool:
    """Autograd adds up a tensor's gradients under whichever node gave the latest, and that may be a healthy term."""
    is_from_elsewhere = source is not None and source.where.maker is not op.where.maker
    return op.where.node is not None and op.name == "add" and is_from_elsewhere


def loss_term(trace: Trace, birth: Link | None) -> tuple[Op, int] | None:
    """The first sum of two scalars that the birth reaches on one side only, and which side."""
    start = None if birth is None else birth.point.op.where.maker or birth.point.op
    if start is None or start.is_native or start.index >= len(trace.ops) or trace.ops[start.index] is not start:
        return None
    reached = {start.index}
    for op in trace.ops[start.index + 1 :]:
        sides = [any(writer.index in reached for writer, _ in trace.writers_of(value)) for value in op.inputs]
        if not any(sides) or op.where.phase not in ("forward", "setup"):
            continue
        reached.add(op.index)
        is_sum = op.name in ("add", "sub") and len(sides) == 2 and all(value.size == () for value in op.inputs)
        call = expressions.call_at(op.where.site) if is_sum and op.where.library is None else None
        if call is not None and call.name == op.name:
            return None if all(sides) else (op, sides.index(True))
    return None


def term_place(term: tuple[Op, int] | None) -> Place | None:
    site = None if term is None else term[0].where.site
    call = expressions.call_at(site)
    if term is None or site is None or call is None:
        return None
    node = call.operands[term[1]]
    place = dataclasses.replace(place_of(site), expression=syntax.text_of(site, node))
    column = place.source.find(place.expression, place.column)
    return place if column < 0 else dataclasses.replace(place, column=column, end_column=column + len(place.expression))


def peaks(diagnosis: Diagnosis) -> tuple[Peak, ...]:
    """In forward order, up to the birth: what comes after it is no longer the model's own doing."""
    birth, limit = diagnosis.blame.birth, torch.finfo(torch.float16).max
    overflow = birth.point if birth is not None and diagnosis.cause in ("overflow", "divergence") else None
    found: dict[int, Peak] = {}
    for op in diagnosis.trace.ops[: None if birth is None else birth.point.op.index + 1]:
        module = op.where.module
        for value in op.outputs if module is not None and op.where.node is None and not op.traits.is_empty else ():
            largest = max(value.high, -value.low if value.low > _MASK_LEVEL else 0)
            is_birth = overflow is not None and value is overflow.value
            has_failed = birth is not None and value is birth.point.value
            if value.dtype is not torch.float16 or (_is_cast_of_weight(op) and not has_failed):
                continue
            if has_failed and value.data is not None:
                largest = float(value.data.float().nan_to_num(0, 0, 0).abs().max())
            elif not math.isfinite(largest):
                continue
            if overflow is not None and is_birth:
                exact = Probe(overflow).run(wide=True)
                largest = abs(exact) if exact is not None and math.isfinite(exact) else limit
            name = diagnosis.capture.names.of(module) or ""
            first = Peak(module=name, module_type=type(module).__name__, dtype="float16", largest=0.0, limit=limit)
            peak = found.get(id(module), first)
            found[id(module)] = replace(
                peak,
                largest=max(peak.largest, largest),
                overflowed=peak.overflowed or is_birth,
                failed=peak.failed or has_failed,
            )
    return tuple(found.values())[-_PEAKS:]


def _is_cast_of_weight(op: Op) -> bool:
    memory = op.inputs[0].memory if op.name == "to_copy" and op.inputs else None
    return memory is not None and memory.is_leaf and memory.held is None


def pattern_of(diagnosis: Diagnosis, axes: Axes | None) -> Pattern | None:
    """Where the bad elements lie in the tensor that first had any."""
    first_bad, original = diagnosis.first_bad, diagnosis.blame.original_mask
    if first_bad is None:
        return None if original is None else pattern.describe(original.cpu().numpy(), None)
    value, mask = first_bad
    label = None if axes is None else axes.label_of(value)
    axis = label.axis if label is not None and label.ids.tolist() == list(range(label.group.size)) else None
    if label is not None and label.group.size == 1 and value.size[:1] == (1,):
        axis = 0
    if label is not None and diagnosis.culprits is not None and label.group.size != diagnosis.culprits.batch.size:
        axis = None  # Its rows are parts of samples, such as a graph's nodes.
    first = tuple(mask.nonzero()[0].tolist()) if mask.any() else ()
    return replace(pattern.describe(mask.cpu().numpy(), axis), tensor=_name_of(diagnosis, value), first=first)


def _name_of(diagnosis: Diagnosis, value: Value) -> str:
    """A field of the batch, a parameter, or else the operator whose result it is."""
    if (part := batch_part(value)) is not None:
        return part.name
    if (owned := leaf_tensors.owner_of(diagnosis.capture, value)) is not None:
        return diagnosis.capture.names.of_owned(owned)
    return next((f"{op.name}(...)" for op, _ in diagnosis.trace.writers_of(value)), "")
