"""Create, fill, find and read incident folders.

A folder is in one of three states, and a kill at any moment leaves one of them:

- empty: created, with no verdict yet. Readers pass over it.
- unfinished: report.json is whole and can be shown, but other files may be missing.
- complete: manifest.json lists every file.

Readers raise `IncidentError`. Writers let `OSError` through and leave no half-written file.
"""

from __future__ import annotations

import atexit
import os
import shlex
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from whynan.incident import archive, files, manifest, migration, retention, strict_json
from whynan.incident.files import MANIFEST, MIB, REPORT
from whynan.incident.files import IncidentError as IncidentError
from whynan.records import Report

MAX_REPORT_BYTES = 16 * MIB
_IGNORE_ALL = b"# Made by whynan. Incidents hold weights and training data.\n*\n"
# By the temporary folder that it was unpacked into.
_archives: dict[Path, Path] = {}


def create(out: Path) -> Path:
    """Make a new incident folder under `out`, and prune old ones. The path is absolute, so it survives a chdir."""
    out = out.absolute()
    _prepare(out)
    moment = datetime.now(UTC)
    while True:
        folder = out / retention.name_at(moment)
        try:
            folder.mkdir(0o700)
        except FileExistsError:
            moment += timedelta(microseconds=1)
        else:
            break
    try:
        # Of its own, since `--out .` must not hide a whole project from git.
        files.write_bytes(folder / files.IGNORE_FILE, _IGNORE_ALL)
        retention.note_starter(folder)
    except OSError:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    return folder


def adopt(out: Path, made_elsewhere: Path) -> None:
    """Move in an incident that a rehearsal made, under the name that its report has given."""
    _prepare(out)
    shutil.move(made_elsewhere, out / made_elsewhere.name)


def _prepare(out: Path) -> None:
    is_ours = out.name == ".whynan" or not out.exists()
    out.mkdir(parents=True, exist_ok=True)
    # Before any write, so that a full disk gets its space back first. What a rehearsal removes is not really removed.
    with suppress(OSError):
        if "WHYNAN_REHEARSAL" not in os.environ:
            retention.prune(out, keep_count=retention.KEEP_COUNT - 1, keep_bytes=retention.KEEP_BYTES)
    if is_ours and not (out / files.IGNORE_FILE).exists():
        files.write_bytes(out / files.IGNORE_FILE, _IGNORE_ALL)


def shown_path(path: Path) -> str:
    """From the folder in which the user typed the command, if it lies below that."""
    try:
        start = Path(os.environ.get("WHYNAN_START_FOLDER") or Path.cwd())
        return str(path.absolute().relative_to(start))
    except (OSError, ValueError):
        return str(path)


def as_argument(incident: Path) -> str:
    """For a command that the user is to paste."""
    shown = shown_path(_archives.get(incident, incident))
    return shlex.quote(os.path.join(os.curdir, shown) if shown.startswith("-") else shown)


@contextmanager
def writing(folder: Path, name: str) -> Iterator[Path]:
    """Yield a scratch path that becomes the file `name` if the block succeeds. A complete incident stays complete."""
    if not files.is_plain_name(name) or name == MANIFEST:
        raise ValueError(f"{name!r} cannot name a file of an incident")
    entries = None
    with files.staged(folder / name) as scratch:
        yield scratch
        if is_complete(folder):
            entries = manifest.read(folder) | {name: manifest.Checksum.of(scratch)}
            # A kill from here on must leave an unfinished incident, not one that looks edited.
            (folder / MANIFEST).unlink()
    if entries is not None:
        manifest.write(folder, entries)


def write_file(folder: Path, name: str, data: bytes) -> None:
    with writing(folder, name) as scratch:
        scratch.write_bytes(data)


def write_report(folder: Path, report: Report) -> None:
    write_file(folder, REPORT, strict_json.encode(report))


def mark_complete(folder: Path) -> None:
    """List each of its files with its size and checksum. This is the last write, and may be repeated."""
    paths = [folder / name for name in files.LISTED]
    manifest.write(folder, {path.name: manifest.Checksum.of(path) for path in paths if path.is_file()})


def is_complete(folder: Path) -> bool:
    return os.path.lexists(folder / MANIFEST)


def has_file(folder: Path, name: str) -> bool:
    """Whether the incident was written with `name`. If it has since been deleted, reading it says so."""
    return name in manifest.read(folder) if is_complete(folder) else os.path.lexists(folder / name)


def checked_path(folder: Path, name: str, limit: int | None = None) -> Path:
    """The path of a plain file of at most `limit` bytes, which in a complete incident matches the manifest."""
    if not files.is_plain_name(name):
        raise IncidentError(f"{name!r} cannot name a file of an incident")
    if is_complete(folder):
        manifest.check(folder, name, limit)
    else:
        files.size_of(folder, name, limit)
    return folder / name


def read_file(folder: Path, name: str, limit: int = 64 * MIB) -> bytes:
    checked_path(folder, name, limit)
    return files.read_bytes(folder, name, limit)


def read_report(folder: Path) -> Report:
    return migration.decode_report(read_file(folder, REPORT, MAX_REPORT_BYTES), folder / REPORT)


def locate(path: Path | None, out: Path) -> Path:
    """The incident that `path` means: a folder, its report.json, an archive, or the newest in an out folder."""
    place = out if path is None else path
    with files.reading(place):
        if place.is_file():
            return place.parent if place.name == REPORT else _unpacked(place)
        if path is not None and not place.is_dir():
            raise IncidentError(f"there is no incident folder or archive at {path}")
        if os.path.lexists(place / REPORT):
            return place
        children = place.iterdir() if place.is_dir() else ()
        folders = [child for child in children if not child.is_symlink() and os.path.lexists(child / REPORT)]
    if not folders:
        raise IncidentError(f"there is no incident in {place}; name an incident folder or archive")
    return max(folders, key=lambda folder: (retention.is_our_name(folder.name), folder.name))


def _unpacked(source: Path) -> Path:
    folder = Path(tempfile.mkdtemp(prefix="whynan-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    archive.unpack(source, folder)
    _archives[folder] = source
    return folder
