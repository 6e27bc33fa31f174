"""`whynan show`."""

from __future__ import annotations

import argparse
import sys
import tempfile
import webbrowser
from pathlib import Path

from whynan import config
from whynan.cli import output
from whynan.incident import store, strict_json
from whynan.records import Report
from whynan.report import terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("incident", nargs="?", type=Path, help="a folder or an archive (default: the newest)")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--full", action="store_true", help="every stop, experiment and fix, with its code")
    form.add_argument("--json", action="store_true", help="print report.json")
    form.add_argument("--open", action="store_true", help="open the page in a browser")


def run(options: argparse.Namespace) -> int:
    folder = store.locate(options.incident, config.load().out)
    report = store.read_report(folder)
    if options.json:
        output.print_json(strict_json.plain(report), indent=1)
    elif options.open:
        _open_page(folder, report)
    else:
        unfinished = "" if store.is_complete(folder) else "This incident was not written to its end. "
        more = "" if options.full else "More: add --full, or --open for the page."
        terminal.show(terminal.Screen(report, options.full).whole(unfinished + more), sys.stdout)
    return 0


def _open_page(folder: Path, report: Report) -> None:
    from whynan.report import page, previews

    # Made afresh: the page inside an incident from a stranger could hold anything.
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", prefix="whynan-", suffix=".html", delete=False) as file:
        file.write(page.render(report, previews.load(folder)))
    is_open = webbrowser.open(Path(file.name).as_uri())
    output.print_text(f"Opened {file.name}" if is_open else f"No browser was found. The page is {file.name}")
