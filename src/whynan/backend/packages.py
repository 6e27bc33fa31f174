"""Which installed packages this process has imported. It is asked only at a fault, so a healthy run pays nothing."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
import sys
from importlib import metadata
from urllib.parse import unquote, urlparse


def imported_packages() -> dict[str, str]:
    """Their versions, by the names that pip knows them by. A package is known by its files, since a module of the
    user's may have the name of one."""
    files = {name: file for name, module in list(sys.modules.items()) if (file := _file_of(module))}
    with contextlib.suppress(Exception):
        return dict(_versions(frozenset(files.items())))
    return {}


def _file_of(module: object) -> str | None:
    try:
        # Any ordinary look at a lazy module would import it.
        file = object.__getattribute__(module, "__dict__").get("__file__")
    except AttributeError:
        return None
    return os.path.normpath(file) if isinstance(file, str) else None


@functools.lru_cache(maxsize=1)
def _versions(modules: frozenset[tuple[str, str]]) -> list[tuple[str, str]]:
    files, found = dict(modules), dict[str, str]()

    @functools.cache
    def loaded_below(folder: str) -> set[str]:
        return {file.removeprefix(folder).replace(os.sep, "/") for file in files.values() if file.startswith(folder)}

    for package in metadata.distributions():
        # One whose metadata is damaged must not cost the others.
        with contextlib.suppress(Exception):
            folder = os.path.join(os.path.abspath(str(package.locate_file(""))), "")
            listed = [line.partition(",")[0] for line in (package.read_text("RECORD") or "").splitlines()]
            source = _editable_source(package) if listed else folder
            is_imported = not loaded_below(folder).isdisjoint(listed)
            if is_imported or (source and any(files.get(top, "").startswith(source) for top in _top_modules(package))):
                about = package.metadata
                found.setdefault(re.sub(r"[-_.]+", "-", about["Name"]).lower(), str(about["Version"]))
    return sorted(found.items())


def _editable_source(package: metadata.Distribution) -> str | None:
    """The folder from which an editable install imports. Its list of files has none of its modules."""
    origin = json.loads(package.read_text("direct_url.json") or "{}")
    if not origin.get("dir_info", {}).get("editable"):
        return None
    path = unquote(urlparse(origin["url"]).path)
    return os.path.join(os.path.normpath(path.lstrip("/") if os.name == "nt" else path), "")


def _top_modules(package: metadata.Distribution) -> list[str]:
    return (package.read_text("top_level.txt") or "").split() or [re.sub(r"[-.]", "_", package.name).lower()]
