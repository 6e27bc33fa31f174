"""Leave the responsible items out at the line that built the loader: all of them, and not only those of this batch."""

from __future__ import annotations

import ast
import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch.utils.data import Subset

from whynan.backend.random_state import within_reach_of
from whynan.backend.tensors import is_bad
from whynan.capture.batches import BatchPart, Fetch
from whynan.capture.spikes import Figures, Spike
from whynan.capture.symptoms import FailedFetch
from whynan.diagnose.birth import collate
from whynan.diagnose.diagnosis import Diagnosis
from whynan.diagnose.facts import RaggedItems
from whynan.diagnose.history.place_in_run import stage_of
from whynan.diagnose.samples import batch_fields
from whynan.fixes.change import Change
from whynan.fixes.phrases import Phrase, joined, phrase
from whynan.fixes.proposals import Budget, Placed, Proposal, placed
from whynan.fixes.trials import run_trial
from whynan.replay import experiments, refetch
from whynan.replay.sandbox import isolated
from whynan.source.scopes import value_or_itself
from whynan.source.syntax import argument, callee, dataset_given_to, mentions_of
from whynan.source.user_file import UserFile, call_at
from whynan.support.numbers import plural
from whynan.trace.graph import batch_part

_HELPER = "without_items"
_DEFINITION = f'''\
def {_HELPER}(dataset, bad):
    """For a split, `bad` numbers the items as the whole dataset does."""
    is_split = isinstance(dataset, torch.utils.data.Subset)
    numbers = dataset.indices if is_split else range(len(dataset))
    return torch.utils.data.Subset(dataset, [i for i, number in enumerate(numbers) if int(number) not in bad])
'''
# With more than a few items at fault, and more than this share of the data, it is the code that has to change.
_FEW, _LARGEST_SHARE = 3, 0.1
# With these causes, a batch that fails throughout may still be a run of bad items.
_OF_DATA = ("bad-input", "empty-reduction")
# After this long, a search that could not finish in the time allowed is given up.
_PROBE_SECONDS = 2.0
# The share of the time for fixes that may go to searching the dataset.
_SEARCH_SHARE = 0.5


class _Untestable(Exception):
    """The test could not be made on these items."""


class _Findings(NamedTuple):
    """The loader's indices of the items that fail, among the first `searched` of `total`."""

    failing: set[int]
    searched: int
    total: int


class _DatasetArgument(NamedTuple):
    """The call that was given the dataset, and the expression for it."""

    script: UserFile
    call: ast.Call
    given: ast.expr

    @property
    def is_filtered(self) -> bool:
        """Whether an earlier patch leaves items out there already."""
        return isinstance(self.given, ast.Call) and callee(self.given) == _HELPER


def for_samples(diagnosis: Diagnosis, budget: Budget) -> Iterator[Proposal]:
    diagnosis.capture.progress.begin("searching the dataset for more such items")
    deadline = min(budget.deadline, time.monotonic() + _SEARCH_SHARE * budget.seconds)
    symptom, reason, culprits = diagnosis.capture.alarm.symptom, diagnosis.blame.reason, diagnosis.culprits
    records = diagnosis.details.samples
    if not records or (culprits and culprits.is_by_position):
        return
    has_items = all(record.dataset_index is not None for record in records)
    listed = [record.dataset_index if has_items else record.position for record in records]
    proposal = Proposal(_summary("item" if has_items else "sample", listed), None, remark=phrase("not run without"))
    fails: Callable[[list[Any]], bool]
    if isinstance(symptom, FailedFetch) and isinstance(reason, RaggedItems):
        fetch: Fetch | None = symptom.fetch
        usual = next(shape for position, shape in enumerate(reason.shapes) if position not in reason.odd_positions)

        def fails(items: list[Any]) -> bool:
            return any(dict(collate.shapes_in(item, "batch")).get(reason.field) != usual for item in items)

    elif culprits is not None and (culprits.batch.size == 1 or not culprits.are_all or diagnosis.cause in _OF_DATA):
        batch, fetch = culprits.batch, batch_fields.at_birth(diagnosis)[0]
        fails = _ItemTest(diagnosis, fetch, deadline).fails
        if culprits.are_all:
            proposal.remark = phrase("only sample")
        elif batch.seed.from_loader and batch.size not in batch.seed.value.size[:1]:
            proposal.remark = phrase("replaced by others")
        else:
            proposal.change, proposal.remark = Change(leave_out=culprits), phrase("another will fail")
    else:
        return
    is_by_index = fetch is not None and isinstance(fetch.indices, list) and all(type(i) is int for i in fetch.indices)
    place = None if fetch is None else _dataset_argument(fetch, stage_of(diagnosis) == "training")
    if fetch is not None and place is not None and is_by_index and has_items and not fetch.loader.is_gone:
        known = {fetch.indices[record.position] for record in records}
        findings = _search(fetch, fails, deadline)
        proposal = _with_all_items(proposal, fetch, place, known, findings)
        if proposal.edits and not findings.failing.isdisjoint(_in_other_batches(diagnosis, fetch)):
            proposal = replace(proposal, change=None, remark=joined(phrase("several batches"), proposal.remark))
    if proposal.edits or culprits is None or not culprits.are_all or culprits.batch.size == 1:
        yield proposal


def _in_other_batches(diagnosis: Diagnosis, fetch: Fetch) -> Iterator[int]:
    """The items of the step's other micro-batches. A trial can cut only one."""
    for part in (held.source for held in diagnosis.capture.alarm.tape.held.values()):
        if isinstance(part, BatchPart) and part.fetch.notes is fetch.notes and part.fetch is not fetch:
            yield from part.fetch.indices


def _with_all_items(
    proposal: Proposal, fetch: Fetch, place: _DatasetArgument, known: set[int], search: _Findings
) -> Proposal:
    failing, searched, total = search
    if any(index < searched for index in known - failing):
        return replace(proposal, remark=phrase("harmless item"))
    failing |= known
    if len(failing) > max(len(known), _FEW, _LARGEST_SHARE * searched):
        return replace(proposal, remark=phrase("too many", failing=len(failing), items=plural(searched, "item")))
    dataset = fetch.loader.dataset()
    if place.is_filtered:
        failing, dataset = {dataset.indices[index] for index in failing}, dataset.dataset
    numbers = sorted(int(dataset.indices[index]) if isinstance(dataset, Subset) else index for index in failing)
    if isinstance(dataset, Subset) and isinstance(dataset.dataset, Subset):
        return proposal  # A split of a split, whose numbers may differ from run to run.
    remark = phrase("part searched", searched=searched, total=total)
    if searched == total:
        remark = phrase("all searched", items=plural(total, "item"))
    if proposal.change is None:
        remark = joined(proposal.remark, remark)  # Why it has no verdict.
    summary = _summary("item", numbers) if len(failing) > len(known) else proposal.summary
    return replace(
        proposal, summary=summary, remark=remark, edits=_left_out(place, numbers), is_partial=searched < total
    )


def _search(fetch: Fetch, fails: Callable[[list[Any]], bool], deadline: float) -> _Findings:
    dataset, size = fetch.loader.dataset(), len(fetch.indices)
    failing: set[int] = set()
    items: dict[int, Any]
    searched, total, started = 0, len(dataset), time.monotonic()

    def fail_together(chosen: Sequence[int]) -> bool:
        return fails(experiments.repeated([items[index] for index in chosen], size))

    while searched < total and (now := time.monotonic()) < deadline:
        if now - started > _PROBE_SECONDS and started + (now - started) * total / max(searched, 1) > deadline:
            break
        items = {}
        with isolated([], within_reach_of([dataset])), contextlib.suppress(Exception):
            items = {index: dataset[index] for index in range(searched, min(searched + size, total))}
        try:
            if items and fail_together(list(items)):
                failing.update(experiments.failing_alone(list(items), fail_together))
        except _Untestable:
            items = {}
        if not items:
            break
        searched += len(items)
    return _Findings(failing, searched, total)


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
            return is_bad(fields[self._bad_part.name])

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


def _dataset_argument(fetch: Fetch, is_training: bool) -> _DatasetArgument | None:
    if (found := call_at(fetch.notes.site)) is None:
        return None
    script, call = found
    if (given := dataset_given_to(call)) is None:
        # A trainer builds the loader, inside `trainer.train()`.
        built = value_or_itself(script.site, call.func.value) if isinstance(call.func, ast.Attribute) else None
        call = built if isinstance(built, ast.Call) else call
        given = argument(call, "train_dataset" if is_training else "eval_dataset")
    return None if given is None else _DatasetArgument(script, call, given)


def _left_out(place: _DatasetArgument, numbers: list[int]) -> Placed:
    script, call, given = place
    dataset = given
    if place.is_filtered and isinstance(given, ast.Call):
        dataset, numbers = given.args[0], sorted({*numbers, *ast.literal_eval(given.args[1])})
    new = f"{_HELPER}({script.text_of(dataset)}, {{{', '.join(map(str, numbers))}}})"
    # A sampler has to draw from the same, shorter dataset.
    uses = [given]
    for sampler in filter(None, (argument(call, "sampler"), argument(call, "batch_sampler"))):
        built = value_or_itself(script.site, sampler)
        inner = mentions_of(given, built)
        if not inner and getattr(built, "value", built) is not None:
            return []
        uses += inner
    return placed(script, *script.define(_DEFINITION), *(script.replace(use, new) for use in uses))


def _summary(noun: str, listed: list[Any]) -> Phrase:
    return phrase("leave out", noun=f"{noun}s" if listed[1:] else noun, listed=tuple(listed))
