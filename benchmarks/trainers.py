"""The cost of a healthy step under Lightning and under Transformers' Trainer."""

from __future__ import annotations

import statistics

from processes import PLAIN, WATCHED, command, is_installed, take_turns
from results import NOT_INSTALLED, Options, Result, describe_rounds, ratio_with_range

# The first package is also the worker's name for the framework.
FRAMEWORKS = {"Lightning": ("lightning",), "Transformers' Trainer": ("transformers", "accelerate")}
WARM_UP = 3


def measure(options: Options) -> Result:
    rounds, turns = options.rounds, 3 if options.quick else 50
    rows, data = [["Framework", "Plain step", "Time under whynan", "Peak memory"]], {}
    for name, packages in FRAMEWORKS.items():
        if not is_installed(*packages):
            rows.append([name, NOT_INSTALLED, "", ""])
            continue
        arguments = "trainers_worker.py", packages[0], 1 + WARM_UP + turns
        commands = {"plain": command(PLAIN, *arguments), "whynan": command(WATCHED, *arguments)}
        data[name] = pairs = [take_turns(commands, WARM_UP, turns) for _ in range(rounds)]
        step = statistics.median(pair["plain"]["seconds"] for pair in pairs)
        times = [pair["whynan"]["seconds"] / pair["plain"]["seconds"] for pair in pairs]
        memory = statistics.median(pair["whynan"]["peak"] / pair["plain"]["peak"] for pair in pairs)
        rows.append([name, f"{step * 1000:.0f} ms", ratio_with_range(times), f"{memory:.2f}x"])
    method = (
        f"A plain and a watched process train a small transformer, and take {turns} turns of one step, data loading "
        f"included. CPU time. {describe_rounds(rounds)}"
    )
    return Result(method, rows, data)
