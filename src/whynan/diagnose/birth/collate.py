"""A batch that could not be stacked: which items, which field, which shapes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from whynan.capture.batches import Fetch
from whynan.capture.capture import Capture
from whynan.diagnose.diagnosis import Blame, Details, Diagnosis, at_line
from whynan.diagnose.facts import RaggedItems, Sighting
from whynan.diagnose.samples.attribution import item_of
from whynan.records import Batch, BatchField, Sample
from whynan.replay.refetch import neighbours, refetch
from whynan.source import item_names
from whynan.source.places import place_of

_NEIGHBOURS = 16


def diagnose(capture: Capture, fetch: Fetch) -> Diagnosis | None:
    """None unless all items load, the collate function fails on them, and their shapes differ."""
    again = refetch(capture, fetch) if fetch.loader.is_batching else None
    if again is None or len(again.items) != len(fetch.indices):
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
    indices = [item_of(fetch.loader.dataset(), key) for key in fetch.indices]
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
    dataset = fetch.loader.dataset()
    names = {at: item_names.name_of(dataset, fetch.indices[at], again.items[at], again.files.get(at, ())) for at in odd}
    samples = tuple(Sample(position=at, dataset_index=indices[at], name=names[at]) for at in odd if usual)
    blame = Blame(where, "ragged-batch", reason, sightings=(returned,))
    return Diagnosis(
        capture, blame, blame.cause, details=Details(samples=samples, batch=batch, readings=capture.readings())
    )


def _usual_shape(fetch: Fetch, name: str, shapes: list[tuple[int, ...] | None]) -> tuple[int, ...] | None:
    """Earlier batches settle a tie, as between two items, or else other items do. None if no shape is the usual one."""
    past = fetch.notes.inputs.fields.get(name)
    earlier: Counter[tuple[int, ...] | None] = (
        Counter() if past is None else Counter({tuple(shape[1:]): count for (shape, _), count in past.layouts.items()})
    )
    if not earlier:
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
