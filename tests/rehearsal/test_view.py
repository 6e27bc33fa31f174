"""Under the view a program sees just what it would without one, and the real files never change."""

import abc
import contextlib
import glob
import io
import os
import pickle
import random
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from trees import fingerprint

from whynan.rehearsal.in_process import from_the_same_files, rehearsing

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs links")
NAMES = ("a", "b", "c")


def plant(root):
    for name in ("a/a/a", "a/a/b", "a/b", "b/c", "c"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"real {name}")
    (root / "b/a").symlink_to("../a/a")
    (root / "b/b").symlink_to("c")
    return root


def write(path, mode, text):
    with open(path, mode) as file:
        file.write(text)


def kind_of(entry):
    """Of a link that leads to itself, `is_dir` raises."""
    return (True,) if entry.is_symlink() and not os.path.exists(entry) else (entry.is_dir(), entry.is_file())


def entries(path):
    with os.scandir(path) as listing:
        return sorted((e.name, e.path, *kind_of(e)) for e in listing)


OPERATIONS = {
    "replace": lambda path, _, text: write(path, "w", text),
    "append": lambda path, _, text: write(path, "a", text),
    "edit": lambda path, _, text: write(path, "r+", text),
    "create": lambda path, _, text: write(path, "x", text),
    "read": lambda path, *_: Path(path).read_text(),
    "truncate": lambda path, *_: os.truncate(path, 3),
    "touch": lambda path, *_: Path(path).touch(),
    "remove": lambda path, *_: os.remove(path),
    "mkdir": lambda path, *_: os.mkdir(path),
    "makedirs": lambda path, *_: os.makedirs(path, exist_ok=True),
    "rmdir": lambda path, *_: os.rmdir(path),
    "rmtree": lambda path, *_: shutil.rmtree(path),
    "rename": lambda path, other, _: os.rename(path, other),
    "rename again": lambda path, other, _: os.replace(path, other),
    "copy": lambda path, other, _: shutil.copy2(path, other),
    "symlink": lambda path, other, _: os.symlink(os.path.basename(other), path),
    "readlink": lambda path, *_: os.readlink(path),
    "list": lambda path, *_: sorted(os.listdir(path)),
    "list bytes": lambda path, *_: sorted(os.listdir(os.fsencode(path))),
    "scan": lambda path, *_: entries(path),
    "glob": lambda *_: sorted(glob.glob("*/*")),
    "kind": lambda path, *_: (os.path.isdir(path), os.path.isfile(path), os.path.islink(path), os.access(path, 0)),
    "resolve": lambda path, *_: os.path.relpath(os.path.realpath(path)),
}


def play(seed, root):
    rng, seen = random.Random(seed), []
    with contextlib.chdir(root):
        for number in range(60):
            name = rng.choice(list(OPERATIONS))
            path, other = ("/".join(rng.choices(NAMES, k=rng.choice((1, 2, 2, 3)))) for _ in range(2))
            try:
                seen.append((name, path, other, OPERATIONS[name](path, other, f"text {number}")))
            except OSError as error:
                # Which of two reasons the kernel gives first is of no account.
                seen.append((name, path, other, "failed" if name.startswith("rename") else type(error)))
        for parent, folders, files in sorted(os.walk(".")):
            paths = [Path(parent, name) for name in sorted(files)]
            seen.append((parent, sorted(folders), [(p.name, p.is_symlink() or p.read_text()) for p in paths]))
    return seen


def test_any_sequence_of_calls_gives_what_the_real_file_system_gives(tmp_path):
    viewed = plant(tmp_path / "viewed")
    before = fingerprint(viewed)
    expected = [play(seed, plant(tmp_path / f"real-{seed}")) for seed in range(150)]
    with rehearsing():
        for seed, real in enumerate(expected):
            with from_the_same_files():
                assert play(seed, viewed) == real
    assert fingerprint(viewed) == before


def test_a_program_can_work_inside_a_folder_that_it_has_made(tmp_path, monkeypatch):
    monkeypatch.chdir(plant(tmp_path))
    before = fingerprint(tmp_path)
    with rehearsing():
        os.makedirs("outputs/today")
        os.chdir("outputs/today")
        assert Path.cwd() == tmp_path / "outputs/today"
        Path("log").write_text("written")
        assert Path("../../c").read_text() == "real c" and (tmp_path / "outputs/today/log").read_text() == "written"
    assert Path.cwd() == tmp_path and fingerprint(tmp_path) == before


def test_names_that_were_imported_earlier_are_redirected_too_and_put_back(tmp_path, monkeypatch):
    (tmp_path / "tidy.py").write_text("from os import remove\nfrom io import FileIO\n")
    monkeypatch.syspath_prepend(tmp_path)
    tidy, before = __import__("tidy"), fingerprint(plant(tmp_path))
    with rehearsing():
        tidy.remove(tmp_path / "c")
        with tidy.FileIO(tmp_path / "a/b", "w") as file:
            assert isinstance(file, io.FileIO) and file.name == tmp_path / "a/b"
        assert not (tmp_path / "c").exists() and (tmp_path / "a/b").read_text() == ""
        assert pickle.loads(pickle.dumps(os.stat)) is os.stat
    assert fingerprint(tmp_path) == before
    assert tidy.remove is os.remove and type(open) is type(len)


def test_a_class_that_is_redirected_is_still_a_class(tmp_path):
    """dill, and so `datasets`, imports `_pyio`, which registers `FileIO` with an abstract class."""
    with rehearsing():
        abc.ABCMeta("Abstract", (), {}).register(io.FileIO)

        class Derived(io.FileIO, abc.ABC):
            pass

        with io.FileIO(tmp_path / "new", "w") as file:
            assert isinstance(file, io.FileIO | int) and issubclass(Derived, io.FileIO)
    assert Derived.__bases__[0] is io.FileIO and not os.listdir(tmp_path)


def test_an_error_names_the_path_that_was_given(tmp_path):
    with rehearsing():
        (tmp_path / "new").mkdir()
        with pytest.raises(FileNotFoundError) as raised:
            (tmp_path / "new/missing").read_text()
    assert raised.value.filename == str(tmp_path / "new/missing")


def test_a_huge_file_is_renamed_linked_touched_and_replaced_without_a_copy(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    (tmp_path / "temporary").mkdir()
    (folder := tmp_path / "job/step-1").mkdir(parents=True)
    with open(folder / "weights", "wb") as file:
        file.write(b"start")
        file.truncate(50 << 30)
    before = fingerprint(tmp_path / "job")
    with rehearsing():
        best = folder.rename(folder.with_name("best"))
        (best / "weights").touch()
        os.link(best / "weights", best / "second name")
        with open(best / "second name", "rb") as file:
            assert file.read(5) == b"start"
        (best / "weights").write_text("small")
        # Listed by another program, which sees the real files.
        large = subprocess.check_output(["find", tmp_path / "temporary", "-type", "f", "-size", "+1M"])
        assert large == b""
    assert fingerprint(tmp_path / "job") == before and not os.listdir(tmp_path / "temporary")
