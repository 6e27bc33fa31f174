"""Fixes that change an argument of the optimizer, of a layer or of a wrapper, at the line that gave it."""

from __future__ import annotations

import ast
import inspect
import math
from collections.abc import Iterator
from typing import Any

import torch

from whynan.backend import optimizers
from whynan.backend.operators import CTC_LOSSES
from whynan.diagnose.diagnosis import Diagnosis
from whynan.fixes.change import Change
from whynan.fixes.phrases import Phrase, phrase
from whynan.fixes.proposals import Placed, Proposal, placed
from whynan.records import Edit, FixEffect
from whynan.replay import comm_hooks
from whynan.source import syntax
from whynan.source.places import place_of
from whynan.source.syntax import argument, callee
from whynan.source.user_file import UserFile, call_at
from whynan.support.sites import Site

# What Transformers' Trainer calls the settings of the optimizer that it builds.
_TRAINER_NAMES = {"lr": "learning_rate", "eps": "adam_epsilon"}


def for_modules(diagnosis: Diagnosis) -> Iterator[Proposal]:
    where, provenance = diagnosis.blame.where, diagnosis.capture.provenance
    module, op = where.module, None if diagnosis.blame.birth is None else diagnosis.blame.birth.point.op
    if isinstance(module, torch.nn.CTCLoss) and op is not None and op.name in CTC_LOSSES:
        yield _module_setting(diagnosis, "zero_infinity", True, "hides", phrase("adds nothing"))
    epsilon = getattr(module, "eps", None)
    if type(epsilon) is float and diagnosis.cause in ("underflow", "zero-division", "singular-gradient"):
        is_used = where.library is not None or "eps" in place_of(where.site).source
        if is_used and epsilon < (larger := 1e-4 if diagnosis.half_type is torch.float16 else 1e-6):
            yield _module_setting(diagnosis, "eps", larger, "cures", phrase("in place of", number=epsilon))
    if where.node == comm_hooks.NODE:
        hooked = (notes.hooked[0] for _, notes in provenance.modules.items() if notes.hooked is not None)
        edits = [edit for site in hooked for edit in without_statement(site)]
        yield Proposal(phrase("no hook"), Change(runs_comm_hook=False), "cures", phrase("own gradients"), edits)


def _module_setting(
    diagnosis: Diagnosis, name: str, value: object, effect: FixEffect, remark: Phrase | None
) -> Proposal:
    module = diagnosis.blame.where.module
    edits: Placed = []
    kind, notes = type(module).__name__, diagnosis.capture.provenance.modules.get(module)
    if notes is not None and (built := call_at(notes.built)) is not None and callee(built[1]) == kind:
        script, call = built
        names = list(inspect.signature(type(module)).parameters)
        edits = (
            placed(script, _with_argument(script, call, name, names.index(name), written(value)))
            if name in names
            else []
        )
    change = Change(on_modules=lambda: setattr(module, name, value))
    summary = phrase("argument", module=kind, name=name, value=written(value))
    return Proposal(summary, change, effect, remark, edits)


def for_optimizer(diagnosis: Diagnosis) -> Iterator[Proposal]:
    cause, alarm = diagnosis.cause, diagnosis.capture.alarm
    if alarm.is_after_update and "eps" in alarm.optimizer.defaults and cause in ("underflow", "zero-division"):
        is_half = diagnosis.half_type is torch.float16
        value, remark = (1e-4, phrase("coarse state")) if is_half else (1e-8, None)
        summary, edits = (
            phrase("in optimizer", name="eps", value=written(value)),
            optimizer_keyword(diagnosis, "eps", written(value)),
        )
        yield _in_every_group(summary, "eps", value, "hides" if is_half else "cures", remark, edits)
    restored = diagnosis.capture.provenance.optimizer_loads.get(alarm.optimizer)
    afresh = [] if restored is None else without_statement(restored.site)
    if alarm.is_after_update and cause == "bad-state" and diagnosis.state is None and diagnosis.blame.arrived:
        change = Change(on_optimizer=lambda optimizer: optimizer.state.clear())
        yield Proposal(
            phrase("afresh"),
            change,
            "cures",
            phrase("averages lost"),
            afresh,
        )
    rates = [r.learning_rate for r in diagnosis.details.readings if r.learning_rate and math.isfinite(r.learning_rate)]
    if alarm.optimizer is not None and optimizers.non_finite_rate(alarm.optimizer) is not None and rates:
        summary = phrase("last rate", number=rates[-1])
        yield _in_every_group(summary, "lr", rates[-1], "hides", phrase("schedule still bad"))


def optimizer_calls(diagnosis: Diagnosis) -> Iterator[tuple[UserFile, ast.Call, dict[str, str]]]:
    """The calls that set the optimizer up, its constructor first, each with its own names for the settings."""
    optimizer = diagnosis.optimizer
    sites = (site for seen in diagnosis.capture.optimizers if seen.optimizer is optimizer for site in seen.group_sites)
    for script, call in filter(None, map(call_at, dict.fromkeys(sites))):
        if callee(call) in (type(optimizer).__name__, "add_param_group"):
            yield script, call, {}
        else:
            configs = (other for other in script.calls() if argument(other, _TRAINER_NAMES["lr"]) is not None)
            yield from ((script, config, _TRAINER_NAMES) for config in configs)


def optimizer_keyword(diagnosis: Diagnosis, name: str, value: str) -> Placed:
    for script, call, names in optimizer_calls(diagnosis):
        if callee(call) != "add_param_group":
            return placed(script, _with_argument(script, call, names.get(name, name), None, value))
    return []


def _with_argument(script: UserFile, call: ast.Call, name: str, position: int | None, value: str) -> Edit:
    old = argument(call, name, position)
    return script.replace(
        call, script.with_keywords(call, {name: value}) if old is None else script.with_parts(call, [(old, value)])
    )


def without_statement(site: Site | None) -> Placed:
    """If the call there is a statement by itself."""
    found = call_at(site)
    statement = None if found is None else syntax.statements_around(found[0].site)[-1]
    is_alone = found is not None and isinstance(statement, ast.Expr) and statement.value is found[1]
    return placed(found[0], found[0].remove(statement)) if found and statement and is_alone else []


def _in_every_group(
    summary: Phrase, key: str, value: float, effect: FixEffect, remark: Phrase | None, edits: Placed = ()
) -> Proposal:
    def apply(optimizer: Any) -> None:
        for group in optimizer.param_groups:
            group[key] = value

    return Proposal(summary, Change(on_optimizer=apply), effect, remark, edits)


def written(value: object) -> str:
    """As people write a small number: 1e-4, and not 0.0001 or 1e-04."""
    if not isinstance(value, float):
        return repr(value)
    mantissa, exponent = f"{value:.2e}".split("e")
    return f"{float(mantissa):g}e{int(exponent)}" if value < 0.01 else f"{value:.3g}"


def for_kernel(diagnosis: Diagnosis) -> Iterator[Proposal]:
    """Code that is not torch's can be mended by its author, and no trial can do that."""
    kernel = diagnosis.blame.kernel
    if kernel is None or not kernel.memory_faults:
        return
    yield Proposal(
        phrase("mend kernel"),
        None,
        remark=phrase("until mended"),
    )
    name = "kernel" if diagnosis.blame.birth is None else diagnosis.blame.birth.point.op.label
    call = name if diagnosis.blame.birth is None or diagnosis.blame.birth.point.op.is_native else f"torch.ops.{name}"
    yield Proposal(phrase("check kernel", call=call), None, remark=phrase("any call"))
