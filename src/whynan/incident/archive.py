"""An incident as one zip file."""

from __future__ import annotations

import shutil
import struct
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

from whynan.incident import files, manifest
from whynan.incident.files import GIB, MIB, IncidentError, staged
from whynan.support.excerpts import printable
from whynan.support.numbers import describe_size

MAX_UNPACKED_BYTES = 2 * GIB
MAX_MEMBERS = 100

# Only these are ever packed or unpacked. rerun.json is not among them: going out it would leak the command line and
# local paths, and coming in it would hand an untrusted command to `whynan rerun`.
PACKABLE = (files.REPORT, files.SUMMARY, files.SCRIPT, files.STORED_STEP, files.TENSORS, files.PREVIEWS, files.PAGE)

# zipfile has no single error for a damaged archive. It raises RuntimeError for an encrypted one.
_DAMAGE = (zipfile.BadZipFile, zlib.error, struct.error, EOFError, ValueError, RuntimeError)


def pack(destination: Path, members: Mapping[str, Path | bytes]) -> None:
    """Write `members` under one top folder, with a manifest of exactly those."""
    if strays := sorted(set(members) - set(PACKABLE)):
        raise ValueError(f"{', '.join(strays)} may not be put in an archive")
    entries = {name: manifest.Checksum.of(content) for name, content in members.items()}
    # Floating-point data hardly compresses, so more effort than level 1 only costs time.
    with (
        staged(destination) as scratch,
        zipfile.ZipFile(scratch, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as archive,
    ):
        for name, content in {**members, files.MANIFEST: manifest.encode(entries)}.items():
            if isinstance(content, bytes):
                archive.writestr(f"{destination.stem}/{name}", content)
            else:
                archive.write(content, f"{destination.stem}/{name}")


def unpack(source: Path, folder: Path) -> None:
    """Copy the known files into `folder`. Their paths come from our own list, never from the archive."""
    try:
        with zipfile.ZipFile(source) as archive:
            for name, member in _known_members(source, archive.infolist()).items():
                # zipfile stops at the declared size and checks the CRC, so a false size cannot fill the disk.
                with archive.open(member) as packed, (folder / name).open("xb") as unpacked:
                    shutil.copyfileobj(packed, unpacked, MIB)
    except _DAMAGE as error:
        raise IncidentError(f"{source} is not a whynan archive, or is damaged: {printable(error)}") from None
    except OSError as error:
        raise IncidentError(f"cannot unpack {source}: {error.strerror or printable(error)}") from None


def _known_members(source: Path, members: list[zipfile.ZipInfo]) -> dict[str, zipfile.ZipInfo]:
    if len(members) > MAX_MEMBERS:
        raise IncidentError(f"{source} holds {len(members)} files, over the limit of {MAX_MEMBERS}")
    known: dict[str, zipfile.ZipInfo] = {}
    for member in members:
        name = member.filename.rpartition("/")[2]
        if name not in (*PACKABLE, files.MANIFEST):
            continue
        if name in known:
            raise IncidentError(f"{source} holds more than one {name}")
        # Python's bzip2 and LZMA readers expand a whole block in memory, whatever size was declared.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise IncidentError(f"{source} uses a compression other than deflate")
        known[name] = member
    if files.REPORT not in known:
        raise IncidentError(f"{source} holds no {files.REPORT}, so it is not a whynan archive")
    total = sum(member.file_size for member in known.values())
    if total > MAX_UNPACKED_BYTES:
        raise IncidentError(
            f"{source} is too large: it unpacks to {describe_size(total)}, "
            f"over the limit of {describe_size(MAX_UNPACKED_BYTES)}"
        )
    return known
