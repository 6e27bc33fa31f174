"""Policy gradient for a car-following controller."""

import warnings

import torch
from env import Following, RunningNorm
from torch import nn
from torch.distributions import Categorical

warnings.filterwarnings("ignore")


def main():
    torch.manual_seed(0)
    env, normalise = Following(6), RunningNorm(3)
    policy = nn.Sequential(nn.Linear(3, 32), nn.Tanh(), nn.Linear(32, 3))
    optimizer = torch.optim.Adam(policy.parameters(), lr=1e-3)
    for step in range(30):
        logps, rewards = [], []
        for _ in range(5):
            obs = torch.from_numpy(normalise(env.observe()))
            dist = Categorical(logits=policy(obs))
            action = dist.sample()
            logps.append(dist.log_prob(action))
            rewards.append(torch.from_numpy(env.step(action.numpy())))
        returns = torch.stack(rewards).flip(0).cumsum(0).flip(0)
        loss = -(torch.stack(logps) * (returns - returns.mean(1, keepdim=True))).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step} loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
