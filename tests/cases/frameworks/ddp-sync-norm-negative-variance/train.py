"""Predict wind speed from pressure maps with a ResNet, sharing the input statistics between processes."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from transformers import ResNetConfig, ResNetForImageClassification

HOURS = 12
SPREAD_PA = [900, 700, 800, 500, 600, 400, 4, 5, 300, 600]


class SyncNorm(nn.Module):
    """Batch norm over all processes; nn.SyncBatchNorm does not run on CPUs."""

    def __init__(self, channels):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(channels, 1, 1))
        self.bias = nn.Parameter(torch.zeros(channels, 1, 1))

    def forward(self, x):
        moments = torch.stack([x.mean(dim=(0, 2, 3)), x.square().mean(dim=(0, 2, 3))])
        dist.all_reduce(moments)
        mean, mean_square = (moments / dist.get_world_size())[..., None, None]
        variance = mean_square - mean.square()
        scale = torch.rsqrt(variance + 1e-5)
        return (x - mean) * scale * self.weight + self.bias


class WindModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = SyncNorm(HOURS)
        self.backbone = ResNetForImageClassification(
            ResNetConfig(num_channels=HOURS, embedding_size=8, hidden_sizes=[16, 16], depths=[1, 1], num_labels=1)
        )

    def forward(self, pressure):
        return self.backbone(self.norm(pressure)).logits.squeeze(1)


def main():
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(0)
    model = DistributedDataParallel(WindModel())
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    generator = torch.Generator().manual_seed(rank)
    for step, spread in enumerate(SPREAD_PA):
        pressure = 101325 + spread * torch.randn(4, HOURS, 16, 16, generator=generator)
        wind = pressure.diff(dim=-1).abs().mean(dim=(1, 2, 3)) / 500
        loss = F.smooth_l1_loss(model(pressure), wind)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0:
            print(f"step {step} loss {loss.item():.4f}", flush=True)
    dist.barrier()
    del model  # If it outlives the group, gloo may deadlock as it ends.
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
