"""The cost of a healthy step under each tool."""

from __future__ import annotations

import statistics

from processes import PLAIN, WATCHED, command, is_installed, take_turns
from results import NOT_INSTALLED, Options, Result, describe_rounds, ratio_with_range

# Steps in a turn. A step of the MLP is so short that, taken alone, it would mostly measure a cold cache.
STEPS = {"convolutional": 1, "transformer": 1, "mlp": 25}
# A turn ends with a wait for the device. After every step, that would hide the cost of whynan's own wait.
FEWEST_STEPS_ON_A_DEVICE = 10
CLOSE_TO_PLAIN = {"plain": PLAIN, "plain again": PLAIN, "whynan": WATCHED, "whynan --light": (*WATCHED, "--light")}
# The worker's name for each, and the package that it needs.
OTHER_TOOLS = {
    "anomaly mode": ("anomaly", "torch"),
    "DebugUnderflowOverflow": ("underflow", "transformers"),
    "sherlorch": ("sherlorch", "sherlorch"),
}


def _steps(workload: str, options: Options) -> int:
    return max(STEPS[workload], FEWEST_STEPS_ON_A_DEVICE if options.device == "cuda" and not options.quick else 1)


def _other_tools(options: Options) -> dict[str, tuple[str, str]]:
    return OTHER_TOOLS if options.device == "cpu" else {}


def _one_round(workload: str, turns: int, options: Options) -> dict[str, dict[str, float]]:
    steps = _steps(workload, options)
    arguments = "overhead_worker.py", workload, steps, options.device
    commands = {name: command(prefix, *arguments) for name, prefix in CLOSE_TO_PLAIN.items()}
    for name, (tool, package) in _other_tools(options).items():
        if is_installed(package):
            commands[name] = command(PLAIN, *arguments, tool)
    readings = take_turns(commands, warm_up=3, turns=turns, device=options.device)
    return {name: reading | {"step_seconds": reading["seconds"] / steps} for name, reading in readings.items()}


def cell(rounds: list[dict[str, dict[str, float]]], tool: str) -> str:
    pairs = [(found[tool], found["plain"]) for found in rounds if tool in found]
    if not pairs:
        return NOT_INSTALLED
    if tool == "plain":
        step = statistics.median(plain["step_seconds"] for _, plain in pairs)
        return f"{step * 1000:.3g} ms, {pairs[0][1]['peak']:.0f} MiB"
    memory = statistics.median(own["peak"] / plain["peak"] for own, plain in pairs)
    return f"{ratio_with_range([own['seconds'] / plain['seconds'] for own, plain in pairs])}, {memory:.2f}x"


def measure(options: Options) -> Result:
    rounds, turns = options.rounds, 3 if options.quick else 30
    data = {name: [_one_round(name, turns, options) for _ in range(rounds)] for name in options.workloads}
    rows = [[tool, *(cell(data[name], tool) for name in data)] for tool in (*CLOSE_TO_PLAIN, *_other_tools(options))]
    steps = ", ".join(f"{name} {_steps(name, options)}" for name in data)
    figures = {
        "cpu": "CPU time, then peak resident memory",
        "cuda": "wall time from one wait for the device to the next, then peak allocated memory on the device",
    }
    method = (
        f"One process for each tool; they take {turns} turns (steps in a turn: {steps}). A cell gives "
        f"{figures[options.device]}, over the plain process's. {describe_rounds(rounds)} `plain again` is the noise."
    )
    if _other_tools(options):
        method += " The other tools have their defaults, so sherlorch records no source lines."
    return Result(method, [["Time, memory", *data], *rows], data)
