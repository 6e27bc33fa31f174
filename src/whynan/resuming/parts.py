"""Find the objects that hold a job's state, under the names that its script has for them."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from types import FrameType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from whynan.backend.optimizers import parameters_of
from whynan.backend.random_state import is_generator
from whynan.support.sites import IS_USER_FILE

# Bounds on the search, which would otherwise walk a whole dataset.
_DEPTH, _WIDEST = 3, 64
_DATA = (torch.utils.data.Dataset, torch.utils.data.DataLoader, torch.utils.data.Sampler)


class Part(NamedTuple):
    """One object, with its key in a saved state. `name` is the script's expression for it, or empty."""

    key: str
    name: str
    owner: Any


def user_frames(frame: FrameType | None) -> list[FrameType]:
    """Outermost first."""
    return [each for each in frames_from(frame) if IS_USER_FILE[each.f_code.co_filename]][::-1]


def frames_from(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def named_objects(frame: FrameType | None) -> Iterator[tuple[str, Any]]:
    """Each under its shortest name, in the outermost function that has one: that is where a script sets things up."""
    frames, seen = user_frames(frame), set[int]()
    tables = [*(each.f_locals for each in frames), *(each.f_globals for each in frames)]
    level = [(name, value) for table in tables for name, value in list(table.items()) if not name.startswith("_")]
    for _ in range(_DEPTH + 1):
        fresh = []
        for name, value in level:
            if id(value) not in seen:
                seen.add(id(value))
                fresh.append((name, value))
        yield from fresh
        level = [member for name, value in fresh for member in _members(name, value)]


def _members(name: str, value: Any) -> Iterable[tuple[str, Any]]:
    kind = type(value)
    if kind in (list, tuple) and len(value) <= _WIDEST:
        return [(f"{name}[{index}]", item) for index, item in enumerate(value)]
    if issubclass(kind, dict) and dict.__len__(value) <= _WIDEST:
        return [(f"{name}[{key!r}]", item) for key, item in dict.items(value) if type(key) in (str, int)]
    is_closed = issubclass(kind, (type, ModuleType, FunctionType, MethodType, Tensor, *_DATA))
    if is_closed or not kind.__dictoffset__ or (_has_state(value) and not issubclass(kind, Module)):
        return []
    attributes = list(object.__getattribute__(value, "__dict__").items())
    return [(f"{name}.{key}", item) for key, item in attributes if type(key) is str and not key.startswith("_")]


def _has_state(value: Any) -> bool:
    """By its class, since asking a lazy object for an attribute can run anything."""
    kind = type(value)
    return hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict") and not issubclass(kind, _DATA)


def find(frame: FrameType | None, models: list[Module], optimizers: list[Any]) -> list[Part]:
    """`models` and `optimizers` are those that the watcher saw at work. They come first, and need have no name."""
    named = list(named_objects(frame))
    candidates = [*named, *(("", owner) for owner in (*models, *optimizers))]
    trained = {id(weight): weight for optimizer in optimizers for weight in parameters_of(optimizer)}
    modules = _outermost([(name, owner) for name, owner in candidates if issubclass(type(owner), Module)])
    in_use = {id(weight) for model in models for weight in model.parameters()}
    modules.sort(key=lambda pair: (-_size(pair[1], trained), -_size(pair[1], in_use)))
    owned = {id(tensor) for _, module in modules for tensor in _tensors_of(module)}
    weights: list[Tensor] = [weight for _, module in modules for weight in module.parameters()]
    loose = [(name, each) for name, each in named if issubclass(type(each), Tensor) and id(each) not in owned]
    found = [
        *(("model", *pair) for pair in modules),
        *((_kind_of(owner), name, owner) for name, owner in _without_wrapped(candidates)),
        *(("weight", name, tensor) for name, tensor in loose if tensor.is_leaf and _is_weight(tensor, trained)),
        *(("average", name, owner) for name, owner in named if _is_average(owner, weights or list(trained.values()))),
        *(("generator", name, owner) for name, owner in named if is_generator(owner)),
    ]
    counts, parts = Counter[str](), []
    for kind, name, owner in found:
        parts.append(Part(f"{kind}_{counts[kind]}" if counts[kind] else kind, name, owner))
        counts[kind] += 1
    return parts


def _is_weight(tensor: Tensor, trained: dict[int, Tensor]) -> bool:
    """Without an optimizer, the script updates by hand whatever has a gradient."""
    return id(tensor) in trained if trained else tensor.requires_grad


def _tensors_of(module: Module) -> Iterator[Tensor]:
    return itertools.chain(module.parameters(), module.buffers())


def _size(module: Module, wanted: Iterable[int]) -> int:
    ids = set(wanted)
    return sum(weight.numel() for weight in module.parameters() if id(weight) in ids)


def _outermost(modules: list[tuple[str, Module]]) -> list[tuple[str, Module]]:
    """Those that add a tensor to the larger ones. Of a model and its wrapper, the first to be named."""
    tensors = {id(module): set(map(id, _tensors_of(module))) for _, module in modules}
    covered, kept = set[int](), []
    for name, module in sorted(modules, key=lambda pair: (not pair[0], -len(tensors[id(pair[1])]))):
        if not tensors[id(module)] <= covered:
            covered |= tensors[id(module)]
            kept.append((name, module))
    return kept


def _without_wrapped(candidates: list[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """Whatever else has a state. A framework's wrapper stands for the optimizer or the scheduler inside it."""
    seen = set[int]()
    for name, owner in candidates:
        if _has_state(owner) and not issubclass(type(owner), Module) and id(owner) not in seen:
            inner = getattr(owner, "__dict__", {}).get(_kind_of(owner), owner)
            if id(inner) not in seen:
                yield name, owner
            seen.update((id(owner), id(inner)))


def _kind_of(owner: Any) -> str:
    if isinstance(owner, torch.optim.Optimizer):
        return "optimizer"
    if isinstance(owner, torch.amp.GradScaler):
        return "scaler"
    return "scheduler" if any("Sched" in kind.__name__ for kind in type(owner).__mro__) else "other"


def _is_average(owner: Any, weights: list[Tensor]) -> bool:
    """A list or dict of tensors in the shapes of the weights, but with memory of its own."""
    if not issubclass(type(owner), list | dict) or not weights:
        return False
    members = list(dict.values(owner) if isinstance(owner, dict) else owner[: 4 * len(weights) + _WIDEST])
    if not members or not all(type(member) in (Tensor, torch.nn.Parameter) for member in members):
        return False
    addresses = {weight.data_ptr() for weight in weights}
    alike = Counter(member.shape for member in members) & Counter(weight.shape for weight in weights)
    return 2 * alike.total() >= len(members) and not any(member.data_ptr() in addresses for member in members)
