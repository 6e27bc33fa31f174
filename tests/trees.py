"""Everything about a folder's contents that a rehearsal must leave as it was."""

import hashlib
import os
import stat
from pathlib import Path

# A larger file is known by its size and time alone, so that a test can have a checkpoint of 50 GB.
_HASHED_BYTES = 1 << 26


def fingerprint(folder, without=(".whynan",)):
    found = {}
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if name not in without]
        for path in (Path(parent, name) for name in (*folders, *names)):
            status = path.lstat()
            if stat.S_ISLNK(status.st_mode):
                contents = os.readlink(path)
            elif stat.S_ISREG(status.st_mode) and status.st_size <= _HASHED_BYTES:
                contents = hashlib.sha256(path.read_bytes()).hexdigest()
            else:
                contents = status.st_size
            found[str(path.relative_to(folder))] = status.st_mode, status.st_ino, status.st_mtime_ns, contents
    return found
