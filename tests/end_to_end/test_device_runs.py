"""Whole runs on a device, each in its own process: they fill the device's memory, or end it with an assert."""

import pytest
from harness import reports_in, run_whynan, write_script

# Leaves `spare` times the step's own peak free, on the stand-in or on a card of any size.
CROWDED = """
    import torch
    from torch import nn

    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear({width}, {width}), nn.Tanh()) for _ in range(8))).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    x = torch.rand({rows}, {width}, device="cuda")
    for step in range(4):
        if step == 2:
            torch.cuda.empty_cache()
            peak = torch.cuda.max_memory_allocated()
            needed = peak * (1 + {spare}) - torch.cuda.memory_reserved()
            ballast = torch.empty(int(torch.cuda.mem_get_info()[0] - needed), dtype=torch.uint8, device="cuda")
        counts = torch.ones({rows}, device="cuda")
        counts[1] = step != 3
        optimizer.zero_grad()
        (model(x).square().sum(1) / counts).mean().backward()
        optimizer.step()
"""


@pytest.fixture
def run(cuda_variables, tmp_path):
    def run(source, *options, **variables):
        write_script(tmp_path, source)
        variables = {**cuda_variables, "STANDIN_MEMORY_MB": "1024", **variables}
        done = run_whynan("--fix-seconds", "0", *options, "train.py", cwd=tmp_path, variables=variables)
        assert "stopped watching" not in done.stderr
        return done, reports_in(tmp_path)

    return run


@pytest.mark.fills_the_card
def test_the_birth_is_found_on_a_card_that_is_full_of_activations(run):
    done, (report,) = run(CROWDED.format(width=64, rows=65536, spare=0.25))
    assert (done.returncode, report["cause"], report["samples"][0]["position"]) == (3, "zero-division", 1)


@pytest.mark.fills_the_card
def test_fixes_are_tried_on_a_card_that_is_full_of_weights(run):
    done, (report,) = run(CROWDED.format(width=1024, rows=4, spare=0.1), "--fix-seconds", "60")
    assert (done.returncode, report["weights"]) == (3, "intact")
    assert any(fix["verified"] for fix in report["fixes"])


@pytest.mark.fills_the_card
def test_a_card_with_no_room_at_all_still_stops_with_an_incident(run):
    done, (report,) = run(CROWDED.format(width=64, rows=65536, spare=0.02))
    assert (done.returncode, report["step"]) == (3, 3)


def test_a_large_batch_is_kept_when_only_its_copy_on_the_device_lives_on(run):
    source = """
        import numpy, torch
        model = torch.nn.Linear(1024, 1).cuda()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        x = torch.from_numpy(numpy.ones((66000, 1024), "float32"))
        x = x.to("cuda")
        (model(x) / (x[:, :1] - 1)).mean().backward()
        optimizer.step()
    """
    _, (report,) = run(source, STANDIN_MEMORY_MB="4096")
    assert report["birth"]["expression"] == "model(x) / (x[:, :1] - 1)"


@pytest.mark.parametrize("draw", ["torch.bernoulli(chances)", "torch.poisson(chances)"])
def test_no_probe_gives_a_kernel_what_it_asserts_on(draw, run):
    source = f"""
        import torch
        weight = torch.ones(3, device="cuda", requires_grad=True)
        optimizer = torch.optim.SGD([weight], 0.1)
        chances = (weight.detach() - 1).relu()
        try:
            (weight / {draw}).sum().backward()
            optimizer.step()
        finally:
            print(weight.sum().item())
    """
    done, (report,) = run(source)
    assert (done.returncode, done.stdout, report["cause"]) == (3, "3.0\n", "zero-division")


@pytest.mark.parametrize("as_cublas", ["0", "1"])
def test_an_assert_that_surfaces_later_gets_an_incident_and_rerun_finds_the_birth(
    as_cublas, run, cuda_variables, tmp_path
):
    source = """
        import torch
        model = torch.nn.Linear(2, 2).cuda()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for scale in (1.0, 0.0):
            scores = model(torch.ones(3, 2, device="cuda")).abs() * scale
            shares = scores / scores.sum(1, keepdim=True)
            torch.nn.functional.binary_cross_entropy(shares, torch.ones_like(shares)).backward()
            optimizer.step()
    """
    done, (report,) = run(source, STANDIN_ASSERT_AS_CUBLAS=as_cublas)
    assert (done.returncode, report["symptom"]["kind"]) == (3, "device")
    assert "torch" in report["environment"]
    assert run_whynan("rerun", cwd=tmp_path, variables=cuda_variables).returncode == 3
    assert reports_in(tmp_path)[1]["birth"]["expression"] == "scores / scores.sum(1, keepdim=True)"


def test_the_rerun_of_an_index_out_of_range_shows_the_scripts_own_line(run, cuda_variables, tmp_path):
    source = """
        import torch
        table = torch.nn.Embedding(3, 2).cuda()
        print(table(torch.tensor([3], device="cuda")).sum().item())
    """
    run(source)
    again = run_whynan("rerun", cwd=tmp_path, variables=cuda_variables)
    assert "index that is out of range" in again.stderr
    assert "did not recur" not in again.stderr


def test_light_checks_running_statistics(run):
    source = """
        import torch
        model = torch.nn.BatchNorm1d(2).cuda()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(5):
            x = torch.rand(4, 2, device="cuda")
            if step == 1:
                model(x / 0)
            model(x).sum().backward()
            optimizer.step()
    """
    done, (report,) = run(source, "--light")
    assert (done.returncode, report["symptom"]["kind"]) == (3, "buffer")


def test_the_kernel_is_not_blamed_for_a_sum_that_overflows_in_some_orders(run):
    source = """
        import torch
        parts = torch.tensor([4e4, -4e4] * 3, dtype=torch.float16, device="cuda", requires_grad=True)
        optimizer = torch.optim.SGD([parts], 0.0)
        for step in range(200):
            total = parts.new_zeros(1).index_add(0, torch.zeros(6, dtype=torch.long, device="cuda"), parts)
            total.sum().backward()
            optimizer.step()
    """
    done, reports = run(source, STANDIN_JITTER="1")
    if not reports:
        pytest.skip("this device always added in an order that stays finite")
    assert (done.returncode, reports[0]["cause"] != "kernel") == (3, True)


@pytest.mark.parametrize("searches", [True, False])
def test_a_fault_that_does_not_recur_names_cudnns_search_only_if_that_is_on(searches, run):
    source = f"""
        import torch
        torch.backends.cudnn.benchmark = {searches}
        class Net(torch.nn.Conv1d):
            divisors = [1.0, 1.0, 0.0]
            def forward(self, x):
                return super().forward(x) / (self.divisors.pop(0) if self.divisors else 1.0)
        model = Net(2, 2, 3).cuda()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(5):
            model(torch.rand(4, 2, 8, device="cuda")).sum().backward()
            optimizer.step()
    """
    _, (report,) = run(source)
    assert (report["replay"], "cudnn.benchmark` is on" in str(report)) == ("vanished", searches)
