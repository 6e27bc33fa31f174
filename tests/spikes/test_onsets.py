"""A NaN that ends a divergence is reported by where that began, with no option."""

import pytest
import torch
from harness import diagnose, diagnose_script, reports_in, run_whynan
from spiking import script_with

from scripts import screen_of

GRADUAL = """
net = nn.Linear(6, 1)
opt = torch.optim.SGD(net.parameters(), 1.3)
steps = torch.optim.lr_scheduler.LambdaLR(opt, lambda step: 1.0 if step >= 30 else 0.1)  # HERE
for step in range(300):
    fit(*draw(256))
    steps.step()
"""
AT_ONCE = """
net = nn.Sequential(nn.Linear(6, 32), nn.ReLU(), nn.Linear(32, 1))
opt = torch.optim.SGD(net.parameters(), 1e3)  # HERE
for step in range(20):
    fit(*draw())
"""


def test_growth_is_reported_from_its_first_step_with_the_line_of_the_rate(tmp_path):
    report = diagnose_script(script_with(tmp_path, GRADUAL))
    onset, screen = report.onset, screen_of(report)
    assert (report.cause, report.weights, onset.reason, onset.learning_rate) == (
        "divergence",
        "diverged",
        "schedule",
        1.3,
    )
    assert 30 <= onset.step <= 32 < report.step and "# HERE" in onset.place.source
    assert f"training diverged from step {onset.step}, when the learning rate rose to 1.3" in screen
    assert (
        screen.index("Where it began") < screen.index("Where it ended") and "finite, but training has spoiled" in screen
    )
    assert {move.parameter for move in onset.moves} == {"weight", "bias"}


def test_one_oversized_update_is_reported_with_its_move(tmp_path):
    report = diagnose_script(script_with(tmp_path, AT_ONCE), fix_seconds=30)
    assert report.summary == "the update at step 0 was too large, at a learning rate of 1,000"
    assert report.onset.moves[0].change > 100 * report.onset.moves[0].weight and "# HERE" in report.onset.place.source
    patches = [fix.summary.split()[0] for fix in report.fixes if fix.edits and fix.outcome == "not tried"]
    assert patches == ["a", "a", "warm", "clip"]


WITH_A_TARGET = """
import copy
TAU = {tau}
net = nn.Linear(6, 1)
target = copy.deepcopy(net)
opt = torch.optim.{optimizer}
for step in range(300):
    x, y = draw()
    with torch.no_grad():
        y = y + 0.5 * target(x)
    fit(x, y)
    for slow, fast in zip(target.parameters(), net.parameters()):
        slow.data.copy_((1 - TAU) * slow.data + TAU * fast.data)  # HERE
"""


def test_a_target_network_that_grows_by_itself_is_blamed_and_not_the_rate(tmp_path):
    script = script_with(tmp_path, WITH_A_TARGET.format(tau=5, optimizer="Adam(net.parameters(), 1e-3)"))
    report = diagnose_script(script, fix_seconds=30)
    screen = screen_of(report)
    assert report.onset.reason == "untrained weight" and "# HERE" in report.onset.place.source
    assert "TAU" in screen and "learning rate" not in screen and not any(fix.is_patch for fix in report.fixes)


@pytest.mark.usefixtures("aged")
def test_the_rate_is_not_blamed_for_a_target_network_that_grows_in_untaped_code(tmp_path):
    body = WITH_A_TARGET.format(tau=0.01, optimizer="Adam(net.parameters(), 1e-3)")
    body = body.replace("    x, y = draw()", "    x, y = draw()\n    TAU = 5 if step > 200 else TAU")
    report = diagnose_script(script_with(tmp_path, body), fix_seconds=30)
    assert "untaped" in report.unseen_kinds and not any(fix.is_patch for fix in report.fixes)
    assert (report.cause, report.onset, report.samples) == ("overflow", None, ())
    assert "target(x)" in report.trail[-1].source


GROWING = {
    "a target": "fit(x, y * factor)",
    "an input": "fit(x * factor, y)",
    "a term's weight": "update(((net(x) - y).square() * torch.tensor(factor) * factor).mean())",
}


@pytest.mark.parametrize("name", GROWING)
def test_the_rate_is_not_blamed_when_something_else_grows(tmp_path, name):
    body = f"""
        net = nn.Linear(6, 1)
        opt, factor = torch.optim.Adam(net.parameters(), 1e-3), 1.0
        for step in range(200):
            x, y = draw()
            factor *= 5 if step > 40 else 1
            {GROWING[name]}
    """
    report = diagnose_script(script_with(tmp_path, body), fix_seconds=30)
    assert (report.cause, report.onset, report.samples) == ("overflow", None, ())
    assert "learning rate" not in report.summary and not any(fix.is_patch for fix in report.fixes)


WITH_A_HIDDEN_STATE = """
torch.manual_seed(0)
rnn, head = nn.RNN(4, 32, nonlinearity="relu"), nn.Linear(32, 1)
opt, hidden = torch.optim.Adam([*rnn.parameters(), *head.parameters()], {rate}), torch.zeros(1, 8, 32)
for step in range(50):
    x = torch.randn(5, 8, 4)
    print(hidden.max().item())
    outputs, hidden = rnn(x, hidden.detach())
    update((head(outputs) - 5 * x.cumsum(0)[..., :1] - 3).square().mean())
"""


@pytest.mark.parametrize("rate", [1.0, 0.5])
def test_a_hidden_state_that_large_updates_made_huge_is_still_their_doing(tmp_path, rate):
    report = diagnose_script(script_with(tmp_path, WITH_A_HIDDEN_STATE.format(rate=rate)))
    assert (report.cause, report.onset.reason, report.onset.step) == ("divergence", "rate", 0)


def test_a_hidden_state_is_shown_and_tried_as_the_failing_step_got_it(tmp_path, capsys):
    """Its earlier steps cannot be replayed as they were, since the weights have changed."""
    script = script_with(tmp_path, WITH_A_HIDDEN_STATE.format(rate=1.0))
    report = diagnose_script(script, fix_seconds=30)
    largest = float(capsys.readouterr().out.split()[-1])
    assert report.batch.fields[1].finite_range == (0, largest)
    passed = [stop.source.strip() for stop in report.trail if "reaches" in stop.seen]
    assert passed and all(source.startswith(("outputs, hidden =", "update((head")) for source in passed)
    (wide,) = (fix for fix in report.fixes if fix.summary == "float64")
    assert wide.remark.startswith("finite, but")


def test_a_target_network_that_follows_diverging_weights_is_not_blamed(tmp_path):
    script = script_with(tmp_path, WITH_A_TARGET.format(tau=1, optimizer="SGD(net.parameters(), 5)"))
    assert diagnose_script(script).onset.reason == "rate"


def test_a_fault_of_the_data_has_no_onset(tmp_path):
    body = """
        opt = torch.optim.SGD(net.parameters(), 1e-2)
        for step in range(9):
            x, y = draw()
            fit(x / (step < 8), y)
    """
    report = diagnose_script(script_with(tmp_path, body))
    assert (report.cause, report.onset, report.weights) == ("zero-division", None, "intact")


@pytest.mark.parametrize(("body", "steps"), [(GRADUAL, range(30, 36)), (AT_ONCE, [0])])
def test_a_rerun_stops_at_the_onset_and_diagnoses_that(tmp_path, body, steps):
    assert run_whynan("--fix-seconds", "0", script_with(tmp_path, body), cwd=tmp_path).returncode == 3
    assert run_whynan("rerun", "--out", "again", cwd=tmp_path).returncode == 3
    (report,) = reports_in(tmp_path / "again")
    assert (
        report["cause"] == "bad-update" and report["step"] in steps and "# HERE" in report["onset"]["place"]["source"]
    )


def clip_with_accelerate(weights):
    from accelerate import Accelerator

    Accelerator(cpu=True).clip_grad_norm_(weights, 0.01)


@pytest.mark.parametrize(
    "clip",
    [
        lambda weights: torch.nn.utils.clip_grad_norm_(weights, 0.01),
        lambda weights: torch.nn.utils.clip_grad_value_(weights, 0.01),
        clip_with_accelerate,
    ],
)
def test_the_history_has_the_norm_before_clipping(clip):
    weight = torch.nn.Parameter(torch.ones(4))
    optimizer = torch.optim.SGD([weight], 0.1)

    def train():
        for divisor in (0.5, 0.25, 0.0):
            optimizer.zero_grad()
            (weight / divisor).sum().backward()
            clip([weight])
            optimizer.step()

    assert [reading.grad_norm for reading in diagnose(train).history[:2]] == pytest.approx([4.0, 8.0])


def test_a_loss_that_creeps_up_after_the_schedule_raised_the_rate_is_dated_from_that(tmp_path):
    body = """
        torch.manual_seed(6)
        users, films = torch.randn(50, 3), torch.randn(40, 3)
        net = nn.ModuleList([nn.Embedding(50, 6), nn.Embedding(40, 6)])
        opt = torch.optim.SGD(net.parameters(), 0.2, momentum=0.9)
        steps = torch.optim.lr_scheduler.StepLR(opt, 80, gamma=10)
        for step in range(160):
            user, film = torch.randint(50, (100,)), torch.randint(40, (100,))
            rating = (users[user] * films[film]).sum(1)
            update(((net[0](user) * net[1](film)).sum(1) - rating).square().mean())
            steps.step()
    """
    report = diagnose_script(script_with(tmp_path, body), fix_seconds=30)
    assert (report.onset.step, report.onset.reason) == (80, "schedule")
    assert "gamma=0.1" in report.fixes[0].diff


def test_a_loss_that_happens_to_rise_just_before_the_rate_does_not_date_the_onset(tmp_path):
    body = """
        net = nn.Linear(6, 1)
        opt = torch.optim.SGD(net.parameters(), 0.2)
        steps = torch.optim.lr_scheduler.MultiStepLR(opt, [40], gamma=10)
        for step in range(200):
            x, y = torch.randn(32, 6), torch.randn(32, 1)
            loss = (net(x) - y).square().mean()
            update(loss - loss.detach() + {39: 0.3, 40: 1.0}.get(step, loss.item()))
            steps.step()
    """
    report = diagnose_script(script_with(tmp_path, body), fix_seconds=30)
    assert (report.onset.step, report.onset.reason) == (40, "schedule")


def test_a_weight_decay_that_makes_the_weights_grow_is_named_and_no_state_of_them_is_called_good(tmp_path):
    body = """
        net = nn.Sequential(nn.Linear(6, 32), nn.ReLU(), nn.Linear(32, 1))
        opt = torch.optim.AdamW(net.parameters(), 0.005)
        for step in range(60):
            opt.param_groups[0]["weight_decay"] = 5e3 if step >= 30 else 1e-4  # HERE
            fit(*draw())
    """
    report = diagnose_script(script_with(tmp_path, body), fix_seconds=30)
    assert (report.onset.reason, report.weights) == ("weight decay", "diverged")
    assert "# HERE" in report.onset.place.source and "multiplied the weights by -24" in screen_of(report)
    assert report.fixes[0].summary.startswith("lower the weight decay of 5,000")
    assert not any(fix.is_patch for fix in report.fixes)


@pytest.mark.parametrize(
    "optimizers",
    [
        "[SGD(body.parameters(), 0.001), SGD(head.parameters(), 2.0)]",
        "[SGD([{'params': body.parameters()}, {'params': head.parameters(), 'lr': 2.0}], 0.001)]",
    ],
    ids=["optimizer", "group"],
)
def test_a_gradual_divergence_is_laid_to_the_rate_of_the_part_that_moved_most(optimizers, tmp_path):
    body = f"""
        from torch.optim import SGD
        body, head = nn.Sequential(nn.Linear(6, 6), nn.LayerNorm(6, elementwise_affine=False)), nn.Linear(6, 1)
        optimizers = {optimizers}
        ramps = [torch.optim.lr_scheduler.LambdaLR(each, lambda step: min(step + 1, 100) / 100) for each in optimizers]
        for step in range(400):
            x, y = draw(256)
            body.zero_grad(), head.zero_grad()
            (head(body(x)) - y).square().mean().backward()
            for each in (*optimizers, *ramps):
                each.step()
    """
    onset = diagnose_script(script_with(tmp_path, body)).onset
    assert onset.learning_rate == pytest.approx(2.0 * min(onset.iteration + 1, 100) / 100)
    assert onset.reason == "rate"


def test_a_loss_with_a_sign_that_starts_near_zero_has_not_diverged():
    def train():
        weight = torch.nn.Parameter(torch.tensor(1e-5))
        optimizer = torch.optim.SGD([weight], 0.1)
        for divisor in (1.0, 1.0, 0.0):
            optimizer.zero_grad()
            (weight / torch.tensor(divisor)).backward()
            optimizer.step()

    report = diagnose(train)
    assert (report.cause, report.onset, report.weights) == ("zero-division", None, "intact")
