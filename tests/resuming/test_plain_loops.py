"""A loop that no framework runs: what is saved at a stop, which checkpoint is named, and how the job goes on."""

import os
import re
import shutil
import textwrap
from pathlib import Path

import pytest
import torch
from harness import reports_in, run_python, run_whynan, write_script

from whynan.incident import saved_states

SET_UP = """
import copy, os, random, sys
import numpy, torch
from torch import nn

torch.manual_seed(0), random.seed(0), numpy.random.seed(0)
net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 1))
opt = torch.optim.AdamW(net.parameters(), 0.01)
decay = torch.optim.lr_scheduler.LambdaLR(opt, lambda step: numpy.cos(step / 2000))
amp = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=3)
smooth = torch.optim.swa_utils.AveragedModel(net)
shadow = {name: weight.detach().clone() for name, weight in net.named_parameters()}
noise = numpy.random.default_rng(1)
first = 0
"""
LOOP = """
for step in range(first, LAST):
    x = torch.randn(6, 4) + random.random() + numpy.random.rand() + noise.random() * 0
    share = torch.full((6, 1), float(step != BAD))
    loss = ((net(x) - x[:, :1]).square() * share).sum() / share.sum()
    opt.zero_grad()
    amp.scale(loss).backward()
    amp.step(opt), amp.update(), decay.step(), smooth.update_parameters(net)
    for name, weight in net.named_parameters():
        shadow[name].lerp_(weight.detach(), 0.1)
    AFTERWARDS
"""
DUMP = """
parts = [each.state_dict() for each in (net, opt, decay, amp, smooth)]
draws = [torch.rand(1), random.random(), numpy.random.rand()]
torch.save([parts[:2], parts[2]["last_epoch"], parts[3:], shadow, draws], sys.argv[1])
"""
SELF_RESUMING = """
if os.path.exists("last.pt"):
    saved = torch.load("last.pt")
    net.load_state_dict(saved["net"])
    first = saved["step"]
"""
SAVING = """if step % 10 == 9:
        torch.save({"net": net.state_dict(), "step": step + 1}, "last.tmp"), os.replace("last.tmp", "last.pt")"""


def loop(bad=7, last=12, afterwards="pass"):
    return LOOP.replace("BAD", str(bad)).replace("LAST", str(last)).replace("AFTERWARDS", afterwards)


def fail(folder, source, *flags):
    write_script(folder, source)
    done = run_whynan(*flags, "train.py", "out.pt", cwd=folder)
    assert done.returncode == 3, done.stderr
    return reports_in(folder)[-1], " ".join(done.stderr.split())


def numbers_in(path):
    flat = torch.utils._pytree.tree_leaves(torch.load(path, weights_only=False))
    return [value.tolist() if isinstance(value, torch.Tensor) else value for value in flat]


def test_the_lines_in_the_report_restore_everything_to_just_before_the_failing_step(tmp_path):
    report, screen = fail(tmp_path, SET_UP + loop(), "--fix-seconds=0")
    assert "Weights are intact and saved." in screen and not report["resume"]["missing"]
    state = torch.load(report["resume"]["state"], weights_only=True)
    assert state["step"] == 7 and {"model", "optimizer", "scheduler", "scaler"} <= state.keys()
    shown = run_whynan("show", "--full", cwd=tmp_path).stdout
    lines = textwrap.dedent(re.search(r"(?m)(^    state = torch.load.*\n)(    .*\n)+", shown)[0])
    assert 'decay.load_state_dict(state["scheduler"])' in lines

    write_script(tmp_path, SET_UP + lines + DUMP, "restored.py")
    write_script(tmp_path, SET_UP + loop(last=7) + DUMP, "trained.py")
    for name in ("restored", "trained"):
        done = run_python(f"{name}.py", f"{name}.pt", cwd=tmp_path)
        assert done.returncode == 0, done.stderr
    assert numbers_in(tmp_path / "restored.pt") == numbers_in(tmp_path / "trained.pt")


def test_resume_shows_the_lines_and_with_them_ends_as_an_unbroken_run(tmp_path):
    report, _ = fail(tmp_path, SET_UP + loop() + DUMP)
    refused = run_whynan("resume", cwd=tmp_path)
    assert refused.returncode == 1 and "nothing has changed" in refused.stderr
    script = tmp_path / "train.py"
    script.write_text("# A comment avoids no fault.\n" + script.read_text())
    assert "nothing has changed" in run_whynan("resume", cwd=tmp_path).stderr

    mended = script.read_text().replace("/ share.sum()", "/ share.sum().clamp(min=1)")
    script.write_text(mended)
    told = run_whynan("resume", cwd=tmp_path)
    assert told.returncode == 1 and report["resume"]["lines"][1] in told.stderr and not (tmp_path / "out.pt").exists()
    run_python("train.py", "whole.pt", cwd=tmp_path)

    script.write_text(mended.replace("first = 0", "\n".join([*report["resume"]["lines"], 'first = state["step"]'])))
    resumed = run_whynan("resume", cwd=tmp_path)
    assert resumed.returncode == 0 and "goes on from step 7" in resumed.stderr
    assert numbers_in(tmp_path / "out.pt") == numbers_in(tmp_path / "whole.pt")


def test_a_script_that_resumes_by_itself_is_just_started(tmp_path):
    report, screen = fail(tmp_path, SET_UP + SELF_RESUMING + loop(24, 30, SAVING) + DUMP)
    assert (report["resume"]["checkpoint"], report["resume"]["steps_back"]) == (str(tmp_path / "last.pt"), 4)
    assert "Your newest good checkpoint is last.pt, 4 steps back." in screen
    assert run_whynan("fix", "--check", "--apply", cwd=tmp_path).returncode == 0
    resumed = run_whynan("resume", cwd=tmp_path)
    assert resumed.returncode == 0 and "goes on from step 20, with last.pt" in resumed.stderr
    assert torch.load(tmp_path / "last.pt")["step"] == 30


def test_a_long_job_that_resumes_by_itself_is_checked_in_a_few_hundred_steps(tmp_path):
    fail(tmp_path, SET_UP + SELF_RESUMING + loop(324, 900, 'print("trained")\n    ' + SAVING))
    checked = run_whynan("fix", "--check", cwd=tmp_path)
    assert checked.returncode == 0 and "has not run" in checked.stderr, checked.stderr
    assert 200 <= sum(log.read_text().count("trained") for log in tmp_path.glob(".whynan/*/rehearsal-*.log")) <= 300


DIVERGING = """
import glob, torch
torch.manual_seed(0)
net, first = torch.nn.Linear(4, 1), 0
opt = torch.optim.SGD(net.parameters(), 0.01)
for path in sorted(glob.glob("step-*.pt"))[-1:]:
    net.load_state_dict(torch.load(path))
    first = int(path[5:8])
for step in range(first, 200):
    opt.param_groups[0]["lr"] = 0.01 if step < 24 else 3.0
    x = torch.randn(32, 4)
    loss = (net(x) - x[:, :1]).square().mean()
    opt.zero_grad(), loss.backward(), opt.step()
    if step % 10 == 9:
        torch.save(net.state_dict(), f"step-{step + 1:03}.pt")
"""


def test_after_a_divergence_the_later_checkpoints_are_spoiled_and_never_resumed(tmp_path):
    report, screen = fail(tmp_path, DIVERGING, "--fix-seconds=0")
    resume = report["resume"]
    assert (resume["state"], Path(resume["checkpoint"]).name) == (None, "step-020.pt")
    assert resume["steps_back"] == report["symptom"]["step"] - 20 and "Do not go on from step-030.pt" in screen
    write_script(tmp_path, DIVERGING.replace("3.0", "0.003"))
    refused = run_whynan("resume", cwd=tmp_path)
    assert (
        refused.returncode == 1 and "spoiled" in refused.stderr and "The last good one is step-020.pt" in refused.stderr
    )
    for checkpoint in resume["checkpoints"]:
        if checkpoint["is_spoiled"]:
            os.remove(checkpoint["path"])
    assert "goes on from step 20" in run_whynan("resume", cwd=tmp_path).stderr


WITH_A_SCHEDULE = """
import os, torch
from torch.optim.lr_scheduler import LinearLR, MultiStepLR, SequentialLR
torch.manual_seed(0)
net, first = torch.nn.Linear(4, 1), 0
opt = torch.optim.SGD(net.parameters(), {rate}, momentum={momentum})
schedule = {schedule}
parts = {order}
if os.path.exists("last.pt"):
    saved = torch.load("last.pt", weights_only=False)
    for part, state in zip(parts, saved["parts"]):
        part.load_state_dict(state)
    first = saved["step"]
for step in range(first, 60):
    x = torch.randn(32, 4)
    loss = (net(x) - x[:, :1]).square().mean() / (step != {failing})
    opt.zero_grad(), loss.backward(), opt.step()
    print(step, f"{{opt.param_groups[0]['lr']:.6g}}", opt.param_groups[0]["momentum"])
    if schedule is not None:
        schedule.step()
    if step == 19 and not first:
        torch.save({{"parts": [part.state_dict() for part in parts], "step": 20}}, "last.pt")
"""
_STEPPED = "MultiStepLR(opt, [10, 30], {})"
_WARMED = "SequentialLR(opt, [LinearLR(opt, 0.1), MultiStepLR(opt, [3, 25], {})], [5])"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"schedule": "None", "order": "net, opt"}, {"rate": 0.002, "momentum": 0.8}),
        ({}, {"rate": 0.002}),
        ({}, {"schedule": _STEPPED.format(0.5)}),
        ({"order": "schedule, opt, net"}, {"schedule": "MultiStepLR(opt, [5, 40], 0.5)", "rate": 0.02}),
        ({"schedule": _WARMED.format(2)}, {"schedule": _WARMED.format(0.5)}),
    ],
    ids=["no schedule", "rate", "factor", "all, loaded in another order", "nested"],
)
def test_a_scripts_own_checkpoint_undoes_no_change_to_its_rate_or_schedule(before, after, tmp_path):
    before = {"rate": 0.01, "momentum": 0.5, "schedule": _STEPPED.format(2), "order": "net, opt, schedule"} | before
    fail(tmp_path, WITH_A_SCHEDULE.format(**before, failing=25), "--fix-seconds=0")
    write_script(tmp_path, WITH_A_SCHEDULE.format(**before | after, failing=-1))
    resumed = run_whynan("resume", cwd=tmp_path)
    (tmp_path / "last.pt").unlink()
    assert resumed.stdout.splitlines() == run_python("train.py", cwd=tmp_path).stdout.splitlines()[20:]
    assert "the script's settings stand in place of the checkpoint's" in resumed.stderr


def test_a_patch_that_the_scripts_own_checkpoint_would_undo_is_not_written(tmp_path):
    blanks = {"rate": 0.01, "momentum": 0.5, "order": "net, opt, schedule", "failing": -1}
    fail(tmp_path, WITH_A_SCHEDULE.format(**blanks, schedule="MultiStepLR(opt, [20], 1000.0)"))
    before = (tmp_path / "train.py").read_text()
    checked = run_whynan("fix", "--check", "--apply", cwd=tmp_path)
    assert checked.returncode == 1 and (tmp_path / "train.py").read_text() == before
    assert "yes: the job ran to its end" in checked.stderr and "make the change yourself" in checked.stderr
    shown = run_whynan("fix", "--check", cwd=tmp_path)
    assert shown.returncode == 0 and shown.stdout.startswith("--- a/train.py")
    assert "except under `whynan resume`" in shown.stderr


def test_a_setting_that_has_not_changed_since_the_failure_comes_from_the_checkpoint(tmp_path):
    """As for a script that is resumed with its flags left at their defaults."""
    blanks = {"momentum": 0.5, "schedule": _STEPPED.format(0.5), "order": "net, opt, schedule"}
    run_python(write_script(tmp_path, WITH_A_SCHEDULE.format(**blanks, rate=0.002, failing=-1)), cwd=tmp_path)
    fail(tmp_path, WITH_A_SCHEDULE.format(**blanks, rate=0.01, failing=25), "--fix-seconds=0")
    write_script(tmp_path, WITH_A_SCHEDULE.format(**blanks, rate=0.01, failing=-1))
    resumed = run_whynan("resume", cwd=tmp_path)
    assert resumed.stdout.startswith("20 0.001 ") and "in place of" not in resumed.stderr


def test_a_fault_that_a_resume_misses_is_checked_from_the_beginning(tmp_path):
    blanks = {"rate": 0.01, "momentum": 0.5, "schedule": "None", "order": "net, opt", "failing": -1}
    faulty = "(net(x).square() * (step != 25 or first > 0)).sqrt().mean()"
    source = WITH_A_SCHEDULE.format(**blanks).replace("(net(x) - x[:, :1]).square().mean() / (step != -1)", faulty)
    fail(tmp_path, source)
    checked = run_whynan("fix", "--check", cwd=tmp_path)
    assert checked.returncode == 0 and "with its checkpoints hidden" in checked.stderr, checked.stderr


def test_the_checkpoint_undoes_no_patch_in_a_check_either(tmp_path):
    source = """
        import os, torch
        torch.manual_seed(0)
        table, first = torch.nn.Embedding(4, 1), 0
        head = torch.nn.Linear(1, 1)
        opt = torch.optim.Adam([*head.parameters(), table.weight], 0.01, eps=0.0)
        if os.path.exists("last.pt"):
            saved = torch.load("last.pt")
            head.load_state_dict(saved["head"]), opt.load_state_dict(saved["optimizer"])
            first = 320
        for step in range(first, 330):
            table.requires_grad_(step >= 322)
            loss = (head(table(torch.arange(3))) - torch.randn(3, 1)).square().mean()
            opt.zero_grad(), loss.backward(), opt.step()
            if step == 319:
                torch.save({"head": head.state_dict(), "optimizer": opt.state_dict(), "table": table.weight}, "last.pt")
    """
    fail(tmp_path, source)
    checked = run_whynan("fix", "--check", cwd=tmp_path)
    assert checked.returncode == 0 and "it resumed by itself" in checked.stderr, checked.stderr


def test_each_networks_own_file_is_a_checkpoint(tmp_path):
    source = """
        import torch
        nets = {"encoder": torch.nn.Linear(4, 8), "decoder": torch.nn.Linear(8, 1)}
        optimizers = [torch.optim.SGD(net.parameters(), 0.01) for net in nets.values()]
        for step in range(3):
            (nets["decoder"](nets["encoder"](torch.ones(2, 4))).sum() / (step < 2)).backward()
            for optimizer in optimizers:
                optimizer.step()
            for name, net in nets.items():
                torch.save(net.state_dict(), f"{name}.pt")
    """
    report, _ = fail(tmp_path, source, "--fix-seconds=0")
    assert [Path(each["path"]).name for each in report["resume"]["checkpoints"]] == ["encoder.pt", "decoder.pt"]


def test_a_checkpoint_that_brings_a_negative_variance_is_not_called_good(tmp_path):
    source = """
        import torch
        net = torch.nn.Linear(4, 1)
        opt = torch.optim.Adam(net.parameters())
        saved = torch.load("last.pt")
        net.load_state_dict(saved["model"]), opt.load_state_dict(saved["optimizer"])
        net(torch.ones(2, 4)).sum().backward(), opt.step()
    """
    net = torch.nn.Linear(4, 1)
    opt = torch.optim.Adam(net.parameters())
    net(torch.ones(2, 4)).sum().backward(), opt.step()
    opt.state[net.bias]["exp_avg_sq"].fill_(-1)
    torch.save({"model": net.state_dict(), "optimizer": opt.state_dict(), "step": 1}, tmp_path / "last.pt")
    report, screen = fail(tmp_path, source, "--fix-seconds=0")
    assert (report["cause"], report["resume"]["checkpoint"]) == ("domain", None)
    assert "Do not go on from last.pt" in screen and "computes `opt`" not in screen


OVER_A_LOADER = """
import torch
class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 1600
    def __getitem__(self, index):
        row = torch.rand(4) * (index != 1401)
        return row / row.sum()
def main():
    torch.manual_seed(0)
    net = torch.nn.Linear(4, 1)
    opt = torch.optim.Adam(net.parameters())
    for x in torch.utils.data.DataLoader(Rows(), 4, num_workers=WORKERS):
        opt.zero_grad(), (net(x) - 1).square().mean().backward(), opt.step()
        print("trained")
main()
"""
WITH_A_COUNTER = """
import torch
def main():
    weight, iteration = torch.ones(3, requires_grad=True), 0
    while iteration < 420:
        share = torch.full((3,), float(iteration != 400))
        ((weight - 2).square().mul(share).sum() / share.sum()).backward()
        with torch.no_grad():
            weight -= 0.001 * weight.grad
        weight.grad = None
        iteration += 1
        print("trained")
main()
"""
LONG_JOBS = {
    "range": SET_UP + loop(400, 420, 'print("trained")'),
    "loader": OVER_A_LOADER.replace("WORKERS", "0"),
    "workers": OVER_A_LOADER.replace("WORKERS", "1"),
    "counter": WITH_A_COUNTER,
}


@pytest.mark.parametrize("name", LONG_JOBS)
def test_a_check_starts_at_the_failure(name, tmp_path):
    report, _ = fail(tmp_path, LONG_JOBS[name])
    checked = run_whynan("fix", "--check", "--steps=15", cwd=tmp_path)
    assert checked.returncode == 0 and "It starts at the failure" in checked.stderr, checked.stderr
    assert "from the beginning" not in checked.stderr and f"step {report['iteration']} went" in checked.stderr
    logs = [log.read_text().count("trained") for log in tmp_path.glob(".whynan/*/rehearsal-*.log")]
    assert len(logs) == 2 and max(logs) < 40


def test_a_rerun_starts_at_the_failure(tmp_path):
    fail(tmp_path, LONG_JOBS["range"], "--fix-seconds=0")
    again = run_whynan("rerun", cwd=tmp_path, variables={"WHYNAN_FIX_SECONDS": "0"})
    assert again.returncode == 3 and again.stdout.count("trained") == 20
    assert [report["iteration"] for report in reports_in(tmp_path)] == [400, 400]


def test_a_check_starts_from_the_beginning_if_the_saved_state_does_not_bring_the_fault(tmp_path):
    fail(tmp_path, SET_UP + "done = []\n" + loop(320, 330, "done.append(1)").replace("step !=", "len(done) !="))
    checked = run_whynan("fix", "--check", "--steps=5", cwd=tmp_path)
    assert checked.returncode == 0 and re.search(
        "(?s)at the failure.*did not recur.*from the beginning", checked.stderr
    )


def test_a_state_is_saved_under_raise_and_beside_an_unused_nan(tmp_path):
    source = SET_UP + "net.unused = nn.Parameter(torch.tensor(torch.nan))\n" + loop(afterwards="pass")
    report, _ = fail(
        tmp_path, source.replace("shadow[name].lerp_", "torch.sin  # "), "--on-fault=raise", "--fix-seconds=0"
    )
    assert torch.load(report["resume"]["state"])["model"]["unused"].isnan()


def test_the_report_names_a_part_that_could_not_be_saved(tmp_path):
    odd = "class Odd:\n    load_state_dict = None\n    state_dict = lambda self: {'file': sys.stdout}\nodd = Odd()\n"
    report, screen = fail(tmp_path, SET_UP + odd + loop(), "--fix-seconds=0")
    assert "is saved, but for odd." in screen.replace("intact and saved", "is saved")
    assert not any("odd" in line for line in report["resume"]["lines"][1:])


def test_no_state_is_saved_onto_a_disk_without_room_to_spare(tmp_path):
    crowded = "import shutil\nshutil.disk_usage = lambda _, real=shutil.disk_usage('.'): real._replace(free=1 << 29)\n"
    report, screen = fail(tmp_path, crowded + SET_UP + loop(), "--fix-seconds=0")
    assert report["resume"]["state"] is None and "No state was saved" in screen and "would crowd the disk" in screen
    assert not list(tmp_path.glob(".whynan/*/state*"))


def test_an_export_holds_nothing_of_the_saved_state(tmp_path):
    fail(tmp_path, SET_UP + SELF_RESUMING + loop(14, 30, SAVING), "--fix-seconds=0")
    assert run_whynan("export", "-o", "sent", cwd=tmp_path).returncode == 0
    shutil.unpack_archive(next(tmp_path.glob("sent/*.zip")), tmp_path / "received")
    files = [path for path in (tmp_path / "received").rglob("*") if path.is_file()]
    assert files and not [path for path in files if path.suffix == ".pt" or b"state.pt" in path.read_bytes()]


def test_old_states_make_room_but_the_newest_and_an_earlier_releases_stay(tmp_path, monkeypatch):
    folders = [tmp_path / name for name in "abcd"]
    for folder in folders:
        folder.mkdir()
        for name in ("state.pt", "report.json", *["job.json"] * (folder.name != "d")):
            (folder / name).write_bytes(b"0" * 100)
    monkeypatch.setattr(shutil, "disk_usage", lambda _, real=shutil.disk_usage(tmp_path): real._replace(free=10))  # noqa: B008
    saved_states.prune(folders)
    assert [(folder / "state.pt").exists() for folder in folders] == [True, False, False, True]
    assert all((folder / "report.json").exists() for folder in folders)


TWO_MODELS = """
import torch
first, second = torch.nn.Linear(9, 9), torch.nn.Linear(2, 2)
optimizers = {{model: torch.optim.SGD(model.parameters(), 0.01) for model in (first, second)}}
def train(model, divisor):
    (model(torch.ones(model.in_features)).mean() / torch.tensor(divisor)).backward()
    optimizers[model].step()
for step in range(12):
    train(first, 1.0)
    if step == 5:
        torch.save([first.state_dict(){more}], "saved.pt")
    if {turn}:
        train(second, float(step != 9))
"""


@pytest.mark.parametrize(
    ("turn", "more", "steps_back"), [("step % 3 == 0", ", second.state_dict()", 1), ("step > 5", "", None)]
)
def test_a_checkpoint_is_counted_by_the_failing_models_updates_and_none_predates_them(tmp_path, turn, more, steps_back):
    report, _ = fail(tmp_path, TWO_MODELS.format(turn=turn, more=more), "--fix-seconds=0")
    assert (report["iteration"], report["resume"]["steps_back"]) == (3, steps_back)
