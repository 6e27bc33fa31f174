"""Multi-task scoring with Lightning. Not every sequence is rated on every task."""

import tempfile

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

VOCAB, TASKS = 30, 3


def rated(count):
    ids = torch.randint(VOCAB, (count, 8))
    ratings = ids[:, :TASKS] / VOCAB
    return TensorDataset(ids, ratings.masked_fill(torch.rand(count, TASKS) < 0.3, torch.nan))


class Rater(L.LightningModule):
    def __init__(self, width=16):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, width)
        self.layer = nn.TransformerEncoderLayer(width, 2, 32, 0.1, batch_first=True)
        self.head = nn.Linear(width, TASKS)
        self.register_buffer("causal", nn.Transformer.generate_square_subsequent_mask(8))

    def forward(self, ids):
        return self.head(self.layer(self.embed(ids), src_mask=self.causal).mean(1))

    def training_step(self, batch, batch_idx):
        ids, ratings = batch
        known = ~ratings.isnan()
        loss = F.mse_loss(self(ids)[known], ratings[known])
        print(f"step {self.global_step} loss {loss.item():.4f}")
        return loss

    def validation_step(self, batch, batch_idx):
        ids, ratings = batch
        self.log("val_error", (self(ids) - ratings).abs().nanmean())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


def main():
    L.seed_everything(0, verbose=False)
    with tempfile.TemporaryDirectory() as folder:
        trainer = L.Trainer(
            accelerator="cpu",
            max_epochs=3,
            gradient_clip_val=1.0,
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            callbacks=[EarlyStopping("val_error"), ModelCheckpoint(folder, monitor="val_error")],
        )
        trainer.fit(Rater(), DataLoader(rated(64), batch_size=8), DataLoader(rated(32), batch_size=16))
    print(f"val_error {trainer.callback_metrics['val_error'].item():.4f}")


if __name__ == "__main__":
    main()
