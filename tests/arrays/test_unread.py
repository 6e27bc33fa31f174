"""`inspect` and `scan` read all that a file, a folder or an item holds, or else they do not call it clean."""

import argparse
import array
import datetime
import io
import logging
import os
import pickle
import sys
import wave
import zipfile
from collections import deque
from decimal import Decimal
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from torch.utils.data import DataLoader, TensorDataset

from whynan.commands.inspect import inspect_file
from whynan.commands.scan import scan
from whynan.errors import UsageError

NAN, INF = float("nan"), float("inf")
GOOD, BAD = np.array([1.0, 2.0]), np.array([1.0, NAN])


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def check(source, **options):
    return scan(source, workers=0, progress=False, **options)


def inspect(path, key=None):
    return inspect_file(Path(path), key, "auto", everything=False, ascii_only=True)


def bad_and_unread(path, key=None):
    printout = inspect(path, key)
    bad = [tensor["name"] for tensor in printout.document["tensors"] if tensor["pattern"]]
    assert printout.is_ok == (not bad and not printout.document["unread"]) == ("no NaN or Inf" in printout.lines[0])
    return bad, printout.document["unread"]


def test_nan_is_found_in_any_frame_of_a_stack():
    first, last = Image.new("F", (8, 8), 0.5), Image.new("F", (8, 8), NAN)
    first.save("stack.tif", save_all=True, append_images=[first, last])
    (stack,) = inspect("stack.tif").document["tensors"]
    assert (stack["shape"], stack["nans"]) == ((3, 8, 8), 64)
    first.save("pyramid.tif", save_all=True, append_images=[Image.new("F", (4, 4), NAN)])
    assert bad_and_unread("pyramid.tif") == (["frame 1"], [])


@pytest.mark.parametrize("name", ["film.gif", "film.webp", "film.png"])
def test_every_frame_of_an_animation_is_measured(name):
    first, last = (Image.new("RGB", (8, 8), (level,) * 3) for level in (10, 200))
    first.save(name, save_all=True, append_images=[last], lossless=True)
    (film,) = inspect(name).document["tensors"]
    assert (film["shape"][:3], film["finite_range"][0]) == ((2, 8, 8), 10) and film["finite_range"][1] >= 200


def test_hdf5_links_are_followed_once_and_broken_ones_are_unread():
    with h5py.File("other.h5", "w") as file:
        file.update({"group/x": BAD, "group/back": h5py.ExternalLink("main.h5", "/")})
    with h5py.File("main.h5", "w") as file:
        file.update({"own": BAD, "alias": h5py.SoftLink("/own"), "far": h5py.ExternalLink("other.h5", "/group")})
        file.update({"dangling": h5py.SoftLink("/none"), "gone": h5py.ExternalLink("gone.h5", "/x")})
        file["circle"] = h5py.SoftLink("/circle")
    bad, unread = bad_and_unread("main.h5")
    assert (bad, sorted(unread)) == (["own", "far/x"], ["circle", "dangling", "gone"])
    assert bad_and_unread("main.h5", key="own") == (["own"], [])


def test_hdf5_records_ragged_rows_and_attributes():
    with h5py.File("data.h5", "w") as file:
        file["records"] = np.array([(1, NAN, b"a")], dtype=[("id", "i4"), ("x", "f4"), ("name", "S1")])
        ragged = file.create_dataset("ragged", (2,), h5py.vlen_dtype("f8"))
        ragged[0], ragged[1] = [1.0], BAD
        ragged.attrs.update({"std": NAN, "_FillValue": NAN, "made": 1.7e9, "by": "me"})
        file.update({"names": ["a", "b"], "pointers": np.array([ragged.ref], h5py.ref_dtype), "blob": np.void(b"12")})
        layout = h5py.VirtualLayout((2,), "f8")
        layout[:] = h5py.VirtualSource("gone.h5", "x", (2,))
        file.create_virtual_dataset("virtual", layout)
        filtered = file.create_dataset("filtered", (2,), "f8", compression=32999, allow_unknown_filter=True)
        filtered.id.write_direct_chunk((0,), BAD.tobytes())
    assert bad_and_unread("data.h5") == (["ragged@std", "ragged/1", "records/x"], ["blob", "filtered", "virtual"])


def test_what_an_npz_holds_besides_plain_arrays():
    np.savez("data.npz", good=GOOD, names=np.array(["a"]), ragged=np.array([BAD, None], object))
    with zipfile.ZipFile("data.npz", "a") as archive:
        archive.writestr("README.txt", "words")
        archive.writestr("raw.bin", BAD.tobytes())
    assert bad_and_unread("data.npz") == ([], ["ragged", "raw.bin"])
    assert bad_and_unread("data.npz", key="good") == ([], [])
    assert len(check("data.npz").unread) == 2


def test_a_size_that_cannot_be_allocated_is_quoted_whole():
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f8", "fortran_order": False, "shape": (149 << 47,)})
    with zipfile.ZipFile("huge.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
    with pytest.raises(UsageError, match=r"Unable to allocate 149\. PiB for an array"):
        inspect("huge.npz")


def test_a_second_array_in_an_npy_is_unread():
    with open("two.npy", "wb") as file:
        np.save(file, GOOD)
        np.save(file, BAD)
    assert bad_and_unread("two.npy") == ([], ["the rest"])


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (torch.empty(2, device="meta"), ([], ["x"])),
        (torch.empty(2, dtype=torch.bits8), ([], ["x"])),
        (np.zeros(2, "f4,f4"), ([], ["x"])),
        (np.array([BAD, None], object), (["x/0"], [])),
        (np.random.default_rng(0), ([], [])),
        ([torch.float16, torch.optim.Adam, np.array(["a"]), datetime.datetime(2026, 1, 2), np.dtype("f4")], ([], [])),
    ],
    ids=["meta", "bits", "records", "objects", "generator", "no numbers"],
)
def test_what_a_checkpoint_holds_besides_plain_tensors(value, expected):
    torch.save({"w": torch.ones(2), "x": value}, "last.pt")
    assert bad_and_unread("last.pt") == expected


def test_endless_nesting_is_unread():
    torch.save([torch.ones(2), "here"], "flat.pt")
    depth = 200_000
    with zipfile.ZipFile("flat.pt") as flat, zipfile.ZipFile("deep.pt", "w") as deep:
        for name in flat.namelist():
            nested = pickle.EMPTY_LIST * depth + pickle.APPEND * (depth - 1)
            deep.writestr(name, flat.read(name).replace(b"X\x04\x00\x00\x00here", nested))
    assert bad_and_unread("deep.pt") == ([], ["1" + "/0" * 100])


def test_inf_passes_only_as_a_limit_or_a_best_score():
    settings = {"best_loss": INF, "max_norm": INF, "args": argparse.Namespace(p=INF)}
    faults = {"loss": INF, "best": NAN, "max": INF, "max_grads": [1.0, 2.0, INF], "best_w": torch.tensor(INF)}
    torch.save(settings | faults, "last.pt")
    assert bad_and_unread("last.pt") == (list(faults), [])
    assert [entry["name"] for entry in inspect("last.pt").document["unchecked"]] == ["best_loss", "max_norm", "args/p"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("weights", ["model.safetensors", "adapter_model.safetensors"])
def test_every_file_of_a_trainers_checkpoint_is_read(weights):
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=16))
    model = peft.get_peft_model(model, peft.LoraConfig(r=2)) if "adapter" in weights else model
    data = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}] * 2
    plateau = {"lr_scheduler_type": "reduce_lr_on_plateau", "eval_strategy": "steps", "eval_steps": 5}
    settings = transformers.TrainingArguments("out", max_steps=1, report_to=[], use_cpu=True, **plateau)
    transformers.Trainer(model, settings, train_dataset=data, eval_dataset=data).train()
    folder = Path("out/checkpoint-1")
    assert bad_and_unread(folder) == ([], [])
    files = {tensor["name"].partition("/")[0] for tensor in inspect(folder).document["tensors"]}
    assert files == {weights, "optimizer.pt", "rng_state.pth"}

    state = torch.load(folder / "optimizer.pt")
    state["state"][0]["exp_avg"][0] = NAN
    torch.save(state, folder / "optimizer.pt")
    assert bad_and_unread(folder) == (["optimizer.pt/state/0/exp_avg"], [])
    assert bad_and_unread(folder, key="*transformer.h*") == bad_and_unread(folder, key=f"{weights}/*") == ([], [])
    (folder / "optimizer.pt").write_bytes(b"cut short")
    assert bad_and_unread(folder) == ([], ["optimizer.pt"])


@pytest.mark.filterwarnings("ignore")
def test_a_healthy_lightning_checkpoint_passes():
    lightning = pytest.importorskip("lightning")

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 1)

        def training_step(self, batch):
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", logger=False, enable_progress_bar=False)
    trainer.fit(Model(), DataLoader(torch.rand(2, 2)))
    assert bad_and_unread(trainer.checkpoint_callback.best_model_path) == bad_and_unread("checkpoints") == ([], [])
    assert check("checkpoints").is_clean


def test_a_missing_shard_is_unread():
    save_file({"a": torch.ones(2)}, "1.safetensors")
    Path("model.safetensors.index.json").write_text('{"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}')
    Path("pytorch_model.bin.index.json").write_text('{"weight_map": {"a": "never-downloaded.bin"}}')
    assert bad_and_unread(".") == bad_and_unread("model.safetensors.index.json") == ([], ["2.safetensors"])


def write_sound(name):
    with wave.open(name, "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(bytes(8))


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("tokens.bin", BAD.tofile),
        ("rows.pkl", lambda name: Path(name).write_bytes(pickle.dumps(BAD))),
        ("sound.wav", write_sound),
        ("brain.nii.gz", BAD.tofile),
        ("slice001", BAD.tofile),
        ("__0_0.distcp", BAD.tofile),
    ],
)
def test_a_file_of_numbers_that_is_left_out_of_a_folder_is_unread(name, write):
    np.save("good.npy", GOOD)
    for document in ("README.md", "LICENSE", "labels.json", "list.txt", "make.py", ".DS_Store"):
        Path(document).write_text("words")
    assert check(".").is_clean and inspect(".").is_ok
    write(name)
    assert check(".").unread[0].startswith(name) and bad_and_unread(".") == ([], [name])
    for choice in (name, f"*{Path(name).suffix}"):
        result = check(".", ignore=choice)
        assert result.is_clean and len(result.notes) == 1


def test_a_torch_file_in_a_folder_is_read_under_any_of_its_names():
    torch.save(torch.tensor(NAN), "new.bin")
    torch.save(torch.tensor(NAN), "old.bin", _use_new_zipfile_serialization=False)
    torch.save(torch.tensor(NAN), "random_states_0.pkl")
    assert check(".").indices() == ("new.bin", "old.bin", "random_states_0.pkl")


def test_files_that_need_a_missing_extra_are_unread(monkeypatch):
    np.save("good.npy", GOOD)
    Image.new("F", (2, 2), NAN).save("depth.tif")
    monkeypatch.setitem(sys.modules, "PIL", None)
    assert check(".").unread == ('depth.tif needs an optional package: pip install "whynan[images]".',)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on the length of a path")
def test_a_folder_that_cannot_be_listed_is_unread(tmp_path):
    np.save("good.npy", GOOD)
    # Permissions would not stop root, but a path that is too long stops anyone.
    for _ in range(20):
        os.mkdir("d" * 250)
        os.chdir("d" * 250)
    os.chdir(tmp_path)
    assert not check(".").is_clean and not inspect(".").is_ok


def test_files_of_which_none_can_be_read_are_a_usage_error():
    Path("broken.npy").write_bytes(b"<html>")
    for source in ("broken.npy", "."):
        with pytest.raises(UsageError, match=r"broken\.npy: the file cannot be read"):
            check(source)


class Boxes:
    __slots__ = ("corners", "never_set")

    def __init__(self, corners):
        self.corners = corners


class Graph:
    def __init__(self, **attributes):
        vars(self).update(attributes, itself=self)

    @property
    def costly(self):
        raise AssertionError("a property was run")


@pytest.mark.parametrize(
    ("value", "field"),
    [
        (Graph(boxes=Boxes(torch.tensor(BAD)), log=logging.getLogger(), kind=Graph), '["boxes"]["corners"]'),
        (deque([BAD]), "[0]"),
        ({NAN}, ""),
        (Decimal("NaN"), ""),
        (array.array("f", BAD), ""),
        (np.array([1, NAN], object), ""),
        ([2**70, NAN], ""),
    ],
)
def test_numbers_are_found_inside_the_objects_of_an_item(value, field):
    result = check([{"x": value}])
    assert (result.findings[0].kind, result.findings[0].field, result.unread) == ("non-finite", f'item["x"]{field}', ())
    assert check([{"x": value}], ignore='item["x"]').is_clean


@pytest.mark.parametrize(
    "value",
    [
        torch.empty(2, device="meta"),
        iter(BAD),
        io.BytesIO(BAD.tobytes()),
        np.full(8, NAN).tobytes(),
        TensorDataset(torch.tensor(BAD)),
        Graph(vocabulary={str(number): number for number in range(5000)}),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_cannot_be_read_in_an_item_is_unread(value):
    items = [{"y": GOOD}, {"y": GOOD, "x": value}]
    result = check(items)
    assert not result.is_clean and result.unread[0].startswith('item["x"], in item 1, ')
    assert check(items, ignore='item["x"]').is_clean and check(items, limit=1).is_clean


def test_bytes_that_the_collate_function_decodes_are_read():
    loader = DataLoader([np.linspace(1, 2, 8).tobytes()], collate_fn=lambda items: np.frombuffer(items[0]))
    assert check(loader).is_clean
