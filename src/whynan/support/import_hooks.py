"""Run a callback once a module has been imported, without importing it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, cast

from whynan.support.own_errors import note_swallowed


def when_imported(name: str, callback: Callable[[], None]) -> Callable[[], None]:
    """Returns a function that cancels the wait."""
    if name in sys.modules:
        callback()
        return lambda: None
    finder = _Finder(name, callback)
    sys.meta_path.insert(0, finder)
    return finder.leave


class _Finder:
    def __init__(self, name: str, callback: Callable[[], None]) -> None:
        self.name, self.callback = name, callback

    def leave(self) -> None:
        # A new list, since an import in progress is walking the old one.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self.name:
            return None
        # Old packages still install finders that have only `find_module`.
        finders = [each for each in sys.meta_path if hasattr(each, "find_spec")]
        # Only those behind this one, which may wait for the same module.
        others = finders[finders.index(self) + 1 :] if self in finders else []
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        # The finder stays until the module really runs: libraries probe with `find_spec` and import later.
        if spec is not None and spec.loader is not None:
            spec.loader = cast(Any, _Loader(spec.loader, self))
        return spec


class _Loader:
    def __init__(self, loader: Any, finder: _Finder) -> None:
        self._loader, self._finder = loader, finder

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._finder.leave()
        try:
            self._finder.callback()
        except Exception as error:
            note_swallowed()
            # The import itself succeeded, so it must not fail because of whynan.
            print(f"whynan: could not hook {module.__name__} ({error!r}), and will see less.", file=sys.stderr)
