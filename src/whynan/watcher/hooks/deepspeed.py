"""Hooks on DeepSpeed's engine. It skips a bad update by itself, so no optimizer's hook would hear of that."""

from __future__ import annotations

import sys
from typing import Any

from torch import Tensor

from whynan.backend import engines, torch_compat
from whynan.backend.patches import OWN_FRAME_HIDDEN, Patches, hide_frame
from whynan.capture import calls
from whynan.support.import_hooks import when_imported
from whynan.watcher.checks.update import Update
from whynan.watcher.checks.updates import Updates
from whynan.watcher.hooks.special_calls import SpecialCalls
from whynan.watcher.wrap import paused_hook


class EngineHooks:
    """Tapes the engine's backward pass, and hears of each update that it makes or skips."""

    def __init__(self, updates: Updates, special: SpecialCalls | None) -> None:
        """Without `special` there is no tape."""
        self.updates, self.special, self.watcher = updates, special, updates.watcher

    def install(self, patches: Patches) -> None:
        patches.on_undo(when_imported(engines.MODULE, lambda: self._hook(patches)))

    def _hook(self, patches: Patches) -> None:
        with self.watcher.fail_open:
            engine = getattr(sys.modules[engines.MODULE], engines.CLASS)
            patches.wrap(engine, "__init__", self._building_hook)
            # Libraries import DeepSpeed unasked, so a lack matters only once an engine is built.
            if hasattr(engine, engines.UPDATE):
                patches.wrap(engine, engines.UPDATE, self._update_hook)
            if self.special is not None:
                patches.wrap(engine, "backward", lambda original: paused_hook(self.watcher, original, self._backward))

    def _backward(self, original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Taped as a plain backward pass of the unscaled loss, which a rank can repeat without the others."""
        assert self.special is not None
        given = dict(zip(("engine", "loss", "retain_graph"), args, strict=False)) | kwargs
        options = {"retain_graph": given.get("retain_graph", False)}
        return self.special.hear(calls.BACKWARD, Tensor.backward, (given["loss"],), options, sys._getframe(1))

    def _building_hook(self, original: Any) -> Any:
        """The engine steps its optimizer once on zeros, to make the state. That is no update."""

        def build(*args: Any, **kwargs: Any) -> None:
            self.updates.is_engine_starting = True
            try:
                with OWN_FRAME_HIDDEN:
                    original(*args, **kwargs)
            finally:
                self.updates.is_engine_starting = False
            with self.watcher.fail_open:
                if lacking := engines.lacking_names(args[0]):
                    self.watcher.decline(f"this release of DeepSpeed has no {' and no '.join(lacking)}")

        return build

    def _update_hook(self, original: Any) -> Any:
        def update(*args: Any, **kwargs: Any) -> Any:
            try:
                return original(*args, **kwargs)
            except BaseException as error:
                hide_frame(error)
                raise
            finally:
                self.updates.engine = None

        return paused_hook(self.watcher, update, self._update)

    def _update(self, original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        engine, updates = args[0], self.updates
        optimizer = engines.inner_optimizer(engine)
        if optimizer is None:
            return None
        updates.engine, scale = engine, engines.loss_scale(engine)

        def finish(_: Any) -> None:
            update = Update(optimizer, updates.notes_of(optimizer), engine=engine)
            try:
                if engines.has_skipped(engine):
                    with torch_compat.without_function_modes():
                        updates.judge_engines_skip(update, scale)
            finally:
                updates.count(update)

        return finish
