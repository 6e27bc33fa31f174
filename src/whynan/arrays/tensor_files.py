"""Read the arrays in a file of any kind that whynan knows, one at a time, without running code from it."""

from __future__ import annotations

import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from whynan.arrays import checkpoints, tables
from whynan.arrays.tensor_values import Leaf, arrays_in
from whynan.arrays.unreadable import IMAGE_SUFFIXES, UnreadableFile, missing_extra
from whynan.support.excerpts import printable

_PICKLED = "holds pickled Python objects, which whynan never loads"


def suffix_of(name: str) -> str | None:
    """The ending by which a file of this name is read, if there is one."""
    return next((suffix for suffix in _READERS if name.lower().endswith(suffix)), None)


def read_tensors(path: Path) -> Iterator[Leaf]:
    """Yield each array in the file. Files are mapped where the format allows, so they may be larger than memory."""
    path = (checkpoints.entry_of(path) or path) if path.is_dir() else path
    with reading(path) as suffix:
        yield from _READERS[suffix](path)


@contextmanager
def reading(path: Path) -> Iterator[str]:
    """Gives the file's suffix, and turns whatever goes wrong with the file into an `UnreadableFile`."""
    suffix = suffix_of(path.name)
    try:
        if not path.is_file():
            raise UnreadableFile(path, "is not a file or a checkpoint folder" if path.exists() else "does not exist")
        if suffix is None:
            raise UnreadableFile(path, f"does not end in one of {', '.join(_READERS)}")
        if command := missing_extra(suffix):
            raise UnreadableFile(path, f"needs an optional package: {command}")
        if path.stat().st_size == 0:
            raise UnreadableFile(path, "is empty")
        with path.open("rb") as file:
            if file.read(64).startswith(b"version https://git-lfs"):
                raise UnreadableFile(path, "is a Git LFS pointer; fetch the real file with `git lfs pull`")
        yield suffix
    except UnreadableFile:
        raise
    except Exception as error:  # Each parser has its own many ways to fail on damaged bytes.
        words = str(error).strip().removeprefix("Error tokenizing data. C error: ")
        cause = printable(words.partition("\n")[0].partition(". ")[0] or type(error).__name__)
        raise UnreadableFile(path, f"cannot be read as {suffix}: {cause}") from error


def _read_npy(path: Path) -> Iterator[Leaf]:
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except ValueError as error:
        if "Python objects" in str(error):
            raise UnreadableFile(path, _PICKLED) from error
        if "mmap length" in str(error):
            raise UnreadableFile(path, "is cut short: it is smaller than its header says") from error
        raise
    yield from arrays_in(array)


def _read_npz(path: Path) -> Iterator[Leaf]:
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            if not member.filename.endswith(".npy"):
                continue
            keys = (member.filename.removesuffix(".npy"),)
            try:
                with archive.open(member) as file:
                    array = np.lib.format.read_array(file, allow_pickle=False)
            except ValueError as error:
                if "allow_pickle" not in str(error):
                    raise
                yield Leaf(keys, problem=_PICKLED)
            else:
                yield from arrays_in(array, keys)


def _read_safetensors(path: Path) -> Iterator[Leaf]:
    from safetensors import safe_open

    # Through torch, because NumPy has neither bfloat16 nor float8.
    with safe_open(path, framework="pt") as file:
        for name in sorted(file.keys()):
            yield from arrays_in(file.get_tensor(name), (name,))


def _read_shards(path: Path) -> Iterator[Leaf]:
    for shard in checkpoints.shards_of(path):
        yield from read_tensors(shard)


def _read_image(path: Path) -> Iterator[Leaf]:
    from PIL import Image

    with Image.open(path) as image:
        yield from arrays_in(np.asarray(image))


def _read_table(path: Path) -> Iterator[Leaf]:
    numbers, others = tables.columns_of(path)
    yield from arrays_in(numbers)
    yield from (Leaf((name,), problem=reason) for name, reason in others.items())


def _read_hdf5(path: Path) -> Iterator[Leaf]:
    import h5py

    with h5py.File(path) as file:
        found: dict[str, Any] = {}
        file.visititems(found.__setitem__)
        for name, node in found.items():
            if isinstance(node, h5py.Dataset) and node.shape is not None:
                # An array of numbers is read a block at a time.
                yield from (
                    [Leaf((name,), node)] if node.dtype.kind in "biuf" and node.ndim else arrays_in(node[()], (name,))
                )


_READERS: dict[str, Callable[[Path], Iterator[Leaf]]] = {
    ".npy": _read_npy,
    ".npz": _read_npz,
    ".safetensors": _read_safetensors,
    **dict.fromkeys((".pt", ".pth", ".ckpt", ".bin", ".pth.tar", ".pt.tar"), checkpoints.read_torch),
    checkpoints.INDEX_SUFFIX: _read_shards,
    checkpoints.DISTRIBUTED_METADATA: checkpoints.read_distributed,
    **dict.fromkeys(IMAGE_SUFFIXES, _read_image),
    **dict.fromkeys(tables.TABLE_SUFFIXES, _read_table),
    **dict.fromkeys((".h5", ".hdf5"), _read_hdf5),
}
