"""Grade the shared cases with the shared grader, running each case once for all the bars that it has to clear.

Every case is graded. The checks that start it several more times (its fixed twin, its patch, its replay, a run on the
stand-in for CUDA) would take longer than CI may, so they are made on a fixed sample. `--all` makes them on every case.
The sample goes first. With `--seconds`, cases that a slow machine has not reached by then are named and left out.
"""

from __future__ import annotations

import argparse
import math
import os
import sys
import time
from collections.abc import Iterator, Sequence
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


SAMPLED_EVERY = 6
# Each of these needs a patch of its own kind.
ALWAYS_SAMPLED = (
    "gp-log-of-determinant",
    "qat-pruned-two-scales",
    "first-update-too-large",
    "divergence-already-clipped",
    "warmup-peak-too-high",
)


class Suite(NamedTuple):
    """Folders of cases, the share in which every detail must be right, and what else is asked of them."""

    folders: tuple[str, ...]
    least_detailed: float
    asks: tuple[str, ...] = ()


class Job(NamedTuple):
    """A case, and what is asked of it."""

    case: caselib.Case
    suite: Suite
    asks: tuple[str, ...]
    is_sampled: bool


# The slowest first, so that neither core is left waiting for them at the end.
ON_CPU = (
    Suite(("real",), 0.0, ("replay",)),
    Suite(("stacks/engines",), 1.0),
    Suite(("cases/frameworks", "cases/field"), 0.9, ("twins", "heals")),
    Suite(("cases/core", "cases/healthy"), 0.95, ("twins", "heals", "replay", "fixes")),
    Suite(("cases/data",), 0.88, ("twins", "heals", "replay")),
    Suite(("cases/spikes",), 0.9, ("twins", "replay")),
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


def mistakes_in(case: caselib.Case, asks: tuple[str, ...]) -> list[str]:
    options = argparse.Namespace(basic=False, **{name: name in asks for name in ("heals", "replay", "fixes")})
    started = time.monotonic()
    if case.missing():
        wrong = [f"needs {', '.join(case.missing())}"]
    else:
        wrong = grade.grade_fault(case, options) if case.faulty else []
        # A healthy run has to stay quiet even when it is watched for spikes.
        case.truth.setdefault("launch", {}).update({} if case.faulty else {"flags": ["--spikes"]})
        wrong += grade.grade_healthy(case) if not case.faulty or "twins" in asks else []
    print(
        f"{'miss' if wrong else 'ok  '} {time.monotonic() - started:3.0f} s {case.name} {'; '.join(wrong)}", flush=True
    )
    return wrong


def jobs_of(suite: Suite, on_device: bool, with_all: bool) -> Iterator[Job]:
    cases = caselib.load([SHARED / folder for folder in suite.folders], on_device)
    for number, case in enumerate(case for case in cases if case.name != LEFT_OUT):
        is_sampled = with_all or not number % SAMPLED_EVERY or (case.name in ALWAYS_SAMPLED and not on_device)
        if is_sampled or not on_device:
            yield Job(case, suite, tuple(ask for ask in suite.asks if is_sampled or ask == "fixes"), is_sampled)


def mistakes_in_time(job: Job, deadline: float) -> list[str] | None:
    if time.monotonic() < deadline:
        return mistakes_in(job.case, job.asks)
    print(f"NOT GRADED, out of time: {job.case.name}", flush=True)
    return None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--on-device", action="store_true")
    parser.add_argument("--all", action="store_true")
    parser.add_argument("--seconds", type=float, default=math.inf)
    options = parser.parse_args()
    deadline = time.monotonic() + options.seconds
    if options.on_device:
        os.environ.update(PYTHONPATH=str(caselib.stand_in()), STANDIN_HOST_RNG="1", STANDIN_DEVICES="1")
    remember_plain_runs()
    suites = ON_DEVICE if options.on_device else ON_CPU
    jobs = [job for suite in suites for job in jobs_of(suite, options.on_device, options.all)]
    jobs.sort(key=lambda job: not job.is_sampled)
    with ThreadPoolExecutor(2) as pool:
        results = list(zip(jobs, pool.map(lambda job: mistakes_in_time(job, deadline), jobs), strict=True))
    failures = [
        f"{job.case.name}: {text}"
        for job, wrong in results
        for text in wrong or ()
        if not text.startswith((*DETAILS, NO_PATCH))
    ]
    faults = [(job.suite, job.asks, wrong) for job, wrong in results if job.case.faulty]
    bars = [
        (f"details of {' and '.join(s.folders)}", [w for own, _, w in faults if own is s], DETAILS, s.least_detailed)
        for s in suites
    ]
    bars.append(("healed", [wrong for _, asks, wrong in faults if "heals" in asks], (NO_PATCH,), LEAST_HEALED))
    for name, members, starts, least in bars:
        graded = [wrong for wrong in members if wrong is not None]
        missed = sum(any(text.startswith(starts) for text in wrong) for wrong in graded)
        print(f"{name}: {len(graded) - missed} of {len(graded)}")
        failures += [f"{name}: fewer than {least:.0%}"] if len(members) - missed < least * len(members) else []
    print("\n".join(f"FAIL {failure}" for failure in failures))
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
