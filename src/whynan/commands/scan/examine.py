"""Load one item and boil it down to a few numbers. This is all that a worker process does."""

from __future__ import annotations

import random
import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import count

import numpy as np

from whynan.arrays.leaves import Keys, Leaf
from whynan.arrays.pattern import describe
from whynan.arrays.tensor_values import Measures, measure, non_finite_mask
from whynan.arrays.unreadable import UnreadableFile
from whynan.commands.scan.sources import Items, Source
from whynan.commands.scan.user_code import error_words
from whynan.rehearsal.opened_files import hearing_of_data_files
from whynan.source import item_names

# Fewer equal values than this are unremarkable.
SMALLEST_CONSTANT = 8
_MOST_CHANNELS = 16


@dataclass(frozen=True, slots=True, kw_only=True)
class FieldSummary:
    """The measurements of one array in an item."""

    keys: Keys
    measures: Measures
    from_python: bool
    # Only its NaNs and Infs are known, so it cannot be compared with other items.
    is_partly_read: bool = False
    # Where the non-finite values lie.
    where: str = ""
    # The first constant slice along axis 0, with its value, of an image that is not constant.
    flat_channel: tuple[int, float] | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class ItemSummary:
    """What a worker sends back for one item: its fields, those it could not check and why, or the load error."""

    fields: tuple[FieldSummary, ...] = ()
    unread: tuple[tuple[Keys, str], ...] = ()
    without_numbers: tuple[tuple[Keys, str], ...] = ()
    notes: tuple[str, ...] = ()
    error: str = ""
    name: str | None = None


def examine(source: Source, position: int, seed: int) -> ItemSummary:
    # A seed for each item makes random augmentation the same whichever process loads it.
    _seed_everything(seed + position)
    if type(source) is not Items:
        return _summarise(partial(source.read, position))
    loaded, files = list[object](), list[str]()

    def read() -> Iterable[Leaf]:
        with hearing_of_data_files(files.append):
            loaded.append(source.dataset[position])
        return source.unpack(loaded[0])

    summary = _summarise(read)
    return replace(summary, name=item_names.name_of(source.dataset, position, next(iter(loaded), None), files))


def examine_in_order(source: Source, length: int, seed: int) -> Generator[ItemSummary, None, None]:
    with _random_state_kept():
        for position in range(length):
            yield examine(source, position, seed)


def examine_stream(source: Items, seed: int, unread: list[str]) -> Generator[ItemSummary, None, None]:
    with _random_state_kept():
        _seed_everything(seed)
        stream: Iterator[object] | None = None
        for position in count():
            try:
                stream = iter(source.dataset) if stream is None else stream
                item = next(stream)
            except StopIteration:
                return
            except (Exception, SystemExit) as error:
                unread.append(f"The stream raised an error at item {position}, so nothing after it was read.")
                yield ItemSummary(error=error_words(error))
                return
            yield replace(_summarise(partial(source.unpack, item)), name=item_names.in_fields(item))


def _summarise(read: Callable[[], Iterable[Leaf]]) -> ItemSummary:
    fields = []
    unread: list[tuple[Keys, str]] = []
    without_numbers: list[tuple[Keys, str]] = []
    notes: tuple[str, ...] = ()
    try:
        for leaf in read():
            if leaf.problem:
                (unread if leaf.is_unread else without_numbers).append((leaf.keys, leaf.problem))
            if leaf.values is not None:
                fields.append(_summarise_field(leaf))
            notes = leaf.notes or notes
    except UnreadableFile as error:
        return ItemSummary(error=f"the file {error.reason}")
    except (Exception, SystemExit) as error:
        return ItemSummary(error=error_words(error))
    return ItemSummary(fields=tuple(fields), unread=tuple(unread), without_numbers=tuple(without_numbers), notes=notes)


def _summarise_field(leaf: Leaf) -> FieldSummary:
    measures = measure(leaf.values)
    return FieldSummary(
        keys=leaf.keys,
        measures=measures,
        from_python=leaf.from_python,
        is_partly_read=bool(leaf.problem),
        where=describe(non_finite_mask(leaf.values), batch_axis=None).words if measures.non_finite else "",
        flat_channel=_flat_channel(leaf, measures),
    )


def constant_value(measures: Measures) -> float | None:
    """The one value that fills an array, if there is one."""
    if measures.non_finite or measures.finite_range is None or measures.size < SMALLEST_CONSTANT:
        return None
    low, high = measures.finite_range
    # Complex numbers of equal magnitude can still differ.
    return low if low == high and (low == 0 or not measures.dtype.startswith("complex")) else None


def _flat_channel(leaf: Leaf, measures: Measures) -> tuple[int, float] | None:
    is_image = len(measures.shape) >= 3 and 1 < measures.shape[0] <= _MOST_CHANNELS
    # A one-hot mask has an empty channel for each absent class.
    if not is_image or measures.is_integral or measures.only_zeros_and_ones or constant_value(measures) is not None:
        return None
    for channel in range(measures.shape[0]):
        if (value := constant_value(measure(leaf.values[channel]))) is not None:
            return channel, value
    return None


def _seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed % 2**63)


@contextmanager
def _random_state_kept() -> Iterator[None]:
    """A scan just before training must not change what training draws."""
    torch = sys.modules.get("torch")
    python_state, numpy_state = random.getstate(), np.random.get_state()
    torch_state = torch.get_rng_state() if torch else None
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        if torch:
            torch.set_rng_state(torch_state)
