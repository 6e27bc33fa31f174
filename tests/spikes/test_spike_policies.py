"""When a jump counts as a spike, and what becomes of the run."""

import json
import runpy

import pytest
import torch
from harness import reports_in, run_whynan
from spiking import BAD_ITEM, RATE_JUMP, script_with, spike_in

import whynan

ROUGH = {
    "adversarial": """
        critic = nn.Sequential(nn.Linear(1, 16), nn.ReLU(), nn.Linear(16, 1))
        own, theirs = (torch.optim.Adam(each.parameters(), 5e-3, betas=(0.5, 0.9)) for each in (net, critic))
        for step in range(200):
            x, y = draw()
            fake, opt = net(x), theirs
            update(nn.functional.softplus(critic(fake.detach())).mean() + nn.functional.softplus(-critic(y)).mean())
            opt = own
            update(nn.functional.softplus(-critic(fake)).mean())
    """,
    "policy gradient": """
        opt = torch.optim.Adam(net.parameters(), 1e-2)
        for step in range(300):
            x, y = draw(4)
            policy = torch.distributions.Bernoulli(logits=net(x))
            action = policy.sample()
            update(-(policy.log_prob(action) * ((action > 0) == (y > 0))).mean())
    """,
    "single samples": """
        opt = torch.optim.Adam(net.parameters(), 2e-2)
        for step in range(500):
            x, y = draw(1)
            update(nn.functional.binary_cross_entropy_with_logits(net(x), (y > 0).float()))
    """,
    "hard samples after convergence": """
        opt = torch.optim.Adam(net.parameters(), 3e-2)
        for step in range(300):
            x, y = draw(8)
            x, wanted = x + 2 * y.sign() * law.T, (y > 0).float()
            wanted[0] = wanted[0] if step != 250 else 0.97 * wanted[0] + 0.015
            update(nn.functional.binary_cross_entropy_with_logits(net(x), wanted))
    """,
    "moving target": """
        opt, target = torch.optim.Adam(net.parameters(), 2e-2), build()
        for step in range(400):
            x, _ = draw(64)
            fit(x, 0.5 + 0.9 * target(x).detach())
            if step % 130 == 129:
                for old, new in zip(target.parameters(), net.parameters()):
                    old.data.copy_(new.data)
    """,
    "a penalty now and then": """
        opt = torch.optim.SGD(net.parameters(), 1e-5)
        for step in range(100):
            x, y = draw()
            loss = (net(x) - y).square().mean()
            if step % 48 == 47:
                loss = loss + 100 * net[0].weight.square().sum()
            update(loss)
    """,
    "a layer joins gently": """
        net[0].requires_grad_(False)
        opt = torch.optim.SGD(net.parameters(), 1e-7)
        for step in range(60):
            net[0].requires_grad_(step >= 40)
            x, y = draw(256)
            update((net[2](100 * net[0](x) - 99 * net[0](x).detach()) - y).square().mean())
    """,
    "weights reset for a new fold": """
        start, opt = copy.deepcopy(net.state_dict()), torch.optim.Adam(net.parameters(), 2e-2)
        for fold in range(2):
            net.load_state_dict(start)
            for step in range(150):
                fit(*draw(64))
    """,
}


def weights_after(path):
    return torch.cat([weight.detach().reshape(-1) for weight in runpy.run_path(str(path))["net"].parameters()])


@pytest.mark.slow
@pytest.mark.parametrize("name", ROUGH)
def test_rough_but_healthy_training_is_left_alone_to_the_bit(tmp_path, name):
    source = script_with(tmp_path, ROUGH[name]).read_text()
    for seed in range(3):
        (path := tmp_path / f"seed_{seed}.py").write_text(source.replace("manual_seed(0)", f"manual_seed({seed})"))
        with whynan.watch(spikes=True, incident=False):
            watched = weights_after(path)
        assert watched.equal(weights_after(path))


@pytest.mark.parametrize("options", [{}, {"spikes": True, "spike_factor": 1e9}])
def test_without_the_option_or_below_the_threshold_nothing_is_reported(tmp_path, options):
    with whynan.watch(out=tmp_path / "out", **options):
        weights_after(script_with(tmp_path, BAD_ITEM))
    assert not reports_in(tmp_path)


def test_a_lower_threshold_finds_a_smaller_jump(tmp_path):
    body = BAD_ITEM.replace("1000 if", "6 if").replace("1e-2", "1e-5").replace("700, 1100", "1100")
    report = spike_in(tmp_path, body, spike_factor=3, fix_seconds=60)
    assert (report.spike.factor, report.fixes[0].summary) == (3, "leave out item 1100")


def test_skip_drops_those_updates_and_lists_their_items(tmp_path):
    with whynan.watch(spikes=True, on_fault="skip", out=tmp_path / "out", fix_seconds=0):
        watched = weights_after(script_with(tmp_path, BAD_ITEM))
    (report,) = reports_in(tmp_path)
    assert (report["occurrences"], report["skipped_items"]) == (2, [700, 1100])
    without = BAD_ITEM.replace("    fit(x, y)", "    if y.abs().max() < 50:\n        fit(x, y)")
    assert watched.equal(weights_after(script_with(tmp_path, without)))


@pytest.mark.parametrize("policy", ["continue", "skip"])
def test_the_aftermath_of_a_bad_update_belongs_to_its_incident(tmp_path, policy):
    with whynan.watch(spikes=True, on_fault=policy, max_skips=2, out=tmp_path / "out", fix_seconds=0):
        weights_after(script_with(tmp_path, RATE_JUMP))
    assert [(report["cause"], report["occurrences"]) for report in reports_in(tmp_path)] == [("bad-update", 1)]


def test_all_ranks_skip_together_when_only_one_has_a_spike(tmp_path):
    body = """
        import torch.distributed as dist
        dist.init_process_group("gloo")
        net = nn.parallel.DistributedDataParallel(net)
        opt = torch.optim.SGD(net.parameters(), 1e-2)
        for step in range(40):
            x, y = draw()
            y[5] += 1e4 * (step == 30 and dist.get_rank() == 1)
            update((net(x) - y).abs().mean())
        open(f"weights-{dist.get_rank()}", "w").write(str([weight.tolist() for weight in net.parameters()]))
    """
    launcher = "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2", script_with(tmp_path, body)
    done = run_whynan("--spikes", "--on-fault", "skip", "--fix-seconds", "0", *launcher, cwd=tmp_path)
    (report,) = reports_in(tmp_path)
    assert done.returncode == 0 and "This update is skipped" in done.stderr
    assert (report["cause"], report["rank"], report["samples"][0]["position"]) == ("outlier-sample", 1, 5)
    assert (tmp_path / "weights-0").read_text() == (tmp_path / "weights-1").read_text()


def test_a_spike_replays_elsewhere_and_its_items_are_listed(tmp_path):
    path = script_with(tmp_path, BAD_ITEM)
    assert run_whynan("--spikes", path.name, cwd=tmp_path).returncode == 3
    assert json.loads(run_whynan("replay", "--json", cwd=tmp_path).stdout)["reproduced"]
    listed = run_whynan("fix", "--check", "--apply", cwd=tmp_path)
    assert listed.returncode == 1 and "\n  700\n  1100\n" in listed.stderr


@pytest.mark.parametrize(
    ("flags", "words"), [(["--spikes", "--light"], "needs the tape"), (["--spike-factor", "1"], "a number above 1")]
)
def test_wrong_usage_is_refused(tmp_path, flags, words):
    done = run_whynan(*flags, script_with(tmp_path, ""), cwd=tmp_path)
    assert done.returncode == 2 and words in done.stderr


@pytest.mark.usefixtures("aged")
def test_a_target_network_that_is_synchronised_late_in_a_long_run_is_no_spike(tmp_path):
    with whynan.watch(spikes=True, out=tmp_path / "out"):
        weights_after(script_with(tmp_path, ROUGH["moving target"]))
    assert not reports_in(tmp_path)


@pytest.mark.parametrize(
    "write", ["net[2].weight.data.mul_(300)", "net.load_state_dict({k: 300 * v for k, v in net.state_dict().items()})"]
)
def test_no_update_is_blamed_for_weights_that_the_script_wrote(tmp_path, write):
    body = f"""
        opt = torch.optim.Adam(net.parameters(), 1e-2)
        for step in range(80):
            fit(*draw(64))
            if step == 60:
                {write}
    """
    report = spike_in(tmp_path, body)
    assert (report.step, report.cause, report.onset, report.fixes) == (61, "unknown", None, ())
    assert "spike after write" in report.unseen_kinds and not report.spike.experiments
