"""After a stop that leaves the weights spoiled, keep what the script still saves from replacing its good files.

The stop runs the script's `finally` blocks. Their writes go into a layer, which is kept, so nothing is lost either way.
"""

from __future__ import annotations

import os
import sys
import tempfile
import traceback
from pathlib import Path

from whynan.incident import store
from whynan.rehearsal import native
from whynan.rehearsal.hooks import Hooks
from whynan.rehearsal.layer import Layer
from whynan.rehearsal.view import FileView
from whynan.support.excerpts import printable
from whynan.support.messages import say

_NAMED = 3
# Python's own removal of its temporary folders, by module and function.
_TIDYING = {("tempfile", "_rmtree"), ("multiprocessing.util", "_remove_temp_dir")}


class HeldBack:
    """In place from its construction on. A log may still be added to."""

    def __init__(self, incident: Path | None, scratch: str | None) -> None:
        own = tuple(os.path.realpath(folder) + os.sep for folder in (incident, scratch) if folder is not None)
        parent = incident or tempfile.gettempdir()
        self._layer = Layer(os.path.join(parent, f"whynan-after-stop-{os.getpid()}"), direct=own)
        view = FileView(self._layer, lets_append=True)
        self._is_looking = False
        self._hooks = Hooks(self._applies)
        self._hooks.install([*view.hooks(), *native.hooks(view)])

    def _applies(self) -> bool:
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        callers = ((frame.f_globals.get("__name__"), frame.f_code.co_name) for frame in frames)
        return not self._is_looking and _TIDYING.isdisjoint(callers)

    def say_what_was_held(self) -> None:
        self._is_looking = True
        try:
            changes = dict(self._layer.changes())
        finally:
            self._is_looking = False
        if changes:
            names = [store.shown_path(Path(path)) for path in changes]
            listed = ", ".join(names[:_NAMED]) + (f" and {len(names) - _NAMED} more" if names[_NAMED:] else "")
            kept = f" What it wrote is under {store.shown_path(Path(self._layer.files))}." * any(changes.values())
            reason = "the weights are not finite, so these were kept as they were at the stop"
            say(printable(f"{reason}: {listed}.{kept}", 2000))

    def lift(self) -> None:
        self._hooks.remove()
