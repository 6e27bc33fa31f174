"""Wherever the script's Python lives, the run is diagnosed, or refused at the start with the command that mends it."""

import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from harness import ENVIRONMENT, reports_in, run_whynan, write_script

import whynan

FAILING = """
import torch
print("started")
weight = torch.zeros(1, requires_grad=True)
weight.sqrt().backward()
with torch.no_grad():
    weight -= weight.grad
"""
PACKAGES = sysconfig.get_path("purelib")
pytestmark = pytest.mark.skipif(os.name != "posix", reason="uses links and a shell")


def environment(folder, *left_out):
    """Another environment with this one's packages, but not whynan, and not those named."""
    venv.create(folder, symlinks=True)
    packages = next(folder.glob("lib/*/site-packages"))
    for entry in Path(PACKAGES).iterdir():
        if entry.suffix != ".pth" and not entry.name.startswith(("whynan", *left_out)):
            (packages / entry.name).symlink_to(entry)
    return folder / "bin" / "python"


@pytest.fixture
def job(tmp_path):
    write_script(tmp_path, FAILING)
    (tmp_path / "launch.sh").write_text('export PYTHONPATH=.\nexec "$@"\n')
    return tmp_path


@pytest.mark.parametrize("start", [[sys.executable, "-I"], ["sh", "launch.sh", sys.executable]])
def test_where_whynan_is_installed_it_needs_no_pythonpath(job, start):
    done = run_whynan("run", "--fix-seconds=0", "--", *start, "train.py", cwd=job)
    assert done.returncode == 3 and reports_in(job)[0]["cause"] == "singular-gradient"


@pytest.mark.parametrize(
    ("start", "mend"),
    [
        (["PYTHON", "-I"], "Drop -I, or install whynan"),
        (["PYTHON", "-uE"], "Drop -E"),
        (["PYTHON", "-S"], "without -S"),
        (["sh", "launch.sh", "PYTHON"], "PYTHONPATH=yours:$PYTHONPATH"),
        (["env", "PYTHONPATH=.", "PYTHON"], "PYTHONPATH=yours:$PYTHONPATH"),
        (["env", "-i", "PYTHON"], "env -i ... whynan run"),
        (["PYTHON"], "/bin/python -m pip install rich msgspec"),
    ],
)
def test_an_environment_that_cannot_be_watched_is_refused_before_the_script_runs(job, start, mend):
    python = environment(job / "other", "rich", "msgspec")
    done = run_whynan("run", "--", *(python if word == "PYTHON" else word for word in start), "train.py", cwd=job)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1) and mend in done.stderr


def test_a_python_that_is_too_old_is_refused(job):
    old = list(Path(sys.base_prefix).parent.glob("3.[6-9].*/bin/python"))
    if not old:
        pytest.skip("no old Python lies beside this one")
    done = run_whynan("run", "--", min(old), "train.py", cwd=job)
    assert (done.returncode, done.stdout) == (2, "") and "needs 3.11 or newer" in done.stderr


@pytest.mark.parametrize("receipt", ["pipx_metadata.json", "uv-receipt.toml"])
def test_installed_as_a_tool_it_runs_the_script_with_the_shells_python(job, receipt):
    tool, training = environment(job / "tool", "torch"), environment(job / "training")
    (job / "tool" / receipt).touch()
    next(job.glob("tool/lib/*/site-packages")).joinpath("whynan").symlink_to(Path(whynan.__file__).parent)
    variables = {**os.environ, **ENVIRONMENT, "PATH": f"{training.parent}{os.pathsep}{os.environ['PATH']}"}
    command = [tool, "-m", "whynan", "--fix-seconds=0", "train.py"]
    done = subprocess.run(command, cwd=job, env=variables, capture_output=True, text=True)
    assert done.returncode == 3 and reports_in(job)[0]["cause"] == "singular-gradient", done.stderr
