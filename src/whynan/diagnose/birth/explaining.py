"""Gather the evidence at a birth, and ask the rules."""

from __future__ import annotations

import itertools
import math

import torch

from whynan.backend.operators import CTC_LOSSES
from whynan.diagnose.birth import rules
from whynan.diagnose.birth.rules import Argument, Evidence
from whynan.diagnose.facts import Explanation, Reason
from whynan.source import expressions
from whynan.support.numbers import dtype_name
from whynan.support.trees import leaves
from whynan.trace import slicing
from whynan.trace.elements import number_at
from whynan.trace.graph import Op, Point, Trace, Value
from whynan.trace.probe import Operand, Probe
from whynan.trace.reach import born_mask
from whynan.trace.slicing import Chain, Link
from whynan.trace.trail import Lead, zero_passage

# Scalars that stand where a tensor could.
_NUMERIC_PARAMETERS = ("self", "other", "exponent")
_MASKS = ("where", "masked_fill", "index", "masked_select", "tril", "triu", "clamp", "nan_to_num", "relu", "nansum")
_PLACES_IN_ROW = 8
_ARITHMETIC = ("mul", "add", "sub", "div")


def explain_birth(point: Point) -> tuple[Explanation, Operand | None]:
    """Also gives the guilty operand, where the rule names one."""
    probe, op = Probe(point), point.op
    evidence = _evidence(probe, point)
    explanation = rules.explain(evidence)
    guilty = None
    if explanation.guilty is not None:
        parameter = list(evidence.arguments)[explanation.guilty]
        guilty = next((operand for operand in probe.operands if operand.parameter == parameter), None)
    if op.where.phase == "backward" and op.where.maker is not None:
        maker = op.where.maker
        name = maker.label if maker.is_native else maker.name
        explanation = rules.in_backward(explanation, evidence, name, _forward_operand(maker, point))
    return explanation, guilty


def _evidence(probe: Probe, point: Point) -> Evidence:
    op, dtype = point.op, point.value.dtype
    line = op.where.site if op.where.library is None else op.where.library_line
    texts = expressions.operand_names(line, op.name) if op.where.node is None else []
    arguments: dict[str, Argument] = {}
    options: dict[str, object] = {}
    for position, (name, given) in enumerate(op.named.items()):
        text = texts[position] if position < len(texts) else None
        operand = next((operand for operand in probe.operands if operand.parameter == name), None)
        scalars = leaves(given, int | float)
        if operand is not None:
            arguments[name] = _argument(operand, text, point)
        elif scalars and name in _NUMERIC_PARAMETERS:
            arguments[name] = Argument(text, float(scalars[0]), float(scalars[0]))
        else:
            options[name] = given
    if op.name == "reciprocal" and op.where.node is None:
        options["numerator"] = expressions.numerator_at(line)
    if op.name.startswith("nll_loss") and op.outputs[-1].numel == 1:
        options["total_weight"] = op.outputs[-1].high
    if op.name in CTC_LOSSES and point.value is op.outputs[0]:
        frames, labels = (_length(op.named[key], point.element[0]) for key in ("input_lengths", "target_lengths"))
        options["lengths"] = frames, labels
    limit = torch.finfo(dtype).max if point.value.is_inexact else math.inf
    true_value = probe.run(wide=True)
    bad = int(born_mask(point).sum())
    return Evidence(
        op.name, dtype_name(dtype), limit, probe.result, true_value, arguments, options, bad, point.value.numel
    )


def _length(lengths: Value | list[int], sample: int) -> int:
    return int(number_at(lengths, (sample,))) if isinstance(lengths, Value) else lengths[sample]


def _argument(operand: Operand, text: str | None, point: Point) -> Argument:
    numbers, value = operand.numbers, operand.value
    finite = numbers[numbers.isfinite()]
    low, high = (float(finite.min()), float(finite.max())) if finite.numel() else (0.0, 0.0)
    zeros = 0 if value.data is None else int((value.data == 0).sum())
    is_reduced_whole = point.op.name.endswith("_mean") and point.value.numel
    count = value.numel // point.value.numel if is_reduced_whole else numbers.numel()
    return Argument(text, low, high, count, zeros, value.numel)


def _forward_operand(maker: Op, point: Point) -> float | None:
    """What the forward operator was given at the same position, if positions correspond."""
    inputs = maker.inputs[-1:] if maker.name == "div" else maker.inputs[:1]
    if maker.traits.is_pointwise and inputs and inputs[0].size == point.value.size and inputs[0].data is not None:
        return number_at(inputs[0], point.element)
    return None


def explain_infinity(link: Link, infinity: float) -> Reason:
    """An infinity that was meant met arithmetic that has no answer for it."""
    op, probe, mask = link.point.op, Probe(link.point), born_mask(link.point)
    reason = Reason("infinite operand", op.name, link.number, int(mask.sum()), mask.numel(), (infinity,))
    numbers = tuple(float(operand.numbers.reshape(-1)[0]) for operand in probe.operands if operand.data.numel() == 1)
    if op.name in _ARITHMETIC and len(numbers) == 1 and math.isinf(other := probe.scalars.get("other", 0)):
        return reason._replace(kind="written infinity", operands=(*numbers, other))
    if op.name in _ARITHMETIC and len(numbers) == 2 and math.isfinite(probe.scalars.get("alpha", 1)):
        return reason._replace(kind="infinity meets", operands=numbers)
    if "softmax" in op.name and probe.operands and (probe.operands[0].numbers == -math.inf).all():
        return reason._replace(kind="masked row")
    return reason


def blamed_for_infinity(chain: Chain) -> Link:
    """With no NaN on the way, the operator that first changed the infinity's sign, or else the last."""
    downstream = chain.links[:-1] if chain.end == "literal" else chain.links
    changed = (link for link in reversed(downstream) if link.number != chain.number)
    return chain.nan_maker or next(changed, chain.links[0])


def mask_behind(trace: Trace, chain: Chain) -> Lead | None:
    """The element of a boolean mask that chose a written infinity.

    Several masks may cover a row between them. One that depends on the batch is the likelier culprit.
    """
    chains, link = [chain], chain.nan_maker
    if link is not None and "softmax" in link.point.op.name:
        row = Probe(link.point).operands[0]
        count = row.data.numel()
        picks = range(0, count, max(1, count // _PLACES_IN_ROW))
        chains += (slicing.find_one(trace, row.value, row.element(index)) for index in picks)
    masks = [mask for each in chains if (mask := _mask_on(trace, each)) is not None]
    of_batch = {id(seed.value.memory) for seed in trace.seeds if seed.from_loader or seed.value.dtype is not torch.bool}
    varying = (mask for mask in masks if any(id(value.memory) in of_batch for value in trace.upstream_of([mask.value])))
    from_numpy = (mask for mask in masks if any(_is_lifted(value) for value in trace.upstream_of([mask.value])))
    return next(itertools.chain(varying, from_numpy, masks), None)


def _is_lifted(value: Value) -> bool:
    """Whether it is an array that came into torch during the step, as the batch of a script with no loader does."""
    return value.numel > 1 and any(op is not None and op.name == "lift_fresh" for op, _ in value.memory.writes)


def _mask_on(trace: Trace, chain: Chain) -> Lead | None:
    for link in reversed(chain.links):
        if link.point.op.name in ("masked_fill", "where"):
            trace.load(link.point.op)
            masks = (operand for operand in Probe(link.point).operands if operand.value.dtype is torch.bool)
            return next((Lead(mask.value, mask.element(0), "value") for mask in masks), None)
    return None


def masking_op(trace: Trace, chain: Chain) -> Op | None:
    """The forward operator that hid the bad element from the loss, if backward made NaN of its zero gradient."""
    start = next((link for link in reversed(chain.links) if link.point.op.where.node and math.isnan(link.number)), None)
    if start is None or not start.point.op.traits.is_pointwise or not start.point.op.has_data:
        return None
    for operand in Probe(start.point).operands:
        if operand.data.numel() == 1 and operand.numbers == 0:
            passage = (point.op.where.maker for point in zero_passage(trace, operand.value, operand.element(0)))
            # Only the last made the zero. The others passed it on.
            for maker in list(itertools.takewhile(bool, passage))[-1:]:
                if maker is not None and maker.name in _MASKS:
                    return maker
    return None
