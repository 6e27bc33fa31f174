"""Put a watcher on torch, and take it off."""

from __future__ import annotations

import torch

from whynan.backend import private_names, torch_compat
from whynan.backend.patches import Patches
from whynan.support import torch_support
from whynan.support.import_hooks import when_imported
from whynan.watcher.checks.compiled_updates import CompiledUpdates
from whynan.watcher.checks.light import LightUpdates
from whynan.watcher.checks.updates import Updates
from whynan.watcher.hooks import graphs
from whynan.watcher.hooks.callables import CallHooks
from whynan.watcher.hooks.deepspeed import EngineHooks
from whynan.watcher.hooks.gradients import GradientHooks
from whynan.watcher.hooks.loaders import LoaderHooks
from whynan.watcher.hooks.mode import RecordingMode
from whynan.watcher.hooks.modules import ModuleHooks
from whynan.watcher.hooks.optimizer_steps import UpdateHooks
from whynan.watcher.hooks.recorder import Recorder
from whynan.watcher.hooks.saving import SavingHooks
from whynan.watcher.hooks.setup import SetupHooks
from whynan.watcher.hooks.special_calls import SpecialCalls
from whynan.watcher.state import Watcher


class Attachment:
    """All hooks of one watcher."""

    def __init__(self, watcher: Watcher) -> None:
        self.watcher = watcher
        self._patches = Patches()
        self.updates = LightUpdates(watcher) if watcher.settings.light else Updates(watcher)

    def attach(self) -> None:
        watcher, patches = self.watcher, self._patches
        special = None
        if torch_support.is_untested(torch.__version__) and (lack := private_names.shortfall("torch")):
            watcher.say_once(f"{lack}, so faults may be missed. A newer whynan may know this release.")
        if isinstance(self.updates, LightUpdates):
            self.updates.install(patches)
        else:
            recorder = Recorder(self.updates)
            special = SpecialCalls(recorder)
            compiled = CompiledUpdates(self.updates)
            for hooks in (
                ModuleHooks(recorder, compiled),
                CallHooks(recorder, compiled),
                GradientHooks(recorder, special),
                SetupHooks(recorder),
                SavingHooks(recorder),
                LoaderHooks(recorder),
                RecordingMode(recorder, special),
            ):
                hooks.install(patches)
            watcher.provenance.numpy.listen()
        graphs.install(watcher, patches)
        UpdateHooks(self.updates).install(patches)
        EngineHooks(self.updates, special).install(patches)
        if not torch_compat.CAN_SKIP_CALLEES:
            patches.on_undo(when_imported(torch_compat.DYNAMO_CALLBACKS, self._hook_frame_callback))

    def _hook_frame_callback(self) -> None:
        self._patches.wrap(torch_compat.frame_callback_class(), "__call__", torch_compat.skipping_callees)

    def detach(self) -> None:
        self.watcher.listener.retire()
        torch_compat.remove_function_mode(self.watcher.listener.mode)
        self.watcher.provenance.numpy.stop()
        self._patches.undo()
