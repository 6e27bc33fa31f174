"""Data-parallel regression of view counts, with compressed gradient exchange."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def videos(count):
    features = torch.randn(count, 12)
    views = torch.exp(5.0 + 1.6 * features[:, 0] + 1.8 * torch.randn(count)).round()
    return TensorDataset(features, views)


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(8)
    dataset = videos(320)
    loader = DataLoader(dataset, batch_size=8, sampler=DistributedSampler(dataset, seed=0))
    model = DistributedDataParallel(nn.Sequential(nn.Linear(12, 32), nn.ReLU(), nn.Linear(32, 1)))
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for step, (features, views) in enumerate(loader):
        loss = F.mse_loss(model(features).squeeze(-1), views)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 10.0)
        optimizer.step()
        if dist.get_rank() == 0:
            print(f"step {step} loss {loss.item():.1f}", flush=True)
    del model  # If it outlives the group, gloo may deadlock as it ends.
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
