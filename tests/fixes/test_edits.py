"""Each fix is an edit in the script's own names, and the script trains once it is made."""

import html
import re
import textwrap

import pytest
from patching import LINEAR, healed_source, report_for

from scripts import screen_of
from whynan.report import page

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
    "a softmax at the end of a Sequential": (
        "model = nn.Sequential(net, nn.Softmax(dim=1))\nupdate(-model(x)[range(6), y].log().mean())",
        "nn.Sequential(net, nn.LogSoftmax(dim=1))\nupdate(-model(x)[range(6), y].mean())",
    ),
    "a loss function with the same name for its parameter": (
        "m = nn.Sequential(net, nn.Softmax(1))\ndef score(p): return -p.log().mean()\np = m(x)\n"
        "loss = score(p)\nupdate(loss)\nloss.item()",
        "def score(p): return -p.mean()",
    ),
    "the last of two sigmoids in a Sequential": (
        "model = nn.Sequential(nn.Sigmoid(), net, nn.Sigmoid())\nnet.bias.data -= 200\nupdate(-model(x).log().mean())",
        "nn.Sequential(nn.Sigmoid(), net, nn.LogSigmoid())",
    ),
    "another function": (
        "def predict(v):\n    return net(v).softmax(-1)\nupdate(-predict(x).log().mean())",
        "    return net(v).log_softmax(-1)\nupdate(-predict(x).mean())",
    ),
}


@pytest.mark.parametrize("name", STABLE)
def test_the_stable_form_comes_first_even_across_lines(name, tmp_path):
    body, expected = STABLE[name]
    fix = report_for(tmp_path, LINEAR + body).fixes[0]
    assert (fix.verified, fix.effect) == (True, "cures")
    assert expected in healed_source(tmp_path, fix)


def test_a_function_with_another_caller_is_not_changed_unasked(tmp_path):
    body = STABLE["another function"][0] + "\nis_sure = predict(x) > 0.9"
    (fix,) = (fix for fix in report_for(tmp_path, LINEAR + body).fixes if "log_softmax" in fix.summary)
    assert fix.verified and not fix.edits and "other callers" in fix.remark


@pytest.mark.parametrize("use", ["model(x) > 0.9", "print(model)", "model.forward(x)"])
def test_the_last_layer_of_a_model_with_another_use_is_not_changed_unasked(use, tmp_path):
    body = f"{STABLE['a softmax at the end of a Sequential'][0]}\n{use}"
    (fix,) = (fix for fix in report_for(tmp_path, LINEAR + body).fixes if "LogSoftmax" in fix.summary)
    assert fix.verified and not fix.edits and "other callers" in fix.remark


@pytest.mark.parametrize(("use", "is_patch"), [("p.argmax(1)", True), ("p > 0.5", False)])
@pytest.mark.parametrize(
    "model", ["model = nn.Sequential(net, nn.Softmax(1))", "def model(v): return net(v).softmax(1)"]
)
def test_probabilities_that_a_later_line_needs_are_not_turned_into_logs(model, use, is_patch, tmp_path):
    body = f"{model}\np = model(x)\nupdate(-p.log().mean())\n{use}"
    (fix,) = (fix for fix in report_for(tmp_path, LINEAR + body).fixes if "no log later" in fix.summary)
    assert fix.verified and bool(fix.edits) == is_patch


def test_nor_are_those_that_the_loss_function_needs(tmp_path):
    body = "model = nn.Sequential(net, nn.Softmax(1))\ndef score(p):\n    p > 0.5\n    return -p.log().mean()\n"
    fixes = report_for(tmp_path, f"{LINEAR}{body}update(score(model(x)))").fixes
    assert [fix.edits for fix in fixes if "no log later" in fix.summary] == [()]


def test_no_stable_form_is_offered_for_a_variable_that_was_written_to(tmp_path):
    body = "p = net(x).detach().softmax(1)\np[0] = 0\nupdate(p.log().mean() * net.bias.sum())"
    assert not any("log_softmax" in fix.summary for fix in report_for(tmp_path, LINEAR + body).fixes)


def test_a_guard_that_makes_a_constant_and_zeroing_the_whole_loss_are_no_patches(tmp_path):
    constant = report_for(tmp_path, LINEAR + STABLE["a determinant"][0]).fixes[1]
    assert (constant.effect, constant.edits, "constant" in constant.remark) == ("hides", (), True)
    zeroed = report_for(tmp_path, LINEAR + "update(net(x)[y > 5].mean())").fixes
    assert not any(fix.edits for fix in zeroed)
    assert any("--on-fault skip" in fix.remark for fix in zeroed)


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
    assert healed_source(tmp_path, report.fixes[0]).count("+ 1e-6") == 2


def test_a_huge_gradient_is_harmful_though_the_loss_is_ordinary(tmp_path):
    body = """
        for power in (0.0, 0.0, 1.0):
            gap = (net.bias - net.bias.detach() + 1 - power).abs() + (net.bias - net.bias.detach())
            update((gap ** 0.01).sum())
    """
    fixes = report_for(tmp_path, LINEAR + textwrap.dedent(body)).fixes
    assert "(gap + 1e-6) ** 0.01" not in [fix.summary for fix in fixes if fix.edits]
    assert fixes[0].verified and not fixes[0].is_harmful


FIRST_STEP = LINEAR + "v = t.rand(6, 3) + 1\n{zeros}\nupdate((net(v).abs() / v.sum(1, keepdim=True)).mean())"


def test_on_the_first_step_the_other_samples_say_what_loss_is_healthy(tmp_path):
    fixes = report_for(tmp_path, FIRST_STEP.format(zeros="v = v * (t.arange(6) != 2)[:, None]")).fixes
    (epsilon,) = (fix for fix in fixes if "+ 1e-" in fix.summary)
    assert "+ 1e-3" in epsilon.summary and epsilon.loss < 100
    assert "masked_fill" in healed_source(tmp_path, fixes[0])


@pytest.mark.parametrize("zeros", ["v[2] = 0", "v = v * 0"])
def test_with_nothing_healthy_to_judge_by_a_wild_loss_is_harmful_beside_another_patch(zeros, tmp_path):
    fixes = report_for(tmp_path, FIRST_STEP.format(zeros=zeros)).fixes
    (epsilon,) = (fix for fix in fixes if "+ 1e-6" in fix.summary)
    assert epsilon.is_harmful and epsilon.loss > 1e3 and "where another fix gives" in epsilon.remark
    assert "masked_fill" in healed_source(tmp_path, fixes[0])


@pytest.mark.parametrize("zeros", ["v[2] = 0", "v[2, :] *= 0", "v[1:3] = 0", "v[[0, 3]] = 0", "v[1].zero_()"])
def test_leaving_out_a_sample_is_not_called_no_help_when_the_next_one_takes_its_place(zeros, tmp_path):
    report = report_for(tmp_path, FIRST_STEP.format(zeros=zeros))
    assert report.samples
    assert "no help" not in [fix.outcome for fix in report.fixes if fix.summary.startswith("leave out")]


def test_the_screen_and_the_page_give_an_edit_with_its_place(tmp_path):
    report = report_for(tmp_path, LINEAR + "update(-net(x).softmax(1).log().mean())")
    on_page = html.unescape(re.sub("<[^>]+>", "", page.render(report)))
    assert "`net(x).log_softmax(1)` at " in screen_of(report)
    assert re.search(r"train\.py:13 - update\(.*? \+ update\(-net\(x\)\.log_softmax\(1\)\.mean", screen_of(report))
    assert re.search(r"train\.py:13, replace\s*net\(x\)\.softmax\(1\)\.log\(\)with\s*net\(x\)\.log_softmax", on_page)


DATA = """
    rows = t.rand(60, 3) + 1
    rows[[4, 31, 58], 1] = {bad}
    net = nn.Linear(3, 1)
    opt = t.optim.SGD(net.parameters(), 1e-3)
    tiles = {dataset}
    for (v,) in DataLoader(tiles, batch_size=6{sampler}):
        update(net(v / v[:, 1:2].sign()).mean())
"""


@pytest.mark.parametrize(
    ("bad", "dataset", "sampler"),
    [
        ("t.nan", "TensorDataset(rows)", ""),
        ("0", "TensorDataset(rows)", ", sampler=t.utils.data.RandomSampler(tiles)"),
        ("t.inf", "t.utils.data.Subset(TensorDataset(rows), t.randperm(60).tolist())", ""),
    ],
)
def test_every_bad_item_is_left_out_at_the_loader(bad, dataset, sampler, tmp_path):
    report = report_for(tmp_path, DATA.format(bad=bad, dataset=dataset, sampler=sampler))
    (fix,) = (fix for fix in report.fixes if fix.summary.startswith("leave out"))
    assert fix.summary == "leave out items 4, 31, 58"
    assert "DataLoader(without_items(tiles, {4, 31, 58})" in healed_source(tmp_path, fix)


def test_leaving_out_the_only_item_of_a_batch_says_why_it_was_not_tried(tmp_path):
    body = DATA.format(bad="0", dataset="TensorDataset(rows)", sampler="").replace("batch_size=6", "batch_size=1")
    (fix,) = (fix for fix in report_for(tmp_path, body).fixes if fix.summary == "leave out items 4, 31, 58")
    assert fix.outcome == "not tried" and fix.remark.startswith("the batch has no other sample; ")


def test_items_are_not_left_out_when_most_of_them_are_bad(tmp_path):
    body = DATA.format(bad="t.nan", dataset="TensorDataset(rows)", sampler="").replace("[4, 31, 58]", "range(5, 40)")
    fixes = report_for(tmp_path, body.replace(" / v[:, 1:2].sign()", "")).fixes
    assert any("35 of 60 items fail" in fix.remark and not fix.edits for fix in fixes)
    assert "v.nan_to_num_(0, 0, 0)" in healed_source(tmp_path, fixes[0])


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
        "import numpy as np\n" + LINEAR + "update(net(t.tensor(np.sqrt(np.arange(3.0) - 1)).float()).mean())",
        "np.sqrt",
        "np.sqrt(np.maximum(np.arange(3.0) - 1, 0))",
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
    body = body.replace("(net.bias - tensor(500.0)).sigmoid().log()", "(net.bias * 0).square().sum().sqrt()")
    (other := tmp_path / "other").mkdir()
    assert "tensor\nimport torch\n" in healed_source(other, report_for(other, body, start).fixes[0])


def test_a_layer_that_is_a_function_gets_its_stable_form(tmp_path):
    body = "net.softmax = nn.Softmax(dim=1)\nz = net(x)\nupdate(-net.softmax(z).log().mean())"
    assert "update(-z.log_softmax(1).mean())" in healed_source(tmp_path, report_for(tmp_path, LINEAR + body).fixes[0])


def test_a_mean_of_nothing_is_patched_where_it_is_one_term_of_several(tmp_path):
    body = "terms = {'all': net(x).mean(), 'rare': net(x)[y > 5].mean()}\nupdate(sum(terms.values()))"
    assert ".mean().nan_to_num()" in healed_source(tmp_path, report_for(tmp_path, LINEAR + body).fixes[0])


def test_one_variable_never_gets_two_different_guards(tmp_path):
    body = (
        "for keep in (1, 1, 0):\n    var = (net.bias.square() + 1) * keep\n    update((var.log() + 0.01 / var).mean())"
    )
    for fix in report_for(tmp_path, LINEAR + body).fixes:
        assert not ("1e-6" in fix.summary and "1e-3" in fix.summary)


def test_a_rate_is_lowered_at_the_default_of_its_flag(tmp_path):
    flag = "import argparse\nflags = argparse.ArgumentParser()\nflags.add_argument('--lr', default=5.0)\n"
    body = textwrap.dedent(SETTINGS["rate"][0]).replace("RATE = 5.0", flag).replace("RATE", "flags.parse_args([]).lr")
    assert "default=0.5)" in healed_source(tmp_path, report_for(tmp_path, body).fixes[0])


@pytest.mark.parametrize(("fill", "outcome"), [("t.finfo(t.half).min", "no help"), ("-65504.0", "works")])
def test_a_wider_dtype_helps_a_sum_of_masks_unless_their_fill_grows_with_it(fill, outcome, tmp_path):
    body = f"""
        net = nn.Linear(3, 3).half()
        opt = t.optim.SGD(net.parameters(), 1e-3)
        mask = t.zeros(2, 3, dtype=t.half).masked_fill(t.tensor([[True], [False]]), {fill})
        update((net(t.ones(2, 3).half()) + (mask + mask)).softmax(1).square().mean())
    """
    fixes = [fix for fix in report_for(tmp_path, body).fixes if fix.summary in ("bfloat16", "float32")]
    assert [fix.outcome for fix in fixes] == [outcome, outcome]
