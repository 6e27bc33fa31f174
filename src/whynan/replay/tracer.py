"""Record each operator of a replay, with its values while they fit in memory."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from whynan import torch_compat
from whynan.replay.guard import EndOfReplay, Guard, is_backed
from whynan.replay.operators import Traits, flatten, outputs_of, substitute, traits_of, written_arguments
from whynan.replay.trace import Memory, Op, Seed, Trace, Value, drop_data
from whynan.watcher.batches import BatchPart
from whynan.watcher.context import has_generator, random_state
from whynan.watcher.structures import tensors_in
from whynan.watcher.tape import has_storage

_DENSE_ELEMENTS = 1 << 24
_SPARSE_LAYOUTS = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)


class Tracer(Guard):
    def __init__(self, budget: int, until: int | None = None) -> None:
        """With `until`, stops after that operator and keeps the latest values; otherwise keeps the bad ones longest."""
        super().__init__()
        self.trace = Trace()
        self.total_bytes = 0
        self.has_stopped = False
        # Called while the frames of the last operator are still on the stack.
        self.on_stop: Callable[[Op], object] = id
        self._budget, self._until = budget, until
        self._memories: dict[int, Memory] = {}
        self._count = 0
        self._is_over = False
        self._kept_bytes = 0
        self._sizes: dict[int, int] = {}
        self._finite_ops: deque[Op] = deque()
        self._bad_ops: deque[Op] = deque()

    def run(self, func: Any, traits: Traits, args: Any, kwargs: dict[str, Any], written: list[Tensor]) -> Any:
        where = self.where.locate()
        pieces = _split_foreach(traits, args, kwargs)
        ops = [self._open(func, traits, piece, kwargs, where, offset) for offset, piece in enumerate(pieces)]
        for tensor in written:
            self._copy_readers(tensor)
        try:
            result = super().run(func, traits, args, kwargs, written)
        except Exception:
            self.trace.failed = ops[0]
            raise
        if len(ops) == 1:
            outputs = [outputs_of(result, written)]
            if not written and traits.name != "lift_fresh" and self._only_aliases(outputs[0], ops[0]):
                return result
        else:
            returned = list(flatten(result, Tensor))
            outputs = [
                returned[i : i + 1] or written_arguments(traits, p, kwargs, Tensor) for i, p in enumerate(pieces)
            ]
        for op, tensors in zip(ops, outputs, strict=True):
            self._close(op, tensors)
        if self._until is not None and ops[-1].index >= self._until:
            self.has_stopped = True
            self.on_stop(self.trace.ops[self._until])
            raise EndOfReplay
        return result

    def _open(self, func: Any, traits: Traits, args: Any, kwargs: dict[str, Any], where: Any, offset: int = 0) -> Op:
        index = len(self.trace.ops) + offset
        inputs: list[Value] = []

        def convert(tensor: Tensor) -> Any:
            value = self.value_of(tensor, index)
            if value is None:
                return tensor
            inputs.append(value)
            return value

        # A tensor made from Python data is born here: it has no input to follow.
        args, kwargs = substitute((() if traits.name == "lift_fresh" else tuple(args), kwargs), Tensor, convert)
        op = Op(index, func, traits, args, kwargs, inputs, [], where)
        if traits.is_random:
            devices = {value.device for value in inputs} | {kwargs.get("device") or torch.device("cpu")}
            op.random = random_state({device for device in devices if has_generator(device)})
        return op

    def _close(self, op: Op, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            value = self.value_of(tensor, op.index + 1, is_output=True)
            if value is not None:
                value.low, value.high = extremes(value.data)
                value.memory.times.append(op.index)
                value.memory.writes.append((op, value))
                op.outputs.append(value)
        self.trace.ops.append(op)
        self.where.note(op, tensors)
        size = sum(value.numel * value.dtype.itemsize for value in op.outputs)
        self.total_bytes += size
        self._sizes[op.index] = size
        self._kept_bytes += size
        is_bad = self._until is None and any(value.was_bad for value in op.outputs)
        (self._bad_ops if is_bad else self._finite_ops).append(op)
        self._evict(op)

    def _evict(self, newest: Op) -> None:
        for queue in (self._finite_ops, self._bad_ops):
            while self._kept_bytes > self._budget and queue and queue[0] is not newest:
                op = queue.popleft()
                self._kept_bytes -= self._sizes.pop(op.index)
                drop_data(op)

    def _only_aliases(self, tensors: list[Tensor], op: Op) -> bool:
        """Some operators return a view without saying so."""
        sources = {id(value.memory) for value in op.inputs}
        shared = (has_storage(t) and id(self._memories.get(torch_compat.storage_id(t))) in sources for t in tensors)
        return bool(tensors) and all(shared)

    def value_of(self, tensor: Tensor, time: int | None = None, is_output: bool = False) -> Value | None:
        """None for a tensor whose elements cannot be addressed, such as a nested or quantized one."""
        time = len(self.trace.ops) if time is None else time
        if tensor.layout in _SPARSE_LAYOUTS and tensor.numel() <= _DENSE_ELEMENTS:
            data = tensor.detach().to_dense().contiguous()
            memory = self._memory(id(tensor), tensor, data.nbytes, is_output)
            return Value(
                memory, data.dtype, tuple(data.shape), data.stride(), 0, data.device, time, tensor.layout, data=data
            )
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
            memory.tensor = weakref.ref(torch_compat.view_base(tensor))
        value = Value(
            memory,
            tensor.dtype,
            tuple(tensor.shape),
            tensor.stride(),
            int(tensor.storage_offset()),
            tensor.device,
            time,
        )
        value.conjugate, value.negative = tensor.is_conj(), tensor.is_neg()
        # FSDP frees and refills its memory without any operator, so nothing can be kept by reference there.
        value.data = tensor.detach().clone() if self.allows_collectives else tensor.detach()
        if not self.allows_collectives:
            memory.readers.append(value)
        return value

    def _memory(self, key: int, owner: Any, nbytes: int, is_output: bool) -> Memory:
        memory = self._memories.get(key)
        if memory is None or memory.storage() is not owner:
            self._count += 1
            memory = self._memories[key] = Memory(self._count, weakref.ref(owner), nbytes, is_leaf=not is_output)
        memory.nbytes = max(memory.nbytes, nbytes)
        return memory

    def _copy_readers(self, tensor: Tensor) -> None:
        target = self.value_of(tensor)
        if target is None:
            return
        target.data = None
        (start, end), untouched = target.byte_range, []
        copies: dict[tuple[Any, ...], Tensor] = {}
        for reader in target.memory.readers:
            if reader.data is None:
                continue
            low, high = reader.byte_range
            if high <= start or end <= low:
                untouched.append(reader)
                continue
            key = (*reader.geometry, reader.conjugate, reader.negative)
            if key not in copies:
                copies[key] = reader.data.clone()
            reader.data = copies[key]
        target.memory.readers = untouched

    def _seen(self, tensor: Tensor) -> Value | None:
        """The tensor as it is now, asked for between operators."""
        with torch_compat.without_modes():
            return self.value_of(torch_compat.local_part(tensor) if torch_compat.is_sharded(tensor) else tensor)

    def observe(self, tensor: Tensor) -> Value | None:
        """A value with its own copy of the data, which outlives the end of the replay."""
        value = self._seen(tensor)
        if value is not None and value.data is not None:
            with torch_compat.without_modes():
                value.data = value.data.clone()
        return value

    def note_held(self, tensor: Tensor, held: Any) -> None:
        value = self._seen(tensor)
        if value is not None:
            value.memory.held = value.memory.held or (held, value)
            if isinstance(held.source, BatchPart):
                self.trace.seeds.append(Seed(value, held.source.fetch, held.source.name, from_loader=True))

    def note_module_call(self, number: int, inputs: list[tuple[str, Tensor]], with_grad: bool) -> None:
        values = [(name, self._seen(tensor)) for name, tensor in inputs]
        self.trace.seeds += [Seed(value, number, name, False, with_grad) for name, value in values if value is not None]

    def note_time_major(self, sequence: Any) -> None:
        value = self._seen(sequence) if isinstance(sequence, Tensor) and sequence.dim() == 3 else None
        if value is not None:
            value.data = None
            self.trace.time_major.append(value)

    def note_module_output(self, result: Any) -> None:
        for value in filter(None, map(self._seen, tensors_in(result))):
            value.data = None
            self.trace.module_outputs.append(value)

    def note_readout(self, tensor: Tensor) -> None:
        value = self._seen(tensor)
        if value is not None:
            self.trace.readouts.append(value)

    def note_outside_write(self, tensor: Tensor) -> None:
        with torch_compat.without_modes():
            self._copy_readers(tensor)
            value = self.value_of(tensor)
        if value is not None and value.memory.writes and not self._is_over:
            value.memory.times.append(len(self.trace.ops) - 1)
            value.memory.writes.append((None, value))

    def apply_function(self, original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """No mode sees a write through ctypes. It shows as a result that is not what its last operator left."""
        function = args[0].apply
        with torch_compat.without_modes():
            op = self._open(function, traits_of(function), args[1:], kwargs, self.where.locate())
        self.where.node_numbers.append(torch_compat.next_node_number() + 1)
        self.where.node_makers.append(op)
        op.is_native = True
        result = original(*args, **kwargs)
        with torch_compat.without_modes():
            tensors = list(flatten(result, Tensor))
            if any(map(self._was_written_unseen, tensors)):
                op.index = len(self.trace.ops)
                self._close(op, tensors)
        return result

    def _was_written_unseen(self, tensor: Tensor) -> bool:
        value = self.value_of(tensor)
        if value is None or not value.is_inexact:
            return False
        writers = self.trace.writers_of(value)
        if not writers:
            return False
        op, written = writers[0]
        if op.traits.is_empty or op.name == "lift_fresh":
            return True
        return written.numel == value.numel and repr(extremes(value.data)) != repr((written.low, written.high))

    def restore(self) -> None:
        self._is_over = True
        for tensor, _ in list(self._saved.values()):
            self._copy_readers(tensor)
        super().restore()


def extremes(tensor: Tensor | None) -> tuple[float, float]:
    if tensor is None or tensor.numel() == 0:
        return 0.0, 0.0
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    elif tensor.dtype not in (torch.int64, torch.int32, torch.uint8) and tensor.element_size() < 2:
        tensor = tensor.float()
    try:
        low, high = tensor.aminmax()
    except (RuntimeError, NotImplementedError):
        return 0.0, 0.0  # A dtype without ordering, which cannot be NaN either.
    return float(low), float(high)


def _split_foreach(traits: Traits, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """One operator per tensor of a `_foreach_` call, so that following an element does not re-run them all."""
    lists = [value for value in args if isinstance(value, list | tuple)]
    has_scalar_tensor = any(isinstance(value, Tensor) and value.dim() for value in args)
    if not traits.is_foreach or has_scalar_tensor or "out" in kwargs or len({len(value) for value in lists}) != 1:
        return [args]
    return [
        [[value[index]] if isinstance(value, list | tuple) else value for value in args]
        for index in range(len(lists[0]))
    ] or [args]
