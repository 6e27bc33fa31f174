import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


class LinearAttention(nn.Module):
    def __init__(self, width, features, dropout):
        super().__init__()
        self.query = nn.Linear(width, features)
        self.key = nn.Linear(width, features)
        self.value = nn.Linear(width, width)
        self.drop = nn.Dropout(dropout)

    def forward(self, x):
        q = self.drop(F.elu(self.query(x)) + 1)
        k = F.elu(self.key(x)) + 1
        context = q @ (k.transpose(1, 2) @ self.value(x))
        total = q @ k.sum(1).unsqueeze(-1)
        return context / total


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.attention = LinearAttention(width, features=6, dropout=0.25)
        self.mlp = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Dropout(0.1))

    def forward(self, x):
        x = x + self.attention(self.norm(x))
        return x + self.mlp(x)


class Encoder(nn.Module):
    def __init__(self, vocab, classes, width=24, depth=3):
        super().__init__()
        self.embed = nn.Embedding(vocab, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.head = nn.Linear(width, classes)

    def forward(self, ids):
        x = self.embed(ids)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False)
        return self.head(x.mean(1))
