"""Data-parallel grading of scanned film by its density."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler


def archive(count):
    scans = []
    for number in range(count):
        grade = int(torch.randint(3, ()))
        film = (0.3 + 0.2 * grade + 0.08 * torch.randn(()) + 0.1 * torch.randn(1, 8, 8)).clamp(0, 1)
        bits = 16 if number == 745 else 8
        scans.append({"pixels": (film * (2**bits - 1)).int(), "bits": bits, "grade": grade})
    return scans


class Scans(Dataset):
    def __init__(self, scans):
        self.scans = scans

    def __len__(self):
        return len(self.scans)

    def __getitem__(self, index):
        scan = self.scans[index]
        image = scan["pixels"] / 255
        return (image - 0.5) / 0.25, scan["grade"]


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(1)
    dataset = Scans(archive(960))
    loader = DataLoader(dataset, batch_size=8, sampler=DistributedSampler(dataset, shuffle=False))
    model = DistributedDataParallel(nn.Sequential(nn.Conv2d(1, 6, 3), nn.ReLU(), nn.Flatten(), nn.Linear(216, 3)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    for step, (images, grades) in enumerate(loader):
        logits = model(images)
        loss = F.cross_entropy(logits, grades)
        optimizer.zero_grad()
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 2.0)
        optimizer.step()
        if dist.get_rank() == 0:
            print(f"step {step} loss {loss.item():.4f} grad norm {norm.item():.3f}", flush=True)
    del model  # If it outlives the group, gloo may deadlock as it ends.
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
