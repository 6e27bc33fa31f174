"""Each fix is an edit in the script's own names, and the script trains once it is made."""

import html
import re
import textwrap

import pytest
from patching import LINEAR, healed_source, report_for

from scripts import screen_of
from whynan.report import page
from whynan.source.patch import Patch

STABLE = {
    "an earlier line": (
        "z = net(x)\np = fn.softmax(z, dim=1)\nupdate(-t.log(p).mean())",
        "z = net(x)\nupdate(-z.log_softmax(dim=1).mean())",
    ),
    "probabilities that are needed later": (
        "p = net(x).softmax(1)\nupdate(-p[range(6), y].log().mean())\np.argmax(1)",
        "p_input = net(x)\np = p_input.softmax(1)\nupdate(-p_input.log_softmax(1)[range(6), y].mean())\np.argmax(1)",
    ),
    "a name that is bound again": (
        "z = net(x)\nz = t.sigmoid(z)\nupdate(-z.log().mean())",
        "z_input = z\nz = t.sigmoid(z_input)\nupdate(-fn.logsigmoid(z_input).mean())",
    ),
    "both halves of a cross-entropy": (
        "z = net(x)\np = z.sigmoid()\nupdate(-(t.log(p) + t.log(1 - p)).mean())",
        "update(-(fn.logsigmoid(z) + fn.logsigmoid(-z)).mean())",
    ),
    "a sum of exponentials": ("e = net(x).exp()\ntotal = e.sum(1)\nupdate(total.log().mean())", "e_input.logsumexp(1)"),
    "a determinant": (
        "m = net.weight.sum() * 1e-10 * t.eye(3)\nd = t.det(m @ m)\nupdate(d.log() * 0)",
        "t.linalg.slogdet(d_input).logabsdet",
    ),
    "a deviation from its log-variance": (
        "var = (net(x) / 20).clamp(max=9).sub(99).exp()\nupdate(var.sqrt().mean())",
        "update((var_input / 2).exp().mean())",
    ),
    "a variable that is deleted afterwards": (
        "z = net(x)\np = z.softmax(1)\nloss = -p.log().mean()\ndel p\nupdate(loss)",
        "p = z.softmax(1)\nloss = -z.log_softmax(1).mean()\ndel p",
    ),
    "a call around the birth": ("update(t.tanh(t.log1p(t.exp(net(x)))).mean())", "t.tanh(fn.softplus(net(x)))"),
}


@pytest.mark.parametrize("name", STABLE)
def test_the_stable_form_comes_first_even_across_lines(name, tmp_path):
    body, expected = STABLE[name]
    fix = report_for(tmp_path, LINEAR + body).fixes[0]
    assert (fix.verified, fix.effect) == (True, "cures")
    assert expected in healed_source(tmp_path, fix)


def test_no_stable_form_is_offered_for_a_variable_that_was_written_to(tmp_path):
    body = "p = net(x).detach().softmax(1)\np[0] = 0\nupdate(p.log().mean() * net.bias.sum())"
    assert not any("log_softmax" in fix.summary for fix in report_for(tmp_path, LINEAR + body).fixes)


def test_guards_are_combined_and_a_fix_that_only_moves_the_birth_says_where_to(tmp_path):
    body = """
        x[2], other = 0, t.zeros(3)
        for v in DataLoader(x, batch_size=6):
            scaled = net(v / v.norm(dim=1, keepdim=True))
            update((scaled * (other / other.sum())).mean())
    """
    report = report_for(tmp_path, LINEAR + textwrap.dedent(body))
    (left_out,) = (fix for fix in report.fixes if fix.summary.startswith("leave out"))
    assert (left_out.outcome, left_out.next_birth.expression) == ("no help", "other / other.sum()")
    assert len([edit for edit in report.fixes[0].edits if edit.old]) == 2
    healed_source(tmp_path, report.fixes[0])


def test_a_guard_on_a_steep_power_adds_no_huge_gradient(tmp_path):
    body = """
        for power in (0.0, 0.0, 1.0):
            gap = (net.bias - net.bias.detach() + 1 - power).abs() + (net.bias - net.bias.detach())
            update((gap ** 0.01).sum())
    """
    fixes = report_for(tmp_path, LINEAR + textwrap.dedent(body)).fixes
    assert fixes[0].verified and "clamp" in fixes[0].summary and fixes[0].gradient_change == 0


FIRST_STEP = LINEAR + "v = t.rand(6, 3) + 1\n{zeros}\nupdate((net(v).abs() / v.sum(1, keepdim=True)).mean())"


@pytest.mark.parametrize("zeros", ["v[2] = 0", "v[2, :] *= 0", "v[1:3] = 0", "v[[0, 3]] = 0", "v[1].zero_()"])
def test_leaving_out_a_sample_is_not_called_no_help_when_the_next_one_takes_its_place(zeros, tmp_path):
    report = report_for(tmp_path, FIRST_STEP.format(zeros=zeros))
    assert report.samples
    assert "no help" not in [fix.outcome for fix in report.fixes if fix.summary.startswith("leave out")]


def test_leaving_out_a_sample_reaches_the_batch_under_another_class(tmp_path):
    body = """
        class Typed(t.Tensor):
            pass
        x[2] = float("nan")
        for v in DataLoader(x, batch_size=6):
            count = v.new_ones(()) * len(v)
            update(net(v.as_subclass(Typed).as_subclass(t.Tensor)).mean() / count)
    """
    report = report_for(tmp_path, LINEAR + textwrap.dedent(body))
    (left_out,) = (fix for fix in report.fixes if fix.summary.startswith("leave out"))
    assert (left_out.summary, left_out.helped) == ("leave out item 2", True)


def test_an_item_that_looks_up_a_spoiled_weight_is_not_to_be_left_out(tmp_path):
    body = """
        net = nn.Embedding(12, 3).requires_grad_(False)
        head = nn.Linear(3, 1)
        opt = t.optim.SGD(head.parameters(), 0.1)
        net.weight.data[7] = float("nan")
        for tokens in DataLoader(t.arange(12), batch_size=4):
            update(head(net(tokens)).mean())
    """
    report = report_for(tmp_path, LINEAR + textwrap.dedent(body))
    assert report.cause == "bad-state" and report.samples
    assert not any(fix.items for fix in report.fixes)


def test_the_screen_and_the_page_give_an_edit_with_its_place(tmp_path):
    report = report_for(tmp_path, LINEAR + "update(-net(x).softmax(1).log().mean())")
    on_page = html.unescape(re.sub("<[^>]+>", "", page.render(report, files=Patch(tmp_path, False))))
    assert "`net(x).log_softmax(1)` at " in screen_of(report)
    assert re.search(r"train\.py:13 - update\(.*? \+ update\(-net\(x\)\.log_softmax\(1\)\.mean", screen_of(report))
    assert "\n-update(-net(x).softmax(1).log().mean())\n" in on_page and "\n+update(-net(x).log_softmax(1)" in on_page


SETTINGS = {
    "float32 modules": (
        """
        net = nn.Sequential(nn.Linear(3, 3), nn.LayerNorm(3)).train()
        nn.init.normal_(net[0].weight, std=1e3)
        opt = t.optim.SGD(net.parameters(), 1e-9)
        with t.autocast("cpu", t.float16):
            update(net(t.full((2, 3), 500.0))[0, 0])
        """,
        "float32 for",
        'net = keep_in_float32(nn.Sequential(nn.Linear(3, 3), nn.LayerNorm(3)), "0").train()',
    ),
    "autocast": (
        LINEAR + 'with t.autocast("cpu", t.half):\n    update(net(x * 1e3).float().mean())',
        "bfloat16",
        't.autocast("cpu", t.bfloat16)',
    ),
    "casts": (
        LINEAR + "net.half()\nupdate(net(t.full((1, 3), 9.0).to(t.float16)).mul(1e4).square().float().mean() / 1e9)",
        "float32",
        "net.float()\nupdate(net(t.full((1, 3), 9.0).to(t.float32))",
    ),
    "eps": (
        """
        net = nn.Linear(3, 3).half()
        opt = t.optim.Adam(
            net.parameters(),
            lr=(1e-3),  # as in the paper
        )
        update(net(t.zeros(1, 3).half()).sum())
        """,
        "eps=",
        "    lr=(1e-3),\n    eps=1e-4,  # as in the paper\n)",
    ),
    "rate": (
        """
        RATE = 5.0
        net, x = nn.Linear(3, 1), t.randn(32, 3)
        opt = t.optim.SGD(net.parameters(), RATE)
        for _ in range(60):
            update((net(x) - 1).square().mean())
        """,
        "a lower learning rate",
        "RATE = 0.5\n",
    ),
    "numpy": (
        "import numpy as np\na = np.arange(3.0)\n" + LINEAR + "update(net(t.tensor(a / a).float()).mean())",
        "a / ",
        "a / np.where(a == 0, 1, a)",
    ),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", SETTINGS)
def test_a_setting_is_changed_at_the_line_that_gave_it(name, tmp_path):
    body, summary, expected = SETTINGS[name]
    report = report_for(tmp_path, body)
    fix = next(fix for fix in report.fixes if fix.summary.startswith(summary))
    assert not any(
        word in screen_of(report) for word in ("model.to(", "model.double", "`model`", "optimizer.param_groups")
    )
    assert expected in healed_source(tmp_path, fix)


def test_a_layer_is_not_taken_for_a_function_of_tensors(tmp_path):
    body = """
        class Block(nn.Module):
            softmax = nn.Softmax(-1)
            def forward(block, v):
                return block.softmax(v)
        update(Block()(net(x).masked_fill(y[:, None] > 0, -t.inf)).mean())
    """
    report = report_for(tmp_path, LINEAR + textwrap.dedent(body))
    assert "block.clamp" not in screen_of(report)
    assert "masked_fill(y[:, None] > 0, -1e4)" in healed_source(tmp_path, report.fixes[0])


def test_a_missing_import_is_added(tmp_path):
    start = '"""Only names."""\nfrom torch import nn, optim, tensor\n'
    body = "net = nn.Linear(1, 1)\n(net.bias - tensor(500.0)).sigmoid().log().backward()\noptim.SGD([net.bias]).step()"
    source = healed_source(tmp_path, report_for(tmp_path, body, start).fixes[0])
    assert "nn.functional.logsigmoid(net.bias - tensor(500.0))" in source and "import torch" not in source
    body = body.replace(
        "(net.bias - tensor(500.0)).sigmoid().log()", "(net.weight * 1e-30).repeat(2, 2).diag().diag().det().log()"
    )
    (other := tmp_path / "other").mkdir()
    assert "tensor\nimport torch\n" in healed_source(other, report_for(other, body, start).fixes[0])


def test_a_layer_that_is_a_function_gets_its_stable_form(tmp_path):
    body = "net.softmax = nn.Softmax(dim=1)\nz = net(x)\nupdate(-net.softmax(z).log().mean())"
    assert "update(-z.log_softmax(1).mean())" in healed_source(tmp_path, report_for(tmp_path, LINEAR + body).fixes[0])


@pytest.mark.parametrize(("fill", "outcome"), [("t.finfo(t.half).min", "no help"), ("-65504.0", "not tried")])
def test_a_wider_dtype_helps_a_sum_of_masks_unless_their_fill_grows_with_it(fill, outcome, tmp_path):
    body = f"""
        net = nn.Linear(3, 3).half()
        opt = t.optim.SGD(net.parameters(), 1e-3)
        mask = t.zeros(2, 3, dtype=t.half).masked_fill(t.tensor([[True], [False]]), {fill})
        update((net(t.ones(2, 3).half()) + (mask + mask)).softmax(1).square().mean())
    """
    fixes = [fix for fix in report_for(tmp_path, body).fixes if fix.summary in ("bfloat16", "float32")]
    assert [fix.outcome for fix in fixes] == [outcome, outcome]
    assert all(fix.helped == (outcome != "no help") for fix in fixes)


@pytest.mark.parametrize(
    "model", ["model = nn.Sequential(net, nn.Softmax(1))", "def model(v): return net(v).softmax(1)"]
)
def test_probabilities_from_another_function_get_advice_and_are_not_changed(model, tmp_path):
    fixes = report_for(tmp_path, f"{LINEAR}{model}\nupdate(-model(x)[range(6), y].log().mean())").fixes
    (advice,) = (fix for fix in fixes if "log_softmax" in fix.summary)
    assert not advice.is_patch and "has to change too" in advice.remark


def test_a_guard_that_makes_a_constant_is_no_patch(tmp_path):
    fixes = report_for(tmp_path, LINEAR + STABLE["a determinant"][0]).fixes
    constants = [fix for fix in fixes if "clamp" in fix.summary]
    assert constants and all((fix.effect, fix.edits) == ("hides", ()) and "constant" in fix.remark for fix in constants)


@pytest.mark.parametrize("zeros", ["v = v * (t.arange(6) != 2)[:, None]", "v[2] = 0", "v = v * 0"])
def test_a_division_of_a_number_by_zero_gets_no_epsilon(zeros, tmp_path):
    fixes = report_for(tmp_path, FIRST_STEP.format(zeros=zeros)).fixes
    assert not any("1e-" in fix.summary for fix in fixes)
    assert "masked_fill" in healed_source(tmp_path, fixes[0])


MEANS = {
    "z[y > limit].mean()": "z[y > limit].sum() / max(z[y > limit].numel(), 1)",
    "fn.mse_loss(z[y > limit], x[y > limit])": 'x[y > limit], reduction="sum") / max(x[y > limit].numel(), 1)',
    "fn.cross_entropy(z, kept, ignore_index=-1)": 'reduction="sum") / (kept != -1).sum().clamp(min=1)',
}


@pytest.mark.parametrize("mean", MEANS)
def test_a_mean_of_nothing_becomes_a_sum_over_a_count(mean, tmp_path):
    body = f"for limit in (0, 0, 5):\n    z, kept = net(x), y.masked_fill(y <= limit, -1)\n    update({mean})"
    fix = report_for(tmp_path, LINEAR + body).fixes[0]
    assert fix.verified and fix.loss_change < 1e-6
    assert MEANS[mean] in healed_source(tmp_path, fix)


def test_zeroing_any_nan_is_a_patch_for_one_term_of_several_and_never_for_the_whole_loss(tmp_path):
    assert not any(fix.edits for fix in report_for(tmp_path, LINEAR + "update(net(x)[y > 5].mean())").fixes)
    body = "terms = {'all': net(x).mean(), 'rare': net(x)[y > 5].mean()}\nupdate(sum(terms.values()))"
    fix = report_for(tmp_path, LINEAR + body).fixes[0]
    assert fix.effect == "hides" and ".mean().nan_to_num()" in healed_source(tmp_path, fix)
