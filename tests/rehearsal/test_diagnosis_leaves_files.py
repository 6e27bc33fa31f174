"""The replays and searches of a diagnosis add nothing to what the script wrote, and lose nothing of it."""

import contextlib
import csv
import gc
import gzip
import os
import runpy
import sqlite3
import subprocess
import threading
import weakref
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from harness import diagnose
from trees import fingerprint

import whynan
from whynan.rehearsal import fence
from whynan.rehearsal.in_process import rehearsing

WRITERS = runpy.run_path(str(Path(__file__).with_name("projects") / "writers.py"))["WRITERS"]
CALLS = 3


class Writing(torch.nn.Linear):
    def __init__(self, write):
        super().__init__(2, 1)
        self.write = write

    def forward(self, x):
        self.write(x)
        return super().forward(x / x.norm(dim=1, keepdim=True))


def train(write):
    """The third call of the model fails."""
    torch.manual_seed(0)
    data = torch.randn(12, 2)
    data[5] = 0
    model = Writing(write)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for x in torch.utils.data.DataLoader(data, 2):
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()


def diagnosed(write):
    report = diagnose(lambda: train(write), fix_seconds=30)
    assert report.cause == "zero-division" and any(fix.verified for fix in report.fixes) and not report.unseen


@pytest.mark.parametrize("name", WRITERS)
def test_a_native_writer_reads_back_what_it_wrote_and_changes_nothing(name, tmp_path):
    assert WRITERS[name](str(tmp_path), 1) == 1
    before = fingerprint(tmp_path)
    with rehearsing():
        assert WRITERS[name](str(tmp_path), 7) == 7
    assert fingerprint(tmp_path) == before


def test_the_search_for_open_files_keeps_none_of_the_scripts_tensors_alive():
    activations = torch.zeros(3)
    alive = weakref.ref(activations)
    gc.disable()
    try:
        with rehearsing():
            del activations
            assert alive() is None
    finally:
        gc.enable()


def test_files_that_were_open_before_get_only_the_runs_own_writes(tmp_path):
    with contextlib.ExitStack() as opened:
        text, table = (opened.enter_context(open(tmp_path / name, "w")) for name in ("log.txt", "table.csv"))
        raw, packed = opened.enter_context(open(tmp_path / "raw", "wb")), gzip.open(tmp_path / "log.gz", "wt")  # noqa: SIM115
        archive, features = zipfile.ZipFile(tmp_path / "all.zip", "w"), h5py.File(tmp_path / "features.h5", "w")
        database, bank = sqlite3.connect(tmp_path / "scores.db"), np.memmap(tmp_path / "bank", "i8", "w+", shape=1)
        for handle in (packed, archive, features, database):
            opened.callback(handle.close)
        rows, growing = csv.writer(table), features.create_dataset("x", (0,), maxshape=(None,))
        database.execute("create table scores (x)")

        def write(x):
            print("line", file=text, flush=True)
            rows.writerow([1, 2])
            np.zeros(1, "u1").tofile(raw)
            packed.write("line\n")
            archive.writestr(os.urandom(4).hex(), "member")
            growing.resize((len(growing) + 1,))
            features.create_dataset(os.urandom(4).hex(), data=[1]).attrs["note"] = 1
            with database:
                database.execute("insert into scores values (1)")
            bank[0] += 1

        diagnosed(write)
        write(None)
        assert len(growing) == len(features) - 1 == bank[0] == CALLS + 1
    assert (tmp_path / "log.txt").read_text() == gzip.decompress((tmp_path / "log.gz").read_bytes()).decode()
    assert (tmp_path / "log.txt").read_text() == "line\n" * (CALLS + 1)
    assert (tmp_path / "table.csv").read_text() == "1,2\n" * (CALLS + 1)
    assert (tmp_path / "raw").stat().st_size == CALLS + 1
    with (
        zipfile.ZipFile(tmp_path / "all.zip") as archive,
        contextlib.closing(sqlite3.connect(tmp_path / "scores.db")) as db,
    ):
        assert archive.testzip() is None
        assert len(archive.namelist()) == db.execute("select count(*) from scores").fetchone()[0] == CALLS + 1


def test_a_write_that_the_model_hands_to_a_thread_a_pool_or_a_shell_is_not_repeated(tmp_path):
    def append(name):
        with open(tmp_path / name, "a") as file:
            file.write("x")

    def write(x):
        thread = threading.Thread(target=append, args=("thread",))
        thread.start()
        thread.join()
        pool.submit(append, "pool").result()
        if fence.is_available():
            subprocess.run(f"printf x >> {tmp_path}/shell", shell=True, stderr=subprocess.DEVNULL, check=False)

    with ThreadPoolExecutor(1) as pool:
        diagnosed(write)
    assert {path.read_text() for path in tmp_path.iterdir()} == {"x" * CALLS}


def test_another_threads_writes_during_a_diagnosis_are_real(tmp_path):
    asked, answered = threading.Event(), threading.Event()

    def log_once():
        asked.wait()
        (tmp_path / "new").write_text("real")
        log.write("real")
        answered.set()

    with open(tmp_path / "log", "w") as log:
        threading.Thread(target=log_once).start()
        with rehearsing():
            log.write("dropped")
            asked.set()
            answered.wait()
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"new": "real", "log": "real"}


def test_tensorboard_gets_no_point_from_a_replay(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(tmp_path) as board:
        diagnosed(lambda x: board.add_scalar("calls", 1))
    assert len(EventAccumulator(str(tmp_path)).Reload().Scalars("calls")) == CALLS


def test_a_scan_from_python_does_not_let_an_imported_script_save(tmp_path):
    (tmp_path / "unguarded.py").write_text(
        f"import torch\nrows = torch.ones(4, 2)\ntorch.save(rows, {str(tmp_path / 'best.pt')!r})\n"
    )
    (tmp_path / "best.pt").write_text("the only copy")
    before = fingerprint(tmp_path)
    assert whynan.scan(f"{tmp_path / 'unguarded.py'}:rows", workers=0).scanned == 4
    assert fingerprint(tmp_path) == before
