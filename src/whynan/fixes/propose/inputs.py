"""Zeros for the bad values in an input, at the line where it enters the program."""

from __future__ import annotations

import ast
import re

from whynan.backend.tensors import storage_of
from whynan.capture.batches import BatchPart
from whynan.capture.tape import Held
from whynan.diagnose.diagnosis import Diagnosis
from whynan.diagnose.upstream import leaf_tensors
from whynan.fixes.change import Change
from whynan.fixes.phrases import phrase
from whynan.fixes.proposals import Placed, Proposal, placed
from whynan.source import syntax, variables
from whynan.source.scopes import value_or_itself
from whynan.source.syntax import callee, mentions_of
from whynan.source.user_file import UserFile, call_at, script_at
from whynan.trace.graph import Value, batch_part

_CLEANED, _CLEAN = "nan_to_num(0, 0, 0)", "nan_to_num_(0, 0, 0)"
# Calls that give a tensor, whatever they are given.
_MAKERS = ("tensor", "as_tensor", "from_numpy", "Tensor", "FloatTensor")


def zeros_for(diagnosis: Diagnosis, arrived: Value) -> Proposal:
    assert arrived.memory.held is not None
    bad, part = arrived.memory.held[0], batch_part(arrived)
    change = Change(on_input=lambda tensor, held: tensor.nan_to_num(0, 0, 0) if _are_alike(held, bad) else tensor)
    edits = _cleaned_where_made(diagnosis, arrived) if part is None else _cleaned_in_loop(part)
    summary = phrase("zeros in input") if part is None else phrase("zeros in field", name=part.name)
    return Proposal(summary, change, "hides", phrase("zeros as data"), edits)


def _are_alike(held: Held, bad: Held) -> bool:
    """Whether the edit that cleans one cleans the other: the same memory, field of a loader, or line of origin."""
    if isinstance(held.source, BatchPart) and isinstance(bad.source, BatchPart):
        return held.source.fetch.notes is bad.source.fetch.notes and held.source.name == bad.source.name
    if storage_of(held.fetch()) is storage_of(bad.fetch()):
        return True
    return held.source == bad.source and (bad.source is not None or held.first_use == bad.first_use)


def _cleaned_where_made(diagnosis: Diagnosis, arrived: Value) -> Placed:
    """At the call that made it or, if set-up went on to write to it, before the loop that cuts batches from it."""
    storage = arrived.memory.storage()
    write = diagnosis.capture.provenance.writes.get(storage)
    held = diagnosis.capture.alarm.tape.held.values()
    script = script_at(next((each.first_use for each in held if storage_of(each.fetch()) is storage), None))
    use = None if script is None else syntax.node_at(script.site)
    whole = use.value if isinstance(use, ast.Subscript) else None
    if write is not None:
        return [] if write.step or script is None else _cleaned_before_loop(script, whole)
    site = leaf_tensors.made_at(diagnosis.capture, arrived)
    if site is None and script is not None and whole is not None:
        # No tape sees `from_numpy`, but the source shows it.
        site = syntax.site_in_file(script.site, value_or_itself(script.site, whole))
    if (found := call_at(site)) is None or callee(found[1]) not in _MAKERS or _may_be_refilled(*found):
        return []
    script, call = found
    return placed(script, script.replace(call, f"{script.text_of(call)}.{_CLEANED}"))


def _cleaned_before_loop(script: UserFile, whole: ast.expr | None) -> Placed:
    inside = set(ast.walk(variables.scope_of(script)))
    around = syntax.statements_around(script.site)
    loop = next((node for node in around if isinstance(node, ast.For | ast.While) and node in inside), None)
    if loop is None or not isinstance(whole, ast.Name) or variables.is_changed(whole.id, [loop]):
        return []
    return placed(script, script.before(loop, f"{whole.id}.{_CLEAN}"))


def _may_be_refilled(script: UserFile, call: ast.Call) -> bool:
    """Whether it shares the memory of an array that is used again. A cleaned copy would miss what is written there."""
    array = call.args[0] if call.args and callee(call) in ("from_numpy", "as_tensor") else None
    while isinstance(array, ast.Subscript):
        array = array.value
    if not isinstance(array, ast.Name | ast.Attribute):
        return False
    read = {node for other in script.calls() if callee(other) in (*_MAKERS, "len") for node in ast.walk(other)}
    others = (function for function in script.functions() if call not in ast.walk(function))
    at_any_time = {node for function in others for node in ast.walk(function)}
    uses = mentions_of(array, script.tree)
    return any(node not in read and (node.lineno > call.lineno or node in at_any_time) for node in uses)


def _cleaned_in_loop(part: BatchPart) -> Placed:
    """As the first statement of the loop that takes the batch."""
    script = script_at(part.fetch.site)
    loop = None if script is None else syntax.statements_around(script.site)[-1]
    if script is None or not isinstance(loop, ast.For):
        return []
    target, path = loop.target, part.name.removeprefix("batch")
    wrappers = [callee(node) for node in ast.walk(loop.iter) if isinstance(node, ast.Call)]
    if "enumerate" in wrappers and isinstance(target, ast.Tuple):
        target = target.elts[-1]
    while (
        isinstance(target, ast.Tuple) and (index := re.match(r"\[(\d+)\]", path)) and int(index[1]) < len(target.elts)
    ):
        target, path = target.elts[int(index[1])], path[index.end() :]
    if not isinstance(target, ast.Name) or "zip" in wrappers:
        return []
    return placed(script, script.before(loop.body[0], f"{target.id}{path}.{_CLEAN}"))
