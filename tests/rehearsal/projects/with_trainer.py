import glob
import os

import torch
from shared_parts import Rows, loss_of
from transformers import Trainer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def forward(self, x, weight):
        return {"loss": loss_of(self.layer, x, weight)}


class InOrder(Trainer):
    def _get_train_sampler(self, *_):
        return torch.utils.data.SequentialSampler(self.train_dataset)


torch.manual_seed(0)
arguments = TrainingArguments(
    "out", per_device_train_batch_size=1, max_steps=64, save_steps=10, save_total_limit=2, use_cpu=True, report_to=[]
)
last = get_last_checkpoint("out") if os.path.isdir("out") else None
InOrder(Model(), arguments, train_dataset=Rows()).train(resume_from_checkpoint=last)
assert len(glob.glob("out/checkpoint-*")) == 2
