"""Classify sensor series of unequal length."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader


class Standardise(nn.Module):
    def forward(self, x):
        centre = x.nanmean((0, 1))
        return (x - centre) / (x - centre).square().nanmean((0, 1)).sqrt()


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(3, 16)
        self.encoder = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        self.head = nn.Linear(16, 2)

    def forward(self, x):
        absent = x.isnan()
        x[absent] = 0
        padding = absent.all(-1)
        hidden = self.encoder(self.embed(x), src_key_padding_mask=padding)
        return self.head(hidden.masked_fill(padding[..., None], -torch.inf).amax(1))


def make(count):
    items = []
    for index in range(count):
        series = torch.randn(int(torch.randint(6, 14, ())), 3) + index % 2
        series[torch.rand_like(series) < 0.1] = torch.nan
        items.append((series, index % 2))
    return items


def collate(items):
    series, labels = zip(*items, strict=False)
    return pad_sequence(series, batch_first=True, padding_value=torch.nan), torch.tensor(labels)


torch.manual_seed(0)
train, held_out = (DataLoader(make(count), batch_size=8, collate_fn=collate) for count in (64, 16))
standardise, model = Standardise(), Classifier()
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
step = 0
for _epoch in range(3):
    model.train()
    for x, y in train:
        loss = F.cross_entropy(model(standardise(x)), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step} loss {loss.item():.4f}")
        step += 1
    model.eval()
    with torch.no_grad():
        right = sum((model(standardise(x)).argmax(1) == y).sum().item() for x, y in held_out)
    print(f"accuracy {right / 16:.2f}")
