"""Each kind of spike gets its own verdict, at its own line, from experiments whose figures are true."""

import pytest
import torch
from spiking import BAD_ITEM, RATE_JUMP, script_with, spike_in

import whynan
from scripts import screen_of
from whynan.report import markdown, page

BAD_UPDATES = {
    "schedule": (RATE_JUMP, 120),
    "lost state": (
        """
        opt = torch.optim.Adam(net.parameters(), 5e-2)
        for step in range(150):
            fit(*draw(256))
        saved, net = net.state_dict(), build()
        opt = torch.optim.Adam(net.parameters(), 5e-2)
        net.load_state_dict(saved)  # HERE
        for step in range(5):
            fit(*draw(256))
        """,
        150,
    ),
    "new optimizer": (
        """
        opt = torch.optim.Adam(net.parameters(), 5e-2)
        for step in range(150):
            fit(*draw(256))
        opt = torch.optim.Adam(net.parameters(), 5e-2)  # HERE
        for step in range(5):
            fit(*draw(256))
        """,
        150,
    ),
    "unfrozen": (
        """
        net[0].requires_grad_(False)
        opt = torch.optim.Adam([{"params": net[2].parameters()}, {"params": net[0].parameters(), "lr": 1.0}], 5e-2)
        for step in range(160):
            if step == 150:
                net[0].requires_grad_(True)  # HERE
            fit(*draw(256))
        """,
        150,
    ),
    "second moment": (
        """
        table = nn.Embedding(3000, 8)
        nn.init.zeros_(table.weight)
        opt = torch.optim.Adam(table.parameters(), 2e-2, betas=(0.0, 0.995))  # HERE
        for step in range(700):
            rows = torch.arange(16) % (1 if step < 600 else 2) * 1501
            update((table(rows) - 0.01 * torch.randn(16, 8)).square().sum())
        """,
        600,
    ),
}


@pytest.mark.parametrize("reason", BAD_UPDATES)
def test_a_bad_update_is_named_with_its_reason_and_its_line(tmp_path, reason):
    body, step = BAD_UPDATES[reason]
    report = spike_in(tmp_path, body)
    assert (report.cause, report.phase, report.step, report.symptom.step) == ("bad-update", "optimizer", step, step + 1)
    assert report.onset.reason == reason and "# HERE" in report.birth.source
    assert report.weights == "diverged" and not report.samples
    assert "The weights are to blame" in report.spike.experiments[0]


def test_of_two_optimizers_the_one_that_did_the_damage_is_blamed_and_patched(tmp_path):
    body = """
        opt = torch.optim.SGD(net[0].parameters(), 1e-2)
        rare = torch.optim.SGD(net[2].parameters(), 5.0)
        for step in range(50):
            fit(*draw(64))
            if step == 40:
                rare.step()  # HERE
    """
    report = spike_in(tmp_path, body, fix_seconds=10)
    assert (report.cause, report.iteration, report.onset.iteration) == ("bad-update", 40, 40)
    assert "# HERE" in report.birth.source and report.fixes[0].summary == "a lower learning rate, `0.5` for `5.0`"


def test_a_spike_that_takes_a_few_updates_to_rise_is_found(tmp_path):
    body = """
        net = nn.Linear(6, 1)
        opt = torch.optim.SGD(net.parameters(), 0.1)
        for step in range(106):
            opt.param_groups[0]["lr"] = 2.0 if step >= 100 else 0.1  # HERE
            fit(*draw(256))
    """
    report = spike_in(tmp_path, body)
    losses = [reading.loss for reading in report.history]
    assert losses[-1] < 20 * losses[-2] and (report.cause, report.onset.reason) == ("bad-update", "schedule")


def test_the_move_that_is_reported_is_the_one_that_was_made(tmp_path):
    torch.manual_seed(0)
    weight, x, moves = torch.nn.Parameter(torch.full((8,), 2.0)), torch.randn(64, 8), []
    optimizer = torch.optim.SGD([weight], 0.01)
    with pytest.raises(whynan.Fault) as fault, whynan.watch(spikes=True, incident=False, fix_seconds=0):
        for step in range(60):
            optimizer.param_groups[0]["lr"] = 50.0 if step == 40 else 0.01
            before = weight.detach().clone()
            optimizer.zero_grad()
            (x @ weight).square().mean().backward()
            optimizer.step()
            moves.append((float((weight.detach() - before).abs().max()), float(before.abs().max())))
    onset = fault.value.report.onset
    assert (onset.step, onset.learning_rate) == (40, 50.0)
    assert (onset.moves[0].change, onset.moves[0].weight) == pytest.approx(moves[40])


def test_a_resume_in_a_new_process_is_found_without_a_history(tmp_path):
    trained = "opt = torch.optim.Adam(net.parameters(), 5e-2)\nfor step in range(150):\n    fit(*draw(256))\n"
    path = repr(str(tmp_path / "last.pt"))
    exec(script_with(tmp_path, f"{trained}torch.save(net.state_dict(), {path})").read_text(), {})
    report = spike_in(tmp_path, f"net.load_state_dict(torch.load({path}))  # HERE\n{trained}")
    assert (report.cause, report.step, report.onset.reason) == ("bad-update", 0, "lost state")
    assert "# HERE" in report.birth.source


def test_an_outlier_is_named_with_its_field_its_line_and_all_items_like_it(tmp_path):
    report = spike_in(tmp_path, BAD_ITEM, fix_seconds=60)
    assert (report.cause, report.step, report.weights) == ("outlier-sample", 43, "intact")
    assert [(sample.position, sample.dataset_index) for sample in report.samples] == [(12, 700)]
    assert "# HERE" in report.birth.source and report.detail.startswith("`price` reaches")
    assert report.fixes[0].helped and report.fixes[0].summary == "leave out items 700, 1100"
    shares = {share.name: share.share for share in report.spike.sample_shares}
    assert shares.pop("12") > 0.99 and len(shares) == 15 and max(map(abs, shares.values())) < 0.01
    assert sum(share.share for share in report.spike.module_shares) == pytest.approx(1)
    assert "Sample 12" in page.render(report) and "spike at step 43" in page.render(report)
    assert "The last update is not to blame" in markdown.render(report)


WAYS_TO_TRAIN = {
    "clipped": "opt.zero_grad(); loss(x, y).backward(); nn.utils.clip_grad_norm_(net.parameters(), 0.1); opt.step()",
    "accumulated": "opt.zero_grad(); loss(*draw()).backward(); loss(x, y).backward(); opt.step()",
    "scaled": "opt.zero_grad(); scaler.scale(loss(x, y)).backward(); scaler.step(opt); scaler.update()",
    "closure": "opt.zero_grad(); opt.step(lambda: loss(x, y).backward())",
    "by hand": "net.zero_grad(); loss(x, y).backward(); [p.data.sub_(0.02 * p.grad) for p in net.parameters()]",
}


@pytest.mark.parametrize("way", WAYS_TO_TRAIN)
def test_two_outliers_that_the_script_makes_itself_are_found_however_it_trains(tmp_path, way):
    body = f"""
        opt, scaler = torch.optim.SGD(net.parameters(), 0.02), torch.amp.GradScaler("cpu", init_scale=256.0)
        def loss(x, y):
            return (net(x) - y).square().mean()
        for step in range(60):
            x, y = draw()
            y = y + torch.tensor([[500.0 if step == 50 and row in (3, 9) else 0.0] for row in range(16)])  # HERE
            {WAYS_TO_TRAIN[way]}
    """
    report = spike_in(tmp_path, body)
    assert (report.cause, report.step) == ("outlier-sample", 50) and "# HERE" in report.birth.source
    assert [sample.position for sample in report.samples] == [3, 9]
    assert report.spike.value == pytest.approx(2 * 500**2 / 16, rel=0.05)


AMPLIFIERS = {
    "div": ("forward", "scale = torch.rand(16, 1) + 1; scale[4] *= tiny", "((net(x) - y) / scale).square().mean()"),
    "sqrt": (
        "backward",
        "gap = torch.rand(16, 1) + 1; gap[4] *= tiny**2",
        "(net(x) - net(x).detach() + gap).sqrt().mean()",
    ),
}


@pytest.mark.parametrize("name", AMPLIFIERS)
def test_an_amplifier_is_named_with_its_pass_and_its_sample(tmp_path, name):
    phase, plant, loss = AMPLIFIERS[name]
    body = f"""
        opt = torch.optim.SGD(net.parameters(), 1e-4)
        for step in range(60):
            (x, y), tiny = draw(), 1e-4 if step == 50 else 1.0
            {plant}
            update({loss})  # HERE
    """
    report = spike_in(tmp_path, body, fix_seconds=60)
    assert (report.cause, report.phase, report.step) == ("near-singularity", phase, 50)
    assert "# HERE" in report.birth.source and f"`{name}` amplified" in report.summary
    assert [sample.position for sample in report.samples] == [4]
    assert report.fixes[0].verified and ".clamp(min=" in report.fixes[0].summary


def test_a_spike_that_no_experiment_explains_is_called_unknown(tmp_path):
    body = """
        opt = torch.optim.SGD(net.parameters(), 1e-2)
        for step in range(60):
            x, y = draw()
            update((net(x) - y).square().mean() * (1000 if step == 50 else 1))
    """
    report = spike_in(tmp_path, body)
    assert (report.cause, report.step, report.samples) == ("unknown", 50, ())
    assert "step 50 spiked: the cause was not found" in screen_of(report)
