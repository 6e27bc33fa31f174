"""Stop taping the stretches of a program that no gradient flows through, once they have proved costly.

A stretch runs from an update, a batch, a backward pass or a module call without gradients to the next of whynan's
hooks. Those hooks need no function mode, so it can be off in between. A stretch goes untaped only while everything
that was checked is finite, so the script's answer to a bad value is always taped. Where one function makes most of a
stretch's calls, the stretch ends when that returns, and what follows is judged by itself.
"""

from __future__ import annotations

import sys
import time
import weakref
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from types import CodeType
from typing import NamedTuple

from torch import Tensor

from whynan.backend.torch_compat import function_mode_count, has_foreign_function_mode, next_node_number
from whynan.capture import flows
from whynan.capture.tape import Tape
from whynan.support.sites import Site
from whynan.support.weak_ids import WeakIdMap
from whynan.watcher.listener import Listener
from whynan.watcher.pending import PendingUpdate
from whynan.watcher.returns import ReturnListener
from whynan.watcher.tapes import Tapes

# Everything is taped until both have passed, so that a short script is taped in full.
ALLOWANCE_SECONDS, ALLOWANCE_CALLS = 3.0, 1000
# About what it costs to tape a call, and the share of the run's time from which a stretch is costly.
_CALL_SECONDS, _COSTLY_SHARE = 1e-5, 0.01
_CALLS_BETWEEN_REVIEWS = 250
# One visit in this many is taped all the same, to keep up with what the stretch writes to.
_VISITS_BETWEEN_LOOKS = 512
_STRETCHES_KEPT = 256
# Hearing a function return costs as much as taping a few calls. One that is called in a loop ends a stretch each time.
_CALLS_WORTH_A_SPLIT, _MOST_SPLITS = 100, 2


class _Event:
    """Something that a stretch can follow, where no object of the script's stands for it."""

    def __init__(self, splits: int = 0) -> None:
        # For the return of a function: how many such lie between here and the last hook, with this one.
        self.splits = splits


BACKWARD_PASS = _Event()


class Stretch:
    """What is known of the code that follows one kind of event."""

    def __init__(self, follows_a_model: bool, splits: int) -> None:
        # Since the last review.
        self.calls = 0
        self.visits = 0
        self.is_costly = False

        self.carries_gradients = False
        # It computes a score from a model's output, which may overflow although that output is finite.
        self.computes_a_score = False
        self.follows_a_model = follows_a_model
        self.most_calls = 0
        self.updates_by_hand = False
        # The parameters that it writes to, by id. They are still checked while it is untaped.
        self.written: dict[int, weakref.ref[Tensor]] = {}
        self.lines: tuple[Site | None, Site | None] = None, None
        # The numbers of the autograd nodes that were made in its last untaped visit.
        self.nodes = range(0)
        self.busiest_function: CodeType | None = None
        # None where the stretch cannot be ended by that function's return.
        self.its_return = _Event(splits + 1) if splits < _MOST_SPLITS and not follows_a_model else None

    @property
    def needs_taping(self) -> bool:
        return self.carries_gradients or self.computes_a_score


class _TapedVisit(NamedTuple):
    """Where on its tape it began, and from which entry on calls would be spared."""

    tape: Tape
    first_spared: int
    first_own: int


class Stretches:
    """Decides when the function mode is off. Stretches begin and end inside hooks, with the listener paused."""

    def __init__(
        self, listener: Listener, tapes: Tapes, pending: PendingUpdate, fail_open: AbstractContextManager[None]
    ) -> None:
        self._listener, self._tapes, self._pending, self._fail_open = listener, tapes, pending, fail_open
        # By the optimizer, loader, module or event that it follows.
        self._known: WeakIdMap[Stretch] = WeakIdMap()
        self.current: Stretch | None = None
        self._taped_visit: _TapedVisit | None = None
        self._return_listener: ReturnListener | None = None
        # Those that have gone untaped, oldest first.
        self.untaped: dict[Stretch, None] = {}
        self._are_outputs_finite: Callable[[], bool] | None = None
        self._calls, self._next_review = 0, _CALLS_BETWEEN_REVIEWS
        self._first_begun = self._reviewed = 0.0

    def allow_untaped(self, are_outputs_finite: Callable[[], bool]) -> None:
        """The function reads those outputs of modules that have not been read yet."""
        self._are_outputs_finite = are_outputs_finite

    def tape_all(self) -> None:
        self._are_outputs_finite = None

    def costly_after(self, event: object) -> Stretch | None:
        stretch = self._known.get(event)
        return stretch if stretch is not None and stretch.is_costly else None

    def begin(self, event: object, spared_calls: int = 0, confirm: Callable[[Stretch], bool] | None = None) -> None:
        """`spared_calls` is what it saves, untaped, besides its own calls. `confirm` has the last word on that."""
        if self.current is not None:
            self.end()
        stretch, tape = self._known.get(event), self._tapes.current
        if stretch is None:
            if self._are_outputs_finite is None or len(self._known) >= _STRETCHES_KEPT:
                return
            splits = event.splits if isinstance(event, _Event) else 0
            stretch = self._known.set(event, Stretch(follows_a_model=spared_calls > 0, splits=splits))
            self._first_begun = self._first_begun or time.perf_counter()
        awaits_backward = len(tape.training_calls) > tape.calls_before_backward
        if stretch.needs_taping or awaits_backward:
            return
        self.current = stretch
        stretch.visits += 1
        if stretch.is_costly and self._may_go_untaped(stretch, confirm):
            self._go_untaped(stretch)
            if stretch.busiest_function is not None and stretch.its_return is not None and confirm is None:
                self._return_listener = ReturnListener(
                    stretch.busiest_function, partial(self._split, stretch, stretch.visits)
                )
        else:
            self._taped_visit = _TapedVisit(tape, len(tape.entries) - spared_calls, len(tape.entries))

    def _may_go_untaped(self, stretch: Stretch, confirm: Callable[[Stretch], bool] | None) -> bool:
        if not stretch.visits % _VISITS_BETWEEN_LOOKS or self._pending.failed_test is not None:
            return False
        if function_mode_count() and has_foreign_function_mode():
            return False
        if self._are_outputs_finite is None or not self._are_outputs_finite():
            return False
        return not self._pending.losses if confirm is None else confirm(stretch)

    def _go_untaped(self, stretch: Stretch) -> None:
        self._listener.begin_untaped()
        self.untaped[stretch] = None
        if len(self.untaped) > _STRETCHES_KEPT:
            del self.untaped[next(iter(self.untaped))]
        stretch.nodes = range(next_node_number(), sys.maxsize)
        tape = self._tapes.current
        if stretch.written:
            tape.written.update(stretch.written)
        if tape.known:
            self._tapes.distrust_results()

    def _split(self, stretch: Stretch, visit: int) -> None:
        if self.current is stretch and stretch.visits == visit and self._listener.is_listening:
            depth = self._listener.pause()
            try:
                with self._fail_open:
                    self.begin(stretch.its_return)
            finally:
                self._listener.resume(depth)

    def end(self, carries_gradients: bool = False) -> None:
        stretch, visit = self.current, self._taped_visit
        self.current = self._taped_visit = None
        if stretch is None:
            return
        if (return_listener := self._return_listener) is not None:
            self._return_listener = None
            return_listener.stop()
            # It was not called, or the stretch ends inside it. Listening for it would only cost time.
            if not return_listener.has_returned:
                stretch.busiest_function = None
        stretch.carries_gradients |= carries_gradients
        if visit is None:
            self._listener.end_untaped()
            stretch.nodes = range(stretch.nodes.start, next_node_number())
        elif visit.tape.entries and len(visit.tape.entries) > visit.first_spared:
            self._learn(stretch, visit)

    def end_at_loss(self) -> None:
        """A loss module is called, which makes a score of any model's output that came before."""
        if self.current is not None:
            self.current.computes_a_score |= self.current.follows_a_model
        self.end()

    def _learn(self, stretch: Stretch, visit: _TapedVisit) -> None:
        tape, entries = visit.tape, visit.tape.entries
        calls = len(entries) - visit.first_spared
        stretch.calls += calls + tape.random_calls
        first = min(max(visit.first_spared, 0), len(entries) - 1)
        stretch.lines = entries[first][5], entries[-1][5]
        if stretch.follows_a_model and calls > stretch.most_calls:
            # After the first visit, a longer one is the end of a loop, where gathered outputs may be scored.
            is_end_of_loop, stretch.most_calls = stretch.most_calls > 0, calls
            stretch.computes_a_score |= flows.computes_a_score(entries[visit.first_own :], is_end_of_loop)
        if calls >= _CALLS_WORTH_A_SPLIT and stretch.its_return is not None:
            codes = Counter(entry[5][0] for entry in entries[first:] if entry[5] is not None)
            stretch.busiest_function = next((code for code, count in codes.most_common(1) if 2 * count > calls), None)
        stretch.updates_by_hand |= tape.updated_by_hand
        stretch.written.update(tape.written)
        self._calls += calls
        if self._calls >= self._next_review:
            self._review()

    def _review(self) -> None:
        now = time.perf_counter()
        has_allowance = now - self._first_begun < ALLOWANCE_SECONDS or self._calls < ALLOWANCE_CALLS
        seconds = now - (self._reviewed or self._first_begun)
        for _, stretch in self._known.items():
            if not has_allowance and stretch.calls * _CALL_SECONDS > _COSTLY_SHARE * seconds:
                stretch.is_costly = True
            stretch.calls = 0
        self._reviewed, self._next_review = now, self._calls + _CALLS_BETWEEN_REVIEWS

    def note_held_graph(self, node: int) -> None:
        """A tensor has come onto the tape with a graph. If an untaped stretch made it, that is taped from now on."""
        for stretch in self.untaped:
            stretch.carries_gradients |= node in stretch.nodes

    def forget(self, tensor: Tensor) -> None:
        for _, stretch in self._known.items():
            stretch.written.pop(id(tensor), None)
