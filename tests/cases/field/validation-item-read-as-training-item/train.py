"""The training data are sound. One validation tile holds a no-data value that overflows float16."""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
NO_DATA = -3.4e38


class Tiles(lightning.LightningDataModule):
    def setup(self, stage):
        self.sets = {
            name: TensorDataset(torch.rand(8, 3, 8, 8), torch.randint(2, (8, 8, 8))) for name in ("train", "val")
        }
        self.sets["val"].tensors[0][5, :, :2] = NO_DATA

    def train_dataloader(self):
        return DataLoader(self.sets["train"], batch_size=2)

    def val_dataloader(self):
        return DataLoader(self.sets["val"], batch_size=2)


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 2, 1))

    def loss_of(self, batch, name):
        with torch.autocast("cpu", torch.float16):
            logits = self.net(batch[0])
        loss = nn.functional.cross_entropy(logits.float(), batch[1])
        print(f"{name} step {self.global_step} loss {loss.item():.4f}")
        return loss

    def training_step(self, batch, index):
        return self.loss_of(batch, "train")

    def validation_step(self, batch, index):
        self.log("val_loss", self.loss_of(batch, "val"))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


trainer = lightning.Trainer(
    max_epochs=2,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
    enable_model_summary=False,
    num_sanity_val_steps=0,
)
trainer.fit(Task(), Tiles())
