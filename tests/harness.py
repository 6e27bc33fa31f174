"""Ways to run a script or a block under whynan, shared by the tests."""

import json
import os
import runpy
import sys
import textwrap
from pathlib import Path

import fast_start
import pytest
import torch

import whynan
from whynan.capture.symptoms import BadGradient
from whynan.replay.reproducer import Reproducer
from whynan.session import session
from whynan.watcher.capturing import capture_of

# One thread per process, and ranks that talk on loopback only.
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}

needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")


def needs_torch(release, for_what):
    return pytest.mark.skipif(
        torch.__version__ < release, reason=f"plain torch {torch.__version__} fails at {for_what}"
    )


def diagnose(block, **options):
    """The report of the fault that `block()` runs into."""
    with pytest.raises(whynan.Fault) as fault, whynan.watch(**{"incident": False, "fix_seconds": 0, **options}):
        block()
    return fault.value.report


def write_script(folder, source, name="train.py"):
    path = Path(folder, name)
    path.write_text(textwrap.dedent(source).lstrip("\n"), encoding="utf-8")
    return path


def diagnose_script(path, **options):
    return diagnose(lambda: runpy.run_path(str(path), run_name="__main__"), **options)


def run_python(*arguments, cwd, stdin="", variables=None, timeout=240, is_real=False):
    """`is_real` is for a test of how Python itself starts or ends, which a fork only imitates."""
    environment = {**os.environ, **ENVIRONMENT, **(variables or {})}
    return fast_start.run([sys.executable, *arguments], cwd, environment, stdin, timeout, is_real=is_real)


def run_whynan(*arguments, variables=None, **options):
    return run_python("-m", "whynan", *arguments, variables={"COLUMNS": "120", **(variables or {})}, **options)


def reports_in(folder):
    return [json.loads(path.read_text()) for path in sorted(Path(folder).rglob("report.json"))]


def with_diff(source, fix):
    """As a reader would apply the diff of a fix to one line. That serves for a fix which is no patch, too."""
    _, old, *new = fix.diff.splitlines()
    (line,) = {line for line in source.splitlines() if old[2:] in line}
    indent = line[: len(line) - len(line.lstrip())]
    return source.replace(old[2:], f"\n{indent}".join(each[2:] for each in new))


def current_watcher():
    return session._active[-1].watcher


def replay_exactness(optimizer):
    """Inside `watch()`, after backward and before the step: replay this healthy step, and compare it with the run.

    "exact" means that the losses, the surviving module outputs and all the optimizer's gradients match bit for bit.
    """
    import torch

    watcher = current_watcher()
    depth = watcher.listener.pause()
    try:
        with torch.no_grad():
            losses = [(slot, float(value)) for slot, value in watcher.pending.losses]
            alarm = watcher.alarm(BadGradient(), optimizer=optimizer, losses=losses)
            observation = Reproducer(capture_of(watcher, alarm)).run()
    finally:
        watcher.listener.resume(depth)
    assert not observation.errors, observation.errors
    return observation.exactness
