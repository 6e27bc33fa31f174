"""Hooks on modules. A root's call is taped whole, and an attribute that it sets is kept so that it can be put back."""

from __future__ import annotations

import sys
from threading import get_ident
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from whynan.backend import torch_compat
from whynan.backend.optimizers import parameters_of
from whynan.backend.patches import OWN_FRAME_HIDDEN, Patches, hide_frame
from whynan.backend.random_state import random_state
from whynan.backend.structures import tensors_in
from whynan.backend.tensors import has_storage
from whynan.backend.torch_compat import is_being_traced, next_node_number, without_function_modes
from whynan.capture import calls
from whynan.capture.tape import ABSENT, Tape
from whynan.watcher import threads
from whynan.watcher.checks.compiled_updates import CompiledUpdates
from whynan.watcher.checks.outputs import maxima, may_be_alarming
from whynan.watcher.hooks.recorder import Recorder
from whynan.watcher.listener import BUSY
from whynan.watcher.roots import Root
from whynan.watcher.wrap import noting_hook

_OLD_ATTRIBUTE_BYTES = 16 << 20
_CALLS_BETWEEN_LOOKS = 16
# Taping a module call without gradients costs about as much as this many other calls.
_CALLS_PER_MODULE_CALL = 6
# After this many, the tape turns and the buffers are checked.
_UNTAPED_CALLS = 128


class ModuleHooks:
    """Tapes the calls of root modules, and the attributes that they set."""

    def __init__(self, recorder: Recorder, compiled: CompiledUpdates) -> None:
        self.recorder, self.compiled, self.watcher = recorder, compiled, recorder.watcher

    def install(self, patches: Patches) -> None:
        patches.wrap(Module, "__call__", self._call_hook)
        patches.wrap(Module, "__setattr__", self._attribute_hook)
        for name in ("register_forward_hook", "register_forward_pre_hook"):
            patches.wrap(Module, name, lambda original: noting_hook(self.watcher, original, self._hook_added))

    def _hook_added(self, args: Any, kwargs: Any, handle: Any) -> None:
        """A module that adds a hook during its call, as Transformers' do on the first, adds it again in a replay."""
        watcher, hooks = self.watcher, handle.hooks_dict_ref()
        if (
            watcher.listener.listening == BUSY
            and watcher.listener.owner == get_ident()
            and id(args[0]) in watcher.roots.members
        ):
            watcher.tapes.current.attributes.setdefault((id(hooks), handle.id), (hooks, ABSENT))

    def _call_hook(self, original: Any) -> Any:
        """`paused_hook`, with a code object of its own and the module in a variable called `self`.

        torch's profiler takes every frame that runs the code of `Module.__call__` for one, and crashes without it.
        """
        watcher, tape_call, follow = self.watcher, self._module, self._follow_if_abandoned
        listener = watcher.listener

        def hook(self: Module, /, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                return original(self, *args, **kwargs)
            if listener.listening == BUSY and listener.observer is None:
                # A layer inside a root, which is nearly every call.
                try:
                    return original(self, *args, **kwargs)
                except BaseException as error:
                    hide_frame(error)
                    raise
            depth = afterwards = None
            try:
                if 0 < listener.listening != get_ident():
                    try:
                        follow(self)
                    except Exception as error:
                        watcher.disable_after_error(error)
                if listener.listening == get_ident():
                    depth = listener.pause()
                    try:
                        afterwards = tape_call(self, args, kwargs)
                    except Exception as error:
                        watcher.disable_after_error(error)
                try:
                    if depth is None and listener.observer is not None:
                        return listener.observer.call_module(original, (self, *args), kwargs)
                    result = original(self, *args, **kwargs)
                except BaseException as error:
                    hide_frame(error)
                    raise
                if afterwards is not None:
                    try:
                        afterwards(result)
                    except Exception as error:
                        watcher.disable_after_error(error)
                return result
            finally:
                if depth is not None:
                    listener.resume(depth)

        return hook

    def _follow_if_abandoned(self, module: Module) -> None:
        """Inference, or training without an optimizer, on another thread while the watched one only waits."""
        watcher = self.watcher
        if watcher.listener.observer is not None or (
            watcher.tapes.current.training_calls and not watcher.tapes.current.passes
        ):
            return
        if not threads.is_idle(watcher.listener.owner):
            return
        if watcher.counts.passes or len(watcher.optimizers):
            # Otherwise it only serves the watched thread's training, as a thread that prepares batches does.
            trained = {id(weight) for weight in module.parameters() if weight.requires_grad}
            owned = (map(id, parameters_of(optimizer)) for optimizer, _ in watcher.optimizers.items())
            if not (trained and is_grad_enabled() and all(map(trained.isdisjoint, owned))):
                return
        watcher.follow_thread()

    def _module(self, module: Module, inputs: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        recorder, watcher = self.recorder, self.watcher
        root, tape = watcher.roots.by_id.get(id(module)), watcher.tapes.current
        if watcher.stretches.current is not None:
            is_quiet = watcher.listener.is_untaped and not is_grad_enabled()
            if is_quiet and root is not None and self._can_go_untaped(root, tape):
                return self._untaped(root, tape, inputs, kwargs)
            if root is not None and root.is_loss:
                watcher.stretches.end_at_loss()
            else:
                watcher.stretches.end()
        # A routine call skips this. A tracer's tensors are never held, so at worst it cannot be replayed.
        if (
            root is None
            or root.turn != watcher.tapes.turns
            or not tape.training_calls
            or tape.updated_by_hand
            or (not tape.module_calls % _CALLS_BETWEEN_LOOKS and tape.is_full_or_finished())
        ):
            if is_being_traced():
                return None
            with without_function_modes():
                root, tape = self._enter(module, inputs, kwargs), watcher.tapes.current
        random = recorder.random_state() if root.may_be_random else None
        number = recorder.append(calls.MODULE, root.alive, inputs, kwargs, sys._getframe(2), random, next_node_number())
        tape.module_calls += 1
        if tape.entries[number][4].grad:
            if root.has_weights:
                tape.training_calls.add(number)
            if (
                root.writes_inputs is False
                and not root.is_compiled
                and (0 <= root.first_trained < (watcher.counts.updates or watcher.counts.step) or not root.has_weights)
            ):
                return recorder.register_last
        return None if is_being_traced() else self._watch_closely(root, tape, number, (inputs, kwargs))

    def _can_go_untaped(self, root: Root, tape: Tape) -> bool:
        """A root's first call on each tape is taped, which keeps its buffers under watch."""
        following = root.costly_stretch
        if following is None or following.needs_taping or following.written:
            return False
        is_routine = (
            root.turn == self.watcher.tapes.turns and tape.untaped_calls < _UNTAPED_CALLS and not root.is_compiled
        )
        return is_routine and not (tape.updated_by_hand or is_being_traced())

    def _untaped(self, root: Root, tape: Tape, inputs: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A call without gradients, in an untaped stretch. It is taped after all if it returns NaN or +inf."""
        recorder, watcher = self.recorder, self.watcher
        random = random_state(recorder.accelerators) if root.may_be_random else None

        def finish(result: Any) -> None:
            if not may_be_alarming(result):
                tape.untaped_calls += 1
                tape.calls_before += 1
            elif tape is watcher.tapes.current:
                watcher.stretches.end()
                number = recorder.append(calls.MODULE, root.alive, inputs, kwargs, sys._getframe(1), random)
                tape.module_calls += 1
                self._watch_closely(root, tape, number, ())(result)

        return finish

    def _enter(self, module: Module, inputs: tuple[Any, ...], kwargs: dict[str, Any]) -> Root:
        watcher = self.watcher
        if watcher.tapes.current.entries or watcher.tapes.current.updated_by_hand:
            self.recorder.turn_if_due(inputs, True)
        root, tape = watcher.roots.by_id.get(id(module)), watcher.tapes.current
        if root is None or root.is_lazy:
            root = watcher.roots.add(module)
            self.recorder.accelerators |= root.accelerators
        if root.turn != watcher.tapes.turns:
            root.turn = watcher.tapes.turns
            if root.is_small:
                tape.kept_alive.append(module)
            if root.has_state:
                watcher.roots.keep_state(root, tape)
        if not (tape.training_calls or tape.has_batch) and root.has_weights and is_grad_enabled():
            watcher.history.note_call(id(module), inputs, kwargs)
        return root

    def _watch_closely(self, root: Root, tape: Tape, number: int, arguments: Any) -> Any:
        recorder = self.recorder
        versions = []
        if root.writes_inputs is not False:
            with without_function_modes():
                for tensor in tensors_in(arguments):
                    if has_storage(tensor) and not tensor.is_inference():
                        versions.append((tensor, torch_compat.version_of(tensor)))
                        if tape.holder_of(tensor) is not None:
                            tape.copy_before_write(tensor, is_state=False)
        check_updates = self.compiled.expect() if root.is_compiled else None

        def finish(result: Any) -> None:
            recorder.register(tape, number, result)
            with without_function_modes():
                root.writes_inputs = root.writes_inputs or any(torch_compat.version_of(t) != v for t, v in versions)
                # A loss or metric without weights only measures what a model made.
                is_model = root.has_weights or (tape.module_calls == 1 and not root.is_loss)
                if is_model and not (is_grad_enabled() or root.is_metric) and tape is self.watcher.tapes.current:
                    recorder.outputs.note(number, tensors_in(result), root)
                elif is_model and is_grad_enabled() and root.first_trained in (-1, self.watcher.counts.step):
                    # Each call replaces the last, whose batch the script may have dropped.
                    root.training_maxima, root.first_trained = maxima(tensors_in(result)), self.watcher.counts.step
                if check_updates is not None:
                    check_updates()
                if not (is_grad_enabled() or root.is_loss):
                    self.watcher.stretches.begin(root.alive(), _CALLS_PER_MODULE_CALL)
                    root.costly_stretch = self.watcher.stretches.costly_after(root.alive())

        return finish

    def _attribute_hook(self, original: Any) -> Any:
        watcher, note = self.watcher, torch_compat.hide_from_compiler(ModuleHooks._note_attribute, callees_too=True)

        def hook(module: Module, name: str, value: Any) -> None:
            # Trainers call `train()` on every step, which sets each module's flag to what it was.
            is_news = id(module) in watcher.roots.members and (
                name != "training" or module.__dict__.get(name) is not value
            )
            if is_news and watcher.listener.owner == get_ident() and watcher.listener.observer is None:
                with watcher.fail_open:
                    note(self, module, name, value)
            with OWN_FRAME_HIDDEN:
                original(module, name, value)

        return hook

    def _note_attribute(self, module: Module, name: str, value: Any) -> None:
        watcher, tape = self.watcher, self.watcher.tapes.current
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
            if watcher.listener.listening == watcher.listener.owner:
                if isinstance(value, Tensor) and value.grad_fn is not None:
                    watcher.stretches.note_held_graph(torch_compat.node_number(value.grad_fn))
                kept = (value,) if isinstance(value, Tensor) else ()
                target = (table, name, None if kept else value)
                self.recorder.append(calls.SET_ATTRIBUTE, target, kept, None, sys._getframe(1))
