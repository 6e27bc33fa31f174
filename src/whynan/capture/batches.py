"""Which dataset items each batch came from, and the random state that lets it be fetched again."""

from __future__ import annotations

import marshal
import os
import weakref
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any, NamedTuple

import numpy
import torch

from whynan.backend import torch_compat
from whynan.backend.random_state import data_random_state, rewinder, within_reach_of
from whynan.capture.history import Inputs
from whynan.support.sites import Site
from whynan.support.weak_ids import WeakIdMap, strong

_RING_SLOTS, _SLOT_BYTES = 32, 1 << 14
_WIDEST_BATCH, _OWN_GENERATORS = 32, 16


class LoaderNotes:
    """Where a DataLoader was built, and what its batches have been like."""

    def __init__(self, site: Site | None = None, default_batch_size: bool = False) -> None:
        self.site = site
        self.default_batch_size = default_batch_size
        self.inputs = Inputs()
        # The dataset's own random generators, as a MONAI transform has. Looked for once.
        self.generators: list[Any] | None = None


class LoaderParts:
    """What fetches a batch again. Not the loader itself, which would keep its workers alive."""

    def __init__(self, iterator: Any) -> None:
        dataset, collate, self.is_batching, self.workers = torch_compat.loader_settings(iterator)
        self.is_iterable = isinstance(dataset, torch.utils.data.IterableDataset)
        # Each gives None once `loosen` has let its object go.
        self.dataset: Callable[[], Any] = strong(dataset)
        self.collate: Callable[[], Any] = strong(collate)

    def loosen(self) -> None:
        """The epoch is over, and the script may drop its dataset to make room for the next."""
        self.dataset, self.collate = _weakly(self.dataset()), _weakly(self.collate())

    @property
    def is_gone(self) -> bool:
        return self.dataset() is None or self.collate() is None


def _weakly(target: Any) -> Callable[[], Any]:
    try:
        return weakref.WeakMethod(target) if isinstance(target, MethodType) else weakref.ref(target)
    except TypeError:
        return strong(target)  # A list, say.


class Fetch(NamedTuple):
    """One batch that a loader handed over, or failed to."""

    loader: LoaderParts
    notes: LoaderNotes
    # What the sampler gave: a list of indices, one index, or None for an iterable dataset.
    indices: Any
    # The global generators' states, then what rewinds the dataset's own. None when a worker fetched it.
    random: tuple[Any, ...] | None
    site: Site | None
    step: int
    number: int
    # Its columns of strings, such as file names. Unlike a tensor's, their way into the model cannot be followed.
    strings: dict[str, Sequence[str]]


class BatchPart(NamedTuple):
    """One tensor of a loader's batch, by the expression that reaches it."""

    fetch: Fetch
    name: str
    # The whole batch, weakly: a field that the model never reads need not stay alive.
    siblings: list[tuple[str, weakref.ref[torch.Tensor]]]


class Iteration:
    """One pass over a loader, with the indices of the batches that are still on their way."""

    def __init__(self, notes: LoaderNotes) -> None:
        # Weakly, since a collate method may lead back to the iterator, which this note must not keep alive.
        self.parts: Callable[[], LoaderParts | None] = strong(None)
        self.notes = notes
        self.pending: dict[int | None, tuple[Any, tuple[Any, ...] | None]] = {}


class Loaders:
    """Every DataLoader and pass that is alive, and the last fetch that raised an error."""

    def __init__(self) -> None:
        self.notes: WeakIdMap[LoaderNotes] = WeakIdMap()
        self.iterations: WeakIdMap[Iteration] = WeakIdMap()
        # The last fetch that raised, the id of its error, and whether gradients were on.
        self.failure: tuple[Fetch, int, bool] | None = None
        # In a rehearsal that starts at the failure: may put another batch in the place of the one that was fetched.
        self.feeder: Callable[[Fetch, Any], tuple[Fetch, Any]] | None = None

    def feed_from(self, feeder: Callable[[Fetch, Any], tuple[Fetch, Any]]) -> None:
        self.feeder = feeder

    def note_index(self, iterator: Any, indices: Any) -> None:
        """Called after the sampler has drawn, so that the random state is the one in which the dataset is called."""
        iteration = self.iterations.get(iterator)
        if iteration is not None:
            with_workers = isinstance(iterator, torch_compat.WorkerLoaderIterator)
            state = None if with_workers else (*data_random_state(), _rewinders(iteration.notes, iterator))
            iteration.pending[torch_compat.next_task(iterator) if with_workers else 0] = indices, state
            if len(iteration.pending) > 4096:
                iteration.pending.clear()

    def describe(self, iterator: Any, site: Site | None, step: int) -> Fetch | None:
        iteration = self.iterations.get(iterator)
        if iteration is None:
            return None
        with_workers = isinstance(iterator, torch_compat.WorkerLoaderIterator)
        task = torch_compat.delivered_task(iterator) if with_workers else 0
        indices, state = iteration.pending.pop(task, (None, None))
        parts = iteration.parts()
        if parts is None:
            parts = LoaderParts(iterator)
            iteration.parts = weakref.ref(parts)
        indices = None if parts.is_iterable else indices
        return Fetch(parts, iteration.notes, indices, state, site, step, iteration.notes.inputs.count + 1, {})

    def note_end(self, iterator: Any) -> None:
        iteration = self.iterations.get(iterator)
        if iteration is not None and (parts := iteration.parts()) is not None:
            parts.loosen()
            iteration.parts = strong(None)


def _rewinders(notes: LoaderNotes, iterator: Any) -> list[Callable[[], object]]:
    if notes.generators is None:
        notes.generators = within_reach_of(torch_compat.loader_settings(iterator)[:2])[:_OWN_GENERATORS]
    return list(map(rewinder, notes.generators))


def string_columns(batch: Any) -> dict[str, Sequence[str]]:
    """Those at the top level of a batch, by field."""
    if isinstance(batch, dict):
        named: Any = dict.items(batch)
    elif isinstance(batch, list | tuple) and len(batch) <= _WIDEST_BATCH:
        named = zip(getattr(batch, "_fields", None) or map("item[{}]".format, range(len(batch))), batch, strict=False)
    else:
        return {}
    return {str(name): part for name, part in named if type(part) in (list, tuple) and part and type(part[0]) is str}


class WorkerStates:
    """A ring on disk in which each loader worker leaves its random state before each batch."""

    def __init__(self, folder: str | None, trainer: int, worker: int) -> None:
        self._path = None if folder is None else os.path.join(folder, f"worker-{trainer}-{worker}")
        self._count = 0

    def leave(self, indices: Any) -> None:
        if self._path is None:
            return
        state, python, legacy = data_random_state()
        if legacy is not None and legacy["bit_generator"] == "MT19937":
            legacy = {**legacy, "state": {**legacy["state"], "key": legacy["state"]["key"].tobytes()}}
        record = marshal.dumps((repr(indices)[:1024], state.numpy().tobytes(), python, legacy))
        if len(record) <= _SLOT_BYTES:
            with open(os.open(self._path, os.O_RDWR | os.O_CREAT | getattr(os, "O_BINARY", 0), 0o600), "r+b") as ring:
                ring.seek(self._count % _RING_SLOTS * _SLOT_BYTES)
                ring.write(record)
        self._count += 1

    def find(self, indices: Any) -> list[tuple[Any, ...]]:
        """The states that were left for `indices`. An earlier epoch may have left one too."""
        found = []
        try:
            with open(self._path or "", "rb") as ring:
                while slot := ring.read(_SLOT_BYTES):
                    key, state, python, legacy = marshal.loads(slot)
                    if key == repr(indices)[:1024]:
                        if legacy is not None and legacy["bit_generator"] == "MT19937":
                            legacy["state"]["key"] = numpy.frombuffer(legacy["state"]["key"], numpy.uint32)
                        found.append((torch.frombuffer(bytearray(state), dtype=torch.uint8), python, legacy))
        except (OSError, ValueError, EOFError, TypeError):
            pass  # The worker may be writing just now; what was read so far still serves.
        return found
