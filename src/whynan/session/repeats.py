"""In a run that goes on after a fault: tell a new fault from one that was seen, and from what that one spoiled."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

from torch import Tensor

from whynan.backend.optimizers import parameters_of
from whynan.backend.tensors import has_nan
from whynan.capture.alarms import Alarm
from whynan.records import Report
from whynan.support.excerpts import printable
from whynan.support.messages import say
from whynan.support.numbers import plural
from whynan.support.weak_ids import WeakIdMap
from whynan.watcher.state import Watcher

if TYPE_CHECKING:
    from whynan.session.filing import Filing

_ITEMS_KEPT, _ITEMS_SHOWN = 10_000, 30


class Repeats:
    """The faults that a run has had so far."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self.seen: dict[str, tuple[Report, Filing]] = {}
        # For each weight that a bad update was let through to: the key of that fault.
        self._exposed: WeakIdMap[str] = WeakIdMap()
        # For each optimizer's serial, or 0: the number of its last bad update, and how many came in a row.
        self._rows: dict[int, tuple[int, int]] = {}
        # By the key of the fault, each item's index and name, in the order in which they came.
        self._skipped_items: dict[str, dict[tuple[int | str | None, str | None], None]] = {}
        self._counts_said: dict[str, int] = {}

    def note_skip(self, key: str, report: Report) -> None:
        items = self._skipped_items.setdefault(key, {})
        if len(items) < _ITEMS_KEPT:
            known = (sample for sample in report.samples if sample.name or sample.dataset_index is not None)
            items.update(dict.fromkeys((sample.dataset_index, sample.name) for sample in known))

    def position(self, alarm: Alarm) -> tuple[int, int]:
        """Whose update it is, and which. Unlike the step, that does not count the updates of other models."""
        optimizer = alarm.updater or alarm.optimizer
        notes = None if optimizer is None else self._watcher.optimizers.get(optimizer)
        return (0, alarm.step) if notes is None else (notes.serial, notes.steps)

    def row_with(self, alarm: Alarm) -> int:
        """How many bad updates in a row there are, if this is one."""
        owner, number = self.position(alarm)
        last, count = self._rows.get(owner, (0, 0))
        return count + 1 if count and number - last <= 1 else 1

    def note(self, alarm: Alarm, key: str, is_let_through: bool) -> None:
        owner, number = self.position(alarm)
        if not alarm.symptom.is_in_evaluation:
            self._rows[owner] = number, self.row_with(alarm)
            for weight in _weights_at_stake(alarm) if is_let_through else ():
                self._exposed.set(weight, key)

    def key_of(self, alarm: Alarm, report: Report, bad_state: Tensor | None) -> str:
        """The same for the same cause, in the same expression, of the same model."""
        earlier = None if bad_state is None or report.cause != "bad-state" else self._exposed.get(bad_state)
        places = (
            f"{place.file}:{place.line}:{place.column}" for place in (report.birth, report.birth.library) if place
        )
        return earlier or f"{report.cause} {' '.join(places)} {self.position(alarm)[0]}"

    def cause_of_aftermath(self, alarm: Alarm) -> str | None:
        """Once a model's weights are NaN each of its steps is, and no diagnosis is needed to know why."""
        if alarm.symptom.is_fatal or not len(self._exposed):
            return None
        if alarm.symptom.is_in_evaluation:
            models = [list(module.parameters()) for module in alarm.tape.modules()]
        else:
            models = [_weights_at_stake(alarm)] if self.row_with(alarm) > 1 else []
        keys = [next(filter(None, map(self._spoiled_by, weights)), None) for weights in models if weights]
        return keys[0] if keys and all(keys) else None

    def _spoiled_by(self, weight: Tensor) -> str | None:
        key = self._exposed.get(weight)
        return key if key is not None and has_nan(weight) else None

    def with_skipped_items(self, key: str, report: Report) -> Report:
        items = self._skipped_items.get(key, ())
        indices, names = (index for index, _ in items if index is not None), (name for _, name in items if name)
        return dataclasses.replace(report, skipped_items=tuple(indices), skipped_names=tuple(names))

    def note_final(self, report: Report, filing: Filing) -> None:
        self.seen |= {key: (report, filing) for key, (_, known) in self.seen.items() if known is filing}

    def count_again(self, key: str, across_ranks: int = 0) -> None:
        if key in self.seen:
            before, filing = self.seen[key]
            report = self.with_skipped_items(key, before)
            has_new_items = report != before
            report = dataclasses.replace(report, occurrences=max(report.occurrences + 1, across_ranks))
            self.seen[key] = report, filing
            # A scheduler may end the job at any time. But a fault on every step must not mean a write on every step.
            if has_new_items or report.occurrences.bit_count() == 1:
                filing.write_report(report)

    def close(self) -> None:
        """Bring the counts up to date, unless an earlier call has."""
        for key, (report, filing) in self.seen.items():
            items = tuple(self._skipped_items.get(key, ()))
            if (report.occurrences > 1 or items) and report.occurrences != self._counts_said.get(key):
                self._counts_said[key] = report.occurrences
                filing.finish(self.with_skipped_items(key, report))
                place, times = f"{report.birth.file}:{report.birth.line}", plural(report.occurrences, "time")
                say(f"the fault at {place} ({report.cause}) was seen {times}.{_skipped(items)}")


def _label(index: int | str | None, name: str | None) -> str:
    return f"{index} ({name})" if name and index is not None else name or str(index)


def _skipped(items: tuple[tuple[int | str | None, str | None], ...]) -> str:
    listed = ", ".join(printable(_label(*item)) for item in items[:_ITEMS_SHOWN])
    more = f", and {len(items) - _ITEMS_SHOWN:,} more that report.json lists" if items[_ITEMS_SHOWN:] else ""
    return f" Updates were skipped for dataset item{'s' if items[1:] else ''} {listed}{more}." if items else ""


def _weights_at_stake(alarm: Alarm) -> list[Any]:
    if alarm.optimizer is not None:
        return parameters_of(alarm.optimizer)
    leaves = (held.fetch() for held in alarm.tape.held.values() if held.live)
    of_modules = (weight for module in alarm.tape.modules() for weight in module.parameters())
    return [weight for weight in (*of_modules, *leaves) if weight is not None and weight.requires_grad]
