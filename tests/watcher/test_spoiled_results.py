"""A non-finite value that spoils a result of evaluation, or is about to be saved, is a fault. A metric's is none."""

import runpy

import pytest
import torch
from harness import reports_in, run_python, run_whynan

import whynan
from scripts import report_of, script
from whynan.watcher import stretches

START = """
import copy, io, pickle, pathlib, numpy as np
from torch.nn import functional as F
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 3)
    def forward(self, x):
        return self.linear(x / x.norm(dim=1, keepdim=True)) * x[:, :1].exp()  # MODEL
class WithMetric(Net):
    def forward(self, x, y):
        out = super().forward(x)
        found = (out.argmax(1) == 7).float()
        return out, (found * (y == 7)).sum() / found.sum()
def loss_of(out, y, weight):
    return (F.cross_entropy(out, y, reduction="none") * weight).sum() / weight.sum()  # LOSS
net, x, y, weight = Net(), torch.rand(8, 4), torch.tensor([0, 1] * 4), torch.ones(8)
optimizer = torch.optim.SGD(net.parameters(), 0.01)
for _ in range(3):
    update(loss_of(net(x), y, weight), optimizer)
zero, huge, large, gap = x.clone(), x.clone(), x.clone(), x.clone()
zero[2], huge[2, 0], large[2, 0], gap[2] = 0, 100, 80, math.nan
"""
FAULTS = {
    "an infinite output as a number": ("net(huge).abs().mean().item()", "MODEL"),
    "an infinite output as an array": ("net(huge).abs().numpy()", "MODEL"),
    "a threshold": ("(net(zero).sigmoid() > 0.5).float().mean().item()", "MODEL"),
    "an argmax that is never read": ("classes = net(zero).argmax(1)", "MODEL"),
    "the indices of a maximum": ("(net(zero).max(1)[1] == y).sum().item()", "MODEL"),
    "a cast to bytes": ("(net(zero) * 255).to(torch.uint8).numpy()", "MODEL"),
    "a loss that overflows": ("f'{net(large).square().mean():.3f}'  # HERE", "HERE"),
    "a loss module that overflows": ("nn.MSELoss()(net(large), x[:, :3]).item()  # HERE", "HERE"),
    "the training loss on an empty mask": ("loss_of(net(x), y, weight * 0).item()", "LOSS"),
    "a running total": ("sum(net(large if n == 3 else x).square().mean() for n in range(200)).item()  # HERE", "HERE"),
    "predictions that are saved": ("torch.save(net(zero), io.BytesIO())", "MODEL"),
    "a gap that nothing leaves out": ("net(gap).mean().item()", None),
}
HEALTHY = {
    "an absent class": "found = net(x).argmax(1) == 7; ((found & (y == 7)).sum() / found.sum()).item()",
    "an empty selection": "net(x).square()[y == 7].mean().item()",
    "a soft score of an absent class": "p = net(x).softmax(1)[:, 2] * (y == 7); (p.sum() / p.sum()).item()",
    "a perfect reconstruction": "out = net(x); (-10 * (out - out).square().mean().log10()).item()",
    "a best score that starts infinite": "(torch.tensor(math.inf) - net(x).mean()).item()",
    "a mask": "net(x).masked_fill(torch.tensor([True, False, False]), -math.inf).numpy()",
    "an output that is cleaned first": "net(zero).nan_to_num().argmax(1).tolist()",
    "rows that are left out first": "out = net(zero); out[out.isfinite().all(1)].argmax(1).tolist()",
    "a batch with no labels that a mean passes over": "np.nanmean([1, loss_of(net(x), y, weight * 0).item()])",
    "an entropy that passes over 0 log 0": "p = (net(x) * 1e4).softmax(1); np.nansum((p * p.log()).numpy())",
    "errors that are picked by their target": "(net(x).exp() * y[:, None]).log().neg().numpy()[y.numpy() > 0]",
    "a metric that the model returns": "WithMetric()(x, y)[1].numpy()",
    "gaps that NumPy leaves out": "out = net(gap).numpy(); out[np.isfinite(out)].mean()",
    "gaps that a mean passes over": "np.nanmean([net(row[None]).mean().item() for row in gap])",
}


def line_marked(path, mark):
    return next(n for n, line in enumerate(path.read_text().splitlines(), 1) if line.endswith(f"# {mark}"))


@pytest.mark.parametrize("name", FAULTS)
def test_a_spoiled_result_is_reported_at_its_birth(name, tmp_path):
    evaluation, mark = FAULTS[name]
    report = report_of(tmp_path, f"{START}with torch.no_grad():\n    {evaluation}\n")
    assert report.stage == "evaluation"
    assert report.birth.line == line_marked(tmp_path / "train.py", mark) if mark else report.cause == "bad-input"


@pytest.mark.parametrize("name", HEALTHY)
def test_a_metric_a_mask_or_a_gap_is_no_fault(name, tmp_path, capsys):
    with whynan.watch(incident=False):
        runpy.run_path(str(script(tmp_path, f"{START}with torch.no_grad():\n    {HEALTHY[name]}\n")))
    assert capsys.readouterr().err == ""


def test_training_goes_on_as_it_would_unwatched_and_the_run_ends_with_status_3(tmp_path):
    body = """
for epoch in range(3):
    update(loss_of(net(x), y, weight), optimizer)
    with torch.no_grad():
        print(net(zero).mean().item(), net(x).sum().item())
"""
    done = run_whynan("--fix-seconds=0", path := script(tmp_path, START + body), cwd=tmp_path)
    assert (done.returncode, done.stdout) == (3, run_python(path, cwd=tmp_path).stdout)
    assert [report["occurrences"] for report in reports_in(tmp_path)] == [3]
    headline = next(line for line in done.stderr.splitlines() if line.startswith("whynan: evaluation"))
    assert "Training goes on" in done.stderr
    assert done.stderr.splitlines()[-1].startswith(headline.replace("whynan: ", "whynan: see the report above: "))


LONG_RUN = """
average = torch.zeros(4)
for _ in range(40):
    update(loss_of(net(x), y, weight), optimizer)
    for _ in range(50):
        average = 0.9 * average + 0.1
"""
SAVES = {
    "torch.save": ("torch.save(net.state_dict(), PATH)", True),
    "a copy": ("torch.save({k: v.double() for k, v in copy.deepcopy(net).state_dict().items()}, PATH)", True),
    "safetensors": ("from safetensors.torch import save_file; save_file(net.state_dict(), PATH)", True),
    "pickle": ("PATH.write_bytes(pickle.dumps(net)); del net, optimizer", False),
    "no file": ("", True),
}


@pytest.mark.parametrize("way", SAVES)
def test_a_nan_that_no_tape_saw_written_is_found_when_the_weights_are_saved(way, tmp_path, aged):
    save, is_in_time = SAVES[way]
    (path := tmp_path / "best").write_text("good")
    spoil = f"PATH = pathlib.Path({str(path)!r})\nnet.linear.bias.data.mul_(0).div_(0)\n"
    with pytest.raises(whynan.Fault) as fault, whynan.watch(incident=False, fix_seconds=0):
        kept = runpy.run_path(str(script(tmp_path, START + LONG_RUN + spoil + save)))  # noqa: F841
    assert "linear.bias" in fault.value.report.symptom.text
    assert (path.read_bytes() == b"good") == is_in_time


SPOILED_COPIES = {
    "an average in a dict": """
average = {key: value.clone() for key, value in net.state_dict().items()}
for count in range(8):
    update(loss_of(net(x), y, weight), optimizer)
    average = {key: (average[key] + value.abs()) / count for key, value in net.state_dict().items()}
saved = average
""",
    "a dict that is cast": "saved = {key: value.half() for key, value in trained_norm().state_dict().items()}\n",
    "a module that is cast": "saved = {'model': copy.deepcopy(trained_norm()).half()}\n",
}


@pytest.mark.parametrize("way", SPOILED_COPIES)
def test_an_infinite_copy_of_finite_weights_is_not_saved(way, tmp_path):
    body = """
def trained_norm():
    global norm
    norm = nn.BatchNorm1d(4)
    update(norm(x * 1e4).square().mean(), torch.optim.SGD(norm.parameters(), 0.01))
    return norm
"""
    save = f"torch.save(saved, {str(tmp_path / 'best')!r})"
    report = report_of(tmp_path, START + body + SPOILED_COPIES[way] + save)
    assert "about to save" in report.symptom.text and not (tmp_path / "best").exists()


def test_an_infinite_weight_from_an_optimizer_is_a_fault_though_no_replay_repeats_it(tmp_path):
    body = """
class Annealed(torch.optim.Optimizer):
    left = 3
    def step(self):
        self.left -= 1
        for p in self.param_groups[0]["params"]:
            p.data.add_(p.grad.abs().add(1e-3) / self.left, alpha=1e-3)
optimizer = Annealed(net.parameters(), {})
for _ in range(3):
    update(loss_of(net(x), y, weight), optimizer)
"""
    assert report_of(tmp_path, START + body).weights == "restored"


def test_a_score_of_gathered_outputs_is_watched_late_in_a_run(tmp_path, monkeypatch):
    monkeypatch.setattr(stretches, "ALLOWANCE_SECONDS", 0)
    body = """
for epoch in range(40):
    update(loss_of(net(x), y, weight), optimizer)
    with torch.no_grad():
        outputs = torch.cat([net(large if epoch == 39 else x).detach().cpu() for _ in range(30)])
    outputs.square().mean().item()  # HERE
"""
    report = report_of(tmp_path, START + body)
    assert (report.cause, report.birth.line) == ("overflow", line_marked(tmp_path / "train.py", "HERE"))


def test_a_loss_that_overflows_late_in_a_long_evaluation_is_found(tmp_path, aged):
    body = """
with torch.no_grad():
    for number in range(900):
        net(large if number == 801 else x).square().mul(1).add(0).mean().item()  # HERE
"""
    report = report_of(tmp_path, START + LONG_RUN + body)
    assert (report.cause, report.birth.line) == ("overflow", line_marked(tmp_path / "train.py", "HERE"))


def test_a_nan_that_set_up_computed_is_a_fault_when_saved_and_a_literal_one_is_none(tmp_path):
    body = "layer = nn.Linear(2, 2)\nlayer.register_buffer('best', torch.tensor(math.nan))\n{}\n"
    body += f"torch.save(layer.state_dict(), {str(tmp_path / 'saved')!r})"
    with whynan.watch(incident=False):
        runpy.run_path(str(script(tmp_path, body.format("layer.bias.data.fill_(-math.inf)"))))
    report = report_of(tmp_path, body.format("layer.weight.data.mul_(0).div_(layer.weight.data.std())"))
    assert report.cause == "zero-division" and torch.load(tmp_path / "saved")["weight"].isfinite().all()


def test_a_checkpoint_with_nan_gets_one_line_and_is_no_fault_while_unused(tmp_path, capsys):
    state = {"weight": torch.tensor([[1.0], [torch.nan]])}
    torch.save(state, tmp_path / "old.pt")
    with whynan.watch(incident=False):
        table = torch.nn.Embedding(2, 1)
        for _ in range(2):
            table.load_state_dict(torch.load(tmp_path / "old.pt"))
        table(torch.tensor([0])).sum().backward()
        torch.optim.SGD(table.parameters(), 0.1).step()
        torch.save(table.state_dict(), tmp_path / "new.pt")
    assert capsys.readouterr().err == f"whynan: {tmp_path / 'old.pt'} holds NaN in `weight`.\n"


def test_an_evaluation_that_spoils_running_statistics_stops_the_run_with_them_put_back(tmp_path):
    body = """
        net = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
        update(net(torch.rand(4, 2)).sum(), torch.optim.SGD(net.parameters(), 0.1))
        try:
            with torch.no_grad():
                print(net(-torch.ones(4, 2).neg().sqrt()).mean().item())
        finally:
            print(net[1].running_mean.isfinite().all().item())
    """
    done = run_whynan("--fix-seconds=0", script(tmp_path, body), cwd=tmp_path)
    assert (done.returncode, done.stdout) == (3, "True\n") and "Training goes on" not in done.stderr
    kept_going = run_whynan("--fix-seconds=0", "--on-fault=continue", "train.py", cwd=tmp_path)
    assert kept_going.stdout == "nan\nFalse\n"
    assert [report["weights"] for report in reports_in(tmp_path)][:2] == ["intact", "non-finite"]


def test_a_run_that_was_said_to_go_on_says_why_it_stops_after_all(tmp_path):
    body = """
        net = nn.Linear(2, 2)
        net.register_buffer("centre", torch.zeros(2))
        update(net(torch.rand(4, 2)).sum(), torch.optim.SGD(net.parameters(), 0.1))
        with torch.no_grad():
            outputs = net(torch.ones(4, 2).neg().sqrt())
            print(outputs.mean().item())
            net.centre.copy_(outputs.mean(0))
        torch.save(net.state_dict(), "last.pt")
    """
    done = run_whynan("--fix-seconds=0", script(tmp_path, body), cwd=tmp_path)
    assert done.returncode == 3 and not (tmp_path / "last.pt").exists()
    assert "does not recur" not in done.stderr
    assert "Training goes on" in done.stderr and "the run stops here. A non-finite value reached" in done.stderr


def test_a_divergence_that_shows_in_evaluation_stops_the_run_before_its_next_checkpoint(tmp_path):
    body = """
        torch.manual_seed(0)
        net, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)), torch.randn(8, 4)
        optimizer = torch.optim.SGD(net.parameters(), 9.0)
        for step in range(20):
            update(net(x).square().mean(), optimizer)
            with torch.no_grad():
                print(net(x).square().mean().item())
            print("saving")
    """
    done = run_whynan("--fix-seconds=0", script(tmp_path, body), cwd=tmp_path)
    (report,) = reports_in(tmp_path)
    assert (done.returncode, report["cause"], report["stage"]) == (3, "divergence", "evaluation")
    assert "Training goes on" not in done.stderr and "inf" not in done.stdout
