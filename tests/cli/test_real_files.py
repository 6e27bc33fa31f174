"""Checkpoints, images and tables as people have them."""

import argparse
import json
import os
import pickle
import sys
from pathlib import Path

import h5py
import numpy as np
import pandas
import pytest
import torch
import torch.distributed.checkpoint
from PIL import Image
from safetensors.torch import save_file

from whynan.cli.main import main

BAD = torch.tensor([[1.0, 2.0], [torch.nan, 4.0]])


@pytest.fixture
def whynan(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *words: (main(list(map(str, words))), "".join(capsys.readouterr()))


def bad_tensors(whynan, path):
    status, text = whynan("inspect", "--json", path)
    assert status == 1, text
    return {tensor["name"]: tensor["nans"] for tensor in json.loads(text)["tensors"] if tensor["nans"]}


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize("is_zip", [True, False])
def test_the_tensors_of_a_checkpoint_are_read_and_none_of_its_code_is_run(whynan, protocol, is_zip):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2))
    model[0].weight.data = BAD
    state = {
        "whole": model,
        "args": argparse.Namespace(root=Path("data"), mean=np.asfortranarray(BAD.numpy()), seen={1, 2}),
        "best": np.float32("nan"),
        "others": [torch.nn.L1Loss(), np.random.get_state(), torch.device("cpu"), np.array(["a"]), Trap()],
    }
    torch.save(state, "last.pth.tar", pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip)
    assert bad_tensors(whynan, "last.pth.tar") == {"whole/0/weight": 1, "args/mean": 1, "best": 1}
    assert not Path("sprung").exists()


@pytest.mark.parametrize("name", ["plain.pt", ".metadata"])
def test_a_bare_pickle_runs_no_code_either(whynan, name):
    Path(name).write_bytes(pickle.dumps(Trap()))
    assert whynan("inspect", name)[0] == 2 and not Path("sprung").exists()


def test_a_sharded_checkpoint_is_read_by_its_index_or_its_folder(whynan):
    save_file({"a": torch.ones(2)}, "1.safetensors")
    save_file({"b": BAD}, "2.safetensors")
    index = Path("model.safetensors.index.json")
    index.write_text(json.dumps({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}))
    assert bad_tensors(whynan, index) == bad_tensors(whynan, ".") == {"b": 1}
    Path("2.safetensors").unlink()
    assert "names the shard 2.safetensors, which is not in its folder" in whynan("inspect", index)[1]


@pytest.mark.filterwarnings("ignore")
def test_a_distributed_checkpoint_is_read_by_its_folder(whynan):
    torch.distributed.checkpoint.save({"model": {"w": BAD}, "step": 3}, checkpoint_id="saved")
    assert bad_tensors(whynan, "saved") == {"model.w": 1}
    assert whynan("scan", "--workers=0", "saved")[0] == 1


def test_hdf5_and_parquet(whynan):
    with h5py.File("runs.h5", "w") as file:
        file.update({"train/x": BAD.numpy(), "rate": np.nan, "names": [b"a"]})
    assert bad_tensors(whynan, "runs.h5") == {"rate": 1, "train/x": 1}
    pandas.DataFrame({"id": pandas.array([1, None]), "name": ["a", "b"], "x": [1.0, 2.0]}).to_parquet("rows.parquet")
    assert bad_tensors(whynan, "rows.parquet") == {"id": 1}


def test_a_folder_of_images_and_what_was_left_out(whynan, monkeypatch):
    for number, pixels in enumerate(np.random.default_rng(0).integers(1, 255, (8, 6, 6, 3), np.uint8)):
        Image.fromarray(pixels * (number != 5)).save(f"{number}.png")
    Path("6.png").write_bytes(Path("6.png").read_bytes()[:60])
    Path("notes.txt").touch()
    result = json.loads(whynan("scan", ".", "--json", "--no-progress", "--workers=0")[1])
    found = {finding["kind"]: finding["items"][0]["index"] for finding in result["findings"]}
    assert (found, result["notes"]) == ({"load-error": "6.png", "empty": "5.png"}, ["1 file left out: 1 .txt."])
    monkeypatch.setitem(sys.modules, "PIL", None)
    assert 'pip install "whynan[images]"' in whynan("inspect", "0.png")[1]
    assert '0.png needs an optional package: pip install "whynan[images]"' in whynan("scan", ".")[1]
