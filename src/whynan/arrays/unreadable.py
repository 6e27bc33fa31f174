"""Why a file could not be read, and which optional package a kind of file needs."""

from __future__ import annotations

import importlib.util
from pathlib import Path

from whynan.errors import UsageError
from whynan.support.excerpts import printable

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".webp", ".gif")
# By suffix: the extra that reads it, and the modules of that.
_EXTRAS = {
    **dict.fromkeys(IMAGE_SUFFIXES, ("images", ("PIL",))),
    **dict.fromkeys((".csv", ".tsv"), ("tables", ("pandas",))),
    ".parquet": ("tables", ("pandas", "pyarrow")),
    **dict.fromkeys((".h5", ".hdf5"), ("hdf5", ("h5py",))),
}


class UnreadableFile(UsageError):
    """A file that is missing, damaged, ambiguous, of another format, or readable only by running code from it."""

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"{printable(path)} {reason}")
        self.reason = reason


def missing_extra(suffix: str) -> str:
    """The command that installs what such files need, or nothing if it is there."""
    extra, modules = _EXTRAS.get(suffix, ("", ()))
    return "" if all(map(importlib.util.find_spec, modules)) else f'pip install "whynan[{extra}]"'
