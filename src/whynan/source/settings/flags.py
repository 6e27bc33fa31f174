"""The settings on a job's command line, and the flags that it could be given."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from whynan.source.settings.setting import OnCommandLine
from whynan.source.syntax import argument, callee
from whynan.source.user_file import UserFile

# As argparse takes it, or as Hydra and OmegaConf take an override.
_WITH_VALUE = re.compile(r"(?P<flag>[-+]*[\w./-]+)=(?P<value>.*)", re.DOTALL)
_FLAG = re.compile(r"--?[A-Za-z][\w.-]*")


class DeclaredFlag(NamedTuple):
    """A call of `add_argument`, or of click's `option`."""

    key: str
    spellings: list[str]
    # What it stores when given, if it takes no value.
    stores: bool | None
    script: UserFile
    default: ast.expr | None


def declared_in(script: UserFile) -> Iterator[DeclaredFlag]:
    for call in script.calls():
        words = [word.value for word in call.args if isinstance(word, ast.Constant) and isinstance(word.value, str)]
        spellings = [word for word in words if _FLAG.fullmatch(word)]
        if callee(call) not in ("add_argument", "option") or not spellings:
            continue
        first_long = next((word for word in spellings if word.startswith("--")), spellings[0])
        key = getattr(argument(call, "dest"), "value", first_long)
        stores = {"store_true": True, "store_false": False}.get(getattr(argument(call, "action"), "value", ""))
        yield DeclaredFlag(_key_of(str(key)), spellings, stores, script, argument(call, "default"))


def given(arguments: Sequence[str], declared: Sequence[DeclaredFlag]) -> Iterator[OnCommandLine]:
    by_spelling = {spelling: flag for flag in declared for spelling in flag.spellings}
    for word, following in zip(arguments, (*arguments[1:], None), strict=False):
        joined = _WITH_VALUE.fullmatch(word)
        spelling = word if joined is None else joined["flag"]
        flag = by_spelling.get(spelling)
        key = _key_of(spelling) if flag is None else flag.key
        if joined is not None:
            yield OnCommandLine(key, spelling, (word,), joined["value"])
        elif flag is not None and flag.stores is not None:
            yield OnCommandLine(key, word, (word,), None, flag.stores)
        elif _FLAG.fullmatch(word):
            if following is None or _FLAG.match(following):
                yield OnCommandLine(key, word, (word,), None, True)
            else:
                yield OnCommandLine(key, word, (word, following), following)


def not_given(flag: DeclaredFlag) -> OnCommandLine:
    spelling = max(flag.spellings, key=len)
    if flag.stores is None:
        return OnCommandLine(flag.key, spelling, (), "None")
    return OnCommandLine(flag.key, spelling, (), None, not flag.stores)


def _key_of(spelling: str) -> str:
    return spelling.lstrip("-+").rpartition(".")[2].replace("-", "_")
