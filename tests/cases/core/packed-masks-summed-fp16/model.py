import torch
import torch.nn.functional as F
from torch import nn


def additive(allowed, dtype):
    return torch.zeros(allowed.shape, dtype=dtype).masked_fill(~allowed, torch.finfo(dtype).min)


def build_bias(segments, dtype):
    length = segments.shape[1]
    real = segments > 0
    causal = additive(torch.ones(length, length, dtype=torch.bool).tril(), dtype)
    document = additive((segments[:, :, None] == segments[:, None, :]) & real[:, :, None], dtype)
    keys = additive(real[:, None, :], dtype)
    return (causal + document + keys)[:, None]


class Attention(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def forward(self, x, bias):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        scores = q @ k.transpose(-1, -2) * q.shape[-1] ** -0.5 + bias
        weights = F.softmax(scores, dim=-1, dtype=torch.float32).to(v.dtype)
        return self.out((weights @ v).transpose(1, 2).flatten(2))


class Layer(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.attention = Attention(width, heads)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.SiLU(), nn.Linear(2 * width, width)
        )

    def forward(self, x, bias):
        x = x + self.attention(self.norm(x), bias)
        return x + self.mlp(x)


class Decoder(nn.Module):
    def __init__(self, vocab, width=32, heads=2, depth=2, compute_dtype=torch.float16):
        super().__init__()
        self.compute_dtype = compute_dtype
        self.embed = nn.Embedding(vocab, width)
        self.layers = nn.ModuleList(Layer(width, heads) for _ in range(depth))
        self.head = nn.Linear(width, vocab)

    def forward(self, ids, segments):
        bias = build_bias(segments, self.compute_dtype)
        with torch.autocast("cpu", dtype=self.compute_dtype):
            x = self.embed(ids)
            for layer in self.layers:
                x = layer(x, bias)
            return self.head(x).float()
