"""Print a command's result, whatever standard output can encode and whether or not anyone still reads it."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from whynan.support.excerpts import escape
from whynan.support.printout import Printout


def encoding() -> str:
    return getattr(sys.stdout, "encoding", None) or "ascii"


def print_lines(lines: Iterable[str]) -> None:
    text = "\n".join(lines)
    with _whether_read_or_not():
        print(text.encode(encoding(), "backslashreplace").decode(encoding()), flush=True)


def print_bytes(data: bytes) -> None:
    """As they are into a file or a pipe. A terminal gets nothing that could drive it."""
    if sys.stdout.isatty():
        print_lines(escape(line.decode(errors="replace"), keep="\t") for line in data.splitlines())
        return
    with _whether_read_or_not():
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()


@contextlib.contextmanager
def _whether_read_or_not() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        # As under `| head`. Python flushes once more at exit, and would complain and change the status.
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())


def print_json(document: object, indent: int) -> None:
    print_lines([json.dumps(document, indent=indent, allow_nan=False)])


def finish(printout: Printout, as_json: bool, indent: int = 2) -> int:
    """Print one form of the result, and return the exit status."""
    if as_json:
        print_json(printout.document, indent)
    else:
        print_lines(printout.lines)
    return 0 if printout.is_ok else 1


def open_in_browser(html: str) -> None:
    import webbrowser

    with tempfile.NamedTemporaryFile("w", encoding="utf-8", prefix="whynan-", suffix=".html", delete=False) as file:
        file.write(html)
    is_open = webbrowser.open(Path(file.name).as_uri())
    print_lines([f"Opened {file.name}" if is_open else f"No browser was found. The page is {file.name}"])
