"""Hooks on DataLoader: which items make up each batch, and where the loader was built."""

from __future__ import annotations

import contextlib
import multiprocessing
import sys
from threading import get_ident
from typing import Any

import torch
from torch.utils.data import DataLoader

from whynan.backend import torch_compat
from whynan.backend.patches import OWN_FRAME_HIDDEN, Patches, hide_frame
from whynan.backend.structures import tensors_by_path
from whynan.backend.torch_compat import weak_reference
from whynan.capture import item_shapes
from whynan.capture.batches import BatchPart, Iteration, LoaderNotes, WorkerStates, string_columns
from whynan.support.sites import calling_site, user_site
from whynan.watcher.hooks.recorder import Recorder
from whynan.watcher.wrap import noting_hook, paused_hook

_FIELDS_KEPT = 1024


class LoaderHooks:
    """Labels each tensor of a batch with the fetch that it came from."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self.watcher = recorder, recorder.watcher
        self.loaders = self.watcher.loaders
        self._worker_states: WorkerStates | None = None

    def install(self, patches: Patches) -> None:
        watcher, iterator = self.watcher, torch_compat.LoaderIterator
        patches.wrap(DataLoader, "__iter__", lambda original: paused_hook(watcher, original, self._beginning))
        patches.wrap(DataLoader, "__init__", lambda original: noting_hook(watcher, original, self._built))
        patches.wrap(iterator, "__init__", lambda original: noting_hook(watcher, original, self._started))
        patches.wrap(iterator, torch_compat.NEXT_INDEX, lambda original: noting_hook(watcher, original, self._indexed))
        patches.wrap(iterator, "__next__", self._next_hook)
        patches.wrap(torch_compat.MapFetcher, "fetch", self._fetch_hook)
        patches.wrap(torch_compat.ErrorCarrier, "__init__", _with_sketches)

    def _beginning(self, *_: Any) -> None:
        if not self.watcher.tapes.current.passes:
            self.watcher.pending.note_start()

    def _built(self, args: tuple[Any, ...], kwargs: dict[str, Any], _: Any) -> None:
        loader = args[0]
        is_default = len(args) < 3 and "batch_size" not in kwargs and kwargs.get("batch_sampler") is None
        # A framework that rebuilds a loader around the same dataset is not where the user chose its settings.
        earlier = [notes for other, notes in self.loaders.notes.items() if other.dataset is loader.dataset]
        caller = sys._getframe(2).f_globals.get("__name__", "")
        if earlier and caller.startswith(("accelerate.", "lightning.", "pytorch_lightning.")):
            self.loaders.notes.set(loader, LoaderNotes(earlier[-1].site, earlier[-1].default_batch_size))
        else:
            self.loaders.notes.set(loader, LoaderNotes(calling_site(), is_default))

    def _started(self, args: tuple[Any, ...], kwargs: dict[str, Any], _: Any) -> None:
        iterator, loader = args[0], args[1] if len(args) > 1 else kwargs["loader"]
        notes = self.loaders.notes.ensure(loader, LoaderNotes)
        self.loaders.iterations.set(iterator, Iteration(notes))

    def _indexed(self, args: tuple[Any, ...], kwargs: dict[str, Any], indices: Any) -> None:
        self.loaders.note_index(args[0], indices)

    def _next_hook(self, original: Any) -> Any:
        watcher = self.watcher

        def next_batch(iterator: Any) -> Any:
            is_heard = watcher.listener.listening == get_ident()
            depth = watcher.listener.pause() if is_heard else -1
            try:
                batch = original(iterator)
                if is_heard:
                    batch = self._fail_open(self._delivered, iterator, batch)
                return batch
            except BaseException as error:
                hide_frame(error)
                if is_heard and isinstance(error, StopIteration):
                    with watcher.fail_open:
                        self.loaders.note_end(iterator)
                        self._beginning()
                        # What follows the loop is not what follows each of its steps.
                        watcher.stretches.end()
                elif is_heard and isinstance(error, Exception):
                    self._fail_open(self._failed, iterator, error)
                raise
            finally:
                if is_heard:
                    watcher.listener.resume(depth)

        return next_batch

    def _fail_open(self, action: Any, iterator: Any, outcome: Any) -> Any:
        with self.watcher.fail_open:
            fetch = self.loaders.describe(iterator, user_site(sys._getframe(2)), self.watcher.counts.step)
            if fetch is not None:
                return action(fetch, outcome)
        return outcome

    def _failed(self, fetch: Any, error: Exception) -> None:
        self.loaders.failure = fetch, id(error), torch.is_grad_enabled()

    def _delivered(self, fetch: Any, batch: Any) -> Any:
        watcher = self.watcher
        if watcher.tapes.current.updated_by_hand:
            # The next step begins here, so that what the script does to the batch is on that step's tape.
            watcher.stretches.end()
            with torch_compat.without_function_modes():
                self.recorder.by_hand.end()
        if self.loaders.feeder is not None:
            fetch, batch = self.loaders.feeder(fetch, batch)
        with torch_compat.without_function_modes():
            fields = list(tensors_by_path(batch, "batch", objects=2))[:_FIELDS_KEPT]
            fetch.notes.inputs.note(fields)
        fetch.strings.update(string_columns(batch))
        siblings = [(name, weak_reference(tensor)) for name, tensor in fields]
        for name, tensor in fields:
            watcher.tapes.take_as_input(tensor, BatchPart(fetch, name, siblings))
        watcher.tapes.current.has_batch = True
        watcher.stretches.begin(fetch.notes)
        return batch

    def _fetch_hook(self, original: Any) -> Any:
        def fetch(fetcher: Any, indices: Any) -> Any:
            worker = torch.utils.data.get_worker_info()
            if worker is not None:
                try:
                    self._in_worker(worker.id).leave(indices)
                except Exception:
                    self._worker_states = WorkerStates(None, 0, 0)
            with OWN_FRAME_HIDDEN:
                return original(fetcher, indices)

        return fetch

    def _in_worker(self, worker: int) -> WorkerStates:
        if self._worker_states is None:
            self.watcher.listener.retire()
            torch_compat.remove_function_mode(self.watcher.listener.mode)
            # Not `os.getppid()`, which under `forkserver` is the server.
            trainer = multiprocessing.parent_process()
            self._worker_states = WorkerStates(self.watcher.shared_folder, getattr(trainer, "pid", 0), worker)
        return self._worker_states


def _with_sketches(original: Any) -> Any:
    def build(carrier: Any, *args: Any, **kwargs: Any) -> None:
        with OWN_FRAME_HIDDEN:
            original(carrier, *args, **kwargs)
        worker = torch.utils.data.get_worker_info()
        if worker is not None and isinstance(worker.dataset, torch.utils.data.IterableDataset):
            # An item may be any object. The worker's own error has to arrive all the same.
            with contextlib.suppress(Exception):
                item_shapes.send_with(carrier, sys.exc_info()[2])

    return build
