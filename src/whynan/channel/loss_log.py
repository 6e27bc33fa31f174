"""In a check of a patch: the watched process writes down each update, and the launcher reads along."""

from __future__ import annotations

import itertools
import math
import os
from collections import deque
from typing import Any

from whynan.records import Reading

# The run has made every update that was asked for.
REACHED = "reached"


class LossWriter:
    """Copies the watcher's history to a file, which outlives the process and holds every update."""

    def __init__(self, folder: str, updates: deque[tuple[Any, ...]]) -> None:
        self._folder, self._updates = folder, updates
        self._written: object = None

    def write(self, rank: int) -> None:
        fresh = list(itertools.takewhile(lambda update: update is not self._written, reversed(self._updates)))
        self._written = fresh[0] if fresh else self._written
        with open(_path(self._folder, rank), "a", encoding="ascii") as file:
            file.writelines(f"{serial} {step} {loss} {squares}\n" for step, loss, squares, _, _, serial in fresh[::-1])


class LossLog:
    """Reads one rank's log while it grows."""

    def __init__(self, rank: int) -> None:
        # By the number of their optimizer.
        self.readings: dict[int, list[Reading]] = {}
        self.steps = 0
        self._rank, self._position = rank, 0

    def catch_up(self, folder: str) -> None:
        if not os.path.exists(path := _path(folder, self._rank)):
            return
        with open(path, "rb") as file:
            file.seek(self._position)
            for line in itertools.takewhile(lambda line: line.endswith(b"\n"), file):
                self._position += len(line)
                serial, step, loss, squares = line.split()
                figure = None if loss == b"None" else float(loss)
                reading = Reading(step=int(step), loss=figure, grad_norm=math.sqrt(float(squares)))
                self.readings.setdefault(int(serial), []).append(reading)
                self.steps = max(self.steps, reading.step + 1)


def _path(folder: str, rank: int) -> str:
    return os.path.join(folder, f"losses-{rank}")
