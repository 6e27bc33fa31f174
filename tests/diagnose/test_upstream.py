"""The trail, the sample and what changed."""

import random
import sys

import numpy
import pytest
import torch
from harness import diagnose, reports_in, run_whynan, write_script
from torch import nn
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset


def fit(model, loader, loss_of=lambda model, x: model(x).square().mean(), every=1):
    def block():
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        for number, batch in enumerate(loader() if callable(loader) else loader, 1):
            loss_of(model, batch[0] if isinstance(batch, list) else batch).backward()
            if number % every == 0:
                optimizer.step()
                optimizer.zero_grad()

    return block


def sources(report):
    return [stop.source.strip() for stop in report.trail]


class Normalise(nn.Module):
    def forward(self, x):
        rows = x.reshape(-1, 4)
        total = rows.sum(1, keepdim=True)
        return (rows / total).reshape(x.shape)


@pytest.mark.parametrize("workers", [0, 2])
def test_names_the_item_through_subset_shuffle_reshape_and_batch_norm(workers):
    torch.manual_seed(0)
    data = torch.rand(40, 3, 4) + 1
    data[27, 1] = 0
    model = nn.Sequential(Normalise(), nn.BatchNorm1d(3), nn.Linear(4, 1))
    subset = Subset(TensorDataset(data), list(range(39, 7, -1)))
    report = diagnose(fit(model, lambda: DataLoader(subset, 4, shuffle=True, num_workers=workers), every=2))
    assert [sample.dataset_index for sample in report.samples] == [27]
    assert report.birth.module == "0"
    assert sources(report)[0] == "total = rows.sum(1, keepdim=True)"


class Crops(Dataset):
    def __len__(self):
        return 400

    def __getitem__(self, index):
        signal = numpy.r_[numpy.zeros(4), numpy.arange(1.0, 30.0)].astype(numpy.float32)
        start = (random.randrange(29) + numpy.random.randint(29) + int(torch.randint(29, ()))) % 29
        crop = signal[start : start + 4]
        return crop / crop.max()


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("workers", [0, 2])
def test_finds_the_numpy_line_in_the_dataset_with_the_same_augmentation(workers):
    random.seed(1)
    numpy.random.seed(1)
    torch.manual_seed(1)
    if workers and sys.platform == "win32":
        pytest.skip("a `watch` block reaches forked workers only")
    options = {"num_workers": workers, "multiprocessing_context": "fork"} if workers else {}
    report = diagnose(fit(nn.Linear(4, 1), lambda: DataLoader(Crops(), 4, **options)))
    assert (report.phase, report.cause, report.birth.expression) == ("data", "zero-division", "crop / crop.max()")
    assert len(report.samples) == 1
    assert report.samples[0].dataset_index == 4 * report.step + report.samples[0].position


def test_says_what_changed_and_that_the_batch_size_is_the_default():
    items = [torch.rand(3, 4) + 1 for _ in range(5)] + [torch.zeros(2, 4)]
    report = diagnose(fit(nn.Sequential(Normalise(), nn.Linear(4, 1)), lambda: DataLoader(items)))
    assert report.changes[0] == "`batch` is [1, 2, 4]. In all 5 healthy batches it was [1, 3, 4]."
    assert report.changes[1].startswith("`batch` is 0 throughout.")
    assert report.batch.default_batch_size
    assert report.batch.loader.expression == "DataLoader(items)"


def test_names_the_term_of_the_loss_that_carries_the_fault():
    def loss_of(model, x):
        y = model(x)
        return y.square().mean() + 0.1 * (y * x.log()).mean() + y.abs().mean()

    report = diagnose(fit(nn.Linear(2, 2), [torch.zeros(3, 2)], loss_of))
    assert report.loss_term.expression == "0.1 * (y * x.log()).mean()"


def test_names_the_checkpoint_and_its_key(tmp_path):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    state = {key: value.clone() for key, value in model.state_dict().items()}
    state["1.weight"][0, 1] = torch.nan
    torch.save({"model": state}, tmp_path / "old.pt")

    def block():
        model.load_state_dict(torch.load(tmp_path / "old.pt")["model"])
        fit(model, [torch.rand(3, 2)])()

    report = diagnose(block)
    assert (report.cause, report.phase, report.step) == ("bad-state", "setup", 0)
    assert '`old.pt`, under the key `["model"]["1.weight"]`' in report.detail


def test_a_parameter_that_was_never_written_is_blamed_on_its_empty():
    def block():
        torch.use_deterministic_algorithms(True)
        try:
            model = nn.Linear(2, 2)
            model.bias = nn.Parameter(torch.empty(2))
        finally:
            torch.use_deterministic_algorithms(False)
        fit(model, [torch.rand(3, 2)])()

    report = diagnose(block)
    assert (report.cause, report.birth.expression) == ("uninitialized", "torch.empty(2)")


def test_a_ragged_batch_names_the_items_the_field_and_the_shapes():
    items = [{"image": torch.rand(5 if index == 6 else 4), "label": index} for index in range(8)]
    report = diagnose(
        fit(nn.Linear(4, 1), lambda: DataLoader(items, 2), lambda model, batch: model(batch["image"]).sum())
    )
    assert (report.cause, report.step) == ("ragged-batch", 3)
    assert report.detail == '`batch["image"]` cannot be stacked: item 6 has shape [5], while item 7 has shape [4].'
    assert [(sample.position, sample.dataset_index) for sample in report.samples] == [(0, 6)]
    assert [fix.summary.split()[0] for fix in report.fixes] == ["pad", "crop", "group"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs forkserver")
def test_a_random_crop_is_fetched_again_when_workers_come_from_a_fork_server(tmp_path):
    source = """
        import torch

        class Windows(torch.utils.data.Dataset):
            def __len__(self):
                return 2000

            def __getitem__(self, index):
                window = torch.arange(-4.0, 60).relu()[int(torch.randint(60, ())) :][:4]
                return window / window.max()

        if __name__ == "__main__":
            model = torch.nn.Linear(4, 1)
            optimizer = torch.optim.SGD(model.parameters(), 1e-3)
            for x in torch.utils.data.DataLoader(Windows(), 4, num_workers=1, multiprocessing_context="forkserver"):
                model(x).mean().backward()
                optimizer.step()
    """
    write_script(tmp_path, source)
    run_whynan("--fix-seconds", "0", "train.py", cwd=tmp_path)
    assert [report["birth"]["expression"] for report in reports_in(tmp_path)] == ["window / window.max()"]


@pytest.mark.parametrize("is_frozen", [True, False])
def test_training_is_blamed_for_a_large_weight_only_if_it_trained_that_weight(is_frozen):
    def block():
        model = nn.Linear(1, 1)
        model.level = nn.Parameter(torch.tensor(100.0 if is_frozen else 0.0), requires_grad=not is_frozen)
        optimizer = torch.optim.SGD(model.parameters(), 20.0)
        for step in range(6):
            optimizer.zero_grad()
            (model(torch.ones(1)).sum() * 0 - (model.level.exp() if step == 5 else model.level)).backward()
            optimizer.step()

    assert diagnose(block).weights == ("intact" if is_frozen else "diverged")
