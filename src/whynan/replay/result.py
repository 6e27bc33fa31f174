"""One run of a step: what it made and met, and the tensor that it uses for each slot of the tape."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from whynan.backend.optimizers import parameters_of
from whynan.backend.structures import Slot
from whynan.backend.tensors import is_bad, same_bits, storage_of
from whynan.backend.torch_compat import version_of
from whynan.capture import calls
from whynan.capture.tape import Entry, Held, Tape
from whynan.replay.locator import invoke
from whynan.replay.sandbox import Sandbox
from whynan.replay.undo_mode import UndoMode
from whynan.replay.variation import Variation
from whynan.support.sites import Site


class Missing(Exception):
    """An entry needs a tensor or a module that is gone, or that an earlier entry failed to make."""


@dataclass
class ReplayResult:
    """One run of the step. Its tensors are only meaningful until the `with` block that made it ends."""

    sandbox: Sandbox
    optimizer: Any
    values: dict[int, Tensor] = field(default_factory=dict)
    errors: list[tuple[Site | None, Exception]] = field(default_factory=list)
    # What the script read, beside what the replay got.
    readings: list[tuple[float, float]] = field(default_factory=list)
    # Lines whose tensor was changed after it was used.
    stale: list[Site | None] = field(default_factory=list)
    # The held tensors whose graph could not be joined up, each with the line that first used it.
    severed: dict[Slot, Site | None] = field(default_factory=dict)
    is_local_to_rank: bool = False
    # What it made again on earlier tapes: the slots of held tensors, and memory that was written in place.
    remade: set[Hashable] = field(default_factory=set)

    def bad_gradient(self) -> Tensor | None:
        return self.sandbox.bad_gradient(self.optimizer)

    def gradients(self) -> dict[Tensor, Tensor]:
        """By parameter: the optimizer's, if there is one."""
        weights = self.sandbox.parameters if self.optimizer is None else parameters_of(self.optimizer)
        return {weight: weight.grad for weight in weights if weight.is_leaf and weight.grad is not None}


class Slots:
    """Gives the tensor for each slot: the one that the replay made, or else an alias of the one that the tape holds."""

    def __init__(self, result: ReplayResult, tapes: list[Tape], undo_mode: UndoMode, variation: Variation) -> None:
        self._result, self._tapes, self._undo_mode, self._variation = result, tapes, undo_mode, variation
        self._caught: dict[Slot, list[Tensor]] = {}
        self.replaceable = variation.remade

    def catch(self, slot: Slot, node_number: int) -> None:
        """For a tensor that leaves a call some other way than its result: take what this autograd node makes."""
        self._caught[slot] = self._undo_mode.wanted_nodes.setdefault(node_number, [])

    def forget(self) -> None:
        self._caught.clear()
        self._undo_mode.wanted_nodes.clear()

    def tensor(self, tape: Tape, slot: Slot) -> Tensor:
        values = self._result.values
        if slot not in values:
            held = tape.held.get(slot)
            tensor = None if held is None else held.fetch()
            if held is None or tensor is None:
                held, tensor = _survivor(tape, slot)
            values[slot] = self._version_in_replay(slot, held, tensor)
        return values[slot]

    def as_it_was_moved(self, tape: Tape, number: int, source: Any, moved: Any) -> Any:
        """A prefetcher refills the host's buffer, even through NumPy. The device's copy still has the step's batch."""
        entry = Entry._make(tape.entries[number])
        is_held = isinstance(source, Tensor) and entry.args[0] in tape.held and source.is_cpu and not moved.is_cpu
        if not is_held or self._variation.changes_values:
            return moved
        try:
            held, kept = _survivor(tape, Slot(tape.results_of(number)[0]))
        except (Missing, IndexError):
            return moved
        if same_bits(kept, moved):
            return moved
        self._undo_mode.note_held(kept, held)
        return kept.detach()

    def _version_in_replay(self, slot: Slot, held: Held, tensor: Tensor) -> Tensor:
        """The replay's own version of a held tensor if it made the same one, which joins up graph and trace."""
        if held.live:
            return tensor
        earlier = self._result.values.get(held.origin) if held.origin is not None else None
        if earlier is not None and self._must_be_written_itself(tensor, earlier):
            earlier = None
        caught = [t for t in self._caught.get(slot, ()) if t.grad_fn is not None]
        is_joined = held.node is not None and slot not in self._variation.severed
        may_differ = self._variation.changes_values and (is_joined or slot in self.replaceable)
        for twin in [*([] if earlier is None else [earlier]), *reversed(caught)]:
            is_match = same_bits(twin, tensor) or (may_differ and twin.dim() == tensor.dim())
            if is_match and twin.requires_grad == (held.node is not None):
                self._result.remade.add(slot)
                return self._variation.input(twin, held)
        if (
            held.version is not None
            and version_of(tensor) != held.version
            and not any(other.was_copied(tensor) for other in self._tapes)
        ):
            self._result.stale.append(held.first_use)
        self._undo_mode.note_held(tensor, held)
        alias = tensor.detach() if type(tensor) is Tensor else tensor
        if held.node is not None:
            self._result.severed[slot] = held.first_use
            with self._undo_mode:
                alias = invoke(_with_graph_of_its_own, (alias,), {})
        return self._variation.held(self._variation.input(alias, held), held)

    def _must_be_written_itself(self, tensor: Tensor, twin: Tensor) -> bool:
        """A module would not see a write to the twin of its buffer. Only a twin that is bad is needed for a birth."""
        memory = storage_of(tensor)
        if memory is None or storage_of(twin) is memory or not any(tape.was_copied(tensor) for tape in self._tapes):
            return False
        buffers = (buffer for module in self._result.sandbox.modules for buffer in module.buffers(recurse=False))
        return any(storage_of(buffer) is memory for buffer in buffers) and not is_bad(twin)


def _with_graph_of_its_own(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_().clone()


def _survivor(tape: Tape, slot: Slot) -> tuple[Held, Tensor]:
    """A result that cannot be made again but that the script still has, unchanged: a large batch on its device."""
    reference, site = next(((known[0], known[2]) for known in tape.known.values() if known[1] == slot), (None, None))
    tensor = None if reference is None else reference()
    if reference is None or tensor is None or tensor.requires_grad or tensor.is_inference() or version_of(tensor):
        raise Missing("a tensor was too large to keep, or was never made")
    entry = Entry._make(tape.entries[next(n for n in tape.results if slot in tape.results_of(n))])
    first = tape.held.get(entry.args[0]) if entry.args and type(entry.args[0]) is Slot else None
    is_moved = first is not None and calls.name_of(entry.function) in ("to", "cuda")
    return Held(reference, None, False, None, None, first.source if first and is_moved else site, entry.site), tensor
