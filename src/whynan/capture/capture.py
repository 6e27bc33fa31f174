"""Everything that a diagnosis is given. Nothing downstream of a `Capture` sees the watcher."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from torch import Tensor
from torch.nn import Module

from whynan.backend.module_names import Names
from whynan.backend.optimizers import parameters_of
from whynan.backend.tensors import storage_of
from whynan.capture.alarms import Alarm
from whynan.capture.clock import Clock
from whynan.capture.history import History, PastUpdate
from whynan.capture.kept_tapes import KeptTapes
from whynan.capture.moves import Move
from whynan.capture.provenance import ModuleNotes, Provenance
from whynan.capture.tape import Known, Tape
from whynan.records import Reading
from whynan.support.progress import Progress
from whynan.support.sites import Site


class ReplayHooks(Protocol):
    """The calls that a replay has to hear. torch is patched only once, so the watcher's hooks pass them on."""

    def call_module(self, original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...

    def apply_function(self, original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...

    def apply_backward(self, original: Any, args: tuple[Any, ...]) -> Any: ...

    def call_script(self, original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...

    def before_step(self, optimizer: Any) -> None: ...


class SeenOptimizer(NamedTuple):
    """An optimizer of the script's, and what the watcher saw it do."""

    optimizer: Any
    serial: int
    steps: int
    thread: int | None
    # The line that added each group of parameters.
    group_sites: tuple[Site | None, ...]
    # The updates that its parameters had before it.
    earlier_steps: int
    moves: tuple[Move, ...]
    # The rate that each group was given, before any schedule.
    given_rates: tuple[float | None, ...]


@dataclass(frozen=True, eq=False)
class Capture:
    """An alarm, with what was recorded of the run before it."""

    alarm: Alarm
    # False under `--light`.
    has_tape: bool
    # The first and last line of each stretch that has not always been taped.
    untaped: tuple[tuple[Site | None, Site | None], ...]
    provenance: Provenance
    history: History
    optimizers: tuple[SeenOptimizer, ...]
    clock: Clock
    has_trained: bool
    is_rerun: bool
    names: Names
    kept_tapes: KeptTapes
    # What the tapes know of tensors that are still alive, by id.
    known_tensors: Mapping[int, Known]
    # With hand-written updates, a step is a backward pass.
    counts_passes: bool
    # The first slot of the tape on which the first optimizer was built, and the number of the next entry.
    setup_ends: tuple[int, int]
    # The lines that compute the training loss from the models' outputs.
    loss_lines: frozenset[Site | None]
    # Where a loader's workers leave their random states.
    shared_folder: str | None
    progress: Progress
    # The only way back to the watcher: inside this block, its hooks pass calls on to a replay.
    hooks_routed_to: Callable[[ReplayHooks], contextlib.AbstractContextManager[None]]

    def is_setup(self, tape: Tape, entry: int) -> bool:
        """Whether an entry ran before the first optimizer was built."""
        return (tape.first_slot, entry) < self.setup_ends

    def readings(self) -> tuple[Reading, ...]:
        """The updates of the alarm's optimizer. Two optimizers have two losses, which do not belong on one curve."""
        updates = list(map(PastUpdate._make, self.history.updates))
        own = (seen.serial for seen in self.optimizers if seen.optimizer is self.alarm.optimizer)
        # Of optimizers that apply one backward pass, only the first is noted with its loss.
        with_loss = [update for update in updates if update.loss is not None] or updates
        serial = next(own, with_loss[-1].optimizer_serial if updates else 0)
        return tuple(update.as_reading() for update in updates if update.optimizer_serial == serial)

    def trainer_of(self, parameter: Tensor | None) -> tuple[int, Site | None]:
        """How often the parameter's optimizer has stepped it, and the line that gave it the parameter."""
        for seen in self.optimizers:
            for group, site in itertools.zip_longest(seen.optimizer.param_groups, seen.group_sites):
                if group is not None and parameter is not None and any(each is parameter for each in group["params"]):
                    return 0 if _is_frozen(parameter, seen.optimizer) else seen.steps, site
        return 0, None

    def parameter_in(self, storage: object) -> Tensor | None:
        """The optimizers' parameter that lies in this storage, whether or not a module owns it."""
        trained = (parameter for seen in self.optimizers for parameter in parameters_of(seen.optimizer))
        return None if storage is None else next((p for p in trained if storage_of(p) is storage), None)

    def notes_around(self, module: Module | None) -> list[ModuleNotes]:
        """What was noted of a module and of its owners, innermost first."""
        family = [] if module is None else self.names.family(module)
        return [notes for member in family if (notes := self.provenance.modules.get(member)) is not None]


def _is_frozen(parameter: Tensor, optimizer: Any) -> bool:
    """A script may hand its optimizer every parameter. One that is frozen only for now has a gradient or a state."""
    return not (parameter.requires_grad or parameter.grad is not None or getattr(optimizer, "state", {}).get(parameter))
