"""A patch is judged as the text that it is, by the healthy steps; and where the mistake is upstream there is none."""

import textwrap

import pytest
import torch
from patching import LINEAR, healed_source, report_for

NET = "net = nn.Linear(3, 1)\nopt = t.optim.SGD(net.parameters(), 1e-3)\n"


def fixes_for(folder, body, start=NET):
    return report_for(folder, start + textwrap.dedent(body)).fixes


def test_an_edit_that_would_not_run_is_not_said_to_work(tmp_path):
    body = """
        def inverse_root(xp, v):
            return xp.rsqrt(v)
        update((net(t.ones(3)) * inverse_root(t, t.tensor([0.0, 1, 2]))).mean())
    """
    fixes = fixes_for(tmp_path, body)
    assert fixes and not any(fix.verified or fix.edits for fix in fixes)


def test_only_an_edit_whose_text_ran_works(tmp_path):
    fixes = fixes_for(tmp_path, 'with t.autocast("cpu", t.half):\n    update(net(x * 1e3).float().mean())', LINEAR)
    patches = [fix for fix in fixes if fix.edits]
    assert all(fix.helped and fix.outcome == "not tried" for fix in patches)
    assert [fix.summary for fix in patches] == ["bfloat16", "float32"]


@pytest.mark.parametrize("scale", [1.0, 1e-4, 1e-9])
@pytest.mark.parametrize("loss", ["(v * net.weight).pow(2).mean(1).sqrt()", "net(v / v.norm(dim=1, keepdim=True))"])
def test_a_guard_leaves_the_losses_of_healthy_batches_to_the_bit_at_any_scale(loss, scale, tmp_path, capsys):
    body = f"""
        for step in range(4):
            v = (t.rand(4, 3) + 1) * {scale} * (t.arange(4) + step != 6)[:, None]
            loss = {loss}.mean()
            print(loss.item())
            update(loss)
    """
    patches = [fix for fix in fixes_for(tmp_path, body) if fix.edits]
    before = capsys.readouterr().out.split()[:3]
    assert patches and all((fix.loss_change, fix.gradient_change) == (0, 0) for fix in patches)
    healed_source(tmp_path, patches[0])
    assert capsys.readouterr().out.split()[:3] == before


@pytest.mark.parametrize("sign", ["", "-"], ids=["the loss falls", "the loss rises"])
def test_a_guard_that_changes_a_healthy_batch_is_rejected(sign, tmp_path):
    body = f"""
        for size in (82.0, 82.0, 95.0):
            update(({sign}t.exp(t.full((3,), size) + net.bias) / 1e35).tanh().mean() + net.bias.sum())
    """
    (clamp,) = (fix for fix in fixes_for(tmp_path, body) if "clamp" in fix.summary)
    assert clamp.is_harmful and not clamp.edits and clamp.remark == "it changes healthy batches"


@pytest.mark.parametrize(("call", "value"), [("log", -0.5), ("sqrt", -0.01), ("acos", 1.2), ("log1p", -3)])
def test_an_operand_far_outside_its_domain_gets_its_figures_and_origin_and_no_guard(call, value, tmp_path):
    body = f"""
        for shift in (0, {value} - 0.5):
            v = t.full((2, 3), 0.5) + shift * t.eye(2, 3)
            update(net(v.{call}()).mean())
    """
    advice, *others = fixes_for(tmp_path, body)
    assert "train.py:14 on, and add no guard" in advice.summary
    assert advice.remark.startswith(f"it reaches {value}, which is outside") and "2 of 6 places" in advice.remark
    assert not any(fix.is_patch for fix in (advice, *others))


def test_an_operand_that_rounding_took_past_the_edge_is_guarded(tmp_path):
    body = """
        for v in (t.rand(3) / 2, t.tensor([0.1, 0.2, 1.0]).nextafter(t.tensor(2.0))):
            update(net(v.acos()).mean())
    """
    assert "v.clamp(-1 + 1e-7, 1 - 1e-7).acos()" in healed_source(tmp_path, fixes_for(tmp_path, body)[0])


DATA = """
    rows = t.rand(60, 3) + 1
    rows[{bad_rows}, 1] = {bad}
    for (v,) in DataLoader({dataset}, batch_size={size}):
        update(net(v / v[:, 1:2].abs()).mean())
"""


def on_data(folder, bad="0", bad_rows=(4, 31, 58), dataset="TensorDataset(rows)", size=6):
    return fixes_for(folder, DATA.format(bad=bad, bad_rows=list(bad_rows), dataset=dataset, size=size))


def test_no_guard_is_written_where_much_of_the_data_fails(tmp_path):
    advice, *others = on_data(tmp_path, bad_rows=range(8, 40))
    assert "add no guard" in advice.summary and advice.remark.startswith("32 of 60 items fail")
    assert not any(fix.is_patch for fix in others)
    assert on_data(tmp_path)[0].is_patch


def test_a_gap_that_some_windows_have_only_in_their_target_is_listed_too(tmp_path):
    body = """
        series = t.rand(104)
        series[50] = t.nan
        windows = series.unfold(0, 4, 1)
        for x, y in DataLoader(TensorDataset(windows[:, :3], windows[:, 3:]), 4, sampler=range(48, 100)):
            update(fn.mse_loss(net(x), y))
    """
    assert [fix.items for fix in fixes_for(tmp_path, body) if fix.items] == [("47", "48", "49", "50")]


# At the lower temperature the sum is 0 in float64 too, so no underflow can be shown.
@pytest.mark.parametrize(("temperature", "cause"), [(5e-3, "underflow"), (1e-6, "domain")])
def test_a_sum_that_underflows_beside_its_masked_diagonal_gets_no_guard(tmp_path, temperature, cause):
    body = f"""
        z = fn.normalize(t.eye(6) + 0.01 * net(t.ones(3)), dim=1)
        logits = z @ z.T / {temperature}
        logits = logits - logits.amax(1, keepdim=True).detach()
        weights = logits.exp() * (1 - t.eye(6))
        update(t.log(weights.sum(1)).mean())
    """
    report = report_for(tmp_path, NET + textwrap.dedent(body))
    assert report.cause == cause and not any(fix.is_patch for fix in report.fixes)


def test_many_ragged_items_are_to_be_padded_and_not_left_out(tmp_path):
    body = """
        for v in DataLoader([t.ones(5 if number % 4 == 3 else 4, 3) for number in range(32)], 3):
            update(net(v).mean())
    """
    assert fixes_for(tmp_path, body)[0].summary.startswith("pad or crop")


def test_leaving_out_one_item_is_not_advised_where_all_of_them_fail(tmp_path):
    body = """
        rows = t.rand(30, 3)
        rows[:, 1] = t.nan
        for (v,) in DataLoader(TensorDataset(rows), batch_size=1):
            update(net(v).mean())
    """
    (advice,) = [fix for fix in fixes_for(tmp_path, body) if fix.remark.startswith("30 of 30 items fail")]
    assert advice.summary.startswith("mend what the failing items have in common")


@pytest.mark.parametrize(
    "options",
    [
        {"bad": "t.nan"},
        {"size": 1},
        {"bad": "t.inf", "dataset": "t.utils.data.Subset(TensorDataset(rows), t.randperm(60).tolist())"},
    ],
)
def test_every_bad_item_is_listed_and_no_patch_leaves_it_out(options, tmp_path):
    (fix,) = (fix for fix in on_data(tmp_path, **options) if fix.summary.startswith("leave out"))
    assert (fix.summary, fix.items, fix.is_patch) == ("leave out items 4, 31, 58", ("4", "31", "58"), False)


@pytest.mark.parametrize("item", ["t.load(path)", "(t.tensor(table[path.name]), path.name)"], ids=["file", "string"])
def test_bad_items_are_listed_as_their_owner_knows_them(item, tmp_path):
    table = {f"scan-{number}.pt": [1.0, 2.0, "nan" if number in (3, 9) else 3.0] for number in range(12)}
    for name, values in table.items():
        torch.save(torch.tensor(list(map(float, values))), tmp_path / name)
    body = f"""
        import pathlib
        table = {{name: list(map(float, values)) for name, values in {table}.items()}}
        paths = sorted(pathlib.Path({str(tmp_path)!r}).glob("*.pt"), reverse=True)
        class Scans:
            def __len__(self): return len(paths)
            def __getitem__(self, index):
                path = paths[index]
                return {item}
        for batch in DataLoader(Scans(), 4):
            update(net(batch[0] if isinstance(batch, list) else batch).mean())
    """
    (names,) = (fix.items for fix in fixes_for(tmp_path, body) if fix.items)
    assert sorted(name.rpartition("/")[2] for name in names) == ["scan-3.pt", "scan-9.pt"]


def test_no_target_is_invented(tmp_path):
    body = """
        for counts in (t.tensor([3.0, 5.0]), t.tensor([0.0, 4.0])):
            update((net(t.ones(2, 3))[:, 0] - counts.log()).square().mean())
    """
    fixes = fixes_for(tmp_path, body)
    assert "invent a target" in fixes[0].remark and not any(fix.is_patch for fix in fixes)
    as_input = fixes_for(
        tmp_path, body.replace("t.ones(2, 3))[:, 0] - counts.log()", "counts.log()[:, None].expand(2, 3))")
    )
    assert as_input[0].is_patch


def test_no_trained_weight_is_invented(tmp_path):
    state = torch.nn.Linear(3, 1).state_dict()
    state["weight"][0, 0] = torch.nan
    torch.save(state, tmp_path / "last.pt")
    (fix,) = fixes_for(
        tmp_path, f"net.load_state_dict(t.load({str(tmp_path / 'last.pt')!r}))\nupdate(net(t.ones(3)).sum())"
    )
    assert fix.summary == "go back to a checkpoint from before `weight` went bad" and not fix.is_patch


def test_an_edit_of_a_line_that_builds_several_layers_is_judged_on_all(tmp_path):
    body = """
        class Norm(nn.Module):
            def __init__(self, eps):
                super().__init__()
                self.eps = eps
            def forward(self, v):
                return v / (v.square().sum(-1, keepdim=True) + self.eps)
        norms = nn.Sequential(*(Norm(0.0) for _ in range(2)))
        update(net(norms(t.zeros(2, 3))).mean())
    """
    (fix,) = (fix for fix in fixes_for(tmp_path, body) if fix.summary.startswith("Norm("))
    # With only the first layer changed, the second would fail.
    assert fix.helped and "Norm(1e-8)" in healed_source(tmp_path, fix)


def test_a_softmax_written_by_hand_gets_a_finite_mask_and_no_guards_that_pass_an_infinity_on(tmp_path):
    body = """
        for step in range(3):
            scores = (t.rand(4, 3) * net.weight).masked_fill(t.arange(3) + t.arange(4)[:, None] + step > 4, -t.inf)
            shifted = scores - scores.amax(1, keepdim=True)
            weights = shifted.exp()
            update((weights / weights.sum(1, keepdim=True))[:, 0].mean())
    """
    (patch,) = (fix for fix in fixes_for(tmp_path, body) if fix.is_patch)
    assert [edit.new.endswith("> 4, -1e4)") for edit in patch.edits] == [True]


def test_an_infinite_quotient_in_a_dataset_is_not_given_an_invented_value(tmp_path):
    body = """
        class Depths(t.utils.data.Dataset):
            def __len__(self):
                return 12
            def __getitem__(self, index):
                return t.ones(3), 8 / t.tensor([float(index != 9)])
        for inputs, disparity in t.utils.data.DataLoader(Depths(), 2):
            update((net(inputs) - disparity).square().mean())
    """
    fixes = fixes_for(tmp_path, body)
    assert "would invent data" in fixes[0].remark and not any(fix.is_patch for fix in fixes)


def test_no_patch_takes_the_optimizers_state_from_every_later_resume(tmp_path):
    body = """
        opt = t.optim.Adam(net.parameters(), 1e-2)
        update(net(t.ones(3)).exp().sum())
        saved = __import__("copy").deepcopy(opt.state_dict())
        saved["state"][0]["exp_avg_sq"].zero_()
        saved["state"][0]["exp_avg"].fill_(-1e3)
        opt.load_state_dict(saved)
        for size in (1e-9, 1):
            update(net(t.ones(3) * size).exp().sum())
    """
    fixes = fixes_for(tmp_path, body)
    assert "resume once without it" in fixes[0].summary
    assert not any("load_state_dict" in edit.old for fix in fixes for edit in fix.edits)


@pytest.mark.parametrize(
    "weights",
    [
        "len(y) / (3 * t.bincount(y, minlength=3).float())",
        "len(y) / counts",
        "1.0 / counts",
        "t.tensor(len(y) / np_counts).float()",
    ],
)
@pytest.mark.filterwarnings("ignore:divide by zero")
def test_a_class_with_no_samples_gets_no_weight_that_dwarfs_the_others(tmp_path, weights):
    body = f"""
        import numpy
        x, y = t.randn(200, 3), t.arange(200) % 2
        counts, np_counts = t.bincount(y, minlength=3), numpy.bincount(y, minlength=3)
        weights = {weights}
        net = nn.Linear(3, 3)
        opt = t.optim.SGD(net.parameters(), 0.1)
        update(fn.cross_entropy(net(x), y, weights, label_smoothing=0.1))
        assert weights[2] == 0 < weights[0]
    """
    (patch,) = (fix for fix in fixes_for(tmp_path, body, "") if fix.is_patch)
    healed_source(tmp_path, patch)


def test_no_epsilon_stands_for_a_fixed_divisor_that_later_data_may_not_match(tmp_path):
    body = """
        x = t.randn(8, 3) * t.tensor([1.0, 1, 0])
        mean, std = x.mean(0), x.std(0)
        update(net((t.randn(4, 3) * t.tensor([1.0, 1, 0]) - mean) / std).mean())
    """
    (patch,) = (fix for fix in fixes_for(tmp_path, body) if fix.is_patch)
    assert patch.verified and "masked_fill(std == 0, 1)" in patch.summary


def test_a_divisor_of_pythons_is_traced_by_its_source_and_gets_no_method_of_a_tensor(tmp_path):
    body = """
        for epoch in range(3):
            temperature = 1 - epoch / 2
            update((net(t.ones(2, 3)) / temperature).mean())
    """
    report = report_for(tmp_path, NET + textwrap.dedent(body))
    assert [stop.source.strip() for stop in report.trail] == ["temperature = 1 - epoch / 2"]
    assert not any(fix.diff and "temperature." in fix.diff for fix in report.fixes)


def test_a_last_batch_of_one_item_is_dropped_and_its_item_is_not_blamed(tmp_path):
    body = """
        for x in DataLoader(t.randn(9, 3), batch_size=4):
            update(net(x).std())
    """
    with pytest.warns(UserWarning, match="degrees of freedom"):
        report = report_for(tmp_path, NET + textwrap.dedent(body))
    assert not report.samples and not any("bias" in stop.seen for stop in report.trail)
    assert "batch_size=4, drop_last=True)" in healed_source(tmp_path, report.fixes[0])


@pytest.mark.parametrize(("mask", "has_patch"), [("ids != 0", False), ("ids * t.arange(4)[:, None] == 0", True)])
def test_a_mask_that_hides_every_sample_gets_no_guard(tmp_path, mask, has_patch):
    body = f"""
        ids = t.arange(1, 21).reshape(4, 5)
        scores = net(t.randn(4, 5, 3)).squeeze(2)
        update(scores.masked_fill({mask}, float("-inf")).softmax(1)[:, 0].mean())
    """
    fixes = fixes_for(tmp_path, body)
    assert any(fix.is_patch for fix in fixes) == has_patch
    assert ("wrong way round" in fixes[0].remark) != has_patch


def test_a_wider_dtype_is_tried_on_the_weights_that_the_run_drew(tmp_path):
    """In float64 an initialisation draws other numbers, and the first step would then select something."""
    torch.manual_seed(0)
    first = torch.nn.Linear(3, 1).weight[0, 0].item()
    body = f"update(net(t.ones(3)).sum() + net.weight[(net.weight - {first}).abs() > 1e-4][2:].mean())"
    (wide,) = (fix for fix in fixes_for(tmp_path, body) if fix.summary == "float64")
    assert wide.outcome == "no help"


def test_a_negative_power_of_a_count_gets_no_epsilon(tmp_path):
    """It would scale that node's edges by 10,000."""
    body = """
        degree = t.tensor([[1.0, 1, 0], [0, 0, 0], [1, 1, 1]]).sum(1)
        update((net(t.ones(3, 3)) * degree.pow(-0.5)[:, None]).mean())
    """
    patches = [fix for fix in fixes_for(tmp_path, body) if fix.is_patch]
    assert "degree.clamp(min=1).pow(-0.5)" in patches[0].summary
    assert not any("e-" in fix.summary for fix in patches)


def test_the_floor_under_a_density_lies_below_any_healthy_one(tmp_path):
    body = """
        distance = net(t.ones(4, 3)).square() + t.tensor([[1.0], [2.0], [3.0], [200.0]])
        update(-(0.5 * (-distance).exp() + 0.5 * (-2 * distance).exp()).log().mean())
    """
    guards = [fix.summary for fix in fixes_for(tmp_path, body) if "clamp" in fix.summary]
    assert guards and all("clamp(min=1e-37)" in summary for summary in guards)
