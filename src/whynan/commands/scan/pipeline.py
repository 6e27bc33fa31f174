"""The scan from end to end: open the source, examine each item, tally, and judge."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import closing
from itertools import islice

from whynan.commands.scan import rules
from whynan.commands.scan.examine import examine_in_order, examine_stream
from whynan.commands.scan.progress import progress_bar
from whynan.commands.scan.sources import Files, Items, Source, open_source
from whynan.commands.scan.tallies import ScanTallies
from whynan.commands.scan.user_code import without_a_trace
from whynan.commands.scan.workers import default_workers, examine_in_workers
from whynan.errors import UsageError
from whynan.scanner import ScanResult
from whynan.support.excerpts import printable

DEFAULT_TIMEOUT = 120.0
DEFAULT_MAX_LISTED = 1000


def scan(
    source: object,
    *,
    workers: int | None = None,
    limit: int | None = None,
    ignore: Iterable[str] = (),
    timeout: float = DEFAULT_TIMEOUT,
    seed: int = 0,
    max_listed: int = DEFAULT_MAX_LISTED,
    progress: bool = True,
) -> ScanResult:
    """Load every item of `source` once and list those that could harm training.

    `source` is a Dataset, a DataLoader, a function that returns one, the text `module:attribute` or
    `file.py:attribute`, or a file or folder. `workers=0` loads in this process, where `timeout`, the
    seconds allowed for one item, does not apply. `ignore` holds kinds of finding, and names of fields and files.
    Raises `UsageError` for a source that cannot be scanned.
    """
    for name, value, least in (("workers", workers, 0), ("limit", limit, 1), ("max_listed", max_listed, 1)):
        if value is not None and value < least:
            raise UsageError(f"{name} must be {least} or more, not {value}")
    if not timeout > 0:
        raise UsageError(f"timeout must be more than 0, not {timeout}")
    ignored = frozenset([ignore] if isinstance(ignore, str) else ignore)
    with without_a_trace(source):
        return _scan(open_source(source), workers, limit, ScanTallies(max_listed, ignored), timeout, seed, progress)


def _scan(
    opened: Source,
    workers: int | None,
    limit: int | None,
    totals: ScanTallies,
    timeout: float,
    seed: int,
    progress: bool,
) -> ScanResult:
    notes, unread = list[str](), list[str]()
    workers = default_workers() if workers is None else workers
    length = opened.length if opened.length is None or limit is None else min(opened.length, limit)
    if length is None:
        assert isinstance(opened, Items)
        summaries = examine_stream(opened, seed, unread)
    elif workers:
        summaries = examine_in_workers(
            opened, length, workers=workers, seed=seed, timeout=timeout, notes=notes, unread=unread
        )
    else:
        summaries = examine_in_order(opened, length, seed)

    with closing(summaries), progress_bar(length or limit, progress) as show:
        for position, summary in enumerate(islice(summaries, limit)):
            totals.add(opened.family(position), summary)
            show(totals.scanned)
    # All that a stream can have left unread so far is what came after it broke.
    reached_end = length is None and totals.scanned != limit and not unread
    if not (totals.fields or totals.ignored_fields):
        _refuse_if_nothing_to_report(opened, totals)

    unread += rules.unread(totals, opened.index)
    if isinstance(opened, Files):
        unread += rules.unread_files(opened.unread, totals)
    if totals.file_notes is not None:
        position, file_notes = totals.file_notes
        notes += [f"{opened.index(position)}: {note}" for note in file_notes]
    findings = rules.findings(totals, opened.index, isinstance(opened, Items) and opened.is_stacked)
    notes += rules.notes(totals, findings, isinstance(opened, Items) and opened.collate is not None)
    return ScanResult(
        source=opened.name,
        scanned=totals.scanned,
        total=totals.scanned if reached_end else opened.length,
        findings=tuple(findings),
        notes=(*opened.notes, *notes),
        unread=tuple(unread),
    )


def _refuse_if_nothing_to_report(source: Source, totals: ScanTallies) -> None:
    """No number was read. A dataset whose items fail to load still has a finding, since the fault is in its code."""
    name = printable(source.name)
    if totals.load_errors and isinstance(source, Files):
        position, error = min(entry for tally in totals.load_errors.values() for entry in tally.seen.items())
        raise UsageError(
            f"no numbers could be read from {name}: {printable(f'{source.index(position)}: {error}', 600)}"
        )
    if not totals.scanned:
        raise UsageError(f"{name} has no items")
    if not totals.load_errors:
        reasons = [*rules.unread(totals, source.index), *map(" ".join, totals.without_numbers.items())]
        reason = f": {printable(reasons[0].removesuffix('.'), 600)}" if reasons else ""
        raise UsageError(f"{name} has no arrays or numbers to check{reason}")
