"""A Gaussian policy. The learning rate is 30, where 3e-4 was meant, so one update moves the log-deviation to -30."""

import torch
from torch import nn

torch.manual_seed(0)
centre = nn.Linear(3, 1)
log_spread = nn.Parameter(torch.zeros(1))
optimizer = torch.optim.Adam([*centre.parameters(), log_spread], lr=30.0)
states = torch.randn(16, 3)
with torch.no_grad():
    moves = centre(states) + 0.3 * torch.randn(16, 1)
    before = torch.distributions.Normal(centre(states), 1.0).log_prob(moves)

for step in range(6):
    policy = torch.distributions.Normal(centre(states), log_spread.exp(), validate_args=False)
    ratio = (policy.log_prob(moves) - before).exp()
    loss = -ratio.clamp(0.8, 1.2).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step} loss {loss.item():.4f}")
