"""Poisson factorisation of play counts, run as two pre-emptible jobs."""

import os

import checkpoints
import torch
from torch import nn

USERS, SONGS, STEPS_PER_JOB = 300, 300, 20


class Factors(nn.Module):
    def __init__(self):
        super().__init__()
        self.user = nn.Embedding(USERS, 8)
        self.song = nn.Embedding(SONGS, 8)
        for table in (self.user, self.song):
            nn.init.normal_(table.weight, std=0.1)

    def forward(self, users, songs):
        return (self.user(users) * self.song(songs)).sum(1)


def job(first):
    model = Factors()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    if first and os.path.exists("last.pt"):
        checkpoints.restore("last.pt", model, optimizer)
    for step in range(first, first + STEPS_PER_JOB):
        users, songs = torch.randint(USERS, (64,)), torch.randint(SONGS, (64,))
        plays = torch.poisson(1.0 + (users % 3 == songs % 3))
        log_rate = model(users, songs)
        loss = (log_rate.exp() - plays * log_rate).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step} loss {loss.item():.4f}")
    checkpoints.save("last.pt", model, optimizer)


torch.manual_seed(0)
job(0)
job(STEPS_PER_JOB)
