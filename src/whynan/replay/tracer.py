"""Record each operator of a replay, with its values while they fit in memory."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from whynan.backend import torch_compat
from whynan.backend.operators import Traits, outputs_of, traits_of, written_tensors
from whynan.backend.random_state import has_generator, random_state
from whynan.backend.structures import tensors_in
from whynan.backend.tensors import as_real, has_storage, value_range
from whynan.capture.batches import BatchPart
from whynan.capture.tape import Held
from whynan.replay.storages import Storages
from whynan.replay.undo_mode import EndOfReplay, UndoMode
from whynan.support.trees import leaves, map_leaves
from whynan.trace.graph import BatchInput, Op, Trace, Value, Where, drop_data


class Tracer(UndoMode):
    """A replay's dispatch mode that also builds its `Trace`, keeping at most `budget` bytes of values."""

    def __init__(
        self, budget: int, until: int | None = None, allows_collectives: bool = False, keeps_on_host: bool = False
    ) -> None:
        """With `until`, stops after that operator and keeps the latest values; otherwise keeps the bad ones longest."""
        super().__init__()
        self.allows_collectives = allows_collectives
        self.trace = Trace()
        self.total_bytes = 0
        self.has_stopped = False
        # Called while the frames of the last operator are still on the stack.
        self.on_stop: Callable[[Op], object] = id
        self._budget, self._until = budget, until
        # FSDP frees and refills its memory without any operator, so nothing can be kept by reference there.
        self._storages = Storages(copies_at_once=allows_collectives, keeps_on_host=keeps_on_host)
        # For each custom Function that is running: the index of its first operator, and its own record.
        self._functions: list[tuple[int, Op]] = []
        self._writing_natively: set[Op] = set()
        self._is_over = False
        self._kept_bytes = 0
        self._finite_ops: deque[Op] = deque()
        self._bad_ops: deque[Op] = deque()

    def run(self, func: Any, traits: Traits, args: Any, kwargs: dict[str, Any], written: list[Tensor]) -> Any:
        where = self.where.locate()
        if self._functions:
            self._look_for_native_writes(leaves(args, Tensor), written)
        pieces = _split_foreach(traits, args, kwargs)
        ops = [self._begin_op(func, traits, piece, kwargs, where, offset) for offset, piece in enumerate(pieces)]
        for tensor in written:
            self._storages.before_write(tensor)
        try:
            result = super().run(func, traits, args, kwargs, written)
        except Exception:
            self.trace.failed = ops[0]
            raise
        if len(ops) == 1:
            outputs = [outputs_of(result, written)]
            if not written and traits.name != "lift_fresh" and self._storages.only_aliases(outputs[0], ops[0].inputs):
                return result
        else:
            returned = leaves(result, Tensor)
            outputs = [returned[i : i + 1] or written_tensors(traits, p, kwargs) for i, p in enumerate(pieces)]
        for op, tensors in zip(ops, outputs, strict=True):
            self._finish_op(op, tensors)
        if self._until is not None and ops[-1].index >= self._until:
            self.has_stopped = True
            self.on_stop(self.trace.ops[self._until])
            raise EndOfReplay
        return result

    def _begin_op(
        self, func: Any, traits: Traits, args: Any, kwargs: dict[str, Any], where: Where, offset: int = 0
    ) -> Op:
        index = len(self.trace.ops) + offset
        inputs: list[Value] = []

        def convert(tensor: Tensor) -> Any:
            value = self._storages.value_of(tensor, index)
            if value is None:
                return tensor
            inputs.append(value)
            return value

        # A tensor made from Python data is born here: it has no input to follow.
        args, kwargs = map_leaves((() if traits.name == "lift_fresh" else tuple(args), kwargs), Tensor, convert)
        op = Op(index, func, traits, args, kwargs, inputs, [], where)
        if traits.is_random:
            devices = {value.device for value in inputs} | {kwargs.get("device") or torch.device("cpu")}
            op.random = random_state({device for device in devices if has_generator(device)})
        return op

    def _finish_op(self, op: Op, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            value = self._storages.value_of(tensor, op.index + 1, is_output=True)
            if value is not None:
                value.low, value.high = _range_of(tensor, value)
                value.memory.times.append(op.index)
                value.memory.writes.append((op, value))
                op.outputs.append(value)
        self.trace.ops.append(op)
        self.where.note(op, tensors)
        size = _output_bytes(op)
        self.total_bytes += size
        self._kept_bytes += size
        is_bad = self._until is None and any(value.was_bad for value in op.outputs)
        (self._bad_ops if is_bad else self._finite_ops).append(op)
        self._evict(op)

    def _evict(self, newest: Op) -> None:
        for queue in (self._finite_ops, self._bad_ops):
            while self._kept_bytes > self._budget and queue and queue[0] is not newest:
                op = queue.popleft()
                self._kept_bytes -= _output_bytes(op)
                drop_data(op)

    def _current_value(self, tensor: Tensor, with_data: bool = True) -> Value | None:
        return self._storages.value_of(tensor, len(self.trace.ops), with_data=with_data)

    def _between_ops(self, tensor: Tensor, with_data: bool = True) -> Value | None:
        """The tensor as it is now, asked for between operators."""
        with torch_compat.without_modes():
            return self._current_value(
                torch_compat.local_part(tensor) if torch_compat.is_sharded(tensor) else tensor, with_data
            )

    def observe(self, tensor: Tensor) -> Value | None:
        """A value with its own copy of the data, which outlives the end of the replay."""
        value = self._between_ops(tensor)
        if value is not None and isinstance(value.kept, Tensor):
            with torch_compat.without_modes():
                value.kept = self._storages.copy_of(value.kept)
        return value

    def note_held(self, tensor: Tensor, held: Held) -> None:
        value = self._between_ops(tensor)
        if value is not None:
            value.memory.held = value.memory.held or (held, value)
            if isinstance(held.source, BatchPart):
                self.trace.seeds.append(BatchInput(value, held.source.fetch, held.source.name, from_loader=True))

    def note_module_call(self, number: int, inputs: list[tuple[str, Tensor]], with_grad: bool) -> None:
        values = [(name, self._between_ops(tensor)) for name, tensor in inputs]
        self.trace.seeds += [
            BatchInput(value, number, name, False, with_grad) for name, value in values if value is not None
        ]

    def note_time_major(self, sequence: Any) -> None:
        value = (
            self._between_ops(sequence, with_data=False)
            if isinstance(sequence, Tensor) and sequence.dim() == 3
            else None
        )
        if value is not None:
            self.trace.time_major.append(value)

    def note_model_output(self, result: Any) -> None:
        self.trace.model_outputs += filter(None, (self._between_ops(t, with_data=False) for t in tensors_in(result)))

    def note_readout(self, tensor: Tensor) -> None:
        value = self._between_ops(tensor)
        if value is not None:
            self.trace.readouts.append(value)

    def note_outside_write(self, tensor: Tensor) -> None:
        with torch_compat.without_modes():
            self._storages.before_write(tensor)
            value = self._current_value(tensor, with_data=False)
        if value is not None and value.memory.writes and not self._is_over:
            value.memory.times.append(len(self.trace.ops) - 1)
            value.memory.writes.append((None, value))

    def apply_function(self, original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run a custom Function, and trace it as one operator if native code in it wrote to a tensor.

        No mode sees such a write. It shows as a tensor whose range is not the one that its last operator left.
        """
        function = args[0].apply
        with torch_compat.without_modes():
            op = self._begin_op(function, traits_of(function), args[1:], kwargs, self.where.locate())
            # A fused loss may overwrite its input with the gradient, so copy those that take little of the budget.
            for tensor in leaves(args, Tensor):
                if tensor.grad_fn is not None and has_storage(tensor) and tensor.nbytes <= self._budget // 8:
                    self._storages.before_write(tensor)
        # The Function's own autograd node is the next to be made.
        self.where.node_numbers.append(torch_compat.next_node_number() + 1)
        self.where.node_makers.append(op)
        return self._as_one_if_native(op, lambda: original(*args, **kwargs))

    def apply_backward(self, original: Any, args: tuple[Any, ...]) -> Any:
        """The same for its backward. That cannot be run again, since the node's saved tensors are freed after it."""

        def backward(*_: Any) -> None:
            raise RuntimeError("a custom backward runs only inside its graph")

        function = MethodType(backward, torch_compat.function_of_node(args[0]))
        with torch_compat.without_modes():
            op = self._begin_op(function, traits_of(function), args[1:], {}, self.where.locate())
        return self._as_one_if_native(op, lambda: original(*args))

    def _as_one_if_native(self, op: Op, run: Callable[[], Any]) -> Any:
        op.is_native = True
        self._functions.append((len(self.trace.ops), op))
        try:
            result = run()
        finally:
            self._functions.pop()
        with torch_compat.without_modes():
            tensors = leaves(result, Tensor)
            if op in self._writing_natively or any(self._was_written_unseen(tensor, 0) for tensor in tensors):
                op.index = len(self.trace.ops)
                self._finish_op(op, tensors)
        return result

    def _look_for_native_writes(self, operands: list[Tensor], written: list[Tensor]) -> None:
        """The kernel may fill a tensor that the Function then only sums."""
        first_op, function = self._functions[-1]
        read = (tensor for tensor in operands if not any(tensor is target for target in written))
        if function not in self._writing_natively and any(self._was_written_unseen(t, first_op) for t in read):
            self._writing_natively.add(function)

    def _was_written_unseen(self, tensor: Tensor, since: int) -> bool:
        """`since` is the index of the earliest operator whose results count."""
        value = self._current_value(tensor, with_data=False)
        writers = self.trace.writers_of(value) if value is not None and value.is_inexact else []
        if value is None or not writers or writers[0][0].index < since:
            return False
        op, written = writers[0]
        if op.traits.is_empty or (op.name == "lift_fresh" and not since):
            return True
        # By `repr`, so that NaN equals NaN.
        return written.numel == value.numel and repr(_range_of(tensor, value)) != repr((written.low, written.high))

    def restore(self) -> None:
        self._is_over = True
        for tensor, _ in list(self._saved.values()):
            self._storages.before_write(tensor)
        super().restore()


def _output_bytes(op: Op) -> int:
    return sum(value.view.dense_bytes for value in op.outputs)


def _range_of(tensor: Tensor, value: Value) -> tuple[float, float]:
    data = tensor.detach() if tensor.layout is torch.strided else value.data
    if data is None or not data.numel():
        return 0.0, 0.0
    numbers = as_real(data)
    try:
        return value_range(numbers)
    except RuntimeError:
        return 0.0, 0.0  # torch has no `aminmax` for this dtype, which cannot hold NaN either.


def _split_foreach(traits: Traits, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """One operator per tensor of a `_foreach_` call, so that following an element does not re-run them all."""
    # A fused update is given an empty list for the state that it does not use.
    lists = [value for value in args if isinstance(value, list | tuple) and value]
    has_scalar_tensor = any(isinstance(value, Tensor) and value.dim() for value in args)
    if not traits.is_foreach or has_scalar_tensor or "out" in kwargs or len({len(value) for value in lists}) != 1:
        return [args]
    return [
        [value[index : index + 1] if isinstance(value, list | tuple) else value for value in args]
        for index in range(len(lists[0]))
    ] or [args]
