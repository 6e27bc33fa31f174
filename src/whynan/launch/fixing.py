"""`whynan fix`: choose a patch for an incident, check it if asked, print it, and write it if asked."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from pathlib import Path

from whynan import config
from whynan.errors import UsageError
from whynan.incident import store
from whynan.launch import reruns
from whynan.launch.checking import run_with
from whynan.launch.healing import Healed, Healer, candidates, matching_readings
from whynan.patch.files import Patch
from whynan.records import Report
from whynan.report import outline
from whynan.support.excerpts import printable
from whynan.support.messages import say
from whynan.support.numbers import number, plural

_ROWS = 8


def choose_patch(folder: Path, checks: bool, applies: bool, steps: int, is_trusted: bool) -> Patch | None:
    """Says why on standard error. None if no patch is good enough for what was asked."""
    if steps < 1:
        raise UsageError("--steps must be 1 or more")
    report = store.read_report(folder)
    plan = reruns.plan_of(folder, is_trusted) if checks else reruns.own_plan_of(folder)
    # A stranger's incident names a folder of theirs, so its paths count from here.
    unchanged = Patch(Path.cwd() if plan is None else plan.path, is_trusted or plan is not None)
    fixes = candidates(report)
    if checks and fixes:
        unchanged.with_edits(fixes[0].edits)  # A refusal comes before any run.
    if plan is not None and checks and _needs_rerun(report):
        report = _looked_at_closely(report, plan, unchanged)
        fixes = candidates(report)
    if plan is not None and checks and fixes:
        return _checked(report, plan, unchanged, steps)
    best = next((fix for fix in fixes if fix.verified or fix.outcome == "not tried"), None)
    if best is None or (applies and not best.verified):
        verdict = "no fix is enough by itself" if best is None else "the best patch has not been tried"
        verdict = verdict if fixes else "there is no patch"
        _say_why_not(report, f"{verdict}{', so nothing was changed' if applies else ''}.", checks)
        return None
    patch = unchanged.with_edits(best.edits)
    say(printable(f"{outline.fix_title(best)}: {outline.fix_remark(best)}", 600))
    tried = "it was seen to work on the failing step only" if best.verified else "it has not been tried"
    say(f"{tried}. To try it on the whole run: whynan fix --check")
    return patch


def _needs_rerun(report: Report) -> bool:
    """Whether a rerun would see more, and the fixes so far can only cover up a value whose birth is unknown."""
    is_birth_unknown = report.cause in reruns.WITHOUT_BIRTH or not candidates(report)
    return is_birth_unknown and any("`whynan rerun`" in sentence for sentence in report.unseen)


def _looked_at_closely(report: Report, plan: reruns.Plan, unchanged: Patch) -> Report:
    say(f"the birth was not seen, so {plan.shown_command} first runs again as it is, side effects and all.")
    watching, fix_seconds = reruns.in_full_from(plan.from_step, report), config.load().fix_seconds
    run = run_with(unchanged, plan, report.symptom.step + 1, report.rank, fix_seconds, watching)
    if (found := run.fault) is None:
        say(f"  {printable(run.failure, 300) or 'the fault did not recur.'}")
        return report
    say(printable(f"  {outline.headline(found)}, at {found.birth.file}:{found.birth.line}", 300))
    return found if candidates(found) or not candidates(report) else report


def _checked(report: Report, plan: reruns.Plan, unchanged: Patch, steps: int) -> Patch | None:
    extent = f"{plural(steps, 'step')} past the failure" if report.history else "to its end"
    say(f"running {plan.shown_command} again with each patch, side effects and all, {extent}.")
    healed = Healer(report, plan, steps, config.load().fix_seconds).heal(unchanged)
    if healed is None:
        say(f"no patch healed the run, so nothing was changed. {_other_ways(report)}")
        return None
    ending = "was stopped after" if healed.run.was_stopped else "ran to its end, in"
    length = f"{ending} {plural(healed.run.steps, 'step')}," if healed.run.steps else "ran to its end"
    say(f"  yes: the job {length} with no fault.")
    for line in _loss_table(report, healed):
        print(line, file=sys.stderr)
    if len(healed.fixes) > 1:
        say(f"the patch holds {printable('; '.join(map(outline.fix_title, healed.fixes)), 1000)}")
    return healed.patch


def _loss_table(report: Report, healed: Healed) -> Iterator[str]:
    before = {reading.step: reading.loss for reading in report.history if reading.loss is not None}
    after = {r.step: r.loss for r in matching_readings(report, healed.run) if r.loss is not None}
    known = sorted(step for step in before.keys() | after.keys() if step >= min(before, default=0))
    if not after:
        return
    failing = max(before, default=0)
    nearby = [step for step in known if step <= failing][-2:] + [step for step in known if step > failing][:1]
    yield f"\n  {'step':>7}  {'loss without':>14}  {'loss with':>14}"
    for step in sorted({*known[:: math.ceil(len(known) / (_ROWS - 3))], *nearby, known[-1]}):
        old, new = (number(losses[step]) if step in losses else "" for losses in (before, after))
        yield f"  {step:>7}  {old:>14}  {new:>14}{'  the fault showed' if step == report.symptom.step else ''}"
    yield ""


def _say_why_not(report: Report, verdict: str, has_checked: bool) -> None:
    say(verdict)
    for fix in report.fixes:
        remark = outline.fix_remark(fix)
        line = f"{outline.fix_label(fix):11}{outline.fix_title(fix)}{f' ({remark})' if remark else ''}"
        print(f"  {printable(line, 300)}", file=sys.stderr)
    if candidates(report):
        say("to try the patches on the whole run: whynan fix --check --apply")
    elif _needs_rerun(report) and not has_checked:
        say("the birth was not seen. To run the job again, find it and try its fixes: whynan fix --check")
    elif not report.fixes:
        say(f"the report holds no fix. If none was looked for, `whynan rerun` does that. {_other_ways(report)}")
    elif any(fix.edit and not fix.edit.digest for fix in report.fixes):
        say("this incident holds no edits. `whynan rerun` makes a new one, with its fixes tried.")
    else:
        say(_other_ways(report))


def _other_ways(report: Report) -> str:
    skip = "To train on without the bad steps, and get a list of their items: --on-fault skip. "
    has_loader = report.batch is not None and report.batch.loader is not None and report.cause == "empty-reduction"
    has_items = has_loader or any(sample.dataset_index is not None for sample in report.samples)
    can_skip = report.stage == "training" and has_items and report.cause != "ragged-batch"
    return f"{skip if can_skip else ''}Usual cures: whynan explain {printable(report.cause)}"
