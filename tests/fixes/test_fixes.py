"""Fixes are really tried, the code that is printed really works, and trying leaves the user's state alone."""

import copy
import re
import runpy
import textwrap

import pytest
import torch
from harness import diagnose, diagnose_script, with_diff, write_script
from torch import nn

import whynan
from whynan.fixes.propose import bad_items, table
from whynan.source.text import edited

SCRIPT = """\
import torch, torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
features = torch.rand(16, 4) + 0.5
features[9] = 0
dataset, steps = TensorDataset(features), torch.arange(4)
model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False))
# PASTE
optimizer = torch.optim.SGD(model.parameters(), 1e-3)
for (x,) in DataLoader(dataset, batch_size=4):
    y = model(x)
    empty = x.sum(1, keepdim=True) == 0
    loss = {loss}
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""
LOSSES = {
    "(y / x.sum(1, keepdim=True)).mean()": "y / divisor.masked_fill(divisor == 0, 1)",
    "(1 / x).mean() * y.mean()": "1 / x.masked_fill(x == 0, 1)",
    "(y * torch.log(x)).mean()": "torch.log(x.clamp(min=1e-8))",
    "y.square().sum(1).sqrt().mean()": "torch.linalg.vector_norm(y, 2, 1)",
    "(y + 99 * empty * steps).softmax(dim=1).log().mean()": "(y + 99 * empty * steps).log_softmax(dim=1)",
    "(y + 200 * empty).exp().sum(1).log().mean()": "(y + 200 * empty).logsumexp(1)",
    "F.cosine_similarity(y + empty, y + 1).acos().mean()": None,
    "y[: 1 if empty.any() else 4, 0].std()": None,
    "y.mean() + (y / x).mean()": "y.mean()",
}


def is_healthy(path):
    with whynan.watch(incident=False):
        return all(parameter.isfinite().all() for parameter in runpy.run_path(str(path))["model"].parameters())


@pytest.mark.parametrize("loss", LOSSES)
def test_every_verified_edit_heals_the_script(loss, tmp_path):
    source = SCRIPT.format(loss=loss)
    fixes = diagnose_script(write_script(tmp_path, source), fix_seconds=60).fixes
    verified = [fix for fix in fixes if fix.verified and fix.place is not None]
    assert verified
    written = [fix.summary if fix.is_expression else fix.diff.rpartition("loss = ")[2] for fix in verified]
    assert LOSSES[loss] is None or LOSSES[loss] in written
    for number, fix in enumerate(verified):
        assert is_healthy(write_script(tmp_path, with_diff(source, fix), f"fixed{number}.py")), fix


def test_the_safe_form_of_a_where_leaves_the_loss_as_it_was(tmp_path):
    source = SCRIPT.replace("    loss =", "    size = y.square()\n    loss =").format(
        loss="torch.where(empty, 0, size.sqrt()).mean()"
    )
    fix = diagnose_script(write_script(tmp_path, source), fix_seconds=60).fixes[0]
    assert (fix.summary, fix.effect) == ("size.where(size != 0, 1.0).sqrt()", "cures")
    assert fix.loss_change == fix.gradient_change == 0


HALF = """\
import torch
from torch import nn

class Block(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.norm, self.out = nn.LayerNorm(8), nn.Linear(8, 8)
        nn.init.normal_(self.out.weight, std=gain)

    def forward(self, x):
        return x + self.out(100 * self.norm(x))

torch.manual_seed(0)
model = nn.Sequential(Block(1), Block(900), Block(1), Block(900), nn.LayerNorm(8))
# PASTE
optimizer = torch.optim.SGD(model.parameters(), 1e-9)
with torch.autocast("cpu", dtype=torch.float16):
    loss = (model(torch.randn(4, 8)) * torch.randn(8)).mean()
loss.backward()
optimizer.step()
"""


def test_finds_the_smallest_set_of_modules_for_float32_and_its_patch_works(tmp_path):
    report = diagnose_script(write_script(tmp_path, HALF), fix_seconds=60)
    assert (report.cause, report.birth.module) == ("overflow", "1.out")
    assert any("torch.autocast" in stop.source for stop in report.trail)
    fix = report.fixes[2]
    assert fix.summary == "float32 for {1,3}.out only" and fix.helped
    assert is_healthy(write_script(tmp_path, edited(HALF, fix.edits), "fixed.py"))


def test_a_model_with_modules_in_float32_still_copies_and_pickles(tmp_path):
    fix = diagnose_script(write_script(tmp_path, HALF), fix_seconds=60).fixes[2]
    checks = """
        import copy, pickle
        for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            nn.init.zeros_(twin[1].out.weight), nn.init.zeros_(twin[1].out.bias)
            with torch.autocast("cpu", dtype=torch.float16):
                result = twin[1].out(torch.ones(8))
            assert result.dtype is torch.float32 and not result.any()
        """
    source = edited(HALF, fix.edits).replace("# PASTE", textwrap.dedent(checks))
    assert runpy.run_path(str(write_script(tmp_path, source, "fixed.py")), run_name="__main__")["loss"].isfinite()


def test_float32_modules_are_no_cure_while_another_module_is_near_the_limit():
    first, second = nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False)
    nn.init.constant_(first.weight, 600), nn.init.constant_(second.weight, 2)
    model = nn.Sequential(first, second)

    def step():
        optimizer = torch.optim.SGD(model.parameters(), 1e-9)
        with torch.autocast("cpu", dtype=torch.float16):
            loss = model(torch.full((2, 1), 100.0)).float().mean() / 1e4
        loss.backward()
        optimizer.step()

    fixes = {fix.summary: fix for fix in diagnose(step, fix_seconds=60).fixes}
    assert fixes["float32"].helped and fixes["float32"].effect is None
    fix = fixes["float32 for 1 only"]
    assert (fix.helped, fix.effect, fix.remark) == (True, "hides", "`0` still reaches 92% of float16's limit")


def test_an_autocast_inside_the_model_is_named_and_is_what_the_fix_replaces():
    class Model(nn.Linear):
        def forward(self, x):
            with torch.autocast("cpu", dtype=torch.float16):
                return super().forward(x * 1e5).float()

    def step():
        model = Model(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), 1e-9)
        model(torch.ones(2, 4)).mean().backward()
        optimizer.step()

    report = diagnose(step, fix_seconds=60)
    assert any("torch.autocast" in stop.source and stop.role == "setting" for stop in report.trail)
    (fix,) = (fix for fix in report.fixes if fix.summary == "float32")
    assert re.search(r'^\+ with torch.autocast\("cpu", .*enabled=False\)', fix.diff, re.MULTILINE)


def test_no_time_means_no_fix_is_called_verified(tmp_path):
    fixes = diagnose_script(write_script(tmp_path, HALF), fix_seconds=1e-9).fixes
    assert fixes
    assert {(fix.verified, fix.outcome) for fix in fixes} == {(False, "not tried")}


def test_trying_fixes_leaves_weights_gradients_optimizer_and_generator_as_they_were():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.2), nn.Linear(4, 1))
    optimizer = torch.optim.Adam(model.parameters())
    before = {}

    def block():
        for divisor in (1.0, 1.0, 0.0):
            optimizer.zero_grad()
            (model(torch.randn(4, 4)) / torch.tensor([[1.0], [divisor], [1.0], [1.0]])).mean().backward()
            before.update(
                state=copy.deepcopy((model.state_dict(), optimizer.state_dict())), random=torch.get_rng_state()
            )
            before.update(gradients=[parameter.grad for parameter in model.parameters()])
            optimizer.step()

    assert any(fix.verified and fix.edits for fix in diagnose(block, fix_seconds=60).fixes)
    torch.testing.assert_close(
        (model.state_dict(), optimizer.state_dict()["state"]),
        (before["state"][0], before["state"][1]["state"]),
        rtol=0,
        atol=0,
    )
    assert torch.get_rng_state().equal(before["random"])
    assert all(
        parameter.grad is gradient for parameter, gradient in zip(model.parameters(), before["gradients"], strict=True)
    )


def test_a_wider_dtype_is_tried_on_the_present_weights_when_the_replay_starts_at_set_up():
    seen = {}

    def train():
        torch.manual_seed(0)
        x, model = torch.randn(64, 8), nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=5.0)
        seen.update(x=x, model=model)
        for _ in range(4):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x), x.sum(1, keepdim=True)).backward()
            optimizer.step()

    (wider,) = [fix for fix in diagnose(train, fix_seconds=60).fixes if fix.summary == "float64"]
    x = seen["x"].double()
    exact = nn.functional.mse_loss(seen["model"].double()(x), x.sum(1, keepdim=True))
    assert wider.loss == pytest.approx(exact.item(), rel=1e-4)


@pytest.mark.swallows_errors
def test_a_proposer_that_raises_costs_only_its_own_fixes(tmp_path, monkeypatch):
    def broken(situation):
        raise KeyError("a mistake of ours")

    path = write_script(tmp_path, SCRIPT.format(loss="(y / x).mean()"))
    whole = diagnose_script(path, fix_seconds=60)
    rows = [(broken if row is bad_items.for_samples else row, causes) for row, causes in table.PROPOSERS]
    monkeypatch.setattr(table, "PROPOSERS", [(broken, {"zero-division"}), *rows])
    report = diagnose_script(path, fix_seconds=60)
    others = [fix for fix in whole.fixes if not fix.summary.startswith("leave out item")]
    assert others != list(whole.fixes) and any(fix.verified for fix in others)
    assert repr(list(report.fixes)) == repr(others)
    assert report.unseen_kinds == ("some fixes failed",)
    assert "a mistake of ours" in report.unseen[0]


def test_a_fix_that_does_not_help_is_shown_and_not_verified(tmp_path):
    source = SCRIPT.format(loss="(y / x).mean()")
    fixes = diagnose_script(write_script(tmp_path, source), fix_seconds=60).fixes
    (wider,) = (fix for fix in fixes if fix.summary == "float64")
    assert (wider.outcome, wider.verified, wider.helped, wider.edits) == ("no help", False, False, ())


def test_a_finite_but_wild_result_is_called_that_and_ranked_last(tmp_path):
    top = "(model[0].weight.sum() - model[0].weight.sum().detach() + y)"
    # Only a divisor that follows from all of the numerator is given an epsilon.
    source = SCRIPT.format(loss=f"({top} / (x + 0 * {top}.detach())).mean()")
    working = [fix for fix in diagnose_script(write_script(tmp_path, source), fix_seconds=60).fixes if fix.verified]
    assert "1e-8" in working[-1].summary and not working[-1].edits
    assert working[-1].remark.startswith("finite, but the gradient norm is")
    assert working[0].edits and working[0].loss < 10
