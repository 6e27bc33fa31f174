"""The tensors of the batch that a fault was born from, and their shapes and ranges."""

from __future__ import annotations

from torch import Tensor

from whynan.backend.tensors import has_storage
from whynan.capture.batches import BatchPart, Fetch
from whynan.capture.tape import Tape
from whynan.diagnose.diagnosis import Culprits, Diagnosis
from whynan.diagnose.samples import attribution, datasets
from whynan.records import Batch, BatchField
from whynan.replay.refetch import Refetched, refetch
from whynan.source.places import place_of
from whynan.support.numbers import dtype_name
from whynan.trace.elements import comparable
from whynan.trace.graph import BatchInput, Trace, batch_part

_FIELDS_SHOWN = 16


def at_birth(diagnosis: Diagnosis) -> tuple[Fetch | None, list[tuple[str, Tensor]]]:
    """The micro-batch of the birth: a loader's if there is one, else what the first module was given."""
    trace, culprits = diagnosis.trace, diagnosis.culprits
    seed = None if culprits is None else culprits.batch.seed
    seed = seed if seed is not None and seed.from_loader else loader_seed(diagnosis) or seed
    time = _past_an_evaluation(trace, _time_of(diagnosis))
    before = [candidate for candidate in trace.seeds if candidate.value.time <= time] or trace.seeds
    if seed is None and before:
        from_loader = [candidate for candidate in before if candidate.from_loader]
        calls = _of_last_step(trace, before)
        seed = from_loader[-1] if from_loader else next((each for each in calls if each.with_grad), calls[0])
    if seed is None:
        return on_tape(diagnosis.capture.alarm.tape)
    same = [other for other in trace.seeds if other.shares_batch_with(seed)]
    fields = {other.name: other.value.data for other in same if other.value.data is not None}
    if seed.from_loader and (part := batch_part(seed.value)) is not None:
        fields = _live_fields(part) | fields
    return seed.group if seed.from_loader else None, list(fields.items())


def _of_last_step(trace: Trace, seeds: list[BatchInput]) -> list[BatchInput]:
    """A replay also runs the earlier steps from which this one takes a value, such as a hidden state."""
    steps = [[op.where.step for op in trace.ops[seed.value.time : seed.value.time + 1]] for seed in seeds]
    return [seed for seed, step in zip(seeds, steps, strict=True) if step == steps[-1]]


def _time_of(diagnosis: Diagnosis) -> int:
    """The index of the forward operator at which the step first met the bad value."""
    links = [] if diagnosis.chain is None else diagnosis.chain.links
    if (lookup := attribution.lookup_in(diagnosis)) is not None:
        return lookup.op.index
    birth = diagnosis.blame.birth if diagnosis.blame.birth in links else links[-1] if links else None
    return len(diagnosis.trace.ops) if birth is None else (birth.point.op.where.maker or birth.point.op).index


def _past_an_evaluation(trace: Trace, time: int) -> int:
    """A birth that follows an evaluation, and owes it nothing, belongs to the next training call: that call's time."""
    calls = [seed for seed in trace.seeds if not seed.from_loader]
    last = next((seed for seed in reversed(calls) if seed.value.time <= time), None)
    following = next((seed for seed in calls if seed.value.time > time and seed.with_grad), None)
    if last is None or last.with_grad or following is None or trace.ops[time].where.module is not None:
        return time
    evaluated = {id(seed.value.memory) for seed in calls if seed.shares_batch_with(last)}
    owes_it = any(id(value.memory) in evaluated for value in trace.upstream_of(trace.ops[time].inputs))
    return time if owes_it else following.value.time


def loader_seed(diagnosis: Diagnosis) -> BatchInput | None:
    """A field of the loader's batch that fed the birth, or the last module call before it.

    Not simply the last batch that was touched: a trainer may fetch all of a step's micro-batches first.
    """
    trace = diagnosis.trace
    from_loader = {id(seed.value.memory): seed for seed in trace.seeds if seed.from_loader}
    if not from_loader:
        return None
    # Where the batches of two loaders are joined, the guilty value came with one of them.
    leaf = diagnosis.upstream.trail.leaf
    for guilty in (diagnosis.blame.arrived, None if leaf is None or leaf.sought == "value" else leaf.value):
        if guilty is not None and id(guilty.memory) in from_loader:
            return from_loader[id(guilty.memory)]
    time = _past_an_evaluation(trace, _time_of(diagnosis))
    calls = [seed for seed in trace.seeds if not seed.from_loader and seed.value.time <= time]
    of_call = [seed.value for seed in calls if seed.shares_batch_with(calls[-1])]
    # A module may be given an object, with the tensors deep inside it.
    of_birth = [value for op in trace.ops[time : time + 1] for value in op.inputs]
    # Between two calls, the script may already be preparing the next micro-batch.
    is_between_calls = any(op.where.module is None for op in trace.ops[time : time + 1])
    starts = (of_birth, of_call) if is_between_calls else (of_call + of_birth,)
    found = (from_loader.get(id(value.memory)) for values in starts for value in trace.upstream_of(values))
    return next((seed for seed in found if seed is not None), None)


def fetched_again(diagnosis: Diagnosis) -> tuple[BatchInput, Refetched] | None:
    """The birth's batch with its items, if a second fetch gives the same one."""
    culprits = diagnosis.culprits
    seed = culprits.batch.seed if culprits is not None and culprits.batch.seed.from_loader else loader_seed(diagnosis)
    if seed is None or seed.value.data is None:
        return None
    fetched = refetch(diagnosis.capture, seed.group, seed.name, seed.value.data)
    return None if fetched is None else (seed, fetched)


def on_tape(tape: Tape) -> tuple[Fetch | None, list[tuple[str, Tensor]]]:
    parts = [(held.source, held.fetch()) for held in tape.held.values() if isinstance(held.source, BatchPart)]
    if not parts:
        return None, []
    last = parts[-1][0]
    held = {part.name: tensor for part, tensor in parts if part.fetch is last.fetch and tensor is not None}
    return last.fetch, list((_live_fields(last) | held).items())


def _live_fields(part: BatchPart) -> dict[str, Tensor]:
    return {name: tensor for name, reference in part.siblings if (tensor := reference()) is not None}


def measure(culprits: Culprits | None, fetch: Fetch | None, fields: list[tuple[str, Tensor]]) -> Batch | None:
    if not fields:
        return None
    described = tuple(_field(name, tensor) for name, tensor in fields[:_FIELDS_SHOWN] if has_storage(tensor))
    size = None if culprits is None else culprits.batch.size
    if fetch is None:
        return Batch(size=size, fields=described)
    size = len(fetch.indices) if isinstance(fetch.indices, list | tuple) else size
    loader = None if fetch.notes.site is None else place_of(fetch.notes.site)
    is_default, name = fetch.notes.default_batch_size, datasets.name_of(fetch)
    return Batch(size=size, fields=described, loader=loader, default_batch_size=is_default, dataset=name)


def _field(name: str, tensor: Tensor) -> BatchField:
    numbers = comparable(tensor.detach())
    finite = numbers[numbers.isfinite()]
    span = (float(finite.min()), float(finite.max())) if finite.numel() else None
    bad = numbers.numel() - finite.numel()
    return BatchField(
        name=name, shape=tuple(tensor.shape), dtype=dtype_name(tensor.dtype), finite_range=span, non_finite=bad
    )
