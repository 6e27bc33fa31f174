"""`whynan fix`, from an incident to a run that trains."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from harness import needs_torch, reports_in, run_whynan, write_script

TRAIN = """\
import json, pathlib, sys, torch
import shares

def main(_=None):
    beside = pathlib.Path(__file__).with_name("seen.json")
    model = torch.nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(5000 if "long" in sys.argv else 12):
        x = torch.rand(4, 3) + 1
        y = torch.rand(4, 3) + 1
        x[0] *= step != 3
        y[1] *= step != 7
        loss = model(shares.of(x) + y / y.amax(1, keepdim=True)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        beside.write_text(json.dumps([step, loss.item(), sys.argv, sys.path[0], __name__, __file__, not __spec__]))

if __name__ == "__main__":
    torch.multiprocessing.spawn(main) if "spawn" in sys.argv else main()
"""
SHARES = "def of(x):\n    return x / x.sum(1, keepdim=True)\n"


def failed_job(folder, *arguments, variables=None):
    write_script(folder, TRAIN)
    write_script(folder, SHARES, "shares.py")
    assert run_whynan("train.py", *arguments, cwd=folder, variables=variables).returncode == 3
    return folder


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    return failed_job(folder, "long", variables=own_key(folder))


def own_key(job):
    """The job outlives one test, and so must the key that signs its incident."""
    return {"XDG_STATE_HOME": str(job / "state")}


def sources(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.py")}


def test_the_plain_command_prints_a_patch_that_git_takes(job):
    before, done = sources(job), run_whynan("fix", cwd=job)
    assert (done.returncode, sources(job)) == (0, before)
    assert "+    return x / x.sum(1, keepdim=True).clamp(min=1e-8)\n" in done.stdout
    assert "failing step only" in done.stderr
    subprocess.run(["git", "apply", "--check"], input=done.stdout, text=True, cwd=job, check=True)


def test_a_check_adds_the_next_faults_fix_stops_where_it_said_and_leaves_the_files(job):
    before, surroundings = sources(job), json.loads((job / "seen.json").read_text())[2:]
    done = run_whynan("fix", "--check", "--steps", 20, cwd=job, variables=own_key(job))
    assert (done.returncode, sources(job), len(reports_in(job))) == (0, before, 1)
    assert done.stdout.count("clamp(min=1e-8)") == 2 and "a/shares.py" in done.stdout and "a/train.py" in done.stdout
    assert "Your files stay as they are" in done.stderr.splitlines()[1]
    assert "was stopped after 28 steps" in done.stderr and "last evaluation and saving, has not run" in done.stderr
    assert "the 3 steps before the fault had the same losses" in done.stderr
    # The script sets no seed, yet the two runs agree until the fault.
    rows = {row[0]: row[1:] for row in map(str.split, done.stderr.splitlines()) if row and row[0].isdigit()}
    assert float(rows["2"][0]) == pytest.approx(float(rows["2"][1]), rel=1e-3)
    assert rows["3"][0] == "NaN"
    assert json.loads((job / "seen.json").read_text())[2:] == surroundings
    # The bytecode cache holds nothing of the patch.
    probe = "import shares; assert 1e-8 not in shares.of.__code__.co_consts"
    subprocess.run([sys.executable, "-c", probe], cwd=job, check=True)


def test_a_check_shows_its_progress_on_a_terminal(job):
    terminal = {"FORCE_COLOR": "1", "TTY_COMPATIBLE": "1", "TERM": "xterm"}
    done = run_whynan("fix", "--check", "--steps", 20, cwd=job, variables=own_key(job) | terminal)
    assert done.returncode == 0 and re.search(r"\d+/28", done.stderr) and "/28" not in done.stdout


def test_a_strangers_command_needs_trust(job, tmp_path):
    done = run_whynan("fix", "--check", cwd=job, variables={"XDG_STATE_HOME": str(tmp_path)})
    assert (done.returncode, done.stdout) == (2, "")
    assert "--trust" in done.stderr


@pytest.mark.slow
def test_apply_heals_a_spawned_job_and_then_refuses_the_changed_files(tmp_path):
    failed_job(tmp_path, "spawn")
    assert run_whynan("fix", "--check", "--apply", cwd=tmp_path).returncode == 0
    healed, again = sources(tmp_path), run_whynan("fix", "--apply", cwd=tmp_path)
    assert (again.returncode, sources(tmp_path)) == (2, healed)
    assert "has changed since the incident" in again.stderr
    assert run_whynan("train.py", cwd=tmp_path).returncode == 0


WRECKED = """\
import torch
torch.manual_seed(0)
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), 1e-9)
for step in range(20):
    size = torch.tensor([1.0, float(step != 3)])
    loss = model((size / size)[:, None]).square().mean() * (1 if step < 6 else 1e5)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""


def test_with_no_patch_that_passes_nothing_is_changed(tmp_path):
    write_script(tmp_path, WRECKED)
    run_whynan("train.py", cwd=tmp_path)
    done = run_whynan("fix", "--check", "--apply", cwd=tmp_path)
    assert (done.returncode, done.stdout, (tmp_path / "train.py").read_text()) == (1, "", WRECKED)
    assert "trying `size / size." in done.stderr and "the loss reaches" in done.stderr


SHARDED = """\
import os, torch
from torch.distributed.fsdp import fully_shard
torch.distributed.init_process_group("gloo")
torch.manual_seed(0)
model = fully_shard(torch.nn.Linear(4, 2), mesh=torch.distributed.init_device_mesh("cpu", (2,)))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step in range(6):
    kept = torch.full((3, 2), float(step != 2 or os.environ["RANK"] == "0"))
    loss = (model(torch.randn(3, 4)).square() * kept).sum() / kept.sum()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
torch.distributed.destroy_process_group()
"""


@needs_torch("2.7", "FSDP2 on a CPU")
def test_a_sharded_job_gets_its_patch_from_the_check(tmp_path):
    write_script(tmp_path, SHARDED)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    run_whynan("run", "--", *launcher, "--local-addr=127.0.0.1", "train.py", cwd=tmp_path)
    untried = run_whynan("fix", "--apply", cwd=tmp_path)
    assert (untried.returncode, (tmp_path / "train.py").read_text()) == (1, SHARDED)
    assert run_whynan("fix", "--check", "--apply", cwd=tmp_path).returncode == 0
    assert "/ kept.sum()." in (tmp_path / "train.py").read_text()


@pytest.mark.parametrize("release", ["aa56939", "96283af"])
def test_an_earlier_releases_patch_is_not_written_unjudged(release, tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "incidents" / release, tmp_path / "old")
    done = run_whynan("fix", "old", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (1, "")
    assert "an earlier whynan" in done.stderr and "whynan fix --check" in done.stderr


def test_skip_lists_the_items_that_it_skipped(tmp_path):
    body = """
        import torch
        rows = torch.ones(20, 2)
        rows[[3, 14]] = 0
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for x in torch.utils.data.DataLoader(rows, batch_size=4):
            optimizer.zero_grad()
            model(x / x).mean().backward()
            optimizer.step()
    """
    done = run_whynan("--on-fault", "skip", "--fix-seconds", 0, write_script(tmp_path, body), cwd=tmp_path)
    assert "Updates were skipped for dataset items 3, 14." in done.stderr
    assert reports_in(tmp_path)[0]["skipped_items"] == [3, 14]


def test_a_check_first_finds_a_birth_that_lay_before_the_tapes(tmp_path):
    source = """
        import torch
        model = torch.nn.Linear(3, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        memory = []
        for step in range(16):
            x = torch.rand(3) * (step != 4)
            memory.append(x / x.norm())
            optimizer.zero_grad()
            model(memory[max(step - 8, 0)]).square().mean().backward()
            optimizer.step()
    """
    write_script(tmp_path, source)
    assert run_whynan("train.py", cwd=tmp_path).returncode == 3
    plain = run_whynan("fix", cwd=tmp_path)
    assert plain.returncode == 1 and plain.stderr.split()[-4:-1] == ["whynan", "fix", "--check"]
    done = run_whynan("fix", "--check", cwd=tmp_path)
    assert "Your files stay as they are" in done.stderr.splitlines()[1]
    assert done.returncode == 0 and "+    memory.append(x / x.norm().masked_fill(x.norm() == 0, 1))" in done.stdout
    write_script(tmp_path, "raise SystemExit('the folder exists')")
    assert "the job failed with status 1: the folder exists" in run_whynan("fix", "--check", cwd=tmp_path).stderr
