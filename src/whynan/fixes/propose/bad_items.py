"""List the responsible items for the user to remove: all of them, and not only those of this batch.

There is no patch for that. An index may mean another item in the next run, or in another loader that the same line
builds, and a wrapper would hide the dataset's own attributes.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from whynan.backend.random_state import within_reach_of
from whynan.backend.tensors import is_bad
from whynan.capture.batches import BatchPart, Fetch
from whynan.capture.item_shapes import shapes_in
from whynan.capture.spikes import Figures, Spike
from whynan.capture.symptoms import FailedFetch
from whynan.diagnose.diagnosis import Diagnosis
from whynan.diagnose.facts import RaggedItems
from whynan.diagnose.samples import batch_fields
from whynan.diagnose.samples.attribution import item_of
from whynan.fixes.change import Change
from whynan.fixes.phrases import Phrase, phrase
from whynan.fixes.proposals import Proposal, Situation
from whynan.fixes.trials import run_trial
from whynan.replay import experiments, refetch
from whynan.replay.sandbox import isolated
from whynan.source import item_names
from whynan.support.numbers import plural
from whynan.trace.graph import batch_part

# With more than a few items at fault, and more than this share of the data, it is the code that has to change.
_FEW, _LARGEST_SHARE = 3, 0.1
# With these causes, a batch that fails throughout may still be a run of bad items.
_OF_DATA = ("bad-input", "empty-reduction")
# After this long, a search that could not finish in the time allowed is given up.
_PROBE_SECONDS = 2.0
_MOST_NAMED = 200
# The share of the time for fixes that may go to searching the dataset.
_SEARCH_SHARE = 1 / 6


class _Untestable(Exception):
    """The test could not be made on these items."""


class _Findings(NamedTuple):
    """The loader's indices of the items that fail, among the first `searched` of `total`."""

    failing: set[int]
    searched: int
    total: int
    # For each name, the searched items that go by it.
    bearers: dict[str, list[int]]


def for_samples(situation: Situation) -> Iterator[Proposal]:
    diagnosis = situation.diagnosis
    symptom, reason, culprits = diagnosis.capture.alarm.symptom, diagnosis.blame.reason, diagnosis.culprits
    records = diagnosis.details.samples
    # An item that only looks up a spoiled weight is as good as any other.
    if not records or (culprits and culprits.is_by_position) or diagnosis.cause == "bad-state":
        return
    diagnosis.capture.progress.begin("searching the dataset for more such items")
    deadline = min(situation.deadline, time.monotonic() + _SEARCH_SHARE * situation.seconds)
    has_items = all(record.dataset_index is not None for record in records)
    listed = [str(record.dataset_index if has_items else record.position) for record in records]
    proposal = Proposal(_summary("item" if has_items else "sample", listed), items=listed if has_items else ())
    common_cure = phrase("one shape" if isinstance(reason, RaggedItems) else "common to items")
    fails: Callable[[list[Any]], bool]
    if isinstance(symptom, FailedFetch) and isinstance(reason, RaggedItems):
        fetch: Fetch | None = symptom.fetch
        usual = next(shape for position, shape in enumerate(reason.shapes) if position not in reason.odd_positions)

        def fails(items: list[Any]) -> bool:
            return any(dict(shapes_in(item)).get(reason.field) != usual for item in items)

    elif culprits is not None and (culprits.batch.size == 1 or not culprits.are_all or diagnosis.cause in _OF_DATA):
        batch, fetch = culprits.batch, batch_fields.at_birth(diagnosis)[0]
        fails = _ItemTest(diagnosis, fetch, deadline).fails
        # Items that span several rows cannot be cut out.
        can_be_cut = not batch.seed.from_loader or batch.size in batch.seed.value.size[:1]
        if can_be_cut and not culprits.are_all:
            proposal.experiment = Change(leave_out=culprits)
    else:
        return
    is_by_index = fetch is not None and isinstance(fetch.indices, list) and all(type(i) is int for i in fetch.indices)
    if fetch is not None and is_by_index and has_items and not fetch.loader.is_gone:
        dataset = fetch.loader.dataset()
        known = {index for index in fetch.indices if str(item_of(dataset, index)) in listed}
        findings = _search(fetch, fails, deadline)
        if not findings.failing.isdisjoint(_in_other_batches(diagnosis, fetch)):
            proposal.experiment = None
        yield _with_all_items(proposal, fetch, known, findings, common_cure)
    elif proposal.experiment is not None or (has_items and (culprits is None or culprits.batch.size == 1)):
        yield proposal


def _in_other_batches(diagnosis: Diagnosis, fetch: Fetch) -> Iterator[int]:
    """The items of the step's other micro-batches. An experiment can cut only one."""
    for part in (held.source for held in diagnosis.capture.alarm.tape.held.values()):
        if isinstance(part, BatchPart) and part.fetch.notes is fetch.notes and part.fetch is not fetch:
            yield from part.fetch.indices


def _with_all_items(
    proposal: Proposal, fetch: Fetch, known: set[int], search: _Findings, common_cure: Phrase
) -> Proposal:
    failing, searched, total, bearers = search
    if any(index < searched for index in known - failing):
        return replace(proposal, remark=phrase("harmless item"), items=(), advice_instead=phrase("beyond the item"))
    if len(failing | known) > max(len(known), _FEW, _LARGEST_SHARE * searched):
        remark = phrase("too many", failing=len(failing), items=plural(searched, "item"))
        share = len(failing) / max(searched, 1)
        return replace(proposal, remark=remark, items=(), failing_share=share, advice_instead=common_cure)
    dataset = fetch.loader.dataset()
    indices = sorted(failing | known, key=lambda index: str(item_of(dataset, index)).zfill(20))
    # A file all of whose items fail is listed once.
    whole = {name: own for name, own in bearers.items() if searched == total and own[1:] and failing.issuperset(own)}
    single = [index for index in indices if not any(index in own for own in whole.values())]
    names = [*whole, *(_label_of(fetch, index, bearers) for index in single[:_MOST_NAMED])]
    if None in names or len(set(names)) < len(whole) + len(single):
        names = [str(item_of(dataset, index)) for index in indices]
    extent = phrase("part searched", searched=searched, total=total) if searched else None
    if searched == total:
        extent = phrase("all searched", items=plural(total, "item"))
    listed = list(filter(None, names))
    return replace(proposal, summary=_summary("item", listed), remark=extent, items=listed)


def _label_of(fetch: Fetch, index: int, bearers: dict[str, list[int]]) -> str | None:
    """A name lasts from run to run, unlike an index. But it may be that of a file which holds other items too."""
    dataset = fetch.loader.dataset()
    name, item = _named(fetch, index)
    if name is None:
        return None
    for other in dict.fromkeys([*bearers.get(name, [])[:2], index - 1, index + 1]):
        if other != index and 0 <= other < len(dataset):
            other_name, namesake = _named(fetch, other)
            if other_name == name:
                place = item_names.place_among_namesakes(item, namesake)
                return f"{name} ({place})" if place else f"{item_of(dataset, index)} (a part of {name})"
    return name


def _named(fetch: Fetch, index: int) -> tuple[str | None, Any]:
    fetched = refetch.one_item(fetch, index)
    item = next(iter(fetched.items), None)
    return item_names.name_of(fetch.loader.dataset(), index, item, fetched.files.get(0, ())), item


def _summary(noun: str, listed: list[str]) -> Phrase:
    return phrase("leave out", noun=f"{noun}s" if listed[1:] else noun, listed=tuple(listed))


def _search(fetch: Fetch, fails: Callable[[list[Any]], bool], deadline: float) -> _Findings:
    dataset, size = fetch.loader.dataset(), len(fetch.indices)
    failing: set[int] = set()
    items: dict[int, Any]
    bearers: dict[str, list[int]] = {}
    searched, total, started = 0, len(dataset), time.monotonic()

    def fail_together(chosen: Sequence[int]) -> bool:
        return fails(experiments.repeated([items[index] for index in chosen], size))

    while searched < total and (now := time.monotonic()) < deadline:
        if now - started > _PROBE_SECONDS and started + (now - started) * total / max(searched, 1) > deadline:
            break
        items = {}
        with isolated([], within_reach_of([dataset])), contextlib.suppress(Exception):
            items = {index: dataset[index] for index in range(searched, min(searched + size, total))}
        for index, item in items.items():
            if (name := item_names.name_of(dataset, index, item)) is not None:
                bearers.setdefault(name, []).append(index)
        try:
            if items and fail_together(list(items)):
                failing.update(experiments.failing_alone(list(items), fail_together))
        except _Untestable:
            items = {}
        if not items:
            break
        searched += len(items)
    return _Findings(failing, searched, total, bearers)


class _ItemTest:
    """Tests items by the field that arrived bad, or else by running the failing step on them."""

    def __init__(self, diagnosis: Diagnosis, fetch: Fetch | None, deadline: float) -> None:
        arrived = diagnosis.blame.arrived
        self._diagnosis, self._fetch, self._deadline = diagnosis, fetch, deadline
        self._bad_part = None if arrived is None else batch_part(arrived)

    @functools.cached_property
    def _healthy_items(self) -> list[Any]:
        """For a spike: the other items of its batch."""
        diagnosis, culprits = self._diagnosis, self._diagnosis.culprits
        if diagnosis.spike is None or culprits is None or (again := batch_fields.fetched_again(diagnosis)) is None:
            return []
        return [item for position, item in enumerate(again[1].items) if position not in culprits.positions]

    def fails(self, items: list[Any]) -> bool:
        fetch = self._fetch
        if self._healthy_items:
            # A batch full of one hard item may spike, where that item among ordinary ones does not.
            distinct = {id(item): item for item in items}.values()
            items = list(itertools.islice(itertools.chain(distinct, itertools.cycle(self._healthy_items)), len(items)))
        if fetch is None or (fields := refetch.collated(fetch, items)) is None:
            raise _Untestable
        if self._bad_part is not None and self._bad_part.name in fields:
            if is_bad(fields[self._bad_part.name]):
                return True
            # A window over a series may have the same gap in its target. Only the step can tell whether that harms.
            if not any(map(is_bad, fields.values())):
                return False

        if not self._diagnosis.can_replay_alone:
            raise _Untestable

        # Every micro-batch of the step, since another may have a bad item of its own.
        other_items = experiments.OtherItems(fetch, fields, in_every_micro_batch=True)
        trial = run_trial(self._diagnosis, Change(on_input=other_items.held), self._deadline)
        if trial.outcome == "not tried":
            raise _Untestable
        if trial.kind == "still spikes" and isinstance(spike := self._diagnosis.capture.alarm.symptom, Spike):
            return max(Figures(trial.loss or 0, trial.gradient_norm or 0).over(spike.usual)) > spike.factor
        return trial.outcome == "no help"
