"""The scan from end to end: open the source, examine each item, tally, and judge."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import closing
from itertools import islice

from whynan.errors import UsageError
from whynan.support.excerpts import printable
from whynan.tools.scanner import rules
from whynan.tools.scanner.examine import examine_in_order, examine_stream
from whynan.tools.scanner.progress import progress_bar
from whynan.tools.scanner.results import ScanResult
from whynan.tools.scanner.sources import Items, open_source
from whynan.tools.scanner.tallies import ScanTallies
from whynan.tools.scanner.workers import default_workers, examine_in_workers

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
    seconds allowed for one item, does not apply. `ignore` holds kinds of finding and names of fields.
    Raises `UsageError` for a source that cannot be scanned.
    """
    for name, value, least in (("workers", workers, 0), ("limit", limit, 1), ("max_listed", max_listed, 1)):
        if value is not None and value < least:
            raise UsageError(f"{name} must be {least} or more, not {value}")
    if not timeout > 0:
        raise UsageError(f"timeout must be more than 0, not {timeout}")
    opened = open_source(source)
    notes = list[str]()
    workers = default_workers() if workers is None else workers
    length = opened.length if opened.length is None or limit is None else min(opened.length, limit)
    if length is None:
        assert isinstance(opened, Items)
        summaries = examine_stream(opened, seed, notes)
    elif workers:
        summaries = examine_in_workers(opened, length, workers=workers, seed=seed, timeout=timeout, notes=notes)
    else:
        summaries = examine_in_order(opened, length, seed)

    totals = ScanTallies(max_listed, frozenset([ignore] if isinstance(ignore, str) else ignore))
    with closing(summaries), progress_bar(length or limit, progress) as show:
        for position, summary in enumerate(islice(summaries, limit)):
            totals.add(opened.family(position), summary)
            show(totals.scanned)
    if not (totals.fields or totals.load_errors or totals.ignored_fields):
        reason = "".join(f": {name} {problem}" for name, problem in islice(totals.unchecked.items(), 1))
        contents = f"arrays or numbers to check{printable(reason)}" if totals.scanned else "items"
        raise UsageError(f"{printable(opened.name)} has no {contents}")

    # A stream's only note is that it broke.
    reached_end = length is None and totals.scanned != limit and not notes
    findings = rules.findings(totals, opened.index, isinstance(opened, Items) and opened.is_stacked)
    notes += rules.notes(totals, findings, isinstance(opened, Items) and opened.collate is not None)
    return ScanResult(
        source=opened.name,
        scanned=totals.scanned,
        total=totals.scanned if reached_end else opened.length,
        findings=tuple(findings),
        notes=(*opened.notes, *notes),
    )
