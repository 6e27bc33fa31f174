import io
import json
import math
import os
import random
import signal
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields, is_dataclass, replace
from pathlib import Path

import numpy as np
import pytest

from whynan import records
from whynan.errors import UsageError
from whynan.incident import archive, retention, store
from whynan.records import Birth, Reading, Report, Sample

REPORT = Report(
    step=9,
    cause="zero-division",
    detail="NaN",
    birth=Birth(file="modèle.py", line=17, module=""),
    samples=(Sample(position=0, dataset_index="7"), Sample(position=1, dataset_index=7)),
    history=(Reading(step=8, loss=math.inf, grad_norm=-math.inf),),
)

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals, links or limits")


def finished(out, report=REPORT, **extras):
    folder = store.create(out)
    store.write_report(folder, report)
    for name, data in extras.items():
        store.write_file(folder, name, data)
    store.mark_complete(folder)
    return folder


def python(code, *arguments):
    header = (
        "import sys; from pathlib import Path; from whynan.incident import store; from whynan.records import Report\n"
    )
    return subprocess.run([sys.executable, "-c", header + code, *arguments], capture_output=True, text=True)


def test_a_report_comes_back_as_it_was_written(tmp_path):
    assert store.read_report(finished(tmp_path / "out dir é")) == REPORT


def test_non_finite_numbers_are_strict_json(tmp_path):
    folder = finished(tmp_path, replace(REPORT, history=(Reading(step=np.int64(1), loss=np.float32("nan")),)))

    document = json.loads((folder / "report.json").read_bytes(), parse_constant=pytest.fail)

    assert document["history"][0] | {"step": 1, "loss": "NaN"} == document["history"][0]
    assert math.isnan(store.read_report(folder).history[0].loss)


def test_a_file_name_that_is_not_utf8_is_kept_readable(tmp_path):
    folder = finished(tmp_path, Report(birth=Birth(file="caf\udce9.py")))
    assert store.read_report(folder).birth.file == "caf\\udce9.py"


def test_unknown_fields_are_ignored_but_a_newer_format_is_refused(tmp_path):
    folder = store.create(tmp_path)
    store.write_file(folder, "report.json", b'{"format": 1, "step": 3, "novel": [], "birth": {"novel": 1}}')
    assert store.read_report(folder) == Report(step=3)

    store.write_file(folder, "report.json", b'{"format": 2, "step": "of another type"}')
    with pytest.raises(UsageError, match=r"format 2.*upgrade"):
        store.read_report(folder)


def test_an_incident_is_readable_before_it_is_complete_and_stays_complete_after(tmp_path):
    folder = store.create(tmp_path)
    store.write_report(folder, REPORT)
    assert (store.is_complete(folder), store.read_report(folder)) == (False, REPORT)

    store.mark_complete(folder)
    store.write_report(folder, replace(REPORT, occurrences=2))
    assert (store.is_complete(folder), store.read_report(folder).occurrences) == (True, 2)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:50], "truncated"),
        (lambda data: data.replace(b'"step": 9', b'"step": 8'), "edited"),
        (lambda data: data + b" " * store.MAX_REPORT_BYTES, "too large"),
    ],
)
def test_a_changed_report_is_refused(tmp_path, damage, message):
    path = finished(tmp_path) / "report.json"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(UsageError, match=message):
        store.read_report(path.parent)


@posix_only
@pytest.mark.parametrize("name", ["report.json", "manifest.json"])
def test_links_and_pipes_are_never_opened(tmp_path, name):
    folder = finished(tmp_path / "out")
    (folder / name).rename(tmp_path / name)
    for plant in (lambda: (folder / name).symlink_to(tmp_path / name), lambda: os.mkfifo(folder / name)):
        plant()
        with pytest.raises(UsageError, match="link or a special file"):
            store.read_report(folder)
        (folder / name).unlink()


@pytest.mark.parametrize("name", ["../escape", "a/b", "a\\b", "C:x", "", ".."])
def test_file_names_stay_inside_the_folder(tmp_path, name):
    folder = store.create(tmp_path)
    with pytest.raises(ValueError, match="cannot name"):
        store.write_file(folder, name, b"")
    with pytest.raises(UsageError, match="cannot name"):
        store.read_file(folder, name)


def test_git_ignores_every_incident_and_nothing_of_the_users(tmp_path):
    (tmp_path / ".whynan").mkdir()
    (tmp_path / "train.py").touch()
    for out in (tmp_path, tmp_path / ".whynan", tmp_path / "new" / "out"):
        finished(out)
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    assert subprocess.check_output(["git", "add", "-n", "."], cwd=tmp_path, text=True) == "add 'train.py'\n"


def test_an_incident_is_for_its_owner_alone(tmp_path):
    folder = finished(tmp_path)
    assert {path.stat().st_mode & 0o077 for path in (folder, *folder.iterdir())} == {0}


def test_the_folder_survives_a_change_of_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = store.create(Path("out"))
    monkeypatch.chdir(folder)
    store.write_report(folder, REPORT)
    assert store.read_report(store.locate(None, tmp_path / "out")) == REPORT


def test_jobs_sharing_a_folder_never_share_an_incident(tmp_path):
    with ThreadPoolExecutor(8) as jobs:
        folders = list(jobs.map(lambda _: store.create(tmp_path / "out"), range(60)))
    # More than are ever kept, yet none is pruned: each may still be written to.
    assert len({folder for folder in folders if folder.is_dir()}) == 60


def aged(folder):
    """As if it had been made in 2020, by a job whose starter has ended."""
    return folder.rename(folder.with_name(f"incident-2020{folder.name[13:]}"))


def test_the_oldest_incidents_are_pruned_with_a_word_and_nothing_else(tmp_path, capsys):
    renamed = finished(tmp_path).rename(tmp_path / "incident-to-keep")
    with_folder, with_file = (aged(finished(tmp_path)) for _ in range(2))
    (with_folder / "my notes").mkdir()
    (with_file / "notes.md").write_text("mine")
    store.mark_complete(with_file)
    abandoned = aged(store.create(tmp_path))
    for path in (*abandoned.iterdir(), abandoned):
        os.utime(path, (0, 0))

    folders = [aged(finished(tmp_path)) for _ in range(retention.KEEP_COUNT + 3)]

    assert set(tmp_path.iterdir()) == {renamed, with_folder, with_file, *folders[3:]}
    said = capsys.readouterr().err
    assert all(folder.name in said for folder in (abandoned, *folders[:3])) and folders[3].name not in said


def test_no_incident_of_a_sweep_that_may_still_be_running_is_pruned(tmp_path, monkeypatch):
    folders = [finished(tmp_path) for _ in range(retention.KEEP_COUNT + 3)]
    assert sorted(tmp_path.iterdir()) == folders
    # However old they are, while what started their jobs is alive.
    monkeypatch.setattr(retention, "KEEP_DAYS", 0)
    monkeypatch.setenv("SLURM_ARRAY_JOB_ID", "17")
    code = "import sys, pathlib; from whynan.incident import store as s; s.mark_complete(s.create(pathlib.Path('.')))"
    for _ in range(2):
        subprocess.run([sys.executable, "-c", code], cwd=tmp_path, start_new_session=True, check=True)
    retention.prune(tmp_path, keep_count=0, keep_bytes=0)
    assert len(os.listdir(tmp_path)) == len(folders) + 2
    monkeypatch.delenv("SLURM_ARRAY_JOB_ID")
    retention.prune(tmp_path, keep_count=0, keep_bytes=0)
    assert sorted(tmp_path.iterdir()) == (folders if max(os.getpgid(0), os.getsid(0)) > 1 else [])


def test_incidents_are_pruned_by_size(tmp_path):
    folders = [aged(finished(tmp_path, **{"tape.json": bytes(10_000)})) for _ in range(4)]
    retention.prune(tmp_path, keep_count=100, keep_bytes=25_000)
    assert sorted(tmp_path.iterdir()) == folders[2:]


@posix_only
def test_a_full_disk_raises_and_leaves_the_incident_as_it_was(tmp_path):
    folder = finished(tmp_path)
    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    code = """
import resource
resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
try:
    store.write_report(Path(sys.argv[1]), Report(detail="x" * 10_000))
except OSError:
    print("refused; torch" , "torch" in sys.modules)
"""
    assert python(code, folder).stdout == "refused; torch False\n"
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before


@posix_only
def test_a_kill_in_mid_write_leaves_the_verdict(tmp_path):
    code = """
import os, signal
folder = store.create(Path(sys.argv[1]))
store.write_report(folder, Report(step=4))
with store.writing(folder, "report.json") as scratch:
    scratch.write_bytes(b'{"format": 1, "st')
    os.kill(os.getpid(), signal.SIGKILL)
"""
    assert python(code, tmp_path).returncode == -signal.SIGKILL
    folder = store.locate(None, tmp_path)
    assert (store.is_complete(folder), store.read_report(folder).step) == (False, 4)


def test_an_unusable_out_folder_raises_oserror(tmp_path):
    (tmp_path / "out").write_text("a file")
    with pytest.raises(OSError):
        store.create(tmp_path / "out")


def test_locate_accepts_each_way_to_name_an_incident(tmp_path):
    out = tmp_path / "out"
    older, newest = finished(out), finished(out)
    store.create(out)
    archive.pack(tmp_path / "bug.zip", {"report.json": older / "report.json"})

    assert store.locate(None, out) == store.locate(out, tmp_path) == newest
    assert store.locate(older, out) == store.locate(older / "report.json", out) == older
    unpacked = store.locate(tmp_path / "bug.zip", out)
    assert (store.is_complete(unpacked), store.read_report(unpacked)) == (True, REPORT)
    for path in (None, tmp_path / "absent", tmp_path, older / "manifest.json"):
        with pytest.raises(UsageError, match=r"no incident|not a whynan archive"):
            store.locate(path, tmp_path / "absent")


def zipped(members, compression=zipfile.ZIP_DEFLATED):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", compression) as packed:
        for name, content in members.items():
            packed.writestr(name, content)
    return data.getvalue()


def test_an_archive_chooses_no_paths_and_brings_no_command(tmp_path):
    members = ["x/report.json", "../../tape.json", "../escape.py", str(tmp_path / "absolute"), "x/rerun.json"]
    (tmp_path / "bug.zip").write_bytes(zipped(dict.fromkeys(members, b"{}")))
    folder = tmp_path / "a" / "b"
    folder.mkdir(parents=True)

    archive.unpack(tmp_path / "bug.zip", folder)

    made = {path for path in tmp_path.rglob("*") if path.is_file()}
    assert made == {tmp_path / "bug.zip", folder / "report.json", folder / "tape.json"}


def declaring_3_gib(data):
    size_field = data.index(b"PK\x01\x02") + 24
    return data[:size_field] + (3 * 2**30).to_bytes(4, "little") + data[size_field + 4 :]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (zipped({"a/report.json": b"", "b/report.json": b""}), "more than one"),
        (zipped({"notes.txt": b""}), "holds no report.json"),
        (zipped({str(number): b"" for number in range(101)}), "101 files"),
        (zipped({"report.json": b"{}"}, zipfile.ZIP_BZIP2), "compression"),
        (zipped({"report.json": b"{}"})[:-30], "damaged"),
        (declaring_3_gib(zipped({"report.json": b"{}"})), "unpacks to 3 GiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_archive_is_refused(tmp_path, data, message):
    (tmp_path / "bug.zip").write_bytes(data)
    with pytest.raises(UsageError, match=message):
        store.locate(tmp_path / "bug.zip", tmp_path)


def mutated(data, chance):
    at = chance.randrange(len(data))
    insert = chance.choice([b"", b"[" * 5000, b"1e999", b"null", b'"\\ud800"', b"9" * 5000, chance.randbytes(1)])
    if chance.random() < 0.5:
        return data[:at] + chance.randbytes(1) + data[at + 1 :]
    return data[:at] + insert + data[at + chance.choice([0, 1, 4, len(data)]) :]


@pytest.mark.parametrize("name", ["report.json", "manifest.json", "bug.zip"])
def test_fuzzed_files_are_read_or_refused(tmp_path, name):
    chance = random.Random(0)
    folder = finished(tmp_path / "out")
    archive.pack(folder / "bug.zip", {"report.json": folder / "report.json"})
    if name == "report.json":
        (folder / "manifest.json").unlink()
    original = (folder / name).read_bytes()
    outcomes = set()
    for _ in range(500):
        (folder / name).write_bytes(mutated(original, chance))
        try:
            outcomes.add(type(store.read_report(store.locate(folder / name if name == "bug.zip" else folder, folder))))
        except UsageError as error:
            assert str(error).isprintable()
            outcomes.add(UsageError)
    assert outcomes == {Report, UsageError}


def test_the_manual_names_every_field_of_a_report():
    manual = (Path(__file__).parents[2] / "docs" / "incident-format.md").read_text(encoding="utf-8")
    kinds = [kind for kind in vars(records).values() if is_dataclass(kind)]
    assert [field.name for kind in kinds for field in fields(kind) if f"`{field.name}`" not in manual] == []
