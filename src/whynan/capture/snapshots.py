"""A copy of what an update is about to overwrite."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable
from operator import attrgetter
from typing import Any, TypeVar

import torch
from torch import Tensor

from whynan.backend import free_memory, torch_compat
from whynan.backend.optimizers import updated_tensors
from whynan.backend.structures import rebuild
from whynan.backend.tensors import PLAIN_TYPES, write_quietly

Copy = TypeVar("Copy")
_MAPPED_BYTES = 32 << 20
# Updates by hand are copied on every step, and these spare loops in Python over all weights.
_size_of, _layout_of, _place_of = attrgetter("nbytes"), attrgetter("layout"), attrgetter("device", "dtype")
_form_of = attrgetter("device", "dtype", "shape")


def snapshot_if_room(optimizer: Any, to_host: bool) -> UpdateSnapshot | None:
    tensors = updated_tensors(optimizer)
    return _if_room(tensors, to_host, lambda: UpdateSnapshot(optimizer, tensors, to_host))


def weights_if_room(weights: list[Tensor], spare: WeightsCopy | None = None) -> WeightsCopy | None:
    """`spare` is a copy that is no longer needed, whose memory is used again if it fits."""
    is_possible = PLAIN_TYPES.issuperset(map(type, weights)) and set(map(_layout_of, weights)) == {torch.strided}
    if is_possible and spare is not None and spare.take_again(weights):
        return spare
    return _if_room(weights, False, lambda: WeightsCopy(weights)) if is_possible else None


def _if_room(tensors: list[Tensor], to_host: bool, copy: Callable[[], Copy]) -> Copy | None:
    sizes: Counter[torch.device] = Counter()
    for tensor in tensors if sum(map(_size_of, tensors)) >= free_memory.WORTH_ASKING_BYTES else ():
        sizes[free_memory.HOST if to_host else tensor.device] += tensor.nbytes
    try:
        return copy() if all(free_memory.can_spare(size, device) for device, size in sizes.items()) else None
    except (MemoryError, RuntimeError) as error:
        if not free_memory.is_out_of_memory(error):
            raise
        return None


class UpdateSnapshot:
    """A copy of the weights and the optimizer's state from before an update."""

    def __init__(self, optimizer: Any, tensors: list[Tensor], to_host: bool) -> None:
        self.optimizer = optimizer
        self._state = {key: _copy_containers(value) for key, value in optimizer.state.items()}
        self._settings = [dict(group) for group in optimizer.param_groups]
        self.values = [
            (tensor, tensor.detach().to("cpu" if to_host else tensor.device, copy=True)) for tensor in tensors
        ]

    def move_to_host(self) -> bool:
        """Returns whether there was room."""
        on_cards = [values for _, values in self.values if not values.is_cpu]
        moved = _if_room(on_cards, True, lambda: [(tensor, values.cpu()) for tensor, values in self.values])
        self.values = moved or self.values
        return moved is not None

    def restore(self) -> None:
        for tensor, values in self.values:
            write_quietly(tensor, values)
        self.restore_containers()

    def restore_containers(self) -> None:
        """Put back which state and settings the optimizer has, but not the values in its tensors."""
        self.optimizer.state.clear()
        self.optimizer.state.update({key: _copy_containers(value) for key, value in self._state.items()})
        for group, settings in zip(self.optimizer.param_groups, self._settings, strict=False):
            group.update(settings)


class WeightsCopy:
    """Weights that the script updates itself, laid end to end, so that one pass also checks them."""

    def __init__(self, weights: list[Tensor]) -> None:
        groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
        for place, alike in itertools.groupby(weights, _place_of):
            groups.setdefault(place, []).extend(alike)
        self._members = [(list(map(id, group)), list(map(Tensor.numel, group))) for group in groups.values()]
        self._forms = list(map(_form_of, weights))
        self._pieces: list[Tensor] = []
        with torch.no_grad():
            # For a single tensor, flattening gives a view.
            self.values = [torch_compat.flatten_dense(g) if g[1:] else g[0].flatten().clone() for g in groups.values()]

    @property
    def is_worth_keeping(self) -> bool:
        """A block that is allocated anew on each step fragments the host's heap. A large one is mapped by itself."""
        return len(self.values) == 1 and self.values[0].is_cpu and self.values[0].nbytes < _MAPPED_BYTES

    def take_again(self, weights: list[Tensor]) -> bool:
        """Returns whether they are the same weights as before, in the same form."""
        flat, (keys, sizes) = self.values[0], self._members[0]
        if list(map(id, weights)) != keys or list(map(_form_of, weights)) != self._forms:
            return False
        if not self._pieces:
            self._pieces = [piece.view(weight.shape) for piece, weight in zip(flat.split(sizes), weights, strict=True)]
        with torch.inference_mode():
            torch_compat.foreach_copy(self._pieces, weights)
        return True

    def covers(self, weights: list[Tensor]) -> bool:
        sizes = {key: size for keys, sizes in self._members for key, size in zip(keys, sizes, strict=True)}
        return all(sizes.get(id(weight)) == weight.numel() for weight in weights)

    def restore(self, weights: list[Tensor]) -> None:
        pieces: dict[int, Tensor] = {}
        for (keys, sizes), values in zip(self._members, self.values, strict=True):
            pieces.update(zip(keys, values.split(sizes), strict=True))
        for weight in weights:
            write_quietly(weight, pieces[id(weight)].view(weight.shape))


def _copy_containers(value: Any) -> Any:
    return rebuild(value, lambda leaf: leaf, objects=0)
