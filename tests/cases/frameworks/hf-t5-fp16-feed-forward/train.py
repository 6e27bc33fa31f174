"""Fine-tune a small T5 to sort token sequences."""

import torch
from backbone import VOCAB, load_backbone
from torch.utils.data import DataLoader, TensorDataset


def main():
    torch.manual_seed(5)
    source = torch.randint(2, VOCAB, (96, 10))
    loader = DataLoader(TensorDataset(source, source.sort(1).values), batch_size=4)
    model = load_backbone().train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for step, (ids, labels) in enumerate(loader):
        with torch.autocast("cpu", dtype=torch.float16):
            loss = model(input_ids=ids, labels=labels).loss
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        print(f"step {step} loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
