"""The responsible sample is found by experiment, and shown as its owner knows it."""

import json
import textwrap
import zipfile

import pytest
from harness import run_whynan

from scripts import report_of, screen_of, script
from whynan.report import markdown, page


def blamed(report):
    return [(sample.position, sample.dataset_index) for sample in report.samples]


TRAIN = """
    model = nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for batch in loader:
        update({loss}, optimizer)
"""
SCANS = """
    import collections, pathlib
    Scan = collections.namedtuple("Scan", "pixels patient visit")
    class Scans(Dataset):
        def __len__(self):
            return 12
        def __getitem__(self, index):
            path = pathlib.Path(__file__).with_name(f"scan_{index}.txt")
            path.write_text("0" if index == 7 else "1")
            return Scan(torch.ones(3) * float(path.read_text()), f"<b>{'ada'.title()}</b> `{index}`\\x1b[2J", index % 2)
    later = torch.utils.data.Subset(Scans(), range(2, 12))
    loader = DataLoader(later, batch_size=2)
""" + TRAIN.format(loss="model(batch.pixels.log()).sum()")


def test_a_sample_has_its_strings_its_files_its_split_and_a_sentence(tmp_path):
    report = report_of(tmp_path, SCANS)
    (sample,) = report.samples
    assert (sample.position, sample.dataset_index, sample.index_in_split) == (1, 7, 5)
    assert sample.fields == {"patient": "<b>Ada</b> `7`\x1b[2J", "visit": "1"}
    assert sample.files == (str(tmp_path / "scan_7.txt"),)
    assert report.batch.oddity == "`batch.pixels` of item 7 is all zeros."
    assert "item 5 of `later`" in screen_of(report)
    for text in (screen_of(report), markdown.render(report), page.render(report)):
        assert "Ada" in text and "\x1b" not in text
    assert "<b>Ada" not in page.render(report)


def test_an_export_without_tensors_has_none_of_that(tmp_path):
    assert run_whynan("--fix-seconds=0", script(tmp_path, SCANS), cwd=tmp_path).returncode == 3
    assert run_whynan("export", "--no-tensors", "-o", "sent", cwd=tmp_path).returncode == 0
    with zipfile.ZipFile(next(tmp_path.glob("sent/*.zip"))) as archive:
        contents = {name.rpartition("/")[2]: archive.read(name).decode() for name in archive.namelist()}
    assert json.loads(contents["report.json"])["samples"][0]["position"] == 1
    assert [name for name, text in contents.items() if "Ada" in text or "scan_7" in text] == []


@pytest.mark.parametrize(
    "collate",
    [
        "torch.cat([torch.stack([a for a, _ in items]), torch.stack([b for _, b in items])])",
        "torch.cat([torch.stack([a, b] * (1 + int(a[0]) % 3)) for a, b in items])",
    ],
    ids=["pairs", "graphs"],
)
def test_an_item_that_spans_several_rows_is_found(collate, tmp_path):
    report = report_of(
        tmp_path,
        f"""
    pairs = [(torch.full((3,), 1.0 + index), torch.full((3,), float(index != 6))) for index in range(12)]
    loader = DataLoader(pairs, batch_size=4, collate_fn=lambda items: {collate})
    """
        + TRAIN.format(loss="model(batch.log()).sum()"),
    )
    assert blamed(report) == [(2, 6)]


def test_a_loader_of_whole_batches_gives_the_row_and_not_the_batchs_number(tmp_path):
    report = report_of(
        tmp_path,
        """
    class Batches(Dataset):
        def __init__(self):
            self.table = torch.rand(20, 3)
            self.table[14, 1] = math.nan
        def __len__(self):
            return 5
        def __getitem__(self, number):
            return self.table[4 * number : 4 * number + 4].clone()
    loader = DataLoader(Batches(), batch_size=None)
    """
        + TRAIN.format(loss="model(batch).sum()"),
    )
    assert blamed(report) == [(2, 14)]


def test_no_sample_is_blamed_for_an_overflow_that_any_sample_would_cause(tmp_path):
    report = report_of(
        tmp_path,
        """
    loader = DataLoader(torch.tensor([[9.0, 9, 9], [0.3, 0.3, 0.3], [0.3, 0.3, 0.3], [0.3, 0.3, 0.3]]), batch_size=4)
    """
        + TRAIN.format(loss="(model(batch) + batch.sum() * 1e38).sum()"),
    )
    assert (report.cause, report.samples) == ("overflow", ())


def test_an_item_is_not_blamed_for_a_number_that_was_drawn_for_its_position(tmp_path):
    report = report_of(
        tmp_path,
        """
    loader = DataLoader(torch.rand(16, 3), batch_size=8)
    """
        + TRAIN.format(loss="(model(batch) / torch.randperm(8)[:, None]).sum()"),
    )
    assert [item for _, item in blamed(report)] == [None]


def test_the_token_and_the_micro_batch_of_a_bad_embedding_are_named(tmp_path):
    report = report_of(
        tmp_path,
        """
        table = nn.Embedding(9, 2)
        table.weight.data[8] = math.nan
        optimizer = torch.optim.SGD(table.parameters())
        rows = torch.tensor([[0, 1], [2, 8], [3, 3], [4, 5], [6, 7]])
        first, second = DataLoader(rows, batch_size=3)
        count = first.numel() + (second > 0).sum() + (first < 0).sum()
        table(first).sum().div(count).backward()
        table(second).sum().div(count).backward()
        optimizer.step()
    """,
    )
    assert (blamed(report), report.samples[0].token) == ([(1, 1)], "8")
    assert report.batch.fields[0].shape == (3, 2)


def test_token_ids_are_decoded(tmp_path):
    pytest.importorskip("transformers")
    script(
        tmp_path,
        """
    import tokenizers, transformers
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({"red": 0, "green": 1, "blue": 2}, unk_token="red"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core)
    loader = DataLoader([{"input_ids": torch.tensor(ids)} for ids in ([1, 2, 1], [2, 0, 1])], batch_size=2)
    """
        + TRAIN.format(loss='model(batch["input_ids"].log()).sum()'),
    )
    assert "`input_ids` is `blue red green`" in run_whynan("--fix-seconds=0", "train.py", cwd=tmp_path).stderr


def test_a_birth_in_a_dataset_with_a_generator_of_its_own_is_found(tmp_path):
    body = """
    class Noisy(Dataset):
        def __init__(self):
            self.generator = numpy.random.default_rng(0)
        def __len__(self):
            return 8
        def __getitem__(self, index):
            return torch.tensor(self.generator.random(3), dtype=torch.float32) / (index != 5)
    loader = DataLoader(Noisy(), batch_size=2)
    """
    report = report_of(tmp_path, body + TRAIN.format(loss="model(batch).sum()"))
    assert (report.phase, report.cause, blamed(report)) == ("data", "zero-division", [(1, 5)])


REORDERING = """
    import random
    from torch.nn.utils.rnn import pad_sequence
    items = [torch.rand(length) + 1 for length in (3, 6, 2, 5, 4, 7, 1, 6, 3, 8, 5, 2)]
    items[8][0] = {value}
    def collate(batch):
        return pad_sequence({order}, batch_first=True, padding_value=1.0)
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for batch in DataLoader(items, batch_size=6, collate_fn=collate):
        update(model(batch.log().sum(1).unsqueeze(1)).mean(), optimizer)
"""


@pytest.mark.parametrize("value", ["math.nan", "-1.0"])
@pytest.mark.parametrize(
    ("order", "row"),
    [("sorted(batch, key=len, reverse=True)", 3), ("batch[::-1]", 3), ("sorted(batch, key=len)", 2), ("batch", 2)],
)
def test_a_collate_function_may_reorder_the_items(tmp_path, value, order, row):
    report = report_of(tmp_path, REORDERING.format(value=value, order=order), fix_seconds=30)
    assert blamed(report) == [(row, 8)]
    assert [(fix.items, fix.helped) for fix in report.fixes if fix.items] == [(("8",), True)]


def test_of_two_loaders_whose_batches_are_joined_the_guilty_one_is_named(tmp_path):
    body = """
        healthy, spoiled = torch.rand(8, 3) + 1, torch.rand(8, 3) + 1
        spoiled[6, 1] = -1
        first = DataLoader(healthy, batch_size=4)
        second = DataLoader(spoiled, batch_size=4)
        loader = zip(first, second)
    """
    loss = "model(torch.cat(batch).log()).mean()"
    report = report_of(tmp_path, textwrap.dedent(body) + textwrap.dedent(TRAIN).format(loss=loss))
    assert blamed(report) == [(2, 6)] and "second = " in report.batch.loader.source


@pytest.mark.parametrize("write", ["model.centres.lerp_(means, 0.1)", "model.centres = model.centres.lerp(means, 0.1)"])
def test_samples_that_only_read_what_the_last_batch_spoiled_are_not_named(tmp_path, write):
    body = """
        model = nn.Linear(3, 1)
        model.register_buffer("centres", torch.zeros(2, 3))
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        labels = torch.tensor([0, 1, 0, 1, 1, 1, 1, 1, 1, 0, 1, 1])
        for x, y in DataLoader(TensorDataset(torch.rand(12, 3), labels), batch_size=4):
            update(model(x - model.centres[y]).mean(), optimizer)
            members = nn.functional.one_hot(y, 2).float()
            means = members.T @ x / members.sum(0)[:, None]
            {write}
    """
    report = report_of(tmp_path, body.format(write=write))
    assert (report.cause, blamed(report)) == ("zero-division", [])


def test_an_item_is_not_blamed_for_the_row_of_a_table_that_was_drawn_for_it(tmp_path):
    body = """
    ratios = 1 / torch.linspace(0, 1, 1000)
    loader = DataLoader(torch.rand(4000, 3), batch_size=8)"""
    loss = "(model(batch).squeeze(1) * ratios[torch.randint(1000, (8,))]).mean()"
    report = report_of(tmp_path, body + TRAIN.format(loss=loss))
    assert report.symptom.step > 0 and [index for _, index in blamed(report)] == [None]


def test_the_nodes_of_a_batch_of_graphs_are_not_called_samples(tmp_path):
    body = """
    graphs = [torch.rand(nodes, 3) + 1 for nodes in (3, 5, 4, 6)]
    graphs[2][1] = 0
    loader = DataLoader(graphs, batch_size=4, collate_fn=torch.cat)
    class Net(nn.Linear):
        def forward(self, x):
            return super().forward(x / x.sum(1, keepdim=True))"""
    report = report_of(tmp_path, body + TRAIN.replace("nn.Linear", "Net").format(loss="model(batch).mean()"))
    assert blamed(report) == [(2, 2)] and "[18, 3]: row 9" in screen_of(report)
