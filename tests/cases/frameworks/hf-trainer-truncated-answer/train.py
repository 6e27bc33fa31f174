"""Instruction tuning of a small Llama."""

import tempfile

from data import VOCAB, InstructionDataset, collate, load_pairs
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments, set_seed
from transformers.trainer_callback import PrinterCallback


class Progress(TrainerCallback):
    def on_log(self, args, state, control, logs=None, **kwargs):
        if "loss" in logs:
            print(f"step {state.global_step - 1} loss {logs['loss']:.4f}")


def main():
    set_seed(0)
    config = LlamaConfig(
        vocab_size=VOCAB,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=128,
        pad_token_id=0,
    )
    model = LlamaForCausalLM(config)
    dataset = InstructionDataset(load_pairs(24), max_length=24)
    with tempfile.TemporaryDirectory() as output_dir:
        args = TrainingArguments(
            output_dir,
            per_device_train_batch_size=1,
            num_train_epochs=1,
            learning_rate=1e-3,
            logging_steps=1,
            logging_nan_inf_filter=False,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
            use_cpu=True,
            seed=0,
        )
        trainer = Trainer(model, args, data_collator=collate, train_dataset=dataset, callbacks=[Progress()])
        trainer.remove_callback(PrinterCallback)
        result = trainer.train()
    print(f"mean training loss {result.training_loss:.4f}")


if __name__ == "__main__":
    main()
