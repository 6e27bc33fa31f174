"""Births that lie long before their use, or where Python's calls do not lead."""

import runpy

import pytest
from harness import needs_torchscript, reports_in, run_whynan

import whynan
from scripts import report_of, screen_of, script

pytestmark = pytest.mark.filterwarnings("ignore")
START = """
model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
optimizer = torch.optim.SGD(model.parameters(), 1e-3)
def fit(steps, term=lambda: 0):
    for _ in range(steps):
        update(model(torch.randn(4, 2)).square().mean() + term(), optimizer)
"""
# The program, the expression of the birth, its cause and its step.
BIRTHS = {
    "set-up": ("scale = 1 / torch.zeros(1)\nfit(9)\nfit(1, scale.sum)", "1 / torch.zeros(1)", "zero-division", 0),
    "new parameter": (
        "fit(5)\nlogit = nn.Parameter(torch.ones(2).logit())\nfit(9)\nfit(1, logit.sum)",
        "torch.ones(2).logit()", "domain", 5,
    ),
    "cast in place": (
        "fit(2)\nmodel[0].bias.data[0] = 1e5\nmodel.half()\nmodel.float()\nfit(1)", "model.half()", "overflow", 2,
    ),
    "to_empty": (
        "fit(2)\ntorch.use_deterministic_algorithms(True)\nmodel.to_empty(device='cpu')\n"
        "torch.use_deterministic_algorithms(False)\nfit(1)",
        "model.to_empty(device='cpu')", "uninitialized", 2,
    ),
    "scripted function": (
        "@torch.jit.script\ndef spread(x):\n    return (x - x).log()\nfit(1, lambda: spread(model[0].bias).sum())",
        "(x - x).log()", "domain", 0,
    ),
    "backward from an edge": (
        "loss = (model[1].weight * 0).abs().sqrt().sum()\nedge = torch.autograd.graph.get_gradient_edge(loss)\n"
        "del loss\ntorch.autograd.backward([edge], [torch.ones(())])\ntorch.optim.SGD(model.parameters()).step()",
        "(model[1].weight * 0).abs().sqrt()", "singular-gradient", 0,
    ),
    "vmap of grad": (
        "slopes = torch.func.vmap(torch.func.grad(lambda x: (x * x).sqrt()))\n"
        "fit(1, lambda: slopes(model[1].bias).sum())",
        "(x * x).sqrt()", "singular-gradient", 0,
    ),
    "underflowing derivative": (
        "fit(1, lambda: (model[1].weight * 1e-30).square().sqrt().sum())",
        "(model[1].weight * 1e-30).square().sqrt()", "underflow", 0,
    ),
    "index from NaN": (
        "fit(2)\nbins = (-torch.ones(3)).sqrt()\ntorch.ones(4)[bins.long()]", "(-torch.ones(3)).sqrt()", "domain", 2,
    ),
    "check that NaN fails": (
        "fit(2)\nrates = (-torch.ones(3)).log()\nassert (rates > 0).all(), 'bad rates'",
        "(-torch.ones(3)).log()", "domain", 2,
    ),
}  # fmt: skip


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[needs_torchscript] * ("scripted" in name)) for name in BIRTHS]
)
def test_the_birth_is_found(name, tmp_path):
    program, *expected = BIRTHS[name]
    report = report_of(tmp_path, START + program)
    assert [report.birth.expression, report.cause, report.step] == expected


@needs_torchscript
def test_a_birth_in_a_scripted_module_has_its_own_line(tmp_path):
    report = report_of(
        tmp_path,
        """
        class Scaled(nn.Linear):
            def forward(self, x):
                return x @ self.weight / x.sum()
        import sys, types
        sys.modules.setdefault("scaled", types.ModuleType("scaled")).__file__ = __file__
        Scaled.__module__ = "scaled"
        model = torch.jit.script(Scaled(2, 2))
        update(model(torch.zeros(1, 2)).sum(), torch.optim.SGD(model.parameters()))
    """,
    )
    assert report.birth.expression == "x @ self.weight / x.sum()"


UNRELATED_RAISE = "if (gaps > 0).any():\n    pass\nprint()\nprint()\nraise RuntimeError('no space left')"


@pytest.mark.parametrize(
    "ending", ["gaps @ torch.ones(5)", "torch.ones(2)[torch.tensor([7])]", "assert False", UNRELATED_RAISE]
)
def test_a_crash_that_a_nan_nearby_did_not_cause_is_left_alone(ending, tmp_path):
    path = script(tmp_path, f"{START}fit(2)\ngaps = (-torch.ones(3)).sqrt()\n{ending}")
    with pytest.raises((RuntimeError, IndexError, AssertionError)), whynan.watch(incident=False):
        runpy.run_path(str(path))


def test_a_nan_that_the_output_carried_through_healthy_training_is_no_fault(tmp_path):
    path = script(
        tmp_path,
        """
        class Masked(nn.Linear):
            def forward(self, x):
                return super().forward(x) + self.land
        model = Masked(2, 2)
        model.register_buffer("land", torch.from_numpy(numpy.array([0, numpy.nan], "f")))
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(3):
            update(model(torch.ones(4, 2))[:, 0].sum(), optimizer)
        with torch.no_grad():
            forecast = model(torch.ones(4, 2)).numpy()
    """,
    )
    with whynan.watch(incident=False):
        assert runpy.run_path(str(path))["forecast"].shape == (4, 2)


def test_rerun_reaches_a_value_that_waited_in_a_replay_buffer(tmp_path):
    script(
        tmp_path,
        START
        + """
memory = torch.zeros(40)
for step in range(40):
    memory[step] = torch.tensor(step - 6.0).abs().reciprocal()
    fit(1, lambda: memory[step - 20])
""",
    )
    assert "whynan rerun" in run_whynan("--fix-seconds=0", "train.py", cwd=tmp_path).stderr
    again = run_whynan("rerun", cwd=tmp_path)
    report = reports_in(tmp_path)[-1]
    assert (report["step"], report["cause"], report["symptom"]["step"]) == (6, "zero-division", 26)
    assert "`whynan rerun`" not in again.stderr


def test_rerun_is_not_advised_for_a_write_that_it_cannot_see(tmp_path):
    report = report_of(
        tmp_path,
        START
        + """
memory = numpy.zeros(1, "f")
fit(2)
memory[0] = numpy.nan
fit(9)
fit(1, lambda: torch.from_numpy(memory).sum())
""",
    )
    assert report.cause == "bad-input" and "whynan rerun" not in screen_of(report)


def test_a_hook_that_a_module_adds_in_its_first_call_is_not_doubled(tmp_path):
    path = script(
        tmp_path,
        """
        class Doubling(nn.Sequential):
            is_ready = False
            def forward(self, x):
                if not self.is_ready:
                    self[0].register_forward_hook(lambda module, inputs, output: 2 * output)
                    self.is_ready = True
                return super().forward(x)
        model = Doubling(nn.Linear(2, 2))
        output = model(torch.ones(1, 2))
        update((output / 0).sum(), torch.optim.SGD(model.parameters()))
    """,
    )
    with whynan.watch(out=tmp_path, on_fault="continue", fix_seconds=0):
        model = runpy.run_path(str(path))["model"]
    assert len(model[0]._forward_hooks) == 1
    assert reports_in(tmp_path)[0]["replay"] == "exact"


def test_the_fused_inference_path_is_blamed_if_the_ordinary_one_is_finite(tmp_path):
    report = report_of(
        tmp_path,
        """
        layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval()
        with torch.no_grad():
            layer(torch.randn(2, 3, 8), src_mask=torch.full((3, 3), 0.5)).tolist()
    """,
    )
    assert report.cause == "kernel" and "set_fastpath_enabled(False)" in report.detail


def test_a_native_birth_names_the_line_that_passes_the_address(tmp_path):
    body = """
        import ctypes
        class Spoiling(torch.autograd.Function):
            @staticmethod
            def forward(context, x):
                y = torch.zeros_like(x)
                ctypes.memset(y.data_ptr(), 0xFF, y.nbytes)
                return y
            @staticmethod
            def backward(context, gradient):
                return gradient
        weight = torch.ones(2, requires_grad=True)
        update(Spoiling.apply(weight).sum(), torch.optim.SGD([weight]))
    """
    assert "ctypes.memset(y.data_ptr(), 0xFF, y.nbytes)" in [
        stop.expression for stop in report_of(tmp_path, body).trail
    ]


def test_a_value_that_waited_in_numpy_is_linked_to_the_only_warning_and_no_further(tmp_path):
    body = "import queue\nmemory = queue.Queue()\nfit(2)\nput = memory.put\nput(numpy.log(numpy.zeros(1)) * -1)\n"
    body += "fit(5)\nfit(1, lambda: torch.tensor(memory.get()).sum())"
    report = report_of(tmp_path, START + body)
    assert report.birth.expression == "numpy.log(numpy.zeros(1))"
    assert "here, earlier in the run." in report.detail
    assert any("the only evidence" in text for text in report.unseen)
