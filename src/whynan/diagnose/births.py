"""Decide what to blame, from where the slice ended."""

from __future__ import annotations

import math
import os

import torch

from whynan import kernels
from whynan.diagnose import explaining, expressions, origins, slicing, trail
from whynan.diagnose.finding import Finding
from whynan.diagnose.probe import Operand, Probe, comparable, operands_of, worst_element
from whynan.diagnose.refetch import Refetched
from whynan.diagnose.rules import Explanation
from whynan.diagnose.slicing import Chain, Link
from whynan.figures import number, places
from whynan.replay.trace import Element, Point, Trace, Value
from whynan.torch_compat import version_of
from whynan.watcher import optimizers
from whynan.watcher.batches import BatchPart
from whynan.watcher.provenance import Load, NumpyWarning
from whynan.watcher.snapshots import parameters_of

_NUMPY_DOMAINS = ("log", "sqrt", "power", "arccos", "arcsin", "arctanh")
_MOVES = {"copy", "to_copy", "clone", "cat", "stack", "index", "index_put", "index_select", "repeat", "constant_pad_nd"}


def is_meant(finding: Finding, chain: Chain) -> bool:
    """Whether the value was put there on purpose, and no arithmetic has gone wrong on it."""
    if chain.end == "empty":
        return all(link.point.op.name in _MOVES for link in chain.links[:-1])
    if chain.nan_maker is not None:
        return False
    if chain.end == "literal":
        return math.isinf(chain.number) or all(link.point.op.name in _MOVES for link in chain.links[:-1])
    if chain.end != "leaf" or chain.leaf is None:
        return False
    if chain.links and chain.links[-1].point.op.name == "lift_fresh" and chain.leaf[0].numel == 1:
        return all(link.point.op.name in (*_MOVES, "fill") for link in chain.links[:-1])
    return math.isinf(chain.number) and origins.batch_part(chain.leaf[0]) is None


def blame(finding: Finding, trace: Trace, chain: Chain) -> None:
    finding.number = chain.number
    last = chain.links[-1] if chain.links else None
    if chain.leaf is not None and chain.end == "leaf":
        _blame_leaf(finding, trace, chain, *chain.leaf)
        return
    assert last is not None
    if chain.end == "computed":
        _blame_operator(finding, trace, last)
    elif chain.end == "literal" and (function := _torch_function_behind(chain)) is not None:
        detail = f"`{function}` has no value for this input, and returns NaN to say so."
        _blame_link(finding, chain.links[-2], Explanation("domain", f"outside the domain of {function}", detail))
    elif chain.end == "literal" and math.isnan(chain.number):
        _blame_python_number(finding, last)
    elif chain.end == "literal":
        finding.add_stop(last.point.op.where.site, f"writes {number(chain.number)}", "origin", last.point.op)
        _blame_infinity(finding, chain)
    elif chain.end == "empty":
        detail = (
            f"`{last.point.op.name}` does not write its memory, which held {number(chain.number)} when it was read."
        )
        _blame_link(finding, last, Explanation("uninitialized", "memory that was never written", detail))
    elif chain.end == "collective":
        _blame_link(finding, last, Explanation("unknown", "from another rank", "The value arrived in a collective."))
        finding.unseen.append("The birth is on another rank.")
    else:
        detail = "This tensor was finite when it was made. Something that is no torch operator wrote to it afterwards."
        _blame_link(finding, last, Explanation("unknown", "a write from outside torch", detail))


def _torch_function_behind(chain: Chain) -> str | None:
    """Some of torch's functions, such as `logdet`, pick a NaN of their own with `where`."""
    ops = [link.point.op for link in chain.links[-2:]]
    is_picked = [op.name for op in ops] == ["where", "scalar_tensor"] and ops[0].where.site == ops[1].where.site
    call = expressions.call_at(ops[0].where.site) if is_picked and math.isnan(chain.number) else None
    return call.name if call is not None and call.name != "where" and hasattr(torch, call.name) else None


def _blame_link(finding: Finding, link: Link, explanation: Explanation) -> None:
    finding.birth, finding.where, finding.explanation = link, link.point.op.where, explanation


def _blame_operator(finding: Finding, trace: Trace, link: Link) -> None:
    point, op = link.point, link.point.op
    explanation, guilty = explaining.explain_birth(trace, point)
    args, kwargs = operands_of(op)
    if op.is_native:
        finding.kernel = kernels.judge_native(op.function, args, kwargs)
    else:
        output = next(index for index, value in enumerate(op.outputs) if value is point.value)
        finding.kernel = kernels.judge_operator(op.function, args, kwargs, output, point.element)
    if finding.kernel.verdict == "kernel":
        _blame_link(finding, link, kernel_explanation(op.label, finding))
        return
    _blame_link(finding, link, explanation)
    with finding.optional("The trail"):
        _follow_upstream(finding, trace, point, guilty)


def _follow_upstream(finding: Finding, trace: Trace, point: Point, guilty: Operand | None) -> None:
    op, sought = point.op, finding.explanation.sought
    if guilty is not None and (guilty.data.numel() == 1 or sought == "shape" or not guilty.value.is_inexact):
        element = None if sought == "shape" else guilty.element(0)
        element = point.element if op.name == "ctc_loss" and len(point.element) == 1 else element
        finding.trail = trail.follow(trace, guilty.value, element, sought)
    elif (choice := trail.choose(Probe(point), sought)) is not None:
        finding.trail = trail.follow(trace, choice[0].value, choice[0].element(choice[1]), choice[2])
    _refine_by_trail(finding)
    origins.describe_trail(finding, finding.trail)


def kernel_explanation(label: str, finding: Finding) -> Explanation:
    assert finding.kernel is not None
    faults = "".join(f" It {fault}." for fault in finding.kernel.memory_faults if fault not in finding.kernel.reason)
    return Explanation("kernel", f"a fault in {label}", finding.kernel.reason + faults)


def _refine_by_trail(finding: Finding) -> None:
    """What the operator did is plain by now. Why its operand was like that can change the name for it."""
    explanation, found = finding.explanation, finding.trail
    if found.flushed is not None and explanation.sought == "zero":
        lost, dtype, is_constant = found.flushed
        if explanation.cause in ("zero-division", "domain") or is_constant:
            detail = f"{explanation.detail} It would be {number(lost)}, which rounds to 0 in {dtype}."
            finding.explanation = explanation._replace(cause="underflow", detail=detail)
    is_garbage = bool(found.hops) and found.hops[-1].op.traits.is_empty and found.hops[-1].sought != "value"
    blank = found.leaf and found.leaf[2] != "value" and origins.unwritten_site(finding, found.leaf[0])
    if is_garbage or (blank and blank.unwritten):
        detail = f"{explanation.detail} The value comes from memory that was never written."
        finding.explanation = explanation._replace(cause="uninitialized", detail=detail)


def _blame_infinity(finding: Finding, chain: Chain) -> None:
    link = explaining.blamed_for_infinity(chain)
    if link is None:
        link = chain.links[-1]
    finding.trace.load(link.point.op)
    finding.number = link.number
    _blame_link(finding, link, explaining.explain_infinity(link, chain.number))


def _blame_python_number(finding: Finding, link: Link) -> None:
    """A NaN that came into torch as a plain number, such as a learning rate."""
    op, optimizer = link.point.op, finding.alarm.optimizer
    is_rate = op.where.phase == "optimizer" and optimizer is not None and optimizers.has_non_finite_setting(optimizer)
    subject = "The learning rate" if is_rate else f"A number given to `{op.name}`"
    if not _blame_numpy(finding, origins.new_numpy_warnings(finding, op.where.step), op.where.phase, subject):
        cause = "bad-state" if is_rate else "bad-input"
        _blame_link(
            finding, link, Explanation(cause, f"{subject[0].lower()}{subject[1:]} is NaN", f"{subject} is NaN.")
        )
        finding.unseen.append("Where that number was computed: it is outside torch.")


def _blame_numpy(
    finding: Finding, warnings: list[NumpyWarning], phase: str, subject: str, step: int | None = None
) -> bool:
    if not warnings or warnings[0].site is None:
        return False
    first = warnings[0]
    text, function = first.text, first.text.split()[-1]
    if "overflow" in text:
        cause = "overflow"
    elif function.startswith(_NUMPY_DOMAINS):
        cause = "domain"
    elif "empty" in text or "freedom" in text:
        cause = "empty-reduction"
    else:
        cause = "zero-division" if function.endswith("divide") or function == "reciprocal" else "bad-input"
    detail = (
        f'{subject} was already {number(finding.number or math.nan)} when it reached torch. NumPy warned "{text}" here'
    )
    detail += "." if step is not None else ", for the first time in the run, just before."
    finding.blame_line(
        first.site, phase, first.step if step is None else step, Explanation(cause, f"NumPy: {text}", detail)
    )
    return True


def _blame_leaf(finding: Finding, trace: Trace, chain: Chain, value: Value, element: Element) -> None:
    """The value was bad before the replay began."""
    part = origins.batch_part(value)
    owned = finding.names.owner_of(value.memory.storage()) if value.memory.is_leaf else None
    reader = chain.links[-1] if chain.links else None
    is_mask = chain.number == -math.inf and (owned is None or not owned.is_parameter or chain.nan_maker is not None)
    if part is not None and _blame_dataset(finding, value, element, part):
        return
    unwritten = origins.unwritten_site(finding, value)
    if is_mask and reader is not None and unwritten is None:
        origins.describe_leaf(finding, value, element, "value")
        _blame_infinity(finding, chain)
        return
    assert value.data is not None
    bad = f"{number(chain.number)}{places(int((~comparable(value.data).isfinite()).sum()), value.numel)}"
    step = finding.alarm.step if reader is None else reader.point.op.where.step
    finding.state, finding.arrived = owned, value
    if unwritten is not None:
        subject = "This tensor" if owned is None else f"`{finding.names.of_owned(owned)}`"
        detail = f"{subject} was made with `empty`, and holds {bad}. "
        detail += "Nothing was seen to write it." if unwritten.unwritten else "Only a part of it was seen written."
        finding.blame_line(
            unwritten.site,
            "setup" if not unwritten.step else "forward",
            unwritten.step,
            Explanation("uninitialized", "memory that was never written", detail),
        )
    elif part is not None:
        explanation = Explanation("bad-input", "the batch arrived bad", f"`{part.name}` already holds {bad}.")
        finding.blame_line(part.fetch.site, "data", step, explanation)
    elif owned is not None or _optimizer_state_key(finding, value) is not None:
        _blame_state(finding, value, reader, bad, step)
    elif (stored := origins.file_holding(finding, value)) is not None:
        detail = f"`{os.path.basename(stored[0].path)}`{stored[1]} holds {bad}."
        finding.blame_line(stored[0].site, "data", step, Explanation("bad-input", "a file holds it", detail))
    elif not _blame_numpy(finding, origins.new_numpy_warnings(finding, step), "data", "The input"):
        held = value.memory.held
        entered = None if held is None else origins.made_at(held[0]) or held[0].first_use
        site = entered or (None if reader is None else reader.point.op.where.site)
        explanation = Explanation("bad-input", "the input arrived bad", f"A tensor used here already holds {bad}.")
        finding.blame_line(site or finding.alarm.site, "data", step, explanation)
        finding.unseen.append("How that value was made: it comes from outside torch, or from before this step.")


def _optimizer_state_key(finding: Finding, value: Value) -> str | None:
    optimizer = finding.alarm.optimizer
    for parameter in [] if optimizer is None else parameters_of(optimizer):
        for key, tensor in optimizers.state_tensors(optimizer, parameter):
            if tensor.untyped_storage() is value.memory.storage():
                return f"state{key} of {finding.names.of_tensor(parameter) or 'a parameter'}"
    return None


def _blame_state(finding: Finding, value: Value, reader: Link | None, bad: str, step: int) -> None:
    assert value.data is not None
    owned = finding.state
    if owned is None:
        name, load = (
            _optimizer_state_key(finding, value),
            finding.watcher.provenance.optimizer_loads.get(finding.alarm.optimizer),
        )
        key = load.bad_keys[0] if load is not None and load.bad_keys else None
    else:
        name = finding.names.of_owned(owned)
        load, key = origins.load_that_spoiled(finding, owned)
    explanation = Explanation("bad-state", f"{name} was already bad", f"`{name}` holds {bad} before it is used.")
    if load is not None and key is not None:
        _blame_checkpoint(finding, load, key, explanation)
        return
    if reader is None:
        finding.blame_line(finding.alarm.site, "optimizer", step, explanation)
    else:
        finding.where, finding.explanation = reader.point.op.where, explanation
    origins.describe_leaf(finding, value, worst_element(value.data), "bad")
    if owned is not None and owned.is_parameter and not owned.tensor.is_inference() and not version_of(owned.tensor):
        finding.notes.append("No operator has written to it since it was made, so it was made from values like these.")
    else:
        finding.unseen.append("When it went bad: that was before this step. `whynan rerun` looks further back.")


def _blame_checkpoint(finding: Finding, load: Load, key: str, explanation: Explanation) -> None:
    source = "the state that was loaded here" if load.file is None else f"`{os.path.basename(load.file.path)}`"
    others = f" So are {len(load.bad_keys) - 1} more of its keys." if len(load.bad_keys) > 1 else ""
    detail = f"{explanation.detail} It was so in {source}, under the key `{key}`.{others}"
    finding.blame_line(load.site, "forward" if load.step else "setup", load.step, explanation._replace(detail=detail))
    if load.file is not None:
        finding.add_stop(load.file.site, f"reads `{os.path.basename(load.file.path)}`", "origin")


def _blame_dataset(finding: Finding, value: Value, element: Element, part: BatchPart) -> bool:
    """Look for the birth in the code that made the batch. False if it is not there."""
    entered = origins.enter_dataset(finding, value, element, part)
    if entered is None:
        is_stream = part.fetch.indices is None
        why = "its items have no index to fetch again" if is_stream else "a second fetch did not give the same batch"
        finding.unseen.append(f"Inside the Dataset: {why}.")
        return False
    again, field, inside = entered
    chain = slicing.follow(again.trace, field, inside)
    step = next(
        (link.point.op.where.step for link in (finding.chain.links if finding.chain else [])[-1:]), part.fetch.step
    )
    if chain.end in ("computed", "empty") and chain.links[-1].point.op.where.site is not None:
        finding.arrived = value
        blame(finding, again.trace, chain)
        finding.where = finding.where._replace(step=step)
        finding.notes.append(f"It reached the model in `{part.name}`.")
        return True
    position = origins.position_in(part, field, inside)
    finding.arrived = value
    if chain.end == "leaf" and _blame_numpy(finding, _warnings_for(again, position), "data", f"`{part.name}`", step):
        return True
    finding.arrived = None
    origins.describe_item(finding, again, chain, position)
    return False


def _warnings_for(again: Refetched, position: int | None) -> list[NumpyWarning]:
    """A line that warns for the healthy items as well is no suspect."""
    own = again.warnings.get(position) or again.warnings.get(None, [])
    others = [
        {warning.site for warning in again.warnings.get(other, [])}
        for other in range(len(again.items))
        if other != position
    ]
    rare = [warning for warning in own if not (others and all(warning.site in sites for sites in others))]
    return rare
