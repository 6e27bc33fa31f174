"""Run a section of the benchmark on the device."""

from __future__ import annotations

import json
import sys
import tempfile
from pathlib import Path

from runner import ROOT, OutOfTime, Runner
from table import Row


def check(runner: Runner, section: str, is_short: bool, is_one_model: bool) -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        record = Path(folder, "overhead.json")
        options = ["--device", "cuda", "--only", section, "--json", str(record)]
        options += ["--quick"] * is_short + ["--workloads", "mlp"] * is_one_model
        try:
            done = runner.run([sys.executable, ROOT / "benchmarks/run.py", *options])
        except OutOfTime:
            return [Row("benchmark", "out of time", has_failed=True)]
        measured = json.loads(record.read_text())[section] if record.exists() else {"failed": done.last_words}
    if done.status:
        return [Row("benchmark", "failed", measured["failed"].strip().splitlines()[-1][-200:], has_failed=True)]
    rows = []
    for model, (tools,) in measured.items():
        plain = tools["plain"]
        for tool, own in tools.items():
            detail = f"{own['step_seconds'] * 1000:.2f} ms a step, {own['peak']:.1f} MiB at peak on the device"
            if tool != "plain":
                detail += f" ({own['peak'] / plain['peak']:.2f}x)"
            rows.append(Row(f"{model}, {tool}", f"{own['seconds'] / plain['seconds']:.2f}x time", detail))
    return rows
