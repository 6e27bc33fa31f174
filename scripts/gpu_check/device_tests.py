"""Run the tests that need a device."""

from __future__ import annotations

import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

from machine import is_installed
from runner import ROOT, Finished, OutOfTime, Runner
from table import Row

FILES = tuple(ROOT / f"tests/end_to_end/test_{name}.py" for name in ("accelerator", "late_updates", "device_runs"))
ALONE = "fills_the_card"


def _run_pytest(runner: Runner, path: Path, *selection: str) -> tuple[Finished, list[ElementTree.Element]]:
    with tempfile.TemporaryDirectory() as folder:
        record = Path(folder, "results.xml")
        options = ["-q", "-p", "no:cacheprovider", f"--junitxml={record}", *selection]
        done = runner.run([sys.executable, "-m", "pytest", *options, path])
        return done, list(ElementTree.parse(record).iter("testcase")) if record.exists() else []


def _check_file(runner: Runner, path: Path) -> list[Row]:
    spread = ["-n", str(runner.jobs)] if runner.jobs > 2 and is_installed("pytest-xdist") else []
    done, tests = _run_pytest(runner, path, "-m", f"not {ALONE}", *spread)
    statuses = [done.status]
    # Processes share a real card's memory, so a test that fills it would fail all the others.
    if ALONE in path.read_text():
        done, alone = _run_pytest(runner, path, "-m", ALONE)
        statuses.append(done.status)
        tests += alone
    others = []
    for test in tests:
        for outcome in (each for each in test if each.tag in ("failure", "error", "skipped")):
            reason, has_failed = outcome.get("message", "").partition("\n")[0][:160], outcome.tag != "skipped"
            others.append(Row(test.get("name", ""), "failed" if has_failed else "skipped", reason, has_failed))
            break
    passed = len(tests) - len(others)
    # A file whose tests were all skipped has shown nothing about the card.
    has_failed = any(statuses) or passed == 0
    detail = f"{passed} of {len(tests)} passed" if tests else done.last_words
    return [Row(path.name, "failed" if has_failed else "passed", detail, has_failed), *others]


def check(runner: Runner, files: Sequence[Path]) -> list[Row]:
    rows = []
    for path in files:
        try:
            rows += _check_file(runner, path)
        except OutOfTime:
            rows.append(Row(path.name, "out of time", has_failed=True))
    return rows
