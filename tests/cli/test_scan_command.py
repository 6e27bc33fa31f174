"""`whynan scan` on modules, scripts and folders."""

import json
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from whynan.cli.main import main

SCRIPT = """
import argparse
import torch
from torch.utils.data import DataLoader, TensorDataset

argparse.ArgumentParser().parse_args()
print("loading")
inputs = torch.linspace(1, 2, 48).reshape(12, 4)
clean = TensorDataset(inputs.clone())
inputs[2:9, 0] = float("nan")
dataset = TensorDataset(inputs)
loader = DataLoader(dataset, batch_size=4, shuffle=True)

def make():
    return dataset

if __name__ == "__main__":
    raise SystemExit("trained")
"""


@pytest.fixture
def scan(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "scanned_script.py").write_text(SCRIPT)

    def run(*arguments):
        return main(["scan", *map(str, arguments)]), *capsys.readouterr()

    yield run
    sys.modules.pop("scanned_script", None)


def found(out):
    return {(f["kind"], f["field"]): [item["index"] for item in f["items"]] for f in json.loads(out)["findings"]}


@pytest.mark.parametrize("source", ["scanned_script:dataset", "scanned_script.py:loader", "./scanned_script.py:make"])
def test_json_is_alone_on_standard_output(scan, source):
    status, out, err = scan(source, "--json")
    assert (status, found(out)) == (1, {("non-finite", "item[0]"): list(range(2, 9))})
    assert "loading" in err and "scanned 12 of 12 items" in err


def test_the_report(scan):
    assert scan("scanned_script:dataset", "--limit", 8)[1].splitlines() == [
        "scanned_script:dataset: 1 finding in the first 8 of 12 items",
        "",
        "non-finite  item[0]: 6 of 8 items with NaN or Inf",
        *(f"  {index}  1 NaN of 4: first element only" for index in range(2, 7)),
        "  and 1 more",
    ]
    assert "  8  1 NaN" in scan("scanned_script:dataset", "--all")[1]
    status, out, err = scan("scanned_script:clean", "--no-progress")
    assert (status, out) == (0, "scanned_script:clean: no findings in 12 items\n") and "scanned 12" not in err


def test_a_terminal_gets_a_bar(scan, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert "12/12" in scan("scanned_script:clean")[2]


def test_a_script_named_like_a_loaded_module_does_not_displace_it(scan, tmp_path):
    (tmp_path / "json.py").write_text("data = [1.0, float('inf')]")
    assert found(scan("json.py:data", "--json")[1]) == {("non-finite", "item"): [1]}
    assert sys.modules["json"] is json


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("broken.py", "failed with ZeroDivisionError: division by zero (broken.py:2) before it built a DataLoader"),
        ("scanned_script.py:missing", "has no attribute missing"),
        ("scanned_script:argparse", "is of type module"),
        ("absent.py:data", "absent.py does not exist"),
        ("absent:data", "No module named 'absent'"),
        ("broken.py:data", "ZeroDivisionError: division by zero (broken.py:2)"),
        ("absent", "absent does not exist"),
        (".", "holds no file that can be scanned. 2 files left out: 2 .py"),
    ],
)
def test_a_bad_source_is_a_usage_error(scan, tmp_path, source, reason):
    (tmp_path / "broken.py").write_text("\n1 / 0\n")
    status, out, err = scan(source)
    assert (status, out) == (2, "") and reason in err


@pytest.mark.parametrize("suffix", [".npz", ".pt", ".safetensors"])
def test_a_folder_is_listed_by_file(scan, tmp_path, suffix):
    torch.manual_seed(0)
    for index in range(10):
        item = {"image": torch.rand(3, 8, 8 - (index == 6)), "mask": torch.eye(8) * (index != 4)}
        path = tmp_path / f"{index:02}{suffix}"
        if suffix == ".npz":
            np.savez(path, **{name: tensor.numpy() for name, tensor in item.items()})
        else:
            (torch.save if suffix == ".pt" else save_file)(item, path)
    path.write_bytes(path.read_bytes()[:100])
    assert found(scan(tmp_path, "--json")[1]) == {
        ("load-error", f"*{suffix}"): [f"09{suffix}"],
        ("empty", f'*{suffix}["mask"]'): [f"04{suffix}"],
        ("odd-shape", f'*{suffix}["image"]'): [f"06{suffix}"],
    }


@pytest.mark.parametrize("name", ["last.pt", "last.ckpt", "last.bin"])
def test_any_tensor_file_can_be_named(scan, tmp_path, name):
    torch.save(torch.tensor([1.0, torch.nan]), tmp_path / name)
    assert found(scan(name, "--json", "--workers", 0)[1]) == {("non-finite", name): [name]}


def test_only_files_with_like_names_are_compared(scan, tmp_path):
    random = np.random.default_rng(0)
    np.save(tmp_path / "mean.npy", random.random(3))
    for index in range(20):
        folder = tmp_path / f"case_{index}"
        folder.mkdir()
        np.save(folder / "image.npy", random.random((3, 8, 8)) * (255 if index == 11 else 1))
        if index < 4:
            np.save(folder / "depth.npy", random.random((8, 8)) * 1000)
    assert found(scan(tmp_path, "--json")[1]) == {("scale-outlier", "case_*/image.npy"): ["case_11/image.npy"]}


@pytest.mark.skipif(sys.platform == "win32", reason="needs links, and control characters in file names")
def test_links_are_followed_once_and_names_are_printed_as_text(scan, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "store").mkdir()
    (tmp_path / "data" / "linked").symlink_to(tmp_path / "store")
    (tmp_path / "store" / "back").symlink_to(tmp_path / "data")
    np.savez(tmp_path / "store" / "\x1b[2J.npz", **{"[bold]\a": np.array([np.nan])})
    out = scan("data")[1]
    assert "1 finding in 1 item" in out and r"linked/\x1b[2J.npz" in out and r"[bold]\x07" in out
    assert "\x1b" not in out and "\a" not in out
