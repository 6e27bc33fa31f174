"""Many processes, with gloo on loopback: one incident, from the rank of birth, and no hang."""

import os
import socket
import subprocess
import sys

import pytest
from harness import ENVIRONMENT, needs_torch, reports_in, run_whynan, write_script

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the ranks are forked")
needs_fsdp2 = needs_torch("2.7", "FSDP2 on a CPU")

SCRIPT = """
    import datetime, os, sys, time
    import torch, torch._dynamo, torch.distributed as dist, torch.multiprocessing as mp
    from torch import nn

    class Net(nn.Sequential):
        def forward(self, x):
            total = x.sum(1, keepdim=True)
            if FAULT == "slow" and (total == 0).any():
                time.sleep(2)
            if FAULT == "sharded, drops out" and (total == 0).any():
                FINISHED.append(None)
                assert len(FINISHED) == 1, "only the replay fails"
            return super().forward(x / total)

    FAULT, RANKS, FINISHED = sys.argv[1], int(sys.argv[2]), []

    def work(rank):
        address = "file://" + os.path.abspath("store")
        dist.init_process_group("gloo", address, datetime.timedelta(seconds=60), RANKS, rank)
        torch.manual_seed(0)
        model = Net(nn.Linear(4, 4), nn.Linear(4, 1))
        if FAULT.startswith("sharded"):
            sys.modules["whynan.support.progress"].STALL_SECONDS = 2 if FAULT.endswith("out") else 60
            from torch.distributed.fsdp import fully_shard
            fully_shard(model[0]), fully_shard(model)
        else:
            model = nn.parallel.DistributedDataParallel(model)
        optimizer = torch.optim.Adam(model.parameters())
        if FAULT.startswith("lags") and rank == RANKS - 1:
            # Once it has let the others go, this rank sleeps until their launcher ends it.
            Meeting = sys.modules["whynan.session.ranks"].Meeting
            part, partings = Meeting.part, iter([0, 0, 0, 3] if FAULT.endswith("row") else [3])
            Meeting.part = lambda *arguments: (part(*arguments), time.sleep(next(partings)))
        for step in range(6):
            x = torch.rand(3, 4, generator=torch.Generator().manual_seed(10 * step + rank)) + 1
            is_due = rank == RANKS - 1 and step in (range(6) if FAULT.endswith("row") else (2, 4))
            if is_due and FAULT == "dies":
                os._exit(9)
            if is_due and FAULT not in ("loss-only", "none"):
                x[1] = 0
            loss = model(x).square().mean()
            if is_due and FAULT == "loss-only":
                loss = loss + torch.zeros(()).log()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        if FAULT != "sharded":
            updates = int(optimizer.state[next(model.parameters())]["step"])
            os.write(1, f"weights {sum(p.sum().item() for p in model.parameters())} {updates}\\n".encode())
        os.write(1, f"collectives {dist.group.WORLD._get_sequence_number_for_group()}\\n".encode())
        # Freeing DDP straight after its last all-reduce can deadlock torch itself: the reducer's destructor holds
        # the GIL and joins gloo's thread, which wants the GIL to free that work.
        FINISHED.append(model)
        dist.destroy_process_group()

    if __name__ == "__main__":
        mp.start_processes(work, nprocs=RANKS, start_method="fork")
"""


def run(tmp_path, fault, ranks, *options):
    write_script(tmp_path, SCRIPT)
    done = run_whynan("--fix-seconds", "0", *options, "train.py", fault, ranks, cwd=tmp_path, timeout=120)
    assert "stopped watching" not in done.stderr
    return done, reports_in(tmp_path / ".whynan")


@pytest.mark.parametrize(
    ("fault", "ranks"),
    [("nan", 4), ("slow", 2), ("lags", 2), *(pytest.param("sharded", ranks, marks=needs_fsdp2) for ranks in (2, 4))],
)
def test_one_incident_names_the_rank_of_birth(fault, ranks, tmp_path):
    done, (report,) = run(tmp_path, fault, ranks)
    assert done.returncode == 3
    assert (report["rank"], report["step"], report["birth"]["expression"]) == (ranks - 1, 2, "x / total")
    assert [sample["position"] for sample in report["samples"]] == [1]
    assert done.stderr.count("whynan: step 2") == 1
    assert done.stderr.splitlines()[-1].startswith(f"whynan: see the report above: step 2 on rank {ranks - 1}")


def test_a_rank_says_why_it_gives_up_before_it_lets_the_others_exit(tmp_path):
    done, (report,) = run(tmp_path, "lags, in a row", 2, "--on-fault", "skip", "--max-skips", "3")
    assert (done.returncode, report["occurrences"]) == (3, 4)
    assert "giving up after 3 skips in a row" in done.stderr
    assert done.stderr.count("was seen 4 times") == 1
    assert done.stderr.splitlines()[-1].startswith("whynan: see the report above")


def test_a_bad_loss_on_one_rank_with_finite_gradients_does_not_hang_the_others(tmp_path):
    done, (report,) = run(tmp_path, "loss-only", 2)
    assert (done.returncode, report["rank"], report["cause"]) == (3, 1, "domain")


@needs_fsdp2
def test_a_rank_whose_replay_fails_does_not_leave_the_others_in_a_collective(tmp_path):
    done, (report,) = run(tmp_path, "sharded, drops out", 2)
    assert (done.returncode, report["step"]) == (3, 2)
    assert "rank 0 ends here: another rank has dropped out" in done.stderr


def test_a_rank_that_dies_ends_the_run_with_no_incident(tmp_path):
    done, reports = run(tmp_path, "dies", 2)
    assert (done.returncode, reports) == (1, [])


@pytest.mark.parametrize(("fault", "ranks"), [("nan", 2), ("loss-only", 4)])
def test_skip_drops_the_update_on_every_rank(fault, ranks, tmp_path):
    done, (report,) = run(tmp_path, fault, ranks, "--on-fault", "skip")
    assert done.returncode == 0, done.stderr
    (weights,) = {line for line in done.stdout.splitlines() if line.startswith("weights")}
    assert "nan" not in weights
    assert weights.endswith(" 4")
    assert report["occurrences"] == 2


def test_healthy_steps_add_no_collective_and_skip_adds_one_flag_each(tmp_path):
    def count(output):
        (line,) = {line for line in output.splitlines() if line.startswith("collectives")}
        (tmp_path / "store").unlink(missing_ok=True)
        return int(line.split()[1])

    watched = count(run(tmp_path, "none", 2)[0].stdout)
    skipping = count(run(tmp_path, "none", 2, "--on-fault", "skip")[0].stdout)
    command = [sys.executable, "train.py", "none", "2"]
    environment = {**os.environ, **ENVIRONMENT}
    plain = count(subprocess.check_output(command, cwd=tmp_path, text=True, env=environment, timeout=120))
    assert (watched, skipping) == (plain, plain + 6)


@pytest.mark.slow
def test_accelerate_launch_is_reached(tmp_path):
    pytest.importorskip("accelerate")
    write_script(
        tmp_path,
        """
        import torch
        from accelerate import Accelerator
        accelerator = Accelerator(cpu=True)
        model = torch.nn.Sequential(torch.nn.Linear(2, 1))
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
        accelerator.backward((model(torch.ones(3, 2)) / torch.tensor(1.0 - accelerator.process_index)).mean())
        optimizer.step()
        """,
    )
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    # Its multi-process launcher goes by this flag, whatever the device.
    launch = ["--multi_gpu", "--num_processes=2", "--main_process_ip=127.0.0.1", f"--main_process_port={port}"]
    command = [sys.executable, "-m", "accelerate.commands.launch", *launch, "train.py"]
    done = run_whynan("run", "--fix-seconds", "0", "--", *command, cwd=tmp_path)
    (report,) = reports_in(tmp_path / ".whynan")
    assert (done.returncode, report["rank"], report["cause"]) == (3, 1, "zero-division")


PLAIN_RANKS = """
    import datetime, os
    import torch, torch._dynamo, torch.distributed as dist, torch.multiprocessing as mp
    from torch import nn

    class Rooted(nn.Linear):
        def forward(self, x):
            inverse = x / x
            return super().forward((x + inverse - 1).sqrt())

    def work(rank):
        dist.init_process_group("gloo", "file://" + os.path.abspath("store"), datetime.timedelta(seconds=60), 2, rank)
        torch.manual_seed(0)
        model = Rooted(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        {body}
        dist.barrier()
        os.write(1, f"{{model.weight.isfinite().all().item()}}\\n".encode())

    if __name__ == "__main__":
        mp.start_processes(work, nprocs=2, start_method="fork")
"""


def run_plain_ranks(tmp_path, policy, body):
    write_script(tmp_path, PLAIN_RANKS.format(body=body.strip()))
    done = run_whynan("--fix-seconds", "0", "--on-fault", policy, "train.py", cwd=tmp_path, timeout=120)
    return done, reports_in(tmp_path / ".whynan")


def test_skip_adds_no_collective_to_a_model_that_one_rank_trains_alone(tmp_path):
    body = """
        for _ in range(3 * rank):
            model(torch.ones(1, 2)).sum().backward()
            optimizer.step()
    """
    done, reports = run_plain_ranks(tmp_path, "skip", body)
    assert (done.returncode, done.stdout, reports) == (0, "True\nTrue\n", [])


def test_ranks_that_reduce_their_gradients_by_hand_skip_together(tmp_path):
    body = """
        for step in range(3):
            optimizer.zero_grad()
            model(torch.full((1, 2), float((step, rank) != (1, 1)))).sum().backward()
            for weight in model.parameters():
                dist.all_reduce(weight.grad)
            optimizer.step()
    """
    done, (report,) = run_plain_ranks(tmp_path, "skip", body)
    assert (done.returncode, done.stdout, report["rank"]) == (0, "True\nTrue\n", 1)


def test_a_second_fault_on_one_step_has_a_writer_too(tmp_path):
    body = """
        with torch.no_grad():
            for value in (0.0, -1.0):
                model(torch.full((1, 2), value)).item()
    """
    _, reports = run_plain_ranks(tmp_path, "continue", body)
    assert [report["cause"] for report in reports] == ["zero-division", "domain"]


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_report_on_a_crash_is_not_held_in_the_buffer_of_torchs_exception_hook(ranks, tmp_path):
    script = """
        import os, sys, time, torch
        Meeting = sys.modules["whynan.session.ranks"].Meeting
        part = Meeting.part
        Meeting.part = lambda self, folder: (part(self, folder), time.sleep(3 * self.is_writer * (self.size - 1)))
        rank = int(os.environ.get("RANK", 0))
        torch.distributed.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=RANKS)
        list(torch.utils.data.DataLoader([torch.ones(2), torch.ones(3)], batch_size=2))
    """
    write_script(tmp_path, script.replace("RANKS", str(ranks)))
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    done = run_whynan("run", "--", sys.executable, *(torchrun if ranks > 1 else ()), "train.py", cwd=tmp_path)
    lines = done.stderr.splitlines()
    assert done.returncode == 3 and lines[-1].startswith("whynan: see the report above")
    assert sum(line.startswith("Next: pad the items") for line in lines) == 1
