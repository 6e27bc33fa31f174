"""Quote text that whynan did not write: source, names, error messages, and the contents of an untrusted incident."""

from __future__ import annotations

import re

_LONGEST = 200


def escape(text: str, *, keep: str = "", replacement: str = "") -> str:
    """Spell out each character that could drive a terminal, or hide or reorder text, unless it is in `keep`.

    With `replacement`, write that in place of the escape sequence.
    """
    return "".join(char if char.isprintable() or char in keep else replacement or ascii(char)[1:-1] for char in text)


def printable(text: object, limit: int = _LONGEST, *, replacement: str = "") -> str:
    """`text` as one escaped line, cut after `limit` characters."""
    whole = str(text)
    return escape(whole[:limit], replacement=replacement) + ("..." if len(whole) > limit else "")


def describe_error(error: BaseException) -> str:
    """The type and the start of the message, with no full stop, so that it can stand inside a sentence."""
    message = first_line_of(error)[:_LONGEST].rstrip(".:! ")
    return f"{type(error).__name__}: {message}" if message else type(error).__name__


def first_line_of(error: BaseException) -> str:
    text = str(error).strip()
    # A DataLoader re-raises a worker's error with the worker's whole traceback as its message.
    if text.startswith("Caught ") and "\nOriginal Traceback" in text:
        raised = re.findall(rf"^(?:[\w.<>]+\.)?{re.escape(type(error).__name__)}(?:: (.*))?$", text, re.MULTILINE)
        text = raised[-1] if raised else text
    return (text.splitlines() or [""])[0]
