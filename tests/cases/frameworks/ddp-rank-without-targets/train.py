"""Data-parallel supervised fine-tuning on chat transcripts cut into blocks."""

import random

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

VOCAB, BLOCK = 50, 16


def chat_blocks(turns):
    rng = random.Random(1)
    ids, assistant = [], []
    for turn in range(turns):
        length = rng.randint(6, 14) if turn % 2 else 2 + int(rng.lognormvariate(2.3, 0.8))
        start = rng.randrange(VOCAB)
        ids += [(start + i) % VOCAB for i in range(length)]
        assistant += [turn % 2] * length
    usable = len(ids) // BLOCK * BLOCK
    return TensorDataset(*(torch.tensor(column[:usable]).view(-1, BLOCK) for column in (ids, assistant)))


class LanguageModel(nn.Module):
    def __init__(self, width=24):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, width)
        self.layer = nn.TransformerEncoderLayer(width, 2, 48, 0.0, batch_first=True)
        self.head = nn.Linear(width, VOCAB)

    def forward(self, ids):
        mask = nn.Transformer.generate_square_subsequent_mask(ids.shape[1])
        return self.head(self.layer(self.embed(ids), src_mask=mask))


def sft_loss(logits, targets, weights):
    losses = F.cross_entropy(logits.transpose(1, 2), targets, reduction="none")
    return (losses * weights).sum() / weights.sum()


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    dataset = chat_blocks(100)
    loader = DataLoader(
        dataset, batch_size=2, sampler=DistributedSampler(dataset, seed=0, drop_last=True), drop_last=True
    )
    model = DistributedDataParallel(LanguageModel())
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for step, (ids, assistant) in enumerate(loader):
        loss = sft_loss(model(ids[:, :-1]), ids[:, 1:], assistant[:, 1:].float())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if dist.get_rank() == 0:
            print(f"step {step} loss {loss.item():.4f}", flush=True)
    del model  # If it outlives the group, gloo may deadlock as it ends.
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
