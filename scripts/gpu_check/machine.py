"""Find out whether the check can run here, and on what."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import json
import os
import platform
import re
import runpy
import shutil
import sys
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner import ROOT, OutOfTime, Runner

WHEELS = "build/wheels"
# Room for a CUDA context and a small model, in each of the processes that share the card.
BYTES_PER_JOB = 2**30
# In a process of its own, so that this one holds no memory on the card.
PROBE = """
import json, sys, torch
card = torch.cuda.is_available() and {
    "name": torch.cuda.get_device_name(),
    "cuda": torch.version.cuda or torch.version.hip,
    "free_bytes": torch.cuda.mem_get_info()[0],
    "is_stand_in": "standin" in sys.modules,
}
print(json.dumps(card))
"""


class Refusal(Exception):
    pass


@dataclass(frozen=True)
class Card:
    name: str
    cuda: str | None
    free_bytes: int
    is_stand_in: bool

    @property
    def jobs(self) -> int:
        return max(1, min(len(os.sched_getaffinity(0)), self.free_bytes // BYTES_PER_JOB))

    @property
    def heading(self) -> str:
        versions = f"torch {importlib.metadata.version('torch')}, Python {platform.python_version()}"
        # From the source, since a machine without a network may not have whynan installed.
        versions += f", whynan {runpy.run_path(str(ROOT / 'src/whynan/__init__.py'))['__version__']}"
        if self.is_stand_in:
            return f"The stand-in for CUDA, NOT A GPU: its times mean nothing. {versions}"
        return f"{self.name}, CUDA {self.cuda}, {versions}"


def _project() -> dict[str, Any]:
    return dict(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"])


def is_installed(package: str) -> bool:
    return bool(list(importlib.metadata.distributions(name=package)))


def unpack_wheels(folder: Path) -> None:
    """Those in `WHEELS` that this Python lacks and can load. A GPU image may have no pip, or be read-only."""
    python = f"cp{sys.version_info.major}{sys.version_info.minor}"
    for wheel in (ROOT / WHEELS).glob("*.whl"):
        package, *_, python_tags, _, _ = wheel.stem.split("-")
        if not is_installed(package) and {python, "py3"} & set(python_tags.split(".")):
            shutil.unpack_archive(wheel, folder, "zip")
    sys.path.append(str(folder))


def require_packages() -> None:
    needed = [re.split(r"[^\w.-]", requirement)[0] for requirement in (*_project()["dependencies"], "pytest")]
    if missing := [package for package in needed if not is_installed(package)]:
        command = f"{sys.executable} -m pip install {' '.join(missing)}"
        raise Refusal(
            f"packages are missing, and this check downloads nothing. Bring their wheels in {WHEELS}, as "
            f"`make gpu-wheels` does for msgspec, or install them with: {command}"
        )


def _first_on_path(folder: object, variables: dict[str, str]) -> dict[str, str]:
    return variables | {"PYTHONPATH": os.pathsep.join(filter(None, (str(folder), variables.get("PYTHONPATH"))))}


def environment(unpacked: Path) -> dict[str, str]:
    """This tree's whynan, one thread a process, and none of the user's settings for whynan."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith("WHYNAN_")}
    variables["OMP_NUM_THREADS"] = "1"
    return _first_on_path(ROOT / "src", _first_on_path(unpacked, variables))


def add_stand_in(runner: Runner) -> None:
    done = runner.run([sys.executable, ROOT / "tests/cuda_stand_in/build.py"])
    if done.status:
        raise Refusal(done.stderr.strip())
    runner.environment = _first_on_path(done.stdout.strip(), dict(runner.environment))


def find_card(runner: Runner, allows_stand_in: bool) -> Card:
    try:
        if allows_stand_in:
            add_stand_in(runner)
        done = runner.run([sys.executable, "-c", PROBE])
    except OutOfTime:
        raise Refusal("the time ran out before the device had started") from None
    if done.status:
        raise Refusal(f"torch could not start the device: {done.last_words}")
    found = json.loads(done.stdout.splitlines()[-1])
    if not found or (found["is_stand_in"] and not allows_stand_in):
        raise Refusal(
            f"torch {importlib.metadata.version('torch')} finds no CUDA card here. To try the check without one, "
            "add --stand-in: make gpu-check GPU_CHECK_FLAGS=--stand-in"
        )
    return Card(**found)
