"""Fixes that change an argument of the optimizer, of a layer or of a wrapper, where its value is set."""

from __future__ import annotations

import ast
import inspect
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from whynan.backend import optimizers
from whynan.backend.operators import CTC_LOSSES
from whynan.diagnose.diagnosis import Diagnosis
from whynan.diagnose.samples import attribution
from whynan.fixes.change import Change
from whynan.fixes.phrases import Phrase, phrase
from whynan.fixes.proposals import Placed, Proposal, Situation, changing, placed
from whynan.replay import comm_hooks
from whynan.source import expressions, syntax
from whynan.source.places import place_of
from whynan.source.settings.setting import Scalar, number_text
from whynan.source.syntax import argument, callee, is_literal
from whynan.source.user_file import UserFile, call_at, script_at
from whynan.support.sites import Site

# What Transformers' Trainer calls the settings of the optimizer that it builds. It has no others.
_TRAINER_NAMES = {"lr": "learning_rate", "eps": "adam_epsilon", "warmup_steps": "warmup_steps"}


class OptimizerCall(NamedTuple):
    """A call that sets the optimizer up."""

    script: UserFile
    call: ast.Call
    is_trainers: bool

    def keyword_for(self, name: str) -> str | None:
        return _TRAINER_NAMES.get(name) if self.is_trainers else name


def with_argument(
    situation: Situation,
    summary: Phrase,
    script: UserFile,
    call: ast.Call,
    keyword: tuple[str, int | None],
    values: tuple[Scalar, Scalar],
) -> Iterator[Proposal]:
    """`keyword` is its name and position, and `values` the present one and the new. It never overrides a setting."""
    (name, position), (present, new) = keyword, values
    given, text = (
        argument(call, name, position),
        number_text(new) if isinstance(new, float) else repr(new).replace("'", '"'),
    )
    if given is not None and is_literal(given):
        yield Proposal(summary, edits=placed(script, script.replace(given, text)))
    elif given is not None:
        settings = situation.project.settings_behind(script, given, lambda value: value == present)
        yield from (changing([(setting, new)]) for setting in settings)
    elif all(each.arg is not None for each in call.keywords):
        yield Proposal(summary, edits=placed(script, script.replace(call, script.with_keywords(call, {name: text}))))
    else:
        # With `**options` it may be given already.
        settings = situation.project.settings_called(name, lambda value: value == present)
        yield from (changing([(setting, new)]) for setting in settings)


def _or_advice(proposals: Iterator[Proposal], summary: Phrase) -> list[Proposal]:
    return list(proposals) or [Proposal(summary)]


def for_modules(situation: Situation) -> Iterator[Proposal]:
    diagnosis = situation.diagnosis
    where, provenance = diagnosis.blame.where, diagnosis.capture.provenance
    module, op = where.module, None if diagnosis.blame.birth is None else diagnosis.blame.birth.point.op
    if isinstance(module, torch.nn.CTCLoss) and op is not None and op.name in CTC_LOSSES:
        for proposal in _module_setting(situation, "zero_infinity", True):
            yield replace(proposal, effect="guards", reach="nothing", remark=phrase("adds nothing"))
    epsilon = getattr(module, "eps", None)
    if type(epsilon) is float and diagnosis.cause in ("underflow", "zero-division", "singular-gradient"):
        is_used = where.library is not None or "eps" in place_of(where.site).source
        is_half = diagnosis.half_type is torch.float16
        # Only one that is 0, or as good as 0 in the dtype. Raising any other would change the healthy steps.
        if is_used and epsilon < (torch.finfo(torch.float16).tiny if is_half else 1e-30):
            for proposal in _module_setting(situation, "eps", 1e-4 if is_half else 1e-8):
                yield replace(proposal, reach="rounding", remark=phrase("in place of", number=epsilon))
    if where.node == comm_hooks.NODE:
        hooked = (notes.hooked[0] for _, notes in provenance.modules.items() if notes.hooked is not None)
        edits = [edit for site in hooked for edit in _without_statement(site)]
        yield Proposal(phrase("no hook"), phrase("own gradients"), edits, experiment=Change(runs_comm_hook=False))


def _module_setting(situation: Situation, name: str, value: bool | float) -> Iterator[Proposal]:
    module, notes = situation.diagnosis.blame.where.module, situation.diagnosis.capture.provenance.modules
    kind, own = type(module), notes.get(module)
    site = None if own is None else own.built
    # An edit of that line reaches every module that it built.
    alike = [other for other, theirs in notes.items() if site and theirs.built == site and type(other) is kind]

    def apply() -> None:
        for each in alike or [module]:
            setattr(each, name, value)

    summary = phrase("argument", module=kind.__name__, name=name, value=value if value is True else number_text(value))
    names, built, proposals = list(inspect.signature(kind).parameters), call_at(site), iter(list[Proposal]())
    if built is not None and callee(built[1]) == kind.__name__ and name in names:
        proposals = with_argument(situation, summary, *built, (name, names.index(name)), (getattr(module, name), value))
    experiment = Change(on_modules=apply)
    return (replace(proposal, experiment=experiment) for proposal in _or_advice(proposals, summary))


def for_optimizer(situation: Situation) -> Iterator[Proposal]:
    diagnosis = situation.diagnosis
    cause, alarm = diagnosis.cause, diagnosis.capture.alarm
    if alarm.is_after_update and "eps" in alarm.optimizer.defaults and cause in ("underflow", "zero-division"):
        is_half = diagnosis.half_type is torch.float16
        value = 1e-4 if is_half else 1e-8
        experiment = _in_every_group("eps", value)
        for proposal in optimizer_keyword(situation, "eps", value):
            proposal = replace(proposal, experiment=experiment)
            yield replace(proposal, effect="hides", remark=phrase("coarse state")) if is_half else proposal
    if alarm.is_after_update and cause == "bad-state" and diagnosis.state is None and diagnosis.blame.arrived:
        # No patch, which would drop the state at every later resume too.
        afresh = Change(on_optimizer=lambda optimizer: optimizer.state.clear())
        yield Proposal(phrase("afresh"), phrase("averages lost"), experiment=afresh, effect="hides")
    rates = [r.learning_rate for r in diagnosis.details.readings if r.learning_rate and math.isfinite(r.learning_rate)]
    if alarm.optimizer is not None and optimizers.non_finite_rate(alarm.optimizer) is not None and rates:
        summary, experiment = phrase("last rate", number=rates[-1]), _in_every_group("lr", rates[-1])
        yield Proposal(summary, phrase("schedule still bad"), experiment=experiment, effect="hides")


def optimizer_calls(diagnosis: Diagnosis) -> Iterator[OptimizerCall]:
    """Its constructor first."""
    optimizer = diagnosis.optimizer
    sites = (site for seen in diagnosis.capture.optimizers if seen.optimizer is optimizer for site in seen.group_sites)
    for script, call in filter(None, map(call_at, dict.fromkeys(sites))):
        # Its class may be chosen by name.
        if callee(call) in (type(optimizer).__name__, "add_param_group") or argument(call, "lr") is not None:
            yield OptimizerCall(script, call, is_trainers=False)
        else:
            arguments = (other for other in script.calls() if _builds_training_arguments(script, other))
            yield from (OptimizerCall(script, other, is_trainers=True) for other in arguments)


def _builds_training_arguments(script: UserFile, call: ast.Call) -> bool:
    built = expressions.global_value(call.func, script.site)
    bases = built.__mro__ if isinstance(built, type) else ()
    return any(
        (base.__module__, base.__name__) == ("transformers.training_args", "TrainingArguments") for base in bases
    )


def optimizer_keyword(situation: Situation, name: str, value: Scalar) -> list[Proposal]:
    optimizer = situation.diagnosis.optimizer
    summary = phrase("in optimizer", name=name, value=number_text(value) if isinstance(value, float) else repr(value))
    for built in optimizer_calls(situation.diagnosis):
        if callee(built.call) != "add_param_group" and (keyword := built.keyword_for(name)) is not None:
            values = optimizer.defaults.get(name, 0), value
            return _or_advice(
                with_argument(situation, summary, built.script, built.call, (keyword, None), values), summary
            )
    return [Proposal(summary)]


def _without_statement(site: Site | None) -> Placed:
    """If the call there is a statement by itself."""
    found = call_at(site)
    statement = None if found is None else syntax.statements_around(found[0].site)[-1]
    is_alone = found is not None and isinstance(statement, ast.Expr) and statement.value is found[1]
    return placed(found[0], found[0].remove(statement)) if found and statement and is_alone else []


def _in_every_group(key: str, value: float) -> Change:
    def apply(optimizer: Any) -> None:
        for group in optimizer.param_groups:
            group[key] = value

    return Change(on_optimizer=apply)


def for_kernel(situation: Situation) -> Iterator[Proposal]:
    """Code that is not torch's can be mended by its author, and no trial can do that."""
    kernel, birth = situation.diagnosis.blame.kernel, situation.diagnosis.blame.birth
    if kernel is None or not kernel.memory_faults:
        return
    yield Proposal(phrase("mend kernel"), phrase("until mended"))
    name = "kernel" if birth is None else birth.point.op.label
    call = name if birth is None or birth.point.op.is_native else f"torch.ops.{name}"
    yield Proposal(phrase("check kernel", call=call), phrase("any call"))


def for_leftover_batch(situation: Situation) -> Iterator[Proposal]:
    """Not in evaluation, whose score would then leave that item out."""
    diagnosis = situation.diagnosis
    fetch = attribution.leftover_batch(diagnosis)
    script = None if fetch is None or diagnosis.capture.alarm.symptom.is_in_evaluation else script_at(fetch.notes.site)
    call = None if script is None else syntax.node_at(script.site)
    if script is None or not isinstance(call, ast.Call) or syntax.callee(call) != "DataLoader":
        return
    # A batch sampler refuses the keyword, and `**options` may hold it already.
    if {keyword.arg for keyword in call.keywords}.isdisjoint(("batch_sampler", None)):
        edit = script.replace(call, script.with_keywords(call, {"drop_last": "True"}))
        yield Proposal(phrase("drop last"), phrase("one item left"), placed(script, edit), is_at_origin=True)
