"""Write several files, all or none, whatever is killed meanwhile.

Each is written in place, so that it keeps its owner, its other names and its mode, and nothing is left beside it.
No file system changes two files at once. So a process that no signal to whynan reaches does the writing, and a journal
holds the old contents in case the machine itself goes down.
"""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Mapping
from pathlib import Path

from whynan.incident import files
from whynan.support import janitor
from whynan.support.excerpts import printable
from whynan.support.messages import say
from whynan.support.state_folder import state_folder

# Reads the journal from its input, to the end, so that one which was cut short changes nothing.
_WRITER = """
import contextlib, json, os, sys

def put(path, text):
    with open(path, "r+b", buffering=0) as file:
        rest = memoryview(text.encode("latin-1"))
        while rest:
            rest = rest[file.write(rest):]
        file.truncate()
        os.fsync(file.fileno())

changes, begun, failure = json.load(sys.stdin), [], None
try:
    for path, old, new in changes:
        begun.append((path, old))
        put(path, new)
except OSError as error:
    failure = [error.errno, error.strerror, path]
    for path, old in begun:
        if os.path.isfile(path) and open(path, "rb").read() != old.encode("latin-1"):
            put(path, old)
with contextlib.suppress(OSError):
    os.unlink(sys.argv[1])
json.dump(failure, sys.stdout)
"""


def write_all(changes: Mapping[Path, tuple[bytes, bytes]]) -> None:
    """Each path has its old and its new contents. An `OSError` means that all have their old ones."""
    rows = [(str(path), old.decode("latin-1"), new.decode("latin-1")) for path, (old, new) in changes.items()]
    journal, content = _journals() / f"{os.getpid()}.json", json.dumps(rows).encode()
    # Without a home to write in, only a crash of the machine goes uncovered.
    with contextlib.suppress(OSError):
        journal.parent.mkdir(0o700, parents=True, exist_ok=True)
        files.write_bytes(journal, content)
    writer = janitor.start_detached(_WRITER, str(journal))
    answer = writer.communicate(content)[0]
    if writer.returncode:
        _undo(rows)
        journal.unlink(missing_ok=True)
        raise OSError(0, "the process that was writing it was ended", rows[0][0])
    if failure := json.loads(answer):
        raise OSError(*failure)


def undo_unfinished() -> None:
    """Put back the files of a patch whose writing was cut off for good."""
    for journal in sorted(_journals().glob("*.json")) if os.path.isdir(_journals()) else ():
        with contextlib.suppress(OSError, ValueError):
            if _is_running(int(journal.stem)):
                continue
            rows = json.loads(journal.read_bytes())
            now = [Path(path).read_bytes().decode("latin-1") for path, _, _ in rows]
            if any(text not in row[1:] for text, row in zip(now, rows, strict=True)):
                kept = journal.rename(journal.with_suffix(".kept"))
                say(f"a patch was cut off, and its files have changed since. Their earlier text is in {kept}.")
                continue
            if now not in ([row[1] for row in rows], [row[2] for row in rows]):
                _undo(rows)
                say(f"a patch was cut off half way, and is now undone in {printable(', '.join(r[0] for r in rows))}.")
            journal.unlink()


def _undo(rows: list[tuple[str, str, str]]) -> None:
    for path, old, _ in rows:
        Path(path).write_bytes(old.encode("latin-1"))


def _is_running(process: int) -> bool:
    if os.name != "posix":
        return False
    try:
        os.kill(process, 0)
    except ProcessLookupError:
        return False
    return True


def _journals() -> Path:
    return state_folder() / "patches"
