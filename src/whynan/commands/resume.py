"""`whynan resume`: start the real job again, watched, by its own way of resuming."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import NamedTuple

from whynan import config
from whynan.channel.job_notes import JobNotes
from whynan.channel.plan import Handover, Job, Plan
from whynan.commands.fix.run import Checker
from whynan.incident import store
from whynan.launch import launcher, reruns, starts
from whynan.launch.rehearsals import Rehearsal, say_where_log_is, shown_command
from whynan.records import Checkpoint, Report
from whynan.report import outline
from whynan.source.patch import Patch
from whynan.support.excerpts import printable
from whynan.support.messages import say

_REFUSED = 1


class Options(NamedTuple):
    """The command's options."""

    settings: config.Settings
    # In place of the job's own, or empty.
    command: list[str]
    is_forced: bool
    is_trusted: bool
    allows_unfenced: bool


def resume_job(incident: Path, request: Options) -> int:
    report, notes, named = store.read_report(incident), starts.notes_of(incident), store.as_argument(incident)
    failed = reruns.job_of(incident, request.is_trusted)
    # Its variables are those of now: the job may be on another node, or have been mended through one.
    job = Job(request.command or failed.job.command, failed.job.folder, failed.job.hash_seed)
    if not (request.is_forced or _has_changed(report, notes, failed.job, job, request.settings)):
        say("nothing has changed in the job's code, settings or command.")
        if outline.candidates(report):
            say(f"to mend it: whynan fix --check --apply {named}")
        say("if you have mended the data, or the machine has changed, add --force.")
        return _REFUSED
    state = starts.saved_state(incident, report)
    saved = None if state is None else Checkpoint(path=str(state), iteration=outline.symptom_step(report))
    if notes.trainer:
        start = saved if saved is not None and notes.has_framework else starts.last_good(report)
        if start is None:
            say(f"no state and no good checkpoint is left. Start the job anew: whynan run -- {shown_command(job)}")
            return _REFUSED
    else:
        rehearsal = Rehearsal(job, incident, request.allows_unfenced)
        checker = Checker(failed._replace(job=job), rehearsal, report.rank, 0.0)
        checker.start = checker.start._replace(handover=starts.by_itself(notes))
        start = _own_start(report, checker, saved)
        if start is None:
            return _REFUSED
    say(f"the job goes on from step {start.iteration}, with {starts.shown(start.path)}.")
    settings = request.settings
    settings = settings if settings.spikes else failed.watching_like_the_run(settings)
    handover = Handover(start.path, notes.given_settings) if notes.trainer else starts.by_itself(notes)
    return launcher.launch_plan(Plan(job, handover=handover), settings)


def _has_changed(report: Report, notes: JobNotes, failed: Job, job: Job, settings: config.Settings) -> bool:
    """A fault that did not recur in its replay need not recur now. An earlier release noted no files."""
    is_skipped = (
        settings.on_fault == "skip" and report.symptom.kind in ("loss", "gradient", "buffer") and not report.onset
    )
    is_unknown = report.replay == "vanished" or not notes.fingerprints
    return is_skipped or is_unknown or job.command != failed.command or bool(notes.changed_files())


def _own_start(report: Report, checker: Checker, saved: Checkpoint | None) -> Checkpoint | None:
    """What the script resumes from by itself. Says why, if that will not do."""
    checker.rehearsal.announce("running the job up to its first update, to see where it starts.")
    run = checker.run(Patch(Path(checker.failed.job.folder), True), 0, 0)
    known = [*report.resume.checkpoints, *filter(None, [saved])]
    loaded = [each for each in known if any(starts.is_part_of(path, each.path) for path in run.loaded)]
    if spoiled := next((each for each in loaded if each.is_spoiled), None):
        instead = _in_place_of_spoiled(report)
        say(f"the job would resume from {starts.shown(spoiled.path)}, which is spoiled. Move that away. {instead}")
    elif run.fault is not None or run.failure:
        say(
            printable(
                f"the job fails at once: {run.failure if run.fault is None else outline.headline(run.fault)}", 400
            )
        )
        say_where_log_is(run.log)
    elif loaded:
        return max(loaded, key=lambda each: each.iteration)
    else:
        _say_how_to_load(report, saved)
    return None


def _in_place_of_spoiled(report: Report) -> str:
    if (good := starts.last_good(report)) is not None:
        return f"The last good one is {starts.shown(good.path)}."
    onset = "" if report.onset is None else f" from step {report.onset.iteration} or before"
    return (
        f"This run wrote and loaded no good one. Look for an earlier run's{onset}, and keep a copy: "
        "a job that starts anew may write over it."
    )


def _say_how_to_load(report: Report, saved: Checkpoint | None) -> None:
    say("the script does not resume by itself, and skipping steps behind its back would leave its counters wrong.")
    if saved is not None:
        say(f"add these lines before its loop, and it goes on from step {saved.iteration}:")
        lines = (line.replace(repr(report.resume.state)[:-1], repr(saved.path)[:-1]) for line in report.resume.lines)
        print("", *(f"    {printable(line, 2000)}" for line in lines), "", sep="\n", file=sys.stderr)
    elif (good := starts.last_good(report)) is not None:
        say(f"have it load {starts.shown(good.path)}, and go on from step {good.iteration}.")
        say("if it has a flag for that, give the command with it: whynan resume -- COMMAND")
    else:
        say("there is no saved state, and this run wrote and loaded no good checkpoint.")
