"""An error inside whynan never ends or changes a healthy job: it says so once and steps aside."""

import contextlib
import inspect
import io
import sys
import tempfile
import warnings

import numpy
import pytest
import safetensors.torch
import torch
from harness import diagnose, reports_in
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import whynan
from whynan.session import session
from whynan.support.sites import is_own

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.swallows_errors]

# What catches an error, or gets out of the way after one. Nothing stands behind these.
GUARDS = {
    "__torch_function__",
    "hook",
    "_before_step",
    "_fail_open",
    "begin_call",
    "end_call",
    "_end",
    "_leave",
    "_leave_after_error",
    "pause",
    "resume",
    "hide_frame",
    "__enter__",
    "__exit__",
    "_native_apply",
}


class Injected(Exception):
    pass


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * 2

    @staticmethod
    def backward(context, gradient):
        return gradient * 2


def setting_up(folder):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    model.head = nn.Linear(4, 2)
    model.double().float()
    optimizer = torch.optim.Adam(model.parameters())
    torch.save(model.state_dict(), folder / "weights.pt")
    safetensors.torch.save_file(model.state_dict(), folder / "weights.safetensors")
    model.load_state_dict(torch.load(folder / "weights.pt"))
    model.load_state_dict(safetensors.torch.load_file(folder / "weights.safetensors"))
    optimizer.load_state_dict(optimizer.state_dict())
    first, second = torch.empty(2).normal_(), torch.tensor([1.0])
    torch.utils.swap_tensors(first, second)
    numpy.log(numpy.zeros(1))
    return model.state_dict(), first, second


def mixed_precision(folder):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
    optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler("cpu", init_scale=4.0)
    for (x,) in DataLoader(TensorDataset(torch.randn(8, 4)), batch_size=4, shuffle=True):
        x /= 2
        with torch.autocast("cpu"):
            loss = Doubling.apply(model(x)).float().square().mean()
        model.last_loss = loss.item()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    with torch.no_grad():
        return model.state_dict(), model.eval()(x), torch.func.functional_call(model, {}, (x,))


def closures(folder):
    model, x = nn.Linear(4, 1), torch.randn(6, 4)
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=2)

    def closure():
        model.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        return loss

    return optimizer.step(closure), model.state_dict()


def updating_by_hand(folder):
    model = nn.Linear(4, 1)
    for _ in range(2):
        model(torch.randn(6, 4)).square().mean().backward()
        with torch.no_grad():
            model.weight -= 0.1 * model.weight.grad
        model.bias.data = model.bias.data - 0.1 * model.bias.grad
        model.weight.grad = model.bias.grad = None
    return model.state_dict()


def surviving_errors(folder):
    class Unreadable(TensorDataset):
        def __getitem__(self, index):
            raise KeyError(index)

    with contextlib.suppress(KeyError):
        next(iter(DataLoader(Unreadable(torch.ones(1)))))
    table = nn.Embedding(4, 2, sparse=True)
    optimizer = torch.optim.Adam(table.parameters())
    table(torch.tensor([1])).sum().backward()
    with contextlib.suppress(RuntimeError):
        optimizer.step()
    optimizer.zero_grad()
    return closures(folder)


def outcome(program, folder):
    torch.manual_seed(0)
    return program(folder), torch.get_rng_state()


def watch():
    return whynan.watch(incident=False, fix_seconds=0)


@contextlib.contextmanager
def on_each_own_call(action):
    """Calls `action((caller, callee))` whenever a hook calls into whynan. What it raises, the callee raises.

    A hook is any function of whynan's that foreign code has called, so a new one is found without being listed.
    """

    def listen(frame, event, _):
        code, caller = frame.f_code, frame.f_back
        if event != "call" or not (is_own(code) and is_own(caller.f_code)) or code.co_name in GUARDS:
            return
        if caller.f_code.co_name in ("__enter__", "__exit__"):
            return
        is_hook = caller.f_code.co_name in GUARDS or not is_own(caller.f_back.f_code)
        if is_hook and code.co_name.isidentifier() and not code.co_flags & inspect.CO_GENERATOR:
            action((caller.f_code, code))

    sys.setprofile(listen)
    try:
        yield
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize("program", [setting_up, mixed_precision, closures, updating_by_hand, surviving_errors])
def test_an_error_in_any_call_that_a_hook_makes_is_said_once_and_changes_nothing(program, tmp_path):
    expected, calls, harms = outcome(program, tmp_path), {}, {}
    with watch(), on_each_own_call(calls.setdefault):
        outcome(program, tmp_path)
    assert len(calls) > 5

    for call in calls:
        raised = []

        def inject(entered, call=call, raised=raised):
            if entered == call:
                raised.append(True)
                raise Injected

        name = " -> ".join(code.co_qualname for code in call)
        with contextlib.redirect_stderr(io.StringIO()) as said:
            try:
                with watch(), on_each_own_call(inject):
                    result = outcome(program, tmp_path)
                torch.testing.assert_close(result, expected, rtol=0, atol=0)
            except Exception as error:
                harms[name] = repr(error)
                continue
        # A cached call is made in the first run only. A function that cannot be classified is passed over.
        lines = said.getvalue().splitlines()
        if lines and not (len(lines) == 1 and "stopped watching" in lines[0] and "Injected" in lines[0]):
            harms[name] = lines
        elif raised and not lines and call[1].co_name != "__missing__":
            harms[name] = "said nothing"
    assert not harms, "\n".join(f"{name}: {harm}" for name, harm in harms.items())
    assert not torch.overrides._get_current_function_mode_stack()


def fail(*args, **kwargs):
    raise Injected("on purpose")


def assert_unharmed(program, folder, capsys, message="stopped watching"):
    expected = outcome(program, folder)
    with watch():
        result = outcome(program, folder)
    torch.testing.assert_close(result, expected, rtol=0, atol=0)
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("whynan: ") and message in line


@pytest.mark.parametrize(
    "target",
    [
        "whynan.backend.torch_compat.is_compiling_context",
        "whynan.backend.torch_compat.claim_compiled_wrapper",
        "whynan.watcher.hooks.callables.CallHooks._compiled",
        "whynan.watcher.checks.compiled_updates.CompiledUpdates.expect",
    ],
)
def test_an_error_around_the_compiler_changes_nothing(target, monkeypatch, tmp_path, capsys):
    def program(folder):
        torch.compiler.reset()
        return torch.compile(lambda x: x.sin(), backend="eager")(torch.randn(3))

    monkeypatch.setattr(target, fail)
    assert_unharmed(program, tmp_path, capsys)


def test_an_error_at_the_end_of_the_block_changes_nothing(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr("whynan.watcher.checks.updates.Updates.at_exit", fail)
    assert_unharmed(closures, tmp_path, capsys)


def test_an_error_half_way_through_attaching_leaves_torch_as_it_was(monkeypatch, tmp_path, capsys):
    """As on a later torch that has renamed something."""
    before = nn.Module.__call__
    monkeypatch.setattr("whynan.watcher.hooks.optimizer_steps.UpdateHooks.install", fail)
    try:
        with contextlib.suppress(Injected), watch():
            closures(tmp_path)
        assert nn.Module.__call__ is before
        assert not torch.overrides._get_current_function_mode_stack()
    finally:
        for left in list(session._active):
            left.end()


def test_a_block_is_watched_without_a_temporary_folder(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    try:
        assert diagnose(dividing_by_zero).cause == "zero-division"
    finally:
        for left in list(session._active):
            left.end()


def test_after_stepping_aside_the_watcher_stops_nothing(monkeypatch, capsys):
    monkeypatch.setattr("whynan.watcher.hooks.recorder.Recorder.register", fail)
    with watch():
        model = dividing_by_zero()
    assert model.weight.isnan().all()
    assert capsys.readouterr().err.count("stopped watching") == 1


def test_stepping_aside_survives_a_closed_standard_error(monkeypatch, tmp_path):
    expected, closed = outcome(closures, tmp_path), io.StringIO()
    closed.close()
    monkeypatch.setattr("whynan.watcher.hooks.recorder.Recorder.register", fail)
    with contextlib.redirect_stderr(closed), watch():
        torch.testing.assert_close(outcome(closures, tmp_path), expected, rtol=0, atol=0)


def test_stepping_aside_without_a_standard_error_leaves_standard_output_alone(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr("whynan.watcher.hooks.recorder.Recorder.register", fail)
    with contextlib.redirect_stderr(None), watch():
        closures(tmp_path)
    assert capsys.readouterr().out == ""


def writing_a_mask(folder):
    """Healthy, but only a replay can tell that the infinity in the buffer is a literal."""
    model = nn.Sequential(nn.Linear(4, 2), nn.Dropout())
    model.register_buffer("mask", torch.zeros(2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(3):
        optimizer.zero_grad()
        loss = model(torch.randn(6, 4)).square().mean()
        if step == 1:
            model.mask[0] = float("-inf")
        loss.backward()
        optimizer.step()
    return model.state_dict(), model[0].weight.grad


STAGES = [
    "whynan.replay.reproducer.Reproducer.run",
    "whynan.replay.tracer.Tracer.__torch_dispatch__",
    "whynan.trace.slicing.follow",
    "whynan.diagnose.birth.births.blame",
    "whynan.investigate.report_of",
]


@pytest.mark.parametrize("target", [None, *STAGES, "whynan.investigate.investigate"])
def test_an_error_in_the_diagnosis_of_a_harmless_value_changes_nothing(target, monkeypatch, tmp_path, capsys):
    expected = outcome(writing_a_mask, tmp_path)
    if target is not None:
        monkeypatch.setattr(target, fail)
    with watch():
        result = outcome(writing_a_mask, tmp_path)
    torch.testing.assert_close(result, expected, rtol=0, atol=0)
    assert len(capsys.readouterr().err.splitlines()) <= (target is not None)


def dividing_by_zero(model=None):
    model = model or nn.Linear(4, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    (model(torch.randn(6, 4)) * 0 / torch.zeros(2)).mean().backward()
    optimizer.step()
    return model


@pytest.mark.parametrize(
    "target",
    [
        *STAGES[:-1],
        "whynan.fixes.search.FixSearch.run",
        "whynan.portable.write",
        "whynan.report.previews.make",
        "whynan.report.page.render",
        "whynan.incident.store.mark_complete",
    ],
)
def test_an_error_in_the_diagnosis_of_a_real_fault_still_stops_with_the_weights_intact(target, monkeypatch, tmp_path):
    model = nn.Linear(4, 2)
    before = model.weight.clone()
    monkeypatch.setattr(target, fail)
    diagnose(lambda: dividing_by_zero(model), incident=True, out=tmp_path, fix_seconds=0.01)
    assert torch.equal(model.weight, before)
    assert [report["step"] for report in reports_in(tmp_path)] == [0]


def test_warnings_as_errors_do_not_make_the_watcher_step_aside(tmp_path, capsys):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with watch():
            for program in (mixed_precision, closures, updating_by_hand, writing_a_mask):
                program(tmp_path)
        assert diagnose(dividing_by_zero).cause == "zero-division"
    assert capsys.readouterr().err == ""
