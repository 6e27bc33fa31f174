"""Remove a scratch folder even if this process is killed outright."""

from __future__ import annotations

import contextlib
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

# Its input ends when the last process that holds the pipe has. What that process started may write a little longer.
_JANITOR = """
import os, shutil, sys, time
sys.stdin.read()
for attempt in range(50):
    shutil.rmtree(sys.argv[1], ignore_errors=True)
    if not os.path.exists(sys.argv[1]):
        break
    time.sleep(0.2)
"""


@contextlib.contextmanager
def scratch_folder(prefix: str, parent: Path | None = None) -> Iterator[Path]:
    with contextlib.ExitStack() as ending:
        folder = tempfile.TemporaryDirectory(prefix=prefix, dir=parent, ignore_cleanup_errors=True)
        ending.enter_context(start_detached(_JANITOR, folder.name))
        yield Path(ending.enter_context(folder)).resolve()


def start_detached(program: str, *arguments: str) -> subprocess.Popen[bytes]:
    """A bare Python in a session of its own, which neither Ctrl-C nor a kill of this process's group reaches."""
    command = [sys.executable, "-I", "-S", "-c", program, *arguments]
    pipe, nowhere = subprocess.PIPE, subprocess.DEVNULL
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=nowhere, start_new_session=True)
