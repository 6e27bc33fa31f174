"""The cost of a healthy step on a model that keeps a large card busy, where any wait for it shows."""

from __future__ import annotations

from overhead import cell
from processes import PLAIN, WATCHED, command, take_turns
from results import Options, Result, describe_rounds

MODES = ("eager", "compiled")
# A launcher, and the worker's name for another tool.
_TOOLS = {
    "plain": (PLAIN, ""),
    "plain again": (PLAIN, ""),
    "whynan": (WATCHED, ""),
    "whynan --light": ((*WATCHED, "--light"), ""),
    "anomaly mode": (PLAIN, "anomaly"),
}


def _one_round(mode: str, steps: int, turns: int, options: Options) -> dict[str, dict[str, float]]:
    size = "tiny" if options.quick else "full"
    commands = {
        name: command(prefix, "busy_worker.py", mode, size, steps, tool) for name, (prefix, tool) in _TOOLS.items()
    }
    readings = take_turns(commands, warm_up=2, turns=turns, device="cuda")
    return {name: reading | {"step_seconds": reading["seconds"] / steps} for name, reading in readings.items()}


def measure(options: Options) -> Result:
    if options.device != "cuda":
        return Result("Not measured: it needs `--device cuda`.")
    steps, turns = (1, 2) if options.quick else (20, 6)
    data = {mode: [_one_round(mode, steps, turns, options) for _ in range(options.rounds)] for mode in MODES}
    rows = [[tool, *(cell(data[mode], tool) for mode in data)] for tool in _TOOLS]
    method = (
        "A transformer under bfloat16 autocast, with fused AdamW and a loop that never waits for the card. One process "
        f"for each tool; they take {turns} turns of {steps} steps. A cell gives wall time, then peak allocated memory "
        f"on the device, over the plain process's. {describe_rounds(options.rounds)} `plain again` is the noise."
    )
    return Result(method, [["Time, memory", *data], *rows], data)
