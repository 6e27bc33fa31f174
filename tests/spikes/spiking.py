"""One small regression, into which each test plants its own trouble."""

import textwrap

from harness import diagnose_script, write_script

START = """\
import copy, torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset
torch.manual_seed(0)
law = torch.randn(6, 1)
def draw(count=16):
    x = torch.randn(count, 6)
    return x, x @ law + 0.05 * torch.randn(count, 1)
def build():
    return nn.Sequential(nn.Linear(6, 32), nn.Tanh(), nn.Linear(32, 1))
net = build()
def update(loss):
    opt.zero_grad()
    loss.backward()
    opt.step()
def fit(x, y):
    update((net(x) - y).square().mean())
"""


def script_with(folder, body):
    return write_script(folder, START + textwrap.dedent(body).lstrip("\n"))


def spike_in(folder, body, **options):
    return diagnose_script(script_with(folder, body), spikes=True, **options)


BAD_ITEM = """
class Rows(Dataset):
    x, y = draw(1280)
    cents = {700, 1100}
    def __len__(self):
        return len(self.x)
    def __getitem__(self, index):
        price = self.y[index] * (1000 if index in self.cents else 1)  # HERE
        return self.x[index], price
opt = torch.optim.Adam(net.parameters(), 1e-2)
for x, y in DataLoader(Rows(), batch_size=16):
    fit(x, y)
"""
RATE_JUMP = """
opt = torch.optim.Adam(net.parameters(), 1e-2)
for step in range(160):
    opt.param_groups[0]["lr"] = 3.0 if step == 120 else 1e-2  # HERE
    fit(*draw())
"""
