"""Look at every operator of the first few steps. That is slow, which is why it is not how a run is watched."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.modules import module as hooks

from whynan.backend import torch_compat
from whynan.backend.operators import is_taken_apart, traits_of
from whynan.backend.structures import tensors_in
from whynan.backend.tensors import is_plain_float
from whynan.channel.risks import FLOAT16_LIMIT, NEAR_LIMIT, Risk, RiskKind, Survey
from whynan.incident import strict_json
from whynan.source.places import place_of
from whynan.support.import_hooks import when_imported
from whynan.support.sites import Site, user_site
from whynan.support.trees import leaves
from whynan.watcher.capturing import names_of
from whynan.watcher.state import Watcher

_AUTOCAST_OPS = {"mm", "addmm", "bmm", "baddbmm", "convolution", "mv", "addmv", "mkldnn_rnn_layer", "cudnn_rnn"}
# A value this large is a mask's.
_MASK_SIZE = 1e8
# Below float16's smallest normal number, a value is about to be lost in half precision.
_NEAR_ZERO = 6.1e-5
_CALLS_PER_STEP = 20


class Surveyor(torch_compat.EagerDispatchMode):
    """A dispatch mode that records how near each operator comes to failing."""

    def __init__(self, watcher: Watcher, steps: int) -> None:
        super().__init__()
        self._watcher, self._steps = watcher, steps
        self._modules: list[Module] = []
        self._calls = 0
        self._largest = 0.0
        self._worst: dict[tuple[RiskKind, int, Site | None, str], tuple[float, float, Module | None]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch_compat.is_being_traced():
            return func(*args, **(kwargs or {}))  # As by `torch.export`, whose tensors have no values.
        if any(map(torch_compat.has_own_dispatch, types)):
            return NotImplemented
        traits = traits_of(func)
        if is_taken_apart(func, args):
            with self:
                return func.decompose(*args, **(kwargs or {}))
        is_forward = self._calls > 0 and torch_compat.current_node() is None and not traits.is_foreach
        if is_forward and traits.is_pointwise and not _is_in_torch_optimizer():
            self._note_singularity(traits.name, args)
        result = func(*args, **(kwargs or {}))
        if is_forward and traits.name in _AUTOCAST_OPS:
            self._note_size("autocast", traits.name, [*leaves(args, Tensor), *leaves(result, Tensor)])
        return result

    def _note(self, kind: RiskKind, op: str, value: float, closeness: float) -> None:
        module = self._modules[-1] if self._modules else None
        key = kind, id(module), user_site(sys._getframe(1)), op
        if closeness > self._worst.get(key, (0.0,))[0]:
            self._worst[key] = closeness, value, module

    def _note_size(self, kind: RiskKind, op: str, tensors: list[Tensor]) -> None:
        with torch_compat.without_modes():
            largest = max(map(_largest, filter(_is_plain_float, tensors)), default=0.0)
        self._largest = max(self._largest, largest)
        if largest >= NEAR_LIMIT:
            self._note(kind, op, largest, largest / FLOAT16_LIMIT)

    def _note_singularity(self, name: str, args: Any) -> None:
        operand = args[1] if name == "div" else args[0]
        is_root = name == "sqrt" or (name == "pow" and isinstance(args[1], float) and 0 < args[1] < 1)
        is_pole = name in ("div", "reciprocal", "rsqrt", "log", "log2", "log10")
        is_pole |= name == "pow" and isinstance(args[1], int | float) and args[1] < 0
        if not (is_root or is_pole or name in ("acos", "asin", "exp")) or not _is_plain_float(operand):
            return
        with torch_compat.without_modes():
            has_gradient, values = operand.requires_grad, operand.detach().double().flatten()
            values = values[values.isfinite()]
            if name == "exp":
                highest = float(values.max()) if len(values) else 0.0
                if highest > 0.75 * math.log(torch.finfo(operand.dtype).max):
                    self._note("singularity", name, highest, highest / math.log(torch.finfo(operand.dtype).max))
                return
            # Without a gradient a root is safe at 0, and a pole that was hit without harm is there on purpose.
            if not has_gradient:
                values = values[values != 0] if is_pole else values[:0]
            distances = values.abs() if is_root or is_pole else 1 - values.abs()
            if len(distances) and float(distances.min()) < _NEAR_ZERO:
                nearest = float(values[distances.argmin()])
                self._note("singularity", name, nearest, _NEAR_ZERO / max(float(distances.min()), 1e-45))

    def enter_module(self, module: Module, _: Any) -> None:
        if self._watcher.listener.observer is None and not torch_compat.is_being_traced():
            if not self._modules:
                self._calls += 1
                if not len(self._watcher.optimizers) and self._calls > self._steps * _CALLS_PER_STEP:
                    raise SystemExit(0)
            self._modules.append(module)

    def leave_module(self, module: Module, _: Any, result: Any) -> None:
        if self._watcher.listener.observer is None and self._modules and self._modules[-1] is module:
            if torch_compat.current_node() is None and not _has_children(module):
                self._note_size("half", "output", tensors_in(result))
            self._modules.pop()

    def after_update(self) -> None:
        if self._watcher.counts.step >= self._steps:
            raise SystemExit(0)

    def survey(self) -> Survey:
        names = names_of(self._watcher)
        in_autocast = {module for kind, module, _, _ in self._worst if kind == "autocast"}
        risks = []
        for (kind, module_id, site, op), (closeness, value, module) in self._worst.items():
            if kind != "half" or module_id not in in_autocast:
                place = place_of(site)
                where: dict[str, Any] = {"file": place.file, "line": place.line, "expression": place.expression}
                risks.append(Risk(kind=kind, module=names.of(module), op=op, value=value, closeness=closeness, **where))
        return Survey(
            steps=self._watcher.counts.step, module_calls=self._calls, largest=self._largest, risks=tuple(risks)
        )


def _has_children(module: Module) -> bool:
    return next(module.children(), None) is not None


def _is_plain_float(tensor: Any) -> bool:
    return isinstance(tensor, Tensor) and is_plain_float(tensor)


def _largest(tensor: Tensor) -> float:
    low, high = map(float, tensor.detach().aminmax())
    if not -_MASK_SIZE < low <= high < math.inf or low == torch.finfo(tensor.dtype).min:
        values = tensor.detach().float()
        is_real = values.isfinite() & (values > -min(_MASK_SIZE, torch.finfo(tensor.dtype).max))
        return float(values.masked_fill(~is_real, 0).abs().max())
    return max(-low, high)


def _is_in_torch_optimizer() -> bool:
    frame = sys._getframe(2)
    return str(frame.f_globals.get("__name__")).startswith(("torch.optim", "torch.nn.utils.clip_grad"))


def arm(watcher: Watcher, folder: str, steps: int, at_end: list[Callable[[], object]]) -> None:
    surveyor = Surveyor(watcher, steps)
    # Compiled code would hide its operators.
    when_imported(torch_compat.DYNAMO_PACKAGE, torch_compat.stay_eager)
    hooks.register_module_forward_pre_hook(surveyor.enter_module)
    hooks.register_module_forward_hook(surveyor.leave_module, always_call=True)
    watcher.call_after_each_update(surveyor.after_update)
    torch_compat.push_dispatch_mode(surveyor)

    def write() -> None:
        survey = surveyor.survey()
        if survey.module_calls:
            with open(os.path.join(folder, f"headroom-{os.getpid()}.json"), "wb") as file:
                file.write(strict_json.encode(survey))

    at_end.append(write)
