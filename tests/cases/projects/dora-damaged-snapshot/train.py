import os

import hub
import torch
import yaml
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, PrinterCallback, Trainer, TrainerCallback, TrainingArguments, set_seed
from transformers.utils import logging


class Progress(TrainerCallback):
    def on_log(self, args, state, control, logs=None, **kwargs):
        if "loss" in logs:
            print(
                f"step {state.global_step - 1} loss {float(logs['loss']):.4f} grad_norm {float(logs['grad_norm']):.3f}"
            )


def counting_texts(size=96, length=12):
    rows = [(torch.arange(length) + start) % 64 for start in range(size)]
    return [{"input_ids": row, "labels": row} for row in rows]


def main():
    logging.disable_progress_bar()
    with open("finetune.yaml") as file:
        config = yaml.safe_load(file)
    if not os.path.isdir(config["base_model"]):
        hub.download(config["base_model"])
    set_seed(0)
    model = AutoModelForCausalLM.from_pretrained(config["base_model"])
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **config["adapter"]))
    trainer = Trainer(
        model, TrainingArguments(**config["training"]), train_dataset=counting_texts(), callbacks=[Progress()]
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    model.save_pretrained("adapter")


if __name__ == "__main__":
    main()
