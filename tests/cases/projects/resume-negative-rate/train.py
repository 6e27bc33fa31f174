"""Shadow removal. The job is interrupted once, and resumes from its checkpoint."""

import argparse
import os

import torch
from torch.utils.data import DataLoader, TensorDataset
from trainer import Trainer

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=16)
parser.add_argument("--decay-from", type=int, default=8)
parser.add_argument("--lr", type=float, default=0.03)
parser.add_argument("--checkpoint", default="last.pt")
parser.add_argument("--interrupt-at", type=int, default=7)
args = parser.parse_args()

torch.manual_seed(0)
clean = torch.rand(48, 1, 8, 8)
shadowed = clean * torch.where(torch.rand(48, 1, 8, 1) < 0.3, 0.6, 1.0)
loader = DataLoader(TensorDataset(shadowed, clean), 6, shuffle=True)

if os.path.exists(args.checkpoint):
    os.remove(args.checkpoint)
Trainer(args).fit(loader, until=args.interrupt_at)
Trainer(args).fit(loader, until=args.epochs)
