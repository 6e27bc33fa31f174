"""Run the entries of a tape again."""

from __future__ import annotations

import bisect
import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, MultiheadAttention, RNNBase
from torch.nn.parallel import DistributedDataParallel

from whynan.backend import free_memory, optimizers, torch_compat, world
from whynan.backend.engines import is_engine
from whynan.backend.optimizers import parameters_of, updated_tensors
from whynan.backend.random_state import set_random_state
from whynan.backend.structures import Slot, tensors_in, thaw
from whynan.capture import calls
from whynan.capture.capture import Capture
from whynan.capture.context import Context, autocast_as, choices_as_in
from whynan.capture.history import named_inputs
from whynan.capture.tape import Entry, Tape
from whynan.errors import FAULT_STATUS
from whynan.records import Phase
from whynan.replay import comm_hooks, keeping, updates
from whynan.replay.locator import Locator, ReplayContext, invoke
from whynan.replay.plan import Segment, escapes, plan
from whynan.replay.result import Missing, ReplayResult, Slots
from whynan.replay.sandbox import Sandbox, modules_on
from whynan.replay.undo_mode import EndOfReplay, UndoMode
from whynan.replay.variation import Variation
from whynan.support.messages import say
from whynan.support.sites import Site
from whynan.trace.graph import Where


class Replayer:
    """Runs a captured step once more, in a sandbox. It is also the `ReplayHooks` that the watcher's hooks call."""

    def __init__(self, capture: Capture, undo_mode: UndoMode, variation: Variation | None = None) -> None:
        alarm = capture.alarm
        self._capture, self._alarm, self._undo_mode = capture, alarm, undo_mode
        self._variation = variation or Variation()
        self._replay_context = ReplayContext(invoke.__code__)
        undo_mode.where = self._locator = Locator(self._replay_context)
        undo_mode.progress = capture.progress
        # Threads that train models of their own meanwhile.
        self._bystanders = {seen.thread for seen in capture.optimizers} - {threading.get_ident()}
        roots = modules_on(alarm.tapes)
        roots += [] if alarm.engine is None else [alarm.engine]
        if alarm.tape.compiled_calls:
            # A compiled function may call any module, unseen.
            roots += [module for module, _ in capture.provenance.modules.items()]
        sandbox = Sandbox(alarm.tapes, roots, [] if alarm.optimizer is None else [alarm.optimizer], undo_mode)
        self.result = ReplayResult(sandbox, alarm.optimizer, is_local_to_rank=any(map(is_engine, roots)))
        self._slots = Slots(self.result, alarm.tapes, undo_mode, self._variation)
        self._has_collectives = undo_mode.allows_collectives and world.size() > 1
        self._escapes: dict[tuple[int, int], list[tuple[Slot, int]]] = {}
        self._remade: dict[Slot, Tensor] = {}
        self._update_site: Site | None = None
        self._calls = 0
        self._context: Context | None = None
        self._scale = 1.0
        self._is_scaled = False
        self._is_updating = False
        self._wrappers: list[DistributedDataParallel] = []

    @contextlib.contextmanager
    def playing(self, keep: list[Slot], until: Slot | None = None) -> Iterator[ReplayResult]:
        """Run the step up to its update. The block sees the program as the replay left it."""
        alarm, sandbox = self._alarm, self.result.sandbox
        trained = set() if alarm.optimizer is None else set(map(id, parameters_of(alarm.optimizer)))
        self._remade = {slot: leaf for slot, leaf in alarm.tape.own_leaves().items() if id(leaf) in trained}
        keep = [*keep, *self._remade]
        segments = [] if alarm.has_lost_weights else plan(alarm, keep, until)
        with (
            sandbox.borrowed(),
            self._capture.hooks_routed_to(self),
            self._time_limit(),
        ):
            try:
                with contextlib.suppress(EndOfReplay):
                    self._escapes = escapes(segments)
                    for segment in segments:
                        self._play(segment)
                yield self.result
            finally:
                self.result.values.clear()
                self._slots.forget()

    def _time_limit(self) -> contextlib.AbstractContextManager[None]:
        """A rank whose replay fails leaves the others in a collective, from which no exception can fetch them."""
        if not self._has_collectives:
            return contextlib.nullcontext()
        return self._capture.progress.unless_stalled(_end_stalled_rank)

    def _play(self, segment: Segment) -> None:
        tape, result = segment.tape, self.result
        result.remade |= result.sandbox.rewind_to(tape, self._slots.replaceable)
        self._variation.prepare(result.sandbox)
        recorded = tape.loss_scale
        self._scale = self._variation.loss_scale(1.0 if recorded is None else float(recorded))
        passes = 0
        module_calls = [number for number, entry in enumerate(tape.entries) if entry[0] == calls.MODULE]
        for number, entry in segment.entries:
            calls_before = tape.calls_before + bisect.bisect_left(module_calls, number)
            self._replay_context.base = self._where(tape, number, entry, passes)._replace(module_calls=calls_before)
            passes += entry.kind == calls.BACKWARD and not (entry.kwargs or {}).get("create_graph")
            try:
                self._play_entry(tape, number, entry)
            except Missing as error:
                if not result.errors:
                    result.errors.append((entry.site, error))
            except TimeoutError:
                raise
            except Exception as error:
                if free_memory.is_out_of_memory(error):
                    raise
                result.errors.append((entry.site, error.with_traceback(None)))
            for slot in segment.last_use.get(number, ()):
                result.values.pop(slot, None)
        if tape is not self._alarm.tape and result.errors:
            # What an earlier tape fails to make is taken as it was held. What it did make may be half written.
            result.errors.clear()
            self._slots.replaceable = frozenset()
        for slot in segment.keep & tape.held.keys():
            with contextlib.suppress(Missing):
                self._slots.tensor(tape, Slot(slot))

    def _where(self, tape: Tape, number: int, entry: Entry, passes: int) -> Where:
        phase: Phase = "forward"
        step = tape.step
        is_update = tape.updated_by_hand and passes >= tape.passes and entry.kind != calls.BACKWARD
        if self._capture.counts_passes:
            step = tape.passes_before + passes - is_update
        if is_update or entry.kind in (calls.GRADIENTS, calls.UNSCALE):
            phase = "optimizer"
        elif entry.kind == calls.BACKWARD:
            phase = "backward"
        elif step == 0 and self._capture.is_setup(tape, number):
            phase = "setup"
        stack = () if entry.site is None else (entry.site,)
        return Where(stack, entry.library, phase=phase, step=step, autocast_site=entry.context.autocast_site)

    def _play_entry(self, tape: Tape, number: int, entry: Entry) -> None:
        undo_mode, result = self._undo_mode, self.result
        only_reads = entry.kind in (calls.PURE, calls.MODULE, calls.CALL)

        def operand(slot: Slot) -> Tensor:
            tensor = self._slots.tensor(tape, slot)
            return self._variation.operand(tensor) if only_reads else tensor

        args, kwargs = thaw((entry.args, entry.kwargs or {}), operand)
        if entry.kind == calls.READOUT:
            undo_mode.note_readout(args[0])
            if number in tape.readings and args[0].numel() == 1:
                result.readings.append((tape.readings[number], float(torch_compat.local_part(args[0].detach()))))
            return
        function = self._function(entry, args)
        self._variation.before_entry(function, args)
        if entry.random is not None:
            set_random_state(entry.random)
        first_node = torch_compat.next_node_number()
        for slot, offset in self._escapes.get((id(tape), number), ()):
            self._slots.catch(slot, first_node + offset)
        returned = self._run(entry.context, function, args, kwargs)
        if entry.kind == calls.PURE and calls.name_of(function) in ("to", "cuda"):
            returned = self._slots.as_it_was_moved(tape, number, args[0], returned)
        if number in tape.training_calls or number in tape.evaluation_calls:
            undo_mode.note_model_output(returned)
        if entry.kind == calls.BACKWARD:
            self._run(entry.context._replace(grad=False), self._hand_over_gradients, (), {})
            self._exchange_gradients(entry.context)
        for result_slot, tensor in zip(tape.results_of(number), tensors_in(returned), strict=False):
            result.values[result_slot] = self._variation.result(tensor, args)

    def _function(self, entry: Entry, args: list[Any]) -> Callable[..., Any]:
        kind, function = entry.kind, entry.function
        if kind == calls.MODULE:
            if function() is None:
                raise Missing("the module was deleted")
            return function()  # type: ignore[no-any-return]
        if kind == calls.SET_ATTRIBUTE:
            table, name, constant = function
            return lambda *tensor: table.__setitem__(name, tensor[0] if tensor else constant)
        if kind == calls.SCALE:
            self._is_scaled = True
            return lambda outputs: [
                output * output.new_full((), self._scale, dtype=torch.float32) for output in tensors_in(outputs)
            ]
        if kind == calls.UNSCALE:
            return lambda: self._unscale(function())
        if kind == calls.HOOK and any(args[0] is parameter for parameter in self.result.sandbox.parameters):
            return lambda *_: None  # The hook is on the parameter already.
        return function  # type: ignore[no-any-return]

    @property
    def pending_scale(self) -> float:
        """What the gradients are still multiplied by."""
        return self._scale if self._is_scaled else 1.0

    def _unscale(self, parameters: list[Tensor]) -> None:
        self._is_scaled = False
        for parameter in parameters:
            if parameter.grad is not None and self._scale != 1:
                parameter.grad.mul_(1 / self._scale)

    def _run(self, context: Context, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if context != self._context:
            torch.clear_autocast_cache()
            self._context = context
        with (
            torch.inference_mode(context.inference),
            # Leaving inference mode turns the threads on, and the locator's table of nodes is per thread.
            torch.autograd.set_multithreading_enabled(False),
            torch.set_grad_enabled(context.grad),
            autocast_as(self._variation.autocast(context.autocast)),
            choices_as_in(context),
            torch_compat.with_function_modes(),
            self._variation.intercepting(self._replay_context),
            self._undo_mode,
        ):
            return invoke(function, args, kwargs)

    def _hand_over_gradients(self) -> None:
        """A weight that was made on this tape is made again by the replay, but the optimizer has the original."""
        for slot, original in self._remade.items():
            twin = self.result.values.get(slot)
            if twin is not None and twin.is_leaf and twin.grad is not None and twin.dtype == original.dtype:
                original.grad = twin.grad if original.grad is None else original.grad + twin.grad
                twin.grad = None

    def _exchange_gradients(self, context: Context) -> None:
        """A communication hook can spoil a gradient that was fine, so its local part is run too."""
        wrappers, self._wrappers = self._wrappers, []
        for wrapper in wrappers:
            notes = self._capture.provenance.modules.get(wrapper)
            if notes is not None and notes.hooked is not None and self._variation.runs_comm_hook:
                self._replay_context.base = self._replay_context.base._replace(phase="backward", node=comm_hooks.NODE)
                self._run(context._replace(grad=False), comm_hooks.run_locally, (wrapper, *notes.hooked[1:]), {})

    def update(self, with_step_hooks: bool) -> None:
        """Step the optimizer on the gradients of this replay, or on the script's own where the replay made none."""
        alarm, sandbox = self._alarm, self.result.sandbox
        optimizer = alarm.optimizer
        if optimizers.is_foreign(optimizer):
            # Its kernel may write where no mode sees it, as those of apex and DeepSpeed do.
            for tensor in updated_tensors(optimizer):
                self._undo_mode.save(tensor)
        if self._is_scaled:
            self._unscale(parameters_of(optimizer))
        if alarm.has_lost_weights:
            updates.repair(alarm, self._undo_mode)
            self._variation.prepare(sandbox)
        elif alarm.snapshot is not None:
            alarm.snapshot.restore_containers()
        updates.supply_gradients(alarm, sandbox)
        self._variation.before_update(optimizer)
        site = self._update_site or alarm.site
        self._replay_context.base = Where(() if site is None else (site,), phase="optimizer", step=alarm.step)
        needs_closure = isinstance(optimizer, torch.optim.LBFGS) and alarm.closure is not None
        self._is_updating = True
        try:
            with contextlib.nullcontext() if with_step_hooks else keeping.without_step_hooks(optimizer):
                self._run(Context(grad=True), optimizer.step, (alarm.closure,) if needs_closure else (), {})
        except EndOfReplay:
            pass
        finally:
            self._is_updating = False

    def call_module(self, original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        module: Module = args[0]
        if threading.get_ident() in self._bystanders:
            return original(*args, **kwargs)
        if isinstance(module, DistributedDataParallel):
            self.result.is_local_to_rank = True
            self._wrappers.append(module)
            inputs, kwargs = comm_hooks.on_device_of(module, (args[1:], kwargs))
            return module.module(*inputs, **kwargs)
        modules = self._locator.modules
        if not modules and threading.get_ident() == self._replay_context.thread and torch_compat.current_node() is None:
            self._calls += 1
            with torch_compat.without_modes():
                self._variation.before_module_call()
            self._undo_mode.note_module_call(self._calls, named_inputs(args[1:], kwargs), torch.is_grad_enabled())
        if isinstance(module, RNNBase | MultiheadAttention) and not module.batch_first and args[1:]:
            self._undo_mode.note_time_major(args[1])
        is_replica = not modules and threading.get_ident() != self._replay_context.thread
        varying = self._variation.on_replica_thread(self._replay_context) if is_replica else contextlib.nullcontext()
        modules.append(module)
        try:
            with self._undo_mode.on_this_thread(), varying:
                if (forward := torch_compat.python_behind(module)) is not None:
                    # Only Python has line numbers. A method that needs its real class runs as TorchScript.
                    with contextlib.suppress(TypeError, AttributeError):
                        return forward(*args, **kwargs)
                return original(*args, **kwargs)
        finally:
            modules.pop()
            self._locator.tag_nodes()

    def apply_function(self, original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if threading.get_ident() in self._bystanders:
            return original(*args, **kwargs)
        return self._undo_mode.apply_function(original, args, kwargs)

    def apply_backward(self, original: Any, args: tuple[Any, ...]) -> Any:
        if threading.get_ident() in self._bystanders:
            return original(*args)
        return self._undo_mode.apply_backward(original, args)

    def call_script(self, original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        function = None if threading.get_ident() in self._bystanders else torch_compat.python_behind(args[0])
        return original(*args, **kwargs) if function is None else function(*args[1:], **kwargs)

    def before_step(self, optimizer: Any) -> None:
        if not self._is_updating and threading.get_ident() == self._replay_context.thread:
            # The step is inside a taped call, as in a compiled function.
            self._update_site = self._replay_context.site_at(sys._getframe(1))
            raise EndOfReplay


def _end_stalled_rank() -> None:
    rank = world.own_rank()
    say(f"rank {rank} ends here: another rank has dropped out of the replay that they make together.", sys.__stderr__)
    os._exit(FAULT_STATUS)
