import torch.nn.functional as F
from torch import nn


def straight_through(exact, rounded):
    return exact + (rounded - exact).detach()


def quantise_activations(x):
    gain = 127 / x.abs().amax(-1, keepdim=True)
    return straight_through(x, (x * gain).round() / gain)


def quantise_weights(w):
    unit = w.abs().amax(1, keepdim=True) / 7
    levels = (w / unit).round()
    return straight_through(w, levels * unit)


class QuantLinear(nn.Linear):
    enabled = False

    def forward(self, x):
        if not self.enabled:
            return super().forward(x)
        return F.linear(quantise_activations(x), quantise_weights(self.weight), self.bias)
