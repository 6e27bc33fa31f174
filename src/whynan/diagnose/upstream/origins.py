"""Follow the guilty operand upstream, and on past the replay: into state, the Dataset and set-up."""

from __future__ import annotations

import ast
import functools
import itertools
from collections.abc import Iterable, Iterator

import torch

from whynan.backend.operators import CTC_LOSSES
from whynan.capture.batches import BatchPart
from whynan.capture.capture import Capture
from whynan.diagnose.diagnosis import Blame, Upstream
from whynan.diagnose.facts import Sighting
from whynan.diagnose.upstream import by_source, leaf_tensors, remaking
from whynan.diagnose.upstream.leaf_tensors import InDataset
from whynan.source import syntax
from whynan.support.sites import Site
from whynan.trace import trail
from whynan.trace.elements import number_at
from whynan.trace.graph import Op, Value, batch_part
from whynan.trace.probe import Probe
from whynan.trace.slicing import Chain
from whynan.trace.trail import Lead, Trail

# Initialisations stay below about 5, and healthy training seldom goes far past that.
LARGE_WEIGHT = 20.0
_FROM_OUTSIDE = ("tensor", "as_tensor", "asarray", "from_numpy", "Tensor", "FloatTensor")


def follow(capture: Capture, blame: Blame) -> Upstream:
    if blame.is_of_plain_number and blame.birth is not None:
        return Upstream(sightings=tuple(by_source.behind_divisor(blame.birth.point.op)))
    lead = _first_lead(blame)
    if lead is None or blame.trace is None or blame.birth is None:
        return Upstream()
    found = trail.follow(blame.trace, *lead)
    flush, leaf, last = found.flush, found.leaf, found.hops[-1] if found.hops else None
    is_about_zero = blame.cause in ("zero-division", "domain", "singular-gradient")
    is_underflow = blame.sought == "zero" and flush and (is_about_zero or flush.is_constant)
    # Where only "a value" was sought, the leaf is no suspect.
    suspect = leaf.value if leaf is not None and leaf.sought != "value" else None
    blank = None if suspect is None else leaf_tensors.unwritten_site(capture, suspect)
    sightings = list(_with_one_origin_of_zeros(along(capture, found, blame.birth.point.op)))
    if lead is blame.mask and last is not None and last.op.name == "lift_fresh":
        # The mask came into torch ready made, so this line is all that tells the reader which mask it is.
        sightings = [each._replace(role="origin") if each.hop is last else each for each in sightings]
    return Upstream(
        found,
        tuple(sightings),
        state=None if suspect is None else capture.names.owner_of(suspect.memory.storage()),
        underflow=flush if is_underflow else None,
        ends_at_trained_weight=leaf is not None and _is_large_trained_weight(capture, leaf),
        is_unwritten=bool(
            (last and last.kind == "unwritten" and last.sought != "value") or (blank and blank.unwritten)
        ),
    )


def _is_large_trained_weight(capture: Capture, leaf: Lead) -> bool:
    return leaf.large_size > LARGE_WEIGHT and capture.trainer_of(leaf_tensors.parameter_of(capture, leaf.value))[0] > 0


def _first_lead(blame: Blame) -> Lead | None:
    if blame.birth is None or blame.trace is None:
        return None
    if blame.cause == "inf-arithmetic":
        return blame.mask
    point, guilty, sought = blame.birth.point, blame.guilty, blame.sought
    if guilty is not None and (guilty.data.numel() == 1 or sought == "shape" or not guilty.value.is_inexact):
        element = None if sought == "shape" else guilty.element(0)
        # The CTC loss of one sample depends on that sample's length.
        is_per_sample = point.op.name in CTC_LOSSES and len(point.element) == 1
        return Lead(guilty.value, point.element if is_per_sample else element, sought)
    choice = trail.choose(Probe(point), sought)
    return None if choice is None else Lead(choice[0].value, choice[0].element(choice[1]), choice[2])


def _with_one_origin_of_zeros(sightings: Iterable[Sighting]) -> Iterator[Sighting]:
    """Upstream of the cut that left nothing but zeros, a zero among other values is no sign of anything."""
    is_settled = False
    for sighting in sightings:
        hop = sighting.hop
        # The Dataset's lines stay: they put the zeros where the cut then found them.
        is_demoted = is_settled and hop is not None and hop.sought == "zero" and hop.op.where.phase != "data"
        yield sighting._replace(role="passage") if is_demoted else sighting
        is_settled |= hop is not None and hop.kind == "first all zero" and sighting.site is not None


def along(capture: Capture, found: Trail, reader: Op | None = None) -> Iterator[Sighting]:
    """`reader` is the operator from whose operand the trail starts."""
    for later, hop in itertools.pairwise((None, *found.hops)):
        assert hop is not None
        if later is not None and hop.is_origin and hop.value.dtype is torch.bool:
            # A mask is often made false, and then set in part. Which part is then the question.
            edits = (op for op, _ in hop.value.memory.writes if op and hop.op.index < op.index < later.op.index)
            yield from (Sighting("sets other part", op.where.site, "origin", op=op) for op in edits)
        yield Sighting("hop", hop.op.where.site, "origin" if hop.is_origin else "passage", op=hop.op, hop=hop)
    last = found.hops[-1] if found.hops else None
    if found.leaf is not None:
        yield from of_leaf(capture, found.leaf, None if last is None else last.op.where.site)
        reader = reader if last is None else last.op
        if reader is not None and _is_made_unseen(capture, found.leaf):
            yield from by_source.behind_operand(reader, found.leaf.value)
    elif last is not None and last.op.name == "lift_fresh" and last.op.where.library_line is None:
        yield from by_source.behind(last.op.where.site)


def _is_made_unseen(capture: Capture, leaf: Lead) -> bool:
    """A suspect that the step was handed, and whose making no tape or loader saw."""
    held = leaf.value.memory.held
    if not capture.untaped or leaf.sought == "value" or held is None:
        return False
    is_state = leaf_tensors.owner_of(capture, leaf.value) is not None or held[0].live
    return held[0].source is None and not is_state


def of_leaf(capture: Capture, leaf: Lead, reader: Site | None = None) -> Iterator[Sighting]:
    """The way of a tensor from before the replay, which the line `reader` read."""
    value, element, sought = leaf
    if (part := batch_part(value)) is not None:
        yield from _of_batch(capture, leaf, part)
        return
    parameter, owned = leaf_tensors.parameter_of(capture, value), leaf_tensors.owner_of(capture, value)
    is_fixed = element is not None and sought != "bad" and (parameter is None or not parameter.requires_grad)
    original = leaf_tensors.original_of(capture, value, element) if is_fixed and element is not None else None
    if original is not None and owned is not None and leaf_tensors.original_of(capture, *original[:2]) is None:
        yield Sighting("copies", original.site, name=capture.names.of_owned(owned))
        yield from of_leaf(capture, Lead(original.value, original.element, sought))
        return
    is_loaded = owned is not None and leaf_tensors.load_of(capture, owned) is not None
    remade = remaking.of(capture, value, element) if is_fixed and element is not None and not is_loaded else None
    making = None if remade is None else trail.follow(remade.trace, remade.value, remade.element, sought)
    # Unwritten memory can hold the same number twice by chance.
    if making is not None and making.hops and making.hops[-1].kind != "unwritten":
        yield from along(capture, making)
        return
    yield from _as_noted(capture, leaf)
    if parameter is None and not is_loaded and _is_from_outside_torch(capture, value, reader):
        yield from by_source.behind(leaf_tensors.made_at(capture, value, owned) or reader)


def _is_from_outside_torch(capture: Capture, value: Value, reader: Site | None) -> bool:
    site = leaf_tensors.made_at(capture, value, leaf_tensors.owner_of(capture, value))
    storage = value.memory.storage()
    if capture.provenance.file_of_storage(storage) is not None:
        return False  # The trail has ended at that file.
    if site is None and storage is not None and not storage.resizable():
        return True  # NumPy owns its memory.
    if (site := site or reader) is None:
        return False
    calls = ast.walk(syntax.value_at(site) or ast.Pass())
    return any(syntax.callee(call) in _FROM_OUTSIDE for call in calls if isinstance(call, ast.Call))


def _as_noted(capture: Capture, leaf: Lead) -> Iterator[Sighting]:
    """The lines that the watcher saw make, write, load or train it."""
    value, element, sought = leaf
    provenance, storage = capture.provenance, value.memory.storage()
    write = None if storage is None else provenance.writes.get(storage)
    owned = capture.names.owner_of(storage)
    seen = functools.partial(
        Sighting,
        role="passage" if sought == "value" else "origin",
        name="" if owned is None else capture.names.of_owned(owned),
        number=None if element is None or value.data is None else number_at(value, element),
        shape=value.size,
    )
    parameter = leaf_tensors.parameter_of(capture, value)
    steps, optimizer_site = capture.trainer_of(parameter)
    if write is not None:
        seen = functools.partial(seen, iteration=capture.clock.iteration_at(write.step))
    if owned is None:
        site = leaf_tensors.made_at(capture, value, None)
        yield seen("makes", site)
        if write is not None and write.site is not site:
            yield seen("allocates" if write.unwritten else "wrote", write.site)
        if (stored := provenance.file_of_storage(storage)) is not None:
            yield seen("reads tensor", stored[0].site, file=stored[0].path)
        if steps and sought != "value":
            yield seen("trains", optimizer_site, role="setting")
        return
    load = (leaf_tensors.load_of(capture, owned) or (None,))[0]
    if write is not None and not write.unwritten and (load is None or load.step < write.step or sought == "bad"):
        # What set-up wrote says nothing of a weight that has since been trained to another size.
        is_telling = sought in ("zero", "bad") or write.step > capture.alarm.step - steps
        if is_telling and (write.step or sought in ("zero", "bad")):
            yield seen("wrote", write.site)
    is_trained = steps and parameter is not None and parameter.requires_grad
    if sought == "value" and (parameter is not None or load is None):
        return
    if is_trained:
        yield seen("trains", optimizer_site, role="setting")
        trainers = (each.optimizer for each in capture.optimizers if optimizer_site in each.group_sites)
        for restored in filter(None, map(provenance.optimizer_loads.get, trainers)):
            yield seen("restores optimizer", restored.site, role="setting", iteration=steps)
    elif load is not None:
        yield seen("loads", load.site, role="origin", file="" if load.file is None else load.file.path)
    if (notes := provenance.modules.get(owned.module)) is not None:
        yield seen("creates", notes.registered.get(owned.attribute), role="passage")


def _of_batch(capture: Capture, leaf: Lead, part: BatchPart) -> Iterator[Sighting]:
    entered = None if leaf.element is None else leaf_tensors.enter_dataset(capture, leaf.value, leaf.element, part)
    if entered is None:
        yield Sighting("arrives", part.fetch.site, name=part.name)
        return
    fetched = entered.fetched
    inner = trail.follow(fetched.trace, entered.field, entered.element, leaf.sought)
    in_collate = tuple(hop for hop in inner.hops if hop.op.index >= fetched.first_collate_op)
    in_item = Trail(inner.hops[len(in_collate) :], inner.leaf)
    yield from along(capture, Trail(in_collate))
    if entered.position is not None:
        is_only_clue = leaf.sought != "value" and not any(hop.op.where.site for hop in in_item.hops)
        site = fetched.returns.get(entered.position)
        yield Sighting("returns field", site, "origin" if is_only_clue else "passage", part.name)
    yield from along(capture, in_item)
    if in_collate and not in_item.hops and in_collate[-1].op.name == "lift_fresh" and leaf.sought != "value":
        yield from by_source.behind(_giver_of_item(entered))


def through_item(capture: Capture, entered: InDataset, chain: Chain) -> Iterator[Sighting]:
    """The lines of the Dataset that a stored bad value passed through."""
    for link in chain.links:
        yield Sighting("holds", link.point.op.where.site, number=link.number, op=link.point.op)
    if entered.position is not None:
        yield Sighting("returns item", entered.fetched.returns.get(entered.position))
    if chain.leaf is not None and chain.leaf[0].memory.is_leaf:
        yield from of_leaf(capture, Lead(*chain.leaf, "bad"))
    elif chain.links and chain.links[-1].point.op.name == "lift_fresh":
        entry = chain.links[-1].point.op
        is_in_collate = entry.index >= entered.fetched.first_collate_op
        yield from by_source.behind(_giver_of_item(entered) if is_in_collate else entry.where.site)


def _giver_of_item(entered: InDataset) -> Site | None:
    """The Dataset's `return`; or for a plain list, the line that gave it to the loader."""
    return entered.fetched.returns.get(entered.position or 0) or entered.loader_site
