"""Data-parallel contrastive training of a sentence encoder."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

VOCAB = 60


class Encoder(nn.Module):
    def __init__(self, width=24):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, width, padding_idx=0)
        self.mlp = nn.Sequential(nn.Dropout(0.2), nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))

    def forward(self, ids):
        h = self.mlp(self.embed(ids)).masked_fill((ids == 0)[..., None], float("-inf"))
        return F.normalize(h.max(1).values, dim=-1)


def contrastive(z):
    similarity = (z @ z.T / 0.1).fill_diagonal_(float("-inf"))
    return F.cross_entropy(similarity, torch.arange(len(z)).roll(len(z) // 2))


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    sentences = torch.randint(1, VOCAB, (256, 8))
    sentences[torch.arange(8) >= torch.randint(3, 9, (256, 1))] = 0
    loader = DataLoader(sentences, batch_size=8, sampler=DistributedSampler(sentences, seed=0))
    model = DistributedDataParallel(Encoder())
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    worst = torch.tensor(float("-inf"))
    for step, ids in enumerate(loader):
        dist.all_reduce(worst, dist.ReduceOp.MAX)
        loss = contrastive(model(ids.repeat(2, 1)))
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, norm_type=float("inf"))
        optimizer.step()
        worst = torch.maximum(worst, loss.detach())
        if dist.get_rank() == 0:
            print(f"step {step} loss {loss.item():.4f} worst {worst.item():.4f}", flush=True)
    del model  # If it outlives the group, gloo may deadlock as it ends.
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
