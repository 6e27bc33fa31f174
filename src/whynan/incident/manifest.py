"""The list of an incident's files with their sizes and checksums. An incident is complete once it has one.

It detects accidents and careless edits. It is no signature: whoever edits a file can write a new manifest, so the
readers still trust nothing in what it lists.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from whynan.incident import strict_json
from whynan.incident.files import MANIFEST, MIB, IncidentError, read_bytes, size_of, staged
from whynan.records import FORMAT

MAX_MANIFEST_BYTES = MIB


@dataclass(frozen=True, slots=True)
class Entry:
    size: int
    sha256: str


@dataclass(frozen=True, slots=True)
class _Manifest:
    format: int
    files: dict[str, Entry]


def entry_of_bytes(data: bytes) -> Entry:
    return Entry(len(data), hashlib.sha256(data).hexdigest())


def entry_of_file(path: Path) -> Entry:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
        return Entry(os.fstat(file.fileno()).st_size, digest)


def encode(entries: Mapping[str, Entry]) -> bytes:
    return strict_json.encode(_Manifest(FORMAT, dict(sorted(entries.items()))))


def write(folder: Path, entries: Mapping[str, Entry]) -> None:
    with staged(folder / MANIFEST) as scratch:
        scratch.write_bytes(encode(entries))


def exists(folder: Path) -> bool:
    return os.path.lexists(folder / MANIFEST)


def read(folder: Path) -> dict[str, Entry]:
    return strict_json.decode(read_bytes(folder, MANIFEST, MAX_MANIFEST_BYTES), _Manifest, folder / MANIFEST).files


def check(folder: Path, name: str, limit: int | None) -> None:
    """Refuse the file `name` of a complete incident unless it is as it was written."""
    path = folder / name
    size = size_of(folder, name, limit)
    expected = read(folder).get(name)
    if expected is None:
        raise IncidentError(f"{path} was added after the incident was written")
    if size < expected.size:
        raise IncidentError(f"{path} is truncated or edited: it has {size} of its {expected.size} bytes")
    try:
        unchanged = size == expected.size and entry_of_file(path) == expected
    except OSError as error:
        raise IncidentError(f"cannot read {path}: {error.strerror}") from None
    if not unchanged:
        raise IncidentError(f"{path} was edited or damaged after the incident was written")
