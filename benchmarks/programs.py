"""The cost of whole programs under each tool, once whynan's allowance for taping everything is spent."""

from __future__ import annotations

from overhead import OTHER_TOOLS, cell
from processes import PLAIN, WATCHED, command, is_installed, take_turns
from results import Options, Result, describe_rounds

NAMES = ("actor_critic", "q_learning", "metrics", "hand_written", "decoding", "factorisation", "own_optimizer")
_WARM_UP_SECONDS = 5
# With each, the seconds of warm-up that it needs to settle.
_PREFIXES = {
    "plain": (PLAIN, 1),
    "whynan": (WATCHED, _WARM_UP_SECONDS),
    "whynan --tape-all": ((*WATCHED, "--tape-all"), 1),
}


def _one_round(name: str, turns: int, options: Options) -> dict[str, dict[str, float]]:
    commands = {
        tool: command(prefix, "programs_worker.py", name, 0 if options.quick else seconds)
        for tool, (prefix, seconds) in _PREFIXES.items()
    }
    for tool, (short_name, package) in OTHER_TOOLS.items():
        if is_installed(package):
            commands[tool] = command(PLAIN, "programs_worker.py", name, 0, short_name)
    readings = take_turns(commands, warm_up=2, turns=turns)
    return {tool: reading | {"step_seconds": reading["seconds"]} for tool, reading in readings.items()}


def measure(options: Options) -> Result:
    turns = 2 if options.quick else 40
    data = {name: [_one_round(name, turns, options) for _ in range(options.rounds)] for name in NAMES}
    tools = [*_PREFIXES, *OTHER_TOOLS]
    rows = [[name, *(cell(data[name], tool) for tool in tools)] for name in NAMES]
    method = (
        f"One process for each tool. whynan first runs for {_WARM_UP_SECONDS} s unmeasured, and then all take {turns} "
        "turns. A cell gives CPU time, then peak resident memory, over the plain process's. "
        f"{describe_rounds(options.rounds)}"
    )
    return Result(method, [["Time, memory", *tools], *rows], data)
