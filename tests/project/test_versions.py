"""A torch below the floor is refused clearly, and what differs between the others makes no difference."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch
from harness import diagnose, replay_exactness, run_whynan, write_script
from torch import nn

import whynan
from whynan.backend import torch_compat
from whynan.errors import USAGE_STATUS, UsageError
from whynan.support import torch_support

FLOOR = "{}.{}".format(*torch_support.OLDEST)
REFUSAL = f"torch 2.5.1 is too old; whynan needs {FLOOR} or newer"


@pytest.mark.parametrize("version", ["1.13.1", "2.0.0+cu118", "2.5.1", "2.5.0a0+git1234567"])
def test_a_release_below_the_floor_is_refused(version):
    with pytest.raises(UsageError, match=re.escape(f"torch {version} is too old; whynan needs {FLOOR} or newer")):
        torch_support.require(version)


@pytest.mark.parametrize("version", [f"{FLOOR}.0", f"{FLOOR}.0a0+git1234567", "2.10.0+cpu", "3.0.0.dev20270101"])
def test_the_floor_and_later_releases_pass(version):
    torch_support.require(version)


def test_the_package_declares_the_same_floor():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text(encoding="utf-8"))
    assert f"torch>={FLOOR}" in project["project"]["dependencies"]


def test_a_block_is_refused_before_it_runs(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.5.1")
    with pytest.raises(UsageError, match=REFUSAL), whynan.watch():
        pytest.fail("the block ran")


def test_a_script_is_told_once_and_runs_unwatched(tmp_path):
    write_script(tmp_path, "__version__ = '2.5.1'", "torch.py")
    write_script(tmp_path, "import torch; print('trained')")
    result = run_whynan("train.py", cwd=tmp_path, is_real=True)
    assert result.stdout == "trained\n"
    assert result.stderr.count(f"whynan: {REFUSAL}. This process runs unwatched.") == 1
    assert "Traceback" not in result.stderr


def test_a_command_that_needs_torch_is_refused(tmp_path):
    program = "import torch; torch.__version__ = '2.5.1'; from whynan.cli.main import main; raise SystemExit(main())"
    command = [sys.executable, "-c", program, "doctor"]
    result = subprocess.run(command, cwd=tmp_path, text=True, capture_output=True, timeout=120, check=False)
    assert (result.returncode, result.stderr) == (USAGE_STATUS, f"whynan: {REFUSAL}\n")


def step(model, after=lambda x: x, before_update=lambda optimizer: None):
    optimizer = torch.optim.SGD(model.parameters())
    after(model(torch.randn(6, 4))).square().mean().backward()
    before_update(optimizer)
    optimizer.step()


class BadGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 0 / 0


def test_a_custom_function_outside_any_module_is_replayed():
    report = diagnose(lambda: step(nn.Linear(4, 2), BadGradient.apply))
    assert (report.phase, report.replay) == ("backward", "exact")


def test_an_earlier_alias_of_apply_is_replayed_or_owned_up_to():
    alias = BadGradient.apply
    report = diagnose(lambda: step(nn.Linear(4, 2), alias))
    if torch_compat.IS_APPLY_NATIVE:
        assert sum("alias" in line for line in report.unseen) == 1
    else:
        assert (report.phase, report.replay) == ("backward", "exact")


def test_an_alias_of_apply_compiles_without_a_graph_break():
    class Doubling(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            return gradient * 2

    with whynan.watch(incident=False):
        alias = Doubling.apply
        step(nn.Linear(4, 2), torch.compile(lambda x: alias(x), backend="eager", fullgraph=True))


def test_a_fault_behind_a_higher_order_operator_is_found():
    class Branching(nn.Linear):
        def forward(self, x):
            return super().forward(torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,))) / 0

    assert diagnose(lambda: step(Branching(4, 2))).cause == "zero-division"


@pytest.mark.parametrize("bound", [torch.minimum, torch.maximum])
def test_the_gradient_of_a_transposed_bound_replays_exactly(bound):
    def after(x):
        x = x.t().contiguous().t()
        return bound(x, torch.zeros_like(x))

    verdicts = []
    torch.manual_seed(0)
    with whynan.watch(incident=False):
        step(nn.Linear(4, 64), after, lambda optimizer: verdicts.append(replay_exactness(optimizer)))
    assert verdicts == ["exact"]
