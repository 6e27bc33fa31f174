"""Measure what whynan costs and how often it is right, beside the other tools that look for a NaN. Linux only."""

from __future__ import annotations

import argparse
import importlib.metadata
import json
import os
import platform
import sys
import time
from collections.abc import Callable
from pathlib import Path

import accuracy
import checking
import diagnosis
import memory
import overhead
import programs
import scaling
import startup
import trainers
import waits
from processes import WorkerFailed
from results import Options, Result

SECTIONS: dict[str, Callable[[Options], Result]] = {
    "overhead": overhead.measure,
    "programs": programs.measure,
    "trainers": trainers.measure,
    "waits": waits.measure,
    "startup": startup.measure,
    "diagnosis": diagnosis.measure,
    "checking": checking.measure,
    "scaling": scaling.measure,
    "memory": memory.measure,
    "accuracy": accuracy.measure,
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", nargs="+", action="extend", choices=SECTIONS, metavar="SECTION", help=", ".join(SECTIONS)
    )
    parser.add_argument(
        "--cases",
        nargs="+",
        action="extend",
        type=Path,
        metavar="FOLDER",
        help="what `accuracy` scores (default: tests/cases/plain)",
    )
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="only `overhead` runs on cuda")
    parser.add_argument(
        "--workloads", nargs="+", action="extend", choices=overhead.STEPS, help="the models of `overhead`"
    )
    parser.add_argument("--quick", action="store_true", help="short runs that only show that the benchmark works")
    parser.add_argument("--rounds", type=int, default=1, metavar="N", help="repeat the timings of steps N times")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every measurement here")
    arguments = parser.parse_args()
    if sys.platform != "linux":
        parser.error("the benchmark reads /proc and pins itself to a core, so it needs Linux")
    if arguments.device == "cuda":
        if set(arguments.only or ()) - {"overhead"}:
            parser.error("only overhead runs with --device cuda")
        arguments.only = ["overhead"]
    if arguments.rounds < 1:
        parser.error("--rounds must be 1 or more")
    arguments.cases = arguments.cases or [Path(__file__).parents[1] / "tests" / "cases" / "plain"]
    for folder in arguments.cases or ():
        if not any(folder.rglob("truth.json")):
            parser.error(f"there is no truth.json under {folder}")
    if arguments.json and not arguments.json.parent.is_dir():
        parser.error(f"{arguments.json.parent} is not a folder")
    return arguments


def describe_machine() -> dict[str, str]:
    names = (line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name"))
    found = {"cpu": next(names, platform.machine()).split(":")[-1].strip(), "python": platform.python_version()}
    for package in ("whynan", "torch", "lightning", "transformers", "sherlorch"):
        try:
            found[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            found[package] = "not installed"
    return found


def main() -> int:
    arguments = parse_arguments()
    options = Options(
        quick=arguments.quick,
        rounds=arguments.rounds,
        cases=tuple(folder.resolve() for folder in arguments.cases or ()),
        device=arguments.device,
        workloads=tuple(arguments.workloads or overhead.STEPS),
    )
    # Children inherit this, so both sides of every ratio run on the same core. A device needs more than one: its
    # backward pass and its driver have threads of their own.
    if options.device == "cpu":
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    machine = describe_machine()
    where = "one core, one thread" if options.device == "cpu" else "on cuda"
    print(", ".join([*(f"{name} {value}" for name, value in machine.items()), where]))
    if options.quick:
        print("With --quick the runs are too short to quote.")
    measurements: dict[str, object] = {"machine": machine, "quick": options.quick}
    status = 0
    for name in dict.fromkeys(arguments.only or SECTIONS):
        print(f"\n## {name}\n", flush=True)
        start = time.monotonic()
        try:
            result = SECTIONS[name](options)
        except WorkerFailed as error:
            result, status = Result(f"Failed: {error}", data={"failed": str(error)}), 1
        print(f"{result.as_markdown()}\n\n({time.monotonic() - start:.0f} s)", flush=True)
        measurements[name] = result.data
        if arguments.json:
            arguments.json.write_text(json.dumps(measurements, indent=1) + "\n")
    return status


if __name__ == "__main__":
    sys.exit(main())
