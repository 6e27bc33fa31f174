"""Next-item prediction on browsing sessions."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

ITEMS, WINDOW, WIDTH = 60, 10, 32


def make_sessions(count):
    lengths = (5 + torch.empty(count).exponential_(1 / 120)).long().clamp(max=40)
    return [(torch.randint(0, ITEMS, (1,)) + 3 * torch.arange(n)) % (ITEMS - 1) + 1 for n in lengths.tolist()]


def collate(sessions):
    recent = [s[-(WINDOW + 1) :] for s in sessions]
    batch = nn.utils.rnn.pad_sequence(recent, batch_first=True, padding_side="left")
    return batch[:, :-1], batch[:, 1:]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.attn = nn.MultiheadAttention(WIDTH, 1, batch_first=True)
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 64), nn.GELU(), nn.Linear(64, WIDTH))

    def forward(self, x, future, padding):
        h = self.norm(x)
        x = x + self.attn(h, h, h, attn_mask=future, key_padding_mask=padding)[0]
        return x + self.mlp(x)


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.items = nn.Embedding(ITEMS, WIDTH, padding_idx=0)
        self.positions = nn.Embedding(WINDOW, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(2))
        self.head = nn.Linear(WIDTH, ITEMS)

    def forward(self, ids):
        length = ids.shape[1]
        future = torch.ones(length, length, dtype=torch.bool).triu(1)
        x = self.items(ids) + self.positions.weight[:length]
        for block in self.blocks:
            x = block(x, future, ids == 0)
        return self.head(x)


def main():
    torch.manual_seed(6)
    loader = DataLoader(make_sessions(96), batch_size=6, collate_fn=collate)
    model = Recommender()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for step, (ids, targets) in enumerate(loader):
        loss = F.cross_entropy(model(ids).transpose(1, 2), targets, ignore_index=0)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step} loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
