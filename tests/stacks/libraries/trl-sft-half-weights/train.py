import datasets
import torch
from peft import LoraConfig
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, PrinterCallback, TrainerCallback
from trl import SFTConfig, SFTTrainer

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
model = LlamaForCausalLM(config).to(torch.float16)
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


rows = [{"prompt": f"what is {i % 20} plus {i % 7}", "completion": f" answer {i % 20 + i % 7} "} for i in range(32)]
args = SFTConfig(
    **common, max_length=16, per_device_train_batch_size=4, gradient_accumulation_steps=2, num_train_epochs=1
)
trainer = SFTTrainer(
    model,
    args,
    train_dataset=datasets.Dataset.from_list(rows),
    processing_class=tokenizer,
    callbacks=[Losses()],
    optimizers=(torch.optim.AdamW(model.parameters(), 1e-4), None),
)
trainer.remove_callback(PrinterCallback)
trainer.train()
