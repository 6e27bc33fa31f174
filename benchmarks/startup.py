"""What `whynan script.py` adds to `python script.py`, for a script that only imports torch."""

from __future__ import annotations

import statistics
import subprocess
import tempfile
import time
from collections.abc import Sequence

from processes import PLAIN, WATCHED, WorkerFailed, command, environment
from results import Options, Result


def _phases(prefix: Sequence[str]) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        # The monotonic clock is the same in every process.
        start = time.monotonic()
        done = subprocess.run(
            command(prefix, "startup_worker.py"), cwd=folder, env=environment(), text=True, capture_output=True
        )
        end = time.monotonic()
    if done.returncode or "whynan:" in done.stderr:
        raise WorkerFailed(done.stderr[-1500:])
    torch_began, torch_ended, imported = map(float, done.stdout.split())
    return {
        "before torch: launcher and interpreter": torch_began - start,
        "after torch: arming": imported - torch_ended,
        "exit": end - imported,
        "all three": end - start - (torch_ended - torch_began),
        "torch's own import, not counted": torch_ended - torch_began,
    }


def measure(options: Options) -> Result:
    _phases(WATCHED)  # Writes the bytecode, and fills the page cache.
    pairs = [(_phases(PLAIN), _phases(WATCHED)) for _ in range(2 if options.quick else 9)]
    rows = [["Wall time", "python", "whynan", "Added"]]
    for phase in pairs[0][0]:
        columns = zip(*((plain[phase], own[phase], own[phase] - plain[phase]) for plain, own in pairs), strict=True)
        rows.append([phase, *(f"{statistics.median(column) * 1000:.0f} ms" for column in columns)])
    method = (
        f"Medians of {len(pairs)} alternating pairs of runs. The script times torch's own module body, which is left "
        "out of the total because it varies by more than whynan adds."
    )
    return Result(method, rows, [{"plain": plain, "whynan": own} for plain, own in pairs])
