"""Write one incident: the verdict first, the tensors after it, and the mark of completeness last."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy
from torch import Tensor

from whynan import portable
from whynan.diagnose import batch_fields, flattening, samples
from whynan.diagnose.finding import Finding
from whynan.excerpts import describe_error
from whynan.incident import store
from whynan.investigate import Diagnosis
from whynan.messages import say
from whynan.records import Report
from whynan.replay.trace import OutOfReach
from whynan.report import page, previews
from whynan.watcher.state import show_if_debugging
from whynan.watcher.tape import has_storage


class Filing:
    """A failure to write is said once, and costs nothing but the files."""

    def __init__(self, out: Path | None) -> None:
        self.folder: Path | None = None
        self._previews: list[previews.Preview] = []
        self._out, self._has_failed = out, False

    def _attempt(self, action: Callable[[Path], object]) -> None:
        if self._out is None or self._has_failed:
            return
        try:
            self.folder = self.folder or store.create(self._out)
            action(self.folder)
        except Exception as error:
            self._has_failed = True
            reason = error.strerror if isinstance(error, OSError) and error.strerror else describe_error(error)
            say(f"could not write the incident under {self._out}: {reason}. The report here is whole.")

    def write_report(self, report: Report) -> None:
        self._attempt(lambda folder: store.write_report(folder, report))

    def write_extra(self, name: str, data: bytes) -> None:
        self._attempt(lambda folder: store.write_file(folder, name, data))

    def write_tensors(self, diagnosis: Diagnosis) -> None:
        if self._out is None:
            return
        self._write_previews(diagnosis.finding)
        try:
            if diagnosis.symptom is not None:
                tape = flattening.flat_tape(diagnosis.finding, diagnosis.symptom)
                self._attempt(lambda folder: portable.write(folder, tape))
        except (OutOfReach, MemoryError):
            say("the step was too large to store, so this incident cannot be replayed.")
        except Exception as error:
            show_if_debugging()
            say(f"could not store the step ({describe_error(error)}), so this incident cannot be replayed.")
        self._attempt(store.mark_complete)

    def _write_previews(self, finding: Finding) -> None:
        try:
            self._previews = _previews_of(finding)
            if self._previews:
                self.write_extra("previews.json", previews.encode(self._previews))
        except Exception as error:
            show_if_debugging()
            say(f"could not draw the samples ({describe_error(error)}).")

    def finish(self, report: Report) -> None:
        self.write_report(report)
        self._attempt(
            lambda folder: store.write_file(folder, "report.html", page.render(report, self._previews).encode())
        )
        self._attempt(store.mark_complete)

    def pointer(self) -> str:
        return "" if self.folder is None or not (self.folder / "report.json").exists() else pointer_to(self.folder)


def pointer_to(folder: Path) -> str:
    relative = str(folder.relative_to(start) if folder.is_relative_to(start := _current_folder()) else folder)
    return f"More: whynan show {relative if ' ' not in relative else repr(relative)}"


def _current_folder() -> Path:
    try:
        return Path(os.environ.get("WHYNAN_START_FOLDER") or Path.cwd())
    except OSError:
        return Path("\0")


def _previews_of(finding: Finding) -> list[previews.Preview]:
    if finding.samples is None:
        return []
    group, positions = finding.samples
    fields = _as_arrays(batch_fields.at_birth(finding)[1], group.size)
    earlier = None
    if len(positions) == group.size:
        tapes = finding.alarm.tapes[: finding.alarm.tapes.index(finding.alarm.tape)]
        earlier = _as_arrays(batch_fields.on_tape(tapes[-1])[1], None) if tapes else None
    return previews.make(fields, positions, samples.dataset_indices(finding.trace, group), earlier)


def _as_arrays(fields: list[tuple[str, Tensor]], size: int | None) -> list[tuple[str, numpy.ndarray[Any, Any]]]:
    usable = [
        (name, t.detach().cpu()) for name, t in fields[:8] if has_storage(t) and t.dim() and size in (None, len(t))
    ]
    return [
        (name, (t.abs() if t.is_complex() else t.float() if t.is_floating_point() else t).numpy()) for name, t in usable
    ]
