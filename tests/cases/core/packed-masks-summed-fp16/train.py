"""Language model pre-training on packed documents."""

import torch
import torch.nn.functional as F
from model import Decoder
from torch.utils.data import DataLoader, TensorDataset

VOCAB, BLOCK = 48, 16


def pack(documents):
    ids = torch.cat(documents)
    segments = torch.cat([torch.full_like(d, i + 1) for i, d in enumerate(documents)])

    def rows(stream):
        return torch.stack([F.pad(chunk, (BLOCK - len(chunk), 0)) for chunk in stream.split(BLOCK)])

    return TensorDataset(rows(ids), rows(segments))


def main():
    torch.manual_seed(1)
    lengths = torch.randint(4, 14, (90,)).tolist()
    documents = [(torch.randint(VOCAB, (1,)) + torch.arange(n)) % (VOCAB - 1) + 1 for n in lengths]
    loader = DataLoader(pack(documents), batch_size=4, shuffle=True)
    model = Decoder(VOCAB)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    step = 0
    for _ in range(2):
        for ids, segments in loader:
            logits = model(ids, segments)
            targets = ids[:, 1:].masked_fill((segments[:, 1:] != segments[:, :-1]) | (ids[:, 1:] == 0), -100)
            loss = F.cross_entropy(logits[:, :-1].transpose(1, 2), targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            print(f"step {step} loss {loss.item():.4f}")
            step += 1


if __name__ == "__main__":
    main()
