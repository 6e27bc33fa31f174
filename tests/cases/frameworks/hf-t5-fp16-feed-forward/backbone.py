import torch
from transformers import T5Config, T5ForConditionalGeneration

VOCAB = 64
FEED_FORWARD_STD = [(0.2, 0.3), (1.6, 24.0)]


def load_backbone():
    config = T5Config(
        vocab_size=VOCAB,
        d_model=32,
        d_kv=8,
        d_ff=64,
        num_layers=2,
        num_heads=4,
        feed_forward_proj="gated-gelu",
        dropout_rate=0.1,
        decoder_start_token_id=0,
    )
    model = T5ForConditionalGeneration(config)
    for block, (inner, outer) in zip(model.encoder.block, FEED_FORWARD_STD, strict=False):
        dense = block.layer[1].DenseReluDense
        torch.nn.init.normal_(dense.wi_0.weight, std=inner)
        torch.nn.init.normal_(dense.wi_1.weight, std=inner)
        torch.nn.init.normal_(dense.wo.weight, std=outer)
    return model
