"""Train a draft model, then continue from its checkpoint on longer sequences."""

import torch
import torch.nn.functional as F
from model import Draft, load

torch.manual_seed(0)
torch.use_deterministic_algorithms(True)


def fit(model, steps, length):
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    for step in steps:
        tokens = (torch.randint(32, (8, 1)) + torch.arange(length + 1)) % 32
        loss = F.cross_entropy(model(tokens[:, :-1]).transpose(1, 2), tokens[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step} loss {loss.item():.4f}")


model = Draft()
fit(model, range(8), 8)
torch.save(model.state_dict(), "stage1.pt")
fit(load("stage1.pt"), range(8, 16), 16)
