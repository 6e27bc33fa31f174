"""On a card an update is judged one step late, or at its scaler's own wait. All that a stop promises still holds."""

import textwrap

import pytest
import torch
from harness import reports_in, run_python, run_whynan, write_script

# torch warns of each wait for the device, on a card as on the stand-in.
COUNTING_WAITS = """
import sys, warnings, torch
waits = []
warnings.filterwarnings("always", "called a synchronizing")
warnings.showwarning = lambda message, *_: waits.extend([message] * ("called a synchronizing" in str(message)))
torch._C._cuda_set_sync_debug_mode(1)
"""
LOOP = """
from torch import nn
torch.manual_seed(0)
net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 1)).cuda()
opt = torch.optim.AdamW(net.parameters(), 0.01, fused="not fused" not in sys.argv[1])
decay = torch.optim.lr_scheduler.StepLR(opt, 1, 0.9)
amp = torch.amp.GradScaler("cuda", init_scale=4.0, growth_interval=2, enabled="scaler" in sys.argv[1])
try:
    for step in range(int(sys.argv[2])):
        waits.clear()
        x, share = torch.randn(6, 4, device="cuda"), torch.full((6, 1), float(step != 5), device="cuda")
        loss = FAULT
        opt.zero_grad(), amp.scale(loss).backward(), amp.step(opt), amp.update(), decay.step()
        print("waits", len(waits))
finally:
    parts = {"model": net, "optimizer": opt, "scheduler": decay, "scaler": amp}
    states = {name: part.state_dict() for name, part in parts.items()}
    torch.save(states | {"random": torch.cuda.get_rng_state()}, sys.argv[3])
"""
LOOP = COUNTING_WAITS + LOOP
FAULTS = {
    "zero-division": "(net(x).square() * share).sum() / share.sum()",
    "singular-gradient": "(net(x).square() * share).sqrt().sum()",
    # The gradients stay finite.
    "domain": "net(x).square().mean() - share.log().sum()",
}


def plain(value):
    return torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.tolist, value)


@pytest.mark.parametrize(
    ("cause", "kind"),
    [
        ("zero-division", "plain"),
        ("zero-division", "scaler"),
        ("singular-gradient", "plain"),
        ("domain", "scaler"),
        ("zero-division", "scaler, not fused"),
        ("domain", "scaler, not fused"),
    ],
)
def test_the_first_bad_step_is_diagnosed_and_the_state_is_that_before_it(cause, kind, tmp_path, cuda_variables):
    write_script(tmp_path, LOOP.replace("FAULT", FAULTS[cause]))
    options = {"cwd": tmp_path, "variables": cuda_variables}
    stopped = run_whynan("--fix-seconds=0", "train.py", kind, 9, "stopped.pt", **options)
    (report,) = reports_in(tmp_path)
    assert (stopped.returncode, report["iteration"], report["cause"], report["weights"]) == (3, 5, cause, "intact")
    assert report["replay"] != "inexact"

    unwatched = run_python("train.py", kind, 5, "before.pt", **options)
    assert stopped.stdout.splitlines()[3:5] == unwatched.stdout.splitlines()[3:] == [f"waits {kind.count('not')}"] * 2
    before, at_stop, saved = (
        plain(torch.load(path, "cpu"))
        for path in (tmp_path / "before.pt", tmp_path / "stopped.pt", report["resume"]["state"])
    )
    for name in ("model", "optimizer", "scheduler", "scaler"):
        assert before[name] == at_stop[name] == saved[name], name
    assert (saved["step"], saved["random"]["cuda:0"]) == (5, before["random"])


def with_optimizer(methods, fault):
    own = "class Own(torch.optim.AdamW):\n" + textwrap.indent(textwrap.dedent(methods), "    ") + "\nopt = Own("
    return LOOP.replace("opt = torch.optim.AdamW(", own).replace("FAULT", fault)


@pytest.mark.parametrize(
    ("fault", "kind", "cause", "weights"),
    [
        (FAULTS["zero-division"], "not fused", "zero-division", "intact"),
        (FAULTS["domain"], "not fused", "domain", "intact"),
        (FAULTS["singular-gradient"], "not fused", "singular-gradient", "restored"),
        ("net(x * (1 if step != 5 else 1e25)).mean()", "not fused", "overflow", "restored"),
        (FAULTS["zero-division"], "scaler, not fused", "zero-division", "intact"),
    ],
)
def test_another_class_of_optimizer_gets_one_wait(fault, kind, cause, weights, tmp_path, cuda_variables):
    write_script(tmp_path, with_optimizer("pass", fault))
    options = {"cwd": tmp_path, "variables": cuda_variables}
    stopped = run_whynan("--fix-seconds=0", "train.py", kind, 9, "stopped.pt", **options)
    (report,) = reports_in(tmp_path)
    assert (stopped.returncode, report["iteration"], report["cause"], report["weights"]) == (3, 5, cause, weights)
    assert report["replay"] != "inexact"

    unwatched = run_python("train.py", kind, 5, "before.pt", **options)
    own_waits, waits = (int(run.stdout.splitlines()[4].split()[1]) for run in (unwatched, stopped))
    assert waits == own_waits + 1
    before, saved = (plain(torch.load(path, "cpu")) for path in (tmp_path / "before.pt", report["resume"]["state"]))
    assert (before["model"], before["optimizer"]) == (saved["model"], saved["optimizer"])


def test_an_optimizer_that_cleans_its_gradients_is_left_to_run(tmp_path, cuda_variables):
    cleaning = """
        def step(self):
            for weight in self.param_groups[0]["params"]:
                weight.grad.nan_to_num_(0, 0, 0)
            super().step()
    """
    write_script(tmp_path, with_optimizer(cleaning, FAULTS["singular-gradient"]))
    for run, name in ((run_python, "plain.pt"), (run_whynan, "watched.pt")):
        assert run("train.py", "not fused", 9, name, cwd=tmp_path, variables=cuda_variables).returncode == 0
    assert plain(torch.load(tmp_path / "plain.pt", "cpu")) == plain(torch.load(tmp_path / "watched.pt", "cpu"))


@pytest.mark.parametrize("device", ["cuda", "cpu"])
@pytest.mark.parametrize("gradient", ["weight.grad", "weight.grad.nan_to_num(0, 0, 0)"])
def test_an_optimizer_that_dies_halfway_has_its_writes_undone(gradient, device, tmp_path, cuda_variables):
    dying = f"""
        @torch.no_grad()
        def step(self):
            for weight in reversed(self.param_groups[0]["params"]):
                weight.sub_({gradient}, alpha=0.01)
                if not weight.grad.isfinite().all():
                    raise ValueError("a gradient is NaN")
    """
    source = with_optimizer(dying, FAULTS["singular-gradient"])
    write_script(tmp_path, source.replace(".cuda()", f".to('{device}')").replace('"cuda"', f'"{device}"'))
    options = {"cwd": tmp_path, "variables": cuda_variables}
    done = run_whynan("--fix-seconds=0", "train.py", "not fused", 9, "out.pt", **options)
    (report,) = reports_in(tmp_path)
    assert (done.returncode, report["cause"], report["weights"]) == (3, "singular-gradient", "restored")
    run_python("train.py", "not fused", 5, "before.pt", **options)
    before, saved = (plain(torch.load(path, "cpu")) for path in (tmp_path / "before.pt", report["resume"]["state"]))
    assert before["model"] == saved["model"]


def test_a_fault_in_the_last_step_is_not_lost(tmp_path, cuda_variables):
    write_script(tmp_path, LOOP.replace("FAULT", FAULTS["zero-division"]).partition("finally")[0] + "finally: pass")
    done = run_whynan("--fix-seconds=0", "train.py", "plain", 6, cwd=tmp_path, variables=cuda_variables)
    assert (done.returncode, [report["iteration"] for report in reports_in(tmp_path)]) == (3, [5])


@pytest.mark.parametrize("kind", ["scaler", "scaler, not fused"])
def test_a_scalers_ordinary_skips_change_no_bit(kind, tmp_path, cuda_variables):
    overflowing = "net(x).square().mean() * (1e37 if step in (3, 6, 7) else 1.0)"
    write_script(tmp_path, LOOP.replace("FAULT", overflowing).replace("init_scale=4.0", "init_scale=4096.0"))
    for run, name in ((run_python, "plain.pt"), (run_whynan, "watched.pt")):
        assert run("train.py", kind, 12, name, cwd=tmp_path, variables=cuda_variables).returncode == 0
    assert plain(torch.load(tmp_path / "plain.pt", "cpu")) == plain(torch.load(tmp_path / "watched.pt", "cpu"))


def test_a_buffer_that_goes_bad_is_found_late_too(tmp_path, cuda_variables):
    source = LOOP.replace("FAULT", "net(x * (1 if step != 5 else 1e25)).mean()")
    write_script(tmp_path, source)
    done = run_whynan("--fix-seconds=0", "train.py", "plain", 9, "out.pt", cwd=tmp_path, variables=cuda_variables)
    assert (done.returncode, [report["iteration"] for report in reports_in(tmp_path)]) == (3, [5])
    assert all(tensor.isfinite().all() for tensor in torch.load(tmp_path / "out.pt", "cpu")["model"].values())


def test_a_moving_average_is_saved_as_it_was_before_the_bad_step(tmp_path, cuda_variables):
    source = LOOP.replace("FAULT", "net(x / share).square().mean()")
    # The stand-in cannot deep-copy a model that is on it.
    averaging = "slow = torch.optim.swa_utils.AveragedModel(net.cpu(), 'cuda')\nnet.cuda()\nopt ="
    source = source.replace("opt =", averaging).replace("decay.step()", "decay.step(), slow.update_parameters(net)")
    write_script(tmp_path, source.replace('"scaler": amp', '"average": slow'))
    options = {"cwd": tmp_path, "variables": cuda_variables}
    assert run_whynan("--fix-seconds=0", "train.py", "plain", 9, "stopped.pt", **options).returncode == 3
    run_python("train.py", "plain", 5, "before.pt", **options)
    saved = torch.load(reports_in(tmp_path)[0]["resume"]["state"], "cpu")
    assert plain(saved["model_1"]) == plain(torch.load(tmp_path / "before.pt", "cpu")["average"])


def test_a_scaler_scales_on_after_a_stop_that_the_script_catches(tmp_path, cuda_variables):
    source = """
        import torch, whynan
        weight = torch.nn.Parameter(torch.zeros(1, device="cuda"))
        opt, amp = torch.optim.SGD([weight], 1.0), torch.amp.GradScaler("cuda", init_scale=4.0)
        def step(share):
            opt.zero_grad(), amp.scale(weight.sum() - torch.full((), share, device="cuda").log()).backward()
            amp.step(opt), amp.update()
        try:
            with whynan.watch(on_fault="stop", incident=False, fix_seconds=0):
                for share in (1.0, 1.0, 1.0, 0.0):
                    step(share)
        except whynan.Fault:
            step(1.0)
        print(weight.item())
    """
    write_script(tmp_path, source)
    assert run_python("train.py", cwd=tmp_path, variables=cuda_variables).stdout == "-4.0\n"


def test_under_the_trainer_no_wait_is_added_and_the_job_resumes_at_the_failing_step(tmp_path, cuda_variables):
    source = """
        import torch, transformers
        torch.manual_seed(0)
        rows = [{"x": torch.randn(4), "share": torch.tensor([float(at != int(sys.argv[1]))])} for at in range(24)]
        class Net(torch.nn.Linear):
            def forward(self, x, share):
                return {"loss": (super().forward(x).square() * share / share).mean()}
        class Counter(transformers.TrainerCallback):
            def on_step_end(self, *_, **__):
                print("waits", len(waits))
        quiet = dict(report_to=[], disable_tqdm=True, save_strategy="no", train_sampling_strategy="sequential")
        arguments = transformers.TrainingArguments("runs", per_device_train_batch_size=2, num_train_epochs=1, **quiet)
        net = Net(4, 1)
        transformers.Trainer(net, arguments, train_dataset=rows, callbacks=[Counter()]).train()
        print("weights", net.weight.tolist())
    """
    options = {"cwd": tmp_path, "variables": cuda_variables | {"STANDIN_DEVICES": "1", "CUDA_VISIBLE_DEVICES": "0"}}
    script = write_script(tmp_path, COUNTING_WAITS + textwrap.dedent(source))
    counts = [
        [
            int(line.split()[1])
            for line in run("train.py", -1, **options).stdout.splitlines()
            if line.startswith("waits")
        ]
        for run in (run_python, run_whynan)
    ]
    assert counts[0][-1] - counts[0][3] == counts[1][-1] - counts[1][3] > 0
    assert run_whynan("--fix-seconds=0", "train.py", 15, **options).returncode == 3
    script.write_text(script.read_text().replace(" / share", ""))
    resumed, whole = run_whynan("resume", **options), run_python("train.py", 15, **options)
    assert "goes on from step 7" in resumed.stderr and resumed.stdout.splitlines()[-1] == whole.stdout.splitlines()[-1]
