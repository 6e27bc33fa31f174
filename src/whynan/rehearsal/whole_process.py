"""The start of a process in a job that whynan rehearses. This is loaded in every Python of that job."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType
from typing import Any

from whynan.rehearsal import native, trackers
from whynan.rehearsal.hooks import Hooks
from whynan.rehearsal.layer import Layer
from whynan.rehearsal.view import FileView


def enter(folder: str, on_open: Callable[[str], object] | None) -> None:
    """For good. `folder` is the layer's."""
    view = FileView(Layer(folder))
    view.on_open = on_open
    Hooks(lambda: True).install([*view.hooks(), *native.hooks(view), *trackers.at_start(folder)])

    def claim_script(path: str) -> _MainScript:
        if os.path.basename(path) != os.path.basename(sys.argv[0]):
            raise ImportError
        sys.path_hooks.remove(claim_script)
        return _MainScript(path)

    if sys.argv and os.path.isfile(sys.argv[0]) and view.find(sys.argv[0]).own_mode:
        sys.path_hooks.insert(0, claim_script)


class _MainScript:
    """Python reads a script in C, unless an importer claims its path, as for a zip file. This is such an importer."""

    def __init__(self, path: str) -> None:
        self._path = path

    def find_spec(self, name: str, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, origin=self._path) if name == "__main__" else None  # type: ignore[arg-type]

    def get_code(self, name: str) -> CodeType:
        return compile("__loader__.run(globals())", "<patched script>", "exec")

    def run(self, namespace: dict[str, Any]) -> None:
        """Put back what differs from the start of an ordinary script."""
        del sys.path_importer_cache[self._path]
        sys.path[:1] = [] if sys.flags.safe_path else [os.path.dirname(os.path.realpath(self._path))]
        loader = SourceFileLoader("__main__", self._path)
        namespace.update(__spec__=None, __package__=None, __loader__=loader, __file__=self._path)
        exec(compile(loader.get_data(self._path), self._path, "exec", dont_inherit=True), namespace)
