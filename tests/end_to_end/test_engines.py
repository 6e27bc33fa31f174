"""DeepSpeed at two ranks, and optimizers whose state is of their own tensor types."""

import importlib.util
import socket
import sys

import pytest
import torch
from harness import diagnose, reports_in, run_python, run_whynan, write_script

pytestmark = pytest.mark.slow
needs_deepspeed = pytest.mark.skipif(
    importlib.util.find_spec("deepspeed") is None or sys.platform != "linux", reason="needs DeepSpeed, on Linux"
)

SCRIPT = """
    import json, os, sys
    import torch, torch.distributed as dist, torch.multiprocessing as mp
    from torch import nn

    os.environ["DS_ACCELERATOR"] = "cpu"
    if os.path.exists("renamed"):
        sys.modules["whynan.backend.engines"].UPDATE = "_renamed_since"
    import deepspeed

    # Its shared-memory extension would have to be compiled.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    # torch's CPU kernels take float16 on any processor, but DeepSpeed allows it only on some.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    STAGE, DTYPE, BAD_STEPS, PORT = int(sys.argv[1]), sys.argv[2], json.loads(sys.argv[3]), sys.argv[4]

    class Net(nn.Sequential):
        def forward(self, x):
            hidden = self[0](x)
            return self[1](hidden / x.sum(1, keepdim=True))

    def work(rank):
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=PORT)
        dist.init_process_group("gloo", "file://" + os.path.abspath("store"), world_size=2, rank=rank)
        torch.manual_seed(0)
        model = Net(nn.Linear(4, 8), nn.Linear(8, 1))
        zero = {"stage": STAGE, "reduce_bucket_size": 100, "allgather_bucket_size": 100}
        config = {"train_micro_batch_size_per_gpu": 3, "zero_optimization": zero}
        config |= {"bf16": {"enabled": DTYPE == "bf16"}, "fp16": {"enabled": DTYPE == "fp16"}}
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
        if os.path.exists("saved"):
            engine.load_checkpoint("saved")
            os.write(1, f"resumed at {engine.global_steps}\\n".encode())
        for step in range(engine.global_steps, 8):
            torch.manual_seed(10 * step + rank)
            x = torch.rand(3, 4) + 1
            if rank == 1 and step in BAD_STEPS:
                x[2] = 0
            loss = engine(x.to(next(engine.parameters()).dtype)).float().square().mean()
            engine.backward(loss)
            engine.step()
        os.write(1, f"result {rank} {loss.item()}\\n".encode())

    if __name__ == "__main__":
        mp.start_processes(work, nprocs=2, start_method="fork")
"""


def run(folder, stage, dtype, bad_steps, *options, is_watched=True):
    write_script(folder, SCRIPT)
    (folder / "store").unlink(missing_ok=True)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    script = "train.py", stage, dtype, bad_steps, port
    if is_watched:
        done = run_whynan("run", "--fix-seconds", "5", *options, "--", sys.executable, *script, cwd=folder)
    else:
        done = run_python(*script, cwd=folder)
    assert "stopped watching" not in done.stderr
    return done, sorted(line for line in done.stdout.splitlines() if line.startswith("result"))


@needs_deepspeed
@pytest.mark.parametrize(("stage", "dtype"), [(2, "fp32"), (2, "bf16"), (2, "fp16"), (3, "fp32"), (3, "bf16")])
def test_zero_names_the_rank_the_line_and_the_sample(stage, dtype, tmp_path):
    done, _ = run(tmp_path, stage, dtype, [5])
    (report,) = reports_in(tmp_path)
    assert (done.returncode, report["rank"], report["step"], report["cause"]) == (3, 1, 5, "zero-division"), done.stderr
    assert report["birth"]["expression"] == "hidden / x.sum(1, keepdim=True)"
    assert [sample["position"] for sample in report["samples"]] == [2]


@needs_deepspeed
@pytest.mark.parametrize(("stage", "dtype"), [(2, "fp16"), (3, "bf16")])
def test_a_healthy_zero_run_is_left_alone(stage, dtype, tmp_path):
    done, results = run(tmp_path, stage, dtype, [])
    assert (done.returncode, "whynan" in done.stderr, len(results)) == (0, False, 2), done.stderr
    assert run(tmp_path, stage, dtype, [], is_watched=False)[1] == results


@needs_deepspeed
def test_a_release_that_cannot_be_watched_gets_one_line_from_each_rank_and_trains_on(tmp_path):
    (tmp_path / "renamed").touch()
    done, results = run(tmp_path, 2, "fp16", [])
    said = [line for line in done.stderr.splitlines() if "whynan" in line]
    notice = "whynan: this release of DeepSpeed has no DeepSpeedEngine._renamed_since. This process runs unwatched."
    assert (done.returncode, len(results), "".join(said)) == (0, 2, notice * 2)


@needs_deepspeed
@pytest.mark.parametrize("stage", [2, 3])
def test_a_zero_run_goes_on_after_its_diagnosis_as_it_would_have(stage, tmp_path):
    done, results = run(tmp_path, stage, "fp16", [5], "--on-fault", "skip")
    assert (done.returncode, len(reports_in(tmp_path)), len(results)) == (0, 1, 2), done.stderr
    assert run(tmp_path, stage, "fp16", [5], is_watched=False)[1] == results


@needs_deepspeed
@pytest.mark.parametrize("stage", [2, 3])
def test_the_engine_goes_on_from_the_saved_state_as_if_nothing_had_failed(stage, tmp_path):
    _, whole = run(tmp_path, stage, "fp32", [], is_watched=False)
    run(tmp_path, stage, "fp32", [5], "--fix-seconds=0")
    (report,) = reports_in(tmp_path)
    (tmp_path / "saved").symlink_to(report["resume"]["state"])
    resumed, results = run(tmp_path, stage, "fp32", [], is_watched=False)
    assert resumed.stdout.count("resumed at 5") == 2 and results == whole, resumed.stderr


@pytest.mark.filterwarnings("ignore")
def test_an_optimizer_with_quantised_state_is_watched_past_its_first_step():
    optimizers = pytest.importorskip("torchao.optim")
    model = torch.nn.Linear(128, 64)
    optimizer = optimizers.AdamW8bit(model.parameters())

    def block():
        with torch.compiler.set_stance("force_eager"):
            for step in range(4):
                optimizer.zero_grad()
                (model(torch.ones(2, 128)) / torch.tensor(3.0 - step)).mean().backward()
                optimizer.step()

    report = diagnose(block)
    assert (report.step, report.cause, report.weights) == (3, "zero-division", "intact")
