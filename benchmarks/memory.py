"""Whether resident memory stays flat over a long watched loop."""

from __future__ import annotations

from processes import PLAIN, WATCHED, command, reading_of
from results import Options, Result

LOOPS = ("training", "evaluation", "generation")


def measure(options: Options) -> Result:
    iterations = 2000 if options.quick else 100_000
    rows, data = [["Loop", "Plain", "whynan, after warm-up", "whynan, at the end", "Growth"]], {}
    for name in LOOPS:
        plain = reading_of(command(PLAIN, "memory_worker.py", name, iterations // 10))["resident"]
        own = reading_of(command(WATCHED, "memory_worker.py", name, iterations))["resident"]
        tenth = len(own) // 10
        early, late = max(own[:tenth]), max(own[-tenth:])
        rows.append([name, *(f"{mib:.1f} MiB" for mib in (max(plain), early, late)), f"{late - early:+.1f} MiB"])
        data[name] = {"plain": plain, "whynan": own}
    method = (
        f"{iterations:,} iterations of each loop, on tiny models. The highest resident memory in the first tenth, "
        "which is the warm-up, against the highest in the last tenth. The plain process runs the first tenth only."
    )
    return Result(method, rows, data)
