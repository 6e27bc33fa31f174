"""Run the failing step once with a change, through backward and the update, and say what came of it."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from whynan import torch_compat
from whynan.diagnose.axes import Group
from whynan.diagnose.finding import Finding
from whynan.diagnose.symptoms import symptom_tensor
from whynan.fixes.rewrites import Rewrite, StableForm
from whynan.replay.guard import Guard
from whynan.replay.locator import Shared
from whynan.replay.operators import substitute
from whynan.replay.player import Player
from whynan.replay.stage import Stage
from whynan.replay.take import Take
from whynan.replay.variation import Autocast, Variation
from whynan.watcher import calls, finiteness, optimizers
from whynan.watcher.patches import Patches
from whynan.watcher.provenance import Notes
from whynan.watcher.snapshots import parameters_of
from whynan.watcher.state import describe_error
from whynan.watcher.structures import tensors_in
from whynan.watcher.tape import Held, has_storage

# Large enough to keep float16 gradients from flushing, and small enough not to be a scaler's ordinary overflow.
_TRIAL_SCALE = 128.0
_CASTS = {"half": torch.float16, "bfloat16": torch.bfloat16, "float": torch.float32}


@dataclass
class Change(Variation):
    """Any mix of the things that a fix can alter."""

    changes_values = True
    rewrite: Rewrite | StableForm | None = None
    # Compute in the second dtype whatever was in the first.
    precision: tuple[torch.dtype, torch.dtype] | None = None
    leave_out: tuple[Group, list[int]] | None = None
    on_modules: Callable[[], object] | None = None
    # Before the first module call, and so after any initialisation on the tape.
    before_modules: Callable[[Guard], object] | None = None
    on_optimizer: Callable[[Any], object] | None = None
    on_input: Callable[[Tensor, Held], Tensor] | None = None
    runs_comm_hook: bool = True
    scale: float = _TRIAL_SCALE
    guard: Guard | None = None
    _prepared_for: Guard | None = None
    _cut: Notes[bool] = field(default_factory=Notes)

    def loss_scale(self, recorded: float) -> float:
        return self.scale

    def prepare(self, stage: Stage) -> None:
        if self.precision is not None:
            old, new = self.precision
            for parameter in stage.parameters:
                if parameter.dtype == old:
                    parameter.data = parameter.data.to(new)
            for table in map(torch_compat.buffer_table, stage.modules):
                table.update({name: self.converted(buffer) for name, buffer in table.items() if buffer is not None})
        if self.on_modules is not None:
            self.on_modules()

    def before_module_call(self) -> None:
        if self.before_modules is not None and self.guard is not None and self._prepared_for is not self.guard:
            self._prepared_for = self.guard
            self.before_modules(self.guard)

    def autocast(self, recorded: Autocast) -> Autocast:
        if self.precision is None:
            return recorded
        old, new = self.precision
        return tuple(
            (kind, new if dtype == old else dtype) for kind, dtype in recorded if new.itemsize == 2 or dtype != old
        )

    def result(self, tensor: Tensor, args: Any) -> Tensor:
        is_from_loader = self.leave_out is not None and self.leave_out[0].seed.from_loader
        return self.converted(tensor) if is_from_loader else self._without_samples(self.converted(tensor), args)

    def held(self, tensor: Tensor, held: Held) -> Tensor:
        if self.on_input is not None:
            tensor = self.on_input(tensor, held)
        seed = None if self.leave_out is None else self.leave_out[0].seed
        is_other_batch = seed is not None and seed.from_loader and getattr(held.source, "fetch", None) is not seed.group
        return self.converted(tensor) if is_other_batch else self._without_samples(self.converted(tensor), ())

    def converted(self, tensor: Tensor) -> Tensor:
        if self.precision is None or tensor.dtype != self.precision[0]:
            return tensor
        with torch.set_grad_enabled(tensor.requires_grad):
            return tensor.to(self.precision[1])

    def _without_samples(self, tensor: Tensor, args: Any) -> Tensor:
        """Cut the loader's batch; or, with no loader, each tensor that is the first to have the batch's length."""
        if self.leave_out is None or self._cut.get(tensor):
            return tensor
        group, positions = self.leave_out
        if any(map(self._cut.get, tensors_in(args))):
            self._cut.set(tensor, True)
            return tensor
        if not tensor.dim() or len(tensor) != group.size or tensor.requires_grad:
            return tensor
        tensor = tensor[[position for position in range(group.size) if position not in positions]]
        self._cut.set(tensor, True)
        return tensor

    def before_update(self, optimizer: Any) -> None:
        if self.precision is not None:
            for state in optimizer.state.values():
                state.update({key: self.converted(v) for key, v in state.items() if isinstance(v, Tensor) and v.dim()})
        if self.on_optimizer is not None:
            self.on_optimizer(optimizer)

    @contextlib.contextmanager
    def intercepting(self, shared: Shared) -> Iterator[None]:
        if self.rewrite is None and self.precision is None:
            yield
            return
        mode, patches = _Interceptor(self, shared), Patches()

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
            with mode:
                yield
        finally:
            patches.undo()

    def _redirect_autocast(self, patches: Patches, old: torch.dtype, new: torch.dtype) -> None:
        """For an autocast block inside a module."""
        set_dtype, set_enabled = torch.set_autocast_dtype, torch.set_autocast_enabled

        def redirected(device: str, dtype: torch.dtype) -> None:
            if dtype == old and new.itemsize > 2:
                set_enabled(device, False)
            set_dtype(device, new if dtype == old and new.itemsize == 2 else dtype)

        patches.replace(torch, "set_autocast_dtype", redirected)


class _Interceptor(TorchFunctionMode):
    def __init__(self, change: Change, shared: Shared) -> None:
        super().__init__()
        self._change, self._shared = change, shared

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        change, kwargs = self._change, kwargs or {}
        name = getattr(func, "__name__", "")
        if change.precision is not None and name not in ("__get__", "__set__", "view"):
            old, new = change.precision
            if _CASTS.get(name) == old:
                return args[0].to(new)
            # Random numbers are drawn in the dtype that the run used, or they would be other numbers.
            if calls.is_random(func) and not any(word in name for word in ("drop", "attention", "lstm", "gru", "rnn")):
                if not name.endswith("_") and new is torch.float64:
                    args = substitute(
                        tuple(args), Tensor, lambda tensor: tensor.to(old) if tensor.dtype == new else tensor
                    )
            else:
                args, kwargs = substitute(
                    (tuple(args), kwargs), torch.dtype, lambda dtype: new if dtype == old else dtype
                )
        result = (
            func(*args, **kwargs)
            if change.rewrite is None
            else change.rewrite.intercept(func, args, kwargs, self._shared)
        )
        is_fresh = isinstance(result, Tensor) and not (args and result is args[0]) and name != "__get__"
        return change.converted(result) if is_fresh else result


@dataclass
class Outcome:
    # "works", "no help" or "not tried"
    verdict: str
    remark: str = ""
    loss: float | None = None
    gradients: dict[int, Tensor] = field(default_factory=dict)

    @property
    def works(self) -> bool:
        return self.verdict == "works"


def run_trial(finding: Finding, change: Change, deadline: float, forward_only: bool = False) -> Outcome:
    try:
        outcome = _run(finding, change, deadline, forward_only)
        if outcome.remark == _BAD_GRADIENT and finding.alarm.scale is not None and change.scale != 1:
            change.scale = 1.0
            outcome = _run(finding, change, deadline, forward_only)
    except TimeoutError:
        return Outcome("not tried", "out of time")
    except (MemoryError, torch.OutOfMemoryError):
        return Outcome("not tried", "out of memory")
    except Exception as error:
        return Outcome("not tried", f"it raised {describe_error(error)}")
    if change.rewrite is not None and not change.rewrite.hits:
        return Outcome("not tried", "the replay could not reach into that expression")
    return outcome


_BAD_GRADIENT = "the gradients are not finite"


def _run(finding: Finding, change: Change, deadline: float, forward_only: bool) -> Outcome:
    alarm, guard = finding.alarm, Guard()
    guard.deadline, guard.poisons_empty, change.guard = deadline, finding.poisons_empty, guard
    player = Player(finding.watcher, alarm, guard, change)
    losses = [slot for slot, _ in alarm.losses if slot is not None]
    until = alarm.slot if forward_only and alarm.kind == "loss" else None
    with player.playing([*losses, *([] if alarm.slot is None else [alarm.slot])], until) as take:
        fresh = [error for site, error in take.errors if alarm.kind == "crash" or site not in finding.failed_sites]
        if fresh:
            return Outcome("no help" if alarm.kind == "crash" else "not tried", f"it raised {describe_error(fresh[0])}")
        if any(slot not in take.values for slot in (*losses, alarm.slot) if slot is not None):
            return Outcome("not tried", "the step could not be run to its end")
        values = [finiteness.as_float(take.values[slot]) for slot in losses if take.values[slot].numel() == 1]
        loss = sum(values) if values else None
        if loss is not None and not math.isfinite(loss):
            return Outcome("no help", loss=loss)
        if until is not None:
            return Outcome("works", loss=loss)
        if take.stage.bad_gradient(alarm.optimizer) is not None:
            return Outcome("no help", _BAD_GRADIENT, loss)
        gradients = _gradients(take, player.pending_scale)
        if alarm.optimizer is not None:
            player.update()
        return (
            Outcome("no help", remark, loss)
            if (remark := _harm(finding, take))
            else Outcome("works", "", loss, gradients)
        )


def _gradients(take: Take, scale: float) -> dict[int, Tensor]:
    found = {id(p): p.grad for p in take.stage.parameters if p.is_leaf and p.grad is not None and has_storage(p.grad)}
    wide = {key: g.detach().to("cpu", torch.complex64 if g.is_complex() else torch.float32) for key, g in found.items()}
    return {key: gradient / scale for key, gradient in wide.items()}


def _harm(finding: Finding, take: Take) -> str:
    alarm = finding.alarm
    if alarm.optimizer is not None:
        stepped = [parameter for parameter in parameters_of(alarm.optimizer) if parameter.grad is not None]
        state = [tensor for p in stepped for _, tensor in optimizers.state_tensors(alarm.optimizer, p)]
        if any(finiteness.has_nan(t) or (finiteness.is_bad(t) and alarm.is_after_update) for t in stepped + state):
            return "the update is not finite"
    tensor = None if alarm.kind in ("gradient", "scaler", "peer") else symptom_tensor(alarm, take)
    if tensor is not None:
        bad = tensor.isnan() if alarm.kind == "output" else finiteness.non_finite(tensor)
        if (bad & alarm.mask if alarm.mask is not None and alarm.mask.shape == bad.shape else bad).any():
            return "still not finite"
    return ""


def distance(outcome: Outcome, reference: Outcome) -> tuple[float | None, float | None]:
    """How far the loss and the gradients lie from the reference's, as shares of its size."""
    loss = None
    if outcome.loss is not None and reference.loss is not None and math.isfinite(reference.loss):
        loss = _share(abs(outcome.loss - reference.loss), abs(reference.loss))
    pairs = [(outcome.gradients[key], value) for key, value in reference.gradients.items() if key in outcome.gradients]
    if not pairs:
        return loss, None
    apart = math.hypot(*(float(torch.linalg.vector_norm(mine - theirs)) for mine, theirs in pairs))
    return loss, _share(apart, math.hypot(*(float(torch.linalg.vector_norm(theirs)) for _, theirs in pairs)))


def _share(part: float, whole: float) -> float | None:
    share = 0.0 if part == 0 else part / whole if whole else math.inf
    return share if math.isfinite(share) else None
