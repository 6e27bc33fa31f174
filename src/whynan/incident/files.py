"""The files of an incident: their names, writing them whole or not at all, and reading untrusted ones."""

from __future__ import annotations

import os
import re
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from whynan.errors import UsageError
from whynan.support.numbers import describe_size

REPORT = "report.json"
MANIFEST = "manifest.json"
STORED_STEP = "tape.json"
TENSORS = "tape.safetensors"
PREVIEWS = "previews.json"
PAGE = "report.html"
RERUN = "rerun.json"
SUMMARY = "summary.md"
SCRIPT = "reproduce.py"
JOB_NOTES = "job.json"
STARTER = "starter.json"
IGNORE_FILE = ".gitignore"
# What a manifest lists. Any other file in the folder was added afterwards, or is the user's.
LISTED = (REPORT, STORED_STEP, TENSORS, PREVIEWS, PAGE, RERUN, SUMMARY, SCRIPT)

MIB = 1 << 20
GIB = 1 << 30

_PLAIN_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}")


class IncidentError(UsageError):
    """An incident that cannot be used: missing, unfinished, damaged, oversized or too new."""


def is_plain_name(name: str) -> bool:
    """Whether `name` can only mean a file directly inside a folder, on any system."""
    return _PLAIN_NAME.fullmatch(name) is not None


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yield a scratch path beside `path`, and move it into place, for its owner alone, if the block succeeds."""
    scratch = path.with_name(f".{secrets.token_hex(6)}.partial")
    try:
        yield scratch
        make_durable(scratch)
        os.replace(scratch, path)
    finally:
        with suppress(OSError):
            scratch.unlink()


def make_durable(path: Path) -> None:
    """And private. Else a power cut can leave a new name on an empty file, and a full network disk goes unnoticed."""
    if not path.is_dir():
        with path.open("r+b") as written:
            os.fsync(written.fileno())
        with suppress(OSError):  # Some network and FAT file systems have no modes.
            path.chmod(0o600)


def write_bytes(path: Path, data: bytes) -> None:
    with staged(path) as scratch:
        scratch.write_bytes(data)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn an `OSError` in the block into an `IncidentError` about `path`."""
    try:
        yield
    except OSError as error:
        raise IncidentError(f"cannot read {path}: {error.strerror}") from None


def size_of(folder: Path, name: str, limit: int | None = None) -> int:
    """The size of a file of the incident. Links, pipes and devices are refused: they lead outside or never end."""
    with reading(folder / name):
        try:
            status = (folder / name).lstat()
        except FileNotFoundError:
            raise IncidentError(f"{name} is missing from {folder}") from None
    if not stat.S_ISREG(status.st_mode):
        raise IncidentError(f"{folder / name} is a link or a special file; an incident holds only plain files")
    if limit is not None and status.st_size > limit:
        raise IncidentError(
            f"{folder / name} is too large: {describe_size(status.st_size)}, over the limit of {describe_size(limit)}"
        )
    return status.st_size


def read_bytes(folder: Path, name: str, limit: int) -> bytes:
    size_of(folder, name, limit)
    with reading(folder / name):
        return (folder / name).read_bytes()
