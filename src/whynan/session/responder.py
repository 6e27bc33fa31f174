"""Answer an alarm: make it known, diagnose it, report it once, and do what `--on-fault` says.

Once a fault is certain, each stage may fail by itself, and the policy still acts. What only a diagnosis needs is
imported then, so that a healthy run does not pay for it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import random
import shutil
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch

from whynan.backend import free_memory, torch_compat, world
from whynan.backend.tensors import is_bad
from whynan.capture.alarms import Alarm, Answer
from whynan.capture.context import autocast_as
from whynan.describe.symptoms import bare_report
from whynan.diagnose.knowledge import Knowledge
from whynan.incident import store
from whynan.records import Report
from whynan.report import outline
from whynan.session import notice, ranks, recovery
from whynan.session.host import Host, fault_of
from whynan.session.repeats import Repeats
from whynan.session.response import ENDING_POLICIES, Response
from whynan.session.signals import HeldSignals
from whynan.support.excerpts import describe_error
from whynan.support.messages import say
from whynan.support.own_errors import note_swallowed, swallowing
from whynan.watcher.capturing import capture_of, clock_of
from whynan.watcher.state import Watcher

if TYPE_CHECKING:
    from whynan.diagnose.diagnosis import Diagnosis
    from whynan.session.held_back import HeldBack

MAX_INCIDENTS = 10


class Responder:
    """Called by the watcher with each alarm."""

    def __init__(self, watcher: Watcher, host: Host) -> None:
        self._watcher, self._host = watcher, host
        self._lock = threading.RLock()
        self._meetings = ranks.Meetings(watcher.progress)
        self._signals = HeldSignals(watcher.progress)
        self._announced: set[object] = set()
        self.repeats = Repeats(watcher)
        # The program is over, so there is nothing left to raise an error into.
        self.is_ending = False
        self._held_back: HeldBack | None = None

    def __call__(self, alarm: Alarm) -> Answer:
        response = Response(alarm, Report(step=alarm.step), is_certain=not alarm.tentative)
        with self._lock:
            try:
                try:
                    self._signals.hold()
                    self._respond(response)
                except Exception as error:
                    self._say_failure(response, error)
                finally:
                    try:
                        self._take_leave(response)
                    finally:
                        self._deliver_signals()
            finally:
                # No call comes before the stop, since any call can run out of memory.
                if response.is_certain and response.policy in ENDING_POLICIES:
                    self._host.stop(response.report, response.folder)
        if not response.is_certain:
            return Answer.HARMLESS
        if response.policy == "raise":
            with self._neutral():
                fault = fault_of(response.report, response.folder)
            raise fault
        return Answer.dropping(response.report) if response.policy == "skip" else Answer.GO_ON

    def close(self, is_process_ending: bool) -> None:
        self.repeats.close()
        if self._held_back is not None:
            self._held_back.say_what_was_held()
            if not is_process_ending:
                self._held_back.lift()

    def _take_leave(self, response: Response) -> None:
        """The other ranks are let go last of all, since their launcher ends this one as soon as one of them exits."""
        if not response.is_certain:
            return
        printed = response.first_report or response.report
        with swallowing():
            if response.ends_the_run:
                self._host.point_to(printed, response.folder)
            elif response.fails_the_run:
                with self._neutral():
                    self._host.fail_at_end(printed, response.folder)
        if response.meeting is not None:
            with swallowing():
                response.meeting.part(response.folder)

    def _deliver_signals(self) -> None:
        try:
            self._signals.deliver()
        except Exception as error:
            self._watcher.let_through(error)
            raise

    def _say_failure(self, response: Response, error: Exception) -> None:
        note_swallowed()
        free_memory.release(error)
        if response.is_certain:
            if response.folder is None and not response.is_reported and self._host.writes_incident:
                with swallowing():
                    response.folder = store.create(self._watcher.settings.out)
                    store.write_report(response.folder, response.report)
            rest = "Putting things back" if response.is_reported else "The rest of the report"
            say(f"{outline.in_one_line(response.report)} {rest} failed ({describe_error(error)}).")

    def _respond(self, response: Response) -> None:
        alarm, watcher = response.alarm, self._watcher
        with torch_compat.without_modes():
            self._choose_policy(response)
            if response.policy == "continue" and (key := self.repeats.cause_of_aftermath(alarm)) is not None:
                self.repeats.note(alarm, key, is_let_through=True)
                self.repeats.count_again(key)
                response.is_certain = True
                return
        if response.is_certain and response.ends_the_run:
            self._host.mark_fault()
        response.report = bare_report(alarm, world.own_rank())
        with swallowing():
            clock = clock_of(watcher, alarm)
            response.report = dataclasses.replace(
                response.report, iteration=clock.iteration_at(alarm.step), counts_from_resume=clock.is_since_resume
            )
        meeting = response.meeting = self._meetings.join(self.repeats.position(alarm)[1])
        if response.is_certain:
            # The full report says and records it all again.
            with swallowing():
                self._give_notice(response, meeting)
        try:
            with self._neutral():
                with watcher.progress.shown():
                    self._diagnose(response, meeting)
                    if not response.is_certain:
                        meeting.withdraw()
                        return
                    self._report(response, meeting)
                if response.policy == "pdb" and meeting.is_writer and response.diagnosis is not None:
                    from whynan.session import debugger

                    if response.publication is not None:
                        response.publication.print_ending(response.report)
                    debugger.debug(response.diagnosis)
        finally:
            if response.is_certain:
                self._conclude(response, meeting)

    def _choose_policy(self, response: Response) -> None:
        alarm, settings = response.alarm, self._watcher.settings
        wanted = response.policy = settings.on_fault
        if alarm.symptom.is_fatal or (wanted == "raise" and self.is_ending):
            response.policy = "pdb" if wanted == "pdb" else "stop"
        elif wanted in ("stop", "skip") and self._can_train_on(alarm):
            response.policy, response.fails_the_run = "continue", True
        elif wanted == "skip" and not alarm.symptom.has_update:
            response.policy = "continue"  # There is no update left to drop.
        elif wanted == "skip":
            # The checks below can run out of memory. The run must then stop, and not make the update.
            response.policy = "stop"
            can_skip = alarm.can_skip and not alarm.symptom.is_row_of_skips
            if not can_skip or recovery.weights_after(alarm, True) == "overwritten":
                response.refusal = "this update cannot be undone, so the run stops."
            elif self.repeats.row_with(alarm) > settings.max_skips:
                response.refusal = f"giving up after {settings.max_skips} skips in a row."
            else:
                response.policy = "skip"

    def _can_train_on(self, alarm: Alarm) -> bool:
        has_training = bool(self._watcher.counts.passes or len(self._watcher.optimizers))
        return alarm.symptom.is_in_evaluation and has_training and self._host.trains_on and not self.is_ending

    def _give_notice(self, response: Response, meeting: ranks.Meeting) -> None:
        alarm, host = response.alarm, self._host
        if not meeting.is_first_to("give notice"):
            return
        signature = alarm.symptom.kind, alarm.site, self.repeats.position(alarm)[0]
        if (host.prints_report or response.policy != "stop") and (
            response.ends_the_run or signature not in self._announced
        ):
            self._announced.add(signature)
            notice.announce(response.report, meeting.size)
        if host.writes_incident:
            response.folder = notice.record(response.report, self._watcher.settings.out)
            meeting.post_notice(response.folder)
        if response.folder is not None and response.ends_the_run:
            # So that `whynan rerun` works even if the process is killed during the diagnosis.
            for name, data in host.extras(response.report).items():
                store.write_file(response.folder, name, data)

    def _diagnose(self, response: Response, meeting: ranks.Meeting) -> None:
        alarm = response.alarm
        self._watcher.progress.begin("loading the diagnosis")
        try:
            verdict = torch_compat.with_native_warnings_in_python(lambda: self._investigate(alarm, meeting))
        except Exception as error:
            note_swallowed()
            free_memory.release(error)
            response.is_certain = not alarm.is_unproven()
            bare = bare_report(alarm, response.report.rank, error)
            response.report = dataclasses.replace(bare, iteration=response.report.iteration)
        else:
            response.is_certain = verdict is not None
            response.report, response.diagnosis = verdict or (response.report, None)
        if response.is_certain and response.policy in ("skip", "raise") and not alarm.symptom.is_in_evaluation:
            is_in_step = ranks.is_agreed(self._watcher, alarm) or meeting.has_everyone()
            if not is_in_step:
                response.policy = "stop"
                response.refusal = "the other ranks did not see this fault and would make the update, so the run stops."
        if response.is_certain and response.fails_the_run and _is_model_spoiled(response):
            # It is no fault of evaluation alone, and the next checkpoint would hold it.
            response.policy, response.fails_the_run = "stop", False
        if response.is_certain and response.ends_the_run:
            self._host.mark_fault()
        if response.is_certain and alarm.tentative and self._host.writes_incident and meeting.size == 1:
            response.folder = notice.record(response.report, self._watcher.settings.out)

    def _investigate(self, alarm: Alarm, meeting: ranks.Meeting) -> tuple[Report, Diagnosis] | None:
        """Alone if that will do, and otherwise with every rank replaying."""
        from whynan.investigate import investigate

        if torch.cuda.is_initialized() and not alarm.symptom.has_lost_device:
            torch.cuda.synchronize()  # A side stream may still be writing what a replay is about to save and rewind.
        capture, verdict = capture_of(self._watcher, alarm), None
        if meeting.size == 1 or not alarm.is_sharded or alarm.is_after_update:
            verdict = investigate(capture)
            reproduction = None if verdict is None else verdict[1].reproduction
            if meeting.size == 1 or reproduction is None or not reproduction.needs_other_ranks:
                return verdict
        if capture.has_tape and meeting.can_replay_together():
            return investigate(capture, is_together=True)
        return verdict or investigate(capture)

    def _report(self, response: Response, meeting: ranks.Meeting) -> None:
        alarm, report, diagnosis, repeats = response.alarm, response.report, response.diagnosis, self.repeats
        environment = report.environment | ({"ranks": str(meeting.size)} if meeting.size > 1 else {})
        is_weight_guilty = diagnosis is not None and diagnosis.upstream.ends_at_trained_weight
        is_spoiled = report.onset is not None or (report.cause == "overflow" and is_weight_guilty)
        weights = recovery.described_weights(alarm, response.policy != "continue", is_spoiled)
        if weights == "restored" and report.onset is not None and report.onset.step < report.step:
            weights = "diverged"  # Only the last of the harmful updates is undone.
        guilty = None if diagnosis is None else diagnosis.blame.state
        if weights == "intact" and guilty is not None and is_bad(guilty.tensor):
            weights = "non-finite"
        report = dataclasses.replace(report, rank=world.own_rank(), weights=weights, environment=environment)
        response.report = report
        owned = None if diagnosis is None else diagnosis.state
        key = repeats.key_of(alarm, report, None if owned is None else owned.tensor)
        repeats.note(alarm, key, is_let_through=response.policy == "continue")
        if response.policy == "skip":
            repeats.note_skip(key, report)
        meeting.choose_writer(
            Knowledge.NONE if diagnosis is None else diagnosis.knowledge, None if response.ends_the_run else key
        )
        across_ranks = meeting.count_cause(key) if meeting.is_writer else 0
        is_repeat = key in repeats.seen or across_ranks > 1
        has_incident = key in repeats.seen and repeats.seen[key][1].folder is not None
        # The fault that ends a run always has an incident, however many came before.
        is_over_the_cap = len(repeats.seen) >= MAX_INCIDENTS and not response.ends_the_run
        is_new = meeting.is_writer and (not is_repeat or (response.ends_the_run and not has_incident))
        if response.folder is not None and (is_over_the_cap or not is_new):
            shutil.rmtree(response.folder, ignore_errors=True)
            response.folder = None
        if is_new:
            from whynan.session.publishing import Publication

            self._watcher.note_new_fault()
            response.report = repeats.with_skipped_items(key, report)
            response.publication = Publication(response, self._host, self._watcher.settings, is_over_the_cap)
            repeats.seen[key] = response.report, response.publication.filing
            response.publication.begin(meeting.size)
            repeats.seen[key] = response.report, response.publication.filing
        elif meeting.is_writer:
            repeats.count_again(key, across_ranks)
            if response.ends_the_run and not response.refusal and not self.is_ending:
                response.refusal = f"the run stops here. {report.symptom.text.rstrip('.')}."
            if key in repeats.seen:
                response.first_report, response.folder = repeats.seen[key][0], repeats.seen[key][1].folder
        response.is_reported = True

    def _conclude(self, response: Response, meeting: ranks.Meeting) -> None:
        """Whatever became of the report."""
        alarm, policy = response.alarm, response.policy
        try:
            if policy != "continue" and alarm.symptom.test_entry is None:
                # Should that fail, the run must not go on.
                response.policy = "stop"
                with torch_compat.without_modes():
                    recovery.restore(alarm, keeps_finite_buffers=policy == "skip")
                response.policy = policy
            if response.policy in (*ENDING_POLICIES, "raise") and self._host.trains_on:
                from whynan.session.saving import Saving

                with self._neutral(), self._watcher.progress.shown():
                    resume = Saving(self._watcher, response, meeting).run()
                if resume is not None:
                    response.report = dataclasses.replace(response.report, resume=resume)
        finally:
            try:
                self._finish_reports(response, meeting)
            finally:
                self._protect_files(response)

    def _finish_reports(self, response: Response, meeting: ranks.Meeting) -> None:
        report = response.report
        with self._neutral():
            if response.publication is not None:
                response.publication.finish(report)
                self.repeats.note_final(report, response.publication.filing)
            if response.refusal and meeting.is_writer:
                say(f"{response.refusal} The fault: {report.cause} at {report.birth.file}:{report.birth.line}.")
            if response.ends_the_run:
                # By the time of the exit, a launcher may have ended this process, or its writes may be held back.
                self.repeats.close()

    def _protect_files(self, response: Response) -> None:
        alarm, weights = response.alarm, response.report.weights
        if weights == "unknown" and alarm.weights != "intact":
            weights = recovery.weights_after(alarm, will_restore=response.policy != "continue")
        is_spoiled = weights in ("overwritten", "non-finite")
        is_let_through = response.policy == "continue" and alarm.symptom.has_update
        if is_spoiled or is_let_through:
            self._watcher.note_reported_bad_weights()
        if is_spoiled and response.ends_the_run and not self.is_ending and self._held_back is None:
            from whynan.session.held_back import HeldBack

            self._held_back = HeldBack(response.folder, self._watcher.shared_folder)

    @contextlib.contextmanager
    def _neutral(self) -> Iterator[None]:
        """An alarm can come under any of the script's modes. Libraries that a report uses draw from `random`."""
        with (
            torch_compat.without_modes(),
            torch.inference_mode(False),
            torch.no_grad(),
            autocast_as(()),
            torch_compat.compiler_off(),
            contextlib.ExitStack() as afterwards,
        ):
            afterwards.callback(random.setstate, random.getstate())
            yield


def _is_model_spoiled(response: Response) -> bool:
    guilty = None if response.diagnosis is None else response.diagnosis.blame.state
    has_bad_weight = guilty is not None and guilty.is_parameter and is_bad(guilty.tensor)
    return has_bad_weight or response.report.onset is not None or recovery.has_spoiled_buffer(response.alarm)
