"""Value learning on a random walk with prioritised replay."""

import numpy as np
import torch
from memory import PrioritisedMemory
from torch import nn

rng = np.random.default_rng(0)
torch.manual_seed(0)
memory = PrioritisedMemory(256, 3, rng)
value = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 1))
optimizer = torch.optim.Adam(value.parameters(), lr=1e-2)

position = 0.0
for step in range(200):
    if step % 5 == 0:
        for _ in range(4):
            following = 0.9 * position + 0.3 * rng.normal()
            memory.add([position, -abs(following), following])
            position = following
    slots, rows, weights = memory.sample(16)
    state, reward, after = torch.from_numpy(rows).split(1, 1)
    error = (reward + 0.5 * value(after).detach() - value(state)).squeeze(1)
    loss = (torch.as_tensor(weights, dtype=torch.float32) * error.square()).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    memory.reprioritise(slots, error.detach().numpy())
    print(f"step {step} loss {loss.item():.4f}")
