"""`whynan export`: pack an incident for a bug report."""

from __future__ import annotations

import hashlib
import itertools
from pathlib import Path
from typing import TYPE_CHECKING

from whynan.errors import UsageError
from whynan.incident import archive, files, store, strict_json
from whynan.records import Report
from whynan.report import markdown, page, previews, sharing
from whynan.support import janitor
from whynan.support.numbers import describe_size
from whynan.support.printout import columns

if TYPE_CHECKING:
    from whynan.portable.script import Script

# In the order in which they get room in the archive.
_WITH_TENSORS = (files.STORED_STEP, files.TENSORS, files.PREVIEWS)
# Also written beside the archive.
_LOOSE = {files.SUMMARY: "summary to paste", files.SCRIPT: "the failing operator; needs only torch"}

_PRIVATE = (
    "An incident holds model weights and training data, and so do this archive and any script.\n"
    "Share them only where you would share those. `whynan export --no-tensors` leaves them out.\n"
    "The summary quotes lines of your code and a few figures, and no item's name or text."
)
_NO_TENSORS = (
    "The archive holds no tensors, so it cannot be replayed, and no value, key, text or file name of your data.\n"
    "It quotes lines of your code with their strings blanked, module names, shapes and the losses."
)
_ONLY_REPORT = (
    "The archive holds no tensors, so it cannot be replayed. Its report quotes values, texts and file names of your\n"
    "data. `whynan export --no-tensors` leaves those out."
)


def export_incident(folder: Path, destination: Path, *, with_tensors: bool) -> list[str]:
    """Write an archive, a summary and perhaps a script into `destination`. Returns the lines that say so."""
    report = store.read_report(folder)
    # The same incident always gets the same name, and two incidents never overwrite each other.
    stem = f"whynan-{hashlib.sha256(strict_json.encode(report)).hexdigest()[:8]}"
    report = sharing.for_export(report)
    if not with_tensors:
        report, stem = sharing.without_data(report), f"{stem}-no-tensors"

    generated = {files.REPORT: strict_json.encode(report)}
    script = None
    copied: dict[str, Path] = {}
    remarks: list[str] = []
    if with_tensors and not store.is_complete(folder):
        remarks.append("The incident is unfinished, so only its report was packed.")
    elif with_tensors:
        copied = _files_that_fit(folder, remarks)
        # Drawn again: the stored page names the incident's path, and an older one may show a secret.
        generated[files.PAGE] = page.render(report, previews.load(folder)).encode()
        script = _script(folder, report, remarks) if report.spike is None else None
    if script is not None:
        generated[files.SCRIPT] = script.text.encode()
    attached = markdown.Attachments(
        archive=f"{stem}.zip",
        can_be_replayed={files.STORED_STEP, files.TENSORS} <= copied.keys(),
        script="" if script is None else f"{stem}.py",
        script_heading="" if script is None else script.heading,
    )
    generated[files.SUMMARY] = markdown.render(sharing.for_pasting(report), attached).encode()

    try:
        written = _write(destination, stem, generated, copied)
    except OSError as error:
        raise UsageError(f"cannot write to {destination}: {error.strerror or error}") from None
    notice = _PRIVATE if copied else _ONLY_REPORT if with_tensors else _NO_TENSORS
    return [*columns(written), "", *remarks, notice.replace("tensors`", f"tensors {store.as_argument(folder)}`")]


def _write(destination: Path, stem: str, generated: dict[str, bytes], copied: dict[str, Path]) -> list[tuple[str, str]]:
    """Each file's path and purpose. A kill leaves whole files, and nothing else."""
    destination.mkdir(parents=True, exist_ok=True)
    with janitor.scratch_folder(".whynan-", destination) as scratch:
        packed = scratch / f"{stem}.zip"
        archive.pack(packed, {**generated, **copied})
        purposes = {packed: f"archive to attach, {describe_size(packed.stat().st_size)}"}
        for name, purpose in _LOOSE.items():
            if name in generated:
                loose = packed.with_suffix(Path(name).suffix)
                files.write_bytes(loose, generated[name])
                purposes[loose] = purpose
        return [(str(path.replace(_place_for(path, destination))), purpose) for path, purpose in purposes.items()]


def _place_for(written: Path, destination: Path) -> Path:
    """An earlier summary or script of this name may have been edited since."""
    others = (f"{written.stem}-{number}{written.suffix}" for number in itertools.count(2))
    places = (destination / name for name in itertools.chain([written.name], others))
    if written.suffix == ".zip":
        return next(places)
    return next(place for place in places if not place.exists() or place.read_bytes() == written.read_bytes())


def _files_that_fit(folder: Path, remarks: list[str]) -> dict[str, Path]:
    # The report and its summary are always packed.
    room = archive.MAX_UNPACKED_BYTES - 2 * store.MAX_REPORT_BYTES
    chosen = {}
    for name in _WITH_TENSORS:
        if not store.has_file(folder, name):
            continue
        size = files.size_of(folder, name)
        if size > room:
            limit = describe_size(archive.MAX_UNPACKED_BYTES)
            remarks.append(f"{name} ({describe_size(size)}) was left out: an archive holds at most {limit}.")
        else:
            room -= size
            chosen[name] = store.checked_path(folder, name)
    return chosen


def _script(folder: Path, report: Report, remarks: list[str]) -> Script | None:
    """Always made afresh: a script that arrived in an untrusted archive is never passed on."""
    if not store.has_file(folder, files.STORED_STEP):
        remarks.append("There is no script: the incident holds no stored step.")
        return None

    # Imported late: the rest of an export works without torch.
    from whynan.portable import failing_call, reader, script

    try:
        verdict = "unknown" if report.kernel is None else report.kernel.verdict
        made = script.build(reader.read(folder), verdict, report.environment)
    except failing_call.NoScript as reason:
        remarks.append(f"There is no script: {reason}.")
        return None
    if not made.fails_here:
        remarks.append("The operator did not fail here on copies of its operands, so the script holds them unshrunk.")
    return made
