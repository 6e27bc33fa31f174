"""Grade the shared cases with the shared grader, running each case once for all the bars that it has to clear.

The grader's own command line has one bar for each run, and a run for each would take longer than CI may.
"""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

SHARED = Path(__file__).parents[2] / "shared"
sys.path.insert(0, str(SHARED))
sys.dont_write_bytecode = True

import caselib  # noqa: E402
import grade  # noqa: E402

# How the grader's sentences begin for what need not be right in every case. Any other mistake fails CI.
DETAILS = ("samples ", "items ", "origin ", "library ", "the screen lacks", "no verified fix")
NO_PATCH = "no patch"
LEAST_HEALED = 0.8
# It is chaotic: whether it fails at all, and when, depends on how the CPU rounds.
LEFT_OUT = "lbfgs-no-line-search"


class Suite(NamedTuple):
    """Folders of cases, the share in which every detail must be right, and what else is asked of them."""

    folders: tuple[str, ...]
    least_detailed: float
    asks: tuple[str, ...] = ()


# The slowest first, so that neither core is left waiting for them at the end.
ON_CPU = (
    Suite(("real",), 0.0, ("replay",)),
    Suite(("stacks/engines",), 1.0),
    Suite(("cases/frameworks", "cases/field"), 0.9, ("twins", "heals")),
    Suite(("cases/core", "cases/healthy"), 0.95, ("twins", "heals", "replay", "fixes")),
    Suite(("cases/data",), 0.88, ("twins", "heals", "replay")),
    Suite(("cases/kernel",), 1.0, ("twins",)),
)
ON_DEVICE = (Suite(("cases/core", "cases/healthy"), 0.95),)


def remember_plain_runs() -> None:
    """A case's fixed twin is run unwatched both as a healthy case and to judge a patch. Once is enough."""
    run, outputs = caselib.run, {}

    def remembered(command: Sequence[str], cwd: Path, timeout: float = 300) -> tuple[int | None, str]:
        if "whynan" in command:
            return run(command, cwd, timeout)
        key = (*command, *(path.read_bytes() for path in caselib.sources(cwd)))
        if key not in outputs:
            outputs[key] = run(command, cwd, timeout)
        return outputs[key]

    caselib.run = remembered


def mistakes_in(case: caselib.Case, suite: Suite) -> list[str]:
    options = argparse.Namespace(basic=False, **{name: name in suite.asks for name in ("heals", "replay", "fixes")})
    if case.missing():
        wrong = [f"needs {', '.join(case.missing())}"]
    else:
        wrong = grade.grade_fault(case, options) if case.faulty else []
        wrong += grade.grade_healthy(case) if not case.faulty or "twins" in suite.asks else []
    print(f"{'miss' if wrong else 'ok  '} {case.name} {'; '.join(wrong)}", flush=True)
    return wrong


def main() -> int:
    on_device = sys.argv[1:] == ["--on-device"]
    if on_device:
        os.environ.update(PYTHONPATH=str(caselib.stand_in()), STANDIN_HOST_RNG="1", STANDIN_DEVICES="1")
    remember_plain_runs()
    suites = ON_DEVICE if on_device else ON_CPU
    loaded = ((suite, caselib.load([SHARED / folder for folder in suite.folders], on_device)) for suite in suites)
    jobs = [(case, suite) for suite, cases in loaded for case in cases if case.name != LEFT_OUT]
    with ThreadPoolExecutor(2) as pool:
        results = list(zip(jobs, pool.map(lambda job: mistakes_in(*job), jobs), strict=True))
    failures = [
        f"{case.name}: {text}"
        for (case, _), wrong in results
        for text in wrong
        if not text.startswith((*DETAILS, NO_PATCH))
    ]
    bars = [(f"details of {' and '.join(each.folders)}", [each], DETAILS, each.least_detailed) for each in suites]
    bars.append(("healed", [each for each in suites if "heals" in each.asks], (NO_PATCH,), LEAST_HEALED))
    for name, members, starts, least in bars:
        faults = [wrong for (case, suite), wrong in results if case.faulty and suite in members]
        passed = sum(not any(text.startswith(starts) for text in wrong) for wrong in faults)
        print(f"{name}: {passed} of {len(faults)}")
        failures += [f"{name}: fewer than {least:.0%}"] if passed < least * len(faults) else []
    print("\n".join(f"FAIL {failure}" for failure in failures))
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
