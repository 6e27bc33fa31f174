"""Where a job can be started again: at its failure, at its last good checkpoint, or as it would by itself."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

import msgspec

from whynan.channel.job_notes import JobNotes
from whynan.channel.plan import Handover, Jump, Plan
from whynan.incident import files, store
from whynan.records import Checkpoint, Report
from whynan.report import outline
from whynan.support.excerpts import printable

# The job's own first updates build its objects, and show whether a patch changes healthy steps.
STEPS_BEFORE_A_JUMP = 20
# Up to here the whole way is short, and tells more.
_FEW_STEPS = 300
_LONG_WAIT_SECONDS = 60


class Start(NamedTuple):
    """One way to begin a rehearsal."""

    words: str
    jump: Jump | None = None
    handover: Handover | None = None
    # Checkpoints that a script must not find, if it looks for one by itself.
    hidden: tuple[str, ...] = ()
    # How long the failed job took from there to its fault.
    seconds: float = 0.0
    # The failed run's steps that lie before a checkpoint. The new run's count begins there.
    steps_left_out: int = 0
    # Nothing else tells it from the start before it.
    only_hides_more: bool = False

    @property
    def hands_a_checkpoint(self) -> bool:
        return self.handover is not None and bool(self.handover.checkpoint)

    def applied_to(self, plan: Plan) -> Plan:
        def counted(step: int | None) -> int | None:
            return step and max(0, step - self.steps_left_out)

        plan = plan._replace(thorough_from=counted(plan.thorough_from), onset_step=counted(plan.onset_step))
        return plan._replace(jump=self.jump, handover=self.handover, hidden_files=self.hidden)

    def would_repeat(self, loaded: list[str]) -> bool:
        """`loaded` are the files that the run from the start before this one read."""
        return self.only_hides_more and not any(is_part_of(path, each) for path in loaded for each in self.hidden)

    def described(self) -> str:
        if self.seconds < _LONG_WAIT_SECONDS:
            return f"It starts {self.words}."
        minutes = round(self.seconds / 60)
        wait = f"{minutes} min" if minutes < 120 else f"{minutes / 60:.1f} h"
        return f"It starts {self.words}, which may take {wait} to reach the fault."


def notes_of(incident: Path) -> JobNotes:
    """An incident of an earlier release has none."""
    try:
        fields = msgspec.json.decode(
            files.read_bytes(incident, files.JOB_NOTES, 16 * files.MIB), type=dict[str, object]
        )
        return msgspec.convert(
            [fields.get(name, default) for name, default in JobNotes._field_defaults.items()], JobNotes
        )
    except (files.IncidentError, msgspec.MsgspecError):
        return JobNotes()


def saved_state(incident: Path, report: Report) -> Path | None:
    """The incident may have been moved, or its state removed."""
    path = None if report.resume.state is None else incident.absolute() / os.path.basename(report.resume.state)
    return path if path is not None and path.exists() else None


def last_good(report: Report) -> Checkpoint | None:
    good = (each for each in reversed(report.resume.checkpoints) if not each.is_spoiled)
    return next((each for each in good if "://" in each.path or os.path.exists(each.path)), None)


def is_part_of(path: str, checkpoint: str) -> bool:
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(checkpoint))


def shown(path: str | Path) -> str:
    return printable(store.shown_path(Path(path)), 1000)


def for_rehearsal(incident: Path, report: Report, may_jump: bool) -> list[Start]:
    """The quickest first. Each counts only if the job fails there as it did."""
    notes, state, checkpoint = notes_of(incident), saved_state(incident, report), last_good(report)
    step, iteration = report.symptom.step, outline.symptom_step(report)
    found = []
    # A spike shows only against the steps before it, and a value that was born earlier is in the state already.
    is_of_one_step = report.step == step and report.spike is None and report.stage == "training"
    if may_jump and state is not None and is_of_one_step and step > _FEW_STEPS:
        jump = Jump(STEPS_BEFORE_A_JUMP, step, iteration, str(incident.absolute()), str(state), notes.has_framework)
        words = f"at the failure: after {STEPS_BEFORE_A_JUMP} steps it is given the state that was saved"
        found.append(Start(words, jump, by_itself(notes)))
    spoiled = tuple(each.path for each in report.resume.checkpoints if each.is_spoiled)
    of_this_run = iteration - outline.iteration_at(report, 0)
    back = of_this_run if checkpoint is None else iteration - checkpoint.iteration
    if notes.trainer and checkpoint is not None and step > _FEW_STEPS:
        handover, seconds = Handover(checkpoint.path, notes.given_settings), notes.seconds * back / max(of_this_run, 1)
        words = f"from the checkpoint {shown(checkpoint.path)}"
        found.append(Start(words, None, handover, spoiled, seconds, steps_left_out=max(0, step - back)))
    words = "from the beginning" + ", or from where it resumes by itself" * bool(report.resume.checkpoints)
    found.append(Start(words, None, by_itself(notes), spoiled, notes.seconds))
    # A resume may shuffle anew, and so miss the fault that the run met without one.
    if checkpoint is not None and of_this_run == iteration and not report.counts_from_resume:
        every = tuple(each.path for each in report.resume.checkpoints)
        words = "from the beginning, with its checkpoints hidden"
        found.append(Start(words, hidden=every, seconds=notes.seconds, only_hides_more=True))
    return found


def by_itself(notes: JobNotes) -> Handover | None:
    """For a script that finds its own checkpoint."""
    return Handover("", notes.given_settings) if notes.given_settings else None
