"""Keep the states that stopped jobs have saved from filling a disk."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
from pathlib import Path

from whynan.incident.files import GIB, JOB_NOTES
from whynan.support.excerpts import printable
from whynan.support.messages import say
from whynan.support.numbers import describe_size

# All saved states together take at most this share of the room that they have, apart from the newest.
SHARE_OF_ROOM = 0.25
_LEAST_SPARE_BYTES = GIB
_NAME = re.compile(r"state(\.pt|\.ckpt|\.partial)?|failing-step-\d+\.pt")


def files_in(incident: Path) -> list[Path]:
    """A state that an earlier release saved, on request, is the user's."""
    is_ours = (incident / JOB_NOTES).exists() and not incident.is_symlink()
    return [path for path in incident.iterdir() if _NAME.fullmatch(path.name)] if is_ours else []


def has_room_for(size: int, folder: Path) -> bool:
    """The job has to be able to write its next checkpoint too."""
    return shutil.disk_usage(folder).free >= size + max(size, _LEAST_SPARE_BYTES)


def remove(path: Path) -> None:
    shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink(missing_ok=True)


def prune(incidents: list[Path]) -> None:
    """`incidents` are those of one folder, newest first. Their reports stay."""
    sizes = {}
    for incident in incidents:
        with contextlib.suppress(OSError):  # Another job may be pruning too.
            if files := files_in(incident):
                sizes[incident] = sum(map(_size_of, files))
    if not sizes:
        return
    allowed, total = SHARE_OF_ROOM * (shutil.disk_usage(incidents[0]).free + sum(sizes.values())), 0
    for number, (incident, size) in enumerate(sizes.items()):
        total += size
        if number and total > allowed and not (incident / "state.partial").exists():
            with contextlib.suppress(OSError):
                for path in files_in(incident):
                    remove(path)
                say(f"removed the saved state of {printable(incident)}, {describe_size(size)}, to make room.")


def _size_of(path: Path) -> int:
    inside = (os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names)
    return sum(os.lstat(file).st_size for file in inside) if path.is_dir() else path.lstat().st_size
