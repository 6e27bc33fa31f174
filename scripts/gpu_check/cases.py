"""Move the project's cases to the device, and judge whynan's reports against their truth.json."""

from __future__ import annotations

import json
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from runner import ROOT, Finished, OutOfTime, Runner
from table import Row

# The grader is the tests' own.
sys.path.append(str(ROOT / "tests"))
from grading import fields
from grading.cases import Case

FOLDER = ROOT / "tests/cases/plain"
# So that one script that hangs does not use up the time of the others.
SECONDS_PER_RUN = 90
FAULT_STATUS = 3
# The others may well change with the device's random numbers.
JUDGED = ("blame", "cause", "phase", "step")
NON_FINITE_LOSS = "loss -?(nan|inf)"

Json = dict[str, Any]


def _python(runner: Runner, folder: Path, *arguments: str) -> Finished:
    return runner.run([sys.executable, *arguments], folder, SECONDS_PER_RUN)


def _newest_report(folder: Path) -> Json | None:
    paths = sorted(folder.rglob("report.json"), key=lambda path: path.stat().st_mtime_ns)
    return json.loads(paths[-1].read_text()) if paths else None


def _watch(runner: Runner, folder: Path) -> tuple[Finished, Json | None]:
    done = _python(runner, folder, "-m", "whynan", "--fix-seconds", "0", "train.py")
    report = _newest_report(folder)
    # Nothing can be replayed on a lost device. The user is told to rerun, so the check does.
    if report and report["symptom"]["kind"] == "device" and not report.get("birth"):
        return _python(runner, folder, "-m", "whynan", "rerun"), _newest_report(folder)
    return done, report


def _mistakes(case: Case, done: Finished, report: Json | None) -> list[str]:
    if not case.is_faulty:
        if report:
            return [f"an incident at step {report['step']}"]
        # A watcher that has stepped aside raises no incident either.
        said = [line for line in done.stderr.splitlines() if line.startswith("whynan:")]
        return [done.last_words] if done.status else said[:1]
    if report is None:
        return [f"no incident, status {done.status}"]
    wrong = fields.mistakes_in(case, report, done.stderr)
    mistakes = [f"{name} {wrong[name]}" for name in JUDGED if name in wrong]
    return mistakes + ([] if done.status == FAULT_STATUS else [f"status {done.status}, not {FAULT_STATUS}"])


def _lines_before_symptom(plain: Finished, truth: Json) -> int | None:
    """How far a plain run gets, by what it prints. None if the symptom never shows."""
    symptom = truth.get("symptom", NON_FINITE_LOSS)
    if shown := re.search(symptom, plain.stdout):
        return plain.stdout.count("\n", 0, shown.start())
    # Where the CPU raises an error that names the value, a device asserts.
    if re.search(symptom, plain.stderr) or ("symptom" in truth and "device-side assert" in plain.stderr):
        return plain.stdout.count("\n")
    return None


def _judge(runner: Runner, case: Path, scratch: Path) -> Row:
    truth = json.loads((case / "truth.json").read_text())
    on_card = Case(case, truth, is_on_device=True)
    is_healthy = truth["verdict"] == "healthy"
    done, report = _watch(runner, on_card.copy_to(scratch / "watched"))
    mistakes = "; ".join(_mistakes(on_card, done, report))
    if not mistakes and (is_healthy or "step" in truth):
        return Row(case.name, "right")

    # A card draws other random numbers, so the truth may not hold there. Plain runs tell that from a miss.
    plain = _python(runner, on_card.copy_to(scratch / "device"), "train.py")
    on_device = _lines_before_symptom(plain, truth)
    if on_device is None and plain.status:
        return Row(case.name, "cannot run", f"plain Python fails too: {plain.last_words}")
    on_cpu = _lines_before_symptom(_python(runner, Case(case, truth).copy_to(scratch / "cpu"), "train.py"), truth)
    is_missed = not is_healthy and on_device is not None and report is None
    if on_device == on_cpu or is_missed:
        return Row(case.name, "wrong", mistakes, has_failed=True) if mistakes else Row(case.name, "right")
    result = "fault lost" if on_device is None else "fault gained" if on_cpu is None else "fault moved"
    return Row(case.name, result, f"a plain run differs from the CPU's. whynan: {mistakes or 'as in the truth'}")


def _judge_in_time(runner: Runner, case: Path) -> Row:
    with tempfile.TemporaryDirectory() as scratch:
        try:
            return _judge(runner, case, Path(scratch))
        except OutOfTime:
            return Row(case.name, "out of time", has_failed=True)


def check(runner: Runner, cases: Sequence[Path]) -> list[Row]:
    """A summary, then each case that is not right."""
    with ThreadPoolExecutor(runner.jobs) as pool:
        try:
            rows = list(pool.map(lambda case: _judge_in_time(runner, case), cases))
        except BaseException:
            # Leaving the pool waits for its threads, which Ctrl-C does not reach.
            runner.deadline = 0
            raise
    others = sorted((row for row in rows if row.result != "right"), key=lambda row: (not row.has_failed, row.result))
    right = len(rows) - len(others)
    counts = [f"{count} {result}" for result, count in Counter(row.result for row in others).items()]
    has_failed = right == 0 or any(row.has_failed for row in rows)
    detail = ", ".join([f"{right} of {len(rows)} right", *counts])
    return [Row("all", "failed" if has_failed else "passed", detail, has_failed), *others]
