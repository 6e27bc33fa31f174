"""Scanning in worker processes, including ones that crash or hang."""

import multiprocessing
import os
import random
import signal
import sys
import threading

import numpy as np
import pytest
import torch

from whynan.commands.scan import scan


class Troubled:
    def __init__(self, trouble, length=30):
        self.trouble, self.length = trouble, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        match self.trouble.get(index):
            case "raise":
                raise OSError("truncated image")
            case "quit":
                raise SystemExit(4)
            case "exit":
                os._exit(7)
            case "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            case "hang":
                threading.Event().wait()
            case "nan":
                return np.array([np.nan])
            case "pid":
                raise OSError(os.getpid())
        return np.array([1.0])


class Augmented:
    def __len__(self):
        return 40

    def __getitem__(self, index):
        return [
            (torch.tensor(draw) - 0.3).sqrt() for draw in (torch.rand(()).item(), np.random.rand(), random.random())
        ]


def details(result):
    return {item.index: item.detail for finding in result.findings for item in finding.items}


def test_items_are_shared_among_the_workers():
    result = scan(Troubled(dict.fromkeys(range(30), "pid")), workers=3)
    pids = {int(detail.split()[1]) for detail in details(result).values()}
    assert len(pids) == 3 and os.getpid() not in pids


@pytest.mark.parametrize("workers", [0, 2])
def test_an_error_names_the_item_and_the_line(workers):
    seen = details(scan(Troubled({3: "raise", 4: "quit", 29: "nan"}), workers=workers))
    assert list(seen) == [3, 4, 29]
    assert seen[3].startswith("OSError: truncated image (test_scan_workers.py:")


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_a_dead_worker_costs_only_its_own_item():
    result = scan(Troubled({0: "exit", 2: "kill", 4: "nan", 29: "exit"}), workers=2)
    assert result.scanned == 30
    assert details(result) == {
        0: "the worker process died (exit status 7)",
        2: "the worker process died (SIGKILL)",
        4: "1 NaN of 1: the only element",
        29: "the worker process died (exit status 7)",
    }
    assert not multiprocessing.active_children()


def test_an_item_that_hangs_is_given_up():
    result = scan(Troubled({5: "hang", 7: "nan"}), workers=2, timeout=1.5)
    assert (details(result)[5], result.indices()) == ("it was still loading after 1.5 s", (5, 7))
    assert not multiprocessing.active_children()


def test_stops_when_every_item_kills_its_worker():
    result = scan(Troubled(dict.fromkeys(range(30), "exit")), workers=2)
    assert (result.scanned, result.total) == (10, 30) and "stopped after 10 items in a row" in result.unread[0]


def test_random_augmentation_depends_on_the_seed_and_not_on_the_workers():
    alone = scan(Augmented(), workers=0)
    assert len(alone.findings) == 3
    assert scan(Augmented(), workers=3) == alone
    assert scan(Augmented(), workers=0, seed=100).findings != alone.findings


def test_the_callers_random_state_is_kept():
    def draws(between):
        torch.manual_seed(5), np.random.seed(5), random.seed(5)
        between()
        return torch.rand(()).item(), np.random.rand(), random.random()

    assert draws(lambda: scan(Augmented(), workers=0)) == draws(lambda: None)


@pytest.fixture
def spawning():
    method = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("spawn", force=True)
    yield
    multiprocessing.set_start_method(method, force=True)


def test_spawned_workers_import_the_dataset_from_its_file(spawning, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "spawned_data.py").write_text(
        "class Data:\n    def __len__(self): return 4\n    def __getitem__(self, i): return 1 / (i - 2)\n"
    )
    result = scan(f"{tmp_path / 'spawned_data.py'}:Data", workers=2)
    assert (result.indices("load-error"), result.notes) == ((2,), ())


def test_a_dataset_that_cannot_be_sent_to_a_worker_is_scanned_here(spawning):
    result = scan(Troubled({1: "nan", "lock": threading.Lock()}), workers=2)
    assert result.indices() == (1,) and "one process did the scan" in result.notes[0]
