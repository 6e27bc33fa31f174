"""Note the checkpoints that a job writes, in a file that all its ranks on this machine share."""

from __future__ import annotations

import contextlib
import json
import os
from typing import NamedTuple

_FILE = "checkpoints"


class Written(NamedTuple):
    """One file or folder, just after it was written."""

    path: str
    # Which optimizer had made the latest update, by its place among the process's. Updates by hand count as 0's.
    optimizer: int
    # Each one that had made any, with their number.
    updates: list[tuple[int, int]]
    # It is known by this after a rename, as from a temporary name.
    inode: int
    has_weights: bool


def note(folder: str | None, path: str, optimizer: int, updates: list[tuple[int, int]], has_weights: bool) -> None:
    """A path that is no local file, such as a URL, is kept as it is."""
    is_local = os.path.exists(path)
    inode = os.stat(path).st_ino if is_local else 0
    written = Written(os.path.abspath(path) if is_local else path, optimizer, updates, inode, has_weights)
    if folder is not None:
        with contextlib.suppress(OSError), open(os.path.join(folder, _FILE), "a", encoding="ascii") as file:
            file.write(json.dumps(written) + "\n")


def noted_in(folder: str | None) -> list[Written]:
    """Oldest first."""
    with contextlib.suppress(OSError), open(os.path.join(folder or "", _FILE), encoding="ascii") as file:
        return [Written(*json.loads(line)) for line in file if line.endswith("\n")]
    return []
