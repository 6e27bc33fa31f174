"""The state of a loop that no framework runs: one file, and the lines that load it."""

from __future__ import annotations

import os
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from whynan.backend import torch_compat
from whynan.backend.optimizers import parameters_of
from whynan.backend.structures import tensors_by_path
from whynan.resuming import loadable
from whynan.resuming.parts import Part

# Beside the shards, what is the same on all ranks.
_REST = "rest.pt"


class PlainState:
    """Sharded models and their optimizers go into torch's distributed checkpoint, which every rank has to write."""

    name = ""

    def __init__(self, parts: list[Part]) -> None:
        self._sharded = [part for part in parts if any(map(torch_compat.is_sharded, _weights_of(part)))]
        self.parts = [part for part in parts if not any(part is other for other in self._sharded)]
        self.needs_all_ranks = bool(self._sharded)
        self.file_name = "state" if self._sharded else "state.pt"
        # The names of what could not be saved.
        self.missing: list[str] = []

    def save(self, path: Path, extras: dict[str, Any], is_writer: bool) -> None:
        if self._sharded:
            from torch.distributed import checkpoint

            checkpoint.save(self._shards(), checkpoint_id=path)  # type: ignore[attr-defined]
        if is_writer:
            states = {part.key: state for part in self.parts if (state := self._state_of(part)) is not None}
            self.parts = [part for part in self.parts if part.key in states]
            torch.save(states | extras, path / _REST if self._sharded else path)

    def _state_of(self, part: Part) -> Any:
        name, owner = part.name or part.key, part.owner
        if part.key.startswith("generator"):
            return loadable.of_generator(owner)
        if not hasattr(owner, "state_dict"):
            return loadable.loadable(owner)
        try:
            state = owner.state_dict()
            if not (part.key.startswith("scheduler") and isinstance(state, dict)):
                return loadable.loadable(state)
        except Exception:  # The script's own class may raise anything.
            self.missing.append(name)
            return None
        # A scheduler's state is all its attributes. One that is a function is there again once the scheduler is built.
        kept = {}
        for key, value in state.items():
            try:
                kept[key] = loadable.loadable(value)
            except loadable.Unloadable:
                self.missing += [] if callable(value) else [f"{name}.{key}"]
        return kept

    def _pairs(self) -> Iterator[tuple[Part, list[Part]]]:
        """Each sharded model with its optimizers."""
        for model in (part for part in self._sharded if part.key.startswith("model")):
            own = set(map(id, _weights_of(model)))
            others = (part for part in self._sharded if part.key.startswith("optimizer"))
            yield model, [part for part in others if own.issuperset(map(id, _weights_of(part)))]

    def _shards(self) -> dict[str, Any]:
        from torch.distributed.checkpoint.state_dict import get_state_dict

        shards = {}
        for model, optimizers in self._pairs():
            weights, moments = get_state_dict(model.owner, [part.owner for part in optimizers])
            shards[model.key] = {"weights": weights, "optimizers": moments}
        return shards

    def load(self, path: Path) -> None:
        """By running the very lines that the report shows."""
        parts = [*self._sharded, *self.parts]
        stored = torch.load(path / _REST if self._sharded else path, mmap=True, weights_only=True).keys()
        self.parts = [part for part in self.parts if part.key in stored]
        code = "\n".join(self._loading(path, "saved", {part.key: part.key for part in parts}))
        exec(code, {"torch": torch, **{part.key: part.owner for part in parts}})

    def lines(self, path: Path, random_names: list[str], rank: str) -> list[str]:
        """`random_names` are the generators whose state was saved. `rank` indexes them where each rank has its own."""
        parts = [*self._sharded, *self.parts]
        taken = {part.name for part in parts}
        variable = next(name for name in ("state", "saved_state", "whynan_state") if name not in taken)
        lines = list(
            self._loading(path, variable, {part.key: part.name or f"YOUR_{part.key.upper()}" for part in parts})
        )
        for name in random_names:
            lines.append(
                _SETTING_RANDOM.get(name, _ON_DEVICE).format(f'{variable}["random"]{rank}["{name}"]', *_device(name))
            )
        return [*lines, f'# Let the loop go on from {variable}["step"].']

    def _loading(self, path: Path, variable: str, names: dict[str, str]) -> Iterator[str]:
        if self._sharded:
            yield "from torch.distributed.checkpoint import load, state_dict"
        for model, optimizers in self._pairs():
            owners = f"{names[model.key]}, [{', '.join(names[part.key] for part in optimizers)}]"
            yield f'shards = dict(zip(("weights", "optimizers"), state_dict.get_state_dict({owners})))'
            yield f'load({{"{model.key}": shards}}, checkpoint_id={os.fspath(path)!r})'
            states = 'model_state_dict=shards["weights"], optim_state_dict=shards["optimizers"]'
            yield f"state_dict.set_state_dict({owners}, {states})"
        file = os.fspath(path / _REST if self._sharded else path)
        yield f'{variable} = torch.load({file!r}, map_location="cpu", weights_only=True)'
        for part in self.parts:
            yield line_for(part, names[part.key], f'{variable}["{part.key}"]')


_SETTING_RANDOM = {
    "torch": "torch.set_rng_state({0})",
    "python": "from random import setstate; setstate({0})",
    "numpy": "import numpy; numpy.random.set_state({0})",
}
_ON_DEVICE = 'torch.{1}.set_rng_state({0}, "{2}")'


def _device(name: str) -> tuple[str, str]:
    return name.partition(":")[0], name


def line_for(part: Part, name: str, state: str) -> str:
    owner = part.owner
    if hasattr(owner, "load_state_dict"):
        return f"{name}.load_state_dict({state})"
    if isinstance(owner, Tensor):
        return f"{name}.data.copy_({state})"
    if isinstance(owner, dict):
        return f"for key, tensor in {state}.items(): {name}[key].data.copy_(tensor)"
    if isinstance(owner, list):
        return f"for mine, tensor in zip({name}, {state}): mine.data.copy_(tensor)"
    if hasattr(owner, "bit_generator"):
        return f"{name}.bit_generator.state = {state}"
    return f"{name}.{'setstate' if type(owner) is random.Random else 'set_state'}({state})"


def _weights_of(part: Part) -> list[Tensor]:
    if part.key.startswith("model"):
        return list(part.owner.parameters())
    return parameters_of(part.owner) if part.key.startswith("optimizer") else []


def size_of(parts: list[Part]) -> int:
    """In bytes, over all ranks, and without asking any object for its state."""
    held: list[Any] = []
    for part in parts:
        if part.key.startswith("model"):
            held += (*part.owner.parameters(), *part.owner.buffers())
        else:
            held.append(list(part.owner.state.values()) if part.key.startswith("optimizer") else part.owner)
    tensors = {id(tensor): tensor for _, tensor in tensors_by_path(held, objects=1)}.values()
    return sum(getattr(tensor, "ds_numel", tensor.numel()) * tensor.element_size() for tensor in tensors)
