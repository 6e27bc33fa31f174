"""A batch that could not be stacked: which items, which field, which shapes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from traceback import walk_tb
from typing import Any

from whynan.backend import torch_compat
from whynan.capture.batches import Fetch
from whynan.capture.capture import Capture
from whynan.diagnose.diagnosis import Blame, Details, Diagnosis, at_line
from whynan.diagnose.facts import RaggedItems, Sighting
from whynan.diagnose.samples.attribution import item_of
from whynan.records import Batch, BatchField, Sample
from whynan.replay.refetch import Refetched, neighbours, refetch
from whynan.source import item_names
from whynan.source.places import place_of
from whynan.trace.graph import Trace

_NEIGHBOURS = 16


def diagnose(capture: Capture, fetch: Fetch, error: BaseException | None) -> Diagnosis | None:
    """None unless all items load, the collate function fails on them, and their shapes differ."""
    if not fetch.loader.is_batching:
        return None
    is_stream = fetch.indices is None
    again = _left_in_traceback(error) if is_stream else refetch(capture, fetch)
    if again is None or not (is_stream or len(again.items) == len(fetch.indices)):
        return None
    items = [dict(shapes_in(item, "batch")) for item in again.items]
    ragged = [name for name in items[0] if len({item.get(name) for item in items}) > 1]
    if not ragged or not any(word in str(again.error) for word in ("size", "shape", "dimension", "length")):
        return None
    name = ragged[0]
    shapes = [item.get(name) for item in items]
    usual = _usual_shape(fetch, name, shapes)
    # With no usual shape, the items are described against the first, and none is blamed.
    odd = [position for position, shape in enumerate(shapes) if shape != (usual or shapes[0])]
    dataset, keys = fetch.loader.dataset(), [None] * len(items) if is_stream else fetch.indices
    indices = [position if is_stream else item_of(dataset, key) for position, key in enumerate(keys)]
    returned = Sighting(
        "returns shape", again.returns.get(odd[0]), "origin", str(indices[odd[0]]), shape=shapes[odd[0]]
    )
    where, reason = at_line(fetch.site, "data", capture.alarm.step), RaggedItems(name, indices, shapes, odd, ragged[1:])
    fields = tuple(
        BatchField(name=f"{name} of item {index}", shape=shape or (), dtype="", is_odd=bool(usual) and shape != usual)
        for index, shape in zip(indices[:8], shapes, strict=False)
    )
    batch = Batch(
        size=len(items),
        fields=fields,
        loader=place_of(fetch.notes.site),
        default_batch_size=fetch.notes.default_batch_size,
    )
    names = {at: item_names.name_of(dataset, keys[at], again.items[at], again.files.get(at, ())) for at in odd}
    samples = tuple(
        Sample(position=at, dataset_index=None if is_stream else indices[at], name=names[at]) for at in odd if usual
    )
    blame = Blame(where, "ragged-batch", reason, sightings=(returned,))
    return Diagnosis(
        capture, blame, blame.cause, details=Details(samples=samples, batch=batch, readings=capture.readings())
    )


def _left_in_traceback(error: BaseException | None) -> Refetched | None:
    """A stream's items cannot be fetched again. They are still there, unless a worker had them."""
    frames = [] if error is None else [frame for frame, _ in walk_tb(error.__traceback__)]
    items = next(filter(None, map(torch_compat.items_being_collated, frames)), None)
    return None if items is None or not isinstance(error, Exception) else Refetched(Trace(), items, error=error)


def _usual_shape(fetch: Fetch, name: str, shapes: list[tuple[int, ...] | None]) -> tuple[int, ...] | None:
    """Earlier batches settle a tie, as between two items, or else other items do. None if no shape is the usual one."""
    past = fetch.notes.inputs.fields.get(name)
    earlier: Counter[tuple[int, ...] | None] = (
        Counter() if past is None else Counter({tuple(shape[1:]): count for (shape, _), count in past.layouts.items()})
    )
    if not earlier and fetch.indices is not None:
        earlier = Counter(dict(shapes_in(item, "batch")).get(name) for item in neighbours(fetch, _NEIGHBOURS))
    ranks = {shape: (earlier[shape], shapes.count(shape)) for shape in shapes}
    best = [shape for shape, rank in ranks.items() if rank == max(ranks.values())]
    return best[0] if len(best) == 1 else None


def shapes_in(item: Any, path: str) -> Iterator[tuple[str, tuple[int, ...]]]:
    if hasattr(item, "shape"):
        yield path, tuple(item.shape)
    elif isinstance(item, Mapping):
        for key, value in item.items():
            yield from shapes_in(value, f'{path}["{key}"]' if isinstance(key, str) else f"{path}[{key!r}]")
    elif isinstance(item, list | tuple):
        if isinstance(item, list):
            yield path, (len(item),)
        for index, value in enumerate(item):
            yield from shapes_in(value, f"{path}[{index}]")
