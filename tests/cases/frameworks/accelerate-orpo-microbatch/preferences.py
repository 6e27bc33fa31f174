import random

import torch

VOCAB, MAX_LENGTH = 64, 20


def load(count, seed=8):
    rng = random.Random(seed)

    def tokens(n, parity):
        return [2 * rng.randrange(1, VOCAB // 2) + parity for _ in range(n)]

    return [
        {"prompt": tokens(2 + int(rng.lognormvariate(1.7, 0.55)), 0), "chosen": tokens(5, 0), "rejected": tokens(4, 1)}
        for _ in range(count)
    ]


def encode(prompt, reply):
    ids = (prompt + reply)[:MAX_LENGTH]
    is_reply = ([0] * len(prompt) + [1] * len(reply))[:MAX_LENGTH]
    padding = [0] * (MAX_LENGTH - len(ids))
    return ids + padding, is_reply + padding


def collate(rows):
    batch = {}
    for side in ("chosen", "rejected"):
        ids, mask = zip(*(encode(row["prompt"], row[side]) for row in rows), strict=False)
        batch[side] = torch.tensor(ids), torch.tensor(mask)
    return batch
