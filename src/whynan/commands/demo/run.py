"""`whynan demo`."""

from __future__ import annotations

import shutil
import sys
import tempfile
from pathlib import Path

from whynan import config
from whynan.errors import FAULT_STATUS
from whynan.launch import launcher
from whynan.support.messages import say

_DEMO_SCRIPT = Path(__file__).with_name("train.py")


def run_demo(out: str | None) -> int:
    """Train a small U-Net until it fails, and diagnose it like any other script."""
    settings = config.Settings(out=config.load(out=out).out)
    # A copy, since files inside an installed package count as a library's and not as the user's.
    # It is left behind, so that `whynan fix` has something to patch.
    folder = tempfile.mkdtemp(prefix="whynan-demo-")
    shutil.copy(_DEMO_SCRIPT, folder)
    status = launcher.launch([sys.executable, _DEMO_SCRIPT.name], settings, folder=str(Path(folder).resolve()))
    if status != FAULT_STATUS:
        say(f"the demo should have stopped on its fault, but ended with status {status}.")
        return 1
    return 0
