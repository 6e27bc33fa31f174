"""A diagnosis changes nothing, a skip is the script's own skip, and a stop hangs nobody."""

import copy
import ctypes
import gc
import sys
import weakref

import numpy
import pytest
import torch
from harness import diagnose, diagnose_script, reports_in, run_whynan, write_script
from torch import nn

import whynan
from whynan.backend import free_memory


class NativeDescent(torch.optim.Optimizer):
    """Writes through a pointer, as a fused extension does, so torch sees no write."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            moved = (parameter.detach() - 0.1 * parameter.grad).contiguous()
            ctypes.memmove(parameter.data_ptr(), moved.data_ptr(), moved.nbytes)


class Shrinking(torch.optim.Optimizer):
    """Moves the weights even where they have no gradient, and counts its steps in Python."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})
        self.count = 0

    @torch.no_grad()
    def step(self):
        self.count += 1
        for parameter in self.param_groups[0]["params"]:
            parameter.mul_(1 - 0.01 * self.count).sub_(0.1 * parameter.grad.sign())


class Noisy(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 1))
        self.generator = torch.Generator().manual_seed(1)

    def forward(self, x):
        return super().forward(x + 0.1 * torch.rand(x.shape, generator=self.generator))


def train(make_optimizer, by_hand=False, steps=5, with_closure=False):
    """The third step is bad. Returns all that a script could save afterwards."""
    torch.manual_seed(0)
    model, heard = Noisy(), []
    optimizer = make_optimizer(model.parameters())
    optimizer.register_step_post_hook(lambda *_: heard.append(len(heard)))

    def state():
        counts = len(heard), getattr(optimizer, "count", 0)
        return model.state_dict(), optimizer.state_dict()["state"], model.generator.get_state(), counts

    train.state = state
    for step, x in enumerate(torch.rand(5, 4, 3)[:steps]):

        def closure(x=x, step=step):
            optimizer.zero_grad()
            loss = (model(x).square() / torch.tensor([1.0, 1, 1, step != 2])[:, None]).mean()
            loss.backward()
            return loss

        if with_closure and not (by_hand and step == 2):
            optimizer.step(closure)
        elif closure().isfinite() if by_hand else closure() is not None:
            optimizer.step()
    return copy.deepcopy(state())


OPTIMIZERS = {
    "native": NativeDescent,
    "own": Shrinking,
    "adamw": lambda parameters: torch.optim.AdamW(parameters, weight_decay=0.5),
    "momentum": lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9),
}


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_skip_is_the_scripts_own_skip_even_after_fixes_were_tried(name):
    with whynan.watch(on_fault="skip", incident=False, fix_seconds=10):
        watched = train(OPTIMIZERS[name])
    assert_same(watched, train(OPTIMIZERS[name], by_hand=True))


@pytest.mark.parametrize("make", [torch.optim.Adam, lambda parameters: torch.optim.LBFGS(parameters, max_iter=1)])
def test_a_step_with_a_closure_is_skipped_too(make):
    with whynan.watch(on_fault="skip", incident=False, fix_seconds=0):
        watched = train(make, with_closure=True)
    expected = train(make, by_hand=True, with_closure=True)
    assert_same((watched[0], watched[2:]), (expected[0], expected[2:]))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_stop_leaves_the_weights_and_the_optimizer_as_the_last_good_step_did(name):
    expected = train(OPTIMIZERS[name], steps=2)
    report = diagnose(lambda: train(OPTIMIZERS[name]), fix_seconds=10)
    model, optimizer, _, counts = train.state()
    assert_same((model, optimizer, counts), (expected[0], expected[1], expected[3]))
    assert report.weights == "intact"
    assert any(fix.verified for fix in report.fixes)


def test_gradients_can_be_read_after_a_skip():
    weight = nn.Parameter(torch.zeros(1))
    optimizer = torch.optim.SGD([weight], 0.1)
    with whynan.watch(on_fault="skip", incident=False, fix_seconds=0):
        weight.sqrt().sum().backward()
        optimizer.step()
    assert (weight.item(), weight.grad.item()) == (0, torch.inf)


def test_raise_fails_one_trial_and_the_sweep_goes_on(tmp_path):
    write_script(
        tmp_path,
        """
        import sys, torch, whynan

        def trial(offset):
            weight = torch.nn.Parameter(torch.zeros(1))
            optimizer = torch.optim.SGD([weight], 0.01)
            for _ in range(2):
                optimizer.zero_grad()
                (weight + offset).log().sum().backward()
                optimizer.step()
            return "done"

        for offset in (1.0, 0.0, 2.0, -1.0, 3.0):
            try:
                print(trial(offset))
            except whynan.Fault as fault:
                print(fault.report.value, fault.incident.is_dir())
        if len(sys.argv) > 1:
            trial(0.0)
        """,
    )
    done = run_whynan("--on-fault", "raise", "--fix-seconds", "0", "train.py", cwd=tmp_path)
    assert (done.returncode, done.stdout.splitlines()) == (0, ["done", "Inf True", "done", "NaN True", "done"])
    assert len(reports_in(tmp_path)) == 2
    assert run_whynan("--on-fault", "raise", "--fix-seconds", "0", "train.py", "more", cwd=tmp_path).returncode == 3


def test_raise_reaches_a_handler_inside_a_block_with_the_weights_intact():
    with whynan.watch(on_fault="raise", incident=False, fix_seconds=0):
        with pytest.raises(whynan.Fault, match="went Inf"):
            train(torch.optim.Adam)
        weights = train.state()[0]
        assert_same(weights, train(torch.optim.Adam, steps=2)[0])


WORKERS = """
    import multiprocessing, sys, threading, torch
    from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
    from multiprocessing.pool import ThreadPool

    def fit(offset):
        weight, rate = torch.zeros(1, requires_grad=True), 0.01
        for _ in range(10):
            (weight + offset).log().sum().backward()
            weight.data -= rate * weight.grad
        return offset

    def through_a_queue(kind, results):
        kind(target=lambda: results.put(fit(0.0))).start()
        results.get()

    def swallowing():
        optimizer = torch.optim.SGD([weight := torch.zeros(1, requires_grad=True)], 0.1)
        while True:
            try:
                weight.log().sum().backward()
                optimizer.step()
            except:
                pass

    if __name__ == "__main__":
        forking = multiprocessing.get_context("fork")
        {run}
        print("went on")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the workers are forked")
@pytest.mark.parametrize(
    "run",
    [
        "forking.Pool(2).map(fit, [1.0, 0.0, 2.0])",
        "multiprocessing.get_context('spawn').Pool(1).map(fit, [0.0])",
        "list(ProcessPoolExecutor(2, forking).map(fit, [1.0, 0.0]))",
        "ThreadPool(1).map(fit, [1.0, 0.0])",
        "list(ThreadPoolExecutor(1).map(fit, [1.0, 0.0]))",
        "through_a_queue(forking.Process, forking.Queue())",
        "through_a_queue(threading.Thread, __import__('queue').Queue())",
        "swallowing()",
    ],
)
def test_a_stop_ends_whoever_waits_for_the_worker(run, tmp_path):
    write_script(tmp_path, WORKERS.format(run=run))
    done = run_whynan("--fix-seconds", "0", "train.py", cwd=tmp_path, timeout=100)
    assert (done.returncode, done.stdout) == (3, ""), done.stderr
    assert [report["cause"] for report in reports_in(tmp_path)] == ["domain"]


def test_a_large_input_is_not_kept_alive_when_memory_is_short(monkeypatch):
    monkeypatch.setattr(free_memory, "spare_bytes", lambda device=None: 1 << 20)
    model = nn.Linear(1024, 1)
    with whynan.watch(incident=False):
        batch = torch.from_numpy(torch.ones(8192, 1024).numpy())
        model(batch).sum().backward()
        alive = weakref.ref(batch)
        del batch
        assert alive() is None


def test_a_short_name_for_torch_is_not_taken_for_an_operand(tmp_path):
    source = """
        import torch as t
        shares = t.zeros(2, requires_grad=True)
        optimizer = t.optim.SGD([shares], 0.1)
        t.log(shares).sum().backward()
        optimizer.step()
    """
    report = diagnose_script(write_script(tmp_path, source), fix_seconds=10)
    assert report.detail.startswith("`shares` is 0")
    assert report.fixes[0].summary.startswith("t.log(shares")


def test_modules_are_named_after_the_collector_was_frozen():
    def block():
        model = nn.Sequential(nn.Identity(), nn.Sequential(nn.Linear(2, 2)))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        nn.init.constant_(model[1][0].weight, 3e38)
        gc.freeze()
        model[1](torch.ones(1, 2)).sum().backward()
        optimizer.step()

    try:
        assert diagnose(block).birth.module == "1.0"
    finally:
        gc.unfreeze()


def test_a_warm_up_that_ended_long_ago_is_not_listed_as_a_change():
    weight = nn.Parameter(torch.ones(1))
    optimizer = torch.optim.SGD([weight], 1e-3)

    def block():
        for step in range(200):
            optimizer.param_groups[0]["lr"] = 1e-3 * min(1, (step + 0.01) / 5)
            optimizer.zero_grad()
            (weight / torch.tensor(float(step < 199))).sum().backward()
            optimizer.step()

    assert not [change for change in diagnose(block).changes if "learning rate" in change]


def test_an_error_that_says_finite_is_not_blamed_on_memory_that_set_up_has_written_over():
    with pytest.raises(RuntimeError, match="finite"), whynan.watch(incident=False):
        weight = nn.Parameter(torch.from_numpy(numpy.full(4, numpy.nan, "f4")))  # As fresh memory may be.
        nn.init.uniform_(weight)
        raise RuntimeError("g++ -fno-finite-math-only failed")
