"""Answer an alarm: diagnose it, report it once, and do what `--on-fault` says."""

from __future__ import annotations

import contextlib
import dataclasses
import signal
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

import torch
from rich.text import Text

from whynan import torch_compat
from whynan.excerpts import describe_error
from whynan.fixes.search import FixSearch
from whynan.investigate import Diagnosis, investigate
from whynan.messages import say
from whynan.records import Report
from whynan.report import terminal, wording
from whynan.response import debugger, ranks, recovery
from whynan.response.filing import Filing
from whynan.response.host import Host
from whynan.torch_compat import with_native_warnings_in_python as quietly
from whynan.watcher.alarms import Alarm, Answer
from whynan.watcher.context import autocast_as
from whynan.watcher.state import Watcher, show_if_debugging

# Other ranks wait meanwhile, perhaps in a collective that has a time limit.
_DISTRIBUTED_FIX_SECONDS = 20.0
_MAX_INCIDENTS = 10
# These come after the fact: there is no update left to drop.
_UNSKIPPABLE = ("output", "crash", "collate")


class Responder:
    def __init__(self, watcher: Watcher, host: Host) -> None:
        self._watcher, self._host = watcher, host
        self._seen: dict[str, tuple[Report, Filing]] = {}
        self._last: tuple[int, str] | None = None
        self._in_a_row = 0
        self._terminated = False

    def __call__(self, alarm: Alarm) -> Answer:
        settings = self._watcher.settings
        follows_last = self._last is not None and alarm.step - self._last[0] <= 1
        if settings.on_fault == "continue" and self._last is not None and follows_last and alarm.kind != "crash":
            # Once the weights are NaN every step is, and there is nothing new to find.
            self._last = alarm.step, self._last[1]
            self._count_again(self._last[1])
            return Answer.GO_ON
        self._in_a_row = self._in_a_row + 1 if follows_last else 1
        policy = self._policy_for(alarm)
        with self._neutral(), self._finishing_despite_sigterm():
            meeting = ranks.Meeting(alarm.step, lambda: self._terminated)
            diagnosis = quietly(lambda: self._diagnose(alarm, meeting))
            if diagnosis is None:
                meeting.withdraw()
                return Answer.HARMLESS
            report, folder = self._report(diagnosis, meeting, policy)
        if policy == "continue":
            return Answer.GO_ON
        if policy == "skip":
            return Answer.SKIP
        if settings.on_fault == "skip" and alarm.kind not in _UNSKIPPABLE:
            say(
                f"giving up after {settings.max_skips} skips in a row."
                if self._in_a_row > settings.max_skips
                else "this update cannot be undone, so the run stops."
            )
        self._host.stop(report, folder)
        return Answer.GO_ON

    def _policy_for(self, alarm: Alarm) -> str:
        settings = self._watcher.settings
        if alarm.kind in ("crash", "collate"):
            return "pdb" if settings.on_fault == "pdb" else "stop"
        if settings.on_fault != "skip":
            return settings.on_fault
        if alarm.kind in _UNSKIPPABLE:
            return "continue"
        is_lost = alarm.kind == "scaler" or recovery.weights_after(alarm, True) == "overwritten"
        return "stop" if is_lost or self._in_a_row > settings.max_skips else "skip"

    def _diagnose(self, alarm: Alarm, meeting: ranks.Meeting) -> Diagnosis | None:
        is_sharded = alarm.is_sharded and not alarm.is_after_update
        diagnosis = None if is_sharded and meeting.size > 1 else investigate(self._watcher, alarm)
        if meeting.size > 1 and (is_sharded or (diagnosis is not None and diagnosis.finding.needs_other_ranks)):
            if not self._watcher.settings.light and meeting.can_replay_together():
                return investigate(self._watcher, alarm, is_together=True)
            return diagnosis or investigate(self._watcher, alarm)
        return diagnosis

    def _report(self, diagnosis: Diagnosis, meeting: ranks.Meeting, policy: str) -> tuple[Report, Path | None]:
        alarm, report = diagnosis.finding.alarm, diagnosis.report
        environment = report.environment | ({"ranks": str(meeting.size)} if meeting.size > 1 else {})
        weights = recovery.weights_after(alarm, policy != "continue")
        if alarm.weights == "intact" and report.cause in ("bad-state", "uninitialized") and weights == "overwritten":
            weights = "unknown"  # They may have been so from the start.
        report = dataclasses.replace(report, rank=ranks.own_rank(), weights=weights, environment=environment)
        key = f"{report.cause} {report.birth.file}:{report.birth.line}"
        self._last = alarm.step, key
        folder = None
        if policy in ("stop", "pdb") and not alarm.is_device_lost:
            self._host.mark_fault()
        is_writer = meeting.should_write(diagnosis.knowledge)
        try:
            across_ranks = meeting.count_cause(key) if is_writer else 0
            if is_writer and (key in self._seen or across_ranks > 1 or len(self._seen) >= _MAX_INCIDENTS):
                self._count_again(key, across_ranks)
                folder = self._seen[key][1].folder if key in self._seen else None
            elif is_writer:
                try:
                    report, folder = self._publish(diagnosis, report, key, policy, meeting.size)
                except Exception as error:
                    # The fault is certain, so the policy still has to act.
                    show_if_debugging()
                    say(f"{wording.headline(report)}. The rest of the report failed ({describe_error(error)}).")
            if policy == "pdb" and is_writer:
                debugger.debug(diagnosis.finding)
            if policy != "continue":
                recovery.restore(alarm)
            if policy in ("stop", "pdb") and is_writer and self._watcher.settings.save_state:
                self._save_state(alarm, folder)
        finally:
            if is_writer:
                meeting.finish()
        if not is_writer:
            meeting.wait_for_writer()
        return report, folder

    def _publish(
        self, diagnosis: Diagnosis, report: Report, key: str, policy: str, world: int
    ) -> tuple[Report, Path | None]:
        host, finding = self._host, diagnosis.finding
        is_printed = host.prints_report or policy != "stop"
        filing = Filing(self._watcher.settings.out if host.writes_incident else None)
        filing.write_report(report)
        if is_printed:
            with contextlib.suppress(AttributeError, OSError, ValueError):
                sys.stdout.flush()
            terminal.show([Text(), *terminal.Screen(report).verdict()], sys.stderr)
        for name, data in host.extras(finding.alarm, report).items():
            filing.write_extra(name, data)
        filing.write_tensors(diagnosis)
        seconds = self._watcher.settings.fix_seconds
        if diagnosis.symptom is not None and seconds and not finding.is_together and not self._terminated:
            try:
                search = FixSearch(
                    finding, min(seconds, _DISTRIBUTED_FIX_SECONDS) if world > 1 else seconds, lambda: self._terminated
                )
                report = dataclasses.replace(report, fixes=quietly(search.run))
            except Exception as error:
                show_if_debugging()
                report = dataclasses.replace(
                    report, unseen=(*report.unseen, f"Fixes: the search failed ({describe_error(error)}).")
                )
        filing.finish(report)
        self._seen[key] = report, filing
        if is_printed:
            screen = terminal.Screen(report)
            action = {"skip": "This update is skipped. ", "continue": "The run goes on. "}.get(policy, "")
            terminal.show([*screen.fixes(), *screen.footer(action + filing.pointer())], sys.stderr)
        return report, filing.folder

    def _count_again(self, key: str, across_ranks: int = 0) -> None:
        if key in self._seen:
            report, filing = self._seen[key]
            report = dataclasses.replace(report, occurrences=max(report.occurrences + 1, across_ranks))
            self._seen[key] = report, filing
            # At powers of two, so that a fault on every step does not mean a write on every step.
            if report.occurrences.bit_count() == 1:
                filing.write_report(report)

    def close(self) -> None:
        """Bring the counts up to date."""
        for report, filing in self._seen.values():
            if report.occurrences > 1:
                filing.finish(report)
                place = f"{report.birth.file}:{report.birth.line}"
                say(f"the fault at {place} ({report.cause}) was seen {report.occurrences} times.")
        self._seen.clear()

    def _save_state(self, alarm: Alarm, folder: Path | None) -> None:
        out = self._watcher.settings.out
        try:
            out.mkdir(parents=True, exist_ok=True)
            say(
                recovery.save_state(self._watcher, alarm, out / f"{'last' if folder is None else folder.name}-state.pt")
            )
        except (OSError, RuntimeError) as error:
            say(f"could not save the state: {describe_error(error)}")

    @contextlib.contextmanager
    def _neutral(self) -> Iterator[None]:
        """An alarm can come under any of the script's modes."""
        with (
            torch_compat.without_modes(),
            torch.inference_mode(False),
            torch.no_grad(),
            autocast_as(()),
            torch_compat.compiler_off(),
        ):
            yield

    @contextlib.contextmanager
    def _finishing_despite_sigterm(self) -> Iterator[None]:
        """A scheduler or a launcher gives some seconds of grace. They go to the verdict, and the signal follows."""
        if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) is None:
            yield
            return
        previous = signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_terminated", True))
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, previous)
            if self._terminated:
                self._terminated = False
                signal.raise_signal(signal.SIGTERM)
