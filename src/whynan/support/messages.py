"""One line from whynan on standard error, from the launcher or from a watched process."""

from __future__ import annotations

import sys
from typing import TextIO


def say(message: str, stream: TextIO | None = None) -> None:
    stream = stream or sys.stderr
    if stream is None:
        return  # `print` would fall back on standard output.
    try:  # noqa: SIM105
        print(f"whynan: {message}", file=stream, flush=True)
    except (OSError, ValueError):
        pass  # Standard error is closed or full, which is no reason to disturb the run.
