"""How far the run has got, and the steps from which a rerun watches more closely."""

from __future__ import annotations

import sys
import time


class Counts:
    """Updates and backward passes so far."""

    def __init__(self) -> None:
        self.updates = 0
        self.passes = 0
        self.hand_updates = 0
        # When the first backward pass ended, by `time.monotonic`.
        self.began = 0.0
        # From this step on, everything is copied and checked, whatever it costs.
        self.thorough_from = sys.maxsize
        self.is_rerun = self.is_thorough = False
        # In the rerun of a divergence: the step at which it began.
        self.onset_step: int | None = None
        # Under `--light`: the last step on which everything was checked and found finite.
        self.last_clean_step: int | None = None

    @property
    def counts_passes(self) -> bool:
        """Whether a step is a backward pass, as it is while all updates are written by hand."""
        return self.updates == 0 and self.hand_updates > 0

    @property
    def step(self) -> int:
        return self.updates or (self.passes if self.hand_updates else 0)

    @property
    def step_of_last_pass(self) -> int:
        """An update by hand belongs to the backward pass before it, which has been counted already."""
        return self.step - 1 if self.counts_passes else self.step

    def count_update(self) -> None:
        self.updates += 1
        self.is_thorough = self.updates >= self.thorough_from

    def count_pass(self) -> None:
        self.passes += 1
        self.began = self.began or time.monotonic()

    def leap_to(self, step: int) -> None:
        if self.counts_passes:
            self.passes = step
        else:
            self.updates, self.is_thorough = step, step >= self.thorough_from

    def count_hand_update(self) -> None:
        self.hand_updates += 1

    def note_clean_step(self, step: int) -> None:
        self.last_clean_step = step

    def be_thorough_from(self, step: int) -> None:
        self.thorough_from, self.is_rerun, self.is_thorough = step, True, self.updates >= step

    def expect_onset_at(self, step: int | None) -> None:
        self.onset_step = step
