"""A patch keeps a file's bytes, is one that git takes, and is written whole or not at all."""

import os
import subprocess

import pytest

from whynan.patch.files import Patch, PatchedFile, Refusal
from whynan.patch.text import digest_of
from whynan.records import Edit

SOURCE = "# größe\nif True:\n\tmaß = 1 / x\n\x0c\nlast = 2\n"
PATCHED = "# größe\nif True:\n\tmaß = 1 / (x + 1)\n\x0c\nlast = 2\nadded = 3\n"
SAVED_AS = {
    "plain": lambda text: text.encode(),
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "latin-1": lambda text: text.replace("# größe", "# coding: latin-1").encode("latin-1"),
    "no last line end": lambda text: text.replace("\n", "\r\n").rstrip().encode(),
    "mixed line ends": lambda text: text.replace("\n", "\r\n", 1).encode(),
}


def edits_for(path, name=None):
    common = {"file": name or path.name, "digest": digest_of(PatchedFile.read(path).text)}
    return [
        Edit(line=3, column=11, old="x", new="(x + 1)", **common),
        Edit(line=6, old="", new="added = 3\n", **common),
    ]


@pytest.mark.parametrize("form", SAVED_AS)
def test_writing_and_git_apply_both_change_only_the_edited_bytes(form, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path, saved = tmp_path / "my train.py", SAVED_AS[form]
    path.write_bytes(saved(SOURCE))
    path.chmod(0o750)
    patch = Patch(tmp_path, False).with_edits(edits_for(path))
    subprocess.run(["git", "apply"], input=patch.diff(), check=True, capture_output=True)
    assert path.read_bytes() == saved(PATCHED)
    path.write_bytes(saved(SOURCE))
    path.chmod(0o750)
    patch.write()
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (saved(PATCHED), 0o750)
    assert os.listdir(tmp_path) == [path.name]


def test_a_file_that_changed_anywhere_is_refused(tmp_path):
    (path := tmp_path / "a.py").write_text(SOURCE)
    edits = edits_for(path)
    patch = Patch(tmp_path, False).with_edits(edits)
    path.write_text(SOURCE.replace("last = 2", "last = 5"))
    with pytest.raises(Refusal, match="has changed since the incident"):
        Patch(tmp_path, False).with_edits(edits)
    with pytest.raises(Refusal, match="has changed meanwhile"):
        patch.write()
    assert "last = 5" in path.read_text()


def test_a_link_stays_a_link_and_never_leads_into_a_library_or_out_of_a_strangers_folder(tmp_path):
    for folder in ("job", "site-packages", "elsewhere"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "a.py").write_text(SOURCE)
    job = tmp_path / "job"
    (job / "library.py").symlink_to("../site-packages/a.py")
    (job / "outside.py").symlink_to("../elsewhere/a.py")
    with pytest.raises(Refusal, match="installed library"):
        Patch(job, True).with_edits(edits_for(job / "library.py"))
    with pytest.raises(Refusal, match="lies outside"):
        Patch(job, False).with_edits(edits_for(job / "outside.py"))
    Patch(job, True).with_edits(edits_for(job / "outside.py")).write()
    assert (job / "outside.py").is_symlink() and (tmp_path / "elsewhere/a.py").read_text() == PATCHED


def test_if_the_second_file_cannot_be_written_the_first_is_put_back(tmp_path, monkeypatch):
    paths = [tmp_path / "a.py", tmp_path / "b.py"]
    for path in paths:
        path.write_text(SOURCE)
    patch, replace = Patch(tmp_path, False).with_edits([*edits_for(paths[0]), *edits_for(paths[1])]), os.replace

    def full_disk(source, target):
        if target.name == "b.py":
            raise OSError(28, "No space left on device")
        replace(source, target)

    monkeypatch.setattr(os, "replace", full_disk)
    with pytest.raises(Refusal, match="No space left"):
        patch.write()
    assert {path: path.read_text() for path in tmp_path.iterdir()} == dict.fromkeys(paths, SOURCE)
