"""Record each process's random state at start-up, and in a rerun put it back: a script need not set a seed."""

from __future__ import annotations

import itertools
import os
import sys
from typing import Any, cast

# Bounds the size of rerun.json: each process's state is some 15 KB.
_MOST_PROCESSES = 64

_python_state: tuple[object, ...] | None = None
_own_identity = ""
# In a rerun, the file with the states to start from.
starts_file: str | None = None


def at_start() -> None:
    """Called as soon as `random` is imported, since the script may draw from it before it imports torch."""
    global _python_state
    random = sys.modules["random"]
    if not hasattr(random, "getstate"):
        return  # The script's own module of that name.
    if starts_file and not _is_spawned():
        _restore_python(_recorded(_identity(claim=False)))
    _python_state = random.getstate()


def after_torch(folder: str) -> None:
    import json
    import random

    import numpy
    import torch

    identity = _identity(claim=True)
    recorded = _recorded(identity)
    if recorded is not None:
        torch.manual_seed(recorded["torch"])
        if _is_spawned():
            _restore_python(recorded)
        if recorded["numpy"] is not None:
            name, key, *rest = recorded["numpy"]
            numpy.random.set_state(cast(Any, (name, numpy.array(key, numpy.uint32), *rest)))
        if recorded.get("cuda") is not None:
            torch.cuda.manual_seed_all(recorded["cuda"])
    name, key, *rest = cast(Any, numpy.random.get_state())
    state = {"python": random.getstate() if _is_spawned() else _python_state, "torch": torch.initial_seed()}
    with open(os.path.join(folder, f"start-{identity}.json"), "w", encoding="utf-8") as file:
        json.dump({**state, "numpy": (name, key.tolist(), *rest)}, file)


def all_recorded(folder: str) -> dict[str, object]:
    """The starting states of the run's processes on this machine, by identity."""
    import json

    import torch

    found: dict[str, Any] = {}
    for name in sorted(os.listdir(folder)):
        if name.startswith("start-") and len(found) < _MOST_PROCESSES:
            with open(os.path.join(folder, name), encoding="utf-8") as file:
                found[name.removeprefix("start-").removesuffix(".json")] = json.loads(file.read() or "null")
    if torch.cuda.is_initialized() and found.get(_own_identity) is not None:
        found[_own_identity]["cuda"] = torch.cuda.initial_seed()
    return found


def _is_spawned() -> bool:
    return "--multiprocessing-fork" in sys.orig_argv


def _identity(claim: bool) -> str:
    """A name that this process gets again in a rerun: its rank, its name, and how many like it came before.

    With `claim`, create the file of that name, so that no other process takes it.
    """
    global _own_identity
    process = sys.modules["multiprocessing"].current_process().name if _is_spawned() and claim else "main"
    rank = os.environ.get("RANK") or os.environ.get("LOCAL_RANK") or "none"
    stem = "".join(char if char.isalnum() else "_" for char in f"{rank}_{process}")
    for ordinal in itertools.count():
        path = os.path.join(os.environ["WHYNAN_RUN"], f"start-{stem}-{ordinal}.json")
        try:
            if claim:
                os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
            elif os.path.exists(path):
                continue
        except FileExistsError:
            continue
        break
    _own_identity = f"{stem}-{ordinal}"
    return _own_identity


def _recorded(identity: str) -> Any:
    if not starts_file:
        return None
    import json

    with open(starts_file, encoding="utf-8") as file:
        return json.load(file)["starts"].get(identity)


def _restore_python(recorded: Any) -> None:
    if recorded is not None:
        version, key, gauss = recorded["python"]
        sys.modules["random"].setstate((version, tuple(key), gauss))
