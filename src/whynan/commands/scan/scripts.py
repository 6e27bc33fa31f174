"""Run a training script, and scan the dataset of each loader that it builds.

This runs inside a rehearsal. Once the script trains, each pass over a loader is cut short, so that it soon gets to
the loaders that it builds later.
"""

from __future__ import annotations

import ast
import functools
import itertools
import linecache
import os
import runpy
import sys
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from whynan.backend.patches import Patches
from whynan.commands.scan.user_code import error_words
from whynan.errors import UsageError
from whynan.scanner import ScanResult
from whynan.source.places import short_path
from whynan.support.excerpts import printable
from whynan.support.numbers import plural
from whynan.support.sites import IS_USER_FILE

# A larger container is taken for data, and is not searched for a loader's name.
_MOST_ENTRIES = 64
# How long the script may train, in all, to get to its later loaders.
TRAINING_SECONDS = 20.0
_BATCHES_PER_PASS = 2
# Of the datasets that one chain of calls builds, as for each fold or epoch.
_MOST_FROM_ONE_PLACE = 10

# A file and a line.
Line = tuple[str, int]


class _Stop(BaseException):
    """Ends the script, past any `except Exception` in it."""


class _Built(NamedTuple):
    loader: DataLoader[Any]
    # The user's lines that led to it, innermost first.
    lines: tuple[Line, ...]


def scan_script(
    path: str, arguments: list[str], scan: Callable[[object], ScanResult], is_module: bool = False
) -> list[ScanResult]:
    """The scans are made inside the script, while its temporary files and open handles still exist."""
    if not (is_module or os.path.isfile(path)):
        raise UsageError(f"{printable(path)} does not exist")
    run, patches = _ScriptRun(scan), Patches()
    patches.wrap(DataLoader, "__init__", run.noting_loader)
    patches.wrap(DataLoader, "__iter__", run.cutting_short)
    for name in ("backward", "grad"):
        patches.wrap(torch.autograd, name, run.scanning_first)
    patches.replace(sys, "argv", [path, *arguments])
    patches.replace(sys, "path", [os.getcwd() if is_module else os.path.dirname(os.path.realpath(path)), *sys.path])
    start = functools.partial(runpy.run_module, alter_sys=True) if is_module else runpy.run_path
    ending, has_failed = "", False
    try:
        run.scan_new([start(path, run_name="__main__")])
    except _Stop:
        ending = f"was stopped after {TRAINING_SECONDS:g} s of training"
    except (Exception, SystemExit) as error:
        has_failed = not isinstance(error, SystemExit) or bool(error.code)
        ending = f"failed with {error_words(error)}" if has_failed else ""
        run.scan_new(_variables(frame for frame, _ in traceback.walk_tb(error.__traceback__)))
    finally:
        patches.undo()
    if not run.results:
        reason = run.unread[0] if run.unread else f"it {ending or 'ended'} before it built a DataLoader"
        raise UsageError(f"nothing of {printable(path)} was scanned: {reason}. A dataset can be named as FILE.py:NAME")
    notes, unread = run.notes, run.unread
    if ending:
        shortened = f" Its passes over loaders had been cut to {_BATCHES_PER_PASS} batches." * run.has_trained
        is_own_failure = has_failed and not run.has_trained
        (unread if is_own_failure else notes).append(f"The script {ending}, and may have had more loaders.{shortened}")
    if ending or not run.has_trained:
        # A script that ends without training here may have trained in other processes.
        unread += [f"The loader at {line} was not built here, so it was not read." for line in run.never_built(path)]
    *others, last = run.results
    return [*others, replace(last, notes=(*last.notes, *notes), unread=(*last.unread, *unread))]


class _ScriptRun:
    def __init__(self, scan: Callable[[object], ScanResult]) -> None:
        self._scan = scan
        self._waiting: list[_Built] = []
        # By id, and held so that no other gets that id.
        self._datasets: dict[int, object] = {}
        self._built_from: Counter[tuple[Line, ...]] = Counter()
        self._is_scanning = False
        self._deadline: float | None = None
        self.results: list[ScanResult] = []
        self.notes: list[str] = []
        self.unread: list[str] = []

    @property
    def has_trained(self) -> bool:
        return self._deadline is not None

    def noting_loader(self, original: Any) -> Any:
        def build(loader: DataLoader[Any], /, *args: Any, **kwargs: Any) -> None:
            original(loader, *args, **kwargs)
            if self._is_scanning:
                return
            lines = tuple((frame.f_code.co_filename, frame.f_lineno) for frame in _own(_stack()))
            # A framework builds its own loader around the script's dataset.
            is_new = id(loader.dataset) not in self._datasets
            self._built_from[lines] += is_new
            if is_new and self._built_from[lines] <= _MOST_FROM_ONE_PLACE:
                self._datasets[id(loader.dataset)] = loader.dataset
                self._waiting.append(_Built(loader, lines))
            elif is_new and self._built_from[lines] == _MOST_FROM_ONE_PLACE + 1:
                first = plural(_MOST_FROM_ONE_PLACE, "dataset")
                self.notes.append(f"{_name_of(lines).capitalize()} is built many times. Its first {first} were read.")

        return build

    def cutting_short(self, original: Any) -> Any:
        def iterate(loader: DataLoader[Any]) -> Any:
            if self._is_scanning:
                return original(loader)
            if self.has_trained:
                self._scan_from_here()
            return self._batches(original(loader))

        return iterate

    def _batches(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Before training, a script may need a whole pass, as for its statistics."""
        for number in itertools.count():
            if self.has_trained and number >= _BATCHES_PER_PASS:
                return
            try:
                yield next(batches)
            except StopIteration:
                return

    def scanning_first(self, original: Any) -> Any:
        def backward(*args: Any, **kwargs: Any) -> Any:
            if not self._is_scanning:  # Otherwise it is the dataset's own.
                self._deadline = self._deadline or time.monotonic() + TRAINING_SECONDS
                self._scan_from_here()
            return original(*args, **kwargs)

        return backward

    def _scan_from_here(self) -> None:
        assert self._deadline is not None
        if self._waiting or not (self.results or self.unread):
            started = time.monotonic()
            self.scan_new(_variables(reversed(_stack())))
            self._deadline += time.monotonic() - started
        if time.monotonic() > self._deadline:
            raise _Stop

    def scan_new(self, namespaces: Iterable[Mapping[str, Any]]) -> None:
        named, splits = list(_named(namespaces)), list[tuple[str, object]]()
        for loader, lines in self._waiting:
            names = [name for wanted in (loader, loader.dataset) for name, value in named if value is wanted]
            splits.append((next(iter(names), _name_of(lines)), loader))
        # Transformers' Trainer builds this one's loader only when it first evaluates.
        for name, value in named:
            is_split = value is not None and not isinstance(value, Mapping) and id(value) not in self._datasets
            if is_split and name.partition("[")[0].endswith(".eval_dataset"):
                self._datasets[id(value)] = value
                splits.append((name, value))
        self._waiting, self._is_scanning = [], True
        try:
            for name, split in splits:
                self._scan_one(name, split)
        finally:
            self._is_scanning = False

    def _scan_one(self, name: str, split: object) -> None:
        try:
            result = replace(self._scan(split), source=name)
        except UsageError as refusal:
            self.unread.append(f"{name} was left out: {refusal}")
        else:
            self.results += [] if result in self.results else [result]

    def never_built(self, script: str) -> list[str]:
        """The calls of `DataLoader` in the user's loaded files that have not run."""
        files = {getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())}
        files |= {file for lines in self._built_from for file, _ in lines}
        ran = {(os.path.abspath(file), line) for lines in self._built_from for file, line in lines}
        found = []
        for file in sorted(os.path.abspath(file) for file in files | {script} if isinstance(file, str)):
            for call in _loader_calls(file) if IS_USER_FILE[file] and file.endswith(".py") else ():
                if ran.isdisjoint((file, line) for line in range(call.lineno, (call.end_lineno or 0) + 1)):
                    found.append(f"{short_path(file)}:{call.lineno}")
        return found


def _loader_calls(file: str) -> list[ast.Call]:
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return []
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
    return [call for call in calls if ast.unparse(call.func).endswith("DataLoader")]


def _name_of(lines: tuple[Line, ...]) -> str:
    return f"the loader built at {short_path(lines[0][0])}:{lines[0][1]}" if lines else "a library's loader"


def _stack() -> list[FrameType]:
    """Innermost first."""
    return [frame for frame, _ in traceback.walk_stack(sys._getframe())]


def _own(frames: Iterable[FrameType]) -> list[FrameType]:
    return [frame for frame in frames if IS_USER_FILE[frame.f_code.co_filename]]


def _variables(frames: Iterable[FrameType]) -> list[Mapping[str, Any]]:
    return [frame.f_locals for frame in _own(frames)]


def _named(namespaces: Iterable[Mapping[str, Any]]) -> Iterator[tuple[str, object]]:
    """The variables of each scope, and then what they hold, two levels deep. An outer scope has the telling names."""
    for namespace in namespaces:
        level = [(name, value) for name, value in namespace.items() if not name.startswith("__")]
        for _ in range(3):
            yield from level
            level = [part for name, value in level for part in _parts(name, value)]


def _parts(name: str, value: object) -> list[tuple[str, object]]:
    if type(value) is dict and len(value) <= _MOST_ENTRIES:
        return [(f'{name}["{key}"]', part) for key, part in value.items()]
    if type(value) in (list, tuple) and isinstance(value, list | tuple) and len(value) <= _MOST_ENTRIES:
        return [(f"{name}[{position}]", part) for position, part in enumerate(value)]
    is_plain_object = not isinstance(value, type | type(sys) | DataLoader) and "." not in name
    attributes = getattr(value, "__dict__", {}) if is_plain_object else {}
    return [(f"{name}.{key}", part) for key, part in attributes.items()]
