"""What a scan finds in datasets, and what it leaves alone."""

import gc
import itertools
import random
import tracemalloc
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from whynan.commands.scan import scan
from whynan.errors import UsageError

NAN = float("nan")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    random.seed(0)


def check(source, **options):
    return scan(source, workers=0, progress=False, **options)


def found(source, **options):
    return {(finding.kind, finding.field): finding.indices for finding in check(source, **options).findings}


def segmentation(count=40):
    return [{"image": torch.rand(3, 8, 8), "mask": (torch.rand(8, 8) > 0.5).long()} for _ in range(count)]


def with_corner(value):
    image = torch.rand(3, 8, 8)
    image[0, 0, 0] = value
    return image


@pytest.mark.parametrize(
    ("field", "make", "kinds"),
    [
        ("image", lambda: with_corner(NAN), ["non-finite"]),
        ("image", lambda: with_corner(-float("inf")), ["non-finite"]),
        ("image", lambda: with_corner(1e5), ["beyond-float16", "scale-outlier"]),
        ("image", lambda: with_corner(-9999), ["scale-outlier"]),
        ("image", lambda: with_corner(65504), ["scale-outlier"]),
        ("image", lambda: torch.rand(3, 8, 8) * 255, ["scale-outlier"]),
        ("image", lambda: torch.rand(3, 8, 8) / 255, ["scale-outlier"]),
        ("image", lambda: torch.rand(3, 8, 8) * 5, []),
        ("image", lambda: torch.zeros(3, 8, 8), ["empty"]),
        ("image", lambda: torch.full((3, 8, 8), 0.5), ["constant"]),
        ("image", lambda: torch.rand(3, 8, 8) * torch.tensor([1, 0, 1]).view(3, 1, 1), ["constant"]),
        ("image", lambda: torch.rand(3, 7, 8), ["odd-shape"]),
        ("image", lambda: torch.rand(3, 0, 8), ["empty", "odd-shape"]),
        ("image", lambda: torch.rand(3, 8, 8).double(), ["odd-dtype"]),
        ("mask", lambda: torch.zeros(8, 8).long(), ["empty"]),
        ("mask", lambda: torch.ones(8, 8).long(), ["constant"]),
        ("mask", lambda: torch.eye(8).long() * 255, []),
    ],
)
def test_one_bad_item_gives_exactly_its_own_findings(field, make, kinds):
    items = segmentation()
    items[17][field] = make()
    assert found(items) == {(kind, f'item["{field}"]'): (17,) for kind in kinds}


def tokens(length):
    return {"ids": torch.randint(200_000, (length,)), "attention_mask": torch.ones(length), "types": [0] * length}


HEALTHY = {
    "classification": lambda i: (torch.randn(3, 8, 8), i % 10, i * 10**6, f"{i}.png"),
    "one-hot labels": lambda i: (torch.eye(12)[i % 12], np.eye(12, dtype=int)[i % 12]),
    "multi-hot labels": lambda i: (torch.rand(10) < 0.1).float(),
    "one-hot masks": lambda i: torch.eye(6)[torch.randint(5 if i == 3 else 6, (8, 8))].permute(2, 0, 1),
    "regression": lambda i: (torch.randn(4), torch.randn(()), random.lognormvariate(0, 1), i % 2 or 0.5),
    "variable lengths": lambda i: tokens(random.randint(1, 60)),
    "mostly truncated": lambda i: tokens(64 if i % 10 else random.randint(1, 63)),
    "padded": lambda i: {"attention_mask": torch.arange(16) < random.randint(1, 17), "valid": torch.ones(8, 8)},
    "detection": lambda i: {"boxes": torch.rand(i % 5, 4) * 600, "crowd": [0] * (i % 12), "xy": [[1, 2]] * (i % 3)},
    "photos": lambda i: np.random.default_rng(i).integers(i % 200 + 20, size=(8 + i % 7, 8 + i % 5, 3), dtype=np.uint8),
    "audio": lambda i: torch.randn(50 + i) * 10 ** random.uniform(-3, 0),
    "complex phases": lambda i: torch.tensor([1, 1j, -1, -1j]).repeat(4, 2),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_data_has_no_findings(name):
    assert found([HEALTHY[name](index) for index in range(200)]) == {}


def test_empty_masks_are_listed_even_when_common():
    items = segmentation()
    for item in items[10:]:
        item["mask"].zero_()
    assert found(items) == {("empty", 'item["mask"]'): tuple(range(10, 40))}


def test_finds_text_with_nothing_to_attend_to_or_to_learn():
    items = [{"attention_mask": [1] * 12, "labels": [-100] * 6 + [index + 1] * 6} for index in range(10)]
    items[2]["attention_mask"], items[5]["labels"] = [0] * 12, [-100] * 12
    assert found(items) == {("empty", 'item["attention_mask"]'): (2,), ("constant", 'item["labels"]'): (5,)}


def test_finds_grey_and_transparent_photos_among_many_sizes():
    items = [torch.rand(3, 8 + index, 9 + index % 7) for index in range(100)]
    items[80], items[90] = torch.rand(8, 8), torch.rand(4, 8, 8)
    result = check(items)
    assert {finding.summary: finding.indices for finding in result.findings} == {
        "1 of 100 items without the usual 3 axes": (80,),
        "1 of 100 items without the usual size 3 on axis 0": (90,),
    }


def test_varying_shapes_are_a_fault_only_for_a_loader_that_stacks_them():
    items = [torch.rand(10 + index % 3) for index in range(7)]
    assert check(items).is_clean and "pad, crop or group by shape" in check(items).notes[0]
    assert check(DataLoader(items, batch_size=1)).is_clean
    assert check(DataLoader(items, batch_size=2, collate_fn=list)).notes == ()
    assert found(DataLoader(items, batch_size=2)) == {("odd-shape", "item"): (1, 2, 4, 5)}


def test_a_shuffling_loader_is_listed_by_dataset_index():
    inputs = torch.rand(20, 4)
    inputs[13, 2] = NAN
    (finding,) = check(DataLoader(TensorDataset(inputs, torch.arange(20)), batch_size=8, shuffle=True)).findings
    assert (finding.field, finding.indices, finding.items[0].detail) == ("item[0]", (13,), "1 NaN of 4: element 2 only")


def test_a_collate_function_that_does_the_loading_is_run():
    loader = DataLoader(["1", "nan", "3"], batch_size=2, collate_fn=lambda texts: torch.tensor([*map(float, texts)]))
    assert found(loader) == {("non-finite", 'item["collated"]'): (1,)}


def test_names_missing_fields_and_items_that_are_none():
    items = segmentation()
    items[4]["mask"], items[9] = None, None
    details = {finding.kind: (finding.indices, finding.items[0].detail) for finding in check(items).findings}
    assert details == {"load-error": ((9,), "ValueError: the item is None"), "odd-fields": ((4,), 'lacks item["mask"]')}


def test_looks_inside_named_tuples_and_dataclasses_and_admits_what_it_cannot_read():
    @dataclass
    class Example:
        pair: tuple
        handle: object

    result = check([Example(namedtuple("Pair", "left right")(1.0, [np.array([NAN]), {"a": 1e9}]), object())])
    assert [(finding.kind, finding.field) for finding in result.findings] == [
        ("non-finite", 'item["pair"]["right"][0]'),
        ("beyond-float16", 'item["pair"]["right"][1]["a"]'),
    ]
    assert result.notes == ('Not checked: item["handle"] is of type object, not an array.',)


class Stream(IterableDataset):
    def __init__(self, breaks_at=None):
        self.breaks_at = breaks_at

    def __iter__(self):
        for index in itertools.count():
            if index == self.breaks_at:
                raise OSError("shard is missing")
            yield torch.tensor([1.0, 1 / torch.tensor(index - 3.0)])


def test_an_endless_stream_stops_at_the_limit():
    result = check(DataLoader(Stream(), batch_size=4), limit=10)
    assert (result.scanned, result.total, result.indices("non-finite")) == (10, None, (3,))
    assert "1 finding in the first 10 items" in str(result)


def test_a_stream_that_breaks_says_how_far_it_got():
    result = check(Stream(breaks_at=6))
    assert (result.indices("load-error"), result.indices(), result.total) == ((6,), (3, 6), None)
    assert "nothing after it was read" in result.unread[0]
    assert not check(Stream(breaks_at=2), ignore="load-error").is_clean


def test_a_factory_may_return_a_generator():
    result = check(lambda: (torch.tensor(value) for value in (1.0, NAN)))
    assert (result.total, result.indices()) == (2, (1,))


def test_ignores_kinds_and_fields_and_says_when_a_name_is_unknown():
    items = segmentation()
    items[1]["image"], items[2]["mask"] = with_corner(NAN), torch.zeros(8, 8).long()
    assert check(items, ignore=["non-finite"]).indices() == (2,)
    assert check(items, ignore='item["mask"]').indices() == (1,)
    assert "called maks" in check(items, ignore=["maks"]).notes[0]


def test_counts_every_item_but_lists_few_in_memory_that_does_not_grow():
    def peak_memory(count):
        gc.collect()
        tracemalloc.start()
        result = check((np.full(index % 997 + 1, 1e6) for index in range(count)), max_listed=3)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        (finding,) = result.findings
        assert (finding.count, finding.indices) == (count, (0, 1, 2))
        return peak

    assert peak_memory(3000) < peak_memory(1000) + 40_000


@pytest.mark.parametrize(
    ("source", "options", "reason"),
    [
        (3, {}, "is of type int"),
        ({"train": [1]}, {}, "is of type dict"),
        ((TensorDataset(torch.ones(2)),) * 2, {}, "several datasets"),
        (torch.utils.data.Dataset(), {}, "neither `__len__` nor `__iter__`"),
        (lambda root: [], {}, "with no arguments failed"),
        ([], {}, "has no items"),
        (["text"], {}, "has no arrays or numbers"),
        ([1], {"limit": 0}, "limit must be 1 or more"),
        ([1], {"timeout": NAN}, "timeout must be more than 0"),
    ],
)
def test_what_cannot_be_scanned_is_a_usage_error(source, options, reason):
    with pytest.raises(UsageError, match=reason):
        check(source, **options)
