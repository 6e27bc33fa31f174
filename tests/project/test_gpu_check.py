"""`make gpu-check` from end to end, on the stand-in for CUDA."""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# It takes the log of zero at the step `bad`. The update is by hand, as torch.optim takes seconds to load.
SCRIPT = """\
import torch

weight = torch.ones(1, requires_grad=True)
rate = 0.01
bad = {bad}
for step in range(3):
    loss = (weight * (step != bad)).log().sum()
    weight.grad = None
    loss.backward()
    weight.data -= rate * weight.grad
    print("loss", loss.item())
"""
TRUTH = {
    "verdict": "fault",
    "symptom": "loss -?(nan|inf)",
    "blame": [".log()"],
    "cause": ["domain"],
    "phase": ["forward"],
    "step": 1,
}

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="the check needs Linux")]


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def gpu_check(*options, **variables):
    environment = {**os.environ, "VENV": os.devnull, "PYTHON": sys.executable, **variables}
    command = [ROOT / "scripts/gpu-check", "--results", "results", *map(str, options)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300, check=False)


def rows_of(done):
    """The result and the detail for each subject."""
    lines = [line[2:-2].split(" | ") for line in done.stdout.splitlines() if line.startswith("| ")]
    assert lines, done.stderr
    return {subject.strip(): (result.strip(), detail.strip()) for _, subject, result, detail in lines[2:]}


def write_case(folder, bad, **truth):
    folder.mkdir()
    (folder / "train.py").write_text(SCRIPT.format(bad=bad))
    (folder / "truth.json").write_text(json.dumps(TRUTH | truth))


@pytest.mark.usefixtures("stand_in_variables")
def test_the_parts_run_on_the_device_and_the_table_admits_the_stand_in(tmp_path):
    write_case(tmp_path / "only-on-a-device", "1 if weight.is_cuda else None")
    write_case(tmp_path / "healthy", "None if weight.is_cuda else 1", verdict="healthy")
    tests = tmp_path / "test_device.py"
    tests.write_text("import torch\ndef test_device(): assert torch.ones(1).cuda().is_cuda")

    parts = "tests", "cases", "overhead"
    done = gpu_check("--stand-in", "--quick", "--only", *parts, "--tests", tests, "--cases", tmp_path)

    rows = rows_of(done)
    assert done.returncode == 0, done.stdout
    assert done.stdout.startswith("The stand-in for CUDA, NOT A GPU: its times mean nothing. torch ")
    assert rows["test_device.py"] == ("passed", "1 of 1 passed")
    assert rows["all"] == ("passed", "2 of 2 right")
    for part, subject in zip(parts, ("test_device.py", "all", "mlp, whynan"), strict=True):
        assert f"| {subject} " in (tmp_path / "results" / f"{part}.md").read_text()
    for tool in ("plain", "whynan", "whynan --light"):
        milliseconds, mib = re.match(r"(\S+) ms a step, (\S+) MiB", rows[f"mlp, {tool}"][1]).groups()
        # The small model's memory, and not the hundreds of MiB that its process has.
        assert float(milliseconds) > 0 and 0 < float(mib) < 10


@pytest.mark.usefixtures("stand_in_variables")
def test_a_wrong_report_fails_and_is_told_from_a_case_that_the_device_changes(tmp_path):
    write_case(tmp_path / "wrong", 1, blame=["weight.data"], cause=["overflow"], phase=["optimizer"])
    write_case(tmp_path / "lost", "None if weight.is_cuda else 1")
    write_case(tmp_path / "moved", "2 if weight.is_cuda else 1")
    write_case(tmp_path / "mixed", "(weight + torch.ones(1).cpu()).numel()")

    done = gpu_check("--stand-in", "--only", "cases", "--cases", tmp_path)

    rows = rows_of(done)
    assert done.returncode == 1
    assert {subject: result for subject, (result, _) in rows.items()} == {
        "all": "FAILED",
        "wrong": "WRONG",
        "lost": "fault lost",
        "moved": "fault moved",
        "mixed": "cannot run",
    }
    assert rows["all"][1].startswith("0 of 4 right")
    assert rows["wrong"][1] == (
        "blame train.py:7, not train.py:10; cause domain, not overflow; phase forward, not optimizer"
    )


@pytest.mark.usefixtures("stand_in_variables")
def test_a_failing_test_fails_and_a_hanging_one_is_ended_in_time(tmp_path):
    fails, hangs = tmp_path / "test_fails.py", tmp_path / "test_hangs.py"
    fails.write_text("def test_fine(): assert 1\ndef test_sum(): assert 1 + 1 == 3")
    hangs.write_text("import time\ntime.sleep(200)")
    start = time.monotonic()

    # Plugins are slow to load, and would use up the short limit on a busy machine.
    options = "--stand-in", "--only", "tests", "--minutes", 0.6, "--tests", fails, hangs
    done = gpu_check(*options, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", STANDIN_MEMORY_MB="1024")

    assert time.monotonic() - start < 150
    assert done.returncode == 1
    assert rows_of(done) == {
        "test_fails.py": ("FAILED", "1 of 2 passed"),
        "test_sum": ("FAILED", "assert (1 + 1) == 3"),
        "test_hangs.py": ("OUT OF TIME", ""),
    }


@pytest.mark.usefixtures("stand_in_variables")
def test_a_test_that_fills_the_card_has_a_process_to_itself_and_counts(tmp_path):
    tests = tmp_path / "test_two.py"
    source = "import pytest\nran = []\ndef test_first(): ran.append(1)\n"
    tests.write_text(source + "@pytest.mark.fills_the_card\ndef test_alone(): assert ran, 'alone'")
    done = gpu_check("--stand-in", "--only", "tests", "--tests", tests, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert rows_of(done) == {
        "test_two.py": ("FAILED", "1 of 2 passed"),
        "test_alone": ("FAILED", "AssertionError: alone"),
    }


def test_the_stand_in_does_not_pass_for_a_card(stand_in_variables):
    done = gpu_check(**stand_in_variables)
    assert (done.returncode, done.stdout) == (2, "")
    assert "finds no CUDA card" in done.stderr


def test_it_refuses_without_a_card():
    done = gpu_check(CUDA_VISIBLE_DEVICES="")
    assert (done.returncode, done.stdout) == (2, "")
    assert "finds no CUDA card" in done.stderr and "--stand-in" in done.stderr


def test_missing_packages_get_one_message(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    done = gpu_check(VENV=str(tmp_path), PYTHONPATH="")
    (message,) = done.stderr.splitlines()
    assert done.returncode == 2
    assert {"torch", "rich", "pytest"} <= set(message.partition("pip install")[2].split())
