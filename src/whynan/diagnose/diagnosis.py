"""What each stage of a diagnosis returns. Unlike a report, these still hold tensors, and no sentences but a rule's."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from whynan.backend.module_names import Owned
from whynan.backend.tensors import HALF_TYPES, non_finite
from whynan.capture.capture import Capture
from whynan.capture.frameworks import Framework
from whynan.diagnose.facts import (
    BlindSpot,
    Difference,
    Explanation,
    Note,
    Oddity,
    Onset,
    Passage,
    RaggedItems,
    Reason,
    Sighting,
    SpikeEvidence,
)
from whynan.diagnose.knowledge import Knowledge
from whynan.kernels import Judgement
from whynan.records import Batch, CauseName, Exactness, Pattern, Peak, Phase, Reading, Sample
from whynan.replay.reproducer import Reproduction
from whynan.support.sites import Site
from whynan.trace.axes import MicroBatch
from whynan.trace.graph import Op, Trace, Value, Where, batch_part
from whynan.trace.probe import Operand
from whynan.trace.reach import born_mask
from whynan.trace.slicing import Chain, Link
from whynan.trace.trail import Flush, Lead, Sought, Trail


@dataclass(frozen=True)
class Blame:
    """Where the bad value was born, and why."""

    where: Where
    cause: CauseName
    reason: Reason | Explanation | RaggedItems
    # The operator that is blamed, if one is, and its trace: for a birth in the Dataset, not that of the step.
    birth: Link | None = None
    trace: Trace | None = None
    number: float | None = None
    # The operand that the rule holds responsible, where the trail starts.
    guilty: Operand | None = None
    # Or, for a written infinity, the mask that put it there.
    mask: Lead | None = None
    kernel: Judgement | None = None
    # A value that was bad before the step read it, and the parameter or buffer that it belongs to.
    arrived: Value | None = None
    state: Owned | None = None
    # For a fault that did not recur: the bad elements of a tensor from the run itself.
    original_mask: Tensor | None = None
    exactness: Exactness | None = None
    sightings: tuple[Sighting, ...] = ()
    notes: tuple[Note, ...] = ()
    blind_spots: tuple[BlindSpot, ...] = ()

    @property
    def sought(self) -> Sought:
        return self.reason.sought if isinstance(self.reason, Explanation) else "value"

    @property
    def is_of_plain_number(self) -> bool:
        """The divisor is 0, and is a number of Python's and no tensor."""
        is_division = self.birth is not None and self.birth.point.op.name == "div" and self.where.node is None
        return is_division and self.sought == "zero" and self.guilty is None


def at_line(site: Site | None, phase: Phase, step: int) -> Where:
    """For a birth that no operator made."""
    return Where(() if site is None else (site,), phase=phase, step=step)


@dataclass(frozen=True)
class Upstream:
    """How the guilty operand came to be what it was."""

    trail: Trail = field(default_factory=Trail)
    sightings: tuple[Sighting, ...] = ()
    # The parameter or buffer that the trail ends at.
    state: Owned | None = None
    # Either of these gives the cause another name.
    underflow: Flush | None = None
    is_unwritten: bool = False
    # Whether training is what made the operand too large or too small.
    ends_at_trained_weight: bool = False


class Culprits(NamedTuple):
    """The responsible samples."""

    batch: MicroBatch
    positions: list[int]
    # The value there does not depend on the batch, as when it is drawn at random. The items are innocent then.
    is_by_position: bool = False
    # The sampler's key for each row, where the collate function has reordered the items.
    reordered_keys: list[Any] | None = None

    @property
    def are_all(self) -> bool:
        return len(self.positions) == self.batch.size


@dataclass(frozen=True)
class Details:
    """What a report shows beside the birth. No fix depends on it."""

    settings: tuple[Sighting, ...] = ()
    passages: tuple[Passage, ...] = ()
    samples: tuple[Sample, ...] = ()
    oddity: Oddity | None = None
    batch: Batch | None = None
    differences: tuple[Difference, ...] = ()
    readings: tuple[Reading, ...] = ()
    pattern: Pattern | None = None
    peaks: tuple[Peak, ...] = ()


@dataclass(frozen=True)
class Diagnosis:
    """All that is known of one fault."""

    capture: Capture
    blame: Blame
    # The blame's cause, unless the trail or the history gives it another name.
    cause: CauseName = "unknown"
    reproduction: Reproduction | None = None
    chain: Chain | None = None
    upstream: Upstream = field(default_factory=Upstream)
    culprits: Culprits | None = None
    # The forward operator that hid the value from the loss.
    mask: Op | None = None
    # The sum of losses, with the side that carries the value.
    term: tuple[Op, int] | None = None
    details: Details = field(default_factory=Details)
    blind_spots: tuple[BlindSpot, ...] = ()
    spike: SpikeEvidence | None = None
    onset: Onset | None = None

    @functools.cached_property
    def trace(self) -> Trace:
        return Trace() if self.reproduction is None else self.reproduction.trace

    @property
    def can_replay_alone(self) -> bool:
        """Whether this process can run the step again by itself, and see the fault."""
        again = self.reproduction
        return again is not None and again.symptom is not None and not again.reproducer.is_together

    @property
    def optimizer(self) -> Any:
        """The one whose update is to blame, or else the one whose update was due."""
        blamed = None if self.onset is None else self.onset.optimizer
        return blamed or self.capture.alarm.updater or self.capture.alarm.optimizer

    @property
    def state(self) -> Owned | None:
        return self.blame.state or self.upstream.state

    @property
    def knowledge(self) -> Knowledge:
        arrived, chain = self.blame.arrived, self.chain
        if self.spike is not None:
            if self.cause != "unknown":
                return Knowledge.BIRTH
            return Knowledge.NONE if self.spike.replayed is None else Knowledge.ARRIVAL
        if self.cause in ("ragged-batch", "kernel") or (arrived is not None and batch_part(arrived)):
            return Knowledge.BIRTH
        if chain is None or chain.end == "collective":
            return Knowledge.NONE
        return Knowledge.ARRIVAL if chain.end in ("leaf", "unseen") else Knowledge.BIRTH

    @property
    def first_bad(self) -> tuple[Value, Tensor] | None:
        """The value in the step's own trace that first went bad, and its bad elements."""
        birth, arrived = self.blame.birth, self.blame.arrived
        if arrived is not None and arrived.data is not None:
            return arrived, non_finite(arrived.data)
        if birth is not None and birth.point.value.data is not None:
            return birth.point.value, born_mask(birth.point)
        leaf = None if self.chain is None else self.chain.leaf
        return None if leaf is None or leaf[0].data is None else (leaf[0], non_finite(leaf[0].data))

    @property
    def half_type(self) -> torch.dtype | None:
        """The narrow dtype that has a part in the fault, if one has."""
        if self.blame.birth is None:
            return None
        point, nearest = self.blame.birth.point, self.upstream.trail.hops[:4]
        values = [point.value, *point.op.inputs, *(hop.value for hop in nearest)]
        return next((value.dtype for value in values if value.dtype in HALF_TYPES), None)

    @property
    def autocast_site(self) -> Site | None:
        """The line that entered autocast around the birth: outside the model, or else inside one with wide weights."""
        where = self.blame.where
        if where.autocast_site is not None or where.module is None:
            return where.autocast_site
        weights = self.capture.names.outermost(where.module).parameters()
        return None if any(w.dtype in HALF_TYPES for w in weights) else self.capture.provenance.inner_autocast_site

    @property
    def autocast_framework(self) -> Framework | None:
        site = self.autocast_site
        return None if site is None else self.capture.provenance.autocast_frameworks.get(site)
