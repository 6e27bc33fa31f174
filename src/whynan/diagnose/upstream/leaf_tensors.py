"""What is known of a leaf: a tensor that existed before the replay began."""

from __future__ import annotations

import math
from typing import NamedTuple

from torch import Tensor

from whynan.backend.module_names import Owned
from whynan.backend.tensors import storage_of
from whynan.backend.torch_compat import version_of
from whynan.capture.batches import BatchPart
from whynan.capture.capture import Capture
from whynan.capture.provenance import Load, Write
from whynan.replay.refetch import Refetched, refetch
from whynan.replay.tracer import Tracer
from whynan.source import expressions
from whynan.support.sites import Site
from whynan.trace.elements import number_at
from whynan.trace.graph import Element, Op, Trace, Value
from whynan.trace.slicing import Link
from whynan.trace.view import View


class InDataset(NamedTuple):
    """An element of the batch, found again in a second fetch. `position` is that of its item, if that is clear."""

    fetched: Refetched
    field: Value
    element: Element
    position: int | None
    loader_site: Site | None


def owner_of(capture: Capture, value: Value) -> Owned | None:
    storage = value.memory.storage() if value.memory.is_leaf else None
    if storage is None:
        return None
    if (owned := capture.names.owner_of(storage)) is not None:
        return owned
    # A cast has given the module new memory since, and the replay ran on the old.
    for tape in capture.alarm.tapes:
        for key, tensor, _ in (part for copy in tape.buffers for part in copy.parts()):
            if storage_of(tensor) is storage:
                return capture.names.owner_of_buffer(*key)
        for parameter, data in tape.rebound:
            if storage_of(data) is storage:
                return capture.names.owner_of(storage_of(parameter))
    return None


def parameter_of(capture: Capture, value: Value) -> Tensor | None:
    """The weight that it is, whether a module owns it or only an optimizer."""
    owned = owner_of(capture, value)
    if owned is not None:
        return owned.tensor if owned.is_parameter else None
    return capture.parameter_in(value.memory.storage()) if value.memory.is_leaf else None


def is_untrained(capture: Capture, trace: Trace, op: Op) -> bool:
    """Whether no weight has a part in the operator's result."""
    values = trace.upstream_of(op.inputs)
    return op.where.node is None and not any(parameter_of(capture, value) is not None for value in values)


def name_in_use(value: Value, reader: Link | None) -> str:
    """A tensor with no name of its own, as the line that reads it writes it."""
    op = None if reader is None else reader.point.op
    call = None if op is None or op.where.library is not None else expressions.call_at(op.where.site)
    texts = [] if op is None or call is None else expressions.operand_names(op.where.site, op.name)
    given = [] if op is None else op.args
    names = (text for text, arg in zip(texts, given, strict=False) if getattr(arg, "memory", None) is value.memory)
    return (next(names, None) or "").strip("`")


def load_of(capture: Capture, owned: Owned) -> tuple[Load, str] | None:
    """The latest `load_state_dict` that had a key for it, and that key."""
    key, found = owned.attribute, []
    for module, step_down in [(owned.module, ""), *capture.names.lineage(owned.module)]:
        key = f"{step_down}.{key}" if step_down else key
        notes = capture.provenance.modules.get(module)
        if notes is not None and notes.loaded is not None and key in notes.loaded.keys:
            found.append((notes.loaded, key))
    return max(found, key=lambda pair: pair[0].step, default=None)


def can_rerun_reach(capture: Capture, value: Value) -> bool:
    """A rerun looks at what each update and each taped call leaves behind, and at nothing else."""
    held, write = value.memory.held, capture.provenance.writes.get(value.memory.storage())
    is_taped = write is not None or (held is not None and held[0].origin is not None)
    has_been_trained = capture.trainer_of(parameter_of(capture, value))[0] > 0
    is_new = not capture.kept_tapes.has_seen_go_bad(value.memory.storage())
    return not capture.is_rerun and (has_been_trained or (is_taped and is_new))


def enter_dataset(capture: Capture, value: Value, element: Element, part: BatchPart) -> InDataset | None:
    assert value.memory.held is not None
    whole = value.memory.held[1]
    inside = whole.view.element_at(value.view.address(element))
    fetched = None if inside is None else refetch(capture, part.fetch, part.name, whole.data)
    if fetched is None or inside is None:
        return None
    field, count = fetched.fields[part.name], len(part.fetch.indices) if part.fetch.loader.is_batching else 1
    position = 0 if count == 1 else inside[field.size.index(count)] if count in field.size[:2] else None
    return InDataset(fetched, field, inside, position, part.fetch.notes.site)


def made_at(capture: Capture, value: Value, owned: Owned | None) -> Site | None:
    """The line that made it, if the tape saw that."""
    if value.memory.held is not None:
        source = value.memory.held[0].source
    else:
        known = capture.known_tensors.values()
        sources = (source for alive, _, source in known if storage_of(alive()) is value.memory.storage())
        source = next(sources, None)
    notes = None if owned is None else capture.provenance.modules.get(owned.module)
    if source is None and owned is not None and notes is not None and not owned.tensor.requires_grad:
        source = notes.registered.get(owned.attribute)
    return None if isinstance(source, BatchPart) else source


def unwritten_site(capture: Capture, value: Value) -> Write | None:
    """The note on a tensor from `empty` that the tape saw written only in part, or that nothing has written at all."""
    storage = value.memory.storage()
    write = None if storage is None else capture.provenance.writes.get(storage)
    if write is None or write.blank is None:
        return None
    if not write.unwritten:
        return write
    owned, held = capture.names.owner_of(storage), value.memory.held
    tensor = owned.tensor if owned is not None else None if held is None else held[0].fetch()
    # A write inside a module is not on the tape, but it shows in the version.
    return write if tensor is not None and not tensor.is_inference() and version_of(tensor) == write.version else None


class Original(NamedTuple):
    """The tensor that a parameter or buffer was copied from, the same element in it, and the line that copied it."""

    value: Value
    element: Element
    site: Site | None


def original_of(capture: Capture, value: Value, element: Element) -> Original | None:
    """For a deep copy of a module, or one that was loaded from another's state, while both hold the same number."""
    owned = owner_of(capture, value)
    if owned is None or value.data is None:
        return None
    notes, loaded = capture.provenance.modules.get(owned.module), load_of(capture, owned)
    if loaded is not None:
        source = capture.names.owner_of(loaded[0].sources[loaded[1]]())
        tensor, site = None if source is None or source.module is owned.module else source.tensor, loaded[0].site
    elif notes is not None and notes.copied is not None:
        tensor, site = getattr(notes.copied[0](), owned.attribute, None), notes.copied[1]
    else:
        return None
    original = Tracer(0).observe(tensor) if isinstance(tensor, Tensor) and tensor.shape == owned.tensor.shape else None
    same = None if original is None else View.of(owned.tensor, 0).element_at(value.view.address(element))
    if original is None or same is None:
        return None
    here, there = number_at(value, element), number_at(original, same)
    # An average of equal numbers can be off in its last digits.
    is_same = math.isclose(here, there, rel_tol=1e-4, abs_tol=1e-42) or not (
        math.isfinite(here) or math.isfinite(there)
    )
    return Original(original, same, site) if is_same else None
