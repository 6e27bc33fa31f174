"""The state that all hooks and checks share."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from threading import get_ident
from typing import Any

from torch import Tensor

from whynan.backend import device_asserts, free_memory, torch_compat
from whynan.backend.tensors import PendingScalar
from whynan.capture.alarms import Alarm, Answer
from whynan.capture.batches import Loaders
from whynan.capture.history import History
from whynan.capture.provenance import Provenance
from whynan.capture.symptoms import LostDevice, Symptom
from whynan.capture.tape import Tape
from whynan.config import Settings
from whynan.errors import Fault
from whynan.support.excerpts import describe_error
from whynan.support.messages import say
from whynan.support.own_errors import note_swallowed
from whynan.support.progress import Progress
from whynan.support.sites import calling_site
from whynan.support.weak_ids import WeakIdMap
from whynan.watcher import threads
from whynan.watcher.counts import Counts
from whynan.watcher.listener import BUSY, RETIRED, Listener
from whynan.watcher.optimizer_notes import OptimizerNotes
from whynan.watcher.pending import PendingUpdate
from whynan.watcher.roots import Roots
from whynan.watcher.stretches import Stretches
from whynan.watcher.tapes import EARLIER_TAPES, Tapes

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


class Watcher:
    """The states that hooks and checks share, and the transitions that involve several of them.

    A hook reads a state's fields, but changes them only through that state's methods.
    `respond` is given each alarm. `add_over_ranks` sums a flag over the ranks that make an update together.
    """

    def __init__(
        self,
        settings: Settings,
        respond: Callable[[Alarm], Answer],
        add_over_ranks: Callable[[Any, PendingScalar], PendingScalar],
        shared_folder: str | None,
    ) -> None:
        self.settings, self.shared_folder = settings, shared_folder
        self.respond, self.add_over_ranks = respond, add_over_ranks
        self.listener = Listener()
        self.counts = Counts()
        self.tapes = Tapes()
        self.pending = PendingUpdate()
        self.fail_open = FailOpen(self.disable_after_error)
        self.stretches = Stretches(self.listener, self.tapes, self.pending, self.fail_open)

        # Notes on the script's objects.
        self.roots = Roots()
        self.optimizers: WeakIdMap[OptimizerNotes] = WeakIdMap()
        self.loaders = Loaders()
        self.history = History()
        self.provenance = Provenance()
        self.provenance.numpy.step = lambda: self.counts.step
        self.provenance.numpy.is_at_set_up = lambda: self.is_at_set_up
        self.provenance.numpy.on_error = self.disable_after_error

        self.progress = Progress()
        # A fault has been reported that left weights non-finite, so finding them so is no news.
        self.has_reported_bad_weights = False
        self.distinct_faults = 0
        self._after_update: list[Callable[[], None]] = []
        self._scripts_error: Exception | None = None
        self._has_demanding_settings = settings.drops_updates or settings.spikes
        self._takeovers = 0
        self._said: set[str] = set()

    @property
    def is_demanding(self) -> bool:
        """Whether an update needs more than a look at its own loss and gradients."""
        return self.counts.is_thorough or self._has_demanding_settings

    @property
    def is_at_set_up(self) -> bool:
        """No optimizer has been built, no model called, and no batch asked for."""
        tape = self.tapes.current
        return not (len(self.optimizers) or tape.calls_before or tape.module_calls or len(self.loaders.iterations))

    @property
    def looks_for_spikes(self) -> bool:
        return self.settings.spikes or self.counts.onset_step is not None

    def say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            say(message)

    def note_new_fault(self) -> None:
        self.distinct_faults += 1

    def note_reported_bad_weights(self) -> None:
        self.has_reported_bad_weights = True

    def be_thorough_from(self, step: int) -> None:
        self.counts.be_thorough_from(step)
        self.stretches.tape_all()
        self.tapes.current.keeps_everything |= self.counts.step >= step

    def start_new_tape(self, is_dropping: bool = False) -> None:
        """With `is_dropping`, no earlier tape is kept."""
        tape = self.tapes.turn(self.counts, is_dropping)
        if self.roots.active:
            self.roots.turn_to(tape, most_idle_tapes=EARLIER_TAPES)
        self.provenance.numpy.listen()

    def end_backward_pass(self, tape: Tape) -> None:
        self.counts.count_pass()
        self.pending.forget_clipping()
        if self.counts.counts_passes and self.settings.save_state:
            self.pending.note_backward_before_hand_update()
        tape.passes += 1
        tape.calls_before_backward = len(tape.training_calls)
        tape.gradients_read.clear()

    def call_after_each_update(self, callback: Callable[[], None]) -> None:
        self._after_update.append(callback)

    def announce_update(self) -> None:
        for callback in self._after_update:
            callback()
        if self.settings.save_state and not self.settings.light:
            self.pending.note_start()

    def leap_to(self, step: int, iteration: int) -> None:
        """In a rehearsal that goes on from a saved state, as if it had made the updates in between."""
        for _, notes in self.optimizers.items():
            notes.earlier_steps = iteration - notes.steps
        self.counts.leap_to(step)
        self.history.updates.clear()
        self.start_new_tape(is_dropping=True)

    def note_state_replaced(self, models: Iterable[Any]) -> None:
        """By whynan itself, unheard."""
        for _, notes in self.optimizers.items():
            notes.needs_review = True
        for module in models:
            self.roots.forget_buffers_of(module)

    def forget_tensor(self, tensor: Tensor) -> None:
        """Drop every weak reference to `tensor`."""
        self.tapes.forget(tensor)
        self.stretches.forget(tensor)

    def follow_thread(self) -> None:
        """Training has shown up on another thread, as under Ray, a GUI or a pool of folds."""
        if not self.listener.is_between_calls:
            return
        is_takeover = not threads.is_idle(self.listener.owner)
        # The owner may have gone on meanwhile.
        if (is_takeover and self._takeovers >= _TAKEOVERS) or not self.listener.is_between_calls:
            return
        self.listener.move_to_this_thread()
        with torch_compat.without_function_modes():
            self.stretches.end()
            self._takeovers += is_takeover
            # A replay must not touch a model that the other thread is still training.
            if is_takeover and any(tape.training_calls or tape.passes for tape in self.tapes.all()):
                self.pending.forget_all_losses()
                self.roots.deactivate()
                self.start_new_tape(is_dropping=True)

    def let_through(self, error: Exception) -> None:
        """For an error of the script's own that surfaces inside a hook, as from a signal handler."""
        self._scripts_error = error

    def suspend(self) -> Callable[[], None]:
        """Stop watching, until the returned function is called."""
        owner, depth = self.listener.owner, self.listener.pause()
        self.stretches.end()
        self.listener.retire()

        def wake() -> None:
            self.pending.drop_losses()
            self.start_new_tape()
            self.listener.wake(owner, depth)

        return wake

    def after_fork(self) -> None:
        """In the child. What was suspected so far is the parent's to report."""
        if self.listener.listening == BUSY or self.listener.owner != get_ident():
            self.listener.retire()  # A loader's worker, or a helper process of some module's.
        else:
            self.roots.deactivate()
            self.pending.note_reading(0.0)
            for _, notes in self.optimizers.items():
                notes.forget_skips()
        self.pending.take_failed_test()

    def disable_after_error(self, error: Exception) -> None:
        """An error of ours must never end or change the run."""
        if isinstance(error, Fault) or error is self._scripts_error:
            raise error
        if self.listener.owner == RETIRED:
            return
        note_swallowed()
        if device_asserts.has_lost_device(error):
            # The script's own kernel failed, and the watcher's wait was merely the first to hear of it.
            self.respond(self.alarm(LostDevice(error=error)))
        elif free_memory.is_out_of_memory(error):
            self.start_new_tape(is_dropping=True)
            self.tapes.current.cut_short = True
            self.say_once("memory ran short, so the record of a step was let go. Watching goes on.")
        else:
            self._stop_watching(
                f"stopped watching after an error of its own ({describe_error(error)}). The run goes on unchanged."
            )

    def decline(self, reason: str) -> None:
        """This job cannot be watched."""
        if self.listener.owner != RETIRED:
            self._stop_watching(f"{reason}. This process runs unwatched.")

    def _stop_watching(self, message: str) -> None:
        self.listener.retire()
        self.tapes.discard()
        # The compiler of torch 2.6 cannot trace the mode, and the hook that would take it off has retired.
        torch_compat.remove_function_mode(self.listener.mode)
        say(message)

    def alarm(self, symptom: Symptom, **details: Any) -> Alarm:
        details.setdefault("site", calling_site())
        details.setdefault("step", self.counts.step)
        self.tapes.current.is_evidence = True
        if symptom.has_update and not details.get("tentative"):
            # A NaN in the output of this step is not one that healthy training carries.
            for root in self.roots.by_id.values():
                if root.first_trained == self.counts.step:
                    root.training_maxima = []
        return Alarm(symptom, tapes=self.tapes.all(), tape=self.tapes.current, **details)
