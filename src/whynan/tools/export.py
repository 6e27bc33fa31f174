"""`whynan export`: pack an incident for a bug report."""

from __future__ import annotations

import hashlib
from dataclasses import replace
from pathlib import Path

from whynan.errors import UsageError
from whynan.incident import archive, files, store, strict_json
from whynan.records import Report
from whynan.report import markdown
from whynan.support.numbers import describe_size
from whynan.support.printout import columns

# In the order in which they get room in the archive.
_WITH_TENSORS = (files.TAPE, files.TENSORS, files.PREVIEWS, files.PAGE)
# Also written beside the archive.
_LOOSE = {files.SUMMARY: "summary to paste", files.SCRIPT: "the failing operator; needs only torch"}

_PRIVATE = (
    "An incident holds model weights and training data, and so do this archive and any script.\n"
    "Share them only where you would share those. `whynan export --no-tensors` leaves them out."
)
_NO_TENSORS = (
    "The archive holds no tensors, so it cannot be replayed. It still quotes source lines, file and module names\n"
    "and single figures such as the loss: read the summary before you share it."
)


def export_incident(folder: Path, destination: Path, *, with_tensors: bool) -> list[str]:
    """Write an archive, a summary and perhaps a script into `destination`. Returns the lines that say so."""
    report = store.read_report(folder)
    # The same incident always gets the same name, and two incidents never overwrite each other.
    stem = f"whynan-{hashlib.sha256(strict_json.encode(report)).hexdigest()[:8]}"
    if not with_tensors:
        report, stem = _without_data(report), f"{stem}-no-tensors"

    generated = {files.REPORT: strict_json.encode(report), files.SUMMARY: markdown.render(report).encode()}
    copied: dict[str, Path] = {}
    remarks: list[str] = []
    if with_tensors and not store.is_complete(folder):
        remarks.append("The incident is unfinished, so only its report was packed.")
    elif with_tensors:
        copied = _files_that_fit(folder, remarks)
        generated |= _script(folder, remarks) if report.spike is None else {}

    try:
        destination.mkdir(parents=True, exist_ok=True)
        packed = destination / f"{stem}.zip"
        archive.pack(packed, {**generated, **copied})
        written = [(str(packed), f"archive to attach, {describe_size(packed.stat().st_size)}")]
        for name, purpose in _LOOSE.items():
            if name in generated:
                path = packed.with_suffix(Path(name).suffix)
                files.write_bytes(path, generated[name])
                written.append((str(path), purpose))
    except OSError as error:
        raise UsageError(f"cannot write to {destination}: {error.strerror or error}") from None
    return [*columns(written), "", *remarks, _PRIVATE if copied else _NO_TENSORS]


def _without_data(report: Report) -> Report:
    """Without the samples' text and files, and without ranges, whose ends are two actual values of the data."""
    report = replace(report, samples=tuple(replace(s, fields={}, files=(), token=None) for s in report.samples))
    if report.batch is None:
        return report
    fields = tuple(replace(field, finite_range=None) for field in report.batch.fields)
    return replace(report, batch=replace(report.batch, fields=fields, oddity=""))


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


def _script(folder: Path, remarks: list[str]) -> dict[str, bytes]:
    """Always made afresh: a script that arrived in an untrusted archive is never passed on."""
    if not store.has_file(folder, files.TAPE):
        remarks.append("There is no script: the incident holds no operator tape.")
        return {}

    # Imported late: the rest of an export works without torch.
    from whynan.portable import failing_call, reader, script

    try:
        made = script.build(reader.read(folder))
    except failing_call.NoScript as reason:
        remarks.append(f"There is no script: {reason}.")
        return {}
    if not made.fails_here:
        remarks.append("The operator did not fail here on copies of its operands, so the script holds them unshrunk.")
    return {files.SCRIPT: made.text.encode()}
