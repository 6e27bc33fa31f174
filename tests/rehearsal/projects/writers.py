"""Each writes `number` to a file of its kind under `folder`, over any that is there, and reads it back."""

import os
import sqlite3

import numpy as np
import torch


def with_torch(folder, number):
    torch.save({"x": torch.tensor([number])}, f"{folder}/state.pt")
    assert torch.load(f"{folder}/state.pt", mmap=True)["x"].item() == number
    return torch.load(f"{folder}/state.pt")["x"].item()


def with_torchscript(folder, number):
    layer = torch.nn.Linear(1, 1)
    torch.nn.init.constant_(layer.bias, number)
    torch.jit.save(torch.jit.script(layer), f"{folder}/script.pt")
    return torch.jit.load(f"{folder}/script.pt").bias.item()


def with_safetensors(folder, number):
    from safetensors.torch import load_file, save_file

    save_file({"x": torch.tensor([number])}, f"{folder}/model.safetensors")
    return load_file(f"{folder}/model.safetensors")["x"].item()


def with_tokenizers(folder, number):
    from tokenizers import Tokenizer, models

    tokenizer = Tokenizer(models.BPE({"a": number}, []))
    tokenizer.save(f"{folder}/tokenizer.json")
    tokenizer.model.save(folder)
    assert models.BPE.from_file(f"{folder}/vocab.json", f"{folder}/merges.txt").token_to_id("a") == number
    assert models.BPE(f"{folder}/vocab.json", f"{folder}/merges.txt").token_to_id("a") == number
    return Tokenizer.from_file(f"{folder}/tokenizer.json").token_to_id("a")


def with_h5py(folder, number):
    import h5py

    with h5py.File(f"{folder}/features.h5", "a") as file:
        file.require_dataset("x", (1,), "i8")[0] = number
    with h5py.File(f"{folder}/features.h5") as file:
        return file["x"][0]


def with_sqlite(folder, number):
    database = sqlite3.connect(f"{folder}/results.db")
    database.execute("pragma journal_mode = wal")
    with database:
        database.execute("create table if not exists scores (x)")
        database.execute("insert into scores values (?)", (number,))
    database.close()
    database = sqlite3.connect(f"file:{folder}/results.db?mode=ro", uri=True)
    scores = [x for (x,) in database.execute("select x from scores")]
    database.close()
    assert scores[0] == 1, "the row of the real database is missing"
    return scores[-1]


def with_lmdb(folder, number):
    import lmdb

    with lmdb.open(f"{folder}/cache.lmdb") as database, database.begin(write=True) as writing:
        writing.put(bytes([number]), b"")
    with lmdb.open(f"{folder}/cache.lmdb", readonly=True) as database, database.begin() as reading:
        keys = [key[0] for key, _ in reading.cursor()]
    assert keys[0] == 1, "the row of the real database is missing"
    return keys[-1]


def with_memmap(folder, number):
    bank = np.memmap(f"{folder}/bank.dat", "i8", "r+" if os.path.exists(f"{folder}/bank.dat") else "w+", shape=2)
    bank[1] = number
    bank.flush()
    np.array([number]).tofile(f"{folder}/raw.dat")
    assert np.fromfile(f"{folder}/raw.dat", "i8")[0] == number
    return np.memmap(f"{folder}/bank.dat", "i8", "r")[1]


def with_opencv(folder, number):
    import cv2

    assert cv2.imwrite(f"{folder}/mask.png", np.full((2, 2), number, "u1"))
    return cv2.imread(f"{folder}/mask.png")[0, 0, 0]


def with_arrow(folder, number):
    import pandas as pd
    import pyarrow as pa
    from pyarrow import csv, feather, parquet

    table = pa.table({"x": [number]})
    os.makedirs(f"{folder}/parts", exist_ok=True)
    parquet.write_table(table, f"{folder}/parts/{number}.parquet")
    assert set(parquet.read_table(f"{folder}/parts")["x"].to_pylist()) == {1, number}
    parquet.write_to_dataset(table, f"{folder}/dataset-{number}")
    feather.write_feather(table, f"{folder}/table.feather")
    csv.write_csv(table, f"{folder}/table.csv")
    with pa.OSFile(f"{folder}/table.arrow", "wb") as sink, pa.ipc.new_file(sink, table.schema) as writer:
        writer.write(table)
    table.to_pandas().to_parquet(f"{folder}/frame.parquet")
    assert parquet.read_table(f"{folder}/dataset-{number}") == table == feather.read_table(f"{folder}/table.feather")
    assert pa.ipc.open_file(pa.memory_map(f"{folder}/table.arrow")).read_all() == table
    assert csv.read_csv(f"{folder}/table.csv") == table
    return pd.read_parquet(f"{folder}/frame.parquet")["x"][0]


WRITERS = {name.removeprefix("with_"): writer for name, writer in dict(globals()).items() if name.startswith("with_")}
if not hasattr(torch.jit, "script"):
    del WRITERS["torchscript"]
