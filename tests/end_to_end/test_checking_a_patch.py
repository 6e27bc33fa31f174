"""`whynan fix --check` judges a patch by the job without it."""

import pytest
from harness import run_whynan, write_script

JOB = """\
import os, pathlib, torch
torch.manual_seed(0)
model = torch.nn.Linear(3, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step in range({steps}):
    x = (torch.rand(3) + 1) * {scale}
    loss = model(x / x.norm(dim=0, keepdim=True)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
{ending}
"""


def failed(folder, scale="(step != 9)", steps=12, ending=""):
    write_script(folder, JOB.format(scale=scale, steps=steps, ending=ending))
    assert run_whynan("train.py", cwd=folder).returncode == 3


def test_a_guard_that_changes_an_early_healthy_step_gives_way_to_one_that_does_not(tmp_path):
    failed(tmp_path, scale="{2: 1e-12, 9: 0}.get(step, 1)")
    done = run_whynan("fix", "--check", cwd=tmp_path)
    assert "no: it changes a healthy step: the loss of step 2 goes from" in done.stderr
    assert done.returncode == 0 and "masked_fill" in done.stdout and "clamp" not in done.stdout


def test_nothing_is_judged_unless_the_job_fails_without_a_patch(tmp_path):
    failed(tmp_path, scale='(step != 9 or pathlib.Path("mended").exists())')
    (tmp_path / "mended").touch()
    done = run_whynan("fix", "--check", "--apply", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (1, "")
    assert "the fault did not recur" in done.stderr and "trying" not in done.stderr


def test_the_check_goes_on_to_a_near_end_and_stops_at_an_error_that_no_patch_caused(tmp_path):
    failed(tmp_path, steps=300, ending="open('no-such-folder/model.pt', 'w')")
    done = run_whynan("fix", "--check", cwd=tmp_path)
    assert done.returncode == 1 and done.stderr.count("whynan: trying") == 1
    assert "FileNotFoundError" in done.stderr and "fails like that without the patch too" in done.stderr


def test_the_user_can_choose_a_candidate(tmp_path):
    failed(tmp_path)
    first, second = run_whynan("fix", "--list", cwd=tmp_path).stdout.splitlines()
    assert first.split()[0] == "1" and "clamp" in first and "masked_fill" in second
    done = run_whynan("fix", "--check", "--pick", 2, cwd=tmp_path)
    assert done.returncode == 0 and "masked_fill" in done.stdout and "clamp" not in done.stderr
    assert run_whynan("fix", "--pick", 3, cwd=tmp_path).returncode == 2


@pytest.mark.parametrize(("scale", "status"), [("(step != 9)", 0), ("(step != 0)", 1)])
def test_a_guard_is_written_at_once_only_if_a_healthy_batch_has_judged_it(scale, status, tmp_path):
    failed(tmp_path, scale)
    assert run_whynan("fix", "--apply", cwd=tmp_path).returncode == status
    assert ("x / x.norm(dim=0, keepdim=True))" in (tmp_path / "train.py").read_text()) == bool(status)
