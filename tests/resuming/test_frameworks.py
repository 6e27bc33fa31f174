"""Under a framework the saved state is its own checkpoint, and the job goes on from that."""

import os
import sys
from pathlib import Path

import pytest
import torch
from grading.cases import TORCHRUN
from harness import reports_in, run_python, run_whynan, write_script
from screens import screen_in

DATA = """
import os, sys, torch
from torch import nn
torch.manual_seed(0)
x = torch.randn(ROWS, 4)
rows = [{"x": row, "share": torch.tensor([float(at != BAD)])} for at, row in enumerate(x)]
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 1))
    def forward(self, x, share):
        error = (self.layers(x) - x[:, :1]).square() * share
        return {"loss": (error / share).mean()}
net = Net()
"""
TRAINER = """
import transformers
arguments = transformers.TrainingArguments(
    "runs", num_train_epochs=2, per_device_train_batch_size=2, gradient_accumulation_steps=2, learning_rate=0.01,
    save_steps=3, save_total_limit=1, report_to=[], disable_tqdm=True, use_cpu=True,
    train_sampling_strategy="sequential",
)
transformers.Trainer(net, arguments, train_dataset=rows).train()
torch.save(net.state_dict(), sys.argv[1] + os.environ.get("RANK", "0"))
"""
LIGHTNING = """
import lightning
class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = net.eval()
    def training_step(self, batch, number):
        print("trained", self.global_step)
        return self.net(**batch)["loss"]
    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.01)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 3), "interval": "step"}]
every = lightning.pytorch.callbacks.ModelCheckpoint("runs", "{step}", every_n_train_steps=1, save_top_k=-1)
trainer = lightning.Trainer(
    max_epochs=2, accumulate_grad_batches=2, accelerator="cpu", logger=False, enable_progress_bar=False, CALLBACKS
)
trainer.fit(Task(), torch.utils.data.DataLoader(rows, 2), ckpt_path=os.environ.get("OWN"))
torch.save([net.state_dict(), trainer.global_step], sys.argv[1])
"""
ACCELERATE = """
import accelerate
project = accelerate.utils.ProjectConfiguration("runs", automatic_checkpoint_naming=True, total_limit=1)
engine = accelerate.Accelerator(cpu=True, project_config=project)
net, opt, loader = engine.prepare(net, torch.optim.Adam(net.parameters()), torch.utils.data.DataLoader(rows, 2))
decay = torch.optim.lr_scheduler.StepLR(opt, 2)
for step, batch in enumerate(loader):
    opt.zero_grad(), engine.backward(net(**batch)["loss"]), opt.step(), decay.step()
    if step == 3:
        engine.save_state()
"""
SHARDED = """
from torch.distributed.fsdp import fully_shard
torch.distributed.init_process_group("gloo")
fully_shard(net, mesh=torch.distributed.init_device_mesh("cpu", (2,)))
opt, rank = torch.optim.Adam(net.parameters(), 0.01), torch.distributed.get_rank()
for step in range(int(sys.argv[2])):
    batch = {name: value[None] for name, value in rows[2 * step + rank].items()}
    opt.zero_grad(), net(**batch)["loss"].backward(), opt.step()
LOADING
states = [*net.parameters(), *(state["exp_avg"] for state in opt.state.values())]
torch.save([torch.rand(1), *(each.full_tensor() for each in states)], sys.argv[1] + str(rank))
torch.distributed.destroy_process_group()
"""
TWO_RANKS = (*TORCHRUN.split(), "--nproc-per-node=2")


def job(rest, rows=64, bad=43):
    return DATA.replace("ROWS", str(rows)).replace("BAD", str(bad)) + rest


def fail(folder, source, *words, launcher=(), flags=()):
    write_script(folder, source)
    done = run_whynan("run", *flags, "--", sys.executable, *launcher, "train.py", *words, cwd=folder)
    assert done.returncode == 3, done.stderr
    assert "%|" not in screen_in(done.stderr), "a progress bar in the middle of the report"
    return reports_in(folder)[-1]["resume"]


def succeed(run, *words, **options):
    done = run(*words, **options)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.parametrize(
    ("launcher", "bad"), [((), 43), pytest.param(TWO_RANKS, 43, marks=pytest.mark.slow)], ids=["one rank", "two ranks"]
)
def test_under_the_trainer_the_resumed_job_ends_as_the_patched_one_does_from_the_start(launcher, bad, tmp_path):
    resume = fail(tmp_path, job(TRAINER, bad=bad), "resumed", launcher=launcher)
    step, kept = (5, 3) if launcher else (10, 9)
    assert (Path(resume["checkpoint"]).name, resume["steps_back"]) == (f"checkpoint-{kept}", step - kept)
    assert os.listdir(tmp_path / "runs") == [f"checkpoint-{kept}"]
    succeed(run_whynan, "fix", "--check", "--apply", cwd=tmp_path)
    assert f"goes on from step {step}" in succeed(run_whynan, "resume", cwd=tmp_path).stderr
    succeed(run_python, *launcher, "train.py", "whole", cwd=tmp_path)
    torch.testing.assert_close(torch.load(tmp_path / "resumed0"), torch.load(tmp_path / "whole0"))


@pytest.mark.parametrize("bad", [43, 40], ids=["in the second batch of a step", "in the first"])
def test_under_lightning_the_resumed_job_ends_as_lightnings_own_resume_does(bad, tmp_path):
    resume = fail(tmp_path, job(LIGHTNING.replace("CALLBACKS", "callbacks=[every]"), bad=bad), "resumed")
    assert (Path(resume["checkpoint"]).name, resume["steps_back"]) == ("step=10.ckpt", 0)
    succeed(run_whynan, "fix", "--apply", "--check", cwd=tmp_path)
    own = succeed(run_python, "train.py", "own", cwd=tmp_path, variables={"OWN": resume["checkpoint"]})
    resumed = succeed(run_whynan, "resume", cwd=tmp_path)
    assert resumed.stdout.split("trained")[1:] == own.stdout.split("trained")[1:] and "trained 9" not in own.stdout
    torch.testing.assert_close(torch.load(tmp_path / "resumed"), torch.load(tmp_path / "own"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "rest",
    [
        TRAINER.replace("save_steps=3", "save_steps=999"),
        LIGHTNING.replace("CALLBACKS", "enable_checkpointing=False"),
        ACCELERATE.replace("== 3", "< 0"),
    ],
    ids=["Trainer", "Lightning", "Accelerate"],
)
def test_a_check_starts_at_the_failure(rest, tmp_path):
    fail(tmp_path, job(rest, rows=1300, bad=1283), "out")
    said = succeed(run_whynan, "fix", "--check", "--steps=5", cwd=tmp_path).stderr
    assert "It starts at the failure" in said and "did not recur" not in said and "another way" not in said
    assert f"step {641 if 'accelerate' in rest else 320} went" in said


def test_under_accelerate_the_state_loads_and_the_jobs_own_checkpoints_stay(tmp_path):
    resume = fail(tmp_path, job(ACCELERATE), flags=["--fix-seconds=0"])
    assert (Path(resume["checkpoint"]).name, resume["steps_back"]) == ("checkpoint_0", 17)
    assert os.listdir(tmp_path / "runs" / "checkpoints") == ["checkpoint_0"]
    checks = "print(int(next(iter(opt.state.values()))['step']), decay.last_epoch, state['step'])"
    write_script(tmp_path, job(ACCELERATE.partition("for step")[0]) + "\n".join([*resume["lines"], checks]))
    assert succeed(run_python, "train.py", cwd=tmp_path).stdout.split() == ["21"] * 3


def test_a_patched_rate_is_not_undone_by_the_checkpoint(tmp_path):
    source = (
        job(LIGHTNING.replace("CALLBACKS", "callbacks=[every]")) + "print(trainer.optimizers[0].param_groups[0]['lr'])"
    )
    fail(tmp_path, source, "out", flags=["--fix-seconds=0"])
    mended = source.replace("/ share", "").replace("0.01", "0.002").replace("optimizer, 3", "optimizer, 14")
    write_script(tmp_path, mended)
    resumed = succeed(run_whynan, "resume", cwd=tmp_path)
    # After all 32 steps, as if the new schedule had run from the first.
    assert float(resumed.stdout.split()[-1]) == pytest.approx(0.002 * 0.1 ** (32 // 14))
    assert "step_size is 14, and not 3" in resumed.stderr


@pytest.mark.slow
def test_a_sharded_job_saves_a_distributed_checkpoint(tmp_path):
    resume = fail(
        tmp_path, job(SHARDED, bad=9).replace("LOADING", ""), "out", "9", launcher=TWO_RANKS, flags=["--fix-seconds=0"]
    )
    assert (Path(resume["state"]) / ".metadata").exists()
    succeed(run_python, *TWO_RANKS, "train.py", "trained", "4", cwd=tmp_path)
    write_script(tmp_path, job(SHARDED).replace("LOADING", "\n".join(resume["lines"])))
    succeed(run_python, *TWO_RANKS, "train.py", "restored", "0", cwd=tmp_path)
    for rank in "01":
        restored, trained = (torch.load(tmp_path / (name + rank)) for name in ("restored", "trained"))
        torch.testing.assert_close(restored, trained, rtol=0, atol=0)
