"""The lines that a report lists: upstream of the birth, and downstream."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import asdict, replace

import torch

from whynan.backend.module_names import Names
from whynan.describe.phrases import fill, shape_or_absence
from whynan.diagnose.facts import Passage, Sighting, SightingKind
from whynan.diagnose.spread import term_place
from whynan.records import Stop
from whynan.report.outline import module_label
from whynan.source.places import library_place, line_key, place_fields, place_of
from whynan.source.settings.setting import InFile, Setting
from whynan.support.numbers import dtype_name, number, places, plural
from whynan.support.sites import Site
from whynan.trace.graph import Op
from whynan.trace.trail import Hop, HopKind

_TRAIL_LINES = 8
SIGHTINGS: dict[SightingKind, str] = {
    "hop": "{hop}",
    "onset": "{name}",
    "writes": "writes {number}",
    "holds": "holds {number}",
    "makes": "made the tensor; at the fault it {is_so}",
    "allocates": "allocates it",
    "wrote": "wrote to {tensor}{when}; at the fault it {is_so}",
    "reads tensor": "reads it from `{file}`",
    "reads file": "reads `{file}`",
    "trains": "this optimizer trains {tensor}, which {is_so}",
    "restores optimizer": "restored the optimizer's state, {updates} ago",
    "assigns": "computes `{name}`",
    "can write": "can write into `{name}`",
    "returns value": "computes the result of `{name}`",
    "copies": "makes `{name}` as a copy",
    "chosen": "",
    "starts from": "",
    "native call": "passes a tensor's address on",
    "sets other part": "sets a part of the mask, but not this element",
    "builds": "builds `{name}`",
    "keyword": "sets `{name}`, which {reader} depends on",
    "loads": "loads `{name}`{from_file}; it {is_so}",
    "creates": "creates `{name}`",
    "arrives": "the value is already like this in `{name}`",
    "returns field": "returns the item behind `{name}`",
    "returns item": "returns the item",
    "returns shape": "returns {shape} for item {name}",
    "communication hook": "registers the communication hook",
    "optimizer": "sets up {name}",
    "optimizer with rate": "sets up {name}; the learning rate is now {number}",
    "autocast": "autocast to {dtype}",
    "framework's autocast": "{name} autocasts to {dtype}",
    "framework's scaler": "sets up mixed precision; {name} autocasts to {dtype}",
    "cast": "casts the weights to {dtype}",
    "argument": "builds {module_type} with `{name}` = {number}",
}
HOPS: dict[HopKind, str] = {
    "unwritten": "memory that was never written",
    "is": "is {number}",
    "reaches": "reaches {number}",
    "makes": "gives {number}",
    "cancels": "is only {number}, from far larger values",
    "saturates": "rounds to {number} in {dtype}",
    "turns negative": "turns negative: {number}",
    "flushed": "{number} rounds to 0 in {dtype}",
    "constant flushed": "{number} rounds to 0 in {dtype}",
    "filled with zeros": "{made_zero}",
    "becomes zero": "{made_zero}{places}",
    "first all zero": "reads a part that is all zeros, of a tensor that is not",
    "stays zero": "{stays_zero}{places}",
    "selects": "selects shape {shape}",
    "has shape": "has shape {shape}",
}
_ZERO_MAKERS = {
    "bernoulli": "dropped at random",
    "native_dropout": "dropped at random",
    "clamp": "clamped to 0",
    "clamp_min": "clamped to 0",
    "relu": "cut to 0 by the ReLU",
    "sub": "equal values subtracted",
    "rsub": "equal values subtracted",
    "std": "deviation of equal values",
    "var": "variance of equal values",
    "constant_pad_nd": "padding",
    "masked_fill": "masked to 0",
    "where": "masked to 0",
}
_REDUCTIONS = {"std": "deviation", "var": "variance", "sum": "sum", "mean": "mean", "linalg_vector_norm": "norm"}


def trail_of(sightings: Iterable[Sighting], names: Names) -> tuple[Stop, ...]:
    """One stop per line, and few enough: settings and origins first, then the furthest, then the nearest."""
    by_line: dict[object, Sighting] = {}
    # For each call in the user's code, the operator that gave its result. Any other lies inside it.
    results: dict[object, Op | None] = {}
    choices: dict[Setting, Site | None] = {}
    for sighting in sightings:
        if sighting.setting is not None:
            choices.setdefault(sighting.setting, sighting.site)
        elif sighting.site is not None:
            library = None if sighting.op is None else sighting.op.where.library_line
            # A setting is listed even if the value also passed through its line.
            key = line_key(sighting.site), library and line_key(library), sighting.kind in ("keyword", "builds")
            results.setdefault(_call_of(sighting), sighting.op)
            if by_line.setdefault(key, sighting).role == "passage" != sighting.role:
                by_line[key] = sighting
    lines = list(by_line.values())
    last = max((index for index, sighting in enumerate(lines) if sighting.role != "setting"), default=0)

    def rank(index: int) -> tuple[bool, bool, bool, int]:
        op = lines[index].op
        return lines[index].role == "passage", index != last, op is not None and bool(op.where.library_line), index

    chosen = sorted(sorted(range(len(lines)), key=rank)[: _TRAIL_LINES - len(choices)])
    stops = (_stop(lines[at], names, results[_call_of(lines[at])] is not lines[at].op) for at in chosen)
    return *stops, *(_choice(setting, reader) for setting, reader in choices.items())


def _choice(setting: Setting, reader: Site | None) -> Stop:
    """Only the key and its value: the rest of a line of settings may be anything, a secret too."""
    place = place_of(reader)
    seen = f"this setting reaches {place.file}:{place.line}" if place.file else "this setting has that value"
    if isinstance(setting, InFile):
        has_colons = setting.file.name.endswith((".yaml", ".yml", ".json"))
        text = f"{setting.key}{': ' if has_colons else ' = '}{setting.written}"
        file, line = setting.file.name, setting.line
    else:
        text, file, line = " ".join(setting.words) or f"no {setting.flag}", "", 0
    span = Stop(file=file, line=line, source=text, end_column=len(text), expression=text)
    return replace(span, seen=seen, role="setting", is_choice=True)


def _call_of(sighting: Sighting) -> tuple[Site | None, Site | None]:
    return sighting.site, None if sighting.op is None else sighting.op.where.library_line


def _stop(sighting: Sighting, names: Names, is_inner: bool) -> Stop:
    op = sighting.op
    seen = fill(
        SIGHTINGS[sighting.kind],
        sighting,
        hop=sighting.hop and _hop(sighting.hop),
        is_so=fill("has shape {shape}" if sighting.number is None else "is {number}", sighting),
        from_file=fill(" from `{file}`", sighting) if sighting.file else "",
        shape=shape_or_absence(sighting.shape),
        tensor=f"`{sighting.name}`" if sighting.name else "it" if sighting.kind == "wrote" else "the parameter",
        when=f" at step {sighting.iteration}" if sighting.iteration else "",
        updates=plural(sighting.iteration, "update"),
    )
    module, library = (None, None) if op is None else (names.of(op.where.module), op.where.library_line)
    if op is not None and op.where.phase == "backward":
        is_predicate = sighting.kind == "hop" and sighting.hop is not None and _reads_as_predicate(sighting.hop)
        seen = f"in its backward pass, a value {seen}" if is_predicate else f"in its backward pass: {seen}"
    elif op is not None and is_inner and sighting.hop is not None and op.name != "lift_fresh":
        seen += f", at `{op.name}` inside it"
    # One call of a library's model is many places, which only their modules tell apart.
    names_module = bool(module) and op is not None and op.where.library is not None
    if module and names_module:
        seen += f", in {module_label(module, _module_type(op) if module[-1].isdigit() else None)}"
    return Stop(
        **place_fields(sighting.site),
        seen=seen,
        role=sighting.role,
        module=module,
        module_type=_module_type(op),
        seen_names_module=names_module,
        op=op.label if op else None,
        library=library_place(library),
    )


def _module_type(op: Op | None) -> str | None:
    return None if op is None or op.where.module is None else type(op.where.module).__name__


def _reads_as_predicate(hop: Hop) -> bool:
    """Some hops say what the value does, and the others describe a result."""
    if hop.kind == "becomes zero":
        return hop.op.name not in _ZERO_MAKERS and hop.value.dtype is not torch.bool
    if hop.kind == "stays zero":
        return hop.op.name not in _REDUCTIONS
    return hop.kind in ("is", "reaches", "cancels", "saturates", "turns negative", "has shape")


def _hop(hop: Hop) -> str:
    name, value = hop.op.name, hop.value
    is_all = hop.zeros == value.numel > 1
    plain = "becomes 0" if hop.kind == "becomes zero" else "made as zeros"
    if value.dtype is torch.bool:
        plain = "the mask is empty: it is false everywhere" if is_all else "the mask is false here"
    if value.dtype is torch.bool and hop.kind == "is":
        return f"is {'true' if hop.number else 'false'}"
    text = fill(
        HOPS[hop.kind],
        hop,
        dtype=dtype_name(value.dtype),
        places="" if is_all else places(hop.zeros, value.numel),
        made_zero=_ZERO_MAKERS.get(name, plain),
        stays_zero=f"{_REDUCTIONS[name]} of all zeros" if name in _REDUCTIONS else "is all zeros" if is_all else "is 0",
    )
    return text if hop.growth is None else f"{text} ({number(hop.growth)} times its input)"


def downstream_stop(passage: Passage, names: Names, term: tuple[Op, int] | None) -> Stop:
    """`term` is the sum that makes the loss, and the side of it that is bad."""
    where, place = passage.op.where, place_of(passage.op.where.site)
    is_terms_value = not passage.turns_nan and (passage.op.name == "add" or math.isnan(passage.number))
    if term is not None and term[0] is passage.op and is_terms_value:
        place = term_place(term) or place
    seen = ("becomes NaN" if passage.turns_nan else f"is {number(passage.number)}") + (
        " in backward" if where.node else ""
    )
    return Stop(
        **asdict(place),
        seen=seen,
        module=names.of(where.module),
        module_type=_module_type(passage.op),
        op=passage.op.label,
        library=library_place(where.library_line),
    )
