"""Walk back from the symptom, one element at a time, to where the bad value was born.

At each operator the question is an experiment: with its non-finite inputs made finite, is this element still bad?
If so it was born here. If not, the input element that it needs is found by bisection and followed. An infinity that
was written on purpose is never blamed; the operator that made NaN of it is.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from torch import Tensor

from whynan.backend.tensors import same_bits
from whynan.trace import reach
from whynan.trace.elements import comparable, number_at, worst_element
from whynan.trace.graph import Element, Op, Point, Trace, Value
from whynan.trace.probe import FINITE_FILL, Operand, Probe, first_needed
from whynan.trace.reach import Taint

# Any two finite values would do. Two, because one might happen to be a singularity of the operator.
_FILLS = (FINITE_FILL, 2.0)
# Bounds on the search: each branch or source that is tried runs every operator on its way again.
_OTHER_BRANCHES = 8
_EARLIER_SOURCES = 3

# "leaf" was bad before the replay. "empty" was never written. "unseen" was changed by something that is no operator.
ChainEnd = Literal["computed", "literal", "leaf", "empty", "collective", "unseen"]


class _Cause(NamedTuple):
    """A bad element that an operator read."""

    value: Value
    element: Element
    number: float

    @classmethod
    def at(cls, value: Value, element: Element) -> _Cause:
        return cls(value, element, number_at(value, element))


# The links so far, and the element to follow from there.
_Branch = tuple[list["Link"], _Cause]


class Link(NamedTuple):
    """One operator that the bad value passed through, and the number that it gave."""

    point: Point
    number: float
    # The same element as the next operator downstream read it.
    seen: Value


@dataclass
class Chain:
    """From the symptom to the source."""

    links: list[Link] = field(default_factory=list)
    end: ChainEnd = "leaf"
    leaf: tuple[Value, Element] | None = None
    number: float = math.nan
    # An earlier birth that may reach the symptom too, where memory did not allow the check.
    unchecked_source: Op | None = None
    # The faulty kernels on the way, which would have made a NaN even if they had not been handed one.
    later_failures: tuple[Op, ...] = ()

    @property
    def nan_maker(self) -> Link | None:
        """The operator that turned the source's infinity into NaN."""
        if math.isnan(self.number):
            return None
        return next((link for link in reversed(self.links) if math.isnan(link.number)), None)


def follow(trace: Trace, value: Value, element: Element) -> Chain:
    """The chain to the earliest computed source that reaches `value`, or failing that to the first source found."""
    chain = find_one(trace, value, element)
    found_at = (
        chain.nan_maker if _ends_at_written_infinity(chain) else chain.links[-1] if chain.end == "computed" else None
    )
    if found_at is None:
        return chain
    ops = reach.bad_ancestors(trace, value)
    earlier = [op for op in ops if op.index < found_at.point.op.index and reach.is_computed_source(trace, op)]
    for source in earlier[:_EARLIER_SOURCES]:
        if not all(op.has_data for op in ops if op.index >= source.index):
            chain.unchecked_source = source
            break
        taint = reach.taint_from(source, ops, value)
        if (
            taint is not None
            and value.data is not None
            and (start := worst_element(value.data, taint[id(value)])) is not None
        ):
            better = find_one(trace, value, start, taint)
            if better.end == "computed" and better.links[-1].point.op.index < found_at.point.op.index:
                return better
    return chain


def find_one(trace: Trace, value: Value, element: Element, taint: Taint | None = None) -> Chain:
    """The chain to any computed source, through tainted elements only if `taint` is given."""
    branches: list[_Branch] = [([], _Cause.at(value, element))]
    first = None
    for _ in range(_OTHER_BRANCHES):
        chain = _descend(trace, branches, taint)
        if not _ends_at_written_infinity(chain):
            return chain
        first = first or chain
        if not branches:
            break
    assert first is not None
    return first


def _ends_at_written_infinity(chain: Chain) -> bool:
    return chain.end in ("literal", "leaf") and math.isinf(chain.number)


def _descend(trace: Trace, branches: list[_Branch], taint: Taint | None) -> Chain:
    links, (value, element, number) = branches.pop()
    while True:
        point = trace.writer_of(value, element) or _round_trip_source(trace, value, element)
        if point is None:
            return Chain(links, "leaf", (value, element), number)
        op = trace.load(point.op)
        links = [*links, Link(point, number, value)]
        if op.traits.is_empty:
            return Chain(links, "empty", None, number)
        if not point.value.was_bad and point.value.dtype == value.dtype:
            return Chain(links, "unseen", None, number)
        if op.name == "lift_fresh":
            return Chain(links, "literal" if math.isinf(number) else "leaf", (point.value, point.element), number)
        causes = _causes(trace, point, number, taint)
        if isinstance(causes, str):
            op.pinned = True
            if causes == "literal" and math.isnan(number) and op.name in ("fill", "masked_fill") and op.traits.written:
                # What `x[index] = nan` has become in newer releases of torch. Older ones make a tensor of the number.
                return Chain(links, "leaf", (point.value, point.element), number)
            return Chain(links, causes, None, _literal_behind(point, number) if causes == "literal" else number)
        op.pinned |= math.isnan(number) and not math.isnan(causes[0].number)
        branches += [(links, cause) for cause in reversed(causes[1:])]
        value, element, number = causes[0]


def _literal_behind(point: Point, number: float) -> float:
    """In `mask * -inf` the literal is an infinity, and the NaN is this operator's own doing."""
    literals = [scalar for scalar in Probe(point).scalars.values() if not math.isfinite(scalar)]
    return literals[0] if math.isnan(number) and not any(map(math.isnan, literals)) else number


def _causes(trace: Trace, point: Point, number: float, taint: Taint | None) -> list[_Cause] | ChainEnd:
    """The bad input elements that this one needs, likeliest first. If there are none, why the chain ends."""
    op = point.op
    if op.traits.is_collective:
        sent = [(v, e) for v in reversed(op.inputs) if trace.writers_of(v) and (e := _bad_in(trace, v)) is not None]
        return [_Cause.at(*sent[0])] if sent else "collective"
    probe = Probe(point)
    masks = {operand: ~operand.numbers.isfinite() for operand in probe.operands if operand.value.is_inexact}
    masks = {operand: mask for operand, mask in masks.items() if mask.any()}
    has_bad_scalar = not all(map(math.isfinite, probe.scalars.values()))
    if not masks and not has_bad_scalar:
        return "computed"

    def run(kept: dict[Operand, Tensor], fill: float = _FILLS[0], finite_scalars: bool = True) -> float:
        """The element, with every bad input element made finite except those in `kept`."""
        filled = {o: o.data.masked_fill(mask & ~kept[o] if o in kept else mask, fill) for o, mask in masks.items()}
        result = probe.run(filled, finite_scalars)
        return 0.0 if result is None else result

    # If a NaN came in and the operator is singular here too, the NaN is the earlier birth.
    carries_nan = op.traits.is_pointwise and any(operand.numbers.isnan().any() for operand in masks)
    refilled = [run({}, fill) for fill in _FILLS]
    # So it is for a sum that overflows by itself, but is NaN only because of an operand.
    is_nan_handed_on = math.isnan(number) and not op.traits.is_pointwise and all(map(math.isinf, refilled))
    if not any(map(math.isfinite, refilled)) and not is_nan_handed_on:
        if not carries_nan:
            return "computed"
        operand = next(operand for operand in masks if operand.numbers.isnan().any())
        return [_Cause(operand.value, operand.element(0), math.nan)]

    found: dict[bool, list[_Cause]] = {True: [], False: []}
    for operand in masks:
        for kind in _kinds_in(operand, taint):
            # What gives the very same result is a better suspect than what gives any bad one.
            is_same = _alike(run({operand: kind}), number)
            order = probe.likely_first(operand, kind.reshape(-1).nonzero().flatten())
            test = (lambda x: _alike(x, number)) if is_same else (lambda x: not math.isfinite(x))
            index = first_needed(operand, order, lambda mask, o=operand, t=test: t(run({o: mask})))  # type: ignore[misc]
            if index is not None:
                bad = float(operand.numbers.reshape(-1)[index])
                found[is_same].append(_Cause(operand.value, operand.element(index), bad))
    if suspects := found[True] + found[False]:
        return [cause for cause in suspects if math.isnan(cause.number)] or suspects
    if has_bad_scalar and not math.isfinite(run({}, finite_scalars=False)):
        return "literal"
    # Only several together do it, or the operator will not run on altered operands.
    together = [_Cause.at(o.value, o.element(int(mask.reshape(-1).nonzero()[0]))) for o, mask in masks.items()]
    return sorted(together, key=lambda cause: not math.isnan(cause.number)) or "computed"


def _bad_in(trace: Trace, value: Value) -> Element | None:
    """A bad element that an operator computed. An output buffer may hold anything before it is filled."""
    element = None if value.data is None else worst_element(value.data)
    writer = None if element is None else trace.writer_of(value, element)
    return None if writer is None or writer.op.traits.is_empty else element


def _kinds_in(operand: Operand, taint: Taint | None) -> list[Tensor]:
    """Masks of its NaNs, its infinities and its negative infinities, where it has any."""
    numbers = operand.numbers
    if taint is not None and id(operand.value) not in taint:
        return []
    allowed = True if taint is None else operand.part_of(taint[id(operand.value)])
    kinds = (mask & allowed for mask in (numbers.isnan(), numbers == math.inf, numbers == -math.inf))
    return [mask for mask in kinds if mask.any()]


def _alike(first: float, second: float) -> bool:
    return math.isnan(first) if math.isnan(second) else math.isinf(first)


def _round_trip_source(trace: Trace, value: Value, element: Element) -> Point | None:
    """An earlier output with the very same bad contents: the value went out through NumPy or an attribute, and back."""
    held = value.memory.held
    if value.data is None or held is None or held[0].source is not None or comparable(value.data).isfinite().all():
        return None
    for op in reversed(trace.ops[: value.time]):
        for output in op.outputs:
            is_candidate = output.was_bad and output.size == value.size and output.data is not None
            if is_candidate and output.memory is not value.memory and same_bits(output.data, value.data):  # type: ignore[arg-type]
                return Point(op, output, element)
    return None
