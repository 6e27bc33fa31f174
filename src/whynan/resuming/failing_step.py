"""What a rehearsal needs, beside the saved state, to meet the failing step again: its batches, chance and counters."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from types import FrameType
from typing import Any

import numpy

from whynan.backend.random_marks import RandomMarks
from whynan.capture import step_counts
from whynan.capture.alarms import Alarm
from whynan.capture.batches import BatchPart, Fetch
from whynan.capture.tape import Entry, Tape
from whynan.replay.refetch import random_states_for
from whynan.resuming import loadable, parts
from whynan.source import syntax
from whynan.watcher.state import Watcher


def file_name(rank: object) -> str:
    return f"failing-step-{rank}.pt"


def record(watcher: Watcher, alarm: Alarm, frame: FrameType | None) -> dict[str, Any]:
    """Loadable with `weights_only=True`."""
    tape, ahead = alarm.tape, alarm.lag is not None
    at_start = watcher.pending.random_at_start if alarm.lag is None else alarm.lag.random_at_start
    loop = _counting_loop(frame, tape)
    return {
        "random": {} if at_start is None else loadable.of_random_states(at_start.states()),
        "random at model": {}
        if at_start is None
        else loadable.of_random_states(_at_first_call(tape, at_start).states()),
        "batches": [_of_batch(watcher, *pair) for pair in training_batches(tape)],
        "counters": {
            name: table[key] - (ahead and not key.endswith("epoch")) for name, _, table, key in counters(frame)
        },
        "loop": loop and loop | {"value": loop["value"] - ahead * max(tape.passes, 1)},
    }


def _at_first_call(tape: Tape, at_start: RandomMarks) -> RandomMarks:
    first = Entry._make(tape.entries[min(tape.training_calls)]) if tape.training_calls else None
    return at_start if first is None or first.random is None else at_start._replace(torch=first.random)


def training_batches(tape: Tape) -> list[tuple[Fetch, dict[str, Any]]]:
    """Each with its tensors, in the order of their use. Those of an evaluation come before."""
    evaluated = [
        slot
        for call in tape.evaluation_calls
        if call < min(tape.training_calls, default=0)
        for slot in tape.results_of(call)
    ]
    found: dict[int, tuple[Fetch, dict[str, Any]]] = {}
    for slot, held in tape.held.items():
        part = held.source
        if isinstance(part, BatchPart) and (tensor := held.fetch()) is not None:
            # A teacher is called without gradients too, but on the batch of the step.
            is_of_step = slot > max(evaluated, default=-1) or part.fetch.site == _last_site(tape)
            if is_of_step:
                found.setdefault(id(part.fetch), (part.fetch, {}))[1][part.name] = tensor
    return list(found.values())


def _last_site(tape: Tape) -> Any:
    sources = [held.source for held in tape.held.values() if isinstance(held.source, BatchPart)]
    return sources[-1].fetch.site


def _of_batch(watcher: Watcher, fetch: Fetch, tensors: dict[str, Any]) -> dict[str, Any]:
    """By its indices where it has any, so that a patch to the dataset has its effect on the batch."""
    try:
        indices = loadable.loadable(
            fetch.indices.tolist() if isinstance(fetch.indices, numpy.ndarray) else fetch.indices
        )
    except loadable.Unloadable:
        indices = None
    if indices is None:
        return {"tensors": {name: tensor.detach().clone() for name, tensor in tensors.items()}}
    states = random_states_for(fetch, watcher.shared_folder)[-1:]
    return {"indices": indices, "random": loadable.of_random_states(states[0][:3]) if states else {}}


def counters(frame: FrameType | None) -> Iterator[tuple[str, FrameType, dict[str, Any], str]]:
    """The script's counts of steps and epochs: a name that lasts from run to run, the frame, the table and the key."""
    for each in parts.user_frames(frame):
        tables = {"local": each.f_locals, "self": getattr(each.f_locals.get("self"), "__dict__", {})}
        tables |= {} if each.f_code.co_name == "<module>" else {"global": each.f_globals}
        for kind, table in tables.items():
            for key, value in list(table.items()):
                if type(value) is int and (step_counts.is_counter(key) or key.endswith("epoch")):
                    yield f"{each.f_code.co_qualname} {kind} {key}", each, table, key


def _counting_loop(frame: FrameType | None, tape: Tape) -> dict[str, Any] | None:
    """Of the loops over a `range` that the update lies in, the one that has got furthest."""
    loops = []
    for each in parts.user_frames(frame):
        for statement in syntax.statements_around((each.f_code, each.f_lasti)):
            if isinstance(statement, ast.For) and isinstance(statement.target, ast.Name):
                calls = [
                    node
                    for node in ast.walk(statement.iter)
                    if isinstance(node, ast.Call) and syntax.callee(node) == "range"
                ]
                value = each.f_locals.get(statement.target.id)
                if len(calls) == 1 and type(value) is int:
                    place = {"file": each.f_code.co_filename, "call": ast.unparse(calls[0])}
                    loops.append(place | {"value": value, "passes": tape.passes})
    return max(loops, key=lambda loop: loop["value"], default=None)
