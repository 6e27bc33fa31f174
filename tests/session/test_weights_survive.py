"""After a fault inside the update the weights are finite, however large. If not, no good file is saved over."""

import functools

import pytest
import torch
from harness import diagnose, reports_in, run_whynan, write_script
from trees import fingerprint

from whynan.backend import free_memory, trial_updates
from whynan.backend.optimizers import state_tensors

# Past the size up to which the weights are simply copied.
WIDTH = 2100


class Normalised(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter -= 0.01 * parameter.grad / parameter.grad.norm()


def by_hand(parameters):
    parameters = list(parameters)

    class NoOptimizer:
        def zero_grad(self):
            for parameter in parameters:
                parameter.grad = None

        @torch.no_grad()
        def step(self):
            for parameter in parameters:
                parameter -= 0.01 * parameter.grad / parameter.grad.norm()

    return NoOptimizer()


def spoil_second_moment(optimizer):
    for state in optimizer.state.values():
        state["exp_avg_sq"].fill_(-1)


def fault_in_update(make_optimizer, dtype=torch.float32, prepare=lambda optimizer: None, bad_step=2):
    """The report, and whether the weights are those from before the failing step."""
    torch.manual_seed(0)
    model, before = torch.nn.Linear(WIDTH, WIDTH, bias=False, dtype=dtype), []

    def train():
        optimizer = make_optimizer(model.parameters())
        for step in range(bad_step + 2):
            x = torch.ones(1, WIDTH, dtype=dtype) * (step != bad_step)
            loss = model(x).float().mean()
            if step == bad_step:
                before.append(model.weight.detach().numpy().copy())
                prepare(optimizer)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    report = diagnose(train)
    return report, torch.equal(model.weight, torch.from_numpy(before[0]))


def set_rate(optimizer):
    optimizer.param_groups[0]["lr"] = float("nan")


OWN_OPTIMIZERS = {
    "a first update in float16": {"make_optimizer": torch.optim.Adam, "dtype": torch.float16, "bad_step": 0},
    "a state that the script spoiled": {
        "make_optimizer": functools.partial(torch.optim.AdamW, lr=1e-6),
        "prepare": spoil_second_moment,
    },
    "a rate that is NaN": {"make_optimizer": torch.optim.SGD, "prepare": set_rate},
}


@pytest.mark.parametrize("name", OWN_OPTIMIZERS)
def test_with_torchs_own_optimizer_no_room_for_a_copy_is_needed(name, monkeypatch):
    monkeypatch.setattr("whynan.watcher.checks.update_results.snapshot_if_room", lambda *_: None)
    report, is_as_before = fault_in_update(**OWN_OPTIMIZERS[name])
    assert (report.weights, is_as_before) == ("intact", True)
    assert "about to reach" in report.symptom.text and report.cause != "unknown"


@pytest.mark.parametrize("make_optimizer", [Normalised, by_hand])
def test_any_other_update_is_undone(make_optimizer):
    report, is_as_before = fault_in_update(make_optimizer)
    assert (report.weights, is_as_before) == ("restored", True)


@pytest.mark.parametrize("kind", ["SGD", "Adam", "NAdam", "RMSprop", "Adafactor", "ASGD", "Rprop"])
def test_a_trial_gives_what_the_update_gives_and_changes_nothing(kind):
    torch.manual_seed(0)
    model = torch.nn.Linear(3, 3)
    optimizer = getattr(torch.optim, kind)(model.parameters(), lr=0.1)
    for _ in range(3):
        model(torch.randn(2, 3)).square().sum().backward()
        (trial,) = trial_updates.results(optimizer, None)
        optimizer.step()
        for parameter, key, tensor in trial:
            assert torch.equal(tensor, parameter if key is None else dict(state_tensors(optimizer, parameter))[key])


def test_with_no_room_the_report_says_so_and_the_stop_saves_over_no_good_file(tmp_path):
    script = f"""
        import os, tempfile, torch
        from whynan.backend import free_memory
        free_memory._free_on_host = lambda: 1 << 24
        class Normalised(torch.optim.SGD):
            def step(self):
                weight.data -= weight.grad / weight.grad.norm()
        weight = torch.nn.Parameter(torch.ones({WIDTH}, {WIDTH}))
        optimizer = Normalised([weight])
        with tempfile.TemporaryDirectory(dir=".."):
            try:
                (weight * 0).sum().backward()
                optimizer.step()
            finally:
                torch.save(weight, "saved/last.pt")
                os.remove("saved/older.pt")
                print("ended", file=open("log.txt", "a"), flush=True)
    """
    (saved := tmp_path / "job/saved").mkdir(parents=True)
    for name in ("last.pt", "older.pt"):
        (saved / name).write_text("good")
    before = fingerprint(saved)
    done = run_whynan(write_script(saved.parent, script), cwd=saved.parent)
    assert done.returncode == 3 and fingerprint(saved) == before
    assert "no room to copy them" in done.stderr and "saved/last.pt, saved/older.pt" in done.stderr
    assert (saved.parent / "log.txt").read_text() == "ended\n" and [path.name for path in tmp_path.iterdir()] == ["job"]
    (held,) = (path for path in tmp_path.rglob("whynan-after-stop-*/files/**/saved/last.pt"))
    assert torch.load(held).isnan().all()


def test_a_stop_that_holds_writes_back_still_completes_an_earlier_incident(tmp_path):
    script = """
        import torch
        net = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        for step in range(4):
            if step == 3:
                net.weight.data.fill_(torch.nan)
            net(torch.ones(1, 2)).sum().backward()
            optimizer.step()
            with torch.no_grad():
                print(net(torch.zeros(1, 2) / 0).mean().item())
    """
    done = run_whynan("--fix-seconds=0", write_script(tmp_path, script), cwd=tmp_path)
    reports = {report["stage"]: report for report in reports_in(tmp_path)}
    assert (reports["evaluation"]["occurrences"], reports["training"]["weights"]) == (3, "non-finite")
    assert "kept as they were" not in done.stderr


def test_the_idle_part_of_a_cuda_graphs_pool_is_not_spare(monkeypatch):
    """Neither a CPU nor the stand-in has graphs, so the figures are given, in the form that torch documents."""
    segments = [((0, 0), 0, 300), ((0, 1), 0, 200), ((2, 0), 0, 100), ((0, 1), 1, 500)]
    snapshot = [{"segment_pool_id": p, "device": d, "total_size": n, "allocated_size": 50} for p, d, n in segments]
    figures = {
        "mem_get_info": (400, 1000),
        "memory_allocated": 150,
        "memory_reserved": 600,
        "memory_snapshot": snapshot,
    }
    for name, figure in (figures | {"max_memory_allocated": 250, "get_per_process_memory_fraction": 1.0}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, figure=figure: figure, raising=False)
    monkeypatch.setattr(free_memory, "_graphs_captured", 0)
    assert free_memory.spare_bytes(torch.device("cuda", 0)) == 750
    free_memory.note_graph_capture()
    assert free_memory.spare_bytes(torch.device("cuda", 0)) == 550


def test_a_schedulers_memory_limit_counts_and_is_shared_by_the_ranks(tmp_path, monkeypatch):
    (group := tmp_path / "job_1").mkdir()
    for name, text in (("memory.max", "1000"), ("memory.current", "300"), ("memory.stat", "inactive_file 100")):
        (group / name).write_text(text)
    (tmp_path / "own").write_text("0::/job_1/step_0\n")
    monkeypatch.setattr(free_memory, "_CGROUP_ROOT", str(tmp_path))
    monkeypatch.setattr(free_memory, "_OWN_CGROUPS", str(tmp_path / "own"))
    monkeypatch.setattr(free_memory, "_cgroups", free_memory._cgroups.__wrapped__)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert free_memory.spare_bytes() == 200
