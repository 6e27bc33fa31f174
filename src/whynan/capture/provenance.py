"""The lines that set things up, recorded as they run, so that a report can name a guilty setting."""

from __future__ import annotations

import re
import sys
import warnings
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor

from whynan.backend import torch_compat
from whynan.backend.tensors import StorageMap, has_storage
from whynan.capture.frameworks import Framework
from whynan.support.sites import IS_LIBRARY_FILE, IS_USER_FILE, Site, is_own, user_site
from whynan.support.weak_ids import WeakIdMap


class ModuleNotes:
    """The lines that built, cast and loaded one module."""

    __slots__ = ("built", "cast", "copied", "hooked", "loaded", "overflows", "registered", "slots")

    def __init__(self) -> None:
        self.built: Site | None = None
        self.cast: Site | None = None
        # The line that registered a DDP communication hook, the hook's state, and the hook.
        self.hooked: tuple[Site | None, Any, Any] | None = None
        self.loaded: Load | None = None
        self.registered: dict[str, Site | None] = {}
        # Where on a tape each of its tensors was made. Unlike a storage, a name outlives a cast.
        self.slots: dict[str, int] = {}
        # The module that this one is a deep copy of, weakly, and the line that copied it.
        self.copied: tuple[Callable[[], Any], Site | None] | None = None
        # By the name of a parameter or buffer of its own.
        self.overflows: dict[str, CastOverflow] = {}


class CastOverflow(NamedTuple):
    """A cast of a module, in place, that turned a finite value into an infinity."""

    site: Site | None
    step: int
    number: float
    dtype: str


class LoadedFile(NamedTuple):
    """A file that tensors were read from, and the line that read it."""

    path: str
    site: Site | None
    # The numbers that it holds under keys such as "step".
    counts: tuple[int, ...] = ()


class Load(NamedTuple):
    """One call of `load_state_dict`."""

    site: Site | None
    step: int
    file: LoadedFile | None
    keys: frozenset[str]
    # The keys whose values were not finite, each with the file and the key there if it was so in a file.
    bad_keys: dict[str, tuple[LoadedFile, str] | None]
    # By key, weakly, the storages that it copied from. Another module may own them.
    sources: dict[str, Callable[[], Any]]


class Allocation(NamedTuple):
    """A call that made a tensor without writing to it."""

    site: Site | None
    step: int
    # Step 0 holds both the set-up and the first forward pass.
    is_at_set_up: bool


class Write(NamedTuple):
    """The last line that wrote to a storage."""

    site: Site | None
    step: int
    # True for `torch.empty`, which allocates without writing.
    unwritten: bool = False
    # That allocation, and how many of its elements no write has covered yet.
    blank: tuple[Allocation, int] | None = None
    # The tensor's version counter afterwards. `to_empty` keeps a parameter's counter.
    version: int = 0


class NumpyWarning(NamedTuple):
    """One of NumPy's floating-point warnings, with the user's line that caused it."""

    site: Site | None
    text: str
    step: int
    # The line of a library, below the user's, that called NumPy.
    library: Site | None = None
    is_at_set_up: bool = False


def warning_from(frame: FrameType | None, text: str, step: int) -> NumpyWarning:
    site, library = user_site(frame), None
    while frame is not None and library is None and not IS_USER_FILE[frame.f_code.co_filename]:
        if IS_LIBRARY_FILE[frame.f_code.co_filename] and not frame.f_globals.get("__name__", "").startswith("numpy"):
            library = frame.f_code, frame.f_lasti
        frame = frame.f_back
    return NumpyWarning(site, text, step, library)


class Provenance:
    """Where modules, tensors and settings came from."""

    def __init__(self) -> None:
        self.modules: WeakIdMap[ModuleNotes] = WeakIdMap()
        self.writes: StorageMap[Write] = StorageMap()
        self.optimizer_loads: WeakIdMap[Load] = WeakIdMap()
        # The last line that entered autocast outside modules, and inside one.
        self.autocast_site: Site | None = None
        self.inner_autocast_site: Site | None = None
        # For each of those lines, the framework that did it on the script's behalf.
        self.autocast_frameworks: dict[Site | None, Framework | None] = {}
        self.scaler_site: Site | None = None
        self.clipping_site: Site | None = None
        # The lines that compute the training loss from the models' outputs.
        self.loss_lines: set[Site | None] = set()
        # By optimizer, the line that built its scheduler.
        self.schedulers: WeakIdMap[Site | None] = WeakIdMap()
        # The last line that made a parameter require gradients.
        self.unfreezing: Write | None = None
        # When a module's weights were last loaded, and whether any came from a file.
        self.last_load_step, self.has_loaded_file = -1, False
        # By storage: the file that a tensor was read from, and its key there.
        self._files: StorageMap[tuple[LoadedFile, str]] = StorageMap()
        # The storages into which another rank sends.
        self.received: StorageMap[bool] = StorageMap()
        self.numpy = NumpyWarnings()

    def note_received(self, tensor: Tensor) -> None:
        if has_storage(tensor):
            self.received.set(tensor.untyped_storage(), True)
            self.writes.discard(tensor.untyped_storage())

    def of_module(self, module: Any) -> ModuleNotes:
        return self.modules.ensure(module, ModuleNotes)

    def note_file(self, file: LoadedFile, tensors: Iterable[tuple[str, Tensor]]) -> None:
        for key, tensor in tensors:
            if has_storage(tensor):
                self._files.set(tensor.untyped_storage(), (file, key))

    def note_copy(self, tensor: Tensor, copy: Tensor | None) -> None:
        """The tape holds a copy of a small tensor whose memory is not torch's, and the original may die."""
        if copy is None:
            return
        storage = tensor.untyped_storage()
        if (place := self._files.get(storage)) is not None:
            self._files.set(copy.untyped_storage(), place)
        write = self.writes.get(storage)
        if write is not None and not tensor.is_inference() and write.version == torch_compat.version_of(tensor):
            self.writes.set(copy.untyped_storage(), write._replace(version=torch_compat.version_of(copy)))

    def file_of_storage(self, storage: Any) -> tuple[LoadedFile, str] | None:
        return None if storage is None else self._files.get(storage)

    def file_of(self, value: Any) -> LoadedFile | None:
        place = self._files.get(value.untyped_storage()) if isinstance(value, Tensor) and has_storage(value) else None
        return None if place is None else place[0]

    def note_write(self, tensor: Tensor, write: Write, index: Any = ...) -> bool:
        """Returns whether this memory was written on an earlier step too. `index` is that of a `tensor[index] = `."""
        storage = tensor.untyped_storage()
        earlier = self.writes.get(storage)
        version = 0 if tensor.is_inference() else torch_compat.version_of(tensor)
        # A write is noted before it is made.
        write = Write(write.site, write.step, version=version + 1)
        if earlier is not None and earlier.blank is not None:
            is_basic = all(
                not isinstance(part, Tensor | list) for part in (index if type(index) is tuple else (index,))
            )
            left = earlier.blank[1] - (tensor.detach()[index] if is_basic else tensor).numel()
            write = write._replace(blank=(earlier.blank[0], left) if left > 0 else None)
        self.writes.set(storage, write)
        return earlier is not None and not earlier.unwritten and earlier.step < write.step

    def note_allocation(self, tensor: Tensor, allocation: Allocation) -> None:
        version = 0 if tensor.is_inference() else torch_compat.version_of(tensor)
        write = Write(allocation.site, allocation.step, True, (allocation, tensor.numel()), version)
        self.writes.set(tensor.untyped_storage(), write)

    def forget_overtaken_writes(self, tensors: Iterable[Tensor]) -> None:
        """After untaped stretches. A write is still the last one if one of these tensors has the version it left."""
        heard, self.writes = self.writes, StorageMap()
        for tensor in tensors:
            write = heard.get(tensor.untyped_storage()) if has_storage(tensor) and not tensor.is_inference() else None
            if write is not None and write.version == torch_compat.version_of(tensor):
                self.writes.set(tensor.untyped_storage(), write)


def building_site(module: Any) -> Site | None:
    """The line that called the class, above the constructors that `module` is still inside."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and (is_own(frame.f_code) or _is_constructing(frame, module)):
        frame = frame.f_back
    return user_site(frame)


def _is_constructing(frame: FrameType, module: Any) -> bool:
    code = frame.f_code
    # By name and not by `f_locals`, which would pin the frame's variables.
    owners = (getattr(vars(kind).get("__init__"), "__code__", None) for kind in type(module).__mro__)
    return code.co_name == "__init__" and any(code is owner for owner in owners)


class NumpyWarnings:
    """Hears NumPy's floating-point warnings, even silenced ones, as a warnings filter that never matches."""

    pattern = "(?!)"
    _FLOATING_POINT = re.compile("(invalid value|divide by zero|overflow) encountered|Mean of empty|Degrees of freedom")

    def __init__(self) -> None:
        self.step: Callable[[], int] = int
        self.is_at_set_up: Callable[[], bool] = bool
        self.on_error: Callable[[Exception], object] = repr
        # The first warning from each line. A line that warned on healthy steps is no suspect.
        self.first: dict[Any, NumpyWarning] = {}
        self._filter = ("default", self, RuntimeWarning, None, 0)
        torch_compat.hide_from_compiler(NumpyWarnings.match, callees_too=True)

    def match(self, text: str) -> None:
        if len(self.first) < 256 and self._FLOATING_POINT.match(text):
            try:
                warning = warning_from(sys._getframe(1), text, self.step())
                self.first.setdefault(warning.site, warning._replace(is_at_set_up=self.is_at_set_up()))
            except Exception as error:
                self.on_error(error)

    def __reduce__(self) -> tuple[Any, ...]:
        # joblib sends the filters to its workers.
        return re.compile, (self.pattern,)

    def listen(self) -> None:
        filters: Any = warnings.filters
        if not filters or filters[0] is not self._filter:
            self.stop()
            filters.insert(0, self._filter)

    def stop(self) -> None:
        filters: Any = warnings.filters
        filters[:] = [entry for entry in filters if entry is not self._filter]
