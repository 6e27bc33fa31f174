"""Check whynan on a CUDA card, in parts. Each prints a table, and leaves it in a file as soon as it has ended.

Nothing is downloaded. The status is 1 if something failed or ran out of time, and 2 if the check cannot run here.
"""

from __future__ import annotations

import argparse
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import cases
import device_tests
import machine
import overhead
from runner import ROOT, Runner
from table import Row, as_markdown

# The most telling first, each with its share of the time. What one leaves goes to those after it.
SHARES = {"tests": 4, "busy": 3, "cases": 4, "overhead": 2}
MINUTES_ON_A_CARD = 7.5
# There the cores do the card's work too.
MINUTES_ON_THE_STAND_IN = 30.0
QUICK_CASES = ("hdr-gamma-black-pixel", "healthy-gappy-sensors", "wind-heading-calm")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="gpu-check", description=__doc__)
    parser.add_argument("--stand-in", action="store_true", help="use the stand-in for CUDA, whose times mean nothing")
    parser.add_argument(
        "--only",
        nargs="+",
        action="extend",
        choices=SHARES,
        metavar="PART",
        help=f"{', '.join(SHARES)} (default: tests)",
    )
    parser.add_argument(
        "--results", type=Path, default=ROOT / "build/gpu-check", metavar="FOLDER", help="where PART.md is written"
    )
    parser.add_argument("--quick", action="store_true", help="one model, one file of tests and three cases")
    parser.add_argument("--tests", nargs="+", action="extend", type=Path, metavar="FILE", help="run these tests")
    parser.add_argument("--cases", nargs="+", action="extend", type=Path, metavar="FOLDER", help="judge these cases")
    parser.add_argument(
        "--minutes",
        type=float,
        metavar="M",
        help=f"the time limit (default: {MINUTES_ON_A_CARD:g}, and {MINUTES_ON_THE_STAND_IN:g} on the stand-in)",
    )
    arguments = parser.parse_args()
    if sys.platform != "linux":
        parser.error("this check needs Linux")
    if arguments.minutes is None:
        arguments.minutes = MINUTES_ON_THE_STAND_IN if arguments.stand_in else MINUTES_ON_A_CARD
    if not arguments.minutes > 0:
        parser.error("--minutes must be more than 0")
    for path in arguments.tests or ():
        if not path.exists():
            parser.error(f"there is no {path}")
    for folder in arguments.cases or ():
        if not any(folder.rglob("truth.json")):
            parser.error(f"there is no truth.json under {folder}")
    return arguments


def chosen_parts(arguments: argparse.Namespace, runner: Runner) -> dict[str, Callable[[], list[Row]]]:
    files = arguments.tests or (device_tests.FILES[:1] if arguments.quick else device_tests.FILES)
    folders = arguments.cases or ([cases.FOLDER / name for name in QUICK_CASES] if arguments.quick else [cases.FOLDER])
    found = sorted({truth.parent.resolve() for folder in folders for truth in folder.rglob("truth.json")})
    is_short = arguments.quick or arguments.stand_in
    parts = {
        "tests": lambda: device_tests.check(runner, [path.resolve() for path in files]),
        "cases": lambda: cases.check(runner, found),
        "busy": lambda: overhead.check(runner, "busy", is_short, is_one_model=False),
        "overhead": lambda: overhead.check(runner, "overhead", is_short, is_one_model=arguments.quick),
    }
    return {name: parts[name] for name in SHARES if name in (arguments.only or ["tests"])}


def main(unpacked: Path) -> int:
    arguments, start = parse_arguments(), time.monotonic()
    end = start + 60 * arguments.minutes
    runner = Runner(machine.environment(unpacked), end)
    machine.unpack_wheels(unpacked)
    try:
        machine.require_packages()
        card = machine.find_card(runner, arguments.stand_in)
    except machine.Refusal as refusal:
        print(f"gpu-check: {refusal}", file=sys.stderr)
        return 2
    runner.jobs = card.jobs
    arguments.results.mkdir(parents=True, exist_ok=True)
    parts, rows = chosen_parts(arguments, runner), {}
    for name, part in parts.items():
        share = SHARES[name] / sum(SHARES[other] for other in parts if other not in rows)
        seconds = max(end - time.monotonic(), 0) * share
        print(f"gpu-check: {name}, for at most {seconds:.0f} s", file=sys.stderr, flush=True)
        runner.deadline = time.monotonic() + seconds
        rows[name] = part()
        (arguments.results / f"{name}.md").write_text(f"{card.heading}\n\n{as_markdown({name: rows[name]})}\n")
    failed = [name for name in rows if any(row.has_failed for row in rows[name])]
    print(f"{card.heading}\n\n{as_markdown(rows)}\n")
    if arguments.quick:
        print("With --quick this is a sample, and the runs are too short to quote.")
    verdict = f"Failed: {', '.join(failed)}." if failed else "Passed."
    print(f"{verdict} {time.monotonic() - start:.0f} s, {runner.jobs} jobs at a time.")
    print(f"The tables are in {arguments.results}.")
    order = list(SHARES)
    if later := order[order.index(list(rows)[-1]) + 1 :]:
        print(f"Next: make gpu-check PART={later[0]}")
    return 1 if failed else 0


if __name__ == "__main__":
    # The commands are in process groups of their own, so they end only if this process unwinds.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        with tempfile.TemporaryDirectory() as scratch:
            sys.exit(main(Path(scratch)))
    except KeyboardInterrupt:
        sys.exit(130)
