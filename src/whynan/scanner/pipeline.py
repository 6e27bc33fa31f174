"""The scan from end to end: open the source, examine each item, tally, and judge."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import islice
from time import monotonic

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from whynan.errors import UsageError
from whynan.excerpts import printable
from whynan.scanner import rules
from whynan.scanner.examine import examine_in_order, examine_stream
from whynan.scanner.results import ScanResult
from whynan.scanner.sources import Files, Items, open_source
from whynan.scanner.survey import Survey
from whynan.scanner.workers import default_workers, examine_in_workers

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
    `file.py:attribute`, or a folder of tensor files. `workers=0` loads in this process, where `timeout`, the
    seconds allowed for one item, does not apply. `ignore` holds kinds of finding and names of fields.
    Raises `UsageError` for a source that cannot be scanned.
    """
    for name, value, least in (("workers", workers, 0), ("limit", limit, 1), ("max_listed", max_listed, 1)):
        if value is not None and value < least:
            raise UsageError(f"{name} must be {least} or more, not {value}")
    if not timeout > 0:
        raise UsageError(f"timeout must be more than 0, not {timeout}")
    opened = open_source(source)
    notes = list(opened.notes) if isinstance(opened, Files) else []
    workers = default_workers() if workers is None else workers
    length = opened.length if opened.length is None or limit is None else min(opened.length, limit)
    if length is None:
        assert isinstance(opened, Items)
        summaries = examine_stream(opened, seed, notes)
    elif workers:
        summaries = examine_in_workers(opened, length, workers=workers, seed=seed, timeout=timeout, notes=notes)
    else:
        summaries = examine_in_order(opened, length, seed)

    survey = Survey(max_listed, frozenset([ignore] if isinstance(ignore, str) else ignore))
    with closing(summaries), _progress_bar(length or limit, progress) as show:
        for position, summary in enumerate(islice(summaries, limit)):
            survey.add(opened.family(position), summary)
            show(survey.scanned)
    if not (survey.fields or survey.load_errors or survey.ignored_fields):
        reason = "".join(f": {name} {problem}" for name, problem in islice(survey.unchecked.items(), 1))
        contents = f"arrays or numbers to check{printable(reason)}" if survey.scanned else "items"
        raise UsageError(f"{printable(opened.name)} has no {contents}")

    # A stream's only note is that it broke.
    reached_end = length is None and survey.scanned != limit and not notes
    findings = rules.findings(survey, opened.index, isinstance(opened, Items) and opened.is_stacked)
    notes += rules.notes(survey, findings, isinstance(opened, Items) and opened.collate is not None)
    return ScanResult(
        source=opened.name,
        scanned=survey.scanned,
        total=survey.scanned if reached_end else opened.length,
        findings=tuple(findings),
        notes=tuple(notes),
    )


@contextmanager
def _progress_bar(total: int | None, wanted: bool) -> Iterator[Callable[[int], None]]:
    """A bar on a terminal, and a line now and then in a log."""
    console = Console(file=sys.stderr)
    is_drawn = wanted and console.is_terminal
    # No refresh thread: a worker forked while it held the lock of standard error would hang on its first print.
    bar = Progress(
        TextColumn("scanning"),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        console=console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    task = bar.add_task("", total=total)
    pause = 0.1 if is_drawn else 10.0
    due = monotonic() + pause

    def show(done: int) -> None:
        nonlocal due
        if wanted and (done == total or monotonic() >= due):
            due = monotonic() + pause
            if is_drawn:
                bar.update(task, completed=done, refresh=True)
            else:
                print(f"whynan: scanned {done:,}{f' of {total:,}' if total else ''} items", file=sys.stderr)

    if is_drawn:
        with bar:
            yield show
    else:
        yield show
