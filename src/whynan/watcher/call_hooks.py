"""Hooks for the calls that are taped whole: root modules, custom Functions, compiled callables, clipping."""

from __future__ import annotations

import gc
import sys
import types
import weakref
from collections.abc import Callable
from functools import partial
from threading import get_ident
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from whynan import torch_compat
from whynan.import_hooks import when_imported
from whynan.torch_compat import is_being_traced, next_node_number, without_function_modes
from whynan.watcher import calls, finiteness
from whynan.watcher.optimizers import OptimizerNotes
from whynan.watcher.patches import Patches, disguised, hide_frame
from whynan.watcher.recorder import Recorder
from whynan.watcher.roots import Root
from whynan.watcher.snapshots import UpdateSnapshot, parameters_of
from whynan.watcher.special_calls import SpecialCalls
from whynan.watcher.structures import leaves, tensors_in
from whynan.watcher.tape import ABSENT, Tape, has_storage, strong
from whynan.watcher.updates import Update

# Told of a call that is about to run. May return what to do with its result.
Before = Callable[[Any, tuple[Any, ...], dict[str, Any]], Callable[[Any], object] | None]
_OLD_ATTRIBUTE_BYTES = 16 << 20


def paused_hook(watcher: Any, original: Any, before: Before, observe: str | None = None) -> Any:
    """A hook that runs `original` with the watcher deaf, between `before` and its sequel.

    While the watcher is busy the call goes straight on, or through the observer's method `observe`.
    """

    def hook(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return original(*args, **kwargs)
        if watcher.listening != get_ident():
            try:
                if observe is None or watcher.observer is None:
                    return original(*args, **kwargs)
                return getattr(watcher.observer, observe)(original, args, kwargs)
            except BaseException as error:
                hide_frame(error)
                raise
        depth = watcher.pause()
        try:
            try:
                sequel = before(original, args, kwargs)
            except Exception as error:
                sequel = None
                watcher.step_aside(error)
            try:
                result = original(*args, **kwargs)
            except BaseException as error:
                hide_frame(error)
                raise
            if sequel is not None:
                try:
                    sequel(result)
                except Exception as error:
                    watcher.step_aside(error)
            return result
        finally:
            watcher.resume(depth)

    return hook


class CallHooks:
    def __init__(self, recorder: Recorder, special: SpecialCalls) -> None:
        self.recorder, self.special, self.watcher = recorder, special, recorder.watcher
        self._has_sought_optimizers = False

    def install(self, patches: Patches) -> None:
        def wrap(owner: Any, name: str, before: Before, observe: str | None = None) -> None:
            patches.wrap(owner, name, lambda original: paused_hook(self.watcher, original, before, observe))

        wrap(Module, "__call__", self._module, "call_module")
        patches.wrap(Module, "__setattr__", self._attribute_hook)
        wrap(*torch_compat.FUNCTIONAL_CALL, self._callable)
        apply = paused_hook(self.watcher, _native_apply, self._custom_function, "apply_function")
        apply.__name__ = "apply"  # The compiler knows an alias of it by this name.
        patches.replace(torch_compat.FunctionBase, "apply", classmethod(torch_compat.hide_from_compiler(apply)))
        wrap(Module, "zero_grad", self._zero_grad)
        wrap(torch.optim.Optimizer, "zero_grad", self._zero_grad)
        for owner in (torch.nn.utils, torch.nn.utils.clip_grad):
            for name in ("clip_grad_norm_", "clip_grad_value_"):
                patches.wrap(owner, name, self._clip_hook)
        wrap(torch.amp.GradScaler, "scale", self._scale)
        wrap(torch.amp.GradScaler, "unscale_", self._unscale)
        wrap(torch.amp.GradScaler, "update", lambda *_: None)
        patches.on_undo(when_imported(torch_compat.DYNAMO_FRAMES, lambda: self._hook_compiler(patches)))

    def _module(self, original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        recorder, watcher = self.recorder, self.watcher
        module, inputs = args[0], args[1:]
        root = watcher.roots.by_id.get(id(module))
        tape = watcher.tape
        is_routine = root is not None and root.tape is tape and tape.training_calls and not tape.updated_by_hand
        if root is None or not is_routine or (not tape.module_calls % 16 and tape.is_full_or_finished()):
            # A routine call skips this. Stand-in tensors are never held, so at worst it cannot be replayed.
            if is_being_traced():
                return None
            with without_function_modes():
                recorder.turn_if_due(inputs, True)
                root, tape = self._enter(module, inputs, kwargs), watcher.tape
        random = recorder.random_state() if root.may_be_random else None
        number = len(tape.entries)
        reference = strong(module) if root.is_small else root.alive
        recorder.append(calls.MODULE, reference, inputs, kwargs, sys._getframe(2), random, next_node_number())
        tape.module_calls += 1
        with_grad = tape.entries[number][4].grad
        if with_grad and root.has_weights:
            tape.training_calls.add(number)
        if with_grad and root.writes_inputs is False and not root.is_compiled:
            return partial(recorder.register, tape, number)
        return None if is_being_traced() else self._watch_module_closely(root, tape, number, (inputs, kwargs))

    def _enter(self, module: Module, inputs: tuple[Any, ...], kwargs: dict[str, Any]) -> Root:
        watcher, tape = self.watcher, self.watcher.tape
        root = watcher.roots.by_id.get(id(module))
        if root is None or root.is_lazy:
            root = watcher.roots.add(module)
            self.recorder.accelerators |= root.accelerators
        if root.tape is not tape:
            watcher.roots.enter(root, tape)
        if not tape.training_calls and root.has_weights and torch.is_grad_enabled() and not tape.has_batch:
            watcher.history.inputs_of(id(module)).note(named_inputs(inputs, kwargs))
        return root

    def _watch_module_closely(self, root: Root, tape: Tape, number: int, arguments: Any) -> Any:
        recorder = self.recorder
        versions = []
        if root.writes_inputs is not False:
            with without_function_modes():
                for tensor in tensors_in(arguments):
                    if has_storage(tensor) and not tensor.is_inference():
                        versions.append((tensor, torch_compat.version_of(tensor)))
                        if tape.holder_of(tensor) is not None:
                            tape.copy_before_write(tensor, is_state=False)
        check_updates = self._unseen_update_check() if root.is_compiled else None

        def finish(result: Any) -> None:
            recorder.register(tape, number, result)
            with without_function_modes():
                root.writes_inputs = root.writes_inputs or any(torch_compat.version_of(t) != v for t, v in versions)
                # A loss or metric without weights only measures what a model made.
                is_model = root.has_weights or tape.module_calls == 1
                if is_model and not (torch.is_grad_enabled() or root.is_metric) and tape is self.watcher.tape:
                    recorder.outputs.note(number, tensors_in(result))
                if check_updates is not None:
                    check_updates()

        return finish

    def _tape_whole(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        recorder = self.recorder
        if is_being_traced():
            return None
        if self.watcher.tape.is_full_or_finished():
            recorder.turn_if_due(args, False)
        random, node = recorder.random_state(), next_node_number()
        tape = recorder.append(calls.CALL, function, args, kwargs, sys._getframe(1), random, node)
        number = len(tape.entries) - 1
        return lambda result: recorder.register(tape, number, result)

    def _callable(self, original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._tape_whole(original, args, kwargs)

    def _custom_function(self, original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._tape_whole(args[0].apply, args[1:], kwargs)

    def _hook_compiler(self, patches: Patches) -> None:
        """A function mode that is on when compiled code starts gets traced into it, so it has to be off."""

        def make(original: Any) -> Any:
            def compile_hook(context: Any, function: Any) -> Any:
                compiled = original(context, function)
                try:
                    if isinstance(compiled, types.FunctionType) and torch_compat.is_compiling_context(context):
                        hook = disguised(paused_hook(self.watcher, compiled, self._compiled), compiled)
                        torch_compat.claim_compiled_wrapper(hook)
                        return hook
                except Exception as error:
                    self.watcher.step_aside(error)
                return compiled

            return compile_hook

        patches.wrap(torch_compat.compile_context_class(), "__call__", make)

    def _compiled(self, original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_being_traced():
            return None
        self.recorder.turn_if_due(args, True)
        register = self._tape_whole(original, args, kwargs)
        tape, number = self.watcher.tape, len(self.watcher.tape.entries) - 1
        tape.module_calls += 1
        tape.compiled_calls |= {number}
        if torch.is_grad_enabled():
            tape.training_calls.add(number)
        check_updates = self._unseen_update_check()

        def finish(result: Any) -> None:
            register(result)
            if not torch.is_grad_enabled() and tape is self.watcher.tape:
                self.recorder.outputs.note(number, tensors_in(result))
            check_updates()

        return finish

    def _unseen_update_check(self) -> Callable[[], None]:
        """Compiled code may step an optimizer without its hooks. The versions of its parameters give that away."""
        updates, count = self.recorder.updates, self.watcher.updates
        if not self._has_sought_optimizers:
            # One that was built before a `watch` block shows itself to no hook, if it only steps in compiled code.
            self._has_sought_optimizers = True
            for found in () if len(updates.notes) else gc.get_objects():
                if issubclass(type(found), torch.optim.Optimizer) and "param_groups" in vars(found):
                    updates.notes_of(found)
        marks = [(o, notes, _version_mark(o), _snapshot_if_cheap(o, notes)) for o, notes in updates.notes.items()]

        def check() -> None:
            for optimizer, notes, mark, snapshot in marks if self.watcher.updates == count else ():
                if _version_mark(optimizer) != mark:
                    notes.review(optimizer)
                    notes.steps_when_compiled = True
                    updates.finish(Update(optimizer, notes, snapshot=snapshot, check_afterwards=True))

        return check

    def _zero_grad(self, original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        watcher = self.watcher
        watcher.losses = []
        # Before any backward pass it changes nothing in a replay, which starts without gradients.
        if watcher.tape.passes and not watcher.tape.updated_by_hand:
            self.recorder.append(calls.GRADIENTS, original, args, kwargs, sys._getframe(1))

    def _clip_hook(self, original: Any) -> Any:
        def before(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            # The parameters are no inputs to copy or to number.
            parameters = _weakly([args[0]] if isinstance(args[0], Tensor) else args[0])
            function = lambda *rest, **named: original(parameters(), *rest, **named)  # noqa: E731
            tape = self.recorder.append(calls.GRADIENTS, function, args[1:], kwargs, sys._getframe(1))
            number = len(tape.entries) - 1
            return lambda result: self.recorder.register(tape, number, result)

        paused = torch_compat.hide_from_compiler(paused_hook(self.watcher, original, before))

        def hook(parameters: Any, *args: Any, **kwargs: Any) -> Any:
            if isinstance(parameters, types.GeneratorType) and self.watcher.listening == get_ident():
                # An exhausted generator is passed on as it is, for torch to warn about.
                parameters = list(parameters) or parameters
            try:
                return paused(parameters, *args, **kwargs)
            except BaseException as error:
                hide_frame(error)
                raise

        return hook

    def _scale(self, original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        scaler, outputs = args[0], args[1] if len(args) > 1 else kwargs["outputs"]
        if not scaler.is_enabled():
            return None
        tape = self.recorder.append(calls.SCALE, None, (outputs,), None, sys._getframe(1))
        number = len(tape.entries) - 1
        losses = [tensor for tensor in tensors_in(outputs) if tensor.numel() == 1]
        self.special.unscaled = [(self.recorder.slot_of(loss), finiteness.figure_of(loss)) for loss in losses]

        def finish(result: Any) -> None:
            self.recorder.register(tape, number, result)
            scale = torch_compat.scale_tensor(scaler)
            tape.loss_scale = None if scale is None else finiteness.figure_of(scale)

        return finish

    def _unscale(self, original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if args[0].is_enabled():
            optimizer = args[1] if len(args) > 1 else kwargs["optimizer"]
            self.recorder.append(calls.UNSCALE, _weakly(parameters_of(optimizer)), (), None, sys._getframe(1))

    def _attribute_hook(self, original: Any) -> Any:
        watcher, note = self.watcher, torch_compat.hide_from_compiler(CallHooks._note_attribute, callees_too=True)

        def hook(module: Module, name: str, value: Any) -> None:
            if id(module) in watcher.roots.members and watcher.owner == get_ident() and watcher.observer is None:
                try:
                    note(self, module, name, value)
                except Exception as error:
                    watcher.step_aside(error)
            try:
                original(module, name, value)
            except BaseException as error:
                hide_frame(error)
                raise

        return hook

    def _note_attribute(self, module: Module, name: str, value: Any) -> None:
        watcher, tape = self.watcher, self.watcher.tape
        table = torch_compat.table_holding(module, name)
        old = table.get(name, ABSENT)
        is_property = isinstance(getattr(type(module), name, None), property)
        if old is value or is_property or isinstance(value, Module | torch.nn.Parameter) or is_being_traced():
            return
        with without_function_modes():
            if isinstance(old, Tensor):
                if old.numel() * old.element_size() > _OLD_ATTRIBUTE_BYTES:
                    return
                old = old if old.grad_fn is None else old.detach()
            tape.attributes.setdefault((id(table), name), (table, old))
            if watcher.listening == watcher.owner:
                kept = (value,) if isinstance(value, Tensor) else ()
                target = (table, name, None if kept else value)
                self.recorder.append(calls.SET_ATTRIBUTE, target, kept, None, sys._getframe(1))


def named_inputs(args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> list[tuple[str, Any]]:
    if len(args) == 1 and not kwargs and type(args[0]) is Tensor:
        return [("input", args[0])]
    named = [(f"input {index}" if len(args) > 1 else "input", value) for index, value in enumerate(args)]
    return [leaf for name, value in (*named, *(kwargs or {}).items()) for leaf in leaves(value, name, objects=1)]


def _native_apply(function: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return torch_compat.native_apply(function, *args, **kwargs)
    except BaseException as error:
        hide_frame(error)
        raise


torch_compat.hide_from_compiler(_native_apply)


def _weakly(tensors: Any) -> Callable[[], list[Tensor]]:
    references = list(map(weakref.ref, tensors))
    return lambda: [tensor for reference in references if (tensor := reference()) is not None]


def _version_mark(optimizer: Any) -> int:
    ends = [group["params"][end] for group in optimizer.param_groups if group["params"] for end in (0, -1)]
    return sum(map(torch_compat.version_of, ends))


def _snapshot_if_cheap(optimizer: Any, notes: OptimizerNotes) -> UpdateSnapshot | None:
    """On an accelerator the copies would cost as many launches as the compiler saves, so only before a first step."""
    if notes.needs_review:
        notes.review(optimizer)
    is_due = notes.needs_review or (notes.steps_when_compiled and optimizer.param_groups[0]["params"][0].is_cpu)
    return UpdateSnapshot(optimizer, to_host=False) if is_due and notes.fits_each_step() else None
