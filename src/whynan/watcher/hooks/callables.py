"""Hooks for the callables that are taped whole: custom Functions, `torch.func`, TorchScript and compiled functions."""

from __future__ import annotations

import sys
import types
from typing import Any

import torch

from whynan.backend import torch_compat
from whynan.backend.patches import OWN_FRAME_HIDDEN, Patches, disguised
from whynan.backend.structures import tensors_in
from whynan.backend.torch_compat import is_being_traced, next_node_number
from whynan.capture import calls
from whynan.support.import_hooks import when_imported
from whynan.support.sites import OWN_FOLDER
from whynan.watcher.checks.compiled_updates import CompiledUpdates
from whynan.watcher.hooks.recorder import Recorder
from whynan.watcher.wrap import paused_hook


class CallHooks:
    """Tapes each of these callables as one entry."""

    def __init__(self, recorder: Recorder, compiled: CompiledUpdates) -> None:
        self.recorder, self.compiled, self.watcher = recorder, compiled, recorder.watcher

    def install(self, patches: Patches) -> None:
        for owner, name in (torch_compat.FUNCTIONAL_CALL, *torch_compat.TRANSFORMS):
            patches.wrap(owner, name, lambda call: paused_hook(self.watcher, call, self._tape_whole))
        patches.wrap(
            torch.jit.ScriptFunction,
            "__call__",
            lambda call: paused_hook(self.watcher, call, self._script_function, "call_script"),
        )
        # No function mode hears of `Variable(x)`, with which older code wraps each batch.
        patches.wrap(
            type(torch.autograd.Variable), "__call__", lambda call: paused_hook(self.watcher, call, self._variable)
        )
        apply = paused_hook(self.watcher, _native_apply, self._custom_function, "apply_function")
        apply.__name__ = "apply"  # The compiler knows an alias of it by this name.
        patches.replace(torch_compat.FunctionBase, "apply", classmethod(torch_compat.hide_from_compiler(apply)))
        patches.wrap(torch.autograd.function.BackwardCFunction, "apply", self._backward_hook)
        patches.on_undo(when_imported(torch_compat.DYNAMO_FRAMES, lambda: self._hook_compiler(patches)))

    def _backward_hook(self, original: Any) -> Any:
        """Only a replay wants to hear of a custom Function's backward."""
        listener = self.watcher.listener

        def apply(*args: Any) -> Any:
            with OWN_FRAME_HIDDEN:
                return (
                    original(*args) if listener.observer is None else listener.observer.apply_backward(original, args)
                )

        return apply

    def _tape_whole(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        recorder = self.recorder
        if is_being_traced():
            return None
        if self.watcher.tapes.current.is_full_or_finished():
            recorder.turn_if_due(args, False)
        random, node = recorder.random_state(), next_node_number()
        return recorder.record(calls.CALL, function, args, kwargs, sys._getframe(1), random, node)

    def _custom_function(self, original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._tape_whole(args[0].apply, args[1:], kwargs)

    def _variable(self, original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_being_traced() or self.watcher.listener.is_untaped:
            return None
        return self.recorder.record(calls.PURE, args[0], args[1:], kwargs, sys._getframe(1))

    def _script_function(self, original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._tape_whole(args[0], args[1:], kwargs)

    def _hook_compiler(self, patches: Patches) -> None:
        """A function mode that is on when compiled code starts gets traced into it, so it has to be off."""

        def make(original: Any) -> Any:
            def compile_hook(context: Any, function: Any) -> Any:
                with self.watcher.fail_open:
                    function = _unhooked(function) if torch_compat.is_compiling_context(context) else function
                compiled = original(context, function)
                with self.watcher.fail_open:
                    if isinstance(compiled, types.FunctionType) and torch_compat.is_compiling_context(context):
                        hook = disguised(paused_hook(self.watcher, compiled, self._compiled), compiled)
                        torch_compat.claim_compiled_wrapper(hook)
                        return hook
                return compiled

            return compile_hook

        patches.wrap(torch_compat.compile_context_class(), "__call__", make)

    def _compiled(self, original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_being_traced():
            return None
        self.recorder.turn_if_due(args, True)
        register = self._tape_whole(original, args, kwargs)
        tape, number = self.watcher.tapes.current, len(self.watcher.tapes.current.entries) - 1
        tape.module_calls += 1
        tape.compiled_calls |= {number}
        if torch.is_grad_enabled():
            tape.training_calls.add(number)
        check_updates = self.compiled.expect()

        def finish(result: Any) -> None:
            register(result)
            if not torch.is_grad_enabled() and tape is self.watcher.tapes.current:
                self.recorder.outputs.note(number, tensors_in(result))
            check_updates()

        return finish


def _unhooked(function: Any) -> Any:
    """torch's own function for a hook on it. The compiler would find nothing to compile in a hook."""
    while (
        isinstance(function, types.FunctionType)
        and function.__code__.co_filename.startswith(OWN_FOLDER)
        and str(function.__module__).startswith("torch.nn.utils")
        and hasattr(function, "__wrapped__")
    ):
        function = function.__wrapped__
    return function


def _native_apply(function: Any, *args: Any, **kwargs: Any) -> Any:
    with OWN_FRAME_HIDDEN:
        return torch_compat.native_apply(function, *args, **kwargs)


torch_compat.hide_from_compiler(_native_apply)
