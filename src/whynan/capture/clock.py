"""The count of updates that the user's own log shows, as against `step`, which counts every optimizer's calls."""

from __future__ import annotations

import bisect
from typing import NamedTuple


class Clock(NamedTuple):
    """How many updates the failing model has had, and the steps on which the latest of them were made, in order."""

    updates: int
    steps: tuple[int, ...]
    # The run was resumed, and nothing says after how many updates.
    is_since_resume: bool = False

    def iteration_at(self, step: int) -> int:
        """The model's updates before `step`."""
        later = len(self.steps) - bisect.bisect_left(self.steps, step)
        return max(0, self.updates - later)
