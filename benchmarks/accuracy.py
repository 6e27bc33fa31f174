"""Score each tool on a folder of cases: a `train.py` and a `truth.json` in each."""

from __future__ import annotations

import json
import shutil
from collections import Counter
from pathlib import Path
from typing import Any

from overhead import OTHER_TOOLS
from processes import PLAIN, command, is_installed, started
from results import NOT_INSTALLED, Options, Result

TOOLS = {"whynan": ("whynan", "whynan"), **OTHER_TOOLS}
OUTCOMES = {
    "fault": ("right", "elsewhere", "silent", "died"),
    "healthy": ("quiet", "false alarm", "broken"),
}
METHOD = """\
Each script runs unchanged, in a fork of one process, until the tool's first alarm. A fault case is `right` if the \
tool points at a line that its truth blames, `elsewhere` if it raises an alarm and does not, `silent` if the script \
ends with no alarm, and `died` if an error or the limit of 60 CPU seconds ends it first. A healthy case is `quiet`, a \
`false alarm`, or `broken` by such an error.

whynan: `whynan.watch()` around the script. Only its one birth line counts.

Anomaly mode: `set_detect_anomaly(True)` before the script. The innermost line of the case in each forward traceback \
that it prints counts.

DebugUnderflowOverflow: put on each outermost module at its first call. It names a module and no line, so every line \
of that module's class counts, and every line of the function that called it (at top level, the calling line).

sherlorch: one trace around the script, with source lines on. It raises no alarm by itself, so it is asked about each \
tensor that `.backward()` is called on, and the line of every culprit that it lists counts."""


def blamed_lines(folder: Path, truth: dict[str, Any]) -> set[tuple[str, int]]:
    return {
        (path.name, number)
        for path in folder.glob("*.py")
        for number, line in enumerate(path.read_text(errors="replace").split("\n"), 1)
        if any(text in line for text in truth["blame"])
    }


def outcome(folder: Path, truth: dict[str, Any], answer: dict[str, Any]) -> str:
    if truth["verdict"] == "healthy":
        return "broken" if "error" in answer else "quiet" if answer["lines"] is None else "false alarm"
    if "error" in answer:
        return "died"
    if answer["lines"] is None:
        return "silent"
    return "right" if blamed_lines(folder, truth) & set(map(tuple, answer["lines"])) else "elsewhere"


def obstacle(truth: dict[str, Any]) -> str | None:
    if "nproc" in truth.get("launch", {}):
        return "several ranks"
    missing = [need for need in truth.get("needs", ()) if not (shutil.which if need == "cc" else is_installed)(need)]
    return f"needs {', '.join(missing)}" if missing else None


def measure(options: Options) -> Result:
    paths = sorted({path for folder in options.cases for path in folder.rglob("truth.json")})
    truths = {path.parent: json.loads(path.read_text()) for path in paths}
    left_out = {folder: why for folder, truth in truths.items() if (why := obstacle(truth))}
    cases = [(folder, truth) for folder, truth in truths.items() if folder not in left_out]
    if options.quick:
        cases = cases[:2] + cases[2:][-1:]
    data: dict[str, list[dict[str, Any]]] = {}
    with started(command(PLAIN, "accuracy_worker.py")) as worker:
        for name, (tool, package) in TOOLS.items():
            for folder, truth in cases if is_installed(package) else ():
                request = {"tool": tool, "folder": str(folder), "arguments": truth.get("launch", {}).get("args", [])}
                answer = worker.ask(json.dumps(request))
                data.setdefault(name, []).append(
                    {"case": folder.name, "outcome": outcome(folder, truth, answer), **answer}
                )
    totals = Counter(truth["verdict"] for _, truth in cases)
    counts = {name: Counter(run["outcome"] for run in runs) for name, runs in data.items()}
    rows = [
        [
            f"{totals[verdict]} {verdict} cases: {kind}",
            *(str(counts[n][kind]) if n in counts else NOT_INSTALLED for n in TOOLS),
        ]
        for verdict, kinds in OUTCOMES.items()
        for kind in kinds
    ]
    note = "".join(f"\n\nLeft out: {folder.name} ({why})." for folder, why in left_out.items())
    return Result(METHOD + note, [["Outcome", *TOOLS], *rows], data)
