"""Put the program back to the start of a tape, and afterwards to exactly where it was."""

from __future__ import annotations

import contextlib
import functools
import io
import logging
import traceback
import warnings
from collections.abc import Callable, Hashable, Iterator, Set
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from whynan.backend import torch_compat
from whynan.backend.optimizers import parameters_of
from whynan.backend.random_state import (
    KeptRandomness,
    within_reach_of,
)
from whynan.backend.tensors import is_backed, is_bad, place_in_memory, same_bits, write_quietly
from whynan.capture.context import autocast_as
from whynan.capture.tape import ABSENT, Entry, Tape
from whynan.rehearsal import in_process
from whynan.replay import keeping
from whynan.replay.undo_mode import UndoMode, copy_on_host
from whynan.trace import parking


def modules_on(tapes: list[Tape]) -> list[Module]:
    """The root modules that the tapes call, and any that a taped call is given."""
    roots = [module for tape in tapes for module in tape.modules()]
    entries = (Entry._make(entry) for tape in tapes for entry in tape.entries)
    roots += [value for entry in entries for value in entry.args if isinstance(value, Module)]
    return list({id(root): root for root in roots}.values())


class Sandbox:
    """The program's modules, optimizers and generators, lent to a replay and then given back unchanged."""

    def __init__(self, tapes: list[Tape], roots: list[Module], optimizers: list[Any], undo_mode: UndoMode) -> None:
        self._tapes, self._undo_mode, self._optimizers = tapes, undo_mode, optimizers
        self.modules = list({id(member): member for root in roots for member in root.modules()}.values())
        leaves: list[Tensor] = [parameter for module in self.modules for parameter in module.parameters(recurse=False)]
        leaves += [parameter for optimizer in optimizers for parameter in parameters_of(optimizer)]
        leaves += [t for tape in tapes for held in tape.held.values() if held.live and (t := held.fetch()) is not None]
        self.parameters = [p for p in {id(p): p for p in leaves}.values() if not torch.nn.parameter.is_lazy(p)]
        # The gradients that the script itself computed.
        self.gradients = {id(parameter): parameter.grad for parameter in self.parameters if parameter.is_leaf}
        self._current_values: list[tuple[Tensor, Tensor]] = []
        self._generators = within_reach_of([*self.modules, *optimizers])
        self._casts_back: list[Callable[[], object]] = []

    def cast(self, parameter: Tensor, dtype: torch.dtype) -> None:
        """Until the next rewind, which writes to the parameter's own memory."""
        self._casts_back.append(functools.partial(setattr, parameter, "data", parameter.data))
        parameter.data = parameter.data.to(dtype)

    def cast_buffers(self, convert: Callable[[Tensor], Tensor]) -> None:
        """Until the next rewind, too."""
        for table in map(torch_compat.buffer_table, self.modules):
            originals = {name: buffer for name, buffer in table.items() if buffer is not None}
            for name, buffer in originals.items():
                if (converted := convert(buffer)) is not buffer:
                    self._casts_back.append(functools.partial(table.__setitem__, name, buffer))
                    table[name] = converted

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        """Whatever happens inside, the modules, gradients, optimizers and generators come back as they are."""
        # An exit stack goes on restoring after one restoration raises.
        with isolated(self.parameters, self._generators), contextlib.ExitStack() as undo:
            self._save(undo)
            try:
                yield
            except BaseException as error:
                # Its frames hold the replay's tensors, and restoring needs that memory.
                traceback.clear_frames(error.__traceback__)
                raise

    def _save(self, undo: contextlib.ExitStack) -> None:
        changed = {id(tensor): tensor for tape in self._tapes for tensor, _ in _saved_values(tape)}
        self._current_values = [(tensor, copy_on_host(tensor)) for tensor in changed.values() if is_backed(tensor)]
        undo.callback(self._write, self._current_values)
        leaves = [parameter for parameter in self.parameters if parameter.is_leaf]
        for parameter in leaves:
            undo.callback(_give_back_gradient, parameter, parameter.grad)
        undo.enter_context(parking.making_room([g for g in self.gradients.values() if g is not None]))
        for parameter in leaves:
            keeping.keep_data(undo, parameter)
        for table, _ in (saved for tape in self._tapes for saved in tape.attributes.values()):
            keeping.keep_contents(undo, table)
        for module in self.modules:
            keeping.keep_module(undo, module)
        for optimizer in self._optimizers:
            keeping.keep_optimizer(undo, optimizer)
        undo.callback(self._undo_mode.restore)
        for parameter in leaves:
            parameter.grad = None

    def rewind_to(self, tape: Tape, remade: Set[Hashable]) -> set[Hashable]:
        """Put the program's state back to where it was when `tape` began, but for the replay's own writes to `remade`.

        Returns the memory that those writes had left just as the run did.
        """
        while self._casts_back:
            self._casts_back.pop()()
        wanted = list(self._current_values)
        for later in reversed(self._tapes[self._tapes.index(tape) :]):
            for parameter, data in reversed(later.rebound):
                parameter.data = data
            for (_, name), (table, old) in later.attributes.items():
                table.pop(name, None) if old is ABSENT else table.__setitem__(name, old)
            for _, rewind in reversed(later.generators):
                rewind()
            wanted += _saved_values(later)
        for copy in reversed(tape.buffers):
            for (table, name), tensor, _ in copy.parts():
                table[name] = tensor
        # Only the last value for each tensor, so that one which is already right keeps its place in the trace.
        final: dict[tuple[Any, ...], tuple[Tensor, Tensor]] = {}
        for tensor, values in wanted:
            key = *place_in_memory(tensor), id(tape)
            final.pop(key, None)
            final[key] = tensor, values
        written = self._undo_mode.written_storages()
        own = {key for key, pair in final.items() if key[0] in written and (key in remade or not _differs(*pair))}
        self._write([pair for key, pair in final.items() if key not in own])
        return set(own)

    def bad_gradient(self, optimizer: Any) -> Tensor | None:
        """The first gradient that is not finite, among the optimizer's if there is one."""
        parameters = self.parameters if optimizer is None else parameters_of(optimizer)
        gradients = (parameter.grad for parameter in parameters if parameter.is_leaf)
        return next((gradient for gradient in gradients if gradient is not None and is_bad(gradient)), None)

    def _write(self, pairs: list[tuple[Tensor, Tensor]]) -> None:
        for tensor, values in pairs:
            if _differs(tensor, values):
                self._undo_mode.note_outside_write(tensor)
                write_quietly(tensor, values)


def _differs(tensor: Tensor, values: Tensor) -> bool:
    """False too where the values can no longer be written to it."""
    is_alike = torch_compat.local_part(tensor).shape == torch_compat.local_part(values).shape
    return is_alike and is_backed(tensor) and not same_bits(tensor, values)


def _give_back_gradient(parameter: Tensor, gradient: Tensor | None) -> None:
    if parameter.grad is not gradient:
        parameter.grad = gradient


def _saved_values(tape: Tape) -> list[tuple[Tensor, Tensor]]:
    """In the order in which to write them back."""
    buffers = [(tensor, values) for copy in reversed(tape.buffers) for _, tensor, values in copy.parts()]
    return buffers + tape.overwritten[::-1]


@contextlib.contextmanager
def isolated(tensors: list[Tensor], own_generators: list[Any]) -> Iterator[None]:
    """Run the user's code again in silence, from a neutral state, with no trace in a file or a generator."""
    disabled = logging.root.manager.disable
    with (
        in_process.from_the_same_files(),
        KeptRandomness({tensor.device for tensor in tensors}, own_generators),
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
        warnings.catch_warnings(action="ignore"),
        torch.inference_mode(False),
        autocast_as(()),
        torch.autograd.set_multithreading_enabled(False),
        torch.autograd.set_detect_anomaly(False),
        torch_compat.compiler_off(),
    ):
        logging.disable()
        try:
            yield
        finally:
            logging.disable(disabled)
            torch.clear_autocast_cache()
