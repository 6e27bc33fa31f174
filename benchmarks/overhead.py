"""The cost of a healthy step under each tool."""

from __future__ import annotations

import statistics

from processes import PLAIN, WATCHED, command, is_installed, take_turns
from results import NOT_INSTALLED, Options, Result, describe_rounds, ratio_with_range

# Steps in a turn. A step of the MLP is so short that, taken alone, it would mostly measure a cold cache.
STEPS = {"convolutional": 1, "transformer": 1, "mlp": 25}
CLOSE_TO_PLAIN = {"plain": PLAIN, "plain again": PLAIN, "whynan": WATCHED, "whynan --light": (*WATCHED, "--light")}
# The worker's name for each, and the package that it needs.
OTHER_TOOLS = {
    "anomaly mode": ("anomaly", "torch"),
    "DebugUnderflowOverflow": ("underflow", "transformers"),
    "sherlorch": ("sherlorch", "sherlorch"),
}


def _one_round(workload: str, turns: int) -> dict[str, dict[str, float]]:
    arguments = "overhead_worker.py", workload, STEPS[workload]
    commands = {name: command(prefix, *arguments) for name, prefix in CLOSE_TO_PLAIN.items()}
    for name, (tool, package) in OTHER_TOOLS.items():
        if is_installed(package):
            commands[name] = command(PLAIN, *arguments, tool)
    return take_turns(commands, warm_up=3, turns=turns)


def _cell(rounds: list[dict[str, dict[str, float]]], tool: str, workload: str) -> str:
    pairs = [(found[tool], found["plain"]) for found in rounds if tool in found]
    if not pairs:
        return NOT_INSTALLED
    if tool == "plain":
        step = statistics.median(plain["seconds"] for _, plain in pairs) / STEPS[workload]
        return f"{step * 1000:.3g} ms, {pairs[0][1]['peak']:.0f} MiB"
    memory = statistics.median(own["peak"] / plain["peak"] for own, plain in pairs)
    return f"{ratio_with_range([own['seconds'] / plain['seconds'] for own, plain in pairs])}, {memory:.2f}x"


def measure(options: Options) -> Result:
    rounds, turns = options.rounds, 3 if options.quick else 30
    data = {name: [_one_round(name, turns) for _ in range(rounds)] for name in STEPS}
    rows = [[tool, *(_cell(data[name], tool, name) for name in STEPS)] for tool in (*CLOSE_TO_PLAIN, *OTHER_TOOLS)]
    method = (
        f"One process for each tool; they take {turns} turns of one step ({STEPS['mlp']} for the MLP). A cell gives "
        f"CPU time, then peak resident memory, over the plain process's. {describe_rounds(rounds)} "
        "`plain again` is the noise. "
        "The other tools have their defaults, so sherlorch records no source lines."
    )
    return Result(method, [["Time, memory", *STEPS], *rows], data)
