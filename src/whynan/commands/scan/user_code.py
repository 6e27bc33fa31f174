"""Import the user's dataset by name, and put an error from the user's code into one line."""

from __future__ import annotations

import importlib
import importlib.util
import operator
import os
import re
import sys
import traceback
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType

from whynan.channel.plan import REHEARSAL_VARIABLE
from whynan.errors import UsageError
from whynan.rehearsal.in_process import rehearsing
from whynan.support.excerpts import first_line_of, printable
from whynan.support.sites import IS_USER_FILE


def error_words(error: BaseException) -> str:
    """The type and message, with the innermost line of user code that it passed through."""
    message = printable(first_line_of(error), 240)
    words = f"{type(error).__name__}: {message}" if message else type(error).__name__
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        if IS_USER_FILE[frame.f_code.co_filename]:
            return f"{words} ({printable(Path(frame.f_code.co_filename).name)}:{line})"
    return words


@contextmanager
def as_usage_error(action: str) -> Iterator[None]:
    """Turn whatever the user's code raises in the block, `sys.exit` included, into a `UsageError`."""
    try:
        yield
    except (Exception, SystemExit) as error:
        raise UsageError(f"{action} failed: {error_words(error)}") from error


def names_attribute(source: str) -> bool:
    return not os.path.exists(source) and re.fullmatch(r".+:\w+(\.\w+)*", source) is not None


@contextmanager
def without_a_trace(source: object) -> Iterator[None]:
    """For a scan from Python that has to import the user's file, whose top level may train and save."""
    if not (isinstance(source, str) and names_attribute(source)) or REHEARSAL_VARIABLE in os.environ:
        yield
        return
    loaded = set(sys.modules)
    try:
        with rehearsing():
            yield
    finally:
        # They would go on to look for the files that they wrote.
        for name in sys.modules.keys() - loaded:
            if IS_USER_FILE[getattr(sys.modules[name], "__dict__", {}).get("__file__") or "<built in>"]:
                del sys.modules[name]


def import_attribute(spec: str) -> object:
    """The object that `module:attribute` or `file.py:attribute` names."""
    # From the right, since a Windows path has a colon of its own.
    where, _, attribute = spec.rpartition(":")
    if where.endswith(".py") and not os.path.isfile(where):
        raise UsageError(f"{printable(where)} does not exist")
    arguments = sys.argv
    # A script that parses its command line on import must not be handed ours.
    sys.argv = [where]
    try:
        with as_usage_error(f"importing {printable(where)}"):
            module = _import_file(Path(where).resolve()) if where.endswith(".py") else _import_module(where)
    finally:
        sys.argv = arguments
    with as_usage_error(f"reading {printable(spec)}"), suppress(AttributeError):
        return operator.attrgetter(attribute)(module)
    raise UsageError(
        f"{printable(where)} has no attribute {printable(attribute)}. Name a dataset at the top level of "
        "the module, or a function that returns one; its `__main__` block is not run"
    )


def _import_module(name: str) -> ModuleType:
    _search_first(os.getcwd())
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    _search_first(str(path.parent))
    # Its own name lets a spawned worker import it again, but must not displace another module.
    name = path.stem
    if name in sys.modules and getattr(sys.modules[name], "__file__", None) != str(path):
        name = f"{name}_{zlib.crc32(os.fsencode(path)):x}"
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None  # Every .py path has a loader.
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        sys.modules.pop(name, None)
        raise
    return module


def _search_first(folder: str) -> None:
    if folder not in sys.path:
        sys.path.insert(0, folder)
    importlib.invalidate_caches()
