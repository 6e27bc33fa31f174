"""The fix for a weight that set-up filled with zeros, at the line that did so."""

from __future__ import annotations

import ast
from collections.abc import Iterator

import torch

from whynan.backend.tensors import write_quietly
from whynan.diagnose.upstream import leaf_tensors
from whynan.fixes.change import Change
from whynan.fixes.phrases import phrase
from whynan.fixes.proposals import Placed, Proposal, Situation, placed
from whynan.replay.undo_mode import UndoMode
from whynan.source.syntax import callee
from whynan.source.user_file import call_at
from whynan.support.sites import Site


def for_zero_weight(situation: Situation) -> Iterator[Proposal]:
    diagnosis, capture = situation.diagnosis, situation.diagnosis.capture
    owners = (leaf_tensors.owner_of(capture, hop.value) for hop in reversed(diagnosis.upstream.trail.hops))
    owned = diagnosis.state or next((owned for owned in owners if owned and owned.is_parameter), None)
    if owned is None or not owned.is_parameter or diagnosis.blame.sought != "zero" or owned.tensor.any():
        return
    weight = owned.tensor
    write = capture.provenance.writes.get(weight.untyped_storage())

    def randomise(undo_mode: UndoMode) -> None:
        undo_mode.save(weight)
        write_quietly(weight, torch.randn_like(weight).detach() * 0.02)

    if edits := _random_for_zeros(write and write.site):
        summary = phrase("random start", name=capture.names.of_owned(owned))
        yield Proposal(summary, edits=edits, experiment=Change(before_modules=randomise))


def _random_for_zeros(site: Site | None) -> Placed:
    if (found := call_at(site)) is None or not isinstance(found[1].func, ast.Attribute):
        return []
    script, call = found
    if callee(call) not in ("zeros_", "zero_"):
        return []
    renamed = script.text_of(call.func).removesuffix(callee(call)) + "normal_"
    return placed(script, script.replace(call, script.with_keywords(call, {"std": "0.02"}, [(call.func, renamed)])))
