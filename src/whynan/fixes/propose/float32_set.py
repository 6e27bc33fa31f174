"""The smallest set of modules to keep in float32.

Promoting one operator does not cure an overflow, since the cast back overflows again. So modules are added where
each next birth appears, and then each is taken out again to see whether it is needed.
"""

from __future__ import annotations

import functools
import json
import time
from typing import Any

import torch
from torch.nn import Module

from whynan.backend import free_memory
from whynan.diagnose.diagnosis import Diagnosis
from whynan.fixes.change import Change
from whynan.fixes.phrases import Phrase, phrase
from whynan.fixes.proposals import Placed, Proposal, Situation, placed
from whynan.fixes.propose.precision import effect_of_more_range
from whynan.fixes.trials import run_trial
from whynan.replay.reproducer import Reproducer
from whynan.source.syntax import callee
from whynan.source.user_file import call_at
from whynan.support.numbers import dtype_name
from whynan.support.sites import Site
from whynan.trace import slicing

_MAX_MODULES = 24
# The share of the dtype's limit above which a module is said to have little room left.
_CROWDED = 0.5

# What the patch adds is what the trials run. A partial, unlike a closure, follows its module into a copy or a pickle.
_UNDER_AUTOCAST = """\
def in_float32(forward, *args, **kwargs):
    def wide(value):
        return value.float() if torch.is_tensor(value) and value.is_floating_point() else value

    with torch.autocast("{device}", enabled=False):
        return forward(*map(wide, args), **{{key: wide(value) for key, value in kwargs.items()}})
"""
_IN_HALF_WEIGHTS = """\
def in_float32(forward, *args, **kwargs):
    def cast(value, dtype=torch.float32):
        return value.to(dtype) if torch.is_tensor(value) and value.is_floating_point() else value

    result = forward(*map(cast, args), **{{key: cast(value) for key, value in kwargs.items()}})
    return cast(result, {dtype})
"""
_KEEP = """\


def keep_in_float32(model, *names):
    for module in map(model.get_submodule, names):
        module.forward = functools.partial(in_float32, module.float().forward)
    return model
"""
# Libraries' functions that return the model that they build.
_FACTORIES = ("from_pretrained", "from_config", "get_peft_model", "create_model", "get_model", "load_from_checkpoint")


def for_modules(situation: Situation) -> list[Proposal]:
    diagnosis = situation.diagnosis
    narrow = diagnosis.half_type
    if narrow is None or not diagnosis.can_replay_alone:
        return []
    diagnosis.capture.progress.begin("looking for the modules that need float32")
    try:
        found = Float32Search(diagnosis, narrow, situation.deadline).search()
    except Exception as error:
        if not (isinstance(error, TimeoutError) or free_memory.is_out_of_memory(error)):
            raise
        free_memory.release(error)
        return [Proposal(phrase("float32 somewhere"), phrase("search cut short"))]
    return [] if found is None else [found]


class Float32Search:
    """Looks for the modules to promote, within a deadline."""

    def __init__(self, diagnosis: Diagnosis, narrow: torch.dtype, deadline: float) -> None:
        assert diagnosis.blame.birth is not None
        self._diagnosis, self._narrow, self._deadline = diagnosis, narrow, deadline
        module = diagnosis.blame.where.module
        has_half_weights = module is not None and any(
            p.dtype == narrow for p in diagnosis.capture.names.outermost(module).parameters()
        )
        template = _IN_HALF_WEIGHTS if has_half_weights else _UNDER_AUTOCAST
        self._code = template.format(device=diagnosis.blame.birth.point.value.device.type, dtype=narrow) + _KEEP
        namespace: dict[str, Any] = {"torch": torch, "functools": functools}
        exec(compile(self._code, "<float32 modules>", "exec"), namespace)
        self._promote, self._wrapper = namespace["keep_in_float32"], namespace["in_float32"]

    def _change(self, modules: list[Module]) -> Change:
        def apply() -> None:
            for module in modules:
                if getattr(module.forward, "func", None) is not self._wrapper:
                    self._promote(module, "")

        return Change(on_modules=apply)

    def search(self) -> Proposal | None:
        modules = self._grow()
        if modules is None:
            return None
        is_minimal = True
        for module in modules[:-1]:
            rest = [other for other in modules if other is not module]
            outcome = run_trial(self._diagnosis, self._change(rest), self._deadline, forward_only=True)
            is_minimal &= outcome.outcome != "not tried"
            modules = rest if outcome.works else modules
        model = self._diagnosis.capture.names.outermost(modules[0])
        order = list(model.modules())
        modules.sort(key=lambda module: order.index(module) if module in order else len(order))
        names = [self._diagnosis.capture.names.of(module) or "" for module in modules]
        effect, remark = effect_of_more_range(self._diagnosis)
        if effect == "cures" and (crowding := self._crowding_outside(modules)):
            effect, remark = "hides", crowding
        if remark is None and is_minimal and len(names) > 1:
            remark = phrase("each needed")
        summary = phrase("float32 modules", names=_abbreviated(names))
        return Proposal(summary, remark, self._edits(modules), experiment=self._change(modules), effect=effect)

    def _edits(self, modules: list[Module]) -> Placed:
        """Around the call that built a model with all these modules in it; or that cast it, which would undo this."""
        capture = self._diagnosis.capture
        owners = [
            (owner, capture.provenance.modules.get(owner)) for owner in reversed(capture.names.family(modules[0]))
        ]
        casts: list[tuple[Module, Site | None]] = [
            (owner, notes.cast) for owner, notes in owners if notes and notes.cast
        ]
        for owner, site in casts or [(owner, notes.built) for owner, notes in owners if notes is not None]:
            names = {module: name for name, module in owner.named_modules()}
            if (found := call_at(site)) is None or not all(module in names for module in modules):
                continue
            script, call = found
            if callee(call) in (type(owner).__name__, *_FACTORIES, *(("half", "bfloat16", "to") if casts else ())):
                arguments = [script.text_of(call), *(json.dumps(names[module]) for module in modules)]
                new = script.call_text("keep_in_float32", arguments, call)
                return placed(script, *script.define(self._code), script.replace(call, new))
        return []

    def _crowding_outside(self, modules: list[Module]) -> Phrase | None:
        """Says so if the value came through a module that stays narrow, and has little room left there."""
        diagnosis, promoted = self._diagnosis, {member for module in modules for member in module.modules()}
        limit = torch.finfo(self._narrow).max
        for hop in diagnosis.upstream.trail.hops:
            module, size = hop.op.where.module, max(hop.value.high, -hop.value.low)
            is_left = hop.sought == "large" and hop.value.dtype is self._narrow and module not in promoted
            if is_left and _CROWDED * limit < size <= limit and (name := diagnosis.capture.names.of(module)):
                return phrase("crowded", name=name, share=f"{size / limit:.0%}", dtype=dtype_name(self._narrow))
        return None

    def _grow(self) -> list[Module] | None:
        modules: list[Module] = []
        culprit = self._diagnosis.blame.where.module
        while culprit is not None and len(modules) < _MAX_MODULES and time.monotonic() < self._deadline:
            # A birth inside a promoted module, or at the cast on its way out, calls for the module around it.
            family = self._diagnosis.capture.names.family(culprit)
            promoted = next((index for index, member in enumerate(family) if member in modules), None)
            chosen = family[0] if promoted is None else family[promoted + 1] if family[promoted + 1 :] else None
            if chosen is None or not self._diagnosis.capture.names.of(chosen):
                return None
            modules = [*(module for module in modules if module not in set(chosen.modules())), chosen]
            is_cured, culprit = self._next_birth(modules)
            if is_cured:
                return modules
        return None

    def _next_birth(self, modules: list[Module]) -> tuple[bool, Module | None]:
        diagnosis, change = self._diagnosis, self._change(modules)
        change.scale = 1.0
        assert diagnosis.reproduction is not None
        again = Reproducer(diagnosis.capture, change, deadline=self._deadline).run()
        if again.symptom is None:
            return all(diagnosis.reproduction.has_failed_at(site) for site, _ in again.errors), modules[-1]
        chain = slicing.find_one(again.trace, *again.symptom)
        return False, chain.links[-1].point.op.where.module if chain.end == "computed" else None


def _abbreviated(names: list[str]) -> str:
    """`block.2.wo` and `block.6.wo` as `block.{2,6}.wo`."""
    parts = [name.split(".") for name in names]
    columns = list(zip(*parts, strict=False)) if len({len(part) for part in parts}) == 1 else []
    if sum(len(set(column)) > 1 for column in columns) != 1:
        return ", ".join(names)
    return ".".join(column[0] if len(set(column)) == 1 else "{" + ",".join(column) + "}" for column in columns)
