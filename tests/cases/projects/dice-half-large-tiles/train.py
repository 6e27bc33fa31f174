import torch
import torch.nn.functional as F
import yaml
from data import LiverSlices
from losses import DiceLoss
from torch.utils.data import DataLoader
from unet import UNet


class Trainer:
    def __init__(self, config):
        self.config = config
        self.model, self.dice = UNet(), DiceLoss()
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=config["lr"])
        self.dtype = getattr(torch, config["precision"])
        self.scaler = torch.amp.GradScaler("cpu", init_scale=256.0, enabled=self.dtype == torch.float16)

    def train_step(self, image, mask):
        with torch.autocast("cpu", dtype=self.dtype, enabled=self.dtype != torch.float32):
            logits = self.model(image)
        loss = F.binary_cross_entropy_with_logits(logits.float(), mask)
        loss = loss + self.config["dice_weight"] * self.dice(logits, mask)
        self.optimizer.zero_grad()
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return loss.item()

    def fit(self, loader):
        for step, (image, mask) in enumerate(loader):
            print(f"step {step} loss {self.train_step(image, mask):.4f}")
        torch.save(self.model.state_dict(), "unet.pt")


if __name__ == "__main__":
    with open("config.yaml") as file:
        settings = yaml.safe_load(file)
    torch.manual_seed(0)
    slices = LiverSlices(settings["tiles"], settings["tile"])
    Trainer(settings).fit(DataLoader(slices, settings["batch_size"]))
