"""What a trial alters in a replay: an expression or, in an experiment, a dtype, the batch or a setting."""

from __future__ import annotations

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from whynan.backend import torch_compat
from whynan.backend.patches import Patches
from whynan.backend.tensors import has_storage, place_in_memory, write_quietly
from whynan.capture import calls
from whynan.capture.tape import Held
from whynan.diagnose.diagnosis import Culprits
from whynan.fixes.running_edits import Intercepted, Interception
from whynan.replay.experiments import CuttingOut
from whynan.replay.locator import ReplayContext
from whynan.replay.sandbox import Sandbox
from whynan.replay.undo_mode import UndoMode
from whynan.replay.variation import Autocast, Variation
from whynan.source import syntax
from whynan.support.trees import leaves, map_leaves

# Large enough to keep float16 gradients from flushing, and small enough not to be a scaler's ordinary overflow.
_TRIAL_SCALE = 128.0
_CASTS = {"half": torch.float16, "bfloat16": torch.bfloat16, "float": torch.float32}


@dataclass
class Change(Variation):
    """Any mix of the things that a fix can alter."""

    changes_values = True
    interceptions: tuple[Interception, ...] = ()
    # Compute in the second dtype whatever was in the first.
    precision: tuple[torch.dtype, torch.dtype] | None = None
    leave_out: Culprits | None = None
    on_modules: Callable[[], object] | None = None
    # Before the first module call, and so after any initialisation on the tape.
    before_modules: Callable[[UndoMode], object] | None = None
    on_optimizer: Callable[[Any], object] | None = None
    on_input: Callable[[Tensor, Held], Tensor] | None = None
    runs_comm_hook: bool = True
    # Around each taped call, for a flag of torch's.
    setting: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    scale: float = _TRIAL_SCALE
    undo_mode: UndoMode | None = None
    _prepared_for: UndoMode | None = None
    # By their place in memory: buffers, which are kept so that no other tensor gets that place, and their conversions.
    _buffers: dict[object, tuple[Tensor, Tensor]] = field(default_factory=dict)

    @functools.cached_property
    def _cut(self) -> CuttingOut | None:
        return None if self.leave_out is None else CuttingOut(self.leave_out.batch, self.leave_out.positions)

    @property
    def has_picked_shifted_rows(self) -> bool:
        return self._cut is not None and self._cut.has_picked_shifted_rows

    def loss_scale(self, recorded: float) -> float:
        return self.scale

    def prepare(self, sandbox: Sandbox) -> None:
        if self.precision is not None:
            old, new = self.precision
            for parameter in sandbox.parameters:
                if parameter.dtype == old:
                    sandbox.cast(parameter, new)
            sandbox.cast_buffers(self._converted_buffer)
        if self.on_modules is not None:
            self.on_modules()

    def before_entry(self, function: Any, args: Any) -> None:
        if self._cut is not None:
            self._cut.before_entry(function, args)

    def before_module_call(self) -> None:
        if self.before_modules is not None and self.undo_mode is not None and self._prepared_for is not self.undo_mode:
            self._prepared_for = self.undo_mode
            self.before_modules(self.undo_mode)

    def autocast(self, recorded: Autocast) -> Autocast:
        if self.precision is None:
            return recorded
        old, new = self.precision
        return tuple(
            (kind, new if dtype == old else dtype) for kind, dtype in recorded if new.itemsize == 2 or dtype != old
        )

    def result(self, tensor: Tensor, args: Any) -> Tensor:
        tensor = self.converted(tensor)
        return tensor if self._cut is None else self._cut.result(tensor, args)

    def input(self, tensor: Tensor, held: Held) -> Tensor:
        return tensor if self.on_input is None else self.on_input(tensor, held)

    def held(self, tensor: Tensor, held: Held) -> Tensor:
        buffer = self._buffers.get(place_in_memory(tensor)) if self._buffers and has_storage(tensor) else None
        tensor = self.converted(tensor) if buffer is None else buffer[1]
        return tensor if self._cut is None else self._cut.held(tensor, held)

    def _converted_buffer(self, buffer: Tensor) -> Tensor:
        """One tensor on every tape and for every alias, so that a module sees what the script writes to its buffer."""
        if (fresh := self.converted(buffer)) is buffer or not has_storage(buffer):
            return fresh
        converted = self._buffers.setdefault(place_in_memory(buffer), (buffer, fresh))[1]
        write_quietly(converted, fresh)
        return converted

    def converted(self, tensor: Tensor) -> Tensor:
        if self.precision is None or tensor.dtype != self.precision[0]:
            return tensor
        with torch.set_grad_enabled(tensor.requires_grad):
            return tensor.to(self.precision[1])

    def before_update(self, optimizer: Any) -> None:
        if self.precision is not None:
            for state in optimizer.state.values():
                state.update({key: self.converted(v) for key, v in state.items() if isinstance(v, Tensor) and v.dim()})
        if self.on_optimizer is not None:
            self.on_optimizer(optimizer)

    @contextlib.contextmanager
    def intercepting(self, context: ReplayContext) -> Iterator[None]:
        if not self.interceptions and self.precision is None:
            with self.setting():
                yield
            return
        mode, patches = _Interceptor(self, context), Patches()

        def with_mode(original: Any) -> Any:
            # `backward` itself is intercepted, so the mode would be off in a custom backward or a recomputation.
            def run_backward(*args: Any, **kwargs: Any) -> Any:
                with mode:
                    return original(*args, **kwargs)

            return run_backward

        patches.wrap(torch.autograd, torch_compat.ENGINE_ENTRY, with_mode)
        if self.precision is not None:
            self._redirect_autocast(patches, *self.precision)
        try:
            with self.setting(), mode:
                yield
        finally:
            patches.undo()

    def on_replica_thread(self, context: ReplayContext) -> contextlib.AbstractContextManager[Any]:
        is_needed = bool(self.interceptions) or self.precision is not None
        return _Interceptor(self, context) if is_needed else contextlib.nullcontext()

    def _redirect_autocast(self, patches: Patches, old: torch.dtype, new: torch.dtype) -> None:
        """For an autocast block inside a module."""
        set_dtype, set_enabled = torch.set_autocast_dtype, torch.set_autocast_enabled

        def redirected(device: str, dtype: torch.dtype) -> None:
            if dtype == old and new.itemsize > 2:
                set_enabled(device, False)
            set_dtype(device, new if dtype == old and new.itemsize == 2 else dtype)

        patches.replace(torch, "set_autocast_dtype", redirected)


class _Interceptor(TorchFunctionMode):
    def __init__(self, change: Change, context: ReplayContext) -> None:
        super().__init__()
        self._change, self._replay_context = change, context

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        change, kwargs = self._change, kwargs or {}
        name = getattr(func, "__name__", "")
        if change.precision is not None and name not in ("__get__", "__set__", "view"):
            old, new = change.precision
            if _CASTS.get(name) == old:
                return args[0].to(new)
            # Random numbers are drawn in the dtype that the run used, or they would be other numbers.
            if calls.is_random(func) and not any(word in name for word in ("drop", "attention", "lstm", "gru", "rnn")):
                if name.endswith("_"):
                    return _drawn_in(old, new, func, args, kwargs)
                if new is torch.float64:
                    args = map_leaves(
                        tuple(args), Tensor, lambda tensor: tensor.to(old) if tensor.dtype == new else tensor
                    )
            else:
                args, kwargs = map_leaves(
                    (tuple(args), kwargs), torch.dtype, lambda dtype: new if dtype == old else dtype
                )
                if old.itemsize == 2:
                    args, kwargs = map_leaves((args, kwargs), float, lambda number: self._limit_moved(number, old, new))
        call, run = Intercepted(func, args, kwargs, self._replay_context), functools.partial(func, *args, **kwargs)
        for interception in change.interceptions:
            run = functools.partial(interception.intercept, call, run)
        result = run()
        is_fresh = isinstance(result, Tensor) and not (args and result is args[0]) and name != "__get__"
        return change.converted(result) if is_fresh else result

    def _limit_moved(self, number: float, old: torch.dtype, new: torch.dtype) -> float:
        """A mask of `finfo(dtype).min` leaves no more room in a wider dtype. A number that is typed out stays."""
        if abs(number) != torch.finfo(old).max:
            return number
        site = self._replay_context.site_at(sys._getframe(1))
        is_typed = site is not None and f"{abs(number):.0f}" in syntax.file_text(site).replace("_", "")
        return number if is_typed else math.copysign(torch.finfo(new).max, number)


def _drawn_in(old: torch.dtype, new: torch.dtype, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """For a draw in place, as a layer's initialisation is."""
    target = leaves((args, kwargs), Tensor)[0]
    if target.dtype != new:
        return func(*args, **kwargs)
    drawn = target.detach().to(old)
    args, kwargs = map_leaves((tuple(args), kwargs), Tensor, lambda tensor: drawn if tensor is target else tensor)
    func(*args, **kwargs)
    with torch.no_grad():
        return target.copy_(drawn)
