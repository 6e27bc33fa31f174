"""torch's profiler and compiler meet the hooks. Each runs in a process of its own, since one of them could crash it."""

import pytest
import torch
from harness import needs_torch, run_whynan, write_script

TRAINING = """
import torch
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
def step(x):
    model(x).sum().backward()
    optimizer.step()
"""


@pytest.mark.parametrize("light", ["--light", "--no-light"])
def test_the_profiler_records_stacks_and_names_modules(light, tmp_path):
    profiling = """
# torch imports a module on its first step, and its profiler reads freed memory if it has seen an import.
step(torch.ones(4))
with torch.profiler.profile(with_stack=True) as profile:
    step(torch.ones(4))
print(sum(event.name == "nn.Module: Linear_0" for event in profile.events()))
"""
    write_script(tmp_path, TRAINING + profiling)
    done = run_whynan(light, "train.py", cwd=tmp_path)
    # The profiler of torch 2.6 names no module, even in a plain run.
    assert (done.returncode, done.stdout) == (0, "1\n" if torch.__version__ >= "2.7" else "0\n")


@needs_torch("2.7", "compiling them")
def test_the_clipping_functions_compile_by_themselves(tmp_path):
    compiling = """
step(torch.ones(4))
parameters = list(model.parameters())
measure, clip = (
    torch.compile(function, backend="eager", fullgraph=True)
    for function in (torch.nn.utils.get_total_norm, torch.nn.utils.clip_grad_norm_)
)
clip(parameters, 0.5)
print(round(measure([parameter.grad for parameter in parameters]).item(), 3))
"""
    write_script(tmp_path, TRAINING + compiling)
    done = run_whynan("train.py", cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr) == (0, "0.5\n", "")


def test_light_reads_the_loss_of_a_compiled_step_unseen_by_the_compiler(tmp_path):
    write_script(tmp_path, TRAINING + 'torch.compile(step, backend="eager")(torch.ones(4))')
    done = run_whynan("--light", "train.py", cwd=tmp_path)
    assert done.returncode == 0
    assert "whynan" not in done.stderr and "Tensor.item()" not in done.stderr
