"""Advantage actor-critic for shipping decisions."""

import torch
from env import Warehouse
from torch import nn
from torch.distributions import Categorical


class Agent(nn.Module):
    def __init__(self, features=8, actions=4):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(features, 32), nn.Tanh())
        self.actor = nn.Linear(32, actions)
        self.critic = nn.Linear(32, 1)

    def forward(self, obs, legal):
        h = self.body(obs)
        return self.actor(h).masked_fill(~legal, -torch.inf), self.critic(h).squeeze(-1)


def entropy(logits, legal):
    log_p = logits.log_softmax(-1)
    terms = log_p.exp() * log_p
    return -torch.where(legal, terms, 0.0).sum(-1)


@torch.no_grad()
def collect(agent, env, horizon):
    rows = []
    for _ in range(horizon):
        obs, legal = env.observe()
        action = Categorical(logits=agent(obs, legal)[0]).sample()
        rows.append((obs, legal, action, env.step(action)))
    return [torch.cat(column) for column in zip(*rows, strict=False)]


def main():
    torch.manual_seed(0)
    env, agent = Warehouse(4), Agent()
    optimizer = torch.optim.Adam(agent.parameters(), lr=3e-3)
    for step in range(30):
        obs, legal, action, reward = collect(agent, env, horizon=4)
        logits, value = agent(obs, legal)
        advantage = reward - value
        chosen = logits.log_softmax(-1).gather(1, action[:, None]).squeeze(1)
        loss = (-chosen * advantage.detach() + 0.5 * advantage.square() - 0.01 * entropy(logits, legal)).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step} loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
