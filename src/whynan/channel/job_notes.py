"""job.json: what a stopped job leaves for the commands that start it again."""

from __future__ import annotations

import ast
import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

# A larger file is data, and is known by its size and time.
_HASHED_BYTES = 4 << 20


class JobNotes(NamedTuple):
    """None of it is needed to read the report."""

    # The framework that can be handed a checkpoint, or empty.
    trainer: str = ""
    # Whether the saved state is in a framework's form.
    has_framework: bool = False
    # From the first update to the fault.
    seconds: float = 0.0
    # Those of all its optimizers and schedulers, such as "lr is 0.1".
    given_settings: tuple[str, ...] = ()
    # By path: the job's code and configuration, and the files of the samples at fault.
    fingerprints: tuple[tuple[str, str], ...] = ()

    def encode(self) -> bytes:
        return json.dumps(self._asdict()).encode()

    def changed_files(self) -> list[str]:
        return [path for path, known in self.fingerprints if _fingerprint(Path(path)) != known]


def fingerprints_of(paths: Iterable[str]) -> tuple[tuple[str, str], ...]:
    return tuple((path, _fingerprint(Path(path))) for path in dict.fromkeys(paths))


def _fingerprint(path: Path) -> str:
    """Of Python, only what runs: a comment avoids no fault."""
    try:
        status = path.stat()
        if status.st_size > _HASHED_BYTES:
            return f"{status.st_size} {status.st_mtime_ns}"
        contents = path.read_bytes()
        return hashlib.sha256(
            ast.unparse(ast.parse(contents)).encode() if path.suffix == ".py" else contents
        ).hexdigest()
    except (OSError, SyntaxError, ValueError):
        return ""
