import copy
import json
from types import SimpleNamespace

import torch
from data import Translations
from losses import LabelSmoother
from torch import nn
from torch.utils.data import DataLoader


class Trainer:
    def __init__(self, model, config):
        self.model, self.config = model, config
        self.criterion = LabelSmoother(config.label_smoothing)
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=config.lr)
        self.step, self.best = 0, None

    def train_epoch(self, loader):
        self.model.train()
        for batch in loader:
            loss = self.criterion(self.model(batch["source"]), batch["labels"])
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
            print(f"step {self.step} loss {loss.item():.4f}")
            self.step += 1

    @torch.no_grad()
    def evaluate(self, loader):
        model = copy.deepcopy(self.model).eval()
        if self.config.half_eval:
            model = model.half()
        losses = [self.criterion(model(batch["source"]), batch["labels"]).item() for batch in loader]
        return sum(losses) / len(losses)

    def fit(self, train, validation):
        for epoch in range(self.config.epochs):
            self.train_epoch(train)
            score = self.evaluate(validation)
            print(f"epoch {epoch} eval_loss {score:.4f}")
            if self.best is None or score < self.best:
                self.best = score
                torch.save(self.model.state_dict(), "best.pt")


def main():
    with open("config.json") as file:
        config = SimpleNamespace(**json.load(file))
    torch.manual_seed(0)
    width = config.width
    model = nn.Sequential(
        nn.Embedding(config.vocab_size, width), nn.LayerNorm(width), nn.Linear(width, config.vocab_size)
    )
    train = DataLoader(Translations(32, seed=1), config.batch_size, shuffle=True)
    Trainer(model, config).fit(train, DataLoader(Translations(8, seed=2), config.batch_size))


if __name__ == "__main__":
    main()
