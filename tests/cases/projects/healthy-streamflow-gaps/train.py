"""River flow from weather.

Training skips windows with missing weather; testing keeps every day, so the forecast has the same gaps.
"""

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

WINDOW = 10


class Basin(Dataset):
    def __init__(self, seed, days, training):
        rng = np.random.default_rng(seed)
        self.weather = rng.normal(size=(days, 3)).astype("float32")
        self.flow = np.convolve(self.weather[:, 0], [0.5, 0.3, 0.2])[:days].astype("float32")
        self.flow[rng.random(days) < 0.15] = np.nan  # the gauge was down
        self.weather[days // 2] = np.nan  # so was the weather station
        self.ends = list(range(WINDOW, days))
        if training:
            self.ends = [end for end in self.ends if np.isfinite(self.weather[end - WINDOW : end]).all()]

    def __len__(self):
        return len(self.ends)

    def __getitem__(self, index):
        end = self.ends[index]
        return self.weather[end - WINDOW : end], self.flow[end - 1]


class FlowModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(3, 12, batch_first=True), nn.Linear(12, 1)

    def forward(self, weather):
        return self.head(self.lstm(weather)[0][:, -1]).squeeze(-1)


def efficiency(simulated, observed):
    known = np.isfinite(simulated) & np.isfinite(observed)
    simulated, observed = simulated[known], observed[known]
    return 1 - np.square(simulated - observed).sum() / np.square(observed - observed.mean()).sum(), known.sum()


torch.manual_seed(0)
model = FlowModel()
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
train, test = DataLoader(Basin(0, 212, True), 16, shuffle=True), DataLoader(Basin(1, 90, False), 16)
step = 0
for epoch in range(3):
    model.train()
    for weather, flow in train:
        gauged = ~torch.isnan(flow)
        loss = (model(weather)[gauged] - flow[gauged]).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step} loss {loss.item():.4f}")
        step += 1
    model.eval()
    with torch.no_grad():
        pairs = [(model(weather).numpy(), flow.numpy()) for weather, flow in test]
    score, days = efficiency(*map(np.concatenate, zip(*pairs, strict=False)))
    print(f"epoch {epoch} efficiency {score:.3f} on {days} days")
