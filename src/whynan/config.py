"""Settings. Flags beat `WHYNAN_*` variables, which beat `[tool.whynan]` in the nearest pyproject.toml."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, get_args

from whynan.errors import UsageError

if TYPE_CHECKING:
    import argparse

Policy = Literal["stop", "skip", "continue", "raise", "pdb"]
POLICIES: tuple[Policy, ...] = get_args(Policy)


class Settings(NamedTuple):
    """How to watch a run, and what to do at a fault. docs/reference.md describes each field."""

    out: Path = Path(".whynan")
    on_fault: Policy = "stop"
    light: bool = False
    fix_seconds: float = 90.0
    max_skips: int = 20
    save_state: bool = True
    tape_all: bool = False
    spikes: bool = False
    spike_factor: float = 20.0

    @property
    def drops_updates(self) -> bool:
        """Whether a run goes on without a bad update, which all its ranks then have to leave out."""
        return self.on_fault in ("skip", "raise")

    def check(self) -> None:
        if self.light and self.on_fault in ("skip", "pdb"):
            raise UsageError(f"--on-fault {self.on_fault} needs the tape, which --light does not keep")
        if self.light and self.spikes:
            raise UsageError("--spikes needs the tape, which --light does not keep")

    def as_variables(self) -> dict[str, str]:
        """The environment that hands these settings to a child process."""
        return {_variable(name): str(value) for name, value in self._asdict().items()}


def load(**flags: Any) -> Settings:
    """Settings from all three sources. A flag that is None was not given."""
    given = {name: value for name, value in flags.items() if value is not None}
    values = _from_variables() | {name: _parse(name, value, name) for name, value in given.items()}
    if len(values) < len(Settings._fields):
        values = _from_project(Path.cwd()) | values
    settings = Settings(**values)
    # Absolute, because the script may change directory.
    return settings._replace(out=settings.out.absolute())


def add_flags(parser: argparse.ArgumentParser, *, with_light: bool = True) -> None:
    # Imported late: a watched process loads this module, and has no flags to parse.
    from argparse import BooleanOptionalAction as Switch

    parser.add_argument("--out", metavar="DIR", help="where incidents go (default: .whynan)")
    parser.add_argument("--on-fault", choices=POLICIES, help="what to do at a fault (default: stop)")
    if with_light:
        parser.add_argument("--light", action=Switch, help="keep no tape; leave the diagnosis to `rerun`")
    parser.add_argument("--tape-all", action=Switch, help="also tape costly code that no gradient flows through")
    parser.add_argument("--spikes", action=Switch, help="treat a finite jump of the loss or gradient norm as a fault")
    parser.add_argument("--spike-factor", metavar="X", help="a spike is X times the recent largest (default: 20)")
    parser.add_argument("--fix-seconds", metavar="S", help="time for trying fixes; 0 tries none (default: 90)")
    parser.add_argument("--max-skips", metavar="N", help="with skip, give up after N in a row (default: 20)")
    parser.add_argument("--save-state", action=Switch, help="at a stop, save what the job needs to go on (default)")


def from_flags(options: argparse.Namespace) -> Settings:
    settings = load(**{name: getattr(options, name) for name in Settings._fields})
    settings.check()
    return settings


def _variable(name: str) -> str:
    return f"WHYNAN_{name.upper()}"


def _from_variables() -> dict[str, Any]:
    found = {name: os.environ.get(_variable(name), "") for name in Settings._fields}
    return {name: _parse(name, text, _variable(name)) for name, text in found.items() if text}


def _from_project(folder: Path) -> dict[str, Any]:
    candidates = (parent / "pyproject.toml" for parent in (folder, *folder.parents))
    path = next((candidate for candidate in candidates if os.path.isfile(candidate)), None)
    if path is None:
        return {}
    try:
        data = path.read_bytes()
    except OSError:
        return {}
    # Windows editors and PowerShell write a byte order mark, or UTF-16, and tomllib accepts neither.
    text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", errors="replace")
    # A broken file that is not addressed to whynan must not stop a run.
    if "whynan" not in text:
        return {}
    import tomllib

    try:
        tools = tomllib.loads(text).get("tool", {})
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from None
    table = tools.get("whynan", {}) if isinstance(tools, dict) else {}
    if not isinstance(table, dict):
        raise UsageError(f"tool.whynan in {path} must be a table")
    values = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        if name not in Settings._fields:
            known = ", ".join(field.replace("_", "-") for field in Settings._fields)
            raise UsageError(f"[tool.whynan] in {path} has an unknown key {key!r}; the keys are {known}")
        values[name] = _parse(name, value, f"{key} in {path}")
    if "out" in values:
        values["out"] = path.parent / values["out"]
    return values


def _parse(name: str, value: Any, source: str) -> Any:
    convert, expected = _PARSERS[name]
    try:
        return convert(value)
    except (ValueError, TypeError, KeyError):
        raise UsageError(f"{source} must be {expected}, not {value!r}") from None


def _switch(value: Any) -> bool:
    words = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}
    return words[str(value).strip().lower()]


def _policy(value: Any) -> Policy:
    return POLICIES[POLICIES.index(str(value).strip().lower())]


def _seconds(value: Any) -> float:
    number = float(str(value))
    if not 0 <= number < math.inf:
        raise ValueError
    return number


def _factor(value: Any) -> float:
    number = float(str(value))
    if not 1 < number < math.inf:
        raise ValueError
    return number


def _count(value: Any) -> int:
    number = int(str(value))
    if number < 1:
        raise ValueError
    return number


_PARSERS: dict[str, tuple[Callable[[Any], Any], str]] = {
    "out": (lambda value: Path(os.path.expanduser(value)), "a folder"),
    "on_fault": (_policy, f"one of {', '.join(POLICIES)}"),
    "light": (_switch, "true or false"),
    "fix_seconds": (_seconds, "a number of seconds, 0 or more"),
    "max_skips": (_count, "a whole number, 1 or more"),
    "save_state": (_switch, "true or false"),
    "tape_all": (_switch, "true or false"),
    "spikes": (_switch, "true or false"),
    "spike_factor": (_factor, "a number above 1"),
}
