"""What differs on a GPU. The first tests take the same route on the CPU; the rest need CUDA and skip without it."""

import functools
import sys
import warnings

import pytest
import torch
from harness import diagnose, replay_exactness
from torch import nn

import whynan
from whynan.backend import tensors, torch_compat

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture
def transfers(monkeypatch):
    """Treat the CPU as a device that has to be waited for, and count the waits."""
    counted, transfer = [], tensors.transfer
    monkeypatch.setattr(tensors, "is_host", lambda tensor: False)
    monkeypatch.setattr(tensors, "transfer", lambda figures: counted.append(1) or transfer(figures))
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


@pytest.mark.parametrize(("kind", "waits"), [(torch.optim.AdamW, 1), (torch.optim.RMSprop, 1), (torch.optim.Rprop, 2)])
def test_one_wait_per_update_or_two_if_its_result_has_to_be_checked(kind, waits, transfers):
    model = Masked()
    optimizer = kind(model.parameters())
    with whynan.watch(incident=False):
        steps(model, optimizer, 2)
        transfers.clear()
        steps(model, optimizer, 5)
        assert len(transfers) == 5 * waits


def test_a_fault_in_an_update_is_found_on_a_device(transfers):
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
@pytest.mark.skipif("standin" in sys.modules, reason="the stand-in has no CUDA graphs")
def test_a_cuda_graph_is_captured_undisturbed(capsys):
    model, x = nn.Linear(4, 1).cuda(), torch.rand(2, 4, device="cuda")
    with whynan.watch(incident=False), torch.no_grad():
        expected, graph = model(x), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            output = model(x)
        graph.replay()
        assert output.equal(expected)
    assert capsys.readouterr().err == ""


def fit(loss_of, parameters, steps=1, make=lambda parameters: torch.optim.SGD(parameters, 0.01), **options):
    """The report of the fault in training on `loss_of(step)`."""
    optimizer = make(parameters)

    def block():
        for step in range(steps):
            optimizer.zero_grad(set_to_none=False)
            loss_of(step).backward()
            optimizer.step()

    return diagnose(block, **options)


def on_device(*values, dtype=None):
    return nn.Parameter(torch.tensor(values, device="cuda", dtype=dtype))


@needs_cuda
@pytest.mark.parametrize("options", [{"foreach": True}, {"fused": True}])
def test_a_bad_update_is_undone_and_explained_before_the_script_can_save_it(options):
    weight = on_device(1.0, 1.0)
    report = fit(
        lambda step: weight[0].square(), [weight], make=lambda p: torch.optim.Adam(p, eps=0, **options), fix_seconds=20
    )
    assert (report.step, report.phase, report.cause, report.weights) == (0, "optimizer", "zero-division", "restored")
    assert any(fix.helped and "eps" in fix.summary for fix in report.fixes)
    assert weight.tolist() == [1, 1]


@needs_cuda
def test_a_float64_loss_beyond_float32_is_healthy(capsys):
    weight = on_device(1e30, dtype=torch.float64)
    optimizer = torch.optim.SGD([weight], 0.25)
    with whynan.watch(incident=False):
        weight.square().sum().backward()
        optimizer.step()
    assert (weight.item(), capsys.readouterr().err) == (5e29, "")


@needs_cuda
@pytest.mark.parametrize("device", [0, "cuda:0"])
def test_numbers_drawn_on_the_device_outside_a_module_are_drawn_again(device):
    weight = on_device(1.0)
    torch.manual_seed(0)
    report = fit(lambda step: (weight / torch.randint(0, 20, (1,), device=device)).sum(), [weight], steps=500)
    assert (report.cause, report.birth.op) == ("zero-division", "aten.div.Tensor")


class Thinned(nn.Linear):
    def forward(self, x):
        kept = nn.functional.dropout(torch.ones_like(x), 0.5)
        return super().forward(x) / kept.sum(1, keepdim=True)


@needs_cuda
@pytest.mark.parametrize("route", ["parallel", "compiled"])
def test_a_dropout_mask_is_drawn_again_on_any_route(route):
    if route == "parallel" and torch.cuda.device_count() < 2:
        pytest.skip("needs two devices")
    torch.manual_seed(0)
    model, x = Thinned(6, 1).cuda(), torch.ones(2, 6, device="cuda")

    @functools.cache
    def wrapped():
        return nn.DataParallel(model) if route == "parallel" else torch.compile(lambda x: model(x), backend="eager")

    report = fit(lambda step: wrapped()(x).mean(), model.parameters(), steps=2000, fix_seconds=20)
    assert report.cause == "zero-division"
    assert any(fix.verified and "kept.sum" in fix.summary for fix in report.fixes), report.fixes


@needs_cuda
def test_cudnns_own_dropout_is_named_when_the_fault_does_not_recur():
    torch.manual_seed(0)
    model, x, seen = nn.LSTM(4, 4, 2, dropout=0.5).cuda(), torch.ones(3, 1, 4, device="cuda"), []

    class Matching(nn.Module):
        def forward(self, output):
            # The first output is kept, so this is 0 / 0 only for the masks that gave it.
            seen.append(output.detach())
            return (output - seen[0]).sum() / (output - seen[0]).abs().sum()

    report = fit(lambda step: Matching()(model(x)[0]), model.parameters())
    said = " ".join((report.detail, *report.unseen, *report.notes))
    assert report.cause == "zero-division" or ("LSTM" in said and "hardware" not in said)


@needs_cuda
@pytest.mark.parametrize("length", [11, 16])
def test_an_overflow_in_masked_attention_is_no_fault_of_the_mask(length):
    query = nn.Parameter(torch.full((1, 1, length, 8), 1e20, device="cuda"))
    allowed = torch.ones(length, length, dtype=torch.bool, device="cuda").tril()
    attend = nn.functional.scaled_dot_product_attention
    assert fit(lambda step: attend(query, query, query, allowed).mean(), [query]).cause == "overflow"


@needs_cuda
def test_a_fused_norm_is_replayed_by_its_own_kernel():
    model = nn.Sequential(nn.Linear(16, 16), nn.RMSNorm(16)).cuda()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with whynan.watch(incident=False):
        model(torch.rand(8, 16, device="cuda")).pow(3).mean().backward()
        assert replay_exactness(optimizer) == "exact"


@needs_cuda
def test_float8_weights_are_checked_without_widening_them_all():
    model = nn.Module()
    model.register_buffer("table", torch.zeros(32 << 20, dtype=torch.float8_e4m3fn, device="cuda"))
    state = {"table": model.table.clone()}
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with whynan.watch(incident=False):
        model.load_state_dict(state)
    assert torch.cuda.max_memory_allocated() - before <= model.table.nbytes


def test_autocast_on_apples_gpu_is_noticed():
    torch.set_autocast_enabled("mps", True)
    try:
        assert torch_compat.autocast_test(has_mps=True)()
    finally:
        torch.set_autocast_enabled("mps", False)
