"""Odds-ratio preference tuning with Accelerate."""

import preferences
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader


class LanguageModel(nn.Module):
    def __init__(self, vocab, width=24):
        super().__init__()
        self.embed = nn.Embedding(vocab, width)
        self.rnn = nn.GRU(width, width, batch_first=True)
        self.head = nn.Linear(width, vocab)

    def forward(self, ids):
        return self.head(self.rnn(self.embed(ids))[0])


def reply_logp(model, ids, mask):
    logps = -F.cross_entropy(model(ids[:, :-1]).transpose(1, 2), ids[:, 1:], reduction="none")
    mask = mask[:, 1:]
    return (logps * mask).sum(-1) / mask.sum(-1)


def orpo_loss(model, batch, beta=0.1):
    chosen, rejected = reply_logp(model, *batch["chosen"]), reply_logp(model, *batch["rejected"])
    odds = chosen - rejected - torch.log1p(-chosen.exp()) + torch.log1p(-rejected.exp())
    return (-chosen - beta * F.logsigmoid(odds)).mean()


def main():
    set_seed(0)
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=4)
    model = LanguageModel(preferences.VOCAB)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    loader = DataLoader(preferences.load(144), batch_size=3, collate_fn=preferences.collate)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    step = 0
    for batch in loader:
        with accelerator.accumulate(model):
            loss = orpo_loss(model, batch)
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients:
            accelerator.print(f"step {step} loss {loss.item():.4f}")
            step += 1


if __name__ == "__main__":
    main()
