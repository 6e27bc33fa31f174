"""Fixes for updates that went wrong. One step cannot try them, so only `whynan fix --check` can."""

from __future__ import annotations

import ast
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

import torch

from whynan.diagnose.diagnosis import Diagnosis
from whynan.diagnose.history.onsets import RECENT_UPDATES
from whynan.fixes.phrases import joined, phrase
from whynan.fixes.proposals import Placed, Proposal, Situation, changing, placed
from whynan.fixes.propose.settings import optimizer_calls, optimizer_keyword, without_statement
from whynan.fixes.rewrites import filled
from whynan.source import syntax
from whynan.source.settings.setting import Scalar, Setting
from whynan.source.syntax import argument, callee
from whynan.source.user_file import UserFile, call_at, script_at
from whynan.support.sites import Site

# torch's default for Adam and its kin, whose updates have about the size of the rate whatever the gradient.
_ADAPTIVE_RATE = 1e-3
_WARM_UP_STEPS = 100
_MOST_SOURCES = 3
# In the keywords by which a trainer is told to resume.
_RESUMING = ("resume", "ckpt_path")


def for_updates(situation: Situation) -> Iterator[Proposal]:
    diagnosis = situation.diagnosis
    is_grown = diagnosis.upstream.ends_at_trained_weight or diagnosis.capture.alarm.weights == "moved"
    if diagnosis.onset is not None or diagnosis.cause == "divergence" or (diagnosis.cause == "overflow" and is_grown):
        for proposal in _proposals(situation):
            remark = joined(phrase("earlier steps"), proposal.remark) if proposal.edits or proposal.arguments else None
            yield replace(proposal, remark=remark or proposal.remark, is_at_origin=True)


def _proposals(situation: Situation) -> Iterator[Proposal]:
    diagnosis = situation.diagnosis
    alarm, onset = diagnosis.capture.alarm, diagnosis.onset
    rates = [r.learning_rate for r in diagnosis.details.readings if r.learning_rate and math.isfinite(r.learning_rate)]
    if rates and min(rates) < 0:
        yield Proposal(phrase("negative rate", number=min(rates)), phrase("climbs"))
        return
    restored, kind = diagnosis.capture.provenance.optimizer_loads.get(diagnosis.optimizer), onset and onset.kind
    if restored is not None and (kind == "restored state" or alarm.step - restored.step <= RECENT_UPDATES):
        if edits := without_statement(restored.site):
            yield Proposal(phrase("without state"), phrase("just restored"), edits)
            return
        if _loads_state(restored.site):
            yield Proposal(phrase("without state"), phrase("just restored"))
    if isinstance(alarm.optimizer, torch.optim.LBFGS) and alarm.optimizer.defaults["line_search_fn"] is None:
        yield from optimizer_keyword(situation, "line_search_fn", "strong_wolfe")
        return
    if kind == "lost state":
        yield Proposal(phrase("load state"))
    if kind == "second moment" and getattr(diagnosis.optimizer, "defaults", {}).get("amsgrad") is False:
        yield from (
            replace(each, remark=phrase("never decays")) for each in optimizer_keyword(situation, "amsgrad", True)
        )
    is_cold_start = kind in ("lost state", "new optimizer")
    is_other_optimizer = onset is not None and diagnosis.optimizer is not alarm.updater
    lower_rates = _lower_rates(situation, onset.rate if onset and is_other_optimizer else max(rates, default=None))
    yield from (*_warm_up(situation), *lower_rates) if is_cold_start else (*lower_rates, *_warm_up(situation))
    if diagnosis.capture.provenance.clipping_site is None:
        yield from list(_own_clipping(situation)) or [Proposal(phrase("clip"), edits=_clipped(diagnosis))]


def _loads_state(site: Site | None) -> bool:
    """A framework may load an optimizer's own state back into it, as Accelerate does to move it."""
    found = call_at(site)
    return found is not None and (
        "load" in callee(found[1]) or any(word in ast.unparse(found[1]) for word in _RESUMING)
    )


def _step_statement(diagnosis: Diagnosis) -> tuple[UserFile, ast.stmt, str] | None:
    """The script's own `optimizer.step()`, with its name for the optimizer."""
    alarm = diagnosis.capture.alarm
    site = (diagnosis.onset and diagnosis.onset.update_site) or alarm.site
    found = call_at(site) if alarm.optimizer is not None and alarm.scale is None else None
    if found is None or callee(found[1]) != "step" or not isinstance(found[1].func, ast.Attribute) or found[1].args:
        return None
    script, statement = found[0], syntax.statements_around(found[0].site)[-1]
    if not (isinstance(statement, ast.Expr) and statement.value is found[1] and script.has_own_lines(statement)):
        return None
    return script, statement, script.text_of(found[1].func.value)


def _own_clipping(situation: Situation) -> Iterator[Proposal]:
    """The program may have a switch for it."""
    for script in situation.project.scripts:
        tests = (
            (node for node in ast.walk(script.tree) if isinstance(node, ast.If)) if "clip_grad" in script.text else ()
        )
        for test in tests:
            calls = (node.value for node in test.body if isinstance(node, ast.Expr | ast.Assign))
            if any("clip_grad" in callee(call) for call in calls):
                for setting in situation.project.settings_behind(script, test.test, lambda value: not value):
                    proposal = changing([(setting, True if setting.value is False else 1.0)])
                    yield replace(proposal, summary=phrase("own clipping", change=proposal.summary))


def _clipped(diagnosis: Diagnosis) -> Placed:
    if (found := _step_statement(diagnosis)) is None:
        return []
    script, statement, name = found
    weights = f'[p for group in {name}.param_groups for p in group["params"]]'
    clip = script.spelled("torch.nn.utils.clip_grad_norm_")
    return placed(script, script.before(statement, f"{clip}({weights}, 1.0)"))


def _warm_up(situation: Situation) -> Iterator[Proposal]:
    """It helps at the start of an optimizer's work only, and it would fight with a schedule of the script's own."""
    diagnosis, capture = situation.diagnosis, situation.diagnosis.capture
    first, summary = next(optimizer_calls(diagnosis), None), phrase("warm up", steps=_WARM_UP_STEPS)
    is_young = any(s.optimizer is diagnosis.optimizer and s.steps < _WARM_UP_STEPS for s in capture.optimizers)
    if first is None or not is_young:
        return
    if first.is_trainers:
        if not any(keyword.arg and "warmup" in keyword.arg for keyword in first.call.keywords):
            proposals = optimizer_keyword(situation, "warmup_steps", _WARM_UP_STEPS)
            yield from (replace(proposal, summary=summary) for proposal in proposals)
        return
    step = _step_statement(diagnosis)
    if step is None or capture.provenance.schedulers.get(diagnosis.optimizer) is not None:
        return
    script, (stepping, statement, name) = first.script, step
    built = syntax.statements_around(script.site)[-1]
    is_at_hand = stepping.site[0] is script.site[0] or script.site[0].co_name == "<module>"
    is_free = "warm_up" not in script.text and script.name == stepping.name
    is_named = isinstance(built, ast.Assign) and script.text_of(built.targets[0]) == name
    if is_at_hand and is_free and is_named and script.has_own_lines(built):
        schedule = f"{script.spelled('torch.optim.lr_scheduler.LinearLR')}({name}, 0.01, total_iters={_WARM_UP_STEPS})"
        edits = script.after(built, f"warm_up = {schedule}"), script.after(statement, "warm_up.step()")
        yield Proposal(summary, edits=placed(script, *edits))


def _lower_rates(situation: Situation, rate: float | None) -> Iterator[Proposal]:
    is_adaptive = "eps" in getattr(situation.diagnosis.optimizer, "defaults", ())
    first = max(10.0, rate / _ADAPTIVE_RATE) if rate is not None and is_adaptive else 10.0
    proposals = [proposal for divisor in (first, 10 * first) for proposal in _rate_divided(situation, divisor)]
    for proposal in proposals:
        yield replace(proposal, summary=phrase("lower rate by", change=proposal.summary))
    if not proposals:
        yield Proposal(phrase("lower rate") if rate is None else phrase("lower rate than", number=rate))


def _rate_divided(situation: Situation, divisor: float) -> Iterator[Proposal]:
    """Every group's rate. Where several settings could be the source, there is a proposal for each."""
    rates = list(_rates_in_source(situation.diagnosis))
    sources = [_sources_of_rate(situation, script, rate) for script, rate in rates]
    if sources and all(sources):
        for choice in itertools.islice(itertools.product(*sources), _MOST_SOURCES):
            yield changing([(setting, float(setting.value or 0) / divisor) for setting in choice])
    elif rates and not any(_is_set_elsewhere(situation, script, rate) for script, rate in rates):
        edits = [
            (script, script.replace(rate, filled(script, f"{{0}} / {divisor:.3g}", rate))) for script, rate in rates
        ]
        yield Proposal(phrase("set literal", new=edits[0][1].new, old=edits[0][1].old), edits=edits)


def _is_set_elsewhere(situation: Situation, script: UserFile, rate: ast.expr) -> bool:
    return isinstance(rate, ast.Starred) or situation.project.is_read_from_elsewhere(script, rate)


def _sources_of_rate(situation: Situation, script: UserFile, rate: ast.expr) -> list[Setting]:
    """Those with the very value that is in use; or else, for a rate that is computed, its fractional factors."""
    optimizer = situation.diagnosis.optimizer
    tables = [] if optimizer is None else [optimizer.defaults, *optimizer.param_groups]
    keys = ("lr", "max_lr", "initial_lr")
    in_use = {table[key] for table in tables for key in keys if isinstance(table.get(key), int | float)}

    def is_in_use(value: Scalar) -> bool:
        return type(value) in (int, float) and value in in_use

    def is_factor(value: Scalar) -> bool:
        return isinstance(value, float) and value > 0

    project = situation.project
    if isinstance(rate, ast.Starred):
        return project.settings_called("max_lr", is_in_use) or project.settings_called("lr", is_in_use)
    return project.settings_behind(script, rate, is_in_use) or project.settings_behind(script, rate, is_factor)


def _rates_in_source(diagnosis: Diagnosis) -> Iterator[tuple[UserFile, ast.expr]]:
    """A starred expression stands for `**options`, in which the rate has its keyword's name."""
    for built in optimizer_calls(diagnosis):
        script, call = built.script, built.call
        groups = (node for node in ast.walk(call) if isinstance(node, ast.Dict))
        pairs = (pair for group in groups for pair in zip(group.keys, group.values, strict=True))
        rates = [value for key, value in pairs if getattr(key, "value", None) == "lr"]
        rates += filter(None, [argument(call, "learning_rate") if built.is_trainers else argument(call, "lr", 1)])
        # A cyclic schedule overrides the optimizer's own rate.
        peaks = list(filter(None, (argument(other, "max_lr") for other in script.calls())))
        options = [ast.Starred(keyword.value) for keyword in call.keywords if keyword.arg is None]
        yield from ((script, rate) for rate in peaks or rates or options[:1])
    if diagnosis.capture.counts_passes:
        # An update written by hand, such as `weight -= rate * weight.grad`.
        for script in filter(None, [script_at(diagnosis.capture.alarm.site)]):
            steps = (node.value for node in ast.walk(script.tree) if isinstance(node, ast.AugAssign))
            for step in steps:
                if isinstance(step, ast.BinOp) and isinstance(step.op, ast.Mult) and "grad" in ast.unparse(step.right):
                    yield script, step.left
