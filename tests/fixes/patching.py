"""Diagnose a short script, write one of its fixes, and run it again."""

import runpy
import textwrap

from harness import diagnose_script, write_script

import whynan
from whynan.source.patch import Patch

START = """\
import torch as t
import torch.nn.functional as fn
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
t.manual_seed(0)
def update(loss):
    opt.zero_grad()
    loss.backward()
    opt.step()
"""
LINEAR = (
    "net = nn.Linear(3, 3)\nopt = t.optim.SGD(net.parameters(), 1e-12)\nx, y = 900 * t.randn(6, 3), t.arange(6) % 3\n"
)


def report_for(folder, body, start=START):
    """All is taped, since on a slow machine a long rollout would outlast the allowance."""
    return diagnose_script(write_script(folder, start + textwrap.dedent(body)), fix_seconds=60, tape_all=True)


def healed_source(folder, fix):
    """Write the fix, and run the script under a watch, which raises if it still fails."""
    assert fix.edits, fix
    Patch(folder, False).with_edits(fix.edits).write()
    with whynan.watch(incident=False, fix_seconds=0):
        runpy.run_path(str(folder / "train.py"), run_name="__main__")
    return (folder / "train.py").read_text()
