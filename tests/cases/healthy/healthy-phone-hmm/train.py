"""Neural emissions under a fixed cyclic phone HMM, trained by the forward algorithm."""

import torch
from torch import nn

torch.manual_seed(0)
STATES, FRAMES = 4, 12

transitions = 0.7 * torch.eye(STATES) + 0.3 * torch.eye(STATES).roll(1, dims=1)
prototypes = 2 * torch.randn(STATES, 6)


class PhoneHMM(nn.Module):
    def __init__(self):
        super().__init__()
        self.means = nn.Parameter(torch.randn(STATES, 6))
        self.log_scale = nn.Parameter(torch.zeros(STATES, 6))

    def forward(self, frames):
        emission = torch.distributions.Normal(self.means, self.log_scale.exp()).log_prob(frames[:, :, None]).sum(-1)
        log_transitions = transitions.log()
        alpha = emission[:, 0] - torch.tensor(float(STATES)).log()
        for t in range(1, frames.shape[1]):
            alpha = torch.logsumexp(alpha[:, :, None] + log_transitions, dim=1) + emission[:, t]
        return torch.logsumexp(alpha, dim=1)


model = PhoneHMM()

for step in range(20):
    path = (torch.rand(8, FRAMES) < 0.3).cumsum(1) % STATES
    loss = -model(prototypes[path] + 0.5 * torch.randn(8, FRAMES, 6)).mean() / FRAMES
    gradients = torch.autograd.grad(loss, list(model.parameters()))
    with torch.no_grad():
        for parameter, gradient in zip(model.parameters(), gradients, strict=False):
            parameter -= 0.1 * gradient
    print(f"step {step} loss {loss.item():.4f}")
