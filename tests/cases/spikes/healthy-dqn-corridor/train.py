"""Deep Q-learning in a corridor with a reward at its far end."""

import copy
import random

import torch
import torch.nn.functional as F
from torch import nn

CELLS = 8


def main():
    torch.manual_seed(0)
    rng = random.Random(0)
    states = torch.eye(CELLS)
    online = nn.Sequential(nn.Linear(CELLS, 32), nn.ReLU(), nn.Linear(32, 2))
    target = copy.deepcopy(online)
    optimizer = torch.optim.Adam(online.parameters(), lr=3e-3)
    memory, cell = [], 0
    for step in range(-100, 400):
        with torch.no_grad():
            action = (
                rng.randrange(2) if rng.random() < max(0.1, 0.9 - step / 300) else int(online(states[cell]).argmax())
            )
        after = max(0, cell + 2 * action - 1)
        done = after == CELLS - 1
        memory.append((cell, action, 1.0 if done else -0.01, after, float(done)))
        cell = 0 if done else after
        if step < 0:
            continue
        before, actions, rewards, afters, ends = map(torch.tensor, zip(*rng.sample(memory, 32), strict=False))
        with torch.no_grad():
            wanted = rewards + 0.95 * (1 - ends) * target(states[afters]).amax(1)
        loss = F.smooth_l1_loss(online(states[before]).gather(1, actions[:, None]).squeeze(1), wanted)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 40 == 39:
            target.load_state_dict(online.state_dict())
        print(f"step {step} loss {loss.item():.6f}")


if __name__ == "__main__":
    main()
