"""Examine items in worker processes, and carry on when one crashes or hangs.

Worker k takes items k, k + n, k + 2n and so on, and sends one message for each. Reading the workers in turn
gives results in order, and a worker that falls silent was busy with exactly the item being waited for. A full
pipe stops a worker from running far ahead, which bounds memory.
"""

from __future__ import annotations

import multiprocessing
import os
import signal
import sys
from collections.abc import Generator
from contextlib import suppress
from multiprocessing.connection import wait
from time import monotonic
from typing import Any

from whynan.commands.scan.examine import ItemSummary, examine, examine_in_order
from whynan.commands.scan.sources import Source
from whynan.commands.scan.user_code import error_words

_MOST_WORKERS = 8
_MOST_LOSSES_IN_A_ROW = 10
# A spawned worker has to import torch and the user's module first.
_START_SECONDS = 300.0


class _WorkerLost(Exception):
    """A worker died or went silent."""


def default_workers() -> int:
    torch = sys.modules.get("torch")
    # The items may live on the device, which a forked process cannot use.
    if torch is not None and torch.cuda.is_initialized():
        return 0
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MOST_WORKERS)


def examine_in_workers(
    source: Source, length: int, *, workers: int, seed: int, timeout: float, notes: list[str], unread: list[str]
) -> Generator[ItemSummary, None, None]:
    stride = min(workers, length)
    pool: dict[int, _Worker] = {}
    try:
        try:
            for slot in range(stride):
                pool[slot] = _Worker(source, range(slot, length, stride), seed, list(pool.values()))
            for worker in pool.values():
                worker.receive(_START_SECONDS)
        except Exception as error:  # Pickling a dataset can raise anything.
            notes.append(f"Worker processes could not start, so one process did the scan: {error_words(error)}")
            _stop(pool)
            yield from examine_in_order(source, length, seed)
            return
        losses = 0
        for position in range(length):
            slot = position % stride
            try:
                if slot not in pool:
                    pool[slot] = _Worker(source, range(position, length, stride), seed, list(pool.values()))
                    pool[slot].receive(_START_SECONDS)
                summary, losses = pool[slot].receive(timeout), 0
            except _WorkerLost as loss:
                pool.pop(slot).stop()
                summary, losses = ItemSummary(error=str(loss)), losses + 1
            yield summary
            if losses == _MOST_LOSSES_IN_A_ROW and position + 1 < length:
                unread.append(f"The scan stopped after {losses} items in a row crashed or hung their worker.")
                return
    finally:
        _stop(pool)


def _stop(pool: dict[int, _Worker]) -> None:
    while pool:
        pool.popitem()[1].stop()


class _Worker:
    def __init__(self, source: Source, positions: range, seed: int, others: list[_Worker]) -> None:
        method = multiprocessing.get_start_method(allow_none=True) or ("fork" if sys.platform == "linux" else "spawn")
        context: Any = multiprocessing.get_context(method)
        self.pipe, sender = context.Pipe(duplex=False)
        inherited = [self.pipe, *(other.pipe for other in others)] if method == "fork" else []
        self.process = context.Process(target=_work, args=(source, positions, seed, sender, inherited), daemon=True)
        with sender:
            try:
                self.process.start()
            except BaseException:
                self.pipe.close()
                raise

    def receive(self, timeout: float) -> ItemSummary:
        deadline = monotonic() + timeout
        # In short waits, because a child of the worker can hold the pipe open after the worker has died.
        while not wait([self.pipe], min(timeout, 0.5)) and self.process.is_alive():
            if monotonic() >= deadline:
                raise _WorkerLost(f"it was still loading after {timeout:g} s")
        with suppress(EOFError, OSError):
            if self.pipe.poll():
                summary: ItemSummary = self.pipe.recv()
                return summary
        self.process.join(5)
        raise _WorkerLost(f"the worker process died ({_exit_words(self.process.exitcode)})")

    def stop(self) -> None:
        self.process.kill()
        self.process.join(5)
        self.pipe.close()


def _exit_words(status: int | None) -> str:
    if status is not None and status < 0:
        with suppress(ValueError):
            return signal.Signals(-status).name
    return f"exit status {status}"


def _work(source: Source, positions: range, seed: int, sender: Any, inherited: list[Any]) -> None:
    # With the parent as the only reader, its death breaks the pipe and so ends this process.
    for pipe in inherited:
        pipe.close()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    sys.stdout = sys.stderr
    # An OpenMP pool inherited through fork deadlocks if it is used.
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
    with suppress(BrokenPipeError):
        sender.send(ItemSummary())  # Ready.
        for position in positions:
            sender.send(examine(source, position, seed))
