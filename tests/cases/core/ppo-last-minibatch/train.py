"""PPO on a corridor task with episodes of varying length."""

import torch
from torch import nn
from torch.distributions import Categorical

LENGTH, MINIBATCH = 4, 16


class ActorCritic(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 2))
        self.critic = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 1))

    def forward(self, obs):
        return Categorical(logits=self.actor(obs)), self.critic(obs).squeeze(-1)


@torch.no_grad()
def play(agent, limit=20, gamma=0.95):
    position, rows = 0, []
    while position < LENGTH and len(rows) < limit:
        obs = torch.tensor([position / LENGTH, len(rows) / limit])
        dist, value = agent(obs)
        action = dist.sample()
        position = max(0, position + 2 * action.item() - 1)
        rows.append((obs, action, dist.log_prob(action), value))
    obs, actions, logps, values = (torch.stack(column) for column in zip(*rows, strict=False))
    returns = float(position == LENGTH) * gamma ** torch.arange(len(rows)).flip(0)
    return obs, actions, logps, returns, returns - values


def ppo_loss(agent, obs, actions, old_logps, returns, advantages):
    dist, values = agent(obs)
    advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    ratio = (dist.log_prob(actions) - old_logps).exp()
    policy = -torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()
    return policy + 0.5 * (values - returns).square().mean() - 0.01 * dist.entropy().mean()


def main():
    torch.manual_seed(1)
    agent = ActorCritic()
    optimizer = torch.optim.Adam(agent.parameters(), lr=2e-3)
    step = 0
    for _ in range(16):
        buffer = [torch.cat(column) for column in zip(*(play(agent) for _ in range(4)), strict=False)]
        for index in torch.randperm(len(buffer[0])).split(MINIBATCH):
            loss = ppo_loss(agent, *(column[index] for column in buffer))
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
            optimizer.step()
            print(f"step {step} loss {loss.item():.4f}")
            step += 1


if __name__ == "__main__":
    main()
