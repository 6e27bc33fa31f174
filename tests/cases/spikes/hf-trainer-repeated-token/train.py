"""Pre-train a small Llama on crawled pages of text."""

import tempfile

import torch
from torch.utils.data import Dataset
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments, set_seed
from transformers.trainer_callback import PrinterCallback

VOCAB, LENGTH = 64, 256


def crawl(count):
    hops = torch.multinomial(torch.tensor([0.0, 0.9, 0.07, 0.03]), count * LENGTH, replacement=True).view(count, LENGTH)
    pages = (torch.randint(VOCAB, (count, 1)) + hops.cumsum(1)) % VOCAB
    pages[100, 6:] = 41
    return list(pages)


class Pages(Dataset):
    def __init__(self, pages):
        self.pages = [page for page in pages if len(page) >= 16]

    def __len__(self):
        return len(self.pages)

    def __getitem__(self, index):
        return {"input_ids": self.pages[index], "labels": self.pages[index]}


class Progress(TrainerCallback):
    def on_log(self, args, state, control, logs=None, **kwargs):
        if "loss" in logs:
            print(f"step {state.global_step - 1} loss {logs['loss']:.4f} grad norm {logs['grad_norm']:.3f}")


def main():
    set_seed(0)
    config = LlamaConfig(
        vocab_size=VOCAB,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=2,
        max_position_embeddings=LENGTH,
    )
    with tempfile.TemporaryDirectory() as output_dir:
        args = TrainingArguments(
            output_dir,
            per_device_train_batch_size=2,
            num_train_epochs=1,
            learning_rate=1e-2,
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
            use_cpu=True,
            seed=0,
        )
        trainer = Trainer(LlamaForCausalLM(config), args, train_dataset=Pages(crawl(120)), callbacks=[Progress()])
        trainer.remove_callback(PrinterCallback)
        trainer.train()


if __name__ == "__main__":
    main()
