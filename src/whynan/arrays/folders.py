"""Sort the files below a folder: those that whynan reads, those whose numbers go unread, and those with none."""

from __future__ import annotations

import functools
import os
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from whynan.arrays import checkpoints
from whynan.arrays.tensor_files import suffix_of
from whynan.arrays.unreadable import is_document, missing_extra

# Under these names, a file is as likely to hold raw tokens or a plain pickle.
_SOMETIMES_TORCH = (".bin", ".pkl")
_BYTES_LOOKED_AT = 1024


@dataclass(slots=True)
class Listing:
    """Paths are relative to the folder, and sorted."""

    readable: list[str] = field(default_factory=list)
    # Files that may hold numbers but cannot be read, and folders that cannot be listed, each with the reason.
    unread: list[tuple[str, str]] = field(default_factory=list)
    # The other files, counted by kind.
    left_out: Counter[str] = field(default_factory=Counter)
    hidden_folders: int = 0
    # The shards that each index of a sharded checkpoint names.
    shards: list[list[str]] = field(default_factory=list)


def list_folder(folder: Path) -> Listing:
    listing = Listing()
    visited = set()
    needs = functools.cache(missing_extra)

    def note_refusal(error: OSError) -> None:
        place = Path(error.filename).relative_to(folder).as_posix()
        listing.unread.append((f"{place}/", f"is a folder that cannot be listed: {error.strerror}"))

    for parent, children, names in os.walk(folder, onerror=note_refusal, followlinks=True):
        # Datasets are often put together from links, and a link can point back up.
        if (real := os.path.realpath(parent)) in visited:
            children.clear()
            continue
        visited.add(real)
        listing.hidden_folders += sum(child.startswith(".") for child in children)
        children[:] = sorted(child for child in children if not child.startswith("."))
        inside = Path(parent).relative_to(folder)
        for name in names:
            path, relative = Path(parent, name), (inside / name).as_posix()
            if kind := _kind_left_out(path):
                listing.left_out[kind] += 1
                if kind == checkpoints.INDEX_SUFFIX:
                    _note_shards(listing, path, inside, names)
            elif reason := _why_unread(path, needs):
                listing.unread.append((relative, reason))
            else:
                listing.readable.append(relative)
    listing.readable.sort()
    listing.unread.sort()
    return listing


def _kind_left_out(path: Path) -> str:
    """What a file with no numbers of its own to check is counted as. Empty for any other."""
    if path.name.startswith(".") and path.name != checkpoints.DISTRIBUTED_METADATA:
        return "hidden"
    if path.suffix == ".distcp" and path.with_name(checkpoints.DISTRIBUTED_METADATA).is_file():
        return ".distcp (read through their .metadata)"
    if suffix := suffix_of(path.name):
        return suffix if suffix == checkpoints.INDEX_SUFFIX else ""
    if is_document(path.name):
        return path.suffix.lower()
    # Such as LICENSE, as against a DICOM slice.
    return "without a suffix" if not path.suffix and _is_text(path) else ""


def _is_text(path: Path) -> bool:
    start = _start_of(path)
    return start is not None and b"\0" not in start


def _start_of(path: Path) -> bytes | None:
    # Opening a named pipe would wait for a writer.
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return None
    with path.open("rb") as file:
        return file.read(_BYTES_LOOKED_AT)


def _why_unread(path: Path, needs: Callable[[str], str]) -> str:
    suffix = suffix_of(path.name)
    if path.suffix == ".distcp":
        return "has no .metadata file beside it"
    if suffix is None:
        return "is of a kind that whynan does not read"
    if suffix in _SOMETIMES_TORCH and not checkpoints.is_torch_file(_start_of(path) or b""):
        return "is not a torch file, and whynan reads neither raw values nor plain pickles"
    return f"needs an optional package: {needs(suffix)}" if needs(suffix) else ""


def _note_shards(listing: Listing, index: Path, inside: Path, present: list[str]) -> None:
    try:
        names = checkpoints.shard_names(index)
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return  # Not the index of a checkpoint. Any shards beside it are read all the same.
    # A download of one format often brings the other format's index along, with none of its shards.
    if any(name in present for name in names):
        listing.shards.append([(inside / name).as_posix() for name in names])
        reason = f"is named by {index.name}, but is not in its folder"
        listing.unread += [((inside / name).as_posix(), reason) for name in names if name not in present]
