"""Hooks that note the lines which set things up: building, casting and loading modules, entering autocast."""

from __future__ import annotations

import copy
import math
import os
import sys
import weakref
from collections.abc import Callable
from threading import get_ident
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.modules import module as registration

from whynan.backend import casts, free_memory, torch_compat
from whynan.backend.patches import Patches
from whynan.backend.structures import tensors_by_path
from whynan.backend.tensors import (
    HALF_TYPES,
    all_finite,
    as_float,
    has_nan,
    has_storage,
    is_bad,
    read_scalars,
    squared_norms,
    storage_of,
)
from whynan.backend.torch_compat import weak_reference
from whynan.capture import given_settings, step_counts
from whynan.capture.frameworks import calling_framework
from whynan.capture.provenance import Allocation, CastOverflow, Load, LoadedFile, building_site
from whynan.channel import marks
from whynan.support.excerpts import printable
from whynan.support.import_hooks import when_imported
from whynan.support.numbers import plural
from whynan.support.sites import calling_site, is_own
from whynan.watcher.hooks.recorder import Recorder
from whynan.watcher.listener import BUSY
from whynan.watcher.wrap import noting_hook, paused_hook

_AUTOCAST_LINES = 256


class SetupHooks:
    """Fills in the run's `Provenance`."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self.watcher = recorder, recorder.watcher
        self.provenance = self.watcher.provenance

    def install(self, patches: Patches) -> None:
        watcher = self.watcher

        def noting(owner: Any, name: str, note: Any) -> None:
            patches.wrap(owner, name, lambda original: noting_hook(watcher, original, note))

        def paused(owner: Any, name: str, before: Any) -> None:
            patches.wrap(owner, name, lambda original: paused_hook(watcher, original, before))

        noting(Module, "__init__", self._built)
        for name in ("register_buffer", "register_parameter", "add_module"):
            noting(Module, name, self._registered)
        patches.on_undo(registration.register_module_module_registration_hook(self._module_assigned).remove)
        noting(torch, "autocast_increment_nesting", self._entered_autocast)
        noting(torch.amp.GradScaler, "__init__", self._built_scaler)
        # The two that hold other schedulers do not call their base class.
        for kind in ("LRScheduler", "SequentialLR", "ChainedScheduler"):
            noting(getattr(torch.optim.lr_scheduler, kind), "__init__", self._built_scheduler)
        paused(torch.optim.Optimizer, "load_state_dict", self._load_optimizer)
        noting(torch.nn.parallel.DistributedDataParallel, "register_comm_hook", self._hooked)
        if torch.distributed.is_available():
            noting(torch.distributed.P2POp, "__init__", self._planned_transfer)
        paused(Module, torch_compat.MODULE_CAST, self._cast)
        noting(Module, "to_empty", self._emptied)
        noting(Module, "__setstate__", self._copied)
        noting(torch.nn.Parameter, "__new__", self._made_parameter)
        paused(Module, "load_state_dict", self._load_state)
        paused(torch, "load", self._load_file)
        patches.wrap(torch.utils, "swap_tensors", self._swap_hook)
        patches.on_undo(when_imported("safetensors.torch", lambda: self._hook_safetensors(paused)))

    def _hook_safetensors(self, paused: Any) -> None:
        paused(sys.modules["safetensors.torch"], "load_file", self._load_file)

    def _built(self, args: tuple[Any, ...], kwargs: Any, _: Any) -> None:
        self.provenance.of_module(args[0]).built = building_site(args[0])

    def _registered(self, args: tuple[Any, ...], kwargs: dict[str, Any], _: Any) -> None:
        module, name = args[0], args[1] if len(args) > 1 else kwargs["name"]
        registered = self.provenance.of_module(module).registered
        # Assigning to a buffer registers it again, which some modules do on every step.
        if name not in registered or name not in torch_compat.buffer_table(module):
            registered[name] = calling_site()
            self.watcher.roots.changed(module)
            tensor = args[2] if len(args) > 2 else kwargs.get("tensor", kwargs.get("param"))
            if isinstance(tensor, Tensor) and (slot := self._slot_that_made(tensor)) is not None:
                self.provenance.of_module(module).slots[name] = slot

    def _slot_that_made(self, tensor: Tensor) -> int | None:
        tape = self.watcher.tapes.current
        alive, slot, _ = tape.known.get(id(tensor), (None, None, None))
        if alive is not None and alive() is tensor:
            return slot
        with torch_compat.without_function_modes():
            is_fixed = not tensor.requires_grad and has_storage(tensor)
            # It was made just now, if it is a parameter.
            made = tape.new_parameters[-1:] if is_fixed else ()
            return next((slot for slot, storage, _ in made if storage() is tensor.untyped_storage()), None)

    def _copied(self, args: tuple[Any, ...], kwargs: Any, _: Any) -> None:
        """Only `copy.deepcopy` itself knows what the new module is a copy of."""
        caller: FrameType | None = sys._getframe(1)
        while caller is not None and (is_own(caller.f_code) or caller.f_code.co_name == "__setstate__"):
            caller = caller.f_back
        if caller is not None and caller.f_globals is vars(copy) and isinstance(caller.f_locals.get("x"), Module):
            self.provenance.of_module(args[0]).copied = weakref.ref(caller.f_locals["x"]), calling_site()

    def _module_assigned(self, module: Module, name: str, child: Any) -> None:
        if not torch.compiler.is_dynamo_compiling():
            with self.watcher.fail_open:
                self.watcher.roots.changed(module)

    def _entered_autocast(self, args: Any, kwargs: Any, _: Any) -> None:
        provenance = self.provenance
        if self.watcher.listener.owner != get_ident() or not torch_compat.any_autocast_enabled():
            return
        site = calling_site()
        if site not in provenance.autocast_frameworks and len(provenance.autocast_frameworks) < _AUTOCAST_LINES:
            provenance.autocast_frameworks[site] = calling_framework(sys._getframe(1))
        if self.watcher.listener.listening == BUSY:
            provenance.inner_autocast_site = site
        else:
            provenance.autocast_site = site

    def _built_scaler(self, args: Any, kwargs: Any, _: Any) -> None:
        self.provenance.scaler_site = calling_site()

    def _built_scheduler(self, args: Any, kwargs: Any, _: Any) -> None:
        self.provenance.schedulers.set(args[0].optimizer, building_site(args[0]))
        # Accelerate's wrapper holds the optimizer that steps.
        optimizer = vars(args[0].optimizer).get("optimizer", args[0].optimizer)
        if (notes := self.watcher.optimizers.get(optimizer)) is not None:
            notes.schedulers.append(weakref.ref(args[0]))
            notes.given_settings |= given_settings.as_texts(given_settings.of_scheduler(args[0]))

    def _planned_transfer(self, args: tuple[Any, ...], kwargs: Any, _: Any) -> None:
        """A pipeline makes its buffers once, and has other ranks refill them where no mode sees it."""
        transfer = args[0]
        if transfer.op.__name__ == "irecv" and self.watcher.listener.owner == get_ident():
            with torch_compat.without_function_modes():
                self.provenance.note_received(transfer.tensor)
                if not transfer.tensor.requires_grad:
                    self.watcher.tapes.take_as_input(transfer.tensor, calling_site())

    def _hooked(self, args: tuple[Any, ...], kwargs: dict[str, Any], _: Any) -> None:
        given = dict(zip(("module", "state", "hook"), args, strict=False)) | kwargs
        self.provenance.of_module(args[0]).hooked = calling_site(), given["state"], given["hook"]

    def _cast(self, original: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
        module = args[0]
        before, tape = _placement(module), self.watcher.tapes.current
        is_narrowing = casts.is_narrowing(args[1] if len(args) > 1 else kwargs["fn"], before)
        extremes = casts.beyond_float16(module) if is_narrowing else []
        if tape.module_calls and any(dtype in HALF_TYPES for dtype, _ in before):
            # So that the calls taped so far can be replayed after a cast back.
            for parameter in filter(has_storage, module.parameters()):
                tape.keep_before_rebinding(parameter)

        def finish(_: Any) -> None:
            for owner, name, number in extremes:
                if (tensor := getattr(owner, name)).dtype is torch.float16 and is_bad(tensor):
                    overflow = CastOverflow(calling_site(), self.watcher.counts.step, number, "float16")
                    self.provenance.of_module(owner).overflows[name] = overflow
            after = _placement(module)
            if after != before:
                if {dtype for dtype, _ in after} != {dtype for dtype, _ in before}:
                    self.provenance.of_module(module).cast = calling_site()
                self._state_replaced(module)

        return finish

    def _emptied(self, args: tuple[Any, ...], kwargs: Any, _: Any) -> None:
        allocation = Allocation(calling_site(), self.watcher.counts.step, self.watcher.is_at_set_up)
        with torch_compat.without_function_modes():
            for tensor in filter(has_storage, (*args[0].parameters(), *args[0].buffers())):
                self.provenance.note_allocation(tensor, allocation)

    def _made_parameter(self, args: tuple[Any, ...], kwargs: dict[str, Any], _: Any) -> None:
        """The result that it was made from dies at once, and no function mode hears of the new object."""
        tape = self.watcher.tapes.current
        data: Any = args[1] if len(args) > 1 else kwargs.get("data")
        alive, slot, _ = tape.known.get(id(data), (None, None, None))
        if alive is not None and slot is not None and id(alive()) == id(data) and slot not in tape.held:
            with torch_compat.without_function_modes():
                if has_storage(data):
                    tape.new_parameters += ((slot, weak_reference(data.untyped_storage()), data.dtype),)

    def _state_replaced(self, module: Module) -> None:
        """Nothing taped so far can be run again on these weights."""
        watcher = self.watcher
        if watcher.tapes.current.module_calls or not (watcher.counts.step and watcher.tapes.current.passes):
            self.recorder.turn_between_updates()
        for member in module.modules():
            watcher.roots.changed(member)
        for _, notes in self.recorder.updates.notes.items():
            notes.needs_review = True

    def _load_file(self, original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        source = args[0] if args else kwargs.get("f", kwargs.get("filename"))
        path = source if isinstance(source, str | os.PathLike) else getattr(source, "name", None)

        def finish(loaded: Any) -> None:
            if isinstance(path, str | os.PathLike):
                file = LoadedFile(os.fsdecode(path), calling_site(), step_counts.in_checkpoint(loaded))
                self.provenance.note_file(file, tensors_by_path(loaded, objects=0))
                if not self.watcher.counts.passes and self.watcher.shared_folder is not None:
                    marks.leave_loaded(self.watcher.shared_folder, file.path)

        return finish

    def _load_state(self, original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        module, state = args[0], args[1] if len(args) > 1 else kwargs["state_dict"]
        if self.watcher.pending.failed_test is not None:
            # The script has given up, and goes back to its best weights. The diagnosis needs these.
            weights = [weight.detach() for weight in module.parameters() if has_storage(weight)]
            if free_memory.can_spare(sum(weight.nbytes for weight in weights)):
                self.watcher.pending.failed_test[0].tape.overwritten += [(w, w.to("cpu", copy=True)) for w in weights]
        # Before the load, so that the tape's buffers are checked as the script left them.
        if self.watcher.tapes.current.module_calls and not self.watcher.tapes.current.passes:
            self.recorder.turn_between_updates()

        def finish(_: Any) -> None:
            notes = self.provenance.of_module(module)
            # A target network that is loaded on every step was judged the first time.
            if notes.loaded is None or any(map(self.provenance.file_of, state.values())):
                notes.loaded = self._describe_load(list(state.items()))
                if notes.loaded.bad_keys:
                    self.recorder.updates.saved.note_loaded(list(module.modules()))
                    self._say_if_nan(notes.loaded, state)
            self.provenance.last_load_step = self.watcher.counts.step
            self.provenance.has_loaded_file |= notes.loaded.file is not None
            self.watcher.roots.forget_buffers_of(module)
            # What was taped so far ran on other weights. In mid-step the tape has to go on all the same.
            tape = self.watcher.tapes.current
            if not (tape.training_calls or tape.passes):
                self.watcher.start_new_tape()

        return finish

    def _say_if_nan(self, load: Load, state: Any) -> None:
        """It is no fault yet, since nothing may ever use it."""
        keys = [key for key in load.bad_keys if has_nan(state[key])]
        if keys and load.file is not None and self.watcher.listener.owner == get_ident():
            more = f" and {plural(len(keys) - 1, 'more tensor')}" if keys[1:] else ""
            self.watcher.say_once(printable(f"{load.file.path} holds NaN in `{keys[0]}`{more}.", 1000))

    def _load_optimizer(self, original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        state = args[1] if len(args) > 1 else kwargs["state_dict"]
        with torch_compat.without_function_modes():
            load = self._describe_load(list(tensors_by_path(state.get("state", {}), "state", objects=0)))
            own = {id(storage_of(tensor)) for _, tensor in tensors_by_path(list(args[0].state.values()), objects=0)}
        notes = self.recorder.updates.notes_of(args[0])
        notes.needs_review = True
        if all(id(storage()) in own for storage in load.sources.values()):
            return  # Nothing is restored. Accelerate loads an optimizer's own state back into it, to move it.
        self.provenance.optimizer_loads.set(args[0], load)
        counts = (saved.get("step") for saved in state.get("state", {}).values() if isinstance(saved, dict))
        count = next((count for count in counts if type(count) in (int, Tensor)), None)
        if count is not None and not notes.steps and math.isfinite(steps := as_float(torch.as_tensor(count))):
            notes.earlier_steps = int(steps)

    def _describe_load(self, named: list[tuple[str, Any]]) -> Load:
        tensors = {key: value for key, value in named if isinstance(value, Tensor) and has_storage(value)}
        is_clean = all_finite(read_scalars([squared_norms(list(tensors.values()))])[0])
        bad = {} if is_clean else {key: self._bad_in_file(value) for key, value in tensors.items() if is_bad(value)}
        file = next(filter(None, map(self.provenance.file_of, tensors.values())), None)
        sources: dict[str, Callable[[], Any]] = {key: weak_reference(t.untyped_storage()) for key, t in tensors.items()}
        return Load(calling_site(), self.watcher.counts.step, file, frozenset(tensors), bad, sources)

    def _bad_in_file(self, tensor: Tensor) -> tuple[LoadedFile, str] | None:
        """The script may have cast or moved what it read."""
        for candidate in (tensor, self.watcher.tapes.current.source_of(tensor)):
            place = self.provenance.file_of_storage(storage_of(candidate))
            if candidate is not None and place is not None and is_bad(candidate):
                return place
        return None

    def _swap_hook(self, original: Any) -> Any:
        """`swap_tensors` refuses a tensor that anything refers to weakly."""

        def swap_tensors(t1: Tensor, t2: Tensor) -> None:
            with self.watcher.fail_open:
                for tensor in (t1, t2):
                    self.watcher.forget_tensor(tensor)
                    self.recorder.updates.side.forget(tensor)
            with torch_compat.without_function_modes():
                original(t1, t2)

        return swap_tensors


def _placement(module: Module) -> set[tuple[torch.dtype, torch.device]]:
    return {(tensor.dtype, tensor.device) for tensor in (*module.parameters(), *module.buffers())}
