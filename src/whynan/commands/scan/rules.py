"""Decide which tallies are findings.

A NaN or a failed load is wrong in any item. Most else is wrong only when the other items do not share it:
labels repeat, padding masks are all ones, and sentences differ in length.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath

from whynan.commands.scan.tallies import BUCKETS_PER_OCTAVE, MOST_FIELDS, FieldTallies, Groups, K, ScanTallies, Tally
from whynan.scanner import KINDS, Finding, FlaggedItem, Index, Kind

_FEWEST_TO_COMPARE = 4
_FEWEST_NUMBERS_TO_COMPARE = 20
# A trait is a finding only if at most this share of the items has it: `_ODD` for a whole shape, a dtype or the
# set of fields, and `_RARE` for weaker signs.
_RARE, _ODD = 0.05, 0.15
# An outlier is at least this many times the median, and at least this many interquartile ranges from it.
_OUTLIER_RATIO = 20
_OUTLIER_SPREADS = 4
# Integers up to about this are taken for class numbers, beside which an ignore label of 255 is no outlier.
_LARGEST_CLASS = 200
_MOST_NOTES_OF_A_KIND = 5
_RAGGED_ADVICE = "pad, crop or group by shape"


@dataclass(frozen=True, slots=True)
class _Verdict:
    kind: Kind
    # Completes "3 of 100 items ...".
    words: str
    tallies: list[Tally]


def findings(totals: ScanTallies, index_of: Callable[[int], Index], is_stacked: bool) -> list[Finding]:
    """`is_stacked` says that a loader will stack these items, so that any difference in shape is a fault."""
    verdicts = [
        (family, totals.family_sizes[family], _Verdict("load-error", "failed to load", [tally]))
        for family, tally in totals.load_errors.items()
    ]
    for field in totals.fields.values():
        of_field = (*_bad_values(field), *_constants(field), *_outliers(field), *_oddities(field, is_stacked))
        verdicts += [(field.name, min(field.count, totals.family_sizes[field.family]), each) for each in of_field]
    for family, layouts in totals.layouts.items():
        verdicts += [(family, layouts.count, verdict) for verdict in _odd_fields(layouts)]
    found = []
    for name, among, verdict in verdicts:
        count = sum(tally.count for tally in verdict.tallies)
        if count and verdict.kind not in totals.ignored and name not in totals.ignored:
            seen = sorted(entry for tally in verdict.tallies for entry in tally.seen.items())[: totals.max_listed]
            items = tuple(
                FlaggedItem(index=index_of(at), detail=detail, name=totals.names.get(at)) for at, detail in seen
            )
            summary = f"{count:,} of {among:,} items {verdict.words}"
            found.append(Finding(kind=verdict.kind, field=name, summary=summary, count=count, items=items))
    return sorted(found, key=lambda finding: KINDS.index(finding.kind))


def notes(totals: ScanTallies, found: Iterable[Finding], has_own_collate: bool) -> Iterator[str]:
    odd_shaped = {finding.field for finding in found if finding.kind == "odd-shape"}
    varying = [name for name, field in totals.fields.items() if len(field.shapes.tallies) > 1]
    varying = [name for name in varying if name not in odd_shaped]
    if varying and not has_own_collate:
        yield f"The shape of {_some(varying)} varies. The default collate cannot stack such items: {_RAGGED_ADVICE}."
    for name, problem in list(totals.without_numbers.items())[:_MOST_NOTES_OF_A_KIND]:
        yield f"Not checked: {name} {problem}."
    if len(totals.without_numbers) > _MOST_NOTES_OF_A_KIND:
        yield f"Not checked either: {_some(list(totals.without_numbers)[_MOST_NOTES_OF_A_KIND:])}."
    if totals.has_too_many_fields:
        yield f"Fields after the first {MOST_FIELDS:,} were checked only for non-finite values and float16 range."
    if unused := sorted(totals.ignored - {*KINDS, *totals.ignored_fields, *totals.family_sizes}):
        yield f"No kind of finding and no field is called {_some(unused)}, so it was not ignored."


def unread(totals: ScanTallies, index_of: Callable[[int], Index]) -> Iterator[str]:
    for name, tally in list(totals.unread.items())[:_MOST_NOTES_OF_A_KIND]:
        ((position, problem),) = tally.seen.items()
        index = index_of(position)
        first = f"item {index}" if isinstance(index, int) else index
        others = f" and {tally.count - 1:,} more" if tally.count > 1 else ""
        yield f"{name}, in {first}{others}, {problem}."
    if len(totals.unread) > _MOST_NOTES_OF_A_KIND:
        yield f"Not read either: {_some(list(totals.unread)[_MOST_NOTES_OF_A_KIND:])}."


def unread_files(files: Iterable[tuple[str, str]], totals: ScanTallies) -> Iterator[str]:
    """A sentence for each kind of file. One can be ignored by its path, or all of a kind as `*.wav`."""
    kinds: dict[tuple[str, str], list[str]] = {}
    for path, reason in files:
        kind = "*/" if path.endswith("/") else f"*{PurePosixPath(path).suffix.lower()}"
        if used := totals.ignored & {path, kind}:
            totals.ignored_fields |= used
        else:
            kinds.setdefault((kind, reason), []).append(path)
    for (kind, reason), paths in list(kinds.items())[:_MOST_NOTES_OF_A_KIND]:
        others = f" The same goes for {len(paths) - 1:,} more of {kind}." if len(paths) > 1 else ""
        yield f"{paths[0]} {reason}.{others}"
    if len(kinds) > _MOST_NOTES_OF_A_KIND:
        yield f"Not read either: {_some([kind for kind, _ in kinds][_MOST_NOTES_OF_A_KIND:])}."


def _some(names: list[str]) -> str:
    rest = len(names) - _MOST_NOTES_OF_A_KIND
    return ", ".join(names[:_MOST_NOTES_OF_A_KIND]) + (f" and {rest:,} more" if rest > 0 else "")


def _is_few(count: int, among: int, share: float) -> bool:
    return among >= _FEWEST_TO_COMPARE and count <= max(1, share * among)


def _bad_values(field: FieldTallies) -> Iterator[_Verdict]:
    yield _Verdict("non-finite", "with NaN or Inf", [field.non_finite])
    yield _Verdict("beyond-float16", "with values beyond float16's 65,504", [field.beyond_float16])


def _constants(field: FieldTallies) -> Iterator[_Verdict]:
    def is_minority(tally: Tally) -> bool:
        return 2 * tally.count < field.count

    # Among vectors, zeros and ones are the everyday values of multi-hot labels, segment ids and padding masks.
    if field.is_codes and "mask" not in field.name.lower():
        zeros_matter = field.zeros.count <= _RARE * field.count
    else:
        zeros_matter = field.is_image or is_minority(field.zeros)
    if zeros_matter:
        yield _Verdict("empty", "all zeros", [field.zeros])
    if field.no_elements.count <= _RARE * field.count:
        yield _Verdict("empty", "with no elements", [field.no_elements])
    constants = [field.ones] if not field.is_codes and is_minority(field.ones) else []
    if field.is_image or is_minority(field.other_constants):
        constants.append(field.other_constants)
    yield _Verdict("constant", "filled with one value", constants)
    if _is_few(field.flat_channel.count, field.count, _RARE):
        yield _Verdict("constant", "with a constant channel", [field.flat_channel])


def _outliers(field: FieldTallies) -> Iterator[_Verdict]:
    count = sum(tally.count for tally in field.peaks.values())
    if count < (_FEWEST_NUMBERS_TO_COMPARE if field.is_tiny else _FEWEST_TO_COMPARE):
        return
    lower, median, upper = (_quantile(field.peaks, round(share * (count - 1))) for share in (0.25, 0.5, 0.75))
    typical = 2 ** min(median / BUCKETS_PER_OCTAVE, 1023)  # A higher power overflows a float.
    if field.is_integral and (not field.is_image or typical < _LARGEST_CLASS):
        return
    reach = max(math.log2(_OUTLIER_RATIO) * BUCKETS_PER_OCTAVE, _OUTLIER_SPREADS * (upper - lower))
    usual = f"than the median item, whose largest magnitude is near {typical:.2g}"
    yield _Verdict("scale-outlier", f"far larger {usual}", [t for b, t in field.peaks.items() if b - median >= reach])
    # A few numbers can all be near zero by chance, and a label map can lack its largest class.
    if not field.is_tiny and not field.is_integral:
        smaller = [tally for bucket, tally in field.peaks.items() if median - bucket >= reach]
        yield _Verdict("scale-outlier", f"far smaller {usual}", smaller)


def _quantile(buckets: dict[int, Tally], rank: int) -> int:
    for bucket in sorted(buckets):
        rank -= buckets[bucket].count
        if rank < 0:
            break
    return bucket


def _usual(groups: Groups[K], share: float = _ODD) -> tuple[K, dict[K | None, Tally]] | None:
    """What nearly every item has, and the groups of the few that do not."""
    named = {key: tally.count for key, tally in groups.tallies.items() if key is not None}
    if len(groups.tallies) < 2:
        return None
    usual = max(named, key=named.__getitem__)
    if share < 1 and not _is_few(groups.count - named[usual], groups.count, share):
        return None
    return usual, {key: tally for key, tally in groups.tallies.items() if key != usual}


def _oddities(field: FieldTallies, is_stacked: bool) -> Iterator[_Verdict]:
    if dtypes := _usual(field.dtypes):
        yield _Verdict("odd-dtype", f"unlike the usual {dtypes[0]}", list(dtypes[1].values()))
    if is_stacked and (shapes := _usual(field.shapes, share=1)):
        words = f"unlike the usual {list(shapes[0])}, which this loader cannot stack; {_RAGGED_ADVICE}"
        yield _Verdict("odd-shape", words, list(shapes[1].values()))
    elif shapes := _usual(field.shapes):
        usual, others = shapes
        # Truncated text: most items reach the limit, and the rest fall short by any amount.
        is_shorter = all(shape is None or (len(shape) == len(usual) == 1 and shape < usual) for shape in others)
        if not (field.is_codes and len(usual) == 1 and is_shorter and len(others) > 2):
            yield _Verdict("odd-shape", f"unlike the usual {list(usual)}; {_RAGGED_ADVICE}", list(others.values()))
    else:
        yield from _odd_axes(field)


def _odd_axes(field: FieldTallies) -> Iterator[_Verdict]:
    """Where shapes vary by design, the rank and some axes should still agree: photos differ, but have 3 channels."""
    if ranks := _usual(field.ranks):
        # An empty list has one axis, whatever its fuller siblings have.
        odd = [tally for rank, tally in ranks[1].items() if rank != 1 or tally.count > field.no_elements.count]
        yield _Verdict("odd-shape", f"without the usual {ranks[0]} axes", odd)
    for (_, axis), groups in field.sizes.items():
        if (sizes := _usual(groups, _RARE)) and len(sizes[1]) <= 2:
            yield _Verdict("odd-shape", f"without the usual size {sizes[0]} on axis {axis}", list(sizes[1].values()))


def _odd_fields(layouts: Groups[frozenset[str]]) -> Iterator[_Verdict]:
    if not (found := _usual(layouts)):
        return
    usual, others = found
    tallies = []
    for names, tally in others.items():
        if names is not None:
            changes = (("lacks", usual - names), ("has an extra", names - usual))
            detail = "; ".join(f"{verb} {_some(sorted(fields))}" for verb, fields in changes if fields)
            tally = Tally(tally.count, dict.fromkeys(tally.seen, detail))
        tallies.append(tally)
    yield _Verdict("odd-fields", "with other fields than the rest", tallies)
