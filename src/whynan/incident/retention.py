"""Name incident folders, and delete the oldest so that disk use stays bounded."""

from __future__ import annotations

import os
import re
import shutil
import time
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from whynan.incident.files import GIB, MANIFEST

KEEP_COUNT = 20
KEEP_BYTES = 2 * GIB
# An unfinished folder that was touched this recently may belong to a job that is still writing it.
WRITING_SECONDS = 3600

_NAME = re.compile(r"incident-[0-9]{8}-[0-9]{6}-[0-9]{6}")


def name_at(moment: datetime) -> str:
    """Names sort by age, which survives a copy where file times do not."""
    return f"incident-{moment:%Y%m%d-%H%M%S-%f}"


def is_our_name(name: str) -> bool:
    return _NAME.fullmatch(name) is not None


def prune(out: Path, *, keep_count: int, keep_bytes: int) -> None:
    """Keep the newest incidents that fit both limits. A folder that was renamed or given subfolders is the user's."""
    count = total = 0
    for folder in sorted((path for path in out.iterdir() if is_our_name(path.name)), reverse=True):
        # Another job may be pruning the same folder.
        with suppress(OSError):
            if folder.is_symlink():
                continue
            entries = list(os.scandir(folder))
            if not all(entry.is_file(follow_symlinks=False) for entry in entries):
                continue
            statuses = [entry.stat() for entry in entries]
            count += 1
            total += sum(status.st_size for status in statuses)
            if count <= keep_count and total <= keep_bytes:
                continue
            touched = max(status.st_mtime for status in [folder.stat(), *statuses])
            if (folder / MANIFEST).exists() or time.time() - touched > WRITING_SECONDS:
                shutil.rmtree(folder)
