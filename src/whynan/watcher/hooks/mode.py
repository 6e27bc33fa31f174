"""The function mode, which hears the torch calls that the script makes outside modules. This is the hot path."""

from __future__ import annotations

from sys import _getframe
from threading import get_ident
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter
from torch.overrides import TorchFunctionMode

from whynan.backend import torch_compat
from whynan.backend.patches import Patches
from whynan.backend.torch_compat import function_modes_on, pop_function_mode, push_function_mode
from whynan.capture import calls
from whynan.capture.calls import GRADIENT_READ, IGNORED, KINDS, PURE
from whynan.capture.tape import MAX_ENTRIES
from whynan.watcher.hooks import fast_paths
from whynan.watcher.hooks.recorder import Recorder
from whynan.watcher.hooks.special_calls import LEAVE_OUT, SpecialCalls
from whynan.watcher.stretches import BACKWARD_PASS

_COMPUTING = (PURE, calls.RANDOM, calls.MAYBE_WRITE, calls.BACKWARD)
# Calls on a parameter that a hand-written update makes without starting the next forward pass.
_HARMLESS = ("__get__", "detach")
# An untaped stretch after backward begins with a look at the gradients, which costs as much as taping this many calls.
_CALLS_TO_CHECK_GRADIENTS = 16
# Most programs do nothing between backward and the update, so that stretch is measured only now and again.
_PASSES_BETWEEN_LOOKS = 5


class RecordingMode(TorchFunctionMode):
    """Tapes each torch call that it hears, and passes it on unchanged."""

    def __init__(self, recorder: Recorder, special: SpecialCalls) -> None:
        super().__init__()
        self._recorder, self._watcher, self._special = recorder, recorder.watcher, special
        self._listener = recorder.watcher.listener
        self._is_costly_after_backward = False

    def install(self, patches: Patches) -> None:
        for module in torch_compat.PYTHON_FUNCTION_MODULES:
            patches.wrap(module, "handle_torch_function", self._shortcut)
        self._listener.listen_through(self)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        watcher, listener = self._watcher, self._listener
        try:
            kind = KINDS[func]
        except Exception:
            kind = IGNORED  # An unhashable callable.
        if kind == IGNORED or listener.listening != get_ident():
            if func is fast_paths.FIRST_CALL:
                try:
                    fast_paths.keep_open(self, _getframe(1))
                except Exception as error:
                    watcher.disable_after_error(error)
            try:
                return func(*args, **kwargs) if kwargs else func(*args)
            except BaseException as error:
                error.__traceback__ = error.__traceback__.tb_next  # type: ignore[union-attr]
                raise
        if kind == GRADIENT_READ:
            if type(args[0]) is Parameter:
                gradient = func(*args)
                try:
                    self._recorder.read_gradient(func, args, gradient)
                except Exception as error:
                    watcher.disable_after_error(error)
                return gradient
            kind = PURE
        listener.begin_call()
        recorder, tape = self._recorder, watcher.tapes.current
        number = afterwards = None
        try:
            try:
                if tape.updated_by_hand or len(tape.entries) > MAX_ENTRIES:
                    recorder.turn_if_due(args if kind in _COMPUTING and func.__name__ not in _HARMLESS else (), False)
                # By way of the shortcut, its frame and that of torch's function lie in between.
                frame = _getframe(1 if types is not None else 3)
                if kind == PURE and not (kwargs and "out" in kwargs and kwargs["out"] is not None):
                    number = recorder.append(kind, func, args, kwargs, frame)
                else:
                    afterwards = self._special.hear(kind, func, args, kwargs or {}, frame)
                    if afterwards is LEAVE_OUT:
                        return None if func.__name__ in ("__setitem__", "__set__") else args[0]
            except Exception as error:
                watcher.disable_after_error(error)
            try:
                result = func(*args, **kwargs) if kwargs else func(*args)
            except BaseException as error:
                error.__traceback__ = error.__traceback__.tb_next  # type: ignore[union-attr]
                raise
            try:
                if number is not None:
                    recorder.register_last(result)
                elif callable(afterwards):
                    afterwards(result)
            except Exception as error:
                watcher.disable_after_error(error)
            return result
        finally:
            listener.end_call()

    def _shortcut(self, original: Any) -> Any:
        """torch's Python functions find their way to a mode by a general route that costs more than most operators."""
        hear, watcher, backward = self.__torch_function__, self._watcher, Tensor.backward
        listener = self._listener

        def handle_torch_function(public_api: Any, relevant_args: Any, *args: Any, **kwargs: Any) -> Any:
            if not is_dynamo_compiling() and function_modes_on():
                top = pop_function_mode()
                try:
                    if top is self:
                        result = hear(public_api, None, args, kwargs)
                        if public_api is backward:
                            try:
                                self._after_backward()
                            except Exception as error:
                                watcher.disable_after_error(error)
                        return result
                finally:
                    if top is self and listener.is_untaped and listener.listening == get_ident():
                        listener.put_mode_aside()
                    else:
                        push_function_mode(top)
            return original(public_api, relevant_args, *args, **kwargs)

        return handle_torch_function

    def _after_backward(self) -> None:
        """Only here can the mode step out: anywhere else inside a call, torch puts it back."""
        is_due = self._is_costly_after_backward or self._watcher.counts.passes % _PASSES_BETWEEN_LOOKS == 1
        if is_due and self._listener.is_listening:
            stretches = self._watcher.stretches
            stretches.begin(BACKWARD_PASS, -_CALLS_TO_CHECK_GRADIENTS, self._recorder.by_hand.allows_untaped)
            self._is_costly_after_backward = stretches.costly_after(BACKWARD_PASS) is not None


def _pass_on(mode: RecordingMode, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """What the compiler traces if it ever finds the mode on, as after an error of the watcher's."""
    return func(*args, **(kwargs or {}))


torch_compat.hide_from_compiler(RecordingMode.__torch_function__, _pass_on, callees_too=True)
torch_compat.hide_from_compiler(RecordingMode._after_backward, callees_too=True)
