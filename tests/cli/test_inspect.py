import io
import json
import os
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
from harness import needs_torchscript
from safetensors.torch import save_file

from whynan.arrays.tensor_values import measure, non_finite_mask
from whynan.cli.main import main

NAN, INF = float("nan"), float("inf")


@pytest.fixture
def inspect(capsys):
    def run(*arguments):
        status = main(["inspect", *map(str, arguments)])
        out, err = capsys.readouterr()
        return status, out + err

    return run


def save(path, tensors):
    if path.suffix == ".npy":
        np.save(path, next(iter(tensors.values())).numpy())
    elif path.suffix == ".npz":
        np.savez_compressed(path, **{name: tensor.numpy() for name, tensor in tensors.items()})
    elif path.suffix == ".safetensors":
        save_file(tensors, path)
    else:
        torch.save(tensors, path)
    return path


def upscaled():
    images = torch.ones(4, 3, 16, 16)
    images[-1, :, -1] = images[-1, :, -4:, -1] = NAN
    return images


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


SUFFIXES = [".npy", ".npz", ".safetensors", ".pt"]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_describes_and_draws_the_bad_elements(inspect, tmp_path, suffix):
    status, text = inspect(save(tmp_path / f"out{suffix}", {"out": upscaled()}), "--batch-axis", 0)
    assert status == 1
    assert "57 NaN of 3,072: last sample only, every channel, bottom row and the foot of the right edge" in text
    assert "···············█\n      ████████████████" in text


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_finite_file_passes(inspect, tmp_path, suffix):
    status, text = inspect(save(tmp_path / f"out{suffix}", {"out": torch.arange(6.0)}))
    assert status == 0 and "no NaN or Inf in 1 tensor" in text and "finite values 0 to 5" in text


def test_only_an_unnamed_array_is_taken_for_a_batch(inspect, tmp_path):
    bare = save(tmp_path / "out.npy", {"": upscaled()})
    assert "last sample only" in inspect(bare)[1]
    assert "last sample" not in inspect(bare, "--batch-axis", "none")[1]
    assert "last index of axis 0 only" in inspect(save(tmp_path / "model.pt", {"conv.weight": upscaled()}))[1]


@pytest.mark.parametrize("is_zip", [True, False])
def test_names_the_bad_tensors_of_a_nested_checkpoint(inspect, tmp_path, is_zip):
    model = torch.nn.Linear(3, 2)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    optimizer.state[model.bias]["exp_avg_sq"][1] = INF
    checkpoint = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "loss": NAN, "run": "a", "epoch": 3}
    torch.save(checkpoint, tmp_path / "last.ckpt", _use_new_zipfile_serialization=is_zip)

    status, text = inspect(tmp_path / "last.ckpt", "--json")
    bad = {tensor["name"]: tensor["pattern"]["words"] for tensor in json.loads(text)["tensors"] if tensor["pattern"]}
    assert (status, bad) == (1, {"optimizer/state/1/exp_avg_sq": "last element only", "loss": "the only element"})
    assert inspect(tmp_path / "last.ckpt", "--key", "model/*")[0] == 0
    assert "model/weight" in inspect(tmp_path / "last.ckpt", "--all")[1]
    assert inspect(tmp_path / "last.ckpt", "--key", "nothing")[0] == 2


@pytest.mark.parametrize("suffix", [".safetensors", ".pt"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_reads_small_float_types(inspect, tmp_path, suffix, dtype):
    path = save(tmp_path / f"w{suffix}", {"w": torch.tensor([-2.0, NAN, 4.0]).to(dtype)})
    (tensor,) = json.loads(inspect(path, "--json")[1])["tensors"]
    assert (f"torch.{tensor['dtype']}", tensor["nans"], tensor["finite_range"]) == (str(dtype), 1, [-2, 4])


def test_unusual_contents_are_read_or_listed_as_unchecked(inspect, tmp_path):
    loop = []
    loop.append(loop)
    contents = {
        "sparse": torch.tensor([[0.0, NAN], [0.0, 0.0]]).to_sparse(),
        "complex": torch.tensor([1 + 1j, complex(0, INF)]).conj(),
        "parameter": torch.nn.Parameter(torch.tensor(-INF)),
        "empty": torch.zeros(0, 3),
        "flags": torch.tensor([True, False]),
        "meta": torch.empty(3, device="meta"),
        "endless": torch.zeros(1).expand(10**8, 10**8),
        "loop": loop,
    }
    found = json.loads(inspect(save(tmp_path / "odd.pt", contents), "--json")[1])
    assert [tensor["name"] for tensor in found["tensors"] if tensor["pattern"]] == ["sparse", "complex", "parameter"]
    assert [entry["name"] for entry in found["unchecked"]] == ["meta", "endless"]


def test_reads_structured_and_big_endian_arrays(inspect, tmp_path):
    np.save(tmp_path / "table.npy", np.array([(1, 2.0, "a"), (2, NAN, "b")], dtype="i4,>f8,U1"))
    status, text = inspect(tmp_path / "table.npy")
    assert status == 1 and "f1  float64 [2]" in text and "f2 has dtype <U1" in text


@pytest.mark.parametrize("shape", [(2_500_000,), (2, 1_200_000), (7, 500, 700)])
def test_large_arrays_measure_the_same_in_blocks(shape):
    values = np.random.default_rng(0).standard_normal(shape, dtype=np.float32).T
    values[values > 3] = NAN
    values[values < -3] = -INF
    finite = values[np.isfinite(values)]
    for array in (values, torch.from_numpy(values)):
        measures = measure(array)
        assert (measures.nans, measures.negative_infs) == (np.isnan(values).sum(), np.isinf(values).sum())
        assert measures.finite_range == (finite.min(), finite.max())
        assert np.array_equal(non_finite_mask(array), ~np.isfinite(values))


@pytest.mark.parametrize("suffix", [".pt", ".npy", ".npz"])
def test_never_runs_pickled_code(inspect, tmp_path, suffix):
    path, payload = tmp_path / f"trap{suffix}", MakesAFolder(tmp_path / "ran")
    {".pt": torch.save, ".npy": lambda a, p: np.save(p, a), ".npz": lambda a, p: np.savez(p, a)}[suffix](payload, path)
    status, text = inspect(path)
    assert status == 2 and ("no tensors" if suffix == ".pt" else "pickled Python objects") in text
    assert not (tmp_path / "ran").exists()


@needs_torchscript
def test_says_why_a_torch_file_is_refused(inspect, tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.jit.trace(torch.nn.Linear(1, 1), torch.ones(1)).save(str(tmp_path / "b.pt"))
    assert "is a TorchScript program" in inspect(tmp_path / "b.pt")[1]


@pytest.mark.parametrize(
    ("name", "contents", "reason"),
    [
        ("a.npy", None, "does not exist"),
        ("a.xlsx", b"1,2", "does not end in one of .npy"),
        ("a.pt", b"", "is empty"),
        ("a.npz", b"<html>", "cannot be read as .npz"),
        ("a.safetensors", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_a_bad_file_gets_a_reason(inspect, tmp_path, name, contents, reason):
    if contents is not None:
        (tmp_path / name).write_bytes(contents)
    status, text = inspect(tmp_path / name)
    assert status == 2 and reason in text


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_damaged_files_never_end_in_a_traceback(inspect, tmp_path, suffix):
    whole = save(tmp_path / f"whole{suffix}", {"a": torch.arange(12.0).reshape(3, 4)}).read_bytes()
    random = np.random.default_rng(0)
    for attempt in range(40):
        damaged, path = bytearray(whole), tmp_path / f"{attempt}{suffix}"
        damaged[random.integers(min(len(whole), 400))] = random.integers(256)
        path.write_bytes(damaged if attempt % 2 else whole[: random.integers(1, len(whole))])
        status, text = inspect(path)
        assert status in ((0, 1, 2) if attempt % 2 else (2,))
        assert status != 2 or text.count("\n") == 1


def test_names_from_the_file_are_printed_as_text_even_without_unicode(tmp_path, monkeypatch):
    path = save(tmp_path / "a.safetensors", {"\x1b[2J[bold]é\n": upscaled()})
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding="ascii"))
    assert main(["inspect", str(path)]) == 1
    sys.stdout.seek(0)
    text = sys.stdout.read()
    assert r"\x1b[2J[bold]\xe9\n  float32" in text and "...#" in text


def test_numpy_files_open_without_importing_torch(tmp_path):
    path = save(tmp_path / "a.npy", {"": upscaled()})
    code = "import sys; from whynan.cli.main import main; main(sys.argv[1:]); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code, "inspect", path], capture_output=True).returncode == 0
