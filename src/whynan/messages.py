"""One line from whynan on standard error, from the launcher or from a watched process."""

from __future__ import annotations

import sys


def say(message: str) -> None:
    if sys.stderr is None:
        return  # `print` would fall back on standard output.
    try:  # noqa: SIM105
        print(f"whynan: {message}", file=sys.stderr, flush=True)
    except (OSError, ValueError):
        pass  # Standard error is closed or full, which is no reason to disturb the run.
