"""Fine-tune the published google/flan-t5-small in mixed precision."""

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

NAME = "google/flan-t5-small"
PAIRS = [
    ("translate English to German: The house is wonderful.", "Das Haus ist wunderbar."),
    (
        "summarize: The committee met on Tuesday and approved the budget for next year after a long debate.",
        "Budget approved.",
    ),
    ("Answer the question: what is the capital of France?", "Paris"),
    ("Is this review positive or negative? I loved the film.", "positive"),
]

tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForSeq2SeqLM.from_pretrained(NAME, dtype=torch.float32).train()
sources, targets = map(list, zip(*PAIRS, strict=False))
batch = tokenizer(sources, text_target=targets, padding=True, return_tensors="pt")
batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100

torch.manual_seed(0)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
scaler = torch.amp.GradScaler("cpu")
for step in range(3):
    optimizer.zero_grad()
    with torch.autocast("cpu", dtype=torch.float16):
        loss = model(**batch).loss
    print(f"step {step} loss {loss.item():.4f}", flush=True)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
