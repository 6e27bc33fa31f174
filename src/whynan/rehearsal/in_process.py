"""A rehearsal inside the user's own process, for the length of a diagnosis. Its other threads go on as before."""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

from whynan.rehearsal import fence, native, open_files, trackers
from whynan.rehearsal.hooks import Hook, Hooks
from whynan.rehearsal.layer import Layer
from whynan.rehearsal.view import FileView

# How long a thread that a replay started, as to save in the background, may take to end.
_THREAD_SECONDS = 10.0
_running: list[_Rehearsal] = []


class _Rehearsal:
    def __init__(self) -> None:
        self._temporary = _temporary_folder()
        self._caches = _compiler_caches(self._temporary)
        # Only a name until something is written, which few diagnoses do.
        folder = os.path.join(self._temporary, f"whynan-{os.urandom(8).hex()}")
        self.view = FileView(Layer(folder, direct=self._caches))
        self.hooks = Hooks(self._applies)
        self.replays = 0
        self._threads = {threading.current_thread()}
        self._is_lifted = threading.local()

    def _applies(self) -> bool:
        return threading.current_thread() in self._threads and not getattr(self._is_lifted, "now", False)

    def all_hooks(self) -> Iterator[Hook]:
        if fence.is_available():
            yield Hook("subprocess", "Popen.__init__", self._start_process)
            yield Hook("os", "system", lambda _, command: subprocess.call(command, shell=True) << 8)
        yield from (*self.view.hooks(), *native.hooks(self.view), *trackers.in_mid_run())
        yield Hook("tempfile", "gettempdir", lambda _: self._private_temporary_folder())
        yield Hook("threading", "Thread.start", self._start_thread)
        yield Hook("concurrent.futures.thread", "ThreadPoolExecutor.submit", _run_at_once)

    def _start_thread(self, original: Any, thread: threading.Thread) -> None:
        self._threads.add(thread)
        original(thread)

    def _start_process(self, original: Any, *args: Any, **kwargs: Any) -> None:
        kwargs["env"] = {**(kwargs.get("env") or os.environ), "TMPDIR": self._private_temporary_folder()}
        with self.lifted():
            fence.start_fenced(lambda: original(*args, **kwargs), self.view.layer.folder, *self._caches)

    def _private_temporary_folder(self) -> str:
        layer = self.view.layer
        with self.lifted():
            if not os.path.islink(layer.temporary):
                layer.mirror_temporary_folder(self._temporary)
        return layer.temporary

    @contextlib.contextmanager
    def lifted(self) -> Iterator[None]:
        self._is_lifted.now = True
        try:
            yield
        finally:
            self._is_lifted.now = False

    def start_afresh(self) -> None:
        deadline = time.monotonic() + _THREAD_SECONDS
        for thread in self._threads - {threading.current_thread()}:
            # A daemon serves the process for good, and is let go with the hooks.
            if thread.is_alive() and not thread.daemon:
                thread.join(max(0, deadline - time.monotonic()))
        with self.lifted():
            shutil.rmtree(self.view.layer.folder, ignore_errors=True)


@contextlib.contextmanager
def rehearsing() -> Iterator[None]:
    """Whatever this thread writes in the block is gone after it."""
    rehearsal = _Rehearsal()
    with contextlib.ExitStack() as undo:
        undo.callback(setattr, sys, "dont_write_bytecode", sys.dont_write_bytecode)
        sys.dont_write_bytecode = True
        undo.callback(rehearsal.hooks.remove)
        chdir, folder = os.chdir, _working_folder()
        undo.enter_context(open_files.protected(rehearsal.hooks, rehearsal.all_hooks()))
        undo.callback(rehearsal.start_afresh)
        if folder is not None:
            undo.callback(chdir, folder)
        _running.append(rehearsal)
        undo.callback(_running.remove, rehearsal)
        yield


@contextlib.contextmanager
def from_the_same_files() -> Iterator[None]:
    """One replay of several. The next does not see what it wrote."""
    if not _running:
        with rehearsing():
            yield
        return
    rehearsal = _running[-1]
    rehearsal.replays += 1
    try:
        yield
    finally:
        rehearsal.replays -= 1
        if not rehearsal.replays:
            rehearsal.start_afresh()


@contextlib.contextmanager
def for_real() -> Iterator[None]:
    """For what the user does by hand in the middle of a replay."""
    with contextlib.ExitStack() as lifting:
        for rehearsal in _running:
            lifting.enter_context(rehearsal.lifted())
        yield


def current_view() -> FileView | None:
    return _running[-1].view if _running else None


def _run_at_once(original: Any, pool: Any, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
    """A pool's threads are the script's, and may get to the work only after the rehearsal."""
    future = Future[Any]()
    try:
        future.set_result(work(*args, **kwargs))
    except Exception as error:
        future.set_exception(error)
    return future


def _working_folder() -> str | None:
    with contextlib.suppress(OSError):
        return os.getcwd()
    return None


def _temporary_folder() -> str:
    """With none that can be written to, a replay's writes fail."""
    try:
        return tempfile.gettempdir()
    except OSError:
        return os.devnull


def _compiler_caches(temporary: str) -> tuple[str, ...]:
    """A trial in another dtype may compile a kernel, whose files the process goes on using."""
    triton = os.environ.get("TRITON_CACHE_DIR") or os.path.expanduser("~/.triton")
    extensions = os.environ.get("TORCH_EXTENSIONS_DIR") or os.path.expanduser("~/.cache/torch_extensions")
    inductor = os.environ.get("TORCHINDUCTOR_CACHE_DIR") or os.path.join(temporary, "torchinductor")
    return tuple(os.path.realpath(folder) + os.sep for folder in (triton, extensions, inductor))
