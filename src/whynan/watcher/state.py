"""The state that all hooks and checks share."""

from __future__ import annotations

from collections.abc import Callable
from threading import get_ident
from typing import Any

from whynan.backend import device_asserts, free_memory, torch_compat
from whynan.backend.torch_compat import function_mode_count
from whynan.capture.alarms import Alarm, Answer
from whynan.capture.capture import Capture
from whynan.capture.symptoms import LostDevice
from whynan.capture.tape import Tape
from whynan.config import Settings
from whynan.errors import Fault
from whynan.support.excerpts import describe_error
from whynan.support.messages import say
from whynan.support.own_errors import note_swallowed
from whynan.support.progress import Progress
from whynan.support.weak_ids import WeakIdMap
from whynan.watcher import threads
from whynan.watcher.listener import BUSY, RETIRED
from whynan.watcher.stretches import Stretches

# How often the watch may be taken from a thread that is still at work. Two that train at once would never stop.
_TAKEOVERS = 8


class FailOpen:
    """A block whose error goes to `handle` and no further. A class, since `contextmanager` is too slow for a hook."""

    def __init__(self, handle: Callable[[Exception], None]) -> None:
        self._handle = handle

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool | None:
        if not isinstance(error, Exception):
            return None
        self._handle(error)
        return True


for _method in (FailOpen.__enter__, FailOpen.__exit__):
    torch_compat.hide_from_compiler(_method, callees_too=True)


class Watcher(Stretches):
    """A listener and its recording, in one object because the hot path reads both on every call.

    `respond` is given each alarm. `agree` is told whether this rank saw a fault, and says whether any rank did.
    """

    def __init__(
        self,
        settings: Settings,
        respond: Callable[[Alarm], Answer],
        agree: Callable[[Any, bool], bool],
        shared_folder: str | None,
    ) -> None:
        super().__init__()
        self.settings, self.respond, self.agree, self.shared_folder = settings, respond, agree, shared_folder
        self.fail_open = FailOpen(self.disable_after_error)
        self.provenance.numpy.on_error = self.disable_after_error
        self.after_update: list[Callable[[], None]] = []
        self.progress = Progress()
        self._scripts_error: Exception | None = None
        self._takeovers = 0
        self._said: set[str] = set()

    @property
    def is_demanding(self) -> bool:
        """Whether an update needs more than a look at its own loss and gradients."""
        return self.updates >= self.thorough_from or self.settings.drops_updates or self.settings.spikes

    @property
    def looks_for_spikes(self) -> bool:
        return self.settings.spikes or self.onset_step is not None

    def say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            say(message)

    def follow_thread(self) -> None:
        """Training has shown up on another thread, as under Ray, a GUI or a pool of folds."""
        if self.listening != self.owner or self.owner == RETIRED:
            return
        is_takeover = not threads.is_idle(self.owner)
        if (is_takeover and self._takeovers >= _TAKEOVERS) or self.listening != self.owner:
            return
        self._notice_end_of_thread()
        self.owner = self.listening = get_ident()
        self.end_stretch()
        self.owes_mode = False
        if is_takeover:
            self._takeovers += 1
            # A replay must not touch a model that the other thread is still training.
            if any(tape.training_calls or tape.passes for tape in (*self.earlier, self.tape)):
                self.losses, self.cleared_losses, self.roots.active = [], [], []
                self._drop_tapes()
        if self.mode is not None:
            torch_compat.remove_function_mode(self.mode)
            torch_compat.insert_function_mode(self.mode, function_mode_count())

    def call_after_each_update(self, callback: Callable[[], None]) -> None:
        self.after_update.append(callback)

    def let_through(self, error: Exception) -> None:
        """For an error of the script's own that surfaces inside a hook, as from a signal handler."""
        self._scripts_error = error

    def suspend(self) -> Callable[[], None]:
        """Stop watching, until the returned function is called."""
        owner, depth = self.owner, self.pause()
        self.end_stretch()
        self.retire()

        def wake() -> None:
            self.owner, self.losses = owner, []
            self.start_new_tape()
            self.resume(depth)

        return wake

    def after_fork(self) -> None:
        """In the child. What was suspected so far is the parent's to report."""
        if self.listening == BUSY or self.owner != get_ident():
            self.retire()  # A loader's worker, or a helper process of some module's.
        else:
            self.roots.active, self.last_reading = [], 0.0
            for _, notes in self.optimizers.items():
                notes.forget_skips()
        self.failed_test = None

    def disable_after_error(self, error: Exception) -> None:
        """An error of ours must never end or change the run."""
        if isinstance(error, Fault) or error is self._scripts_error:
            raise error
        if self.owner == RETIRED:
            return
        note_swallowed()
        if device_asserts.has_lost_device(error):
            # The script's own kernel failed, and the watcher's wait was merely the first to hear of it.
            self.respond(self.alarm(LostDevice(error=error)))
        elif free_memory.is_out_of_memory(error):
            self._drop_tapes()
            self.tape.cut_short = True
            self.say_once("memory ran short, so the record of a step was let go. Watching goes on.")
        else:
            self.retire()
            self.turns += 1
            self.tape, self.earlier, self.older = Tape(0, 0, 0), [], {}
            say(f"stopped watching after an error of its own ({describe_error(error)}). The run goes on unchanged.")

    def capture(self, alarm: Alarm) -> Capture:
        if self.rested:
            # The last write that was heard need not be the last write.
            self.provenance.writes = WeakIdMap()
        return Capture(
            untaped=tuple(dict.fromkeys(stretch.lines for stretch in self.rested)),
            alarm=alarm,
            has_tape=not self.settings.light,
            provenance=self.provenance,
            history=self.history,
            optimizers=tuple(notes.as_seen(optimizer) for optimizer, notes in self.optimizers.items()),
            clock=self.clock(alarm),
            has_trained=bool(self.passes or len(self.optimizers)),
            is_rerun=self.is_rerun,
            names=self.names(),
            early_values=self.early_values,
            known_tensors={
                key: known for key, known in (*self.older.items(), *self.tape.known.items()) if known[0]() is not None
            },
            counts_passes=self.counts_passes,
            setup_ends=self.setup_ends,
            loss_lines=frozenset(self.loss_lines),
            shared_folder=self.shared_folder,
            progress=self.progress,
            hooks_routed_to=self._hooks_routed_to,
        )
