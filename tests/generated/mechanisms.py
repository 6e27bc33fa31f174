"""The ways in which a generated program goes wrong. Most turn one number, the level, from `healthy` to `bad`."""

import math
from dataclasses import dataclass

# Where the mistake can lie: in a setting, in one item of the data, or in a checkpoint.
# A setting counts four times, since it has the most routes.
ANYWHERE = (*["setting"] * 4, "data", "checkpoint")


@dataclass(frozen=True)
class Mechanism:
    name: str
    cause: str
    # Of `hidden`, which has a row for each sample, and `level`, which has a number for each.
    expression: str
    bad: float
    healthy: float = 1.0
    phase: str = "forward"
    # The same mistake made on the levels alone, ahead of their use. `{lib}` is torch or NumPy.
    ahead: str = ""
    sources: tuple[str, ...] = ANYWHERE
    is_spike: bool = False
    # The setting belongs to the optimizer or its schedule, and is no level.
    is_of_updates: bool = False


_SCALED = "hidden * level"
_MEANS = "hidden + torch.stack([row[torch.arange(8) < count].mean() for row, count in zip(hidden, level)])[:, None]"
_SOFTMAX = 'hidden.masked_fill(torch.arange(8) >= level, float("-inf")).softmax(1)'
_CONVOLUTION = 'torch.conv1d(hidden[:, None], torch.full((1, 1, 3), 0.3), padding="same", dilation=int(level[0]))[:, 0]'
_OF_SETTING, _OF_DATA = ("setting",), ("data",)

MECHANISMS = (
    Mechanism("division", "zero-division", "hidden / level", 0.0, ahead="1 / levels"),
    Mechanism("logarithm", "domain", "hidden + torch.log(level)", -0.5, ahead="{lib}.log(levels)"),
    Mechanism("arc cosine", "domain", "hidden * torch.acos(level)", 1.5, 0.5, ahead="{lib}.arccos(levels)"),
    Mechanism("exponential", "overflow", "hidden * torch.exp(level)", 900.0, 0.1, ahead="{lib}.exp(levels)"),
    Mechanism("tiny square", "underflow", "hidden / (level * level)", 1e-30),
    Mechanism("empty mean", "empty-reduction", _MEANS, 0.0, 4.0),
    Mechanism("masked row", "inf-arithmetic", _SOFTMAX, 0.0, 4.0),
    Mechanism("root", "singular-gradient", "((1 + hidden.square()) * level).sqrt()", 0.0, phase="backward"),
    Mechanism("steep logarithm", "overflow", "torch.log((2 + hidden.tanh()) * level)", 1e-44, phase="backward"),
    Mechanism("NaN in an item", "bad-input", _SCALED, float("nan"), phase="data", sources=_OF_DATA),
    Mechanism(
        "-inf in an item",
        "bad-input",
        "hidden + level @ torch.tensor([[1.0, -1.0] * 4])",
        -math.inf,
        phase="data",
        sources=_OF_DATA,
    ),
    Mechanism("NaN in a checkpoint", "bad-state", _SCALED, float("nan"), phase="setup", sources=("checkpoint",)),
    Mechanism("unwritten row", "uninitialized", _SCALED, 4, 5, phase="setup", sources=_OF_SETTING),
    Mechanism("faulty kernel", "kernel", _CONVOLUTION, 2.0, sources=_OF_SETTING),
    Mechanism("ragged item", "ragged-batch", _SCALED, 1.0, phase="data", sources=_OF_DATA),
    Mechanism("high rate", "divergence", _SCALED, 9.0, 0.01, sources=_OF_SETTING, is_of_updates=True),
    Mechanism("rising schedule", "divergence", _SCALED, 900.0, 0.9, sources=_OF_SETTING, is_of_updates=True),
    Mechanism("outlier", "outlier-sample", _SCALED, 3000.0, sources=_OF_DATA, is_spike=True),
    Mechanism("near pole", "near-singularity", "hidden / (2 - level)", 1.9999, sources=_OF_DATA, is_spike=True),
    Mechanism("one large update", "bad-update", _SCALED, 9000.0, 1.0, "optimizer", "", _OF_SETTING, True, True),
)
