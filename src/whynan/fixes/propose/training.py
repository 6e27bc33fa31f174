"""Fixes for updates that went wrong. One step cannot try them, so only `whynan fix --check` can."""

from __future__ import annotations

import ast
import math
from collections.abc import Iterator

import torch

from whynan.diagnose.diagnosis import Diagnosis
from whynan.diagnose.history.onsets import RECENT_UPDATES
from whynan.fixes.phrases import Phrase, joined, phrase
from whynan.fixes.proposals import Placed, Proposal, placed
from whynan.fixes.propose.settings import optimizer_calls, optimizer_keyword, without_statement, written
from whynan.fixes.rewrites import filled
from whynan.source import syntax, variables
from whynan.source.syntax import argument, callee, is_number
from whynan.source.user_file import UserFile, call_at, script_at

# torch's default for Adam and its kin, whose updates have about the size of the rate whatever the gradient.
_ADAPTIVE_RATE = 1e-3
_WARM_UP_STEPS = 100


def for_updates(diagnosis: Diagnosis) -> Iterator[Proposal]:
    alarm, onset = diagnosis.capture.alarm, diagnosis.onset
    is_grown = diagnosis.upstream.ends_at_trained_weight or alarm.weights == "moved"
    if not (onset is not None or diagnosis.cause == "divergence" or (diagnosis.cause == "overflow" and is_grown)):
        return
    restored, kind = diagnosis.capture.provenance.optimizer_loads.get(diagnosis.optimizer), onset and onset.kind
    if restored is not None and (kind == "restored state" or alarm.step - restored.step <= RECENT_UPDATES):
        remark = phrase("just restored")
        yield _untried(phrase("without state"), without_statement(restored.site), remark)
        return
    if isinstance(alarm.optimizer, torch.optim.LBFGS) and alarm.optimizer.defaults["line_search_fn"] is None:
        edits = optimizer_keyword(diagnosis, "line_search_fn", '"strong_wolfe"')
        yield _untried(phrase("line search"), edits)
        return
    if kind == "lost state":
        yield _untried(phrase("load state"), _state_loaded(diagnosis))
    if kind == "second moment" and getattr(diagnosis.optimizer, "defaults", {}).get("amsgrad") is False:
        edits = optimizer_keyword(diagnosis, "amsgrad", "True")
        yield _untried(phrase("in optimizer", name="amsgrad", value=True), edits, phrase("never decays"))
    is_cold_start = kind in ("lost state", "new optimizer")
    yield from _warm_up(diagnosis) if is_cold_start else ()
    rates = [r.learning_rate for r in diagnosis.details.readings if r.learning_rate and math.isfinite(r.learning_rate)]
    is_other = onset is not None and diagnosis.optimizer is not alarm.updater
    yield from _lower_rates(diagnosis, onset.rate if onset is not None and is_other else max(rates, default=None))
    yield from () if is_cold_start else _warm_up(diagnosis)
    if diagnosis.capture.provenance.clipping_site is None:
        yield _untried(phrase("clip"), _clipped(diagnosis))


def _untried(summary: Phrase, edits: Placed, remark: Phrase | None = None) -> Proposal:
    remark = joined(phrase("earlier steps"), remark)
    return Proposal(summary, None, remark=remark, edits=edits, is_at_origin=True)


def _step_statement(diagnosis: Diagnosis) -> tuple[UserFile, ast.stmt, str] | None:
    """The script's own `optimizer.step()`, with its name for the optimizer."""
    alarm = diagnosis.capture.alarm
    site = (diagnosis.onset and diagnosis.onset.update_site) or alarm.site
    found = call_at(site) if alarm.optimizer is not None and alarm.scale is None else None
    if found is None or callee(found[1]) != "step" or not isinstance(found[1].func, ast.Attribute) or found[1].args:
        return None
    script, statement = found[0], syntax.statements_around(found[0].site)[-1]
    return (script, statement, script.text_of(found[1].func.value)) if isinstance(statement, ast.Expr) else None


def _clipped(diagnosis: Diagnosis) -> Placed:
    if (found := _step_statement(diagnosis)) is None:
        return []
    script, statement, name = found
    weights = f'[p for group in {name}.param_groups for p in group["params"]]'
    return placed(script, script.before(statement, f"torch.nn.utils.clip_grad_norm_({weights}, 1.0)"))


def _warm_up(diagnosis: Diagnosis) -> Iterator[Proposal]:
    """It helps at the start of an optimizer's work only, and it would fight with a schedule of the script's own."""
    capture, summary = diagnosis.capture, phrase("warm up", steps=_WARM_UP_STEPS)
    if not any(s.optimizer is diagnosis.optimizer and s.steps < _WARM_UP_STEPS for s in capture.optimizers):
        return
    step = _step_statement(diagnosis)
    for script, call, names in optimizer_calls(diagnosis):
        built = syntax.statements_around(script.site)[-1]
        if names and not any(keyword.arg and "warmup" in keyword.arg for keyword in call.keywords):
            yield _untried(summary, optimizer_keyword(diagnosis, "warmup_steps", str(_WARM_UP_STEPS)))
        elif step is not None and capture.provenance.schedulers.get(diagnosis.optimizer) is None:
            is_at_hand = step[0].site[0] is script.site[0] or script.site[0].co_name == "<module>"
            is_free = "warm_up" not in script.text and script.name == step[0].name
            if is_at_hand and is_free and isinstance(built, ast.Assign) and script.text_of(built.targets[0]) == step[2]:
                schedule = f"torch.optim.lr_scheduler.LinearLR({step[2]}, 0.01, total_iters={_WARM_UP_STEPS})"
                edits = script.after(built, f"warm_up = {schedule}"), script.after(step[1], "warm_up.step()")
                yield _untried(summary, placed(script, *edits))
        return


def _state_loaded(diagnosis: Diagnosis) -> Placed:
    """Beside `model.load_state_dict(saved["model"])`, if the script saves the optimizer's state under a key too."""
    found, step = call_at(diagnosis.onset and diagnosis.onset.site), _step_statement(diagnosis)
    if found is None or step is None or not isinstance(given := argument(found[1], "state_dict", 0), ast.Subscript):
        return []
    script, name = found[0], step[2]
    tables = (node for node in ast.walk(script.tree) if isinstance(node, ast.Dict))
    pairs = (pair for table in tables for pair in zip(table.keys, table.values, strict=True))
    keys = [key for key, value in pairs if key is not None and script.text_of(value) == f"{name}.state_dict()"]
    built = [other.site for other, _, _ in optimizer_calls(diagnosis) if other.site[0] is script.site[0]]
    if not (keys and built) or built[0][1] > script.site[1]:
        return []
    code = f"{name}.load_state_dict({script.text_of(given.value)}[{script.text_of(keys[0])}])"
    return placed(script, script.after(syntax.statements_around(script.site)[-1], code))


def _lower_rates(diagnosis: Diagnosis, rate: float | None) -> Iterator[Proposal]:
    is_adaptive = "eps" in getattr(diagnosis.optimizer, "defaults", ())
    first = max(10.0, rate / _ADAPTIVE_RATE) if rate is not None and is_adaptive else 10.0
    for divisor in (first, 10 * first):
        edits = _rate_divided(diagnosis, divisor)
        if not edits:
            yield _untried(phrase("lower rate") if rate is None else phrase("lower rate than", number=rate), [])
            return
        first_edit = edits[0][1]
        yield _untried(
            phrase("rate edits" if edits[1:] else "rate edit", old=first_edit.old, new=first_edit.new), edits
        )


def _rate_divided(diagnosis: Diagnosis, divisor: float) -> Placed:
    edits = []
    for script, rate in _rates_in_source(diagnosis):
        value = variables.number_behind(script, rate, _rates_in_use(diagnosis))
        if value is not None and isinstance(value.value, int | float):
            edits.append((script, script.replace(value, written(value.value / divisor))))
        elif isinstance(rate, ast.BinOp) and isinstance(rate.op, ast.Div) and is_number(rate.right):
            edits.append((script, script.replace(rate.right, f"{ast.literal_eval(rate.right) * divisor:g}")))
        else:
            edits.append((script, script.replace(rate, filled(script, f"{{0}} / {divisor:.3g}", rate))))
    return edits


def _rates_in_use(diagnosis: Diagnosis) -> set[float]:
    optimizer = diagnosis.optimizer
    tables = [] if optimizer is None else [optimizer.defaults, *optimizer.param_groups]
    return {table[key] for table in tables for key in ("lr", "max_lr") if isinstance(table.get(key), int | float)}


def _rates_in_source(diagnosis: Diagnosis) -> Iterator[tuple[UserFile, ast.expr]]:
    for script, call, names in optimizer_calls(diagnosis):
        groups = (node for node in ast.walk(call) if isinstance(node, ast.Dict))
        pairs = (pair for group in groups for pair in zip(group.keys, group.values, strict=True))
        rates = [value for key, value in pairs if getattr(key, "value", None) == "lr"]
        rates += filter(None, [argument(call, names["lr"], None) if names else argument(call, "lr", 1)])
        # A cyclic schedule overrides the optimizer's own rate.
        peaks = list(filter(None, (argument(other, "max_lr") for other in script.calls())))
        # With `**options`, the rate can only be found by its name.
        named = (variables.number_behind(script, ast.Name(name), _rates_in_use(diagnosis)) for name in ("max_lr", "lr"))
        yield from ((script, rate) for rate in peaks or rates or list(filter(None, named))[:1])
    if diagnosis.capture.counts_passes:
        # An update written by hand, such as `weight -= rate * weight.grad`.
        for script in filter(None, [script_at(diagnosis.capture.alarm.site)]):
            steps = (node.value for node in ast.walk(script.tree) if isinstance(node, ast.AugAssign))
            for step in steps:
                if isinstance(step, ast.BinOp) and isinstance(step.op, ast.Mult) and "grad" in ast.unparse(step.right):
                    yield script, step.left
