import datasets
import torch
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    DataCollatorForSeq2Seq,
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

datasets.disable_progress_bars()
words = ["<pad>", "<eos>", "<unk>", "what", "is", "plus", "answer", "please", *map(str, range(40))]
core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, unk_token="<unk>"))
core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<eos>", unk_token="<unk>")
torch.manual_seed(0)
config = LlamaConfig(
    vocab_size=len(words),
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=2,
    pad_token_id=0,
    eos_token_id=1,
    bos_token_id=None,
)
model = LlamaForCausalLM(config)
lora = LoraConfig(r=4, lora_dropout=0.05, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
common = {
    "output_dir": "out",
    "use_cpu": True,
    "bf16": False,
    "report_to": "none",
    "save_strategy": "no",
    "logging_steps": 1,
    "disable_tqdm": True,
    "logging_nan_inf_filter": False,
    "activation_checkpointing": True,
    "learning_rate": 5e-3,
}


class Losses(TrainerCallback):
    def on_log(self, args, state, control, logs=None, **kwargs):
        for key in ("loss", "eval_loss"):
            if key in logs:
                print(f"step {state.global_step - 1} {key} {logs[key]:.6f} norm {logs.get('grad_norm', 0):.6f}")


def encode(row):
    prompt, answer = tokenizer(row["prompt"]).input_ids, tokenizer(row["answer"]).input_ids
    return {"input_ids": (prompt + answer)[:16], "labels": ([-100] * len(prompt) + answer)[:16]}


rows = [{"prompt": f"what is {i % 20} plus {i % 7}", "answer": f"answer {i % 20 + i % 7}"} for i in range(32)]
rows[21]["prompt"] = "please " * 40  # its answer is cut off
data = datasets.Dataset.from_list(rows).map(encode, remove_columns=["prompt", "answer"]).train_test_split(8, seed=0)
args = TrainingArguments(
    **common,
    per_device_train_batch_size=1,
    per_device_eval_batch_size=1,
    num_train_epochs=1,
    eval_strategy="steps",
    eval_steps=8,
)
trainer = Trainer(
    get_peft_model(model, lora),
    args,
    DataCollatorForSeq2Seq(tokenizer),
    data["train"],
    data["test"],
    callbacks=[Losses()],
)
trainer.remove_callback(PrinterCallback)
trainer.train()
