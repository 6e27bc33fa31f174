"""Unusual code and state around a fault cost no part of the report, and no fix is shown as other than it was run."""

import math
import sys

import pytest
import torch
from harness import diagnose, diagnose_script, with_diff, write_script
from torch import nn

import whynan
from whynan.session import debugger

SCRIPT = """\
import torch
weight = torch.tensor({values}, dtype=torch.{dtype}, requires_grad=True)
optimizer = torch.optim.SGD([weight], lr=1e-6)
x = weight * 1
{line}
x.float().mean().backward()
optimizer.step()
"""


def script(line, values, dtype="float32"):
    return SCRIPT.format(line=line, values=values, dtype=dtype)


def fixes_for(source, folder):
    return diagnose_script(write_script(folder, source), fix_seconds=60).fixes


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (script("x **= 0.25 + 0.25", [0.0, 4.0]), "x = x.clamp(min=1e-8) ** (0.25 + 0.25)"),
        (script("x *= 300", [300.0, 1.0], "float16"), "x = x.float() * 300"),
        (script("x /= x.detach().abs()", [0.0, 0.0]), "x /= x.detach().abs().clamp(min=1e-8)"),
    ],
    ids=["power", "product", "quotient"],
)
def test_the_edit_of_an_augmented_assignment_is_python_that_heals_the_script(source, expected, tmp_path):
    fixes = [fix for fix in fixes_for(source, tmp_path) if fix.place is not None]
    assert expected in [fix.summary for fix in fixes]
    for fix in fixes:
        with whynan.watch(incident=False):
            exec(with_diff(source, fix), {})


@pytest.mark.parametrize(("line", "has_edit"), [("x.log_()", False), ("x = (x * 2).log_()", True)])
def test_an_in_place_call_is_not_moved_to_a_copy_that_nothing_reads(line, has_edit, tmp_path):
    assert any(fix.place for fix in fixes_for(script(line, [0.0, 4.0]), tmp_path)) == has_edit


def test_no_tensor_method_is_proposed_for_a_number(tmp_path):
    for fix in fixes_for(script("x = 2 ** x", [200.0, 1.0]), tmp_path):
        assert "2." not in fix.summary


def test_a_power_of_two_is_not_taken_for_a_square(tmp_path):
    fixes = fixes_for(script("x = (2 ** x).sum(0).sqrt()", [200.0, 1.0]), tmp_path)
    assert not any("vector_norm" in fix.summary for fix in fixes)


@pytest.mark.parametrize(
    ("expression", "stable"),
    [
        ("x.exp().sum(axis=1).log()", "x.logsumexp(axis=1)"),
        ("x.exp().sum(1, keepdims=True).log()", "x.logsumexp(1, keepdims=True)"),
        ("x.exp().sum().log()", "x.flatten().logsumexp(0)"),
        ("torch.nn.functional.softmax(-x, 1).log()", "(-x).log_softmax(1)"),
    ],
)
def test_a_stable_form_is_run_with_the_arguments_that_it_is_shown_with(expression, stable, tmp_path):
    values = [[200.0, 1.0], [2.0, 3.0]]
    fixes = fixes_for(script(f"x = {expression}", values), tmp_path)
    (fix,) = (fix for fix in fixes if fix.summary == stable)
    assert fix.verified
    assert fix.loss == pytest.approx(float(eval(stable, {"x": torch.tensor(values)}).mean()))


def test_a_term_that_is_kept_keeps_its_brackets(tmp_path):
    source = script("x = (x.sum() if len(x) else 0) + x.log().sum() + 1", [0.0, 4.0])
    (fix,) = (fix for fix in fixes_for(source, tmp_path) if fix.summary.startswith("leave out the term"))
    assert fix.diff.endswith("+ x = (x.sum() if len(x) else 0) + 1")


def test_items_with_names_are_not_left_out_by_number():
    model, items = nn.Linear(2, 1), {"a": torch.ones(2), "b": torch.zeros(2), "c": torch.ones(2)}
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def block():
        for x in torch.utils.data.DataLoader(items, batch_size=3, sampler=list(items)):
            (model(x) / x).mean().backward()
            optimizer.step()

    (fix,) = (fix for fix in diagnose(block, fix_seconds=60).fixes if fix.summary == "leave out item b")
    assert fix.helped and not fix.edits


@pytest.mark.parametrize(
    ("line", "cause", "summary"),
    [
        ("x = x + (x > 1) * float('-inf')", "inf-arithmetic", "0 * -inf"),
        ("x = torch.inf * x", "inf-arithmetic", "0 * inf"),
        ("x = x * torch.nan", "bad-input", "a number given to `mul` is NaN"),
    ],
)
def test_only_a_number_that_is_nan_is_called_nan(line, cause, summary, tmp_path):
    report = diagnose_script(write_script(tmp_path, script(line, [0.0, 2.0])), fix_seconds=60)
    assert (report.cause, report.summary, report.value) == (cause, summary, "NaN")
    assert cause == "bad-input" or report.detail.endswith("in 1 of 2 places.")
    assert not any("clamp" in fix.summary for fix in report.fixes)


def test_a_bad_input_is_named_beside_sparse_optimizer_state():
    embedding = nn.Embedding(4, 2, sparse=True)
    optimizer = torch.optim.SGD(embedding.parameters(), 0.1, momentum=0.9)
    scales = [torch.ones(2), torch.tensor([1.0, math.nan])]

    def block():
        for scale in scales:
            optimizer.zero_grad()
            (embedding(torch.tensor([1])) * scale).sum().backward()
            optimizer.step()

    assert diagnose(block).cause == "bad-input"


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam])
@pytest.mark.parametrize("second_input", [1.0, 0.0], ids=["makes inf", "makes NaN"])
def test_an_infinite_learning_rate_is_caught_on_its_own_step_and_named(kind, second_input):
    model = nn.Linear(2, 1)
    optimizer = kind(model.parameters(), 0.1)

    def block():
        for rate in (0.1, 0.1, math.inf, 0.1):
            optimizer.param_groups[0]["lr"] = rate
            model(torch.tensor([[1.0, second_input]])).sum().backward()
            optimizer.step()

    report = diagnose(block)
    assert (report.step, report.cause, report.detail) == (2, "bad-state", "The learning rate is inf.")
    assert "The learning rate is inf. At step 1 it was 0.1." in report.changes
    assert not any(line.startswith("The batch") for line in report.unseen)


@pytest.mark.parametrize(("call", "name"), [("logsumexp(0)", "logsumexp"), ("median()", "median")])
def test_only_a_mean_of_nothing_is_called_a_mean(call, name, tmp_path):
    report = diagnose_script(write_script(tmp_path, script(f"x = x[x > 5].{call}", [1.0])))
    assert (report.cause, report.summary) == ("empty-reduction", f"{name} of nothing")
    assert "0 / 0" not in report.detail


@pytest.mark.swallows_errors
def test_a_preview_that_fails_does_not_cost_the_tape(monkeypatch, tmp_path, capsys):
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def block():
        x = torch.tensor([[1.0, 1.0], [0.0, 0.0], [1.0, 1.0]])
        (model(x) / x).mean().backward()
        optimizer.step()

    def files_in(out):
        diagnose(block, incident=True, out=out)
        return {path.name for path in out.rglob("*.*") if path.is_file()} - {"previews.json"}

    whole = files_in(tmp_path / "whole")
    monkeypatch.setattr("whynan.report.previews.make", lambda *_: 1 / 0)
    assert files_in(tmp_path / "without") == whole
    said = capsys.readouterr().err
    assert "could not draw the samples" in said
    assert "cannot be replayed" not in said


def test_the_debugger_finds_a_finished_frame_past_a_blocked_import(monkeypatch):
    monkeypatch.setitem(sys.modules, "blocked", None)
    code = compile("1 / 0", "gone.py", "exec")
    assert debugger._frame_at((code, 2), None).f_code.co_filename == "gone.py"


def test_a_gradient_that_is_read_before_and_after_backward_is_followed_from_the_later_read():
    def train():
        model = nn.Linear(2, 1, bias=False)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for x in (torch.ones(2), torch.ones(2), torch.zeros(2)):
            if model.weight.grad is not None:
                model.weight.grad.zero_()
            model(x).sum().backward()
            model.weight.grad.div_(model.weight.grad.norm())
            optimizer.step()

    report = diagnose(train)
    assert (report.step, report.cause) == (2, "zero-division")
    assert report.birth.expression == "model.weight.grad.div_(model.weight.grad.norm())"
