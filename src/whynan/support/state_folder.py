"""Where whynan keeps what belongs to the user and to no project."""

from __future__ import annotations

import os
from pathlib import Path


def state_folder() -> Path:
    # The standard library has no call for this, so these are the XDG and Windows conventions.
    base = os.environ.get("XDG_STATE_HOME") or os.environ.get("LOCALAPPDATA") or os.path.expanduser("~/.local/state")
    return Path(base, "whynan")
