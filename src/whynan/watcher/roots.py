"""What the watcher remembers of each root module: one that the script calls itself."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module

from whynan.backend import torch_compat
from whynan.backend.random_state import has_generator, is_generator, rewinder
from whynan.backend.tensors import PendingScalar
from whynan.capture.buffers import Buffers
from whynan.capture.tape import Tape
from whynan.watcher.stretches import Stretch

# A larger module is held weakly, so that `del model` frees it. A loss made on the spot has to outlive its call.
_KEPT_ALIVE_ELEMENTS = 1 << 16
_NEVER_RANDOM = frozenset(
    getattr(torch.nn, name)
    for name in """Linear Sequential ModuleList Identity Flatten Embedding ReLU LeakyReLU GELU SiLU ELU Tanh Sigmoid
    Softplus Softmax LogSoftmax Conv1d Conv2d Conv3d LayerNorm GroupNorm BatchNorm1d BatchNorm2d GRUCell LSTMCell
    RNNCell MSELoss L1Loss CrossEntropyLoss BCEWithLogitsLoss""".split()  # noqa: SIM905
)


class Root:
    """What one root module needs for its calls to be replayed."""

    def __init__(self, module: Module, forget: Callable[[object], None]) -> None:
        members = list(module.modules())
        parameters = list(module.parameters())
        state = [*parameters, *module.buffers()]
        self.is_lazy = any(map(torch.nn.parameter.is_lazy, state))
        is_small = not self.is_lazy and sum(tensor.numel() for tensor in state) <= _KEPT_ALIVE_ELEMENTS
        self.alive = weakref.ref(module, forget)
        self.is_small = is_small
        self.member_ids = [id(member) for member in members]
        self.has_weights = bool(parameters)
        self.is_metric = any(kind.__module__.startswith("torchmetrics") for kind in type(module).__mro__)
        names = (kind.__name__.lower() for kind in type(module).__mro__)
        self.is_loss = not parameters and any("loss" in name or "criterion" in name for name in names)
        self.accelerators = {device for device in {tensor.device for tensor in state} if has_generator(device)}
        self.buffers = Buffers(members)
        # torch's own layers have none.
        others = (member for member in members if not type(member).__module__.startswith("torch.nn."))
        self.generators = [value for member in others for value in vars(member).values() if is_generator(value)]
        self.has_state = bool(self.buffers or self.generators)
        self.may_be_random = any(type(m) not in _NEVER_RANDOM or torch_compat.has_call_hooks(m) for m in members)
        # Until a call has shown otherwise, its inputs are copied first.
        self.writes_inputs: bool | None = False if type(module).__module__ == "torch.nn.modules.loss" else None
        self.is_compiled = torch_compat.is_compiled_module(module)
        # The tape of its last call, by number: the tape itself would keep a small module, and so this, for ever.
        self.turn = -1
        self.idle_tapes = 0
        # What follows its calls without gradients, once that has proved costly to tape.
        self.costly_stretch: Stretch | None = None
        # The largest element of each output of its last call in the first step that trained it, and that step.
        self.training_maxima: list[PendingScalar] = []
        self.first_trained = -1


class Roots:
    """The root modules that are alive, by id."""

    def __init__(self) -> None:
        self.by_id: dict[int, Root] = {}
        # Every module inside a root.
        self.members: set[int] = set()
        # Roots with buffers that were called lately.
        self.active: list[Root] = []
        # Each DistributedDataParallel among them, whose ranks have to skip an update together.
        self.replicated: weakref.WeakSet[Any] = weakref.WeakSet()

    def add(self, module: Module) -> Root:
        key = id(module)
        root = self.by_id[key] = Root(module, lambda _: self._forget(key))
        self.members.update(root.member_ids)
        for member in module.modules():
            if isinstance(member, torch.nn.parallel.DistributedDataParallel):
                self.replicated.add(member)
        return root

    def _forget(self, key: int) -> None:
        root = self.by_id.pop(key, None)
        if root is not None:
            self.members.discard(key)
            if len(root.member_ids) > 1:
                self.members = {member for other in list(self.by_id.values()) for member in other.member_ids}

    def changed(self, module: Module) -> None:
        """`module` gained or lost a part, so the roots around it are looked at afresh on their next call."""
        if id(module) in self.members:
            for key, root in list(self.by_id.items()):
                if id(module) in root.member_ids:
                    self.by_id.pop(key, None)
                    self.active = [other for other in self.active if other is not root]

    def forget_buffers_of(self, module: Module) -> None:
        """What was loaded is the new baseline, infinities and all."""
        loaded = {id(member) for member in module.modules()}
        for root in self.active:
            if not loaded.isdisjoint(root.member_ids):
                root.buffers.copies = root.buffers.snapshot()

    def turn_to(self, tape: Tape, most_idle_tapes: int) -> None:
        """The buffers of the roots that are still in use go onto the new tape."""
        for root in self.active:
            root.idle_tapes += 1
        self.active = [root for root in self.active if root.idle_tapes <= most_idle_tapes]
        for root in self.active:
            tape.buffers += root.buffers.copies

    def deactivate(self) -> None:
        self.active = []

    def keep_state(self, root: Root, tape: Tape) -> None:
        """Keep its buffers and generators as they are before its first call on `tape`."""
        root.idle_tapes = 0
        if root.buffers and root not in self.active:
            root.buffers.copies = root.buffers.snapshot()
            tape.buffers += root.buffers.copies
            self.active.append(root)
        tape.generators += [(generator, rewinder(generator)) for generator in root.generators]
