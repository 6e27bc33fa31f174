"""One step through each kind of layer that has kernels of its own on a card. The gradient goes bad at its far end."""

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(1))
        self.image = nn.Sequential(nn.Conv1d(5, 5, 1), nn.BatchNorm1d(5), nn.Dropout(0.2), nn.RMSNorm(8))
        self.lstm = nn.LSTM(8, 4, num_layers=2, batch_first=True, bidirectional=True)
        self.gru = nn.GRU(8, 8, bias=False, batch_first=True)
        self.cells = nn.ModuleList([nn.LSTMCell(8, 8), nn.GRUCell(8, 8)])
        self.bias = nn.Parameter(torch.zeros(1, 1, 5, 5))

    def forward(self, x, floor):
        # Not a plain shift: batch norm would cancel that, and rounding would decide between 0 / 0 and x / 0.
        x = self.lstm(self.image(x + x.square() * (self.gain * floor).sqrt()))[0]  # BIRTH
        x = pad_packed_sequence(self.gru(pack_padded_sequence(x, [5, 4, 2], batch_first=True))[0], True)[0]
        x = self.cells[1](self.cells[0](x.flatten(0, 1))[0]).view(3, 1, 5, 8)
        x = functional.scaled_dot_product_attention(x, x, x, self.bias)
        with torch.autocast("cuda"):
            x = functional.scaled_dot_product_attention(x, x, x, is_causal=True)
            return x.log_softmax(-1)[..., 0].mean()


torch.manual_seed(0)
net = Net().cuda()
optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
net(torch.randn(3, 5, 8).cuda(), torch.zeros(1).cuda()).backward()
optimizer.step()
