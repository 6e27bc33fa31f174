"""Small character recogniser with speed perturbation."""

import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

VOCAB, MELS = 8, 12
random.seed(7)
torch.manual_seed(7)
templates = torch.randn(VOCAB, MELS)


def synthesise():
    text = torch.randint(1, VOCAB, (random.randint(4, 8),))
    frames = templates[text].repeat_interleave(random.randint(6, 9), dim=0)
    return frames + 0.3 * torch.randn_like(frames), text


def change_speed(frames):
    rate = random.choice([0.9, 1.0, 1.25])
    return F.interpolate(frames.T[None], size=int(len(frames) / rate), mode="linear")[0].T


def collate(items):
    features = [change_speed(frames) for frames, _ in items]
    texts = [text for _, text in items]
    return (
        pad_sequence(features, batch_first=True),
        torch.tensor([len(f) for f in features]),
        pad_sequence(texts, batch_first=True),
        torch.tensor([len(t) for t in texts]),
    )


class Recogniser(nn.Module):
    def __init__(self):
        super().__init__()
        self.subsample = nn.Sequential(nn.Conv1d(MELS, 24, 2, 2), nn.ReLU(), nn.Conv1d(24, 24, 2, 2), nn.ReLU())
        self.attention = nn.MultiheadAttention(24, 2, batch_first=True)
        self.head = nn.Linear(24, VOCAB)

    def forward(self, features, lengths):
        x = self.subsample(features.transpose(1, 2)).transpose(1, 2)
        lengths = lengths // 4
        padding = torch.arange(x.shape[1])[None] >= lengths[:, None]
        x = x + self.attention(x, x, x, key_padding_mask=padding)[0]
        return self.head(x).log_softmax(-1), lengths


loader = DataLoader([synthesise() for _ in range(96)], batch_size=4, shuffle=True, collate_fn=collate)
model = Recogniser()
criterion = nn.CTCLoss(blank=0)
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)

step = 0
for _epoch in range(2):
    for features, feature_lengths, texts, text_lengths in loader:
        log_probs, out_lengths = model(features, feature_lengths)
        loss = criterion(log_probs.transpose(0, 1), texts, out_lengths, text_lengths)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 5.0)
        optimizer.step()
        print(f"step {step} loss {loss.item():.4f}")
        step += 1
