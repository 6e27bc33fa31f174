"""Train a small T5 to reverse sequences with the Trainer."""

import tempfile

import torch
from transformers import T5Config, T5ForConditionalGeneration, Trainer, TrainerCallback, TrainingArguments, set_seed
from transformers.trainer_callback import PrinterCallback

VOCAB = 40


def examples(count, length=8):
    rows = []
    for size in torch.randint(3, length + 1, (count,)).tolist():
        ids, padding = torch.randint(2, VOCAB, (size,)).tolist(), length - size
        rows.append(
            {
                "input_ids": ids + [0] * padding,
                "attention_mask": [1] * size + [0] * padding,
                "labels": ids[::-1] + [-100] * padding,
            }
        )
    return rows


class Progress(TrainerCallback):
    def on_log(self, args, state, control, logs=None, **kwargs):
        if "loss" in logs:
            print(f"step {state.global_step - 1} loss {logs['loss']:.4f}")


def main():
    set_seed(0)
    config = T5Config(
        vocab_size=VOCAB, d_model=32, d_kv=8, d_ff=64, num_layers=1, num_heads=4, decoder_start_token_id=0
    )
    with tempfile.TemporaryDirectory() as output_dir:
        args = TrainingArguments(
            output_dir,
            per_device_train_batch_size=4,
            gradient_accumulation_steps=2,
            num_train_epochs=1,
            learning_rate=2e-3,
            max_grad_norm=0.0,
            logging_steps=1,
            logging_nan_inf_filter=False,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
            use_cpu=True,
            seed=0,
        )
        trainer = Trainer(T5ForConditionalGeneration(config), args, train_dataset=examples(80), callbacks=[Progress()])
        trainer.remove_callback(PrinterCallback)
        trainer.train()


if __name__ == "__main__":
    main()
