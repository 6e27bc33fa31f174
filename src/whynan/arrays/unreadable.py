"""Why a file could not be read, which optional package a kind of file needs, and which kinds hold no data."""

from __future__ import annotations

import importlib.util
import re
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
# Prose, code, settings, logs and vocabularies. A file of any other kind may hold numbers.
_DOCUMENT_ENDINGS = (
    *(".txt", ".md", ".rst", ".pdf", ".doc", ".docx", ".html", ".tex", ".bib", ".cff", ".svg", ".names"),
    *(".py", ".pyc", ".ipynb", ".sh", ".bat", ".r", ".m", ".js", ".css", ".jinja", ".patch", ".diff"),
    *(".json", ".jsonl", ".yaml", ".yml", ".toml", ".xml", ".ini", ".cfg", ".conf"),
    *(".log", ".out", ".err", ".lock", ".md5", ".sha1", ".sha256", ".dvc", "thumbs.db"),
    *(".vocab", ".bpe", ".spm", ".tiktoken", "tokenizer.model", "piece.model", ".bpe.model", "spm.model"),
)


class UnreadableFile(UsageError):
    """A file that is missing, damaged, ambiguous, of another format, or readable only by running code from it."""

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"{printable(path)} {reason}")
        self.reason = reason


def missing_extra(suffix: str) -> str:
    """The command that installs what such files need, or nothing if it is there."""
    extra, modules = _EXTRAS.get(suffix, ("", ()))
    return "" if all(map(importlib.util.find_spec, modules)) else f'pip install "whynan[{extra}]"'


def is_document(name: str) -> bool:
    return name.lower().endswith(_DOCUMENT_ENDINGS) or ".tfevents." in name


def cause_of(error: Exception) -> str:
    """The first sentence of a parser's error. The point in NumPy's "149. GiB" ends none."""
    words = str(error).strip().removeprefix("Error tokenizing data. C error: ")
    return printable(re.split(r"\n|\. (?![KMGTPE]iB)", words)[0] or type(error).__name__)
