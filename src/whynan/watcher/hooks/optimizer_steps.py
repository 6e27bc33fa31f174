"""Hooks around `optimizer.step` and `scaler.step`."""

from __future__ import annotations

import sys
from threading import get_ident
from types import FrameType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from whynan.backend import torch_compat
from whynan.backend.optimizers import rate_of
from whynan.backend.patches import OWN_FRAME_HIDDEN, Patches, hide_frame
from whynan.backend.torch_compat import current_node
from whynan.capture import given_settings
from whynan.support.sites import calling_site
from whynan.watcher.checks import late_updates
from whynan.watcher.checks.update import Update
from whynan.watcher.checks.updates import Updates
from whynan.watcher.hooks import skipping
from whynan.watcher.listener import BUSY, RETIRED
from whynan.watcher.optimizer_notes import OptimizerNotes


class UpdateHooks:
    """Hands each outermost step to `Updates`, before it runs and after."""

    def __init__(self, updates: Updates) -> None:
        self.updates, self.watcher = updates, updates.watcher
        self._running: Update | None = None
        self._during_update = Patches()

    def install(self, patches: Patches) -> None:
        skips_check = self.updates.skips_check

        def before_step(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if is_dynamo_compiling():
                return None
            if skips_check is not None and self._running is None and len(args) == 1 and not kwargs:
                with self.watcher.fail_open:
                    if skips_check(optimizer):
                        return None
            return self._before_step(optimizer, args, kwargs, sys._getframe(1))

        def after_step(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            if not is_dynamo_compiling() and self._running is not None:
                self._end(sys._getframe(1))

        for register, hook in (
            (torch_compat.register_step_pre_hook, before_step),
            (torch_compat.register_step_post_hook, after_step),
        ):
            patches.on_undo(register(torch_compat.hide_from_compiler(hook, callees_too=True)).remove)
        patches.wrap(torch.amp.GradScaler, "step", self._scaler_hook)
        patches.wrap(torch.optim.Optimizer, "add_param_group", self._group_hook)
        patches.on_undo(self._during_update.undo)
        if not self.watcher.settings.light:
            patches.wrap(*torch_compat.PROFILER_EXIT, self._exit_hook)
            patches.wrap(*torch_compat.PROFILER_ENTER, self._enter_hook)
            patches.wrap(torch.optim.Optimizer, "zero_grad", self._recovery_hook)

    def _begin(self, optimizer: Any, scaler: Any, frame: FrameType) -> Update | None:
        """None for a step inside another, inside backward as from a gradient hook, or on an unwatched thread."""
        watcher = self.watcher
        notes = watcher.optimizers.ensure(optimizer, OptimizerNotes)
        if self.updates.is_engine_starting:
            return None
        if current_node() is not None:
            notes.steps += 1
            self.updates.in_backward.note_step(optimizer)
            return None
        if watcher.listener.is_capturing:
            watcher.say_once("the update is captured in a CUDA graph, so the steps that replay it are not watched.")
        notes.thread = get_ident()
        if watcher.listener.owner != get_ident():
            watcher.follow_thread()
            if watcher.listener.owner != get_ident():
                if watcher.listener.owner != RETIRED and scaler is None:
                    self.updates.judge_elsewhere(optimizer)
                return None
        if self._running is not None:
            self._recover()
        if self._running is not None or watcher.listener.is_capturing or torch_compat.is_being_traced():
            return None
        self._running = update = Update(optimizer, notes, scaler, self.updates.engine)
        update.frame = frame
        if scaler is None and watcher.settings.on_fault == "skip":
            update.step_cell = torch_compat.step_cell(optimizer, frame)
        if watcher.settings.light and scaler is None and not notes.steps:
            # This hook notices a step that raises, but is too slow for `--light` to keep. So it covers only the
            # first step, which allocates the optimizer's state and is the likeliest to raise.
            self._during_update.undo()
            self._during_update.wrap(*torch_compat.PROFILER_EXIT, self._exit_hook)
        # A step inside a module or a compiled function finds the watcher paused already.
        if watcher.listener.listening != BUSY:
            update.depth = watcher.listener.pause()
        if watcher.stretches.current is not None:
            watcher.stretches.end()
        return update

    def _leave(self) -> None:
        update, self._running = self._running, None
        if update is not None:
            # The frame holds the closure, which holds this: a cycle that would keep the step's tensors alive.
            update.frame = None
            if update.gate is not None and update.scaler is None:
                vars(update.optimizer).pop("found_inf", None)
            if self.watcher.listener.mode is None:
                self._during_update.undo()
            if update.depth is not None and self.watcher.listener.listening in (BUSY, RETIRED):
                self.watcher.listener.resume(update.depth)

    def _leave_after_error(self) -> None:
        try:
            if self._running is not None:
                self._fail_open(self.updates.judge_broken, self._running)
        finally:
            self._leave()

    def _recover(self) -> None:
        """A step that raised never reached its post-hook. Its frame has left the stack."""
        frame: FrameType | None = sys._getframe()
        while frame is not None and self._running is not None and frame is not self._running.frame:
            frame = frame.f_back
        if frame is None:
            self._leave()

    def _fail_open(self, action: Any, update: Update) -> None:
        try:
            try:
                if self.watcher.listener.owner != RETIRED:
                    with torch_compat.without_function_modes():
                        action(update)
            except Exception as error:
                self.watcher.disable_after_error(error)
        except BaseException as error:
            # The script may catch this and train on.
            self._leave()
            if self.watcher.listener.owner != RETIRED:
                with torch_compat.without_function_modes():
                    self.updates.abandon(update, error)
            raise

    def _end(self, frame: FrameType) -> None:
        running = self._running
        if running is not None and running.frame is frame:
            try:
                self._fail_open(self.updates.finish, running)
            finally:
                self._leave()

    def _before_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any], frame: FrameType) -> Any:
        if self.watcher.listener.observer is not None:
            return self.watcher.listener.observer.before_step(optimizer)
        if (running := self._running) is not None and running.optimizer is optimizer:
            # Inside `scaler.step`, which by now has set a gate of its own, or else has waited for the device.
            if running.gate is not None:
                with self.watcher.fail_open:
                    late_updates.close_gate(running)
            elif running.awaited is not None and running.scaler is not None:
                self._judge_inside_scaler(running)
        update = None
        try:
            update = self._begin(optimizer, None, frame)
        except Exception as error:
            self.watcher.disable_after_error(error)
        if update is None:
            return None
        is_positional = len(args) > 1 and callable(args[1])
        update.closure = args[1] if is_positional else kwargs.get("closure")
        if update.closure is None:
            self._fail_open(self.updates.judge, update)
            if update.is_skipped and update.step_cell is not None:
                skipping.leave_out(optimizer, update.step_cell)
            return None
        with self.watcher.fail_open:
            if update.step_cell is not None:
                skipping.allow_leaving_out(optimizer, update.step_cell)
            closure = self._watched_closure(update)
            return ((args[0], closure, *args[2:]), kwargs) if is_positional else (args, {**kwargs, "closure": closure})
        return None

    def _judge_inside_scaler(self, update: Update) -> None:
        try:
            self._fail_open(self.updates.judge_awaited, update)
        except BaseException:
            if update.is_scaled:
                # A script that catches the stop never reaches `scaler.update`, and its next gradients are scaled.
                torch_compat.forget_unscaling(update.scaler, update.optimizer)
            raise

    def _watched_closure(self, update: Update) -> Any:
        watcher = self.watcher

        def closure(*args: Any, **kwargs: Any) -> Any:
            if update.closure_calls:
                self._fail_open(self.updates.next_closure_call, update)
            update.closure_calls += 1
            if update.depth is not None:
                watcher.listener.resume(update.depth)
            try:
                loss = update.closure(*args, **kwargs)
            except BaseException as error:
                hide_frame(error)
                # The step is over, unless the optimizer catches this; then it only goes unjudged.
                self._running = update.frame = None
                raise
            if update.depth is not None:
                update.depth = watcher.listener.pause()
            self._fail_open(self.updates.judge, update)
            if update.is_skipped:
                raise skipping.SkipUpdate(loss)
            return loss

        return torch_compat.hide_from_compiler(closure)

    def _enter_hook(self, original: Any) -> Any:
        """Every step begins by opening a range of the profiler's. Through a mode that costs more than the check."""
        watcher = self.watcher

        def open_range(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or watcher.listener.is_untaped or watcher.listener.listening != get_ident():
                return original(*args, **kwargs)
            # Only whynan's mode is taken off. The script's own must hear what it would hear unwatched.
            depth = watcher.listener.pause()
            try:
                return original(*args, **kwargs)
            finally:
                watcher.listener.resume(depth)

        return open_range

    def _exit_hook(self, original: Any) -> Any:
        """Every step ends by closing a range of the profiler's, even one that raised and so reaches no post-hook."""
        watcher = self.watcher

        def close_range(*args: Any) -> Any:
            if is_dynamo_compiling():
                return original(*args)
            running = self._running
            if running is not None and running.scaler is None:
                # Above this stand the operator, `__exit__`, and the function with the range.
                frame: FrameType | None = sys._getframe(1)
                for _ in range(2):
                    frame = frame and frame.f_back
                if frame is running.frame:
                    self._leave_after_error()
            if watcher.listener.is_untaped or watcher.listener.listening != get_ident():
                return original(*args)
            depth = watcher.listener.pause()
            try:
                return original(*args)
            finally:
                watcher.listener.resume(depth)

        return close_range

    def _scaler_hook(self, original: Any) -> Any:
        def step(scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                return original(scaler, optimizer, *args, **kwargs)
            frame, update = sys._getframe(), None
            if self.watcher.listener.observer is not None:
                self.watcher.listener.observer.before_step(optimizer)
            elif scaler.is_enabled():
                with self.watcher.fail_open:
                    update = self._begin(optimizer, scaler, frame)
            try:
                if update is not None:
                    self._fail_open(self.updates.judge, update)
                result = None
                if update is None or not update.is_skipped:
                    result = original(scaler, optimizer, *args, **kwargs)
                    if update is not None and update.awaited is not None:
                        self._judge_inside_scaler(update)  # It has skipped the optimizer.
                elif not torch_compat.has_unscaled(scaler, optimizer):
                    scaler.unscale_(optimizer)  # `scaler.update()` insists that the gradients were looked at.
                self._end(frame)
                return result
            except BaseException as error:
                hide_frame(error)
                if update is not None:
                    self._leave_after_error()
                raise
            finally:
                del frame

        return step

    def _group_hook(self, original: Any) -> Any:
        def add_param_group(optimizer: Any, param_group: dict[str, Any]) -> Any:
            if is_dynamo_compiling():
                return original(optimizer, param_group)
            watcher = self.watcher
            with watcher.fail_open:
                if watcher.listener.observer is None and watcher.listener.owner != RETIRED:
                    if watcher.listener.owner != get_ident():
                        watcher.follow_thread()
                    if not len(self.updates.notes):
                        watcher.tapes.note_end_of_setup()
                    self.updates.pass_over_failed_test()
                    notes = self.updates.notes_of(optimizer)
                    notes.group_sites.append(calling_site())
                    own = param_group if isinstance(param_group, dict) else {}
                    group = getattr(optimizer, "defaults", {}) | own
                    notes.given_rates.append(rate_of(group))
                    notes.given_settings |= given_settings.as_texts(given_settings.of_group(group))
                    notes.needs_review = True
            with OWN_FRAME_HIDDEN:
                original(optimizer, param_group)
            with watcher.fail_open:
                if watcher.listener.observer is None and watcher.listener.owner != RETIRED:
                    self.updates.carry_count_over(optimizer)

        return add_param_group

    def _recovery_hook(self, original: Any) -> Any:
        """`zero_grad` is the first sign of life after a step that raised, or of training on a new thread."""
        watcher = self.watcher

        def zero_grad(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                return original(*args, **kwargs)
            try:
                watcher.optimizers.ensure(args[0], OptimizerNotes).thread = thread = get_ident()
                if watcher.listener.listening != thread and watcher.listener.observer is None:
                    if watcher.listener.owner != thread:
                        watcher.follow_thread()
                    elif self._running is not None:
                        self._recover()
            except Exception as error:
                watcher.disable_after_error(error)
            try:
                return original(*args, **kwargs)
            except BaseException as error:
                hide_frame(error)
                raise

        return zero_grad


for _method in (
    UpdateHooks._fail_open,
    UpdateHooks._begin,
    UpdateHooks._end,
    UpdateHooks._recover,
    UpdateHooks._leave_after_error,
    UpdateHooks._judge_inside_scaler,
):
    torch_compat.hide_from_compiler(_method, callees_too=True)
