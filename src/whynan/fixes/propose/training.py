"""Fixes for updates that went wrong. One step cannot try them, so only `whynan fix --check` can."""

from __future__ import annotations

import ast
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch

from whynan.diagnose.diagnosis import Diagnosis
from whynan.diagnose.facts import Onset
from whynan.diagnose.history.onsets import RECENT_UPDATES
from whynan.fixes.phrases import joined, phrase
from whynan.fixes.proposals import Placed, Proposal, Situation, changing, placed
from whynan.fixes.propose import upstream
from whynan.fixes.propose.settings import optimizer_calls, optimizer_keyword
from whynan.source import scopes, syntax
from whynan.source.places import place_of
from whynan.source.settings.setting import Scalar, Setting
from whynan.source.syntax import argument, callee
from whynan.source.user_file import UserFile, call_at, script_at

# torch's default for Adam and its kin, whose updates have about the size of the rate whatever the gradient.
_ADAPTIVE_RATE = 1e-3
_WARM_UP_STEPS = 100
_MOST_SOURCES = 3
_INVERTED_DECAYS = (2, 4, 5, 10, 100)


def for_updates(situation: Situation) -> Iterator[Proposal]:
    diagnosis = situation.diagnosis
    is_grown = diagnosis.upstream.ends_at_trained_weight or diagnosis.capture.alarm.weights == "moved"
    if diagnosis.onset is not None or (diagnosis.cause == "overflow" and is_grown):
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
    if onset is not None and onset.is_from_rounding:
        return
    if onset is not None and onset.is_from_write:
        place = place_of(onset.site)
        yield Proposal(phrase("mend write", file=place.file, line=place.line))
        return
    if onset is not None and onset.kind == "weight decay":
        place = place_of(onset.site)
        yield Proposal(phrase("lower decay", number=onset.number, file=place.file, line=place.line))
        return
    restored, kind = diagnosis.capture.provenance.optimizer_loads.get(diagnosis.optimizer), onset and onset.kind
    is_recent = restored is not None and (kind == "restored state" or alarm.step - restored.step <= RECENT_UPDATES)
    if restored is not None and is_recent:
        # Advice, since a patch would drop the state at every later resume too.
        yield Proposal(phrase("without state"), phrase("just restored"))
        if kind == "restored state":
            return
    if isinstance(alarm.optimizer, torch.optim.LBFGS) and alarm.optimizer.defaults["line_search_fn"] is None:
        yield from optimizer_keyword(situation, "line_search_fn", "strong_wolfe")
        return
    if onset is not None and kind == "schedule" and (mends := list(_for_growing_schedule(situation, onset))):
        # From a lower rate it would grow just as far, only later.
        yield from mends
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


def _for_growing_schedule(situation: Situation, onset: Onset) -> Iterator[Proposal]:
    """Where a setting is the factor by which the rate grows. 10 is easily written for 0.1, but 999 may be 0.999."""

    def is_factor(value: Scalar) -> bool:
        return isinstance(value, int | float) and math.isclose(value, onset.factor, rel_tol=1e-5)

    named = (sighting.setting for sighting in situation.diagnosis.details.settings)
    settings = [setting for setting in named if setting is not None and is_factor(setting.value)]
    if not settings and (built := call_at(onset.schedule)) is not None:
        # The number may stand in the call itself, with no name for a report to show.
        script, call = built
        given = argument(call, "gamma", 2 if callee(call).endswith("StepLR") else 1)
        settings = [] if given is None else list(situation.project.settings_behind(script, given, is_factor))
    for setting in settings:
        if isinstance(setting.value, int | float) and setting.value in _INVERTED_DECAYS:
            proposal = changing([(setting, 1 / setting.value)])
            yield replace(proposal, summary=phrase("decay", change=proposal.summary))
        elif setting.key:
            yield upstream.other_value_for(setting, phrase("multiplies rate", number=onset.factor))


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
        tests = (node for node in script.nodes if isinstance(node, ast.If)) if "clip_grad" in script.text else ()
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
    built = next(optimizer_calls(diagnosis), None)
    given = built.call.args[0] if built is not None and built.call.args else None
    if built is not None and isinstance(given, ast.Call) and callee(given) == "parameters":
        # The script's own words, if their names are at hand there too.
        weights = script.text_of(given) if built.script.site[0] is script.site[0] else weights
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
    if (
        step is None
        or capture.provenance.schedulers.get(diagnosis.optimizer) is not None
        or any(_assigned_rates(situation))
    ):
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
    diagnosis = situation.diagnosis
    is_adaptive = "eps" in getattr(diagnosis.optimizer, "defaults", ())
    first = max(10.0, rate / _ADAPTIVE_RATE) if rate is not None and is_adaptive else 10.0
    sources = _sources_of_rate(situation)[:_MOST_SOURCES]
    for divisor in (first, 10 * first):
        for settings in sources:
            proposal = changing([(setting, float(setting.value or 0) / divisor) for setting in settings])
            yield replace(proposal, summary=phrase("lower rate by", change=proposal.summary))
    if not sources:
        # A schedule may have gone far beyond the rate at which the trouble began.
        rate = (diagnosis.onset and diagnosis.onset.rate) or rate
        summary = phrase("lower rate") if rate is None else phrase("lower rate than", number=rate)
        yield Proposal(summary, phrase("source not found"))


def _sources_of_rate(situation: Situation) -> list[list[Setting]]:
    """Each entry is the settings to lower together. Where several could be the source, there is an entry for each."""
    project, rates = situation.project, _first_rates(situation.diagnosis)
    expressions = list(_rates_in_source(situation))

    def behind(fits: Callable[[Scalar], bool]) -> list[Setting]:
        found = (project.settings_behind(script, node, fits) for script, node in expressions)
        return list(dict.fromkeys(setting for settings in found for setting in settings))

    def giving(rate: float) -> list[Setting]:
        def is_it(value: Scalar) -> bool:
            return type(value) in (int, float) and value == rate

        return behind(is_it) or project.settings_called("lr", is_it) or project.settings_with(is_it)

    by_group = [giving(rate) for rate in rates]
    if not (by_group and by_group[0]):
        # The rate is computed, so one of its factors has to do.
        is_drawn = any(_is_drawn(script, node) for script, node in expressions)
        factors = [] if is_drawn else behind(lambda value: isinstance(value, float) and value > 0)
        return [[factor] for factor in factors] or [[setting] for found in by_group for setting in found]
    together = [found[0] for found in by_group if found]
    return [[setting] for setting in by_group[0]] + ([together] if together[1:] else [])


def _is_drawn(script: UserFile, rate: ast.expr) -> bool:
    """A search draws it from a range, and the range's ends are no factors of it."""
    names = map(callee, ast.walk(scopes.value_or_itself(script.site, rate)))
    return any(name.startswith("suggest_") or name.endswith("uniform") for name in names)


def _first_rates(diagnosis: Diagnosis) -> list[float]:
    """Of each group, before any schedule. That of the parameters which moved most comes first, or else the highest."""
    groups = [] if diagnosis.optimizer is None else diagnosis.optimizer.param_groups
    moved = diagnosis.onset.moved[:1] if diagnosis.onset is not None else ()
    first = diagnosis.optimizer.defaults.get("lr") if len(groups) == 1 else None
    rates = [group.get("max_lr") or first or group.get("initial_lr") or group.get("lr") for group in groups]
    blamed = [rates[each.group] for each in moved if each.group < len(rates)]
    numbers = [rate for rate in rates if isinstance(rate, int | float) and rate > 0]
    return list(dict.fromkeys([*(rate for rate in blamed if rate in numbers), *sorted(numbers, reverse=True)]))


def _assigned_rates(situation: Situation) -> Iterator[tuple[UserFile, ast.expr]]:
    """A schedule written by hand, as in `group["lr"] = ...`."""
    for script in situation.project.scripts:
        for target, value in scopes.assigned_pairs(script.tree) if "param_groups" in script.text else ():
            if isinstance(target, ast.Subscript) and getattr(target.slice, "value", None) == "lr":
                yield script, value


def _rates_in_source(situation: Situation) -> Iterator[tuple[UserFile, ast.expr]]:
    diagnosis = situation.diagnosis
    yield from _assigned_rates(situation)
    for built in optimizer_calls(diagnosis):
        script, call = built.script, built.call
        given = [call, *(scopes.value_or_itself(script.site, each) for each in call.args[:1])]
        groups = (node for top in given for node in ast.walk(top) if isinstance(node, ast.Dict))
        pairs = (pair for group in groups for pair in zip(group.keys, group.values, strict=True))
        rates = [value for key, value in pairs if getattr(key, "value", None) == "lr"]
        rates += filter(None, [argument(call, "learning_rate") if built.is_trainers else argument(call, "lr", 1)])
        # A cyclic schedule overrides the optimizer's own rate.
        peaks = list(filter(None, (argument(other, "max_lr") for other in script.calls())))
        yield from ((script, rate) for rate in peaks or rates)
    if diagnosis.capture.counts_passes:
        # An update written by hand, such as `weight -= rate * weight.grad`.
        for script in filter(None, [script_at(diagnosis.capture.alarm.site)]):
            steps = (node.value for node in script.nodes if isinstance(node, ast.AugAssign))
            for step in steps:
                if isinstance(step, ast.BinOp) and isinstance(step.op, ast.Mult) and "grad" in ast.unparse(step.right):
                    yield script, step.left
