"""Where the results of some calls go on a tape, for as long as a NaN in them would still show."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import NamedTuple

import torch

from whynan.backend.structures import Slot, slots_in
from whynan.capture import calls as kinds
from whynan.capture.tape import Entry, Tape
from whynan.support.sites import Site

# These make an ordinary-looking class, mask or integer of a NaN.
_CONVERSIONS = {"gt", "ge", "lt", "le", "greater", "less", "argmax", "argmin", "argsort", "bucketize"}
_CONVERSIONS |= {"long", "int", "short", "char", "byte", "bool"}
# These do too, beside values that are still NaN.
_RANKINGS = {"topk", "sort"}
_RANKINGS_ALONG_AN_AXIS = {"max", "min"}
# With these the script deals with the value.
_TESTS = {"isnan", "isinf", "isfinite", "isposinf", "isneginf", "eq", "ne", "nan_to_num", "nanmean", "nansum"}
_REDUCTIONS = ("mean", "sum", "loss", "cross_entropy", "kl_div", "norm")


class Conversion(NamedTuple):
    """A call that hides a non-finite value in `operand`, if there is one."""

    operand: Slot
    name: str
    site: Site | None


class Flow(NamedTuple):
    """The slots that were reached, less those that training has a part in, and the calls that converted one."""

    reached: set[int]
    conversions: list[Conversion]


def of(tape: Tape, calls: Collection[int] = (), slots: Iterable[int] = ()) -> Flow:
    """From the results of those entries, and from those slots."""
    reached, trained, conversions, starts = set(slots), set[int](), [], set(calls)
    for number, entry in enumerate(map(Entry._make, tape.entries)) if reached or starts else ():
        inputs = slots_in((entry.args, entry.kwargs))
        changed = {*tape.results_of(number), *slots_in(kinds.targets_of(*entry[:3], entry.kwargs or {}))}
        if number in tape.training_calls or not trained.isdisjoint(inputs):
            trained |= changed
        operand = next((slot for slot in inputs if slot in reached), None)
        name = _name_of(entry) if operand is not None else ""
        is_conversion = name in _CONVERSIONS or (name in ("to", "type") and _casts_to_integers(entry))
        is_ranking = name in _RANKINGS or (name in _RANKINGS_ALONG_AN_AXIS and len(tape.results_of(number)) == 2)
        if operand is not None and operand not in trained and (is_conversion or is_ranking):
            conversions.append(Conversion(operand, name, entry.site))
        if number in starts or (operand is not None and not is_conversion and name not in _TESTS):
            reached |= changed
    return Flow(reached - trained, conversions)


def lines_of_loss(tape: Tape, losses: Iterable[int | None]) -> set[Site | None]:
    """The lines that computed these losses from the models' outputs."""
    wanted, lines = set(losses), set()
    for number in range(len(tape.entries) - 1, min(tape.training_calls, default=0) - 1, -1):
        if not wanted.isdisjoint(tape.results_of(number)):
            entry = Entry._make(tape.entries[number])
            wanted.update(slots_in((entry.args, entry.kwargs)))
            lines.add(entry.site)
    return lines


def computes_a_score(entries: Iterable[tuple[object, ...]], must_be_read: bool) -> bool:
    """Whether these calls boil something down, as a validation loss does. Sampling an action or a token does not."""
    made = list(map(Entry._make, entries))
    names = list(map(_name_of, made))
    if any(word in name for name in names for word in ("multinomial", "normal", "rand", "bernoulli")):
        return False
    reductions = [at for at, name in enumerate(names) if any(word in name for word in _REDUCTIONS)]
    is_read = bool(reductions) and any(entry.kind == kinds.READOUT for entry in made[reductions[0] :])
    return is_read if must_be_read else bool(reductions)


def _name_of(entry: Entry) -> str:
    is_torch_call = entry.kind in (kinds.PURE, kinds.RANDOM, kinds.WRITE, kinds.MAYBE_WRITE)
    return kinds.name_of(entry.function).strip("_") if is_torch_call else ""


def _casts_to_integers(entry: Entry) -> bool:
    dtypes = (value for value in (*entry.args, *(entry.kwargs or {}).values()) if isinstance(value, torch.dtype))
    return any(not (dtype.is_floating_point or dtype.is_complex) for dtype in dtypes)
