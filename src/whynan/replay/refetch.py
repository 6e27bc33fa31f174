"""Fetch a batch again from the same random state, to see inside the Dataset and the collate function."""

from __future__ import annotations

import contextlib
import copy
import functools
import os
import sys
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any

import numpy
import torch
from torch import Tensor

from whynan.backend import torch_compat
from whynan.backend.random_state import set_data_random_state, within_reach_of
from whynan.backend.structures import tensors_by_path
from whynan.backend.tensors import same_bits
from whynan.capture.batches import Fetch, WorkerStates
from whynan.capture.capture import Capture
from whynan.capture.provenance import NumpyWarning, warning_from
from whynan.rehearsal.opened_files import hearing_of_data_files
from whynan.replay import row_order
from whynan.replay.locator import Locator, ReplayContext
from whynan.replay.sandbox import isolated
from whynan.replay.tracer import Tracer
from whynan.support.sites import IS_USER_FILE, Site
from whynan.trace.graph import Trace, Value, Where

_BUDGET = 256 << 20


@dataclass
class Refetched:
    """One more fetch of a batch, traced: the items, the tensors that they were collated into, or the error."""

    trace: Trace
    # In the order of the batch's rows, as is all that goes by position here.
    items: list[Any] = field(default_factory=list)
    # What the sampler gave for each, if the collate function has changed their order.
    reordered_keys: list[Any] | None = None
    fields: dict[str, Value] = field(default_factory=dict)
    # By position in the batch; None is the collate function.
    warnings: dict[int | None, list[NumpyWarning]] = field(default_factory=dict)
    returns: dict[int, Site] = field(default_factory=dict)
    files: dict[int | None, list[str]] = field(default_factory=dict)
    has_default_collate: bool = False
    first_collate_op: int = 0
    error: Exception | None = None


def refetch(
    capture: Capture, fetch: Fetch, name: str | None = None, expected: Tensor | None = None
) -> Refetched | None:
    """The first attempt that gives `expected` for the field `name`; or, with neither, the first that raises."""
    if fetch.indices is None or fetch.loader.is_gone:
        return None
    for state in random_states_for(fetch, capture.shared_folder)[::-1] or [None]:
        attempt = _attempt(fetch, state)
        if name is None or expected is None:
            if attempt.error is not None:
                return attempt
        elif name in attempt.fields and same_bits(expected, attempt.fields[name].data):  # type: ignore[arg-type]
            return _in_order_of_rows(fetch, attempt)
    return None


def _in_order_of_rows(fetch: Fetch, fetched: Refetched) -> Refetched:
    if fetched.has_default_collate or not fetch.loader.is_batching or not isinstance(fetched.items, list):
        return fetched
    batch = {name: value.data for name, value in fetched.fields.items() if value.data is not None}
    order = row_order.items_by_row(batch, fetched.items, functools.partial(collated, fetch))
    if order is None or len(order) != len(fetch.indices):
        return fetched
    rows: dict[Any, Any] = {None: None} | {position: row for row, position in enumerate(order)}
    return replace(
        fetched,
        items=[fetched.items[position] for position in order],
        reordered_keys=[fetch.indices[position] for position in order],
        warnings={rows[position]: warned for position, warned in fetched.warnings.items()},
        returns={rows[position]: site for position, site in fetched.returns.items()},
        files={rows[position]: paths for position, paths in fetched.files.items()},
    )


def random_states_for(fetch: Fetch, shared_folder: str | None) -> list[Any]:
    """Those in which the dataset may have been called for it. A worker has one for each epoch with the same batch."""
    if fetch.random is not None:
        return [fetch.random]
    rings = (WorkerStates(shared_folder, os.getpid(), worker) for worker in range(fetch.loader.workers))
    return [state for ring in rings for state in ring.find(fetch.indices)]


def one_item(fetch: Fetch, index: int) -> Refetched:
    return _attempt(fetch._replace(indices=[index]), None)


def collated(fetch: Fetch, items: list[Any]) -> dict[str, Tensor] | None:
    """The tensors of a batch of these items. None if the collate function refuses them."""
    collate = fetch.loader.collate()
    with isolated([], within_reach_of([collate])), contextlib.suppress(Exception):
        return dict(tensors_by_path(collate(list(map(_shallow_copy, items))), "batch", objects=2))
    return None


def neighbours(fetch: Fetch, count: int) -> list[Any]:
    """Some items of the dataset from outside the batch. Any that cannot be loaded is left out."""
    dataset, items = fetch.loader.dataset(), []
    with isolated([], within_reach_of([dataset])), contextlib.suppress(Exception):
        for index in range(0, len(dataset), max(1, len(dataset) // count)):
            if index not in fetch.indices:
                items.append(dataset[index])
    return items


def _attempt(fetch: Fetch, state: tuple[Any, ...] | None) -> Refetched:
    tracer, context = Tracer(_BUDGET), ReplayContext(_load.__code__)
    tracer.where = Locator(context)
    context.base = Where(phase="data", step=fetch.step)
    result = Refetched(tracer.trace, has_default_collate=fetch.loader.collate() is torch.utils.data.default_collate)
    generators = within_reach_of([fetch.loader.dataset(), fetch.loader.collate()])
    with isolated([], [*generators, *(fetch.notes.generators or ())]):
        try:
            if state is not None:
                set_data_random_state(state)
                for rewind in state[3] if state[3:] else ():
                    rewind()
            with torch_compat.with_function_modes(), tracer:
                batch = _load(fetch, result)
            seen = ((name, tracer.observe(tensor)) for name, tensor in tensors_by_path(batch, "batch", objects=2))
            result.fields = {name: value for name, value in seen if value is not None}
        except Exception as error:
            result.error = error
        finally:
            tracer.restore()
    return result


def _load(fetch: Fetch, result: Refetched) -> Any:
    dataset, collate, is_batching = fetch.loader.dataset(), fetch.loader.collate(), fetch.loader.is_batching
    if is_batching and type(dataset) is not torch.utils.data.Subset and getattr(dataset, "__getitems__", None):
        with _listening(fetch, result, None):
            result.items = dataset.__getitems__(fetch.indices)
    else:
        for position, index in enumerate(fetch.indices if is_batching else [fetch.indices]):
            with _listening(fetch, result, position):
                result.items.append(dataset[index])
    result.first_collate_op = len(result.trace.ops)
    with _listening(fetch, result, None):
        # Copies, since a collate function may take its items apart.
        return collate(list(map(_shallow_copy, result.items)) if is_batching else result.items[0])


def _shallow_copy(item: Any) -> Any:
    return copy.copy(item) if isinstance(item, Mapping | list) else item


@contextlib.contextmanager
def _listening(fetch: Fetch, result: Refetched, position: int | None) -> Iterator[None]:
    """NumPy's floating-point warnings carry the line. So does the `return` of `__getitem__`."""

    def hear(message: Any, *_: Any) -> None:
        if isinstance(message, RuntimeWarning):
            warning = warning_from(sys._getframe(1), str(message), fetch.step)
            result.warnings.setdefault(position, []).append(warning)

    def profile(frame: FrameType, event: str, _: Any) -> None:
        code = frame.f_code
        if (
            event == "return"
            and code.co_name == "__getitem__"
            and IS_USER_FILE[code.co_filename]
            and position is not None
        ):
            result.returns[position] = code, frame.f_lasti

    def note_file(path: str) -> None:
        result.files.setdefault(position, []).append(path)

    profiler = sys.getprofile()
    with (
        warnings.catch_warnings(),
        numpy.errstate(divide="warn", invalid="warn", over="warn"),
        hearing_of_data_files(note_file),
    ):
        warnings.simplefilter("always")
        warnings.showwarning = hear  # type: ignore[assignment]
        # A profiler of the user's is left alone, at the price of that one line.
        if profiler is None:
            sys.setprofile(profile)
        try:
            yield
        finally:
            if profiler is None:
                sys.setprofile(None)
