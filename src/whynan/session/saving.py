"""At a stop: save all that the job needs to go on, and name the checkpoint of its own that is good."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import io
import os
import re
from pathlib import Path
from typing import Any

import torch

from whynan.backend import world
from whynan.backend.random_state import KeptRandomness
from whynan.channel import job_notes
from whynan.channel.job_notes import JobNotes
from whynan.incident import files, retention, saved_states, store
from whynan.records import Checkpoint, Report, Resume
from whynan.report import outline
from whynan.resuming import checkpoints, failing_step, frameworks, loadable
from whynan.resuming.job_state import JobState
from whynan.resuming.parts import user_frames
from whynan.session import ranks
from whynan.session.response import Response
from whynan.source import places
from whynan.source.settings.project import Project
from whynan.support.excerpts import describe_error
from whynan.support.numbers import describe_size
from whynan.support.own_errors import note_swallowed
from whynan.watcher.capturing import frame_of, optimizer_behind
from whynan.watcher.state import Watcher

_SCRATCH = "state.partial"
# After a signal the script's own handler is waiting, perhaps to save a checkpoint in the time that is left.
_IN_A_HURRY_BYTES = files.GIB


class Saving:
    """Every rank that saw the fault takes part. The one that writes the report decides."""

    def __init__(self, watcher: Watcher, response: Response, meeting: ranks.Meeting) -> None:
        self._watcher, self._response, self._meeting = watcher, response, meeting
        self._frame = frame_of(response.alarm)
        # The script's counts have gone on past an update that was judged late.
        self._steps_ahead = int(response.alarm.lag is not None)

    def run(self) -> Resume | None:
        """None on the other ranks, and where there is no incident."""
        response, meeting = self._response, self._meeting
        if not meeting.is_writer:
            if folder := meeting.hear("saving"):
                with contextlib.suppress(OSError):
                    self._write(self._job_state(is_together=True), Path(folder))
            return None
        try:
            return None if response.folder is None else self._as_writer(response.folder, response.report)
        finally:
            meeting.tell("saving", "")

    def _as_writer(self, folder: Path, report: Report) -> Resume:
        optimizer = optimizer_behind(self._watcher, self._response.alarm)
        diagnosis = self._response.diagnosis
        sightings = () if diagnosis is None else diagnosis.upstream.sightings
        guilty_files = [each.file for each in sightings if each.file and each.role == "origin"]
        found = checkpoints.of_job(self._watcher, report, optimizer, self._steps_ahead, guilty_files)
        resume = _with_checkpoints(found, outline.symptom_step(report))
        resume = dataclasses.replace(resume, not_saved=self._reason_not_to(report))
        self._leave_notes(folder, has_framework=False)
        if resume.not_saved or not (self._watcher.settings.save_state and self._watcher.counts.step):
            return resume
        try:
            is_together = self._meeting.has_everyone_concluded()
            state = self._job_state(is_together)
            if reason := self._obstacle(state, folder, is_together):
                return dataclasses.replace(resume, not_saved=reason)
            self._meeting.tell("saving", os.fspath(folder) if is_together else "")
            resume = self._saved(resume, state, folder, is_together)
            self._leave_notes(folder, has_framework=state.framework is not None)
        except Exception as error:
            # torch's writer reports a full disk as a RuntimeError.
            if not (isinstance(error, OSError) or re.search("iostream|unexpected pos|file write failed", str(error))):
                note_swallowed()
            return dataclasses.replace(resume, not_saved=f"writing it failed ({describe_error(error)})")
        finally:
            with contextlib.suppress(OSError):
                saved_states.remove(folder / _SCRATCH)
        saved_states.prune(retention.incidents_in(folder.parent))
        return resume

    def _reason_not_to(self, report: Report) -> str:
        if not (self._watcher.settings.save_state and self._watcher.counts.step):
            return ""
        if self._response.alarm.symptom.has_lost_device:
            return "the device can no longer be read"
        is_state_guilty = report.weights == "non-finite" and report.cause in ("bad-state", "unknown")
        return "the weights are spoiled" if is_state_guilty or report.weights in ("diverged", "overwritten") else ""

    def _job_state(self, is_together: bool) -> JobState:
        return JobState(self._watcher, self._response.alarm.tapes, self._frame, can_use_all_ranks=is_together)

    def _obstacle(self, state: JobState, folder: Path, is_together: bool) -> str:
        size = state.size()
        if not size:
            return "no model was found"
        if state.needs_all_ranks and not is_together:
            return "the weights are sharded, and not every rank saw the fault"
        if self._watcher.progress.is_hurried and size > _IN_A_HURRY_BYTES:
            return "a signal asked the job to end"
        return "" if saved_states.has_room_for(size, folder) else f"its {describe_size(size)} would crowd the disk"

    def _saved(self, resume: Resume, state: JobState, folder: Path, is_together: bool) -> Resume:
        random_names = self._write(state, folder, is_together)
        path, written = folder / state.file_name, state.checkpoint_in(folder / _SCRATCH / state.file_name)
        for file in written.rglob("*") if written.is_dir() else [written]:
            files.make_durable(file)
        os.replace(written, path)
        has_ranks = is_together and self._meeting.size > 1
        lines = state.lines(path, random_names, "[torch.distributed.get_rank()]" if has_ranks else "")
        missing = (*state.missing, *(() if random_names else ("the random state",)))
        if self._steps_ahead:
            missing += tuple(f"the last step of {part.name}, which has moved on" for part in state.averages())
        return dataclasses.replace(resume, state=os.fspath(path), lines=tuple(lines), missing=missing)

    def _write(self, state: JobState, folder: Path, is_together: bool = True) -> list[str]:
        """Returns the generators whose state was saved."""
        watcher, meeting = self._watcher, self._meeting
        watcher.progress.begin(f"saving the job's state, {describe_size(state.size())}")
        step = failing_step.record(watcher, self._response.alarm, self._frame)
        with (
            files.staged(folder / failing_step.file_name(world.own_rank())) as scratch,
            scratch.open("wb") as file,
        ):
            torch.save(step, file)
        (folder / _SCRATCH).mkdir(exist_ok=True)
        random: Any = step["random"]
        if is_together and meeting.size > 1:
            meeting.gather("steps written")
            names = map(failing_step.file_name, range(meeting.size) if meeting.is_writer else ())
            random = [torch.load(folder / name, weights_only=True)["random"] for name in names]
        extras = {"step": outline.symptom_step(self._response.report), "random": random}
        framework, is_ahead = state.framework, state.framework is not None and self._steps_ahead
        rewound = framework.one_update_back() if framework is not None and is_ahead else contextlib.nullcontext()
        # A framework saves the generators as they are now.
        with KeptRandomness(torch.device(name) for name in step["random"] if ":" in name), rewound:
            is_late = framework is not None and framework.resumes_after_fetching
            loadable.set_random_states(step["random at model" if is_late else "random"])
            if meeting.is_writer or state.needs_all_ranks:
                # A framework's progress bar would land in the middle of the report.
                with contextlib.redirect_stderr(io.StringIO()):
                    state.save(folder / _SCRATCH / state.file_name, extras, meeting.is_writer)
        if is_together:
            meeting.gather("state written")
        return list(step["random"])

    def _leave_notes(self, folder: Path, has_framework: bool) -> None:
        notes = self._notes._replace(has_framework=has_framework)
        with contextlib.suppress(OSError):
            store.write_file(folder, files.JOB_NOTES, notes.encode())

    @functools.cached_property
    def _notes(self) -> JobNotes:
        """They are of no use without the job's command, which a `watch` block does not have."""
        if self._response.folder is None or not (self._response.folder / files.RERUN).exists():
            return JobNotes()
        report, framework = self._response.report, frameworks.find(self._frame)
        project = Project([(frame.f_code, frame.f_lasti) for frame in user_frames(self._frame)])
        of_samples = [file for sample in report.samples for file in (*sample.files, sample.name) if file]
        paths = (os.path.join(places.START_FOLDER, path) for path in (*project.file_names(), *of_samples))
        return JobNotes(
            trainer=framework.name
            if isinstance(framework, frameworks.TrainerState | frameworks.LightningState)
            else "",
            seconds=self._response.began - (self._watcher.counts.began or self._response.began),
            given_settings=tuple(
                text for _, notes in self._watcher.optimizers.items() for text in notes.given_settings
            ),
            fingerprints=job_notes.fingerprints_of(paths),
        )


def _with_checkpoints(found: list[Checkpoint], now: int) -> Resume:
    good = [each for each in found if not each.is_spoiled]
    if not good:
        return Resume(checkpoints=tuple(found))
    return Resume(checkpoint=good[-1].path, steps_back=now - good[-1].iteration, checkpoints=tuple(found))
