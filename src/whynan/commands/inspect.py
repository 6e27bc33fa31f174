"""`whynan inspect FILE`: say where the NaN and Inf values in a tensor file or a checkpoint folder lie."""

from __future__ import annotations

import dataclasses
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal

from whynan.arrays.folders import list_folder
from whynan.arrays.leaves import Leaf
from whynan.arrays.pattern import describe
from whynan.arrays.pattern_map import draw
from whynan.arrays.tensor_files import read_tensors
from whynan.arrays.tensor_values import Measures, measure, non_finite_mask
from whynan.arrays.unreadable import UnreadableFile, cause_of
from whynan.errors import UsageError
from whynan.records import Pattern
from whynan.support.excerpts import printable
from whynan.support.numbers import plural
from whynan.support.printout import Printout

BatchAxis = int | Literal["auto"] | None
_MOST_SHOWN = 10


@dataclass(frozen=True, slots=True)
class _Inspected:
    name: str
    measures: Measures
    pattern: Pattern | None


@dataclass(slots=True)
class _Contents:
    tensors: list[_Inspected] = field(default_factory=list)
    # Names with their reasons: of what may hold numbers, and of text, dates and the like.
    unread: list[tuple[str, str]] = field(default_factory=list)
    without_numbers: list[tuple[str, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def inspect_file(file: Path, key: str | None, batch_axis: BatchAxis, everything: bool, ascii_only: bool) -> Printout:
    """`key` is a name or a glob. With `everything`, finite tensors are listed too."""
    contents = _Contents()
    leaves = _leaves_in_folder(file) if file.is_dir() else (("", leaf) for leaf in read_tensors(file))
    for place, leaf in leaves:
        own_name = "/".join(map(str, leaf.keys))
        name = "/".join(filter(None, (place, own_name)))
        if key is None or _is_chosen(key, name, leaf) or _is_chosen(key, own_name, leaf):
            _add(contents, name, leaf, batch_axis)
    if not contents.tensors:
        matching = "" if key is None else f" matching {printable(key)}"
        unchecked = contents.unread or contents.without_numbers
        reason = f": {_unchecked_words(*unchecked[0])}" if unchecked else ""
        raise UsageError(f"{printable(file)} holds no tensors{matching} to check{reason}")
    is_clean = not contents.unread and not any(tensor.pattern for tensor in contents.tensors)
    return Printout(_lines(file, contents, everything, ascii_only), _as_json(file, contents), is_clean)


def _leaves_in_folder(folder: Path) -> Iterator[tuple[str, Leaf]]:
    """Each leaf with the path of its file, which is left out where the tensors have only one place to be."""
    listing = list_folder(folder)
    is_one_file = len(listing.readable) == 1 or listing.readable in listing.shards
    for path in listing.readable:
        try:
            for leaf in read_tensors(folder / path):
                yield "" if is_one_file else path, leaf
        except UnreadableFile as error:
            yield path, Leaf((), problem=error.reason)
    for path, reason in listing.unread:
        yield path, Leaf((), problem=reason)


def _is_chosen(key: str, name: str, leaf: Leaf) -> bool:
    if name == key or fnmatchcase(name, key):
        return True
    # What went unread may hold the very tensors that were asked for.
    return leaf.is_unread and (key.startswith(f"{name.rstrip('/')}/") if name else key.startswith("*"))


def _add(contents: _Contents, name: str, leaf: Leaf, batch_axis: BatchAxis) -> None:
    if leaf.problem:
        (contents.unread if leaf.is_unread else contents.without_numbers).append((name, leaf.problem))
    if leaf.values is None:
        return
    try:
        measures = measure(leaf.values)
    except OSError as error:  # HDF5 is read only now, and may be damaged or need a filter that is not installed.
        contents.unread.append((name, f"cannot be read: {cause_of(error)}"))
        return
    if leaf.problem:
        measures = dataclasses.replace(measures, finite_range=None)
    if not measures.non_finite:
        # A checkpoint is full of Python numbers. One is worth a line only when it has gone bad.
        if not leaf.from_python:
            contents.tensors.append(_Inspected(name, measures, None))
    else:
        contents.tensors.append(_Inspected(name, measures, _pattern(leaf, batch_axis)))
        contents.notes += [note for note in leaf.notes if note not in contents.notes]


def _pattern(leaf: Leaf, batch_axis: BatchAxis) -> Pattern:
    mask = non_finite_mask(leaf.values)
    if batch_axis == "auto":
        # A named tensor may well be a weight, whose first axis does not count samples.
        batch_axis = 0 if not leaf.keys and mask.ndim >= 4 else None
    return describe(mask, batch_axis)


def _lines(file: Path, contents: _Contents, everything: bool, ascii_only: bool) -> list[str]:
    tensors = contents.tensors
    bad = [tensor for tensor in tensors if tensor.pattern]
    checked = plural(len(tensors), "tensor")
    verdict = f"NaN or Inf in {len(bad):,} of {checked}"
    if contents.unread:
        verdict = f"some numbers went unread; {verdict}"
    elif not bad:
        verdict = f"no NaN or Inf in {checked}"
    lines = [f"{printable(file)}: {verdict}"]
    shown = tensors if everything or len(tensors) == 1 else bad[:_MOST_SHOWN]
    for tensor in shown:
        measures = tensor.measures
        heading = f"{printable(tensor.name)}  {measures.dtype} {list(measures.shape)}".lstrip()
        if measures.finite_range:
            what = "finite magnitudes" if measures.dtype.startswith("complex") else "finite values"
            heading += f"  {what} {measures.finite_range[0]:.6g} to {measures.finite_range[1]:.6g}"
        if tensor.pattern or tensor is shown[0] or lines[-1].startswith("    "):
            lines.append("")
        lines.append(f"  {heading}")
        if tensor.pattern:
            lines.append(f"    {measures.non_finite_words()}: {tensor.pattern.words}")
            lines += [f"      {line}" for line in draw(tensor.pattern, ascii_only)]
    if len(bad) > len(shown):
        lines += ["", f"  and {len(bad) - len(shown):,} more; --all lists them"]
    for title, entries in (("Unread", contents.unread), ("Not checked", contents.without_numbers)):
        if entries:
            listed = entries if everything else entries[:_MOST_SHOWN]
            lines += ["", f"{title} ({len(entries):,})", *(f"  {_unchecked_words(*entry)}" for entry in listed)]
    for note in contents.notes:
        lines += ["", *textwrap.wrap(f"note: {printable(note, 600)}", 110, subsequent_indent="      ")]
    return lines


def _unchecked_words(name: str, problem: str) -> str:
    return f"{printable(name) or 'it'} {printable(problem, 400)}"


def _as_json(file: Path, contents: _Contents) -> dict[str, object]:
    fields = ("shape", "dtype", "nans", "positive_infs", "negative_infs", "finite_range")
    return {
        "file": str(file),
        "tensors": [
            {
                "name": tensor.name,
                **{name: getattr(tensor.measures, name) for name in fields},
                "pattern": dataclasses.asdict(tensor.pattern) if tensor.pattern else None,
            }
            for tensor in contents.tensors
        ],
        "unchecked": [
            {"name": name, "reason": problem} for name, problem in contents.unread + contents.without_numbers
        ],
        "unread": [name for name, _ in contents.unread],
        "notes": contents.notes,
    }
