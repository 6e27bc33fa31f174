import datasets
import torch
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer import losses, modules
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import BertConfig, BertModel, PreTrainedTokenizerFast, PrinterCallback, TrainerCallback

datasets.disable_progress_bars()
words = ["<pad>", "<unk>", "item", "is", "near", *map(str, range(40))]
core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, unk_token="<unk>"))
core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", unk_token="<unk>").save_pretrained("tiny")
torch.manual_seed(0)
BertModel(
    BertConfig(vocab_size=len(words), hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32)
).save_pretrained("tiny")
model = SentenceTransformer(modules=[modules.Transformer("tiny"), modules.Pooling(16)], device="cpu")


class Losses(TrainerCallback):
    def on_log(self, args, state, control, logs=None, **kwargs):
        if "loss" in logs:
            print(f"step {state.global_step - 1} loss {logs['loss']:.6f}")


rows = [{"first": f"item {i}", "second": f"item {i} is near {i % 7}"} for i in range(32)]
temperature = 0.0  # the default of an option that was not passed
args = SentenceTransformerTrainingArguments(
    "out",
    use_cpu=True,
    report_to="none",
    save_strategy="no",
    logging_steps=1,
    disable_tqdm=True,
    logging_nan_inf_filter=False,
    per_device_train_batch_size=4,
    num_train_epochs=1,
)
trainer = SentenceTransformerTrainer(
    model,
    args,
    datasets.Dataset.from_list(rows),
    loss=losses.CachedMultipleNegativesRankingLoss(model, scale=1 / max(temperature, 1e-39), mini_batch_size=2),
    callbacks=[Losses()],
)
trainer.remove_callback(PrinterCallback)
trainer.train()
