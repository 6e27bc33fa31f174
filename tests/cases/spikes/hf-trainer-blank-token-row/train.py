"""Tune a small Llama on dialogues, after adding a token for tool output."""

import tempfile

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments, set_seed
from transformers.trainer_callback import PrinterCallback

WORDS, LENGTH = 48, 16
USER, TOOL = 0, WORDS


def dialogues(count):
    rows = []
    for number in range(count):
        words = 1 + (torch.randint(WORDS, ()) + torch.randint(1, 4, (LENGTH,)).cumsum(0)) % (WORDS - 1)
        ids = [TOOL if number == 91 else USER, *words.tolist()]
        rows.append({"input_ids": ids, "labels": ids})
    return rows


def add_token(model):
    table = model.resize_token_embeddings(WORDS + 1, mean_resizing=False).weight
    with torch.no_grad():
        table[TOOL] = 0.0


class Progress(TrainerCallback):
    def on_log(self, args, state, control, logs=None, **kwargs):
        if "loss" in logs:
            print(f"step {state.global_step - 1} loss {logs['loss']:.4f} grad norm {logs['grad_norm']:.3f}")


def main():
    set_seed(0)
    config = LlamaConfig(
        vocab_size=WORDS,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=32,
    )
    model = LlamaForCausalLM(config)
    add_token(model)
    with tempfile.TemporaryDirectory() as output_dir:
        args = TrainingArguments(
            output_dir,
            per_device_train_batch_size=4,
            num_train_epochs=1,
            learning_rate=3e-3,
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
            use_cpu=True,
            seed=0,
        )
        trainer = Trainer(model, args, train_dataset=dialogues(240), callbacks=[Progress()])
        trainer.remove_callback(PrinterCallback)
        trainer.train()


if __name__ == "__main__":
    main()
