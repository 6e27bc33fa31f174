"""What a script deletes is freed, and what the watcher keeps stays small."""

import gc
import weakref

import pytest
import torch
from harness import current_watcher, diagnose, run_whynan, write_script
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

import whynan
from whynan.capture import tape as tapes


@pytest.fixture
def watching():
    with whynan.watch(incident=False):
        yield


def take_steps(count):
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(count):
        model(torch.ones(2)).sum().backward()
        optimizer.step()


class ShortOfMemory(torch.optim.SGD):
    def step(self):
        raise torch.OutOfMemoryError


@pytest.mark.usefixtures("watching")
@pytest.mark.parametrize("ending", ["weights clamped", "gradients cleared", "step raised"])
def test_a_large_model_is_freed_as_soon_as_it_is_deleted(ending):
    def train():
        model = nn.Linear(1100, 1100)
        optimizer = (ShortOfMemory if ending == "step raised" else torch.optim.SGD)(model.parameters(), 0.1)
        model(torch.ones(1100)).sum().backward()
        if ending == "gradients cleared":
            model.zero_grad(), optimizer.zero_grad()
        elif ending == "weights clamped":
            optimizer.step()
            with torch.no_grad():
                model.weight.clamp_(-1, 1)
        else:
            with pytest.raises(torch.OutOfMemoryError):
                optimizer.step()
        return weakref.ref(model.weight.untyped_storage())

    weights = train()
    gc.collect()
    assert weights() is None


def test_the_step_after_one_that_raised_is_watched_from_its_start():
    def train():
        weight = torch.zeros(2, requires_grad=True)
        with pytest.raises(torch.OutOfMemoryError):
            ShortOfMemory([weight], 0.1).step()
        optimizer = torch.optim.SGD([weight], 0.1)
        weight.log().sum().backward()
        optimizer.step()

    assert diagnose(train).birth.expression == "weight.log()"


@pytest.mark.usefixtures("watching")
def test_a_dataset_is_freed_as_soon_as_it_is_deleted_after_its_epoch():
    model, dataset = nn.Linear(2, 1), TensorDataset(torch.rand(8, 2))
    optimizer, alive = torch.optim.SGD(model.parameters(), 0.1), weakref.ref(dataset)
    for (x,) in DataLoader(dataset, 4):
        model(x).sum().backward()
        optimizer.step()
    del dataset
    assert alive() is None


@pytest.mark.parametrize("is_deleted", [False, True])
def test_a_fault_after_the_epoch_names_the_item_only_while_its_dataset_exists(is_deleted):
    def train():
        model, dataset = nn.Linear(1, 1), Subset(TensorDataset(torch.tensor([[1.0], [1], [0]])), [1, 2])
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        ((x,),) = DataLoader(dataset, 2)
        if is_deleted:
            del dataset
        model(x.log()).sum().backward()
        optimizer.step()

    (sample,) = diagnose(train).samples
    assert (sample.position, sample.dataset_index) == (1, None if is_deleted else 2)


@pytest.mark.usefixtures("watching")
def test_a_trainer_that_owns_its_iterator_and_its_collate_method_is_freed():
    class Trainer:
        def __init__(self):
            self.batches = iter(DataLoader(torch.rand(8, 2), 2, collate_fn=self.collate))

        def collate(self, items):
            return torch.stack(items)

    trainer = Trainer()
    next(trainer.batches).sum()
    alive = weakref.ref(trainer)
    del trainer
    take_steps(12)
    gc.collect()
    assert alive() is None


@pytest.mark.usefixtures("watching")
def test_a_long_loop_of_random_calls_keeps_few_generator_states():
    watcher, most = current_watcher(), 0
    for _ in range(5):
        for _ in range(tapes.MAX_RANDOM_CALLS):
            torch.randn(1)
        kept = (entry for tape in watcher.tapes.all() for entry in map(tapes.Entry._make, tape.entries))
        most = max(most, sum(entry.random is not None for entry in kept))
    assert tapes.MAX_RANDOM_CALLS <= most <= 2 * tapes.MAX_RANDOM_CALLS + 2


@pytest.mark.usefixtures("watching")
@pytest.mark.parametrize("use", ["clipped", "unscaled", "written"])
def test_parameters_can_still_be_swapped(use):
    model, scaler = nn.Linear(2, 1), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scaler.scale(model(torch.ones(2)).sum()).backward()
    if use == "clipped":
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    elif use == "unscaled":
        scaler.unscale_(optimizer)
    scaler.step(optimizer)
    if use == "written":
        nn.init.ones_(model.weight)
    torch.utils.swap_tensors(model.weight, nn.Parameter(torch.zeros(1, 2)))
    assert not model.weight.any()


def test_light_lets_go_of_a_model_whose_first_step_raised(tmp_path):
    script = """
        import gc, weakref, torch
        class ShortOfMemory(torch.optim.SGD):
            def step(self):
                raise torch.OutOfMemoryError
        model = torch.nn.Linear(2, 1)
        alive = weakref.ref(model.weight)
        try:
            ShortOfMemory(model.parameters(), 0.1).step()
        except torch.OutOfMemoryError:
            del model
        gc.collect()
        print(alive())
        """
    write_script(tmp_path, script)
    assert run_whynan("--light", "train.py", cwd=tmp_path).stdout == "None\n"
