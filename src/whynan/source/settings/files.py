"""The configuration files that a job names, and the scalars in them."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from whynan.source.patch import PatchedFile
from whynan.source.settings.setting import InFile
from whynan.source.text import lines_of
from whynan.source.text_file import TextFile
from whynan.support.sites import IS_USER_FILE

_SUFFIXES = (".yaml", ".yml", ".json", ".toml", ".ini", ".cfg")
# A larger file holds data, and a folder with more entries is no folder of settings.
_LARGEST_BYTES, _MOST_ENTRIES, _MOST_FILES = 256 << 10, 2000, 64
_QUOTED = r"""(?:"(?:[^"\\]|\\.)*"|'[^']*')"""
# One pattern serves YAML, JSON, TOML and INI. No parser says where a value stands, and only that is needed.
_SCALAR = re.compile(
    rf"""["']?(?P<key>[\w.-]+)["']?\s*[:=]\s*(?:[!&]\S+\s+)?(?P<value>{_QUOTED}|[\w.+~-]+)\s*(?=$|[,}}#;])"""
    rf"|{_QUOTED}|(?:^|\s)[#;].*"
)
_WORD = re.compile(r"[\w./-]+")


def scalars_in(file: TextFile) -> Iterator[InFile]:
    for line, text in enumerate(lines_of(file.text), 1):
        yield from scalars_on_line(file, line, text)


def scalars_on_line(file: TextFile, line: int, text: str, first_column: int = 0) -> Iterator[InFile]:
    for found in _SCALAR.finditer(text):
        if found["key"]:
            key = found["key"].rpartition(".")[2].replace("-", "_")
            yield InFile(key, found["value"], file, line, first_column + found.start("value"), is_python=False)


def named_by(words: Iterable[str], folders: Iterable[Path]) -> list[TextFile]:
    """`words` are the job's arguments and its code's strings. A file may name others, as Hydra's defaults do.

    A word is a path from one of `folders`, or the bare name of a file in a folder that another word leads to.
    """
    known, folders = set(words), list(dict.fromkeys(folders))
    found: dict[Path, TextFile] = {}
    while fresh := [path for path in _paths_named(known, folders) if path not in found][: _MOST_FILES - len(found)]:
        for path in fresh:
            found[path] = file = _read(path)
            folders.append(path.parent)
            known.update(_WORD.findall(file.text))
    return list(found.values())


def _paths_named(words: set[str], folders: list[Path]) -> list[Path]:
    names = {name for word in words for name in (word, os.path.basename(word))}
    paths: list[Path] = []
    by_first_part = defaultdict(list)
    for word in sorted(words):
        by_first_part["" if os.path.isabs(word) else word.replace(os.sep, "/").partition("/")[0]].append(word)
    # A project has thousands of strings, and nearly none of them starts like a name in the folder.
    starts = ((folder, first) for folder in dict.fromkeys(folders) for first in _first_parts(folder))
    for folder, word in ((folder, word) for folder, first in starts for word in by_first_part.get(first, ())):
        path = Path(os.path.abspath(folder / word))
        if word.endswith(_SUFFIXES):
            paths.append(path)
        elif os.path.isfile(with_suffix := f"{path}.yaml"):
            paths.append(Path(with_suffix))
        elif word.strip("./") and re.search("conf|cfg|settings|params", path.name) and os.path.isdir(path):
            inside = itertools.islice(path.rglob("*"), _MOST_ENTRIES)
            paths += (
                each for each in inside if each.suffix in _SUFFIXES and not names.isdisjoint((each.stem, each.name))
            )
    return [path for path in dict.fromkeys(paths) if _is_small_file(path) and IS_USER_FILE[str(path)]]


def _first_parts(folder: Path) -> list[str]:
    """How a word that leads to a file from there can begin. An absolute path begins with nothing."""
    names = list[str]()
    with contextlib.suppress(OSError):
        names = os.listdir(folder)
    return sorted({"", os.curdir, os.pardir, *names, *(name.removesuffix(".yaml") for name in names)})


def _is_small_file(path: Path) -> bool:
    return os.path.isfile(path) and os.path.getsize(path) <= _LARGEST_BYTES


def _read(path: Path) -> TextFile:
    """Empty if a patch could not edit it."""
    with contextlib.suppress(OSError, ValueError, SyntaxError, StopIteration):
        return TextFile(str(path), PatchedFile.read(path).text)
    return TextFile(str(path), "")
