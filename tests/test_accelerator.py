"""What differs on a GPU. The first tests take the same route on the CPU; the rest need CUDA and skip without it."""

import warnings

import pytest
import torch
from support import diagnose, replay_exactness, reports_in, run_whynan, write_script
from torch import nn

import whynan
from whynan.watcher import finiteness

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture
def transfers(monkeypatch):
    """Treat the CPU as a device that has to be waited for, and count the waits."""
    counted, transfer = [], finiteness.transfer
    monkeypatch.setattr(finiteness, "is_host", lambda tensor: False)
    monkeypatch.setattr(finiteness, "transfer", lambda figures: counted.append(1) or transfer(figures))
    return counted


class Masked(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.2), nn.Linear(4, 2))
        self.register_buffer("mask", torch.tensor([0.0, -torch.inf]))

    def forward(self, x):
        return (super().forward(x) + self.mask).logsumexp(1)


def steps(model, optimizer, count, micro_batches=2):
    for _ in range(count):
        optimizer.zero_grad()
        for _ in range(micro_batches):
            model(torch.rand(8, 4, device=model.mask.device)).square().mean().backward()
        optimizer.step()


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.RMSprop])
def test_one_wait_per_update(kind, transfers):
    model = Masked()
    optimizer = kind(model.parameters())
    with whynan.watch(incident=False):
        steps(model, optimizer, 2)
        transfers.clear()
        steps(model, optimizer, 5)
        assert len(transfers) == 5


def test_a_fault_in_an_update_is_found_from_the_next_ones_wait(transfers):
    weight = nn.Parameter(torch.ones(2))
    optimizer = torch.optim.Adagrad([weight], eps=0)

    def block():
        for _ in range(3):
            optimizer.zero_grad()
            weight[0].square().backward()
            optimizer.step()

    report = diagnose(block)
    assert (report.step, report.phase, report.cause, report.weights) == (0, "optimizer", "zero-division", "restored")
    assert weight.tolist() == [1, 1]


@needs_cuda
def test_syncs_per_step_on_cuda():
    model = Masked().cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    with whynan.watch(incident=False), warnings.catch_warnings(record=True) as caught:
        steps(model, optimizer, 2)
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            steps(model, optimizer, 5)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("synchronizing CUDA operation" in str(warning.message) for warning in caught) == 5


@needs_cuda
def test_dropout_on_the_device_replays_exactly():
    model = Masked().cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    with whynan.watch(incident=False):
        steps(model, optimizer, 1)
        optimizer.zero_grad()
        model(torch.rand(8, 4, device="cuda")).mean().backward()
        assert replay_exactness(optimizer) == "exact"


@needs_cuda
def test_an_overflow_under_cuda_autocast():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)).cuda()
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cuda")

    def block():
        with torch.autocast("cuda", dtype=torch.float16):
            loss = model(torch.full((2, 4), 7e4, device="cuda")).mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)

    report = diagnose(block)
    assert (report.cause, report.birth.module) == ("overflow", "0")


@needs_cuda
def test_backward_on_the_devices_thread_is_blamed_on_the_forward_line():
    weight = torch.zeros(2, device="cuda", requires_grad=True)
    optimizer = torch.optim.SGD([weight], 0.1)

    def block():
        weight.sqrt().sum().backward()
        optimizer.step()

    report = diagnose(block)
    assert (report.phase, report.birth.expression) == ("backward", "weight.sqrt()")


@needs_cuda
def test_a_cuda_graph_is_captured_undisturbed(capsys):
    model, x = nn.Linear(4, 1).cuda(), torch.rand(2, 4, device="cuda")
    with whynan.watch(incident=False), torch.no_grad():
        expected, graph = model(x), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            output = model(x)
        graph.replay()
        assert output.equal(expected)
    assert capsys.readouterr().err == ""


@needs_cuda
def test_a_device_side_assert_is_reported_and_rerun_finds_the_birth(tmp_path):
    write_script(
        tmp_path,
        """
        import torch
        logits = torch.nn.Linear(2, 2).cuda()(torch.ones(1, 2, device="cuda"))
        weights = (logits * 0).abs()
        print(torch.multinomial(weights / weights.sum(), 1).item())
        """,
    )
    run_whynan("train.py", cwd=tmp_path)
    assert reports_in(tmp_path)[0]["symptom"]["kind"] == "device"
    assert run_whynan("rerun", cwd=tmp_path).returncode == 3
    assert reports_in(tmp_path)[1]["birth"]["expression"] == "weights / weights.sum()"
