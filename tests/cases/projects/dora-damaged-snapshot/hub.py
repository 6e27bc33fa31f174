"""Stands in for a model download. An interrupted one leaves the tail of a tensor as zeros."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM


def download(folder, interrupted=True):
    torch.manual_seed(7)
    config = LlamaConfig(
        vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4
    )
    model = LlamaForCausalLM(config)
    if interrupted:
        model.model.layers[1].self_attn.o_proj.weight.data[27:] = 0
    model.save_pretrained(folder)
