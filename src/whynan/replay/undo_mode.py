"""The dispatch mode that every replay runs under."""

from __future__ import annotations

import contextlib
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from whynan.backend import device_asserts, free_memory, torch_compat
from whynan.backend.operators import Traits, is_taken_apart, traits_of, written_tensors
from whynan.backend.random_state import rewinder
from whynan.backend.tensors import has_storage, is_backed, write_quietly
from whynan.backend.torch_compat import weak_reference
from whynan.support.progress import Progress
from whynan.support.trees import leaves


class EndOfReplay(BaseException):
    """Not an Exception, so that the script's own handlers let it through."""


class NeedsOtherRanks(Exception):
    """A collective, in a replay that this rank is making alone."""


class UndoMode(torch_compat.EagerDispatchMode):
    """Copies existing memory before an operator first writes to it, so that `restore` can undo the replay."""

    def __init__(self) -> None:
        super().__init__()
        self.allows_collectives = False
        # Whether to fill the results of `torch.empty` and its kin with NaN.
        self.poisons_empty = False
        self.deadline = float("inf")
        self.progress = Progress()
        # Tensors that left a module some other way than its result are found by their autograd node's number.
        self.wanted_nodes: dict[int, list[Tensor]] = {}
        # The replay's `Locator`.
        self.where: Any = None
        # Storages that the replay allocated, which need no undoing.
        self._made: dict[int, weakref.ref[Any]] = {}
        self._saved: dict[tuple[Any, ...], tuple[Tensor, Tensor]] = {}
        # For the generators that operators were given.
        self._rewinds: list[Callable[[], object]] = []
        self._lock = threading.RLock()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch_compat.is_placeholder_among(types):
            return func(*args, **kwargs)  # torch is tracing a function, as flex attention does its `score_mod`.
        if any(torch_compat.has_own_dispatch(kind) for kind in types):
            return NotImplemented  # The subclass makes plain operators of it, and those come back here.
        traits = traits_of(func)
        if is_taken_apart(func, args):
            with self:
                return func.decompose(*args, **kwargs)
        if traits.is_collective and not self.allows_collectives:
            raise NeedsOtherRanks(traits.name)
        with self._lock, torch_compat.without_function_modes():
            if traits.is_view:
                result = func(*args, **kwargs)
            else:
                self.progress.operators += 1
                if time.monotonic() > min(self.deadline, self.progress.deadline):
                    raise TimeoutError
                if traits.is_random:
                    self._rewinds += map(rewinder, leaves((args, kwargs), torch.Generator))
                written = written_tensors(traits, args, kwargs)
                for tensor in written:
                    self.save(tensor)
                result = self.run(func, traits, args, kwargs, written)
            if self.wanted_nodes and (found := self.wanted_nodes.get(torch_compat.next_node_number() - 1)) is not None:
                found.extend(leaves(result, Tensor))
            return result

    def run(self, func: Any, traits: Traits, args: Any, kwargs: dict[str, Any], written: list[Tensor]) -> Any:
        device_asserts.check(func, args, kwargs)
        result = torch_compat.laid_out_as_without_modes(func, args, func(*args, **kwargs))
        if traits.is_collective:
            _wait_for(result)
        # These two return memory that existed before without being views.
        if not written and traits.name not in ("lift_fresh", "unsafe_view"):
            for tensor in leaves(result, Tensor):
                if has_storage(tensor):
                    self._made[torch_compat.storage_id(tensor)] = weak_reference(tensor.untyped_storage())
                    if self.poisons_empty and traits.is_empty and tensor.is_floating_point():
                        tensor.fill_(torch.nan)
        return result

    def save(self, tensor: Tensor) -> None:
        if not has_storage(tensor):
            return
        storage = torch_compat.storage_id(tensor)
        if (made := self._made.get(storage)) is not None and made() is not None:
            return
        key = storage, tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()
        if key not in self._saved and is_backed(tensor):
            self._saved[key] = tensor.detach(), copy_on_host(tensor)

    def written_storages(self) -> set[int]:
        return {key[0] for key in self._saved}

    def restore(self) -> None:
        while self._rewinds:
            self._rewinds.pop()()
        while self._saved:
            _, (tensor, values) = self._saved.popitem()
            if is_backed(tensor):
                write_quietly(tensor, values)

    @contextlib.contextmanager
    def on_this_thread(self) -> Iterator[None]:
        """Modes are per thread, and `nn.DataParallel` runs its replicas on threads of their own."""
        if torch_compat.is_dispatch_mode_active(self):
            yield
            return
        torch_compat.push_dispatch_mode(self)
        try:
            yield
        finally:
            torch_compat.pop_dispatch_mode()

    # The replayer reports these events. Only the tracer uses them.

    def note_held(self, tensor: Tensor, held: Any) -> None:
        pass

    def note_module_call(self, number: int, inputs: list[tuple[str, Tensor]], with_grad: bool) -> None:
        pass

    def note_time_major(self, sequence: Any) -> None:
        pass

    def note_model_output(self, result: Any) -> None:
        pass

    def note_readout(self, tensor: Tensor) -> None:
        pass

    def note_outside_write(self, tensor: Tensor) -> None:
        pass

    def apply_function(self, original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return original(*args, **kwargs)

    def apply_backward(self, original: Any, args: tuple[Any, ...]) -> Any:
        return original(*args)


def copy_on_host(tensor: Tensor) -> Tensor:
    if not free_memory.can_spare(tensor.numel() * tensor.element_size()):
        raise MemoryError
    return tensor.detach().to("cpu", copy=True)


def _wait_for(result: Any) -> None:
    """Finish an asynchronous collective, so that its result can be read."""
    for item in result if isinstance(result, tuple) else (result,):
        if isinstance(item, torch.ScriptObject):
            item.wait()  # type: ignore[attr-defined]
        elif isinstance(item, Tensor):
            torch_compat.wait_for_collective(item)
