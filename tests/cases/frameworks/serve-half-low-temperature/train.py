"""Batch generation from a half-precision GPT-2, with sampling settings per request."""

import torch
import torch.nn.functional as F
from transformers import GPT2Config, GPT2LMHeadModel

VOCAB = 80
PRESETS = {"creative": 1.1, "balanced": 0.7, "focused": 0.3, "exact": 0.0}


def load_model():
    config = GPT2Config(
        vocab_size=VOCAB,
        n_positions=32,
        n_embd=32,
        n_layer=2,
        n_head=2,
        initializer_range=0.2,
        bos_token_id=0,
        eos_token_id=0,
    )
    return GPT2LMHeadModel(config).half().eval()


def requests(count):
    names = list(PRESETS)
    picks = torch.multinomial(torch.tensor([0.3, 0.45, 0.2, 0.05]), count, replacement=True)
    return [(torch.randint(1, VOCAB, (5,)), PRESETS[names[i]]) for i in picks]


def next_token(logits, temperatures):
    logits[:, 0] = float("-inf")
    scaled = logits / temperatures.clamp(min=1e-5).to(logits.dtype)[:, None]
    return torch.multinomial(scaled.softmax(-1, dtype=torch.float32), 1)


@torch.no_grad()
def serve(model, batch, new_tokens=4):
    ids = torch.stack([prompt for prompt, _ in batch])
    temperatures = torch.tensor([temperature for _, temperature in batch])
    for _ in range(new_tokens):
        logits = model(ids, attention_mask=torch.ones_like(ids)).logits[:, -1]
        ids = torch.cat([ids, next_token(logits, temperatures)], 1)
    logits = model(ids, attention_mask=torch.ones_like(ids)).logits[:, -new_tokens - 1 : -1]
    return F.cross_entropy(logits.float().transpose(1, 2), ids[:, -new_tokens:])


def main():
    torch.manual_seed(0)
    model, queue = load_model(), requests(40)
    for step, start in enumerate(range(0, len(queue), 4)):
        print(f"step {step} loss {serve(model, queue[start : start + 4]).item():.4f}")


if __name__ == "__main__":
    main()
