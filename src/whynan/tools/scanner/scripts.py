"""Run a training script until it is about to train, and scan the datasets of the loaders that it has built by then."""

from __future__ import annotations

import os
import runpy
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from types import FrameType
from typing import Any

import torch
from torch.utils.data import DataLoader

from whynan.backend.patches import Patches
from whynan.errors import UsageError
from whynan.support.excerpts import printable
from whynan.support.sites import IS_USER_FILE, Site, calling_site
from whynan.support.source import place_of
from whynan.tools.scanner.results import ScanResult
from whynan.tools.scanner.user_code import error_words

# A larger container is taken for data, and is not searched for a loader's name.
_MOST_ENTRIES = 64


class _Scanned(BaseException):
    """Ends the script, past any `except Exception` in it."""


def scan_script(path: str, arguments: list[str], scan: Callable[[object], ScanResult]) -> list[ScanResult]:
    """The scans are made inside the script, while its temporary files and open handles still exist."""
    if not os.path.isfile(path):
        raise UsageError(f"{printable(path)} does not exist")
    run, patches = _ScriptRun(scan), Patches()
    patches.wrap(DataLoader, "__init__", run.noting_loader)
    for owner, name in ((torch.autograd, "backward"), (torch.autograd, "grad")):
        patches.wrap(owner, name, run.stopping)
    patches.replace(sys, "argv", [path, *arguments])
    patches.replace(sys, "path", [os.path.dirname(os.path.realpath(path)), *sys.path])
    ending = "ended"
    try:
        run.scan_once([runpy.run_path(path, run_name="__main__")])
    except _Scanned:
        ending = "began to train"
    except (Exception, SystemExit) as error:
        ending = "ended" if isinstance(error, SystemExit) and not error.code else f"failed with {error_words(error)}"
        note = "" if ending == "ended" else f"The script {ending}, so it may not have built all its loaders."
        run.scan_once(_variables(frame for frame, _ in traceback.walk_tb(error.__traceback__)), note)
    finally:
        patches.undo()
    if not run.results:
        reason = run.refusals[0] if run.refusals else f"it {ending} before it built a DataLoader"
        raise UsageError(f"nothing of {printable(path)} was scanned: {reason}. A dataset can be named as FILE.py:NAME")
    return [replace(result, notes=(*result.notes, *run.refusals)) for result in run.results]


class _ScriptRun:
    def __init__(self, scan: Callable[[object], ScanResult]) -> None:
        self._scan = scan
        self._loaders: list[tuple[DataLoader[Any], Site | None]] = []
        self._has_begun = self._is_over = False
        self.results: list[ScanResult] = []
        self.refusals: list[str] = []

    def noting_loader(self, original: Any) -> Any:
        def build(loader: DataLoader[Any], /, *args: Any, **kwargs: Any) -> None:
            original(loader, *args, **kwargs)
            # A framework builds its own loader around the script's dataset.
            if not self._has_begun and all(known.dataset is not loader.dataset for known, _ in self._loaders):
                self._loaders.append((loader, calling_site()))

        return build

    def stopping(self, original: Any) -> Any:
        def backward(*args: Any, **kwargs: Any) -> Any:
            if self._has_begun and not self._is_over:
                return original(*args, **kwargs)  # The dataset's own.
            self.scan_once(_variables(frame for frame, _ in reversed(list(traceback.walk_stack(sys._getframe())))))
            raise _Scanned

        return backward

    def scan_once(self, namespaces: Iterable[Mapping[str, Any]], note: str = "") -> None:
        if self._has_begun:
            return
        self._has_begun, named = True, list(_named(namespaces))
        splits: dict[int, tuple[str, object]] = {}
        for loader, site in self._loaders:
            place = place_of(site)
            names = [name for wanted in (loader, loader.dataset) for name, value in named if value is wanted]
            splits[id(loader.dataset)] = next(iter(names), f"the loader built at {place.file}:{place.line}"), loader
        # Transformers' Trainer builds this one's loader only when it first evaluates.
        for name, value in named:
            is_split = value is not None and not isinstance(value, Mapping)
            if is_split and name.partition("[")[0].endswith(".eval_dataset"):
                splits.setdefault(id(value), (name, value))
        for name, split in splits.values():
            try:
                result = self._scan(split)
                self.results.append(replace(result, source=name, notes=(*result.notes, *filter(None, [note]))))
            except UsageError as refusal:
                self.refusals.append(f"{name} was left out: {refusal}")
        self._is_over = True


def _variables(frames: Iterable[FrameType]) -> list[Mapping[str, Any]]:
    own = [frame for frame in frames if IS_USER_FILE[frame.f_code.co_filename]]
    return [frame.f_locals for frame in own]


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
