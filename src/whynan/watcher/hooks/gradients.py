"""Hooks on what changes gradients outside backward: clearing, clipping, and a GradScaler's scaling."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from functools import partial
from threading import get_ident
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from whynan.backend import torch_compat
from whynan.backend.optimizers import parameters_of
from whynan.backend.patches import OWN_FRAME_HIDDEN, Patches, hide_frame
from whynan.backend.structures import Slot, tensors_in
from whynan.backend.tensors import pending_scalar, squared_norms
from whynan.capture import calls
from whynan.watcher import threads
from whynan.watcher.hooks.recorder import Recorder
from whynan.watcher.hooks.special_calls import SpecialCalls
from whynan.watcher.listener import BUSY
from whynan.watcher.wrap import Before, noting_hook, paused_hook, wrap_scalers


class GradientHooks:
    """Tapes these calls, so that a replay ends with the same gradients."""

    def __init__(self, recorder: Recorder, special: SpecialCalls) -> None:
        self.recorder, self.special, self.watcher = recorder, special, recorder.watcher

    def install(self, patches: Patches) -> None:
        def wrap(owner: Any, name: str, before: Before | None = None) -> None:
            patches.wrap(owner, name, lambda original: paused_hook(self.watcher, original, before))

        wrap(Module, "zero_grad", self._zero_grad)
        wrap(torch.optim.Optimizer, "zero_grad", self._zero_grad)
        for owner in (torch.nn.utils, torch.nn.utils.clip_grad):
            for name in ("clip_grad_norm_", "clip_grad_value_"):
                patches.wrap(owner, name, lambda original: self._listing_hook(original, "parameters", self._clip))
        # The two halves of a clip, which Accelerate calls one by one.
        for name, first, before in (
            ("get_total_norm", "tensors", self._measure),
            ("clip_grads_with_norm_", "parameters", self._clip),
        ):
            patches.wrap(torch.nn.utils, name, partial(self._listing_hook, first=first, before=before))
        for name, hear in (("scale", self._scale), ("unscale_", self._unscale), ("update", None)):
            wrap_scalers(self.watcher, patches, name, partial(paused_hook, self.watcher, before=hear))
        patches.wrap(*torch_compat.NODE_OF_EDGE, lambda original: noting_hook(self.watcher, original, self._edge_taken))
        patches.wrap(*torch_compat.RUN_BACKWARD, self._engine_hook)

    def _edge_taken(self, args: tuple[Any, ...], kwargs: dict[str, Any], node: Any) -> None:
        """A pipeline lets go of a stage's output, and later starts backward from its place in the graph."""
        tape = self.watcher.tapes.current
        tensor: Any = args[0] if args else kwargs["t"]
        known = tape.known.get(id(tensor))
        output = tensor.output_nr
        if known is not None and known[0]() is tensor and known[1] is not None and self.watcher.listener.is_listening:
            tape.edges = {**tape.edges, (torch_compat.node_number(node), output): known[1]}

    def _engine_hook(self, original: Any) -> Any:
        taped = torch_compat.hide_from_compiler(paused_hook(self.watcher, original, self._unheard_backward))
        unheard, listener = noting_hook(self.watcher, taped, self._follow_backward), self.watcher.listener
        torch_compat.hide_from_compiler(unheard)

        def run_backward(*args: Any, **kwargs: Any) -> Any:
            # Nearly every pass comes by way of the mode, which has taped it.
            is_heard = not is_dynamo_compiling() and listener.listening == BUSY and listener.owner == get_ident()
            try:
                return (original if is_heard else unheard)(*args, **kwargs)
            except BaseException as error:
                hide_frame(error)
                raise

        return run_backward

    def _unheard_backward(self, original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The mode misses a pass in an untaped stretch, one from edges, and in older torch `autograd.backward`."""
        watcher = self.watcher
        watcher.stretches.end(carries_gradients=True)
        if not kwargs.get("accumulate_grad"):
            return None
        roots = [root if isinstance(root, Tensor) else self._slot_of_edge(root) for root in args[0]]
        if any(root is None for root in roots):
            return None
        options = {"retain_graph": args[2], "create_graph": args[3]} | ({"inputs": args[4]} if args[4] else {})
        return self.special.hear(calls.BACKWARD, torch.autograd.backward, (roots, args[1]), options, sys._getframe(1))

    def _slot_of_edge(self, edge: Any) -> Slot | None:
        return self.watcher.tapes.current.edges.get((torch_compat.node_number(edge.node), edge.output_nr))

    def _follow_backward(self, *_: Any) -> None:
        """With no module and no optimizer, a backward pass is the only sign that training has moved to a thread."""
        watcher = self.watcher
        if (
            watcher.listener.owner != get_ident()
            and not len(watcher.optimizers)
            and threads.is_idle(watcher.listener.owner)
        ):
            watcher.follow_thread()

    def _zero_grad(self, original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        watcher = self.watcher
        watcher.pending.set_losses_aside()
        # Before any backward pass it changes nothing in a replay, which starts without gradients.
        if watcher.tapes.current.passes and not watcher.tapes.current.updated_by_hand:
            clear = partial(_call_if_alive, original, weakref.ref(args[0]))
            self.recorder.append(calls.GRADIENTS, clear, args[1:], kwargs, sys._getframe(1))

    def _clip(self, original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # The parameters are no inputs to copy or to number.
        parameters = self.watcher.tapes.current.hold_weakly([args[0]] if isinstance(args[0], Tensor) else args[0])
        if original.__name__ == "clip_grad_value_":
            self._note_norm_of([weight.grad for weight in parameters() if weight.grad is not None])
        function = lambda *rest, **named: original(parameters(), *rest, **named)  # noqa: E731
        return self._noting_norm(self.recorder.record(calls.GRADIENTS, function, args[1:], kwargs, sys._getframe(1)))

    def _note_norm_of(self, gradients: list[Tensor]) -> None:
        """For a clip that does not return the norm."""
        with torch_compat.without_function_modes():
            squares = squared_norms(gradients)
            if len(squares) == 1:
                self.watcher.pending.note_clipping(squares[0] ** 0.5)

    def _measure(self, original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._noting_norm(self.recorder.record(calls.GRADIENTS, original, args, kwargs, sys._getframe(1)))

    def _noting_norm(self, register: Callable[[Any], None]) -> Callable[[Any], None]:
        def finish(norm: Any) -> None:
            register(norm)
            if type(norm) is Tensor:
                self.watcher.pending.note_clipping(pending_scalar(norm))

        self.watcher.provenance.clipping_site = self.recorder.site
        return finish

    def _listing_hook(self, original: Any, first: str, before: Before) -> Any:
        """A paused hook that is given its argument `first` by position, and in a form that can be read twice."""
        paused = torch_compat.hide_from_compiler(paused_hook(self.watcher, original, before))

        def hook(*args: Any, **kwargs: Any) -> Any:
            if not args and first in kwargs:
                args = (kwargs.pop(first),)
            with OWN_FRAME_HIDDEN:
                if not args:
                    return original(**kwargs)
                if not isinstance(args[0], Tensor | list | tuple) and self.watcher.listener.listening == get_ident():
                    # torch warns about an exhausted generator, and about nothing else that is empty.
                    args = (list(args[0]) or args[0], *args[1:])
                return paused(*args, **kwargs)

        return hook

    def _scale(self, original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        scaler, outputs = args[0], args[1] if len(args) > 1 else kwargs["outputs"]
        if not scaler.is_enabled():
            return None
        tape, register = (
            self.watcher.tapes.current,
            self.recorder.record(calls.SCALE, None, (outputs,), None, sys._getframe(1)),
        )
        losses = [tensor for tensor in tensors_in(outputs) if tensor.numel() == 1]
        self.special.unscaled = [(self.recorder.slot_of(loss), pending_scalar(loss)) for loss in losses]

        def finish(result: Any) -> None:
            register(result)
            scale = torch_compat.scale_tensor(scaler)
            tape.loss_scale = None if scale is None else pending_scalar(scale)

        return finish

    def _unscale(self, original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if args[0].is_enabled():
            optimizer = args[1] if len(args) > 1 else kwargs["optimizer"]
            parameters = self.watcher.tapes.current.hold_weakly(parameters_of(optimizer))
            self.recorder.append(calls.UNSCALE, parameters, (), None, sys._getframe(1))


def _call_if_alive(method: Any, owner: weakref.ref[Any], *args: Any, **kwargs: Any) -> None:
    """The tape must not keep a model or an optimizer that the script has deleted."""
    if (found := owner()) is not None:
        method(found, *args, **kwargs)
