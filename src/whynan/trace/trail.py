"""Follow a guilty finite value upstream, element by element, to where it became what it was."""

from __future__ import annotations

import contextlib
import math
import time
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy
import torch
from torch import Tensor

from whynan.backend import atomics
from whynan.source.places import line_key
from whynan.trace.elements import comparable, number_at
from whynan.trace.graph import Element, Op, OutOfReach, Point, Trace, Value
from whynan.trace.probe import Operand, Probe, first_needed

_MAX_HOPS, _MAX_SECONDS = 400, 10.0
# Past its origin, or with nothing special about it, a value is only followed for a few more lines.
_LINES_PAST_ORIGIN = 6
# A value that one operator multiplies by this much was made large there.
_JUMP = 8.0
# Activations of this size are ordinary, so a weight has to be larger before it counts as large.
_ORDINARY_SIZE = 100
# Beside a constant of this size, where an ordinary operand came from does not matter.
_HUGE_CONSTANT = 1e12
_INDEX_PARAMETERS = {"index", "indices", "target", "targets", "offsets", "input_lengths", "target_lengths"}
_SELECTIONS = ("index", "index_select", "masked_select")
_COMPARISONS = ("lt", "le", "gt", "ge")
_INVERTING = ("reciprocal", "rsqrt")
_CANCELLING = ("std", "var", "sub", "rsub", "add", "sum", "mean")
_SATURATING = ("sigmoid", "tanh", "exp", "erf")

# What about a value is to be explained.
Sought = Literal["zero", "negative", "large", "small", "value", "shape", "bad"]
HopKind = Literal[
    "unwritten", "is", "reaches", "makes", "saturates", "turns negative", "flushed", "constant flushed",
    "filled with zeros", "becomes zero", "first all zero", "stays zero", "selects", "has shape", "cancels",
]  # fmt: skip


class Hop(NamedTuple):
    """One operator that the value passed through, and what happened to the value there."""

    op: Op
    value: Value
    # None where the value's shape is being followed.
    element: Element | None
    sought: Sought
    kind: HopKind
    # The element; or if it was flushed, what it would have been.
    number: float = 0.0
    zeros: int = 0
    shape: tuple[int, ...] = ()
    is_origin: bool = False
    # The factor by which it grew here, at the hop where it grew most.
    growth: float | None = None


class Lead(NamedTuple):
    """A value to follow upstream. Without `element`, its shape is followed."""

    value: Value
    element: Element | None
    sought: Sought

    @property
    def large_size(self) -> float:
        """The element's magnitude, if that is what is to be explained and it can be read. Otherwise 0."""
        if self.sought != "large" or self.element is None or self.value.data is None:
            return 0.0
        return abs(number_at(self.value, self.element))


class Flush(NamedTuple):
    """A number that was too small for its dtype, and rounded to zero."""

    number: float
    dtype: torch.dtype
    is_constant: bool


@dataclass(frozen=True)
class Trail:
    """The way of a finite value, nearest operator first."""

    hops: tuple[Hop, ...] = ()
    # Where it entered the replay, and what was being sought by then.
    leaf: Lead | None = None

    @property
    def flush(self) -> Flush | None:
        hop = next((hop for hop in self.hops if hop.kind in ("flushed", "constant flushed")), None)
        return hop and Flush(hop.number, hop.value.dtype, hop.kind == "constant flushed")


def follow(trace: Trace, value: Value, element: Element | None, sought: Sought) -> Trail:
    hops: list[Hop] = []
    leaf = None
    # What was found so far still stands when the values further back are gone.
    with contextlib.suppress(OutOfReach):
        if sought == "shape" or element is None:
            leaf = _follow_shape(trace, value, hops)
        else:
            leaf = _follow_element(trace, value, element, sought, hops)
    return Trail(tuple(hops), leaf)


def zero_passage(trace: Trace, value: Value, element: Element) -> list[Point]:
    """The operators through which a zero came."""
    hops = follow(trace, value, element, "zero").hops
    return [Point(hop.op, hop.value, hop.element) for hop in hops if hop.sought == "zero" and hop.element is not None]


def _follow_element(trace: Trace, value: Value, element: Element, sought: Sought, hops: list[Hop]) -> Lead | None:
    """Adds to `hops`, and returns the leaf if it gets there."""
    deadline = time.monotonic() + _MAX_SECONDS
    idle_lines: set[tuple[str, int]] = set()
    jumps: list[tuple[float, int]] = []
    start = 0.0 if value.data is None else number_at(value, element)
    try:
        while len(hops) < _MAX_HOPS and time.monotonic() < deadline:
            point = _writer(trace, value, element, sought)
            if point is None:
                return Lead(value, element, sought)
            op = trace.load(point.op)
            if sought == "value" and op.where.site is not None:
                idle_lines.add(line_key(op.where.site))
                if len(idle_lines) > _LINES_PAST_ORIGIN:
                    break
            probe = Probe(point)
            choice = None if op.traits.is_empty or op.traits.is_collective else choose(probe, sought)
            if choice is None and not (op.traits.is_empty or op.traits.is_collective):
                choice = _past_padding(probe, point) if sought == "zero" else _through_matrix_function(probe, point)
            if sought == "small" and choice is not None and _is_cancelled(probe, choice):
                choice = choice[0], choice[1], "value"
            is_passed_on = None if choice is None else choice[2] == sought or (sought, choice[2]) == ("small", "zero")
            if op.traits.is_empty:
                hops.append(Hop(op, point.value, point.element, sought, "unwritten", is_origin=True))
            elif sought == "zero":
                hops.append(_zero_hop(trace, probe, point, choice))
            else:
                hops.append(_number_hop(probe, point, sought, is_passed_on))
            if choice is None:
                break
            operand, index, following = choice
            value, element = operand.value, operand.element(index)
            if sought == following == "zero":
                value, element = _past_a_mask(point, value) or (value, element)
            is_sizeable = probe.result**2 >= abs(start) if abs(probe.result) < 1e100 else True
            if sought == following == "large" and is_sizeable and number_at(value, element):
                jumps.append((abs(probe.result / number_at(value, element)), len(hops) - 1))
            # A sum of many ones is large by their number alone.
            is_grown_here = (
                sought == following == "large"
                and abs(number_at(value, element)) <= 1 < abs(probe.result) / _ORDINARY_SIZE
            )
            sought = "value" if is_grown_here else following
    finally:
        if jumps and max(jumps)[0] >= _JUMP:
            factor, position = max(jumps)
            hops[position] = hops[position]._replace(growth=factor, is_origin=True)
    return None


def _past_padding(probe: Probe, point: Point) -> tuple[Operand, int, Sought] | None:
    """Padding adds zeros to healthy data too. If all is zero, the question is why the rest is."""
    is_padded = probe.op.name == "constant_pad_nd" and probe.operands[0].data.numel()
    return (probe.operands[0], 0, "zero") if is_padded and point.value.low == point.value.high == 0 else None


def _past_a_mask(point: Point, factor: Value) -> tuple[Value, Element] | None:
    """A mask zeroes a few elements of healthy data too. If a whole product is zero, the question is why the rest is."""
    others = [value for value in point.op.inputs if value is not factor]
    if point.op.name != "mul" or not point.value.low == point.value.high == 0 or not others:
        return None
    if factor.data is None or others[0].data is None:
        return None
    own_zeros, other_zeros = comparable(factor.data) == 0, comparable(others[0].data) == 0
    if not own_zeros.float().mean() < 0.5 < other_zeros.float().mean():
        return None
    return others[0], tuple(other_zeros.nonzero()[0].tolist())


def _through_matrix_function(probe: Probe, point: Point) -> tuple[Operand, int, Sought] | None:
    """These refuse a spoiled operand, so no experiment picks an element. An exact zero in the matrix stands out."""
    if not probe.op.name.startswith("linalg_") or not probe.operands or probe.operands[0].data.dim() < 2:
        return None
    matrices = probe.operands[0]
    size = math.prod(matrices.data.shape[-2:])
    first = size * int(
        numpy.ravel_multi_index((0, *point.element[: matrices.data.dim() - 2]), (1, *matrices.data.shape[:-2]))
    )
    zeros = (matrices.numbers.reshape(-1)[first : first + size] == 0).nonzero().flatten()
    return (matrices, first + int(zeros[0]), "zero") if len(zeros) else (matrices, first, "value")


def _is_cancelled(probe: Probe, choice: tuple[Operand, int, Sought]) -> bool:
    """Whether the result is small because ordinary operands nearly cancel."""
    smallest = abs(float(choice[0].numbers.reshape(-1)[choice[1]]))
    return probe.op.name in _CANCELLING and smallest > _JUMP * abs(probe.result)


def _writer(trace: Trace, value: Value, element: Element, sought: Sought) -> Point | None:
    """For a tensor that is zero throughout, the latest write tells more than the blank that it was written on."""
    point = trace.writer_of(value, element)
    if sought == "zero" and point is not None and not point.op.inputs[1:] and point.value.high == point.value.low == 0:
        latest, written = trace.writers_of(point.value if value.numel == 1 else value)[0]
        if latest.index > point.op.index and written.low == written.high == 0 and written.numel:
            return Point(latest, written, (0,) * len(written.size))
    return point


def choose(probe: Probe, sought: Sought) -> tuple[Operand, int, Sought] | None:
    """The input element that best accounts for the output, and what is to be sought of it."""
    op = probe.op
    operands = [
        o for o in probe.operands if o.data.numel() and (o.value.is_inexact or o.parameter not in _INDEX_PARAMETERS)
    ]
    if op.name in ("copy", "fill", "zero") or op.name.endswith("_like") or op.name.startswith("new_"):
        operands = operands[1:]
    if op.name in _COMPARISONS and len(operands) == 2 and any(map(_holds_positions, operands)):
        # Positions are the same in every step, so what they are compared with has made the mask.
        threshold = min(operands, key=_holds_positions)
        return threshold, 0, "zero" if threshold.numbers.reshape(-1)[0] == 0 else "value"
    if sought == "zero":
        for operand in sorted(operands, key=lambda o: (-float((o.numbers == 0).float().mean()), _is_weight(o.value))):
            index = _dependency(probe, operand, (operand.numbers == 0).reshape(-1).nonzero().flatten(), True)
            if index is not None and (op.traits.is_pointwise or not probe.run(wide=True)):
                return operand, index, "zero"
        sought = "value"
    if sought == "value":
        operands.sort(key=lambda o: (o.value.dtype is not torch.bool, _is_weight(o.value), -o.value.numel))
        for operand in operands:
            index = _dependency(probe, operand, torch.arange(operand.data.numel(), device=operand.data.device), True)
            if index is not None:
                return operand, index, "value"
        return None
    if sought == "negative" and op.name == "addcmul" and op.inputs[1].memory is op.inputs[2].memory:
        operands = operands[:1]  # A square is never negative.
    best: tuple[float, Operand, int, Sought] | None = None
    for operand in operands:
        following = _sought_in(probe, operand, sought)
        scores = _scores(probe, operand, following).reshape(-1)
        index = (
            _dependency(probe, operand, scores.argsort(descending=True), False) if operand.value.is_inexact else None
        )
        if index is not None:
            own = float(_scores_alone(operand, following).reshape(-1)[index])
            # An ordinary weight is never the story, whatever its size next to an ordinary activation.
            is_ordinary = _is_weight(operand.value) and following == "large" and own < _ORDINARY_SIZE
            weight = own / _ORDINARY_SIZE if is_ordinary else own
            if best is None or weight > best[0]:
                best = weight, operand, index, following
    constant = abs(probe.scalars.get("other", 0)) if op.name in ("mul", "add", "sub") else 0
    if sought == "large" and best is not None and constant > _HUGE_CONSTANT and best[0] < _ORDINARY_SIZE:
        return None  # A large constant, and an ordinary operand.
    if best is None or (sought == "negative" and best[0] <= 0):
        return choose(probe, "value") if best is not None else None
    _, operand, index, following = best
    return operand, index, "zero" if operand.numbers.reshape(-1)[index] == 0 and following == "small" else following


def _sought_in(probe: Probe, operand: Operand, sought: Sought) -> Sought:
    """A large quotient may come from a small divisor."""
    name = probe.op.name
    inverts = name in _INVERTING or (name == "div" and operand.parameter == "other")
    inverts |= name == "pow" and probe.scalars.get("exponent", 1) < 0
    if name == "exp" and sought == "small":
        return "large"  # In magnitude: the exponent is far below zero.
    if sought == "negative":
        return "large" if name in ("sub", "rsub", "neg") and (name != "sub" or operand.parameter == "other") else sought
    return ("small" if sought == "large" else "large") if inverts else sought


def _scores_alone(operand: Operand, sought: Sought) -> Tensor:
    numbers = operand.numbers.float() if operand.data.element_size() < 8 else operand.numbers
    numbers = numbers.nan_to_num(0, 0, 0)
    return {"large": numbers.abs, "small": lambda: 1 / numbers.abs(), "negative": numbers.neg}[sought]()


def _scores(probe: Probe, operand: Operand, sought: Sought) -> Tensor:
    """In a matrix product an element counts by what it is multiplied with."""
    scores = _scores_alone(operand, sought)
    partners = [o for o in probe.operands if o is not operand and o.data.numel() == operand.data.numel() > 1]
    if probe.op.name.endswith("mm") and sought == "large" and partners:
        return scores.reshape(-1) * _scores_alone(partners[-1], sought).reshape(-1)
    return scores


def _holds_positions(operand: Operand) -> bool:
    data = operand.value.data
    if data is None or data.numel() < 2 or data.numel() != max(data.shape):
        return False
    return bool((comparable(data).reshape(-1).diff() == 1).all())


def _is_weight(value: Value) -> bool:
    """A parameter, or a cast of one."""
    memory = value.memory
    first = memory.writes[0][0] if memory.writes else None
    if not memory.is_leaf and first is not None and first.name == "to_copy" and first.inputs:
        memory = first.inputs[0].memory
    return memory.is_leaf and memory.held is None


def _dependency(probe: Probe, operand: Operand, order: Tensor, own_position_first: bool) -> int | None:
    """The first element in `order` that the output depends on, found by spoiling elements until it changes."""
    data, baseline = operand.data, probe.run()
    spoiled = torch.nan if operand.value.is_inexact else ~data if data.dtype is torch.bool else data + 1
    is_racy = operand.value.is_inexact and atomics.adds_in_any_order(probe.op.name, data.device)

    def changes(mask: Tensor) -> bool:
        result = probe.run({operand: torch.where(mask, spoiled, data)})
        if is_racy:
            return result is not None and math.isnan(result)  # The last bits change from run to run anyway.
        return result is not None and baseline is not None and repr(result + 0.0) != repr(baseline + 0.0)

    if baseline is not None and math.isnan(baseline):
        return int(order[0]) if len(order) else None
    return first_needed(operand, probe.likely_first(operand, order) if own_position_first else order, changes)


def _number_hop(probe: Probe, point: Point, sought: Sought, is_passed_on: bool | None) -> Hop:
    """`is_passed_on` says whether an operand had the sought property too, and is None if no operand matters."""
    op, result = point.op, probe.result
    hop = Hop(op, point.value, point.element, sought, "reaches" if sought == "large" else "is", result)
    may_saturate = abs(result) == 1 and op.name in _SATURATING and point.value.is_inexact
    if may_saturate and probe.run(wide=True) not in (None, result):
        return hop._replace(kind="saturates", is_origin=True)
    if sought == "small" and is_passed_on is False and op.name in _CANCELLING and abs(result) > 0:
        return hop._replace(kind="cancels", is_origin=True)
    if sought == "large" and is_passed_on is None:
        return hop._replace(kind="makes", is_origin=True)
    return hop._replace(kind="turns negative", is_origin=True) if sought == "negative" and not is_passed_on else hop


def _zero_hop(trace: Trace, probe: Probe, point: Point, choice: tuple[Operand, int, Sought] | None) -> Hop:
    op, value = point.op, point.value
    assert value.data is not None
    zeros = int((comparable(value.data) == 0).sum())
    is_all = zeros == value.numel > 1
    hop = Hop(op, value, point.element, "zero", "becomes zero", zeros=zeros, is_origin=True)
    exact = probe.run(wide=True) if value.is_inexact and not op.traits.is_random else None
    exact = exact or _lost_constant(probe, value)
    if exact and abs(exact) < torch.finfo(value.dtype).tiny:
        return hop._replace(kind="constant flushed" if exact in probe.scalars.values() else "flushed", number=exact)
    if choice is None or choice[2] != "zero":
        return hop._replace(kind="filled with zeros") if choice is None and is_all else hop
    if is_all and _is_first_all_zero(trace, choice[0].value):
        return hop._replace(kind="first all zero")
    return hop._replace(kind="stays zero", is_origin=False)


def _lost_constant(probe: Probe, value: Value) -> float | None:
    """A constant too small for the dtype is lost as the tensor is made."""
    return probe.scalars.get("fill_value") or probe.scalars.get("s") if value.is_inexact else None


def _is_first_all_zero(trace: Trace, value: Value) -> bool:
    if value.data is None or value.numel < 2 or comparable(value.data).any():
        return False
    writers = trace.writers_of(value)
    if writers:
        # One of several tensors that were joined was all zeros before that, so the origin lies further back.
        return any((written.low or written.high) and op.name not in ("cat", "stack") for op, written in writers[:1])
    whole = value.memory.held[1].data if value.memory.held is not None else None
    return whole is not None and bool(comparable(whole).any())


def _follow_shape(trace: Trace, value: Value, hops: list[Hop]) -> Lead | None:
    """Why so few elements: through the selections that left them, and then the mask or index that chose."""
    for _ in range(_MAX_HOPS):
        writers = trace.writers_of(value)
        if not writers:
            return Lead(value, None, "shape")
        op, written = writers[0]
        is_selection = op.name in _SELECTIONS and len(op.inputs) > 1
        empty = (operand for operand in op.inputs if operand.numel == 0)
        # A layer's bias may be its first operand, but says nothing of how many rows it was given.
        first = min(op.inputs, key=_is_weight, default=None)
        source = op.inputs[-1] if is_selection else next(empty, first)
        shrinks = source is None or (source.numel > written.numel and len(source.size) <= len(written.size))
        hop = Hop(op, written, None, "shape", "selects" if is_selection else "has shape")
        if source is None:
            hops.append(hop._replace(shape=value.size))
            break
        hops.append(hop._replace(shape=written.size, is_origin=is_selection or shrinks))
        if is_selection and source.dtype is torch.bool and source.numel and written.numel == 0:
            trace.load(op)
            return _follow_element(trace, source, (0,) * len(source.size), "zero", hops)
        value = source
    return None
