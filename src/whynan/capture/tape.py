"""The coarse tape of one step: the calls made outside modules, and what is needed to make them again.

Results of taped calls are known by number and recomputed in a replay. Only tensors from elsewhere are held.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from whynan.backend import free_memory, torch_compat
from whynan.backend.random_state import RandomState
from whynan.backend.structures import Slot, slots_in
from whynan.backend.tensors import PendingScalar, has_storage
from whynan.backend.torch_compat import weak_reference
from whynan.capture import calls
from whynan.capture.context import Context
from whynan.support.sites import Site
from whynan.support.weak_ids import strong

if TYPE_CHECKING:
    from whynan.capture.batches import BatchPart
    from whynan.capture.buffers import BufferCopy
    from whynan.capture.snapshots import WeightsCopy

MAX_ENTRIES = 50_000
# Each of these calls keeps the state of a generator, which on the CPU has this size.
MAX_RANDOM_CALLS, RANDOM_STATE_BYTES = 5000, 5056
HELD_BYTES = 256 << 20
NEARLY_FULL_BYTES = HELD_BYTES * 9 // 10
# Copies made before a write. State that is written on every step gets less, or watching would double its cost.
_FRESH_COPY_BYTES = 256 << 20
_STATE_COPY_BYTES = 4 << 20
_FOREIGN_COPY_BYTES = 1 << 16
_FIRST_SEEN_KEPT = 32
# From this size on a tensor is kept only while memory is plentiful, and only for its own step.
_LARGE_BYTES, _SHARE_OF_SPARE = 16 << 20, 0.25
# A larger parameter lives as long as its owner wants it to, so that `del model` frees it.
_KEPT_PARAMETER_BYTES = 1 << 18

# What the tape knows of a live tensor: a weak reference, its slot, and the line that made it or its batch.
Known = tuple[Callable[[], Tensor | None], Slot | None, "Site | BatchPart | None"]

# The old value of an attribute that did not exist.
ABSENT = object()


class Entry(NamedTuple):
    """One taped call. The tape stores bare tuples in this order, which are quicker to make."""

    kind: int
    function: Any
    args: Any
    kwargs: Any
    context: Context
    site: Site | None
    random: RandomState | None
    # The number of the next autograd node, for calls that tensors can escape from.
    first_node: int
    # The innermost line of a library between the user's line and the call.
    library: Site | None


class Held(NamedTuple):
    """A tensor that no call on this tape made."""

    fetch: Callable[[], Tensor | None]
    version: int | None
    # A parameter, or another leaf that gathers gradients. A replay uses the very object.
    live: bool
    # Its autograd node's number and output, if it came with a graph.
    node: tuple[int, int] | None
    # Its slot on an earlier tape.
    origin: Slot | None
    source: Site | BatchPart | None
    first_use: Site | None


class Tape:
    """The calls of one step, the tensors that they took from outside, and copies of what they overwrote."""

    # A tape is made on every step, so what most steps never change starts as a class attribute.
    held_bytes = module_calls = random_calls = passes = 0
    updated_by_hand = cut_short = has_batch = is_inside_update = False
    # It calls a model whose output held NaN in healthy training too.
    carries_gaps = False
    # The entries before this one have been searched for a conversion of a bad output.
    conversions_judged = 0
    # A copy of the weights that a hand-written update on this tape is going to change.
    weights_before: WeightsCopy | None = None
    # An alarm refers to it, so its inputs have to stay. In a rerun they stay whatever they cost.
    is_evidence = keeps_everything = False
    loss_scale: PendingScalar | None = None
    # The slots of the results whose `GradientEdge` was taken, by autograd node and output.
    edges: Mapping[tuple[int, int], Slot] = MappingProxyType({})
    compiled_calls: frozenset[int] = frozenset()
    # The ids of tensors that were copied because their memory is not torch's. The next tape has to look again.
    foreign: tuple[int, ...] = ()
    # The ids of the first few tensors that the script had not been seen with before.
    first_seen_ids: tuple[int, ...] = ()
    # Lists of parameters that its entries refer to.
    _weak_lists: tuple[list[weakref.ref[Tensor]], ...] = ()
    # The large tensors that it keeps alive.
    large_inputs: tuple[tuple[Slot, Callable[[], Tensor | None]], ...] = ()
    # Results that became parameters: the slot, a weak reference to the storage, and the dtype.
    new_parameters: tuple[tuple[Slot, Callable[[], Any], torch.dtype], ...] = ()
    # How many calls of root modules the run had made when it began.
    calls_before = 0
    # The module calls that were not taped, and the training calls that came before the last backward pass.
    untaped_calls = calls_before_backward = 0
    _indexed = _fresh_bytes = state_bytes = 0

    def __init__(self, step: int, passes: int, next_slot: int) -> None:
        self.step = step
        self.passes_before = passes
        self.first_slot = self.next_slot = next_slot
        self.entries: list[tuple[Any, ...]] = []
        # Entry number to the slots of its results: one, or a range.
        self.results: dict[int, Slot | range] = {}
        self.known: dict[int, Known] = {}
        self.held: dict[Slot, Held] = {}
        # What earlier tapes are done with. It is freed a little with each entry: Python collects garbage whenever
        # allocations run ahead of releases, and every so often walks the script's whole heap to do so.
        self.deferred_frees: list[Any] = []
        # The slots of the parameters' gradients that were read since the last backward pass.
        self.gradients_read: set[int] = set()
        # The small modules that it calls. Entries refer to a module weakly.
        self.kept_alive: list[torch.nn.Module] = []
        # Entry number to the scalar that the program read there.
        self.readings: dict[int, float] = {}
        # The module calls that had gradients on and weights to train.
        self.training_calls: set[int] = set()
        # The calls of a model without gradients. For each that may have returned NaN or +inf, its largest elements.
        self.evaluation_calls: list[int] = []
        self.output_flags: dict[int, list[PendingScalar]] = {}
        # Parameters that the script itself wrote to, by id.
        self.written: dict[int, weakref.ref[Tensor]] = {}

        # What puts the program back to the start of the tape.
        self.overwritten: list[tuple[Tensor, Tensor]] = []
        self.rebound: list[tuple[Tensor, Tensor]] = []
        self.attributes: dict[tuple[int, str], tuple[dict[str, Any], Any]] = {}
        self.buffers: list[BufferCopy] = []
        self.generators: list[tuple[Any, Callable[[], object]]] = []

        self._storages: dict[int, Slot] = {}
        self._copied: dict[tuple[Any, ...], bool] = {}

    def is_full_or_finished(self) -> bool:
        return self.updated_by_hand or self.is_too_long() or self.held_bytes > NEARLY_FULL_BYTES

    def is_too_long(self) -> bool:
        return len(self.entries) > MAX_ENTRIES or self.random_calls > MAX_RANDOM_CALLS

    def modules(self) -> list[torch.nn.Module]:
        """The root modules that it calls, as far as they still exist."""
        called = (entry[1]() for entry in self.entries if entry[0] == calls.MODULE)
        return list({id(module): module for module in called if module is not None}.values())

    def survivors(self) -> dict[int, Tensor]:
        """By slot, the tensors that the script still has."""
        known = self.known.values()
        return {slot: tensor for alive, slot, _ in known if slot is not None and (tensor := alive()) is not None}

    def results_of(self, entry: int) -> Sequence[int]:
        results = self.results.get(entry, ())
        return (results,) if type(results) is Slot else results  # type: ignore[return-value]

    def hold(self, tensor: Tensor, earlier: Known | None, site: Site | None) -> Slot:
        slot = Slot(self.next_slot)
        self.next_slot += 1
        is_known = earlier is not None and earlier[0]() is tensor
        reference, origin, source = (
            earlier if earlier is not None and is_known else (weak_reference(tensor), None, None)
        )
        self.known[id(tensor)] = reference, slot, source
        if not is_known and len(self.first_seen_ids) < _FIRST_SEEN_KEPT:
            self.first_seen_ids += (id(tensor),)
        # By exact type first: `isinstance` goes through Python for a parameter.
        is_plain, is_parameter = type(tensor) is Tensor, type(tensor) is Parameter
        is_other = not (is_plain or is_parameter)
        if torch_compat.is_being_traced() or (is_other and torch.nn.parameter.is_lazy(tensor)):
            self.held[slot] = Held(_nothing, None, False, None, None, None, site)
            return slot
        has_gradient = tensor.requires_grad
        node = tensor.grad_fn if has_gradient else None
        is_parameter = is_parameter or (is_other and isinstance(tensor, Parameter))
        live = node is None and (has_gradient or is_parameter)
        size = tensor.numel() * tensor.element_size()
        version = None if tensor.is_inference() else torch_compat.version_of(tensor)
        fetch = reference
        is_affordable = self.held_bytes + size <= HELD_BYTES and not (is_parameter and size > _KEPT_PARAMETER_BYTES)
        if is_affordable and (size < _LARGE_BYTES or self._can_spare(self.held_bytes + size, tensor)):
            self.held_bytes += size
            if origin is None and is_plain and not live and size <= _FOREIGN_COPY_BYTES and _is_foreign(tensor):
                fetch, version = strong(tensor.detach().clone()), None
                self.foreign += (id(tensor),)
            else:
                # Detached, so that the tape never keeps a graph alive.
                fetch = strong(tensor if live or (node is None and not is_plain) else tensor.detach())
                if size >= _LARGE_BYTES:
                    self.large_inputs += ((slot, reference),)
        graph = None if node is None else (torch_compat.node_number(node), tensor.output_nr)
        self.held[slot] = tuple.__new__(Held, (fetch, version, live, graph, origin, source, site))
        return slot

    def _can_spare(self, size: int, tensor: Tensor) -> bool:
        return self.keeps_everything or size <= _SHARE_OF_SPARE * free_memory.recently_spare_bytes(tensor.device)

    def let_go_of_inputs(self) -> None:
        """Its step was healthy. From now on a large batch lives only as long as the script keeps it."""
        if not (self.is_evidence or self.keeps_everything):
            for slot, reference in self.large_inputs:
                self.held[slot] = self.held[slot]._replace(fetch=reference)
            for alias, _ in self.overwritten:
                if alias.nbytes >= _LARGE_BYTES:
                    self._copied[(torch_compat.storage_id(alias),)] = False
            self.overwritten = [pair for pair in self.overwritten if pair[0].nbytes < _LARGE_BYTES]

    def let_go_after_all(self) -> None:
        """It was kept for an alarm that has not come."""
        self.is_evidence = False
        self.let_go_of_inputs()

    def written_parameters(self) -> list[Tensor]:
        return _alive(self.written.values())

    def written_inputs(self) -> list[tuple[Slot, Tensor]]:
        """The held tensors that a taped call wrote to, where a replay can undo that."""
        slots = {self._storages.get(torch_compat.storage_id(alias)) for alias, _ in self.overwritten}
        return [
            (slot, tensor) for slot in slots if slot is not None and (tensor := self.held[slot].fetch()) is not None
        ]

    def source_of(self, tensor: Tensor) -> Tensor | None:
        """The tensor from outside that this one was made from, by calls with no other operand, such as casts."""
        alive, slot, _ = self.known.get(id(tensor), (_nothing, None, None))
        if alive() is not tensor:
            return None
        for number, entry in reversed(list(enumerate(map(Entry._make, self.entries)))):
            if slot in self.results_of(number):
                operands = slots_in((entry.args, entry.kwargs))
                slot = operands[0] if len(operands) == 1 else None
        return self.held[slot].fetch() if slot in self.held else None

    def hold_weakly(self, tensors: Iterable[Tensor]) -> Callable[[], list[Tensor]]:
        """Returns what gives those of `tensors` that still exist."""
        references = list(map(weak_reference, tensors))
        self._weak_lists += (references,)
        return functools.partial(_alive, references)

    def forget_weakly_held(self, tensor: Tensor) -> None:
        if weakref.getweakrefcount(tensor):
            self.written.pop(id(tensor), None)
            for references in self._weak_lists:
                references[:] = [reference for reference in references if reference() is not tensor]
            for slot, held in self.held.items():
                if isinstance(held.fetch, weakref.ref) and held.fetch() is tensor:
                    self.held[slot] = held._replace(fetch=_nothing)

    def own_leaves(self) -> dict[Slot, Tensor]:
        """Results of this tape that have since been made to gather gradients, as a first step's weights may."""
        alive = ((slot, reference()) for reference, slot, _ in self.known.values() if slot not in self.held)
        return {
            slot: tensor
            for slot, tensor in alive
            if slot is not None and tensor is not None and tensor.requires_grad and tensor.is_leaf
        }

    def holder_of(self, tensor: Tensor) -> Held | None:
        """The held tensor whose memory `tensor` shares."""
        if self._indexed < len(self.held):
            # From the end, or filling a tensor row by row would take quadratic time.
            fresh = itertools.islice(reversed(self.held.items()), len(self.held) - self._indexed)
            for slot, held in reversed(list(fresh)):
                candidate = held.fetch()
                if candidate is not None and has_storage(candidate):
                    key = torch_compat.storage_id(candidate)
                    if held.live or key not in self._storages:
                        self._storages[key] = slot
            self._indexed = len(self.held)
        found = self._storages.get(torch_compat.storage_id(tensor))
        return None if found is None else self.held[found]

    def copy_before_write(self, tensor: Tensor, is_state: bool) -> bool:
        """Keep what `tensor` holds now. False when it is too large, and then for the rest of the tape."""
        storage = torch_compat.storage_id(tensor)
        key = (storage, tensor.storage_offset(), tensor.shape, tensor.stride())
        if self._copied.get((storage,)) is False:
            return False
        if key not in self._copied:
            if not self._has_room_for(tensor, is_state):
                self._copied[(storage,)] = False
                return False
            self._copied[key] = True
            alias = tensor.detach()
            self.overwritten.append((alias, alias.clone()))
        return True

    def keep_before_rebinding(self, parameter: Tensor) -> bool:
        """Keep the memory that `parameter.data = ...` is about to let go. False when it is too large."""
        if not self._has_room_for(parameter, is_state=True):
            return False
        self.rebound.append((parameter, parameter.data))
        return True

    def _has_room_for(self, tensor: Tensor, is_state: bool) -> bool:
        size = tensor.numel() * tensor.element_size()
        if size >= _LARGE_BYTES and not self._can_spare(self._fresh_bytes + size, tensor):
            return False
        if is_state and self.state_bytes + size <= _STATE_COPY_BYTES:
            self.state_bytes += size
        elif not is_state and self._fresh_bytes + size <= _FRESH_COPY_BYTES:
            self._fresh_bytes += size
        else:
            return False
        return True

    def skip_last(self) -> None:
        self.entries[-1] = (calls.SKIPPED, *self.entries[-1][1:])

    def follows_from_gradient(self, slot: Slot) -> bool:
        reached: set[int] = set()
        for number, entry in enumerate(map(Entry._make, self.entries)):
            is_gradient = entry.kind == calls.BACKWARD or (
                entry.kind == calls.PURE and calls.name_of(entry.function) == "grad"
            )
            if is_gradient or (reached and not reached.isdisjoint(slots_in(entry.args))):
                reached.update(self.results_of(number))
        return slot in reached

    def was_copied(self, tensor: Tensor) -> bool:
        storage = torch_compat.storage_id(tensor)
        if any(torch_compat.storage_id(buffer) == storage for copy in self.buffers for buffer in copy.tensors):
            return True
        return self._copied.get((storage,), True) and any(key[0] == storage for key in self._copied)


def _alive(references: Iterable[weakref.ref[Tensor]]) -> list[Tensor]:
    return [tensor for reference in references if (tensor := reference()) is not None]


def _is_foreign(tensor: Tensor) -> bool:
    """Whether NumPy or native code owns the memory, and may change it without torch noticing."""
    try:
        return tensor.is_cpu and not tensor.untyped_storage().resizable() and has_storage(tensor)
    except (RuntimeError, NotImplementedError):
        return False  # It is sparse, or a wrapper. Asking that first would cost more, and on every step.


def _nothing() -> None:
    return None
