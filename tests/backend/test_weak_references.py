"""A weak reference to a tensor or a storage means the same on every supported torch."""

import gc

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from whynan.backend.tensors import StorageMap
from whynan.backend.torch_compat import weak_reference


def test_a_note_on_a_storage_lasts_as_long_as_its_tensor_whatever_garbage_refers_to_it():
    tensor, notes = torch.ones(3), StorageMap()
    cycle = [tensor.untyped_storage()]
    cycle.append(cycle)
    notes.set(cycle[0], "written")
    del cycle
    gc.collect()
    assert notes.get(tensor.untyped_storage()) == "written"
    del tensor
    assert len(notes) == 0


def test_a_tensor_that_was_fetched_outlives_the_view_that_kept_it():
    base = torch.ones(3)
    view, reference = base[1:], weak_reference(base)
    del base
    fetched = reference()
    del view
    assert fetched.tolist() == [1, 1, 1]


def test_a_storage_that_was_fetched_outlives_its_tensor(capfd):
    tensor = torch.ones(3, dtype=torch.uint8)
    fetched = weak_reference(tensor.untyped_storage())()
    del tensor
    assert (fetched.tolist(), capfd.readouterr().err) == ([1, 1, 1], "")


def test_a_freed_storage_is_gone_though_torch_refers_to_it_weakly_as_it_does_to_a_workers_batch():
    tensor = torch.ones(3)
    own, reference = StorageWeakRef(tensor.untyped_storage()), weak_reference(tensor.untyped_storage())
    del tensor
    assert own.expired()
    assert reference() is None
