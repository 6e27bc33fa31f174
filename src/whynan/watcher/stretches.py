"""Stop taping the stretches of a program that no gradient flows through, once they have proved dear.

A stretch runs from an update, a batch, a backward pass or a module call without gradients to the next of whynan's
hooks. Those hooks need no function mode, so it can be off in between. That is a rest. One begins only while everything
that was checked is finite, so the script's answer to a bad value is always taped.
"""

from __future__ import annotations

import sys
import time
import weakref
from collections.abc import Callable

from torch import Tensor

from whynan.backend.torch_compat import function_mode_count, has_foreign_function_mode, next_node_number
from whynan.capture import flows
from whynan.capture.tape import Tape
from whynan.support.sites import Site
from whynan.watcher.listener import Listener
from whynan.watcher.recording import Recording

# Everything is taped until both have passed, so that a short script is taped in full.
ALLOWANCE_SECONDS, ALLOWANCE_CALLS = 3.0, 1000
# About what it costs to tape a call, and the share of the run's time from which a stretch is dear.
_CALL_SECONDS, _DEAR_SHARE = 1e-5, 0.01
_CALLS_BETWEEN_REVIEWS = 250
# One visit in this many is taped all the same, to keep up with what the stretch writes to.
_VISITS_BETWEEN_LOOKS = 512
_STRETCHES_KEPT = 256


class Stretch:
    """What is known of the code that follows one kind of event."""

    def __init__(self) -> None:
        # Since the last review.
        self.calls = 0
        self.visits = 0

        self.carries_gradients = False
        # It computes a score from a model's output, which may overflow although that output is finite.
        self.computes_a_score = False
        self.follows_a_model = False
        self.most_calls = 0
        self.updates_by_hand = False
        # The parameters that it writes to, by id. They are still checked while it rests.
        self.written: dict[int, weakref.ref[Tensor]] = {}
        self.lines: tuple[Site | None, Site | None] = None, None
        # The numbers of the autograd nodes that were made in its last rest.
        self.nodes = range(0)


class Stretches(Listener, Recording):
    """Decides when the function mode is off. Stretches begin and end inside hooks, with the watcher paused."""

    def __init__(self) -> None:
        Listener.__init__(self)
        Recording.__init__(self)
        # By the id of the optimizer, loader or module that it follows.
        self.stretches: dict[int, Stretch] = {}
        self.stretch: Stretch | None = None
        self.may_rest = False
        # Reads the modules' outputs that have not been read yet, and says whether all were finite.
        self.is_calm: Callable[[], bool] = bool
        self.dear: set[int] = set()
        self.rested: dict[Stretch, None] = {}
        self._start: tuple[Tape, int, int] | None = None
        self._calls, self._next_review = 0, _CALLS_BETWEEN_REVIEWS
        self._first_begun = self._reviewed = 0.0

    def begin_stretch(self, key: int, spared_calls: int = 0, confirm: Callable[[Stretch], bool] | None = None) -> None:
        """`spared_calls` is what a rest saves besides the stretch's own calls. `confirm` has the last word on it."""
        if self.stretch is not None:
            self.end_stretch()
        stretch, tape = self.stretches.get(key), self.tape
        if stretch is None:
            if not self.may_rest or self.is_rerun or len(self.stretches) >= _STRETCHES_KEPT:
                return
            stretch = self.stretches[key] = Stretch()
            stretch.follows_a_model = spared_calls > 0
            self._first_begun = self._first_begun or time.perf_counter()
        if (
            stretch.carries_gradients
            or stretch.computes_a_score
            or len(tape.training_calls) > tape.calls_before_backward
        ):
            return
        self.stretch = stretch
        stretch.visits += 1
        if (
            key in self.dear
            and stretch.visits % _VISITS_BETWEEN_LOOKS
            and self.failed_test is None
            and not (function_mode_count() and has_foreign_function_mode())
            and (not (tape.output_flags or self.bad_results) or self.is_calm())
            and (not self.losses if confirm is None else confirm(stretch))
        ):
            self._rest(stretch)
        else:
            self._start = tape, len(tape.entries) - spared_calls, len(tape.entries)

    def _rest(self, stretch: Stretch) -> None:
        tape = self.tape
        self.is_resting, self.rested[stretch] = True, None
        stretch.nodes = range(next_node_number(), sys.maxsize)
        if stretch.written:
            tape.written.update(stretch.written)
        # An unheard write may change these results, so at their next use they are held and not computed again.
        for key, known in list(tape.known.items()) if tape.known else ():
            tensor = known[0]()
            if tensor is None or not (tensor.requires_grad or known[1] in tape.held):
                del tape.known[key]
                if tensor is not None:
                    self.older[key] = known

    def end_stretch(self, carries_gradients: bool = False) -> None:
        stretch, start, self.stretch, self._start = self.stretch, self._start, None, None
        if stretch is None:
            return
        stretch.carries_gradients |= carries_gradients
        if start is None:
            self.is_resting, stretch.nodes = False, range(stretch.nodes.start, next_node_number())
            return
        tape, first, own_first = start
        if (calls := len(tape.entries) - first) > 0 and tape.entries:
            stretch.calls += calls + tape.random_calls
            stretch.lines = tape.entries[min(max(first, 0), len(tape.entries) - 1)][5], tape.entries[-1][5]
            if stretch.follows_a_model and calls > stretch.most_calls:
                # After the first visit, a longer one is the end of a loop, where gathered outputs may be scored.
                is_first, stretch.most_calls = not stretch.most_calls, calls
                stretch.computes_a_score |= flows.computes_a_score(tape.entries[own_first:], not is_first)
            stretch.updates_by_hand |= tape.updated_by_hand
            stretch.written.update(tape.written)
            self._calls += calls
            if self._calls >= self._next_review:
                self._review()

    def _review(self) -> None:
        now = time.perf_counter()
        has_allowance = now - self._first_begun < ALLOWANCE_SECONDS or self._calls < ALLOWANCE_CALLS
        for key, stretch in self.stretches.items():
            share = stretch.calls * _CALL_SECONDS / (now - (self._reviewed or self._first_begun))
            if not has_allowance and share > _DEAR_SHARE:
                self.dear.add(key)
            stretch.calls = 0
        self._reviewed, self._next_review = now, self._calls + _CALLS_BETWEEN_REVIEWS

    def note_held_graph(self, node: int) -> None:
        """A tensor has come onto the tape with a graph. If a rest made it, that stretch is taped from now on."""
        for stretch in self.rested:
            stretch.carries_gradients |= node in stretch.nodes

    def forget_tensor(self, tensor: Tensor) -> None:
        super().forget_tensor(tensor)
        for stretch in self.stretches.values():
            stretch.written.pop(id(tensor), None)
