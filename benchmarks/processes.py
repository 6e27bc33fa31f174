"""The parent's side of a measurement: start workers, plain or watched, and collect their readings."""

from __future__ import annotations

import contextlib
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

WORKERS = Path(__file__).resolve().parent
PLAIN = (sys.executable,)
WATCHED = (sys.executable, "-m", "whynan")
# glibc otherwise returns a step's memory to the system at moments that differ from one process to the next, and the
# page faults that follow cost more than the difference being measured.
STEADY_HEAP = {"MALLOC_TRIM_THRESHOLD_": str(2**32), "MALLOC_MMAP_THRESHOLD_": str(2**25)}
_FAULT_NOTICE = "whynan: a fault at step"


class WorkerFailed(Exception):
    pass


def is_installed(*packages: str) -> bool:
    return all(importlib.util.find_spec(package) is not None for package in packages)


def command(prefix: Sequence[str], script: str, *arguments: object) -> list[str]:
    return [*prefix, str(WORKERS / script), *map(str, arguments)]


def environment(device: str = "cpu") -> dict[str, str]:
    """One thread, cached bytecode as after an installation, and none of the user's settings for whynan."""
    kept = {k: v for k, v in os.environ.items() if not k.startswith("WHYNAN_") and k != "PYTHONDONTWRITEBYTECODE"}
    no_card = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    return kept | no_card | {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}


@dataclass
class Worker:
    process: subprocess.Popen[str]
    log: Path

    def receive(self) -> dict[str, Any]:
        assert self.process.stdout is not None
        line = self.process.stdout.readline()
        if not line:
            raise WorkerFailed(f"{self.process.args!r} ended early: {self.log.read_text(errors='replace')[-1500:]}")
        return dict(json.loads(line))

    def ask(self, request: str = "") -> dict[str, Any]:
        assert self.process.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            print(request, file=self.process.stdin, flush=True)
        return self.receive()


@contextlib.contextmanager
def started(
    arguments: Sequence[str], variables: Mapping[str, str] | None = None, device: str = "cpu"
) -> Iterator[Worker]:
    """A worker in a scratch folder. It is to end when its standard input closes."""
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "w") as log:
        with subprocess.Popen(
            arguments,
            cwd=folder,
            env={**environment(device), **(variables or {})},
            text=True,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
        ) as process:
            yield Worker(process, Path(log.name))
            process.communicate()
        # A watcher that has stepped aside costs nothing, and must not pass for a cheap one.
        for line in Path(log.name).read_text(errors="replace").splitlines():
            if line.startswith(_FAULT_NOTICE):
                break
            if line.startswith("whynan:"):
                raise WorkerFailed(f"{arguments!r} was not watched to the end: {line}")


def reading_of(arguments: Sequence[str]) -> dict[str, Any]:
    with started(arguments) as worker:
        return worker.receive()


def take_turns(
    commands: Mapping[str, Sequence[str]], warm_up: int, turns: int, device: str = "cpu"
) -> dict[str, dict[str, float]]:
    """Each command's mean seconds for a turn, and its peak memory. Only one has a turn at a time."""
    with contextlib.ExitStack() as stack:
        workers = {name: stack.enter_context(started(each, STEADY_HEAP, device)) for name, each in commands.items()}
        for worker in workers.values():
            worker.receive()
        totals = {name: {"seconds": 0.0, "peak": 0.0} for name in workers}
        for turn in range(warm_up + turns):
            for name, worker in workers.items():
                reading = worker.ask()
                totals[name]["seconds"] += reading["seconds"] / turns if turn >= warm_up else 0.0
                totals[name]["peak"] = reading["peak"]
    return totals
