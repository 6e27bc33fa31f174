"""How often a healthy step waits for the device, and how many kernels it launches, on the stand-in for CUDA."""

from __future__ import annotations

import runpy
from pathlib import Path

from processes import PLAIN, WATCHED, command, is_installed, started
from results import Options, Result

_STAND_IN = Path(__file__).parents[1] / "tests/cuda_stand_in/build.py"
_TOOLS = {"plain": PLAIN, "whynan": WATCHED, "whynan --light": (*WATCHED, "--light")}


def measure(options: Options) -> Result:
    builder = runpy.run_path(str(_STAND_IN))
    if reason := builder["obstacle"]():
        return Result(f"Not measured: there is no stand-in for CUDA here, since {reason}.")
    variables = builder["variables_for"](builder["built"]()) | {"STANDIN_DEVICES": "1"}
    with_trainer = is_installed("transformers", "accelerate") and not options.quick
    data = {}
    for tool, prefix in _TOOLS.items():
        with started(command(prefix, "waits_worker.py", *["trainer"] * with_trainer), variables, "cuda") as worker:
            data[tool] = worker.receive()
    rows = [
        [loop, *("{waits:.3g}, {launches:.0f}".format(**data[tool][loop]) for tool in _TOOLS)] for loop in data["plain"]
    ]
    method = (
        "Waits for the device, then kernel launches, in a routine step of a model with 6 parameter tensors unless it "
        "says otherwise. The stand-in counts a foreach operator once for each tensor, where a card launches it once "
        "for dozens."
    )
    return Result(method, [["Waits, launches", *_TOOLS], *rows], data)
