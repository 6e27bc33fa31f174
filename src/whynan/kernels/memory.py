"""Find memory faults by experiment.

A stray write shows in the guard zone itself. A stray read shows as a result that changes with what a zone holds:
halving the set of poisoned zones finds the zone, and moving the poison outwards finds how far the read goes.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from whynan.arrays import pattern
from whynan.arrays.pattern_map import MOST_CELLS
from whynan.backend.tensors import non_finite
from whynan.kernels.blocks import Fill, Side
from whynan.kernels.judgement import Buffer, FaultKind, MemoryFault
from whynan.kernels.trials import Bench, Poison, Trial, Zone
from whynan.kernels.values import differing
from whynan.records import Pattern

FILLS = (Fill.NAN, Fill.HIGH, Fill.LOW)


class MemorySearch:
    """The trials of one kernel, and the search for its faults. Raises whatever the kernel raises without poison."""

    def __init__(self, bench: Bench) -> None:
        self._bench = bench
        self.clean = bench.run(Poison())
        if self.clean.error is not None:
            raise self.clean.error
        self.repeat = bench.run(Poison())
        self.poisoned = {fill: bench.run(Poison(fill)) for fill in FILLS}
        # A kernel with a random source of its own can still be judged by where its results are finite.
        self.is_noisy = False  # `_differs` reads it.
        self.is_noisy = self._differs(self.repeat)

    def find_faults(self) -> tuple[tuple[MemoryFault, ...], bool]:
        """The memory faults, and whether its results also vary in a way that none of them explains."""
        reads: dict[Zone, MemoryFault] = {}
        is_unstable = self.is_noisy
        for fill, trial in self.poisoned.items():
            if not self._differs(trial):
                continue
            for zone in self._guilty(fill, [zone for zone in self.clean.zones if zone not in reads]):
                if fault := self._confirmed_read(fill, zone):
                    reads[zone] = fault
            is_unstable |= not reads
        return (*reads.values(), *self._writes()), is_unstable

    def _differs(self, trial: Trial) -> bool:
        before, after = self.clean.results, trial.results
        if trial.error or before.keys() != after.keys() or any(before[n].shape != after[n].shape for n in before):
            return True
        return bool(self._changes(trial))

    def _changes(self, trial: Trial) -> dict[Buffer, Tensor]:
        changes = {}
        for buffer, before in self.clean.results.items():
            after = trial.results.get(buffer)
            if after is not None and after.shape == before.shape:
                changed = non_finite(before) != non_finite(after) if self.is_noisy else differing(before, after)
                if changed.any():
                    changes[buffer] = changed
        return changes

    def _guilty(self, fill: Fill, zones: list[Zone]) -> list[Zone]:
        if not zones or not self._differs(self._bench.run(Poison(fill, frozenset(zones)))):
            return []
        half = len(zones) // 2
        return self._guilty(fill, zones[:half]) + self._guilty(fill, zones[half:]) if half else zones

    def _confirmed_read(self, fill: Fill, zone: Zone) -> MemoryFault | None:
        # A kernel that fails now and then must not be taken for one that reads this zone: the change has to come and
        # go with the poison, in an order that no short period follows.
        trial = self.clean
        for poisoned in (True, False, False, True, True, False, True):
            trial = self._bench.run(Poison(fill, [zone] if poisoned else []))
            if self._differs(trial) != poisoned:
                return None
        if zone[1] is Side.INSIDE:
            fault = self._uninitialised(zone, trial)
        else:
            fault = self._out_of_bounds("read", zone, None if zone[1] is Side.BETWEEN else self._reach(fill, zone))
        spoiled = tuple((buffer, _pattern_of(changed)) for buffer, changed in self._changes(trial).items())
        return replace(fault, spoiled=spoiled)

    def _reach(self, fill: Fill, zone: Zone) -> int:
        """The fewest elements next to the data that must be clean for the result to be."""
        dirty, clean = 0, self.clean.buffers[zone[0]].zone_elements
        while clean - dirty > 1:
            spare = min(2 * dirty + 1, (dirty + clean) // 2)  # Most strays are near, so start there.
            if self._differs(self._bench.run(Poison(fill, [zone], spare))):
                dirty = spare
            else:
                clean = spare
        return clean

    def _writes(self) -> Iterator[MemoryFault]:
        farthest: dict[Zone, int] = {}
        plain = (self.clean, self.repeat, *self.poisoned.values())
        guard_zones = [zone for zone in self.clean.zones if zone[1] is not Side.INSIDE]
        for trial in (*plain, self._bench.run(Poison(Fill.SIGNALLING, frozenset(guard_zones)))):
            for zone, elements in trial.writes.items():
                if zone in self.clean.zones:
                    farthest[zone] = max(elements, farthest.get(zone, 0))
        for zone, elements in farthest.items():
            keeps_value = not any(zone in trial.writes for trial in plain)
            yield replace(self._out_of_bounds("write", zone, elements), keeps_value=keeps_value)

    def _out_of_bounds(self, kind: FaultKind, zone: Zone, elements: int | None) -> MemoryFault:
        (buffer, itemsize, zone_elements), side = self.clean.buffers[zone[0]], zone[1]
        if side is Side.BETWEEN or elements is None:
            return MemoryFault(kind, buffer, side, elements)
        return MemoryFault(kind, buffer, side, elements, elements * itemsize, leaves_zone=elements >= zone_elements)

    def _uninitialised(self, zone: Zone, trial: Trial) -> MemoryFault:
        buffer = self.clean.buffers[zone[0]].buffer
        changed = self._changes(trial).get(buffer)
        # An element that was never written holds the zero it started with. One that was added to does not.
        if changed is None or (self.clean.results[buffer] != 0)[changed].any():
            return MemoryFault("uninitialised", buffer)
        places = changed.nonzero()
        return MemoryFault(
            "unwritten", buffer, elements=len(places), total=changed.numel(), first=tuple(places[0].tolist())
        )


def _pattern_of(changed: Tensor) -> Pattern:
    """Only a stack of images is taken to have samples: a kernel's matrix has rows."""
    return pattern.describe(changed.numpy(), 0 if changed.ndim >= 4 else None, (MOST_CELLS, MOST_CELLS))
