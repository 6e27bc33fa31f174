"""`whynan fix`: choose a patch for an incident, check it if asked, print it, and write it if asked."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from whynan import config
from whynan.channel import rerun_file
from whynan.commands.fix.judging import Baseline, reach_of
from whynan.commands.fix.run import CheckedRun, Checker
from whynan.commands.fix.search import Healed, Healer, matching_readings
from whynan.errors import UsageError
from whynan.incident import store
from whynan.launch import reruns, starts
from whynan.launch.rehearsals import Rehearsal, say_where_log_is, shown_command
from whynan.launch.reruns import is_same_fault
from whynan.records import Fix, Report
from whynan.report import outline
from whynan.report.outline import candidates
from whynan.source.patch import Patch
from whynan.support.excerpts import printable
from whynan.support.messages import say
from whynan.support.numbers import number, plural
from whynan.support.secrets import masked

_ROWS = 8
# How far past the failure a check goes, and how much longer it waits for the job to end.
STEPS, _SECONDS_TO_END = 200, 20.0
SEEN_BY_A_RERUN = {"no tape", "lost device", "earlier step for rerun", "untaped", "lost weights"}


class Request(NamedTuple):
    """The command's options."""

    checks: bool
    applies: bool
    # None for the default.
    steps: int | None
    # The number of the one candidate to consider.
    pick: int | None
    is_trusted: bool
    allows_unfenced: bool


def list_candidates(folder: Path) -> list[str]:
    fixes = candidates(store.read_report(folder))
    return [f"{at:3}  {_in_one_line(fix)}" for at, fix in enumerate(fixes, 1)]


def unchanged_files(failed: reruns.FailedJob | None, is_trusted: bool = False) -> Patch:
    """A stranger's incident names a folder of theirs, so its paths count from here."""
    return Patch(Path.cwd(), is_trusted) if failed is None else Patch(Path(failed.job.folder), True)


def choose_patch(folder: Path, request: Request) -> Patch | None:
    """Says why on standard error. None if no patch is good enough for what was asked."""
    if request.steps is not None and request.steps < 1:
        raise UsageError("--steps must be 1 or more")
    report = store.read_report(folder)
    failed = reruns.job_of(folder, request.is_trusted) if request.checks else reruns.own_job_of(folder)
    unchanged = unchanged_files(failed, request.is_trusted)
    fixes, named = candidates(report), store.as_argument(folder)
    if request.pick is not None:
        if not 1 <= request.pick <= len(fixes):
            raise UsageError(f"there is no candidate {request.pick}. To see them: whynan fix --list {named}")
        fixes = [fixes[request.pick - 1]]
    if failed is not None and request.checks and (fixes or _needs_rerun(report)):
        if fixes:
            unchanged.with_fix(fixes[0])  # A refusal comes before any run.
        rehearsal = Rehearsal(failed.job, folder, request.allows_unfenced)
        checker = Checker(failed, rehearsal, report.rank, _SECONDS_TO_END if request.steps is None else 0.0)
        return _checked(report, fixes, checker, unchanged, request, folder)
    best = next((fix for fix in fixes if fix.outcome != "no help"), None)
    if best is None or (request.applies and _doubt_about(best)):
        verdict = "no fix is enough by itself" if fixes else "there is no patch"
        verdict = verdict if best is None else _doubt_about(best)
        _say_why_not(report, f"{verdict}{', so nothing was changed' if request.applies else ''}.", request, named)
        return None
    patch = unchanged.with_fix(best)
    say(printable(masked(f"{outline.fix_title(best)}: {outline.fix_remark(best)}"), 600))
    tried = "it was seen to work on the failing step only" if best.verified else "it has not been tried"
    say(tried + ("." if request.applies else f". To try it on the whole run: whynan fix --check {named}"))
    _say_command(patch, failed)
    return patch


def _doubt_about(fix: Fix) -> str:
    """Why it is not to be written without a check."""
    if not fix.verified:
        return "the best patch has not been tried"
    is_same_function = fix.reach == "rounding"
    return "" if is_same_function or fix.compared_with else "no healthy batch was at hand to judge the best patch by"


def _say_command(patch: Patch, failed: reruns.FailedJob | None) -> None:
    command = None if failed is None or not patch.arguments else patch.command_for(failed.job.command)
    if failed is not None and command is not None:
        say(f"start the job as: {shown_command(failed.job._replace(command=command))}")


def _needs_rerun(report: Report) -> bool:
    """Whether a rerun would see more, and the fixes so far can only cover up a value whose birth is unknown."""
    is_birth_unknown = report.cause in rerun_file.WITHOUT_BIRTH or not candidates(report)
    return _is_from_earlier_release(report) or (
        is_birth_unknown and not SEEN_BY_A_RERUN.isdisjoint(report.unseen_kinds)
    )


def _is_from_earlier_release(report: Report) -> bool:
    return any((fix.verified or fix.edits) and fix.reach is None for fix in report.fixes)


def _checked(
    report: Report, fixes: list[Fix], checker: Checker, unchanged: Patch, request: Request, folder: Path
) -> Patch | None:
    steps, fix_seconds, named = request.steps or STEPS, config.load().fix_seconds, store.as_argument(folder)
    looks_again = _needs_rerun(report) and request.pick is None
    purpose = "to diagnose it in full" if looks_again else "to make sure that it fails"
    checker.rehearsal.announce(f"running {checker.rehearsal.shown_command} again as it is, {purpose}.")
    plan = checker.failed.plan_in_full(report, checker.failed.from_step) if looks_again else None
    # A patch to what ran at set-up would be overwritten by the saved state, and a rerun has to see the steps before.
    loaded: list[str] = []
    for checker.start in starts.for_rehearsal(folder, report, may_jump=not looks_again):
        if checker.start.would_repeat(loaded):
            continue
        say(f"  {checker.start.described()}")
        run = checker.run(unchanged, report.symptom.step + steps, fix_seconds if looks_again else 0, plan)
        if run.fault is not None and is_same_fault(report, run.fault, is_strict=run.has_jumped):
            break
        other = "" if run.fault is None else f"it fails in another way: {_with_place(run.fault)}"
        say(f"  {printable(other or run.failure, 300) or 'the fault did not recur.'}")
        say_where_log_is(run.log, "  ")
        loaded = run.loaded
    else:
        say("so no patch can be judged, and nothing was changed.")
        if missed := next((path for path in checker.start.hidden if Path(path).name in run.failure), None):
            say(
                f"{starts.shown(missed)} was hidden from the job, so that it would start before the harm. Move that "
                "away, with whatever else tells the job to resume, and check again."
            )
        if run.log.refusals:
            say("if a shell script makes that write, start the Python command in it with whynan, and check that run.")
        return None
    assert run.fault is not None
    if checker.start.jump is not None:
        checker.seconds_past = 0.0  # A long job is checked around its failure only.
    if checker.start.jump is not None and not run.has_jumped:
        say("  it resumed by itself, and failed before that.")
        checker.start = checker.start._replace(jump=None)
    say(printable(f"  {_with_place(run.fault)}", 300))
    if looks_again and (candidates(run.fault) or not fixes):
        report, fixes = run.fault, candidates(run.fault)
    if not fixes:
        _say_why_not(report, "there is no patch, so nothing was changed.", request, named)
        return None

    def run_again(last_step: int) -> CheckedRun:
        say("  a step before the fault had another loss. To see whether the patch caused that, the job runs without it")
        return checker.run(unchanged, last_step, 0)

    baseline = Baseline(report, run, run_again)
    healer = Healer(checker, baseline, unchanged, steps, fix_seconds)
    healed = healer.heal(report, fixes)
    if healer.own_failure:
        say("the job fails like that without the patch too. Mend that first; nothing was changed.")
    elif healed is None:
        say(f"no patch healed the run, so nothing was changed. {_other_ways(report)}")
    else:
        _say_how_it_went(run.fault, baseline, healed)
        return _handed_out(report, healed, checker, request, named)
    return None


def _handed_out(report: Report, healed: Healed, checker: Checker, request: Request, named: str) -> Patch | None:
    """Says how to go on with a patch that passed. None if it is not to be written."""
    patch, job = healed.patch, checker.failed.job
    command = patch.command_for(job.command) if patch.arguments else None
    new_command = "" if command is None else f" -- {shown_command(job._replace(command=command))}"
    resume = f"whynan resume {named}{new_command}"
    if not healed.run.has_kept_settings:
        _say_command(patch, checker.failed)
        if outline.saved_work(report) and (request.applies or not patch.files):
            say(f"to go on with the job: {resume}")
        return patch
    say("the job's checkpoint holds the old settings. Loading it undoes this patch, except under `whynan resume`.")
    # A scheduler may start the job's own command again, which would fail as before and save over its good checkpoints.
    if request.applies and patch.files and not checker.start.hands_a_checkpoint:
        say("the job loads it by itself, so the patch would not mend its own command, and nothing was changed.")
        say(printable(f"make the change yourself: {'; '.join(map(outline.fix_title, healed.fixes))}", 1000))
        say(f"then go on with: {resume}")
        return None
    say(f"with the patch in place, go on with: {resume}")
    return patch


def _with_place(report: Report) -> str:
    return f"{outline.headline(report)}, at {report.birth.file}:{report.birth.line}"


def _say_how_it_went(unpatched: Report, baseline: Baseline, healed: Healed) -> None:
    run, reached = healed.run, outline.iteration_at(unpatched, healed.run.steps)
    if run.was_stopped:
        say(f"  yes: the job was stopped after {_steps(reached)}, with no fault.")
        say("  what it does after that, such as its last evaluation and saving, has not run. See --steps.")
    else:
        say(f"  yes: the job ran to its end{f', in {_steps(reached)},' if run.steps else ''} with no fault.")
    if reach_of(healed.fixes) == "training":
        say("  this patch changes the training, so look at your own metrics too.")
    elif baseline.healthy_steps and baseline.is_repeatable:
        which = "first {}" if run.has_jumped else "{} before the fault"
        say(f"  the {which.format(_steps(baseline.healthy_steps))} had the same losses, up to rounding.")
    elif baseline.healthy_steps:
        say("  the job goes another way each time, so the steps before the fault were not compared.")
    say_where_log_is(run.log, "  ")
    for line in _loss_table(unpatched, healed):
        print(line, file=sys.stderr)
    if len(healed.fixes) > 1:
        say(f"the patch holds {printable('; '.join(map(outline.fix_title, healed.fixes)), 1000)}")


def _steps(count: int) -> str:
    return plural(count, "step")


def _in_one_line(fix: Fix) -> str:
    remark = outline.fix_remark(fix)
    line = f"{outline.fix_label(fix):11}{outline.fix_title(fix)}{f' ({remark})' if remark else ''}"
    return printable(masked(line), 400)


def _loss_table(report: Report, healed: Healed) -> Iterator[str]:
    before = {reading.step: reading.loss for reading in report.history if reading.loss is not None}
    after = {r.step: r.loss for r in matching_readings(report, healed.run) if r.loss is not None}
    first = min(before, default=0)
    known = sorted(step for step in before.keys() | after.keys() if step >= first)
    if not after:
        return
    failing = max(before, default=0)
    nearby = [step for step in known if step <= failing][-2:] + [step for step in known if step > failing][:1]
    yield f"\n  {'step':>7}  {'loss without':>14}  {'loss with':>14}"
    for step in sorted({*known[:: math.ceil(len(known) / (_ROWS - 3))], *nearby, known[-1]}):
        old, new = (number(losses[step]) if step in losses else "" for losses in (before, after))
        mark = "  the fault showed" if step == report.symptom.step else ""
        yield f"  {outline.iteration_at(report, step):>7}  {old:>14}  {new:>14}{mark}"
    yield ""


def _say_why_not(report: Report, verdict: str, request: Request, named: str) -> None:
    say(verdict)
    for fix in report.fixes:
        print(f"  {_in_one_line(fix)}", file=sys.stderr)
    if items := [item for fix in report.fixes for item in fix.items]:
        say("no patch leaves items out, since their indices need not last. These fail:")
        print("\n".join(f"  {printable(masked(item), 400)}" for item in items), file=sys.stderr)
    if candidates(report):
        say(f"to try the patches on the whole run: whynan fix --check --apply {named}")
    elif _is_from_earlier_release(report):
        say(f"an earlier whynan made this incident. To make a new one and try its fixes: whynan fix --check {named}")
    elif _needs_rerun(report) and not request.checks:
        say(f"the birth was not seen. To run the job again, find it and try its fixes: whynan fix --check {named}")
    elif not report.fixes:
        say(f"the report holds no fix. If none was looked for, `whynan rerun {named}` does that. {_other_ways(report)}")
    else:
        say(_other_ways(report))


def _other_ways(report: Report) -> str:
    skip = "To train on without the bad steps, and get a list of their items: --on-fault skip. "
    has_loader = report.batch is not None and report.batch.loader is not None and report.cause == "empty-reduction"
    # Where no item is listed, too many fail, or none by itself.
    has_items = has_loader or any(fix.items for fix in report.fixes)
    can_skip = report.stage == "training" and has_items and report.symptom.kind in ("loss", "gradient", "buffer")
    can_skip &= report.weights in ("intact", "restored") and report.onset is None
    return f"{skip if can_skip else ''}Usual cures: whynan explain {printable(outline.root_cause(report))}"
