"""In a check of a patch: have Python read the patched copy of a file wherever it would read the file itself.

The program keeps its real paths, so whatever it finds beside its own files is still there. This is loaded at start-up,
in every Python of the command.
"""

from __future__ import annotations

import io
import json
import os
import sys
import tokenize
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType
from typing import Any

from whynan.launch import marks

VARIABLE = "WHYNAN_CHECK_FILES"


def mark_of(copy: str) -> str:
    """Left by each process that has run this copy."""
    return f"ran-{os.path.basename(copy)}"


def install() -> None:
    copies: dict[str, str] = json.loads(os.environ[VARIABLE])
    names = set(map(os.path.basename, copies))
    open_code, open_source, get_code = io.open_code, tokenize.open, SourceFileLoader.get_code

    def copy_of(path: Any) -> str | None:
        may_be_ours = isinstance(path, str) and (os.path.basename(path) in names or os.path.islink(path))
        return copies.get(os.path.realpath(path)) if may_be_ours else None

    def opened(path: str) -> Any:
        if (copy := copy_of(path)) is not None:
            marks.leave(os.environ["WHYNAN_RUN"], mark_of(copy))
        return open_code(copy or path)

    def compiled(loader: SourceFileLoader, name: str) -> CodeType | None:
        if copy_of(loader.path) is None:
            return get_code(loader, name)
        # Past the bytecode cache, which must neither give the old code nor keep the new.
        with opened(loader.path) as file:
            return compile(file.read(), loader.path, "exec", dont_inherit=True)

    def claim_script(path: str) -> _MainScript:
        if not path.endswith(os.path.basename(sys.argv[0])) or copy_of(path) is None:
            raise ImportError
        sys.path_hooks.remove(claim_script)
        return _MainScript(path)

    # Imports; `runpy`, for spawned processes; and `linecache`, for tracebacks, TorchScript and the next diagnosis.
    SourceFileLoader.get_code = compiled  # type: ignore[method-assign,assignment]
    io.open_code = opened
    tokenize.open = lambda path: open_source(copy_of(path) or path)  # type: ignore[assignment]
    if sys.argv and copy_of(sys.argv[0]) is not None:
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
        exec(loader.get_code("__main__") or "", namespace)
