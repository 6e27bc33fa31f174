"""How long `fix --check` takes over a late fault, beside the time that the job took to reach it."""

from __future__ import annotations

import shutil
import subprocess
import tempfile
import time
from pathlib import Path

from processes import WATCHED, WORKERS, WorkerFailed, environment
from results import Options, Result


def _seconds(folder: str, status: int, *arguments: str) -> float:
    start = time.monotonic()
    done = subprocess.run([*WATCHED, *arguments], cwd=folder, env=environment(), text=True, capture_output=True)
    if done.returncode != status:
        raise WorkerFailed(done.stderr[-1500:])
    return time.monotonic() - start


def measure(options: Options) -> Result:
    step = 400 if options.quick else 20_000
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(WORKERS / "checking_worker.py", Path(folder, "train.py"))
        job = _seconds(folder, 3, "train.py", str(step))
        check = _seconds(folder, 0, "fix", "--check")
    method = (
        f"A two-layer transformer of width 64 fails at step {step:,}. Wall time of each whole command. The check "
        "includes both of its runs, without and with the patch."
    )
    rows = [["The job", "`whynan fix --check`", "Ratio"], [f"{job:.0f} s", f"{check:.0f} s", f"{check / job:.2f}"]]
    return Result(method, rows, {"step": step, "job": job, "check": check})
