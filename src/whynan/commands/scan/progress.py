"""Show how far a scan has come."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from time import monotonic

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from whynan.support.messages import say


@contextmanager
def progress_bar(total: int | None, wanted: bool) -> Iterator[Callable[[int], None]]:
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
                say(f"scanned {done:,}{f' of {total:,}' if total else ''} items")

    with bar if is_drawn else nullcontext():
        yield show
