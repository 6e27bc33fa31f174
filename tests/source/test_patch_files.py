"""A patch keeps a file's bytes, is one that git takes, and is written whole or not at all."""

import os
import subprocess
import sys
import textwrap
import time

import pytest

from whynan.cli.main import main
from whynan.records import Edit
from whynan.source import writing
from whynan.source.patch import Patch, PatchedFile, Refusal
from whynan.source.text import digest_of
from whynan.support.state_folder import state_folder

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


def two_files(folder):
    paths = [folder / "a.py", folder / "b.py"]
    for path in paths:
        path.write_text(SOURCE + "#" * (path.name == "b.py") * 4096)
    return {path: path.read_text() for path in paths}


def write_in_another_process(folder, before):
    code = f"""
        import os, resource, signal, subprocess, pathlib
        from whynan.source.writing import write_all
        paths = sorted(pathlib.Path.cwd().glob("*.py"))
        changes = {{path: (path.read_bytes(), path.read_bytes() + b"new" * 300) for path in paths}}
        {before}
        write_all(changes)
    """
    return subprocess.run([sys.executable, "-c", textwrap.dedent(code)], cwd=folder, capture_output=True, check=False)


def test_if_the_second_file_cannot_be_written_the_first_is_put_back(tmp_path):
    texts = two_files(tmp_path)
    done = write_in_another_process(tmp_path, "resource.setrlimit(resource.RLIMIT_FSIZE, (4500, 4500))")
    assert b"File too large" in done.stderr and b"b.py" in done.stderr
    assert {path: path.read_text() for path in tmp_path.iterdir()} == texts


@pytest.mark.parametrize("has_handed_over", [False, True])
def test_a_kill_leaves_all_of_a_patch_or_none(tmp_path, has_handed_over):
    texts = two_files(tmp_path)
    handed = "text" if has_handed_over else "text[:-5]"
    kill = f"lambda self, text: (self.stdin.write({handed}), self.stdin.flush(), os.kill(os.getpid(), 9))"
    assert write_in_another_process(tmp_path, f"subprocess.Popen.communicate = {kill}").returncode == -9
    expected = {path: text + "new" * 300 * has_handed_over for path, text in texts.items()}
    deadline = time.monotonic() + 30
    while has_handed_over and list((state_folder() / "patches").iterdir()) and time.monotonic() < deadline:
        time.sleep(0.02)
    writing.undo_unfinished()
    assert {path: path.read_text() for path in tmp_path.iterdir()} == expected


def test_a_patch_that_a_crash_of_the_machine_cut_in_half_is_undone_by_the_next_command(tmp_path, capsys):
    texts = two_files(tmp_path)
    crash = "lambda *_: (pathlib.Path('a.py').write_bytes(next(iter(changes.values()))[1]), os._exit(1))"
    write_in_another_process(tmp_path, f"import whynan.support.janitor as janitor; janitor.start_detached = {crash}")
    assert (tmp_path / "a.py").read_text().endswith("new")
    assert main(["explain"]) == 0 and "is now undone" in capsys.readouterr().err
    assert {path: path.read_text() for path in tmp_path.iterdir()} == texts


def test_a_patched_file_keeps_its_owner_and_its_other_names(tmp_path):
    (path := tmp_path / "a.py").write_text(SOURCE)
    os.link(path, tmp_path / "second name")
    if os.geteuid() == 0:
        os.chown(path, 1234, 1234)
    owner = path.stat().st_uid
    Patch(tmp_path, False).with_edits(edits_for(path)).write()
    assert (tmp_path / "second name").read_text() == PATCHED and path.stat().st_uid == owner
