"""Write one incident: the verdict first, the tensors after it, and the mark of completeness last."""

from __future__ import annotations

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from whynan.backend import free_memory
from whynan.diagnose.diagnosis import Diagnosis
from whynan.incident import store
from whynan.records import Report
from whynan.support.excerpts import describe_error
from whynan.support.messages import say
from whynan.support.own_errors import note_swallowed

_SHARE_OF_FREE_DISK = 0.05


class Filing:
    """A failure to write is said once, and costs nothing but the files. Each part imports what it alone needs."""

    def __init__(self, out: Path | None, folder: Path | None = None) -> None:
        self.folder = folder
        self._previews: list[Any] = []
        self._out, self._has_failed = out, False

    def _attempt(self, action: Callable[[Path], object]) -> None:
        if self._out is None or self._has_failed:
            return
        try:
            self.folder = self.folder or store.create(self._out)
            action(self.folder)
        except Exception as error:
            note_swallowed()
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
        diagnosis.capture.progress.begin("storing the step")
        self._write_previews(diagnosis)
        try:
            if diagnosis.reproduction is not None and (symptom := diagnosis.reproduction.symptom) is not None:
                from whynan import portable
                from whynan.portable import flattening

                birth = diagnosis.blame.birth if diagnosis.blame.arrived is None and diagnosis.spike is None else None
                stored = flattening.flatten(diagnosis.trace, symptom, birth and birth.point, diagnosis.capture.names)
                self._attempt(lambda folder: portable.write(folder, stored, _room_in(folder)))
        except Exception as error:
            note_swallowed()
            free_memory.release(error)
            reason = "it is too large" if free_memory.is_out_of_memory(error) else describe_error(error)
            say(f"could not store the step ({reason}), so this incident cannot be replayed.")

    def _write_previews(self, diagnosis: Diagnosis) -> None:
        try:
            from whynan.describe.previews import previews_of
            from whynan.report import previews

            self._previews = previews_of(diagnosis)
            if self._previews:
                self.write_extra("previews.json", previews.encode(self._previews))
        except Exception as error:
            note_swallowed()
            say(f"could not draw the samples ({describe_error(error)}).")

    def finish(self, report: Report) -> None:
        def write_page(folder: Path) -> None:
            from whynan.report import page
            from whynan.source.patch import Patch
            from whynan.source.places import START_FOLDER

            document = page.render(report, self._previews, self.argument(), Patch(Path(START_FOLDER), True))
            store.write_file(folder, "report.html", document.encode())

        self.write_report(report)
        self._attempt(write_page)
        self._attempt(store.mark_complete)

    def argument(self) -> str | None:
        """How a command names the incident. None if none was written."""
        has_report = self.folder is not None and (self.folder / "report.json").exists()
        return store.as_argument(self.folder) if self.folder is not None and has_report else None


def _room_in(folder: Path) -> int:
    """A sweep's incidents are all kept, and must not fill the disk that its checkpoints go to."""
    from whynan.portable.writer import LIMIT_BYTES

    return min(LIMIT_BYTES, int(shutil.disk_usage(folder).free * _SHARE_OF_FREE_DISK))
