import random

import torch
from torch.utils.data import Dataset

PAD, BOS, EOS, VOCAB = 0, 1, 2, 96


def load_pairs(count, seed=5):
    rng = random.Random(seed)
    pairs = []
    for _ in range(count):
        question = [rng.randrange(3, VOCAB) for _ in range(3 + int(rng.lognormvariate(2.3, 0.7)))]
        pairs.append((question, question[:5][::-1]))
    return pairs


class InstructionDataset(Dataset):
    def __init__(self, pairs, max_length):
        self.pairs = pairs
        self.max_length = max_length

    def __len__(self):
        return len(self.pairs)

    def __getitem__(self, index):
        question, answer = self.pairs[index]
        prompt = [BOS, *question]
        ids = prompt + answer + [EOS]
        labels = [-100] * len(prompt) + answer + [EOS]
        return {"input_ids": ids[: self.max_length], "labels": labels[: self.max_length]}


def collate(rows):
    def pad(key, value):
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(r[key]) for r in rows], True, value)

    ids = pad("input_ids", PAD)
    return {"input_ids": ids, "attention_mask": (ids != PAD).long(), "labels": pad("labels", -100)}
