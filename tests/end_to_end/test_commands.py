"""The commands around an incident, run as a user runs them."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from harness import reports_in, run_whynan, write_script

from whynan.cli.main import main

ROOT = Path(__file__).parents[2]
OLD_INCIDENT = Path(__file__).parents[1] / "incidents" / "aa56939"


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    return folder, run_whynan("demo", cwd=folder)


def test_the_demo_trains_fails_and_is_diagnosed(demo):
    folder, done = demo
    (report,) = reports_in(folder)
    assert done.returncode == 0
    assert "step 37 loss 0." in done.stdout
    assert (report["step"], report["cause"]) == (38, "zero-division")
    assert [(sample["position"], sample["dataset_index"]) for sample in report["samples"]] == [(0, 152)]
    assert len(done.stderr.strip().splitlines()) <= 40


def _without_incident(screen):
    """Its folder differs from run to run, and with that where lines break."""
    return " ".join(re.sub(r"\S*/incident-\S+", "", screen).split())


def test_the_readme_shows_what_the_demo_prints(demo):
    shown = (ROOT / "README.md").read_text().split("```text\n")[1].split("```")[0]
    assert _without_incident(shown) in _without_incident(demo[1].stderr)


def test_show_prints_the_same_report_without_torch(demo):
    folder, done = demo
    code = "import sys; from whynan.cli.main import main; main(['show']); assert 'torch' not in sys.modules"
    environment = {**os.environ, "COLUMNS": "120"}
    shown = subprocess.check_output([sys.executable, "-c", code], cwd=folder, env=environment, text=True)
    assert _without_incident(shown) in _without_incident(done.stderr)


def test_the_demos_incident_replays_and_exports(demo, monkeypatch, capsys):
    monkeypatch.chdir(demo[0])
    assert main(["replay", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["reproduced"] is True
    assert main(["export", "-o", "sent"]) == 0
    (archive,) = Path("sent").glob("*.zip")
    assert main(["show", "--full", str(archive)]) == 0
    assert "Kernel or maths" in capsys.readouterr().out
    assert main(["rerun", str(archive)]) == 2


@pytest.mark.parametrize("size", ["0", "nan", "1e308"])
def test_replay_refuses_a_memory_limit_that_is_no_size(size, capsys):
    assert main(["replay", str(OLD_INCIDENT), "--max-memory", size]) == 2
    assert "--max-memory" in capsys.readouterr().err


UNSEEDED = """
    import random
    salt = random.random()
    import numpy, torch
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    bad = 3 + int(salt * 9) + numpy.random.randint(9) + int(torch.randint(9, ())) + hash("text") % 9
    for step in range(50):
        x = torch.rand(2, 4) * (step != bad)
        loss = (model(x) / x.sum()).mean()
        print(step, loss.item())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
"""


def test_light_notices_and_rerun_diagnoses_a_script_that_never_set_a_seed(tmp_path):
    write_script(tmp_path, UNSEEDED)
    first = run_whynan("--light", "train.py", cwd=tmp_path)
    (noticed,) = reports_in(tmp_path)
    assert (first.returncode, noticed["cause"], noticed["weights"]) == (3, "unknown", "intact")
    assert "whynan rerun" in first.stderr

    second = run_whynan("rerun", cwd=tmp_path)
    found = reports_in(tmp_path)[1]
    assert (second.returncode, second.stdout) == (3, first.stdout)
    assert (found["step"], found["birth"]["expression"]) == (noticed["step"], "model(x) / x.sum()")

    stranger = run_whynan("rerun", cwd=tmp_path, variables={"XDG_STATE_HOME": str(tmp_path / "someone else")})
    assert (stranger.returncode, stranger.stdout) == (2, "")
    assert "--trust" in stranger.stderr


HEALTHY = """
    import torch
    from torch import nn
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 8), nn.LayerNorm(8))
    nn.init.normal_(model[2].weight, std={gain})
    optimizer = torch.optim.Adam(model.parameters())
    while True:
        y = model(torch.randn(16, 4))
        weights = (y + torch.full((16, 8), -torch.inf).triu(1)).softmax(1)
        loss = (weights / torch.tensor([1.0] * 7 + [{share}])).square().mean() + torch.arange(3).log().exp().sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
"""


def test_headroom_ranks_what_is_near_a_limit(tmp_path):
    write_script(tmp_path, HEALTHY.format(gain=3e4, share=1e-7))
    done = run_whynan("headroom", "--steps", "2", "--json", "found.json", "train.py", cwd=tmp_path)
    risks = json.loads((tmp_path / "found.json").read_text())["risks"]
    assert done.returncode == 0
    assert {(risk["kind"], risk["module"], risk["line"]) for risk in risks} == {
        ("autocast", "2", 8),
        ("singularity", None, 10),
    }
    assert "overflows" in done.stderr and "  layer 2  (" in done.stderr
    assert "the divisor came to 1e-07" in done.stderr


def test_headroom_stays_quiet_on_a_safe_model(tmp_path):
    write_script(tmp_path, HEALTHY.format(gain=0.3, share=0.5))
    done = run_whynan("headroom", "train.py", cwd=tmp_path)
    assert done.returncode == 0
    assert done.stderr.splitlines()[-1].startswith("whynan: nothing came close to failing in 5 steps.")
    assert [line.split()[1] for line in done.stderr.splitlines()] == ["running", "the", "nothing"]


def test_headroom_does_not_call_a_run_safe_that_ended_on_a_fault(tmp_path):
    script = """
        import torch
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for value in (1.0, 1.0, torch.nan):
            model(torch.full((2,), value)).sum().backward()
            optimizer.step()
        """
    write_script(tmp_path, script)
    done = run_whynan("headroom", "train.py", cwd=tmp_path)
    assert done.returncode == 3
    assert done.stderr.splitlines()[-1].startswith("whynan: the fault above ended the survey.")


def test_native_code_gets_its_operand_named_a_next_step_and_a_replay_that_admits_not_running_it(tmp_path):
    script = """
        import ctypes, torch
        class Shift(torch.autograd.Function):
            @staticmethod
            def forward(context, x):
                result = torch.zeros_like(x)
                ctypes.memmove(result.data_ptr(), x.data_ptr() + 4, x.nbytes)
                return result
            @staticmethod
            def backward(context, gradient):
                return gradient
        weight = torch.ones(8, requires_grad=True)
        optimizer = torch.optim.SGD([weight], 0.1)
        staged = torch.tensor([1.0] * 8 + [torch.nan])[:8]
        (Shift.apply(staged) * weight).sum().backward()
        optimizer.step()
        """
    write_script(tmp_path, script)
    report = " ".join(run_whynan("train.py", cwd=tmp_path).stderr.split())
    assert "The kernel is to blame" in report and "reads past the end of `staged`" in report
    assert "Next: mend the kernel's indexing" in report
    assert "whynan.check_kernel(Shift.apply, ...)" in run_whynan("show", "--full", cwd=tmp_path).stdout
    replayed = run_whynan("replay", cwd=tmp_path)
    assert replayed.returncode == 0
    assert "Shift.apply is not part of the incident and was not run" in replayed.stdout
    assert "fault reproduces" not in replayed.stdout


@pytest.mark.parametrize("start", ["work(0)", "torch.multiprocessing.spawn(work)"])
def test_the_last_line_points_to_the_report_even_after_a_parents_traceback(start, tmp_path):
    script = f"""
        import torch
        def work(rank):
            list(torch.utils.data.DataLoader([torch.ones(2), torch.ones(3)], batch_size=2))
        if __name__ == "__main__":
            {start}
        """
    write_script(tmp_path, script)
    said = run_whynan("train.py", cwd=tmp_path).stderr
    assert "More: whynan show" in "".join(said.splitlines()[-2:])
    assert ("see the report above: step 0 could not make a batch" in said) == ("spawn" in start)


def test_light_counts_the_updates_that_it_waved_through(tmp_path):
    (tmp_path / "late.py").write_text(
        "import torch\nmodel = torch.nn.Linear(1, 1)\noptimizer = torch.optim.SGD(model.parameters())\n"
        "for step in range(30):\n    (model(torch.ones(1)) / (step - 20)).sum().backward()\n    optimizer.step()\n"
    )
    assert "a fault at step 20." in run_whynan("--light", "late.py", cwd=tmp_path).stderr
