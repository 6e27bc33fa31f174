"""Tensors as values of a trace: which storage each lies in, with data that is copied only before it changes."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from whynan.backend import torch_compat
from whynan.backend.tensors import has_storage, is_backed
from whynan.backend.torch_compat import weak_reference
from whynan.trace.graph import Memory, Value
from whynan.trace.parking import Parked
from whynan.trace.view import View

# A sparse tensor is traced as a dense copy, up to this size.
_DENSE_ELEMENTS = 1 << 24
_SPARSE_LAYOUTS = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)


class Storages:
    """Numbers the storages that a replay touches, and makes a `Value` of each tensor."""

    def __init__(self, copies_at_once: bool, keeps_on_host: bool) -> None:
        self._copies_at_once, self._keeps_on_host = copies_at_once, keeps_on_host
        self._memories: dict[int, Memory] = {}
        self._count = 0

    def copy_of(self, tensor: Tensor) -> Tensor | Parked:
        return Parked(tensor) if self._keeps_on_host and not tensor.is_cpu else tensor.detach().clone()

    def value_of(self, tensor: Tensor, time: int, is_output: bool = False, with_data: bool = True) -> Value | None:
        """None for a tensor whose elements cannot be addressed, such as a nested or quantized one."""
        if tensor.layout in _SPARSE_LAYOUTS and tensor.numel() <= _DENSE_ELEMENTS:
            data = tensor.detach().to_dense().contiguous()
            memory = self._memory(id(tensor), tensor, data.nbytes, is_output)
            return Value(memory, View.of(data, memory.number), time, tensor.layout, kept=data)
        if (
            not has_storage(tensor)
            or tensor.is_quantized
            or torch_compat.is_zero_tensor(tensor)
            or not is_backed(tensor)
        ):
            return None
        storage = tensor.untyped_storage()
        memory = self._memory(torch_compat.storage_id(tensor), storage, storage.nbytes(), is_output)
        if memory.is_leaf and memory.tensor is None:
            memory.tensor = weak_reference(torch_compat.view_base(tensor))
        value = Value(memory, View.of(tensor, memory.number), time)
        # A reference would hold device memory that the step itself frees.
        would_pin = self._keeps_on_host and not (memory.is_leaf or tensor.is_cpu)
        if with_data and (self._copies_at_once or would_pin):
            value.kept = self.copy_of(tensor)
        elif with_data:
            value.kept = tensor.detach()
            memory.readers.append(value)
        return value

    def _memory(self, key: int, owner: Any, nbytes: int, is_output: bool) -> Memory:
        memory = self._memories.get(key)
        if memory is None or memory.storage() is not owner:
            self._count += 1
            memory = self._memories[key] = Memory(self._count, weak_reference(owner), nbytes, is_leaf=not is_output)
        memory.nbytes = max(memory.nbytes, nbytes)
        return memory

    def before_write(self, tensor: Tensor) -> None:
        """Give a copy to each value whose data is about to be overwritten."""
        target = self.value_of(tensor, 0, with_data=False)
        if target is None:
            return
        (start, end), untouched = target.view.byte_range, []
        copies: dict[View, Tensor | Parked] = {}
        for reader in target.memory.readers:
            if not isinstance(reader.kept, Tensor):
                continue
            low, high = reader.view.byte_range
            if high <= start or end <= low:
                untouched.append(reader)
                continue
            if reader.view not in copies:
                copies[reader.view] = self.copy_of(reader.kept)
            reader.kept = copies[reader.view]
        target.memory.readers = untouched

    def only_aliases(self, tensors: list[Tensor], inputs: list[Value]) -> bool:
        """Some operators, such as `_unsafe_view`, return a view that their schema does not declare."""
        sources = {id(value.memory) for value in inputs}
        is_alias = (has_storage(t) and id(self._memories.get(torch_compat.storage_id(t))) in sources for t in tensors)
        return bool(tensors) and all(is_alias)
