"""Train a small transformer under a framework, a step for each turn. Arguments: framework, steps."""

from __future__ import annotations

import sys
from typing import Any

import nets
import torch
from meter import Channel
from torch import Tensor, nn

BATCH = 12


def _samples(steps: int) -> list[dict[str, Tensor]]:
    return [{"tokens": row, "labels": row.roll(1)} for row in torch.randint(1000, (steps * BATCH, 64))]


def lightning(channel: Channel, steps: int) -> None:
    import lightning as pl

    class Task(pl.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.net = nets.transformer()[0]

        def training_step(self, batch: dict[str, Tensor], index: int) -> Tensor:
            loss = nn.functional.cross_entropy(self.net(batch["tokens"]), batch["labels"].flatten())
            self.log("loss", loss)
            return loss

        def on_train_batch_end(self, *_: Any) -> None:
            self.trainer.should_stop = not channel.next_turn()

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.AdamW(self.parameters(), lr=1e-4)

    trainer = pl.Trainer(
        max_epochs=1, accelerator="cpu", logger=False, enable_checkpointing=False, enable_progress_bar=False
    )
    trainer.fit(Task(), torch.utils.data.DataLoader(_samples(steps), BATCH, shuffle=True))


def transformers(channel: Channel, steps: int) -> None:
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Task(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.net = nets.transformer()[0]

        def forward(self, tokens: Tensor, labels: Tensor) -> dict[str, Tensor]:
            scores = self.net(tokens)
            return {"loss": nn.functional.cross_entropy(scores, labels.flatten()), "logits": scores}

    class Turns(TrainerCallback):
        def on_step_end(self, arguments: Any, state: Any, control: Any, **_: Any) -> None:
            control.should_training_stop = not channel.next_turn()

    arguments = TrainingArguments(
        "out",
        per_device_train_batch_size=BATCH,
        max_steps=steps,
        use_cpu=True,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    Trainer(Task(), arguments, train_dataset=_samples(steps), callbacks=[Turns()]).train()


if __name__ == "__main__":
    torch.manual_seed(0)
    {"lightning": lightning, "transformers": transformers}[sys.argv[1]](Channel(), int(sys.argv[2]))
