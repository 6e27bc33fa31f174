"""`python tests/cli/test_explain.py` writes docs/causes.md again from the table of causes."""

import re
from pathlib import Path

import pytest
import torch

from whynan.cli.main import COMMANDS, main
from whynan.report.causes import CAUSES

MANUAL = Path(__file__).parents[2] / "docs" / "causes.md"
INTRODUCTION = """\
# Causes

Every report names one of these causes. **`whynan explain CAUSE` prints its usual origins and cures,** with code. Those
are general advice, and have not been tried on your run.
"""

LARGE_LAYER = "layer = torch.nn.Linear(4, 3); torch.nn.init.constant_(layer.weight, 300.0); x = leaf([[100.0] * 4])"
IN_FLOAT16 = "y = F.linear(x.half(), layer.weight.half())"

# For each snippet of a cause, in order: inputs, the usual code that goes bad on them, and an expression for the result.
TRIALS = {
    "zero-division": [
        ("losses = leaf([1.0, 2.0]); mask = torch.zeros(2)", "mean = (losses * mask).sum() / mask.sum()", "mean"),
        ("x = leaf([3.0, 3.0])", "scaled = (x - x.mean()) / x.std()", "scaled"),
    ],
    "domain": [
        ("logits = leaf([0.0, 200.0])", "log_probs = logits.softmax(-1).log()", "log_probs"),
        ("cosine = leaf([1.0001, 1.0, -1.0])", "angle = cosine.acos()", "angle"),
        ("raw = leaf([-200.0, 0.0])", "log_scale = raw.log()", "log_scale"),
    ],
    "overflow": [
        (LARGE_LAYER, IN_FLOAT16, "y"),
        (LARGE_LAYER, IN_FLOAT16, "y.half()"),
        ("scores = leaf([100.0, 1.0])", "log_total = scores.exp().sum().log()", "log_total"),
    ],
    "underflow": [
        ("x = leaf([0.0, 0.0]).half()", "y = x * (x.square().mean() + 1e-8).rsqrt()", "y"),
        (
            "model = torch.nn.Linear(2, 1).half()",
            "optimizer = torch.optim.Adam(model.parameters())",
            "model.weight.mul(0).sum().backward() or optimizer.step() or model.weight",
        ),
        ("probs = leaf([1e-3] * 30)", "log_likelihood = probs.prod().log()", "log_likelihood"),
    ],
    "singular-gradient": [
        ("a = leaf([1.0]); b = leaf([1.0])", "distance = (a - b).square().sum(-1).sqrt() + 1e-12", "distance"),
        ("x = leaf([0.0, 2.0])", "y = torch.where(x > 0, x.log(), 0.0)", "y"),
    ],
    "inf-arithmetic": [
        (
            "scores = leaf([1.0, 2.0]); keep = torch.tensor([False, False])",
            "weights = scores.masked_fill(~keep, -torch.inf).softmax(-1)",
            "weights",
        ),
        (
            "keep = torch.tensor([True, False]); log_probs = leaf([0.0, -torch.inf])",
            "entropy = -(log_probs.exp() * log_probs).sum(-1)",
            "entropy",
        ),
    ],
    "empty-reduction": [
        (
            "logits = leaf([[1.0, 2.0]]); targets = torch.tensor([-100])",
            "loss = F.cross_entropy(logits, targets)",
            "loss",
        ),
        (
            "dataset = torch.arange(9.0)",
            "loader = torch.utils.data.DataLoader(dataset, batch_size=8)",
            "sum(batch.std() for batch in loader)",
        ),
    ],
    "bad-input": [
        (
            "prediction = leaf([1.0, 2.0]); target = torch.tensor([0.0, torch.nan])",
            "loss = ((prediction - target).abs() * target.isfinite()).sum()",
            "loss",
        ),
        ("x = torch.tensor([torch.nan, torch.inf])", "x = torch.nan_to_num(x)", "x * 2"),
    ],
    "bad-state": [
        ("model = torch.nn.BatchNorm1d(2).eval(); model.running_var[0] = torch.nan", "", "model(torch.ones(1, 2))"),
    ],
    "uninitialized": [("rows = columns = 4", "weight = torch.empty(rows, columns)", "weight")],
    "divergence": [
        ("model = torch.nn.Linear(1, 1); model.weight.grad = torch.tensor([[1e10]])", "", "model.weight.grad.exp()"),
    ],
    "kernel": [
        (
            "x = leaf([[1.0, 2.0], [3.0, 4.0]]).half().T\n"
            "def layer(x): return x * (1.0 if x.is_contiguous() and x.dtype == torch.float32 else torch.nan)",
            "y = layer(x)",
            "y",
        )
    ],
    "ragged-batch": [
        (
            "samples = [{'x': (torch.ones(2, 3).numpy(), 'a'), 'y': 1}, {'x': (torch.ones(3, 2), 'b'), 'y': 2}]",
            "collate = torch.utils.data.default_collate",
            "collate(samples)['x'][0][:, 2, 2]",
        )
    ],
}


def manual():
    rows = [f"| `{name}` | {cause.meaning} |" for name, cause in CAUSES.items()]
    return "\n".join([INTRODUCTION, "| Cause | Meaning |", "| --- | --- |", *rows, ""])


def stays_finite(inputs, code, use):
    leaves = []

    def leaf(values):
        leaves.append(torch.tensor(values, requires_grad=True))
        return leaves[-1]

    names = {"torch": torch, "F": torch.nn.functional, "leaf": leaf}
    exec(f"{inputs}\n{code}", names)
    result = eval(use, names)
    gradients = torch.autograd.grad(result.sum(), leaves) if leaves else ()
    return all(tensor.isfinite().all() for tensor in (result, *gradients))


@pytest.fixture
def empty_memory_is_nan():
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(before)


@pytest.mark.filterwarnings("ignore:std")
@pytest.mark.usefixtures("empty_memory_is_nan")
@pytest.mark.parametrize("name", [name for name, cause in CAUSES.items() if any(cure.code for cure in cause.cures)])
def test_each_snippet_stays_finite_where_the_usual_code_fails(name):
    snippets = [cure.code for cure in CAUSES[name].cures if cure.code]
    for snippet, (inputs, usual, use) in zip(snippets, TRIALS[name], strict=True):
        if name == "ragged-batch":
            with pytest.raises(RuntimeError, match="equal size"):
                stays_finite(inputs, usual, use)
        else:
            assert not stays_finite(inputs, usual, use), usual
        assert stays_finite(inputs, snippet, use), snippet


def test_the_manual_matches_the_table():
    assert MANUAL.read_text(encoding="utf-8") == manual(), "run: python tests/cli/test_explain.py"


def test_cures_name_only_commands_that_exist():
    advice = " ".join(cure.advice for cause in CAUSES.values() for cure in cause.cures)
    assert set() < set(re.findall(r"`whynan (\w+)", advice)) <= set(COMMANDS)


def test_without_an_argument_it_lists_every_cause(capsys):
    assert main(["explain"]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()[: len(CAUSES)]] == list(CAUSES)


@pytest.mark.parametrize("asked", [["zero-division"], ["Zero_Division"], ["zero", "division"]])
def test_explains_a_cause_and_leaves_its_code_unwrapped(asked, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "50")

    assert main(["explain", *asked]) == 0

    printed = capsys.readouterr().out
    assert printed.startswith("zero-division: Division by zero\n\n  A divisor was exactly 0.")
    assert "\n        mean = (losses * mask).sum() / mask.sum().clamp(min=1)\n" in printed


@pytest.mark.parametrize(
    ("asked", "hint"),
    [
        ("overflw", "did you mean overflow"),
        ("uninitialised", "did you mean uninitialized?"),
        ("ragged", "did you mean ragged-batch?"),
        ("sqrt", "did you mean domain or singular-gradient?"),
        ("weather\x1b[2J", "'weather\\x1b[2J'; `whynan explain` lists them"),
    ],
)
def test_a_wrong_name_gets_a_hint(asked, hint, capsys):
    assert main(["explain", asked]) == 2
    assert hint in capsys.readouterr().err


if __name__ == "__main__":
    MANUAL.write_text(manual(), encoding="utf-8")
