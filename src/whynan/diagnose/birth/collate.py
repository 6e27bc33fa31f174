"""A batch that could not be stacked: which items, which field, which shapes."""

from __future__ import annotations

from collections import Counter

from whynan.capture.batches import Fetch
from whynan.capture.capture import Capture
from whynan.capture.item_shapes import shapes_in, sketches_behind
from whynan.diagnose.diagnosis import Blame, Details, Diagnosis, at_line
from whynan.diagnose.facts import RaggedItems, Sighting
from whynan.diagnose.samples.attribution import item_of
from whynan.records import Batch, BatchField, Sample
from whynan.replay.refetch import neighbours, refetch
from whynan.source import item_names
from whynan.source.places import place_of

_NEIGHBOURS = 16


def diagnose(capture: Capture, fetch: Fetch, error: BaseException | None) -> Diagnosis | None:
    """None unless all items load, the collate function fails on them, and their shapes differ."""
    if not fetch.loader.is_batching:
        return None
    is_stream = fetch.indices is None
    dataset, returns = fetch.loader.dataset(), {}
    if is_stream:
        sketches = [] if error is None else sketches_behind(error.__traceback__)
    elif (again := refetch(capture, fetch)) is not None and len(again.items) == len(fetch.indices):
        error, returns = again.error, again.returns
        sketches = [
            (dict(shapes_in(item)), item_names.name_of(dataset, fetch.indices[at], item, again.files.get(at, ())))
            for at, item in enumerate(again.items)
        ]
    else:
        return None
    items, names = [shapes for shapes, _ in sketches], [name for _, name in sketches]
    ragged = [name for name in (items[0] if items else ()) if len({item.get(name) for item in items}) > 1]
    # A worker's error quotes its traceback, whose lines could hold any word.
    message = str(error).strip().rpartition("Error: ")[2]
    if not ragged or not any(word in message for word in ("size", "shape", "dimension", "length")):
        return None
    name = ragged[0]
    shapes = [item.get(name) for item in items]
    usual = _usual_shape(fetch, name, shapes)
    # With no usual shape, the items are described against the first, and none is blamed.
    odd = [position for position, shape in enumerate(shapes) if shape != (usual or shapes[0])]
    indices = [at if is_stream else item_of(dataset, fetch.indices[at]) for at in range(len(items))]
    returned = Sighting("returns shape", returns.get(odd[0]), "origin", str(indices[odd[0]]), shape=shapes[odd[0]])
    where = at_line(fetch.site, "data", capture.alarm.step)
    reason = RaggedItems(name, indices, shapes, odd, ragged[1:], () if usual else names)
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
    samples = tuple(
        Sample(position=at, dataset_index=None if is_stream else indices[at], name=names[at]) for at in odd if usual
    )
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
    if not earlier and fetch.indices is not None:
        earlier = Counter(dict(shapes_in(item)).get(name) for item in neighbours(fetch, _NEIGHBOURS))
    ranks = {shape: (earlier[shape], shapes.count(shape)) for shape in shapes}
    best = [shape for shape, rank in ranks.items() if rank == max(ranks.values())]
    return best[0] if len(best) == 1 else None
