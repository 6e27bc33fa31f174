import os

import torch
import torch.nn.functional as F
from schedule import LinearDecay
from torch import nn


class Trainer:
    def __init__(self, args):
        self.args = args
        self.model = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.LeakyReLU(0.2), nn.Conv2d(8, 1, 3, padding=1))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=args.lr, momentum=0.9)
        saved = torch.load(args.checkpoint) if os.path.exists(args.checkpoint) else None
        self.epoch = saved["epoch"] if saved else 0
        decay = LinearDecay(args.epochs, self.epoch, args.decay_from)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, decay.factor)
        if saved:
            self.model.load_state_dict(saved["model"])
            self.optimizer.load_state_dict(saved["optimizer"])
            self.scheduler.load_state_dict(saved["scheduler"])
            print(f"resumed at epoch {self.epoch}")

    def save(self):
        parts = {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler}
        torch.save(
            {"epoch": self.epoch, **{name: part.state_dict() for name, part in parts.items()}}, self.args.checkpoint
        )

    def fit(self, loader, until):
        while self.epoch < until:
            for step, (shadowed, clean) in enumerate(loader, self.epoch * len(loader)):
                restored = self.model(shadowed)
                loss = F.mse_loss(restored, clean)
                self.optimizer.zero_grad()
                loss.backward()
                self.optimizer.step()
                print(f"step {step} loss {loss.item():.4g}")
            self.scheduler.step()
            self.epoch += 1
            self.save()
