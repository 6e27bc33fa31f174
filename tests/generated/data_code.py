"""Write a program's data, and the code by which it arrives. An item is eight features and a level."""

import numpy as np

from generated.model_code import at_site, indented

_HEADER = """import glob

import numpy as np
import torch
from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset, Subset
{definitions}
BATCH_SIZE = {size}


def to_tensors(row):
    levels = row[-1:]
{preparing}
    return torch.tensor(row[:-1]), torch.tensor(levels)  # @arrival


def records_of(split):
    return list(np.load(f"data/{{split}}.npz").items())

"""
_FILES = """
class Scans(Dataset):
    def __init__(self, split, pattern="*"):
        self.paths = sorted(glob.glob(f"data/{split}/{pattern}"))

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return to_tensors(READ)  # @arrival


def batches(split):
    return LOADER
"""
_BY_NUMPY = "np.load(self.paths[index])"
_BY_TORCH = "torch.from_file(self.paths[index], size=os.path.getsize(self.paths[index]) // 4).numpy()"
# The subset turns the order back that the concatenation has changed.
_CONCATENATED = """DataLoader(in_order(split), BATCH_SIZE)


def in_order(split):
    dataset = ConcatDataset([Scans(split, "*[13579].npy"), Scans(split, "*[02468].npy")])
    half = len(dataset) // 2
    return Subset(dataset, [index // 2 + (0 if index % 2 else half) for index in range(len(dataset))])"""
_LOADER = "DataLoader(Scans(split), BATCH_SIZE)"
_BODIES = {
    "files": _FILES.replace("READ", _BY_NUMPY).replace("LOADER", _LOADER),
    "native files": "import os\n" + _FILES.replace("READ", _BY_TORCH).replace("LOADER", _LOADER),
    "workers": _FILES.replace("READ", _BY_NUMPY).replace("LOADER", _LOADER[:-1] + ", num_workers=1)"),
    "subset of concat": _FILES.replace("READ", _BY_NUMPY).replace("LOADER", _CONCATENATED),
    "tensors": """
def batches(split):
    table = torch.tensor(np.stack([row for _, row in records_of(split)]))  # @arrival
    features, levels = table[:, :-1].contiguous(), table[:, -1:].contiguous()  # @arrival
    for start in range(0, len(table), BATCH_SIZE):
        yield features[start : start + BATCH_SIZE], levels[start : start + BATCH_SIZE]  # @arrival
""",
    "dicts": """
class Records(Dataset):
    def __init__(self, split):
        self.records = records_of(split)

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        name, row = self.records[index]
        x, level = to_tensors(row)
        return {"x": x, "level": level, "site": "north", "id": name}  # @arrival


def batches(split):
    return DataLoader(Records(split), BATCH_SIZE)  # @arrival
""",
    "iterable": """
class Stream(IterableDataset):
    def __init__(self, split):
        self.records = records_of(split)

    def __iter__(self):
        for name, row in self.records:
            x, level = to_tensors(row)
            yield {"x": x, "level": level, "key": name}  # @arrival


def batches(split):
    return DataLoader(Stream(split), BATCH_SIZE)  # @arrival
""",
    "generator": """
def batches(split):
    records = records_of(split)
    for start in range(0, len(records), BATCH_SIZE):
        names, rows = zip(*records[start : start + BATCH_SIZE])
        table = np.stack(rows)
        yield {"x": torch.tensor(table[:, :-1]), "level": torch.tensor(table[:, -1:]), "keys": names}  # @arrival
""",
}
_REVERSING = """
def last_first(items):
    return torch.utils.data.default_collate(items[::-1])  # @arrival

"""
IN_DICTS = ("dicts", "iterable", "generator")
_FIRST_NUMBER = 400


def files_of(design):
    files, definitions, preparing = {}, "", ""
    if design.source == "data" and design.is_ahead:
        files, definitions, call, mark = at_site(design.site, design.mechanism.ahead.format(lib="np"), "levels")
        preparing = indented(f"levels = {call}{mark}", 1)
    header = _HEADER.format(definitions=definitions, size=design.batch_size, preparing=preparing)
    body = _BODIES[design.data]
    if design.beside == "reordering collate":
        body = _REVERSING + body.replace(", BATCH_SIZE", ", BATCH_SIZE, collate_fn=last_first")
    return files | {"data.py": header + body}


def bad_item(design):
    """Its split, and its place in the order in which the items arrive."""
    if design.age == "evaluation":
        return "validation", design.batch_size + design.position
    batch = design.updates * design.micro_batches + design.micro_batch
    return "train", batch * design.batch_size + design.position


def name_of(place):
    return f"case_{_FIRST_NUMBER + place:04}"


def write_items(design, folder, is_fixed):
    mechanism, chance = design.mechanism, np.random.default_rng(design.seed)
    per_step = design.batch_size * design.micro_batches
    steps = {"train": design.last_step - design.resumed_at, "validation": 3, "first leg": design.resumed_at}
    steps |= {"held out": 1} if design.beside == "validation" else {}
    for split, count in steps.items():
        # An even number, for the two halves of a concatenation.
        table = chance.normal(size=((count + count % 2) * per_step, 9)).astype(np.float32)
        table[:, -1] = mechanism.healthy if design.source == "data" else 1.0
        rows = list(table)
        bad_split, place = bad_item(design)
        if design.source == "data" and not is_fixed and split == bad_split:
            rows[place][-1] = mechanism.bad
            rows[place] = rows[place][2:] if mechanism.cause == "ragged-batch" else rows[place]
        _write(design.data, folder / "data" / split, {name_of(place): row for place, row in enumerate(rows)})


def _write(kind, folder, rows):
    folder.mkdir(parents=True)
    if kind in ("tensors", *IN_DICTS):
        np.savez(f"{folder}.npz", **rows)
    elif kind == "native files":
        for name, row in rows.items():
            row.tofile(folder / f"{name}.raw")
    else:
        for name, row in rows.items():
            np.save(folder / name, row)
