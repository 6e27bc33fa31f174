"""One place at which a value is chosen, and how another value is written there."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from decimal import Decimal

from whynan.records import ArgumentEdit, Edit
from whynan.source.text_file import TextFile

Scalar = bool | int | float | str | None
_WORDS: dict[str, Scalar] = {"true": True, "false": False, "yes": True, "on": True, "off": False}
_WORDS |= dict.fromkeys(("null", "none", "~"))


@dataclass(frozen=True)
class InFile:
    """A scalar in a configuration file, or a literal in code. `key` is empty for a literal with no name."""

    key: str
    written: str
    file: TextFile
    line: int
    column: int
    is_python: bool

    @property
    def value(self) -> Scalar:
        return parsed(self.written)

    def changed_to(self, value: Scalar) -> Edit:
        return self.file.edit(self.line, self.column, self.written, _spelled(value, self.written, self.is_python))


@dataclass(frozen=True)
class OnCommandLine:
    """`words` are the arguments that give it, and none for a flag that was not given."""

    key: str
    flag: str
    words: tuple[str, ...]
    # None for a switch, which takes no value. It then has `switch_value`, and the other when it is given or dropped.
    written: str | None
    switch_value: bool = False

    @property
    def value(self) -> Scalar:
        return self.switch_value if self.written is None else parsed(self.written)

    def changed_to(self, value: Scalar) -> ArgumentEdit:
        if self.written is None:
            return ArgumentEdit(old=self.words, new=() if self.words else (self.flag,))
        text = _spelled(value, self.written, is_python=False, is_file=False)
        new = (f"{self.flag}={text}",) if len(self.words) == 1 else (self.flag, text)
        return ArgumentEdit(old=self.words, new=new)


Setting = InFile | OnCommandLine


def parsed(written: str) -> Scalar:
    """YAML reads `1e-3` as a string, but its user means a number."""
    text = written.strip("\"'")
    for number in (int, float):
        with contextlib.suppress(ValueError):
            return number(text)
    return _WORDS.get(text.lower(), text) if text == written else text


def number_text(value: float) -> str:
    """As people write a small number: 1e-4, and not 0.0001 or 1e-04."""
    mantissa, exponent = f"{value:.2e}".split("e")
    return f"{float(mantissa):g}e{int(exponent)}" if value < 0.01 else repr(float(f"{value:.3g}"))


def _spelled(value: Scalar, old: str, is_python: bool, is_file: bool = True) -> str:
    """In the manner of the text that it replaces."""
    quote = old[:1] if old[:1] in ("'", '"') else ""
    if isinstance(value, bool):
        text = str(value) if is_python or old.istitle() else str(value).lower()
    elif isinstance(value, float):
        text = number_text(value)
        has_exponent = "e" in old.lower()
        # YAML takes `1e-4` for a string, so that form is kept only where it stood before.
        is_read_as_number = is_python or not is_file or (has_exponent and "." not in old)
        if "e" in text and (not is_read_as_number or (value >= 1e-4 and not has_exponent)):
            text = format(Decimal(text), "f")
    else:
        text = str(value)
        # Bare, YAML would read "no" as false.
        quote = quote or ('"' if (is_python and not text.isdigit()) or (text == "no" and is_file) else "")
    return f"{quote}{text}{quote}"
