"""Once a fault is certain, nothing cancels the stop or its incident, and watching never ends in silence."""

import contextlib
import inspect
import io
import os
import runpy
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from harness import diagnose, diagnose_script, reports_in, run_whynan, write_script
from torch import nn

import whynan
from whynan.support import progress
from whynan.support.sites import is_own

SABOTAGED = """
    import sys, torch
    from unittest import mock

    errors = {{"bug": KeyError("injected"), "memory": torch.OutOfMemoryError("injected")}}
    weight, rate = torch.ones(3, requires_grad=True), 0.1
    {sabotage}
    try:
        for scale in (1.0, 0.0, 1.0):
            (weight * scale).log().sum().backward()
            with torch.no_grad():
                weight -= rate * weight.grad
            weight.grad = None
    finally:
        print("finite" if weight.isfinite().all() else "spoiled")
"""
STAGES = [
    "session.responder.Responder._choose_policy",
    "session.notice.announce",
    "session.notice.record",
    "replay.replayer.Replayer.__init__",
    "trace.slicing.follow",
    "investigate.report_of",
    "session.ranks.Meeting.choose_writer",
    "report.terminal.show",
    "portable.write",
    "fixes.search.FixSearch.run",
    "report.page.render",
    "session.recovery.restore",
]


def assert_stopped_with_an_incident(done, folder):
    assert (done.returncode, done.stdout) == (3, "finite\n"), done.stderr
    assert [report["step"] for report in reports_in(folder)] == [1]
    assert "step 1" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.swallows_errors
@pytest.mark.parametrize("error", ["bug", "memory"])
@pytest.mark.parametrize("stage", STAGES)
def test_a_failure_at_any_stage_ends_with_status_3_and_an_incident(stage, error, tmp_path):
    sabotage = f"mock.patch('whynan.{stage}', side_effect=errors['{error}']).start()"
    write_script(tmp_path, SABOTAGED.format(sabotage=sabotage))
    assert_stopped_with_an_incident(run_whynan("--fix-seconds", "1", "train.py", cwd=tmp_path), tmp_path)


@pytest.mark.swallows_errors
@pytest.mark.parametrize(
    "sabotage",
    [
        "sys.modules.update(dict.fromkeys(['rich', 'jinja2', 'safetensors']))",
        "mock.patch('whynan.trace.slicing.follow', side_effect=KeyboardInterrupt).start()",
    ],
    ids=["missing packages", "ctrl-c"],
)
def test_a_missing_package_or_an_interrupt_does_not_cancel_the_stop(sabotage, tmp_path):
    write_script(tmp_path, SABOTAGED.format(sabotage=sabotage))
    assert_stopped_with_an_incident(run_whynan("train.py", cwd=tmp_path), tmp_path)


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_a_process_that_is_killed_in_its_diagnosis_leaves_an_incident_that_reruns(tmp_path):
    sabotage = (
        "import os; 'WHYNAN_REHEARSAL' in os.environ or "
        "mock.patch('whynan.trace.slicing.follow', lambda *_: os.kill(os.getpid(), 9)).start()"
    )
    write_script(tmp_path, SABOTAGED.format(sabotage=sabotage))
    done = run_whynan("train.py", cwd=tmp_path)
    assert (done.returncode, "a fault at step 1" in done.stderr) == (3, True)
    assert run_whynan("rerun", cwd=tmp_path).returncode == 3
    assert [report["cause"] for report in reports_in(tmp_path)] == ["unknown", "domain"]


def train(model, bad_steps=(1,), steps=3):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(steps):
        optimizer.zero_grad()
        (model(torch.ones(2, 3)) / torch.tensor(float(step not in bad_steps))).mean().backward()
        optimizer.step()


@contextlib.contextmanager
def on_each_call_of_the_response(action):
    """Calls `action((caller, callee))` for each call into whynan from the code that answers an alarm."""

    answering = tuple(os.sep + name for name in ("responder.py", "publishing.py", "investigate.py"))

    def listen(frame, event, _):
        # This hears a million calls in each diagnosis, so the cheapest tests come first.
        if event == "call" and (caller := frame.f_back.f_code).co_filename.endswith(answering):
            code = frame.f_code
            is_function = code.co_name.isidentifier() and not code.co_flags & inspect.CO_GENERATOR
            if is_function and is_own(code) and code.co_name != "stop":
                action((caller, code))

    sys.setprofile(listen)
    try:
        yield
    finally:
        sys.setprofile(None)


@pytest.mark.slow
def test_memory_may_run_out_in_any_call_that_the_response_makes(tmp_path):
    calls, lost = {}, {}

    def outcome(action, out):
        model = nn.Linear(3, 1)
        try:
            with whynan.watch(out=out, fix_seconds=0), on_each_call_of_the_response(action):
                train(model)
        except whynan.Fault as fault:
            return fault.report.step, bool(model.weight.isfinite().all()), len(reports_in(out))

    assert outcome(calls.setdefault, tmp_path / "plain") == (1, True, 1)
    assert len(calls) > 40
    for number, call in enumerate(calls):

        def inject(entered, call=call):
            if entered == call:
                raise MemoryError

        with contextlib.redirect_stderr(io.StringIO()):
            if (result := outcome(inject, tmp_path / str(number))) != (1, True, 1):
                lost[" -> ".join(code.co_qualname for code in call)] = result
    assert not lost, "\n".join(map(str, lost.items()))


GUARDED = """
    import math, sys, torch
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def fit():
        for width in (2.0, 1.0, 0.0, 1.0):
            loss = (model(torch.ones(3, 2)) / torch.tensor(width)).mean()
            {guard}
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    fit()
"""


@pytest.mark.parametrize(
    "guard",
    [
        "if not torch.isfinite(loss): sys.exit(0)",
        "if not math.isfinite(loss.item()): raise ValueError('giving up')",
        "assert loss.isfinite().all()",
        "if loss.isnan() or loss.isinf(): break",
        "if not math.isfinite(float(loss.detach())): return",
    ],
)
def test_a_script_that_gives_up_on_its_own_test_gets_a_full_report(guard, tmp_path):
    report = diagnose_script(write_script(tmp_path, GUARDED.format(guard=guard)))
    assert (report.step, report.cause, report.weights) == (2, "zero-division", "intact")
    assert report.birth.expression == "model(torch.ones(3, 2)) / torch.tensor(width)"


@pytest.mark.parametrize("ending", ["sys.exit(0)", "import os; os._exit(1)"])
def test_the_command_exits_3_when_the_script_gives_up(ending, tmp_path):
    write_script(tmp_path, GUARDED.format(guard=f"if not loss.isfinite(): {ending}"))
    assert run_whynan("--fix-seconds", "0", "train.py", cwd=tmp_path).returncode == 3
    assert [report["cause"] for report in reports_in(tmp_path)] == ["zero-division"]


@pytest.mark.parametrize("widths", ["(2.0, 1.0, 0.0, 1.0)", "(2.0, 1.0, 0.0)"])
def test_a_guard_that_only_drops_the_step_is_no_fault(widths, tmp_path, capsys):
    source = GUARDED.format(guard="if not loss.isfinite(): continue").replace("(2.0, 1.0, 0.0, 1.0)", widths)
    with whynan.watch(incident=False):
        runpy.run_path(str(write_script(tmp_path, source)))
    assert capsys.readouterr().err == ""


def test_clearing_a_meter_does_not_hide_an_infinite_loss():
    weight, meter = nn.Parameter(torch.ones(1)), torch.ones(1)
    optimizer = torch.optim.SGD([weight], 0.1)

    def block():
        (weight + torch.zeros(1).log()).sum().backward()
        meter.zero_()
        optimizer.step()

    assert diagnose(block).cause == "domain"


def test_a_different_fault_in_evaluation_is_no_repeat(tmp_path, monkeypatch):
    # With no allowance only the first repeat is judged, and the new fault before it must not have used that up.
    for name in ("_REPEAT_SECONDS", "_REPEAT_SHARE"):
        monkeypatch.setattr(f"whynan.watcher.checks.outputs.{name}", 0)

    class Ratio(nn.PReLU):
        def forward(self, x):
            return x / x

    class Root(nn.PReLU):
        def forward(self, x):
            return (x - 1).sqrt()

    with whynan.watch(on_fault="continue", out=tmp_path, fix_seconds=0), torch.no_grad():
        for model in (Ratio(), Root(), Ratio()):
            model(torch.zeros(2)).tolist()
    found = [(report["cause"], report["occurrences"]) for report in reports_in(tmp_path)]
    assert found == [("zero-division", 2), ("domain", 1)]


def test_the_same_line_failing_for_a_fresh_model_is_no_repeat(tmp_path):
    with whynan.watch(on_fault="continue", out=tmp_path, fix_seconds=0):
        train(nn.Linear(3, 1))
        train(nn.Linear(3, 1))
    assert [report["cause"] for report in reports_in(tmp_path)] == ["zero-division"] * 2


def test_the_fault_that_ends_a_run_has_an_incident_past_the_cap(tmp_path, capsys):
    def block():
        for _ in range(11):
            train(nn.Linear(3, 1))
        train(nn.Linear(3, 1), bad_steps=(0, 1, 2))

    diagnose(block, on_fault="skip", max_skips=1, incident=True, out=tmp_path)
    assert len(reports_in(tmp_path)) == 11
    assert capsys.readouterr().err.count("went Inf") == 12


def test_an_update_by_hand_is_watched_after_an_optimizers_stage():
    model = nn.Linear(3, 1)

    def block():
        train(model, bad_steps=())
        for scale in (1.0, 1.0, 1.0, 0.0):
            model.zero_grad()
            (model(torch.ones(2, 3)).abs() * scale).log().sum().backward()
            with torch.no_grad():
                model.weight -= 0.1 * model.weight.grad

    assert diagnose(block).cause == "domain"
    assert model.weight.isfinite().all()


def test_each_of_many_threads_that_train_in_turn_is_watched():
    def block():
        for fold in range(12):
            with ThreadPoolExecutor(1) as pool:
                pool.submit(train, nn.Linear(3, 1), (1,) if fold == 11 else ()).result()

    assert diagnose(block).cause == "zero-division"


def test_a_fault_is_not_lost_among_threads_that_train_at_once():
    models, turn = [nn.Linear(3, 1), nn.Linear(3, 1)], threading.Barrier(2)

    def work(model, bad_steps):
        turn.wait()
        train(model, bad_steps, steps=300)

    def block():
        with ThreadPoolExecutor(2) as pool:
            for result in [pool.submit(work, model, bad) for model, bad in zip(models, ((), (150,)), strict=True)]:
                result.result()

    diagnose(block)
    assert all(model.weight.isfinite().all() for model in models)


class Slow(nn.Linear):
    """Calls `in_replay` when it is run for the second time on a batch."""

    def __init__(self, in_replay):
        super().__init__(3, 1)
        self.in_replay, self.calls = in_replay, []

    def forward(self, x):
        self.calls.append(None)
        if len(self.calls) == 3:
            self.in_replay()
        return super().forward(x)


def test_a_long_diagnosis_says_what_it_is_doing(monkeypatch, capsys):
    monkeypatch.setattr(progress, "FIRST_WORD_SECONDS", 0.05)
    diagnose(lambda: train(Slow(lambda: time.sleep(0.5))))
    assert "s into the diagnosis)" in capsys.readouterr().err


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGUSR1")
def test_a_signal_handler_runs_after_the_diagnosis_and_sees_the_good_weights():
    model, saved = Slow(lambda: signal.raise_signal(signal.SIGUSR1)), []

    def save(*_):
        saved.append((model.weight.tolist(), len(model.calls)))

    before = signal.signal(signal.SIGUSR1, save)
    try:
        assert diagnose(lambda: train(model), fix_seconds=5).cause == "zero-division"
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert saved == [(model.weight.tolist(), len(model.calls))]
