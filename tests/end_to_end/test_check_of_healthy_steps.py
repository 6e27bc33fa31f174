"""A check compares the steps before the fault whenever the job gives the same ones twice."""

import pytest
from harness import run_whynan, write_script

JOB = """\
import os, random, torch
torch.manual_seed(0)
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 1e-2)
start = 0
if os.path.exists("last.pt"):
    saved = torch.load("last.pt")
    model.load_state_dict(saved["model"])
    start = saved["step"]
rows = torch.rand({steps} + 10, 2) + 1
rows[{steps}] = 0
for step, x in enumerate(torch.utils.data.DataLoader(rows, sampler=range(start, len(rows))), start + 1):
    loss = (model(x / x.sum()) - 3).square().mean() * {noise}
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step == 280:
        torch.save({{"model": model.state_dict(), "step": step}}, "last.pt")
"""


def checked(folder, **blanks):
    write_script(folder, JOB.format(**blanks))
    assert run_whynan("train.py", cwd=folder).returncode == 3
    done = run_whynan("fix", "--check", "--steps", 3, cwd=folder)
    assert done.returncode == 0, done.stderr
    return done.stderr


def test_a_job_that_resumes_by_itself_and_then_jumps_has_its_first_steps_compared(tmp_path):
    said = checked(tmp_path, steps=310, noise="1")
    assert "It starts at the failure" in said and "the first 20 steps had the same losses" in said


@pytest.mark.parametrize("least", [0.5, 0.98])
def test_a_patch_is_not_blamed_for_a_job_that_goes_another_way_each_time(tmp_path, least):
    said = checked(tmp_path, steps=30, noise=f"random.SystemRandom().uniform({least}, 1)")
    assert "the job goes another way each time" in said and "changes a healthy step" not in said
