"""Make a stop look like the failure that it is, to the trackers and hooks that the script has set up."""

from __future__ import annotations

import atexit
import contextlib
import sys

from whynan.errors import Fault


class Notice(Fault):
    """Given to the script's `sys.excepthook`, which Python does not call for a `SystemExit`. It is never raised."""


def tell_at_exit(notice: Notice, own_hook: object) -> None:
    """After the script's `finally` blocks, and before the trackers' own last words."""

    def tell() -> None:
        # They are the script's, and may raise anything.
        with contextlib.suppress(Exception):
            if sys.excepthook is not own_hook:
                sys.excepthook(Notice, notice, None)
        with contextlib.suppress(Exception):
            # Left to itself, MLflow calls a run that is still open at exit finished.
            if (mlflow := sys.modules.get("mlflow")) is not None:
                while mlflow.active_run() is not None:
                    mlflow.end_run("FAILED")

    atexit.register(tell)
