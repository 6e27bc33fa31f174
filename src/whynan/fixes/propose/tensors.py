"""Fixes that replace the values in a weight or a buffer, at the line that loaded or initialised it."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from whynan.backend.module_names import Owned
from whynan.backend.tensors import storage_of, write_quietly
from whynan.diagnose.diagnosis import Diagnosis
from whynan.diagnose.upstream import leaf_tensors
from whynan.fixes.change import Change
from whynan.fixes.phrases import phrase
from whynan.fixes.proposals import Placed, Proposal, placed
from whynan.fixes.propose import inputs
from whynan.replay.undo_mode import UndoMode
from whynan.source import syntax
from whynan.source.syntax import argument, callee
from whynan.source.user_file import call_at
from whynan.support.sites import Site


def for_state(diagnosis: Diagnosis) -> Iterator[Proposal]:
    owned, cause, arrived = diagnosis.state or _zero_weight(diagnosis), diagnosis.cause, diagnosis.blame.arrived
    if owned is not None and cause == "uninitialized" and (edits := _built_in_memory(diagnosis, owned)):
        remark = phrase("costs set-up")
        yield Proposal(phrase("not on meta"), None, "cures", remark, edits, is_at_origin=True)
    elif owned is not None and cause in ("bad-state", "uninitialized"):
        name, fill = diagnosis.capture.names.of_owned(owned), _fill_for(owned.attribute)
        edits = _cleaned_after_load(diagnosis, owned)
        others = _bad_in_same_load(diagnosis, owned) if edits else []
        change = _on_tensors([owned, *others], lambda each: each.tensor.nan_to_num(*[_fill_for(each.attribute)] * 3))
        summary = phrase("fill several" if others else "fill", fill=f"{fill:g}", name=name, others=len(others))
        yield Proposal(summary, change, "hides", phrase("stay lost"), edits)
    elif owned is not None and owned.is_parameter and diagnosis.blame.sought == "zero" and not owned.tensor.any():
        change = _on_tensors([owned], lambda each: torch.randn_like(each.tensor) * 0.02)
        write = diagnosis.capture.provenance.writes.get(owned.tensor.untyped_storage())
        summary = phrase("random start", name=diagnosis.capture.names.of_owned(owned))
        yield Proposal(summary, change, "cures", None, _random_for_zeros(write and write.site))
    elif arrived is not None and arrived.memory.held is not None and cause != "bad-state":
        yield inputs.zeros_for(diagnosis, arrived)


def _fill_for(key: str) -> float:
    """A variance of 0 would be divided by."""
    name = key.rpartition(".")[2]
    return 1.0 if "var" in name.split("_") and "log" not in name else 0.0


def _zero_weight(diagnosis: Diagnosis) -> Owned | None:
    owners = (leaf_tensors.owner_of(diagnosis.capture, hop.value) for hop in reversed(diagnosis.upstream.trail.hops))
    return next((owned for owned in owners if owned and owned.is_parameter), None)


def _on_tensors(tensors: list[Owned], values: Callable[[Owned], Tensor]) -> Change:
    def apply(undo_mode: UndoMode) -> None:
        for owned in tensors:
            undo_mode.save(owned.tensor)
            write_quietly(owned.tensor, values(owned).detach())

    return Change(before_modules=apply)


def _built_in_memory(diagnosis: Diagnosis, owned: Owned) -> Placed:
    """`to` in place of `to_empty`, so that the tensors keep what their constructors put in them."""
    notes = diagnosis.capture.provenance.modules.get(diagnosis.capture.names.outermost(owned.module))
    emptied, built = call_at(diagnosis.blame.where.site), call_at(None if notes is None else notes.built)
    if emptied is None or built is None or callee(emptied[1]) != "to_empty" or argument(emptied[1], "recurse"):
        return []
    blocks = (block for block in syntax.statements_around(built[0].site) if isinstance(block, ast.With))
    nodes = (node for top in (built[1], *(item for block in blocks for item in block.items)) for node in ast.walk(top))
    devices = [node for node in nodes if isinstance(node, ast.Constant) and node.value == "meta"]
    if not devices or not isinstance(emptied[1].func, ast.Attribute):
        return []
    on_cpu = (built[0].replace(node, built[0].text_of(node).replace("meta", "cpu")) for node in devices)
    return [*placed(built[0], *on_cpu), *placed(emptied[0], emptied[0].rename(emptied[1].func, "to"))]


def _bad_in_same_load(diagnosis: Diagnosis, owned: Owned) -> list[Owned]:
    capture = diagnosis.capture
    load, _ = leaf_tensors.load_of(capture, owned) or (None, "")
    root = capture.names.outermost(owned.module)
    others = (capture.names.owner_of(storage_of(tensor)) for tensor in (*root.parameters(), *root.buffers()))
    loads = (
        (other, leaf_tensors.load_of(capture, other)) for other in others if other and other.tensor is not owned.tensor
    )
    return [other for other, found in loads if found and found[0] is load and found[1] in found[0].bad_keys]


def _cleaned_after_load(diagnosis: Diagnosis, owned: Owned) -> Placed:
    """Every tensor that was bad in that checkpoint, and not only the one that showed."""
    load, key = leaf_tensors.load_of(diagnosis.capture, owned) or (None, "")
    found = None if load is None or key not in load.bad_keys else call_at(load.site)
    if load is None or found is None or callee(found[1]) != "load_state_dict":
        return []
    script, call = found
    assert isinstance(call.func, ast.Attribute)
    fills = {name: _fill_for(name) for name in load.bad_keys}
    module = script.text_of(call.func.value)
    lines = (f"{module}.state_dict()[{name!r}].nan_to_num_({fill}, {fill}, {fill})" for name, fill in fills.items())
    return placed(script, script.after(syntax.statements_around(script.site)[-1], "\n".join(lines)))


def _random_for_zeros(site: Site | None) -> Placed:
    if (found := call_at(site)) is None or not isinstance(found[1].func, ast.Attribute):
        return []
    script, call = found
    if callee(call) not in ("zeros_", "zero_"):
        return []
    renamed = script.text_of(call.func).removesuffix(callee(call)) + "normal_"
    return placed(script, script.replace(call, script.with_keywords(call, {"std": "0.02"}, [(call.func, renamed)])))
