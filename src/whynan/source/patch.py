"""A patch to the user's files: the new text of each, its diff, and writing all of it or nothing."""

from __future__ import annotations

import difflib
import io
import os
import tokenize
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from whynan.errors import UsageError
from whynan.records import ArgumentEdit, Edit, Fix
from whynan.source.text import Misfit, digest_of, edited, lines_of
from whynan.source.writing import write_all
from whynan.support.excerpts import printable
from whynan.support.sites import IS_USER_FILE


class Refusal(UsageError):
    """A file that must not, or cannot, be patched."""


@dataclass(frozen=True)
class PatchedFile:
    """A source file as it lies on disk, and the text that it is to have."""

    stored: bytes
    encoding: str
    text: str

    @staticmethod
    def read(path: Path) -> PatchedFile:
        stored = path.read_bytes()
        encoding, _ = tokenize.detect_encoding(iter(stored.splitlines(keepends=True)).__next__)
        return PatchedFile(stored, encoding, "".join(map(_with_line_feed, lines_of(stored.decode(encoding)))))

    def encoded(self) -> bytes:
        """Untouched lines keep their bytes, and a new line ends as the one above it does."""
        old, new = lines_of(self.stored.decode(self.encoding)), lines_of(self.text)
        result: list[str] = []
        matcher = difflib.SequenceMatcher(None, list(map(_with_line_feed, old)), new, autojunk=False)
        for kind, start, end, new_start, new_end in matcher.get_opcodes():
            ending = _ending_of(old[max(start - 1, 0)]) or _ending_of(old[0]) or "\n"
            result += old[start:end] if kind == "equal" else [line[:-1] + ending for line in new[new_start:new_end]]
        if not _ending_of(old[-1]):
            result = [line if _ending_of(line) else line + (_ending_of(old[0]) or "\n") for line in result]
            result[-1] = result[-1].rstrip("\r\n")
        return "".join(result).encode(self.encoding)


@dataclass(frozen=True)
class Patch:
    """Changes to any number of files and flags. An edit's path counts from `folder`, where the run began."""

    folder: Path
    # Whether edits may reach outside the folder, which those of a stranger's incident may not.
    is_trusted: bool
    files: Mapping[Path, PatchedFile] = field(default_factory=dict)
    arguments: tuple[ArgumentEdit, ...] = ()

    def with_fix(self, fix: Fix) -> Patch:
        return replace(self.with_edits(fix.edits), arguments=self.arguments + fix.arguments)

    def command_for(self, command: Sequence[str]) -> list[str] | None:
        """None if a flag to change is not among its words, as when a shell script gives it."""
        words = list(command)
        for edit in self.arguments:
            starts = [at for at in range(1, len(words) + 1) if tuple(words[at : at + len(edit.old)]) == edit.old]
            if not starts:
                return None
            words[starts[-1] : starts[-1] + len(edit.old)] = edit.new
        return words

    def with_edits(self, edits: Iterable[Edit]) -> Patch:
        """The edits have to be made for the text as this patch leaves it."""
        files, by_name = dict(self.files), dict[str, list[Edit]]()
        for edit in edits:
            by_name.setdefault(edit.file, []).append(edit)
        for name, own in by_name.items():
            try:
                path = self._resolve(name)
                file = files.get(path) or PatchedFile.read(path)
                if any(edit.digest != digest_of(file.text) for edit in own):
                    raise Misfit(name)
                files[path] = replace(file, text=edited(file.text, own))
                files[path].encoded()
            except OSError as error:
                raise Refusal(f"cannot read {printable(self.folder / name)}: {error.strerror}") from None
            except (ValueError, SyntaxError):
                advice = "Run the job under whynan again."
                raise Refusal(f"{printable(name)} has changed since the incident. {advice}") from None
        return replace(self, files=files)

    def _resolve(self, name: str) -> Path:
        path = (self.folder / name).resolve()
        if not IS_USER_FILE[str(path)]:
            raise Refusal(f"{printable(path)} belongs to an installed library, which whynan never edits")
        if not (self.is_trusted or path.is_relative_to(self.folder.resolve())):
            raise Refusal(f"{printable(path)} lies outside {self.folder}. To patch it all the same, add --trust")
        return path

    def base(self, here: Path | None = None) -> Path:
        """The folder that the diff's paths count from: `here`, or the current one, if it holds every file."""
        here = here or Path.cwd()
        is_below = all(path.is_relative_to(here) for path in self.files)
        return here if is_below else Path(os.path.commonpath([path.parent for path in self.files]))

    def diff(self, here: Path | None = None) -> bytes:
        """In each file's own encoding and line ends, since `git apply` compares bytes."""
        base = self.base(here)
        return b"".join(line for path, file in sorted(self.files.items()) for line in _diff(path, file, base))

    def write(self) -> None:
        try:
            for path, file in self.files.items():
                if path.read_bytes() != file.stored:
                    raise Refusal(f"{path} has changed meanwhile, so nothing was written")
                if not os.access(path, os.W_OK):
                    raise Refusal(f"{path} is read-only, so nothing was written")
            write_all({path: (file.stored, file.encoded()) for path, file in self.files.items()})
        except OSError as error:
            raise Refusal(f"cannot write {error.filename}: {error.strerror}. Nothing was changed.") from None


def _diff(path: Path, file: PatchedFile, base: Path) -> Iterator[bytes]:
    name = os.fsencode(path.relative_to(base).as_posix())
    # A tab tells git where a name with spaces ends.
    name += b"\t" if b" " in name else b""
    old, new = io.BytesIO(file.stored).readlines(), io.BytesIO(file.encoded()).readlines()
    for line in difflib.diff_bytes(difflib.unified_diff, old, new, b"a/" + name, b"b/" + name):
        yield line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n"


def _ending_of(line: str) -> str:
    return line[len(line.rstrip("\r\n")) :]


def _with_line_feed(line: str) -> str:
    return line.rstrip("\r\n") + "\n"
