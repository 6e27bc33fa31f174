"""The samples that are responsible, which may be fewer than those that end up bad."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.utils.data import Subset

from whynan.backend.tensors import non_finite
from whynan.capture.batches import Fetch
from whynan.diagnose.diagnosis import Culprits, Diagnosis
from whynan.diagnose.upstream import leaf_tensors
from whynan.records import Sample
from whynan.trace.axes import Axes, Label
from whynan.trace.elements import comparable
from whynan.trace.graph import BatchInput, Point, Trace, Value, batch_part
from whynan.trace.slicing import Link
from whynan.trace.trail import Trail

# A sample this many times larger than the typical one carries the overflow.
_DOMINANT = 5.0
# A fresh tensor of fewer batches than this is likely one step's, to be cut into micro-batches.
_BATCHES_IN_TABLE = 10


def attribute(diagnosis: Diagnosis, axes: Axes) -> Culprits | None:
    source, birth = diagnosis.first_bad, diagnosis.blame.birth
    if source is None or diagnosis.chain is None or leftover_batch(diagnosis) is not None:
        return None
    links = diagnosis.chain.links
    if diagnosis.state is not None and diagnosis.blame.arrived is not None:
        # Of all uses of a bad weight, only a look-up lets a sample choose whether to meet it.
        lookup = lookup_in(diagnosis)
        if lookup is None or lookup.value.data is None:
            return None
        source = lookup.value, non_finite(lookup.value.data)
    elif diagnosis.state is not None and birth is None:
        return None
    links = links[: links.index(birth) + 1] if birth in links else links
    found = _responsible(axes, source, [link.seen for link in reversed(links)], diagnosis.upstream.trail)
    # Where all are affected, these causes say nothing of who is responsible.
    is_nobodys = birth is None or diagnosis.cause in ("kernel", "uninitialized")
    if found is None or (is_nobodys and found.are_all and found.batch.size > 1):
        return None
    if birth is None or diagnosis.blame.arrived is not None:
        # A value that was born earlier, and has waited outside the batch, only meets the samples.
        is_met = (
            birth is not None and diagnosis.blame.arrived is not None and diagnosis.blame.arrived.memory.held is None
        )
        if is_met and lookup_in(diagnosis) is None:
            return None
        return found._replace(is_by_position=_is_picked_at_random(diagnosis, found))
    trace, seed = diagnosis.trace, found.batch.seed
    of_batch = {id(other.value.memory) for other in trace.seeds if other.shares_batch_with(seed)}
    upstream = list(trace.upstream_of(birth.point.op.inputs))
    depends_on_batch = any(id(value.memory) in of_batch for value in upstream)
    if not depends_on_batch and _is_left_by_another_batch(seed, upstream, links):
        return None
    # An operator that has no tensor from the batch may still have been given its numbers, such as lengths.
    writers = (op for value in upstream for op, _ in trace.writers_of(value))
    is_drawn = not depends_on_batch and any(op.traits.is_random for op in writers)
    # Or only the guilty operand was drawn, and the trail shows that.
    hops = diagnosis.upstream.trail.hops
    if hops and hops[-1].op.traits.is_random and hops[-1].sought != "value":
        is_drawn |= not any(id(hop.value.memory) in of_batch for hop in hops)
    if found.are_all and not is_drawn and _is_of_the_code(diagnosis, found, of_batch):
        return None
    label = axes.label_of(source[0])
    is_everywhere = bool(source[1].all()) if label is None else len(_ids(label, source[1])) == label.group.size
    if is_everywhere and not is_drawn and _owes_nothing_to_batch(diagnosis, of_batch):
        return None  # Some gave NaN and others an infinity, which tells them apart by chance.
    return found._replace(is_by_position=is_drawn)


def leftover_batch(diagnosis: Diagnosis) -> Fetch | None:
    """The batch, if the fault is that it has a single item where the loader's others have several."""
    trail = diagnosis.upstream.trail
    part = batch_part(trail.leaf.value) if trail.leaf is not None and trail.leaf.sought == "shape" else None
    if diagnosis.cause != "empty-reduction" or part is None or any(hop.kind == "selects" for hop in trail.hops):
        return None
    fetch, past = part.fetch, part.fetch.notes.inputs.fields.get(part.name)
    if past is None or not isinstance(fetch.indices, list) or len(fetch.indices) != 1:
        return None
    usual_shape, _ = max(past.layouts, key=past.layouts.__getitem__, default=((), None))
    has_one_row = trail.leaf is not None and trail.leaf.value.size[:1] == (1,)
    return fetch if has_one_row and tuple(usual_shape[:1]) > (1,) else None


def _is_picked_at_random(diagnosis: Diagnosis, found: Culprits) -> bool:
    """From a table, as a diffusion's time step picks from its schedule. The loader's item has no say in that."""
    trace, links = diagnosis.trace, [] if diagnosis.chain is None else diagnosis.chain.links
    if not links or diagnosis.blame.birth is None or not found.batch.seed.from_loader:
        return False
    upstream = list(trace.upstream_of(links[-1].point.op.inputs))
    writers = (op for value in upstream for op, _ in trace.writers_of(value))
    # The table itself may have been drawn, at set-up.
    is_drawn = any(op.traits.is_random and op.where.phase == "forward" for op in writers)
    return is_drawn and all(batch_part(value) is None for value in upstream)


def _is_left_by_another_batch(seed: BatchInput, upstream: list[Value], downstream: list[Link]) -> bool:
    """As a running average is that was updated after the last step. The samples of `seed` only read it."""
    is_from_another_fetch = seed.from_loader and any(batch_part(value) is not None for value in upstream)
    earlier = (link.point.value.memory for link in downstream if link.point.op.index < seed.value.time)
    return is_from_another_fetch or any(memory.is_leaf and memory.held is None for memory in earlier)


def _is_of_the_code(diagnosis: Diagnosis, everyone: Culprits, of_batch: set[int]) -> bool:
    """Where every sample fails, none is to blame unless the abnormal value is seen to come with the batch."""
    trail = diagnosis.upstream.trail
    if everyone.batch.size == 1:
        return _owes_nothing_to_batch(diagnosis, of_batch)
    values = [*(hop.value for hop in trail.hops), *([trail.leaf.value] if trail.leaf else [])]
    return not any(batch_part(value) is not None for value in values[-1:]) or not _stays_abnormal(trail)


def _owes_nothing_to_batch(diagnosis: Diagnosis, of_batch: set[int]) -> bool:
    """Of the operand that is to blame."""
    trace, trail, operand = diagnosis.trace, diagnosis.upstream.trail, diagnosis.blame.guilty or diagnosis.blame.mask
    is_from_python = bool(trail.hops) and trail.hops[-1].op.name == "lift_fresh"
    sources = [] if operand is None else list(trace.upstream_of([operand.value]))
    # A tensor that the script handed in may be a part of the sample that no loader gave.
    handed_in = (value for value in sources if value.memory.held is not None)
    is_given = any(leaf_tensors.owner_of(diagnosis.capture, value) is None for value in handed_in)
    is_given |= any(id(value.memory) in of_batch for value in sources)
    return operand is not None and not is_from_python and not is_given


def _stays_abnormal(trail: Trail) -> bool:
    """Past its origin a value is only followed, unless it was a count or a label all along."""
    return trail.leaf is not None and (trail.leaf.sought != "value" or not trail.leaf.value.is_inexact)


def lookup_in(diagnosis: Diagnosis) -> Point | None:
    """Where an embedding gave out a bad row of its table."""
    links = () if diagnosis.chain is None else diagnosis.chain.links
    return next((link.point for link in links if link.point.op.name == "embedding"), None)


def _responsible(axes: Axes, source: tuple[Value, Tensor], downstream: list[Value], trail: Trail) -> Culprits | None:
    """`source` is the birth's value with its bad elements; `downstream` is the chain from there to the symptom."""
    own = axes.label_of(source[0])
    found = None if own is None else (own.group, _ids(own, source[1]))
    # Bad elements of some samples may be harmless. Those that matter are still bad further on.
    for value in downstream:
        label = axes.label_of(value)
        if label is None or value.data is None or (found is not None and label.group is not found[0]):
            continue
        numbers = comparable(value.data)
        ids = _ids(label, numbers.isnan()) or _ids(label, numbers.isinf())
        if found is None:
            found = label.group, ids
        elif found[1] & ids:
            found = found[0], found[1] & ids
    if found is not None and (len(found[1]) < found[0].size or (own is not None and found[0].size == 1)):
        return Culprits(found[0], sorted(found[1]))
    upstream = _from_trail(axes, trail)
    if upstream is not None:
        return upstream
    return None if own is None or found is None else Culprits(found[0], sorted(found[1]))


def _from_trail(axes: Axes, trail: Trail) -> Culprits | None:
    """For a birth in a total over the batch: who made it zero, or too large."""
    points = [(hop.value, hop.sought) for hop in trail.hops]
    points += [] if trail.leaf is None else [(trail.leaf.value, trail.leaf.sought)]
    for value, sought in points:
        label = axes.label_of(value)
        if label is None or value.data is None or not value.numel:
            continue
        numbers = comparable(value.data)
        if sought == "zero":
            emptied = set(label.ids.tolist()) - _ids(label, numbers != 0)
            return Culprits(label.group, sorted(emptied)) if emptied else None
        if sought == "large" and label.axis is not None:
            sizes = numbers.float().nan_to_num(0, 0, 0).abs().movedim(label.axis, 0).reshape(len(label.ids), -1).amax(1)
            stands_out = (sizes >= sizes.max() / 2) & (sizes > _DOMINANT * sizes.median())
            ids = set(label.ids[stands_out.cpu().numpy()].tolist())
            return Culprits(label.group, sorted(ids)) if ids else None
        return None
    return None


def _ids(label: Label, mask: Tensor) -> set[int]:
    if not mask.any():
        return set()
    if label.axis is None:
        return {int(label.ids[0])}
    rows = mask.movedim(label.axis, 0).reshape(len(label.ids), -1).any(1)
    return set(label.ids[rows.cpu().numpy()].tolist())


def dataset_indices(trace: Trace, culprits: Culprits) -> list[int | str | None]:
    """For each position: the item of the dataset, or the row of a tensor that the batch was indexed from."""
    group, seed = culprits.batch, culprits.batch.seed
    if seed.from_loader:
        indices = culprits.reordered_keys or seed.group.indices
        indices = indices.tolist() if hasattr(indices, "tolist") else indices
        keys = indices if isinstance(indices, list | tuple) else [indices]
        dataset = seed.group.loader.dataset()
        is_known = len(keys) == group.size and dataset is not None
        return [item_of(dataset, key) for key in keys] if is_known else [None] * group.size
    own = _rows_in_table(trace, seed.value, group.size)
    if own[0] is not None:
        return own
    # The script has computed that input, but may have taken another straight from its table.
    others = (each.value for each in trace.seeds if each.shares_batch_with(seed))
    known = {tuple(rows) for value in others if (rows := _rows_in_table(trace, value, group.size))[0] is not None}
    return list(known.pop()) if len(known) == 1 else own


def _rows_in_table(trace: Trace, batch: Value, size: int) -> list[int | str | None]:
    for op, written in trace.writers_of(batch)[:1]:
        rows = op.inputs[-1].data if op.name in ("index", "index_select") and len(op.inputs) == 2 else None
        is_row_choice = rows is not None and rows.shape == (size,) and written.size[1:] == op.inputs[0].size[1:]
        if rows is not None and is_row_choice and op.inputs[-1].dtype.itemsize > 1:
            return list(rows.tolist())
    return _rows_of_slice(trace, batch, size)


def _rows_of_slice(trace: Trace, batch: Value, size: int) -> list[int | str | None]:
    """For a batch that is cut out of a table which the script keeps, and not out of something made for this step."""
    held, writers = batch.memory.held, trace.writers_of(batch)
    rows = batch.memory.nbytes // max(1, batch.view.stride[0] * batch.dtype.itemsize) if batch.size else 0
    is_kept = (held is not None and held[0].origin is not None and not writers) or any(
        op.where.phase == "setup" for op, _ in writers[:1]
    )
    is_row_major = bool(batch.size) and batch.size[0] == size and batch.view.stride[0] == max(batch.view.stride) > 0
    if not (is_row_major and rows > size and (is_kept or rows >= _BATCHES_IN_TABLE * size)):
        return [None] * size
    first = batch.view.offset // batch.view.stride[0]
    return list(range(first, first + size))


def item_of(dataset: Any, key: Any) -> int | str | None:
    """Through subsets, to the dataset that the user would look the item up in."""
    while isinstance(dataset, Subset) and hasattr(key, "__index__"):
        dataset, key = dataset.dataset, dataset.indices[int(key)]
    # A split or a shuffle of a Hugging Face dataset is such a view too.
    if (rows := getattr(dataset, "__dict__", {}).get("_indices")) is not None and hasattr(rows, "column"):
        key = rows.column(0)[int(key)].as_py()
    return None if key is None else int(key) if hasattr(key, "__index__") else str(key)


def as_records(trace: Trace, culprits: Culprits) -> tuple[Sample, ...]:
    indices = [None] * culprits.batch.size if culprits.is_by_position else dataset_indices(trace, culprits)
    return tuple(Sample(position=position, dataset_index=indices[position]) for position in culprits.positions)
