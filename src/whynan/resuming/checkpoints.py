"""Which of the job's own checkpoints still exist, and which of those are from before the harm."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from whynan.capture import checkpoints
from whynan.capture.checkpoints import Written
from whynan.capture.provenance import Load
from whynan.records import Checkpoint, Report
from whynan.report import outline
from whynan.watcher.state import Watcher

# A folder with one of these is a single checkpoint: the Trainer's, Accelerate's, or torch's distributed one.
_MARKS = ("trainer_state.json", "random_states_0.pkl", ".metadata")
_OPTIMIZERS_IN_TURN, _MOST_LISTED = 8, 50


def of_job(
    watcher: Watcher, report: Report, optimizer: Any, steps_ahead: int, guilty_files: Iterable[str]
) -> list[Checkpoint]:
    """Oldest first. `optimizer` is the failing model's. `steps_ahead` updates have been counted since the fault.

    The trail of the fault ends at `guilty_files`.
    """
    now, last_good = outline.symptom_step(report) + steps_ahead, _last_good_step(report)
    in_turn = {update[5] for update in list(watcher.history.updates)[-_OPTIMIZERS_IN_TURN:]}
    updates = {notes.serial: notes.steps for _, notes in watcher.optimizers.items() if notes.serial in in_turn}
    updates[0] = watcher.counts.step
    steps, has_loaded_bad_values = dict[str, int](), False
    at_start = now - max((count for serial, count in updates.items() if serial), default=updates[0])
    for load in _loads(watcher) if at_start > 0 or report.counts_from_resume else ():
        if load.file is not None and not load.step and os.path.exists(load.file.path):
            steps[whole_checkpoint(os.path.abspath(load.file.path))] = at_start
            has_loaded_bad_values |= bool(load.bad_keys)
    loaded = set(steps)
    own = watcher.optimizers.get(optimizer)
    # The report counts this one's updates, unless it has taken the model over from another.
    counter = None if own is None or own.earlier_steps or watcher.counts.counts_passes else own.serial
    updates |= {} if own is None else {own.serial: own.steps}
    for written in checkpoints.noted_in(watcher.shared_folder):
        path = _present_path(written)
        if path is not None and (written.has_weights or whole_checkpoint(path) != path):
            steps.pop(whole_checkpoint(path), None)
            # One of another model, such as an earlier fold's, is no checkpoint of this one.
            serial, updates_then = counter or written.optimizer, dict(written.updates)
            if serial in updates and serial in updates_then:
                steps[whole_checkpoint(path)] = now - updates[serial] + updates_then[serial]
    # A finite value can be as bad, such as a negative variance. Under the user's own root, the code may be wrong.
    is_impossible = report.cause == "domain" and report.birth.library is not None
    is_from_checkpoint = any(whole_checkpoint(os.path.abspath(path)) in loaded for path in guilty_files)
    if (report.cause == "bad-state" and has_loaded_bad_values) or (is_impossible and is_from_checkpoint):
        last_good = -1
    found = [Checkpoint(path=path, iteration=step, is_spoiled=step > last_good) for path, step in steps.items()]
    return sorted(found, key=lambda each: each.iteration)[-_MOST_LISTED:]


def _last_good_step(report: Report) -> int:
    if report.onset is not None:
        return report.onset.iteration
    if report.weights == "diverged":
        return -1  # Nothing shows when it began.
    is_lasting = report.weights == "non-finite" and report.stage != "setup" and report.iteration is not None
    return report.iteration or 0 if is_lasting else outline.symptom_step(report)


def _loads(watcher: Watcher) -> Iterator[Load]:
    of_modules = [notes.loaded for _, notes in watcher.provenance.modules.items() if notes.loaded is not None]
    of_optimizers = (load for _, load in watcher.provenance.optimizer_loads.items())
    # A file with nothing but an optimizer's state is a checkpoint only as a part of its folder.
    in_folders = (load for load in of_optimizers if load.file and whole_checkpoint(load.file.path) != load.file.path)
    counted = [load for load in of_modules if load.file is not None and load.file.counts]
    yield from list(in_folders) or counted or of_modules[-1:]


def whole_checkpoint(path: str) -> str:
    folder = os.path.dirname(path)
    return folder if any(os.path.exists(os.path.join(folder, mark)) for mark in _MARKS) else path


def _present_path(written: Written) -> str | None:
    """The file may have been renamed since, or the folder that it is in."""
    if not written.inode:
        return written.path
    path = Path(written.path)
    try:
        if path.exists():
            return written.path
        if path.parent.is_dir():
            return next((entry.path for entry in os.scandir(path.parent) if entry.inode() == written.inode), None)
        renamed = (folder / path.name for folder in path.parent.parent.iterdir())
        return next((str(each) for each in renamed if each.exists() and each.stat().st_ino == written.inode), None)
    except OSError:
        return None
