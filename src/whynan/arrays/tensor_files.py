"""Read the arrays in a file of any kind that whynan knows, one at a time, without running code from it."""

from __future__ import annotations

import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from whynan.arrays import checkpoints, hdf5, tables
from whynan.arrays.leaves import Keys, Leaf, arrays_in
from whynan.arrays.unreadable import IMAGE_SUFFIXES, UnreadableFile, cause_of, is_document, missing_extra
from whynan.support.numbers import describe_size

_PICKLED = "holds pickled Python objects, which whynan never loads"


def suffix_of(name: str) -> str | None:
    """The ending by which a file of this name is read, if there is one."""
    return next((suffix for suffix in _READERS if name.lower().endswith(suffix)), None)


def read_tensors(path: Path) -> Iterator[Leaf]:
    """Yield each array in the file. Files are mapped where the format allows, so they may be larger than memory."""
    with reading(path) as suffix:
        yield from _READERS[suffix](path)


@contextmanager
def reading(path: Path) -> Iterator[str]:
    """Gives the file's suffix, and turns whatever goes wrong with the file into an `UnreadableFile`."""
    suffix = suffix_of(path.name)
    try:
        if not path.is_file():
            raise UnreadableFile(path, "is not a file" if path.exists() else "does not exist")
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
        raise UnreadableFile(path, f"cannot be read as {suffix}: {cause_of(error)}") from error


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
    # Each call of `numpy.save` on an open file adds an array.
    if rest := path.stat().st_size - array.offset - array.nbytes:
        yield Leaf(("the rest",), problem=f"is {describe_size(rest)} after the first array; save one array a file")


def _read_npz(path: Path) -> Iterator[Leaf]:
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            keys = (member.filename.removesuffix(".npy"),)
            if member.filename.endswith(".npy"):
                yield from _read_member(archive, member, keys)
            elif not member.is_dir():
                yield Leaf(keys, problem="is not a .npy file", may_hold_numbers=not is_document(member.filename))


def _read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo, keys: Keys) -> Iterator[Leaf]:
    try:
        with archive.open(member) as file:
            array = np.lib.format.read_array(file, allow_pickle=False)
    except MemoryError as error:
        yield Leaf(keys, problem=f"does not fit in memory: {cause_of(error)}")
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
    for name in checkpoints.shard_names(path):
        try:
            yield from read_tensors(checkpoints.shard_beside(path, name))
        except UnreadableFile as error:
            yield Leaf((name,), problem=f"cannot be used: {error}")


def _read_image(path: Path) -> Iterator[Leaf]:
    from PIL import Image, ImageSequence

    with Image.open(path) as image:
        # The further frames of a camera's JPEG are previews of the first.
        if getattr(image, "n_frames", 1) == 1 or image.format == "MPO":
            yield from arrays_in(np.asarray(image))
            return
        # Pillow gives a GIF's first frame as indices into its palette, and the others as colours.
        is_gif = image.format == "GIF"
        frames = [np.asarray(frame.convert("RGB") if is_gif else frame) for frame in ImageSequence.Iterator(image)]
    if len({(frame.shape, frame.dtype) for frame in frames}) == 1:
        yield from arrays_in(np.stack(frames))
    else:
        yield from arrays_in({f"frame {number}": frame for number, frame in enumerate(frames)})


def _read_table(path: Path) -> Iterator[Leaf]:
    return tables.read_table(path).leaves()


_READERS: dict[str, Callable[[Path], Iterator[Leaf]]] = {
    ".npy": _read_npy,
    ".npz": _read_npz,
    ".safetensors": _read_safetensors,
    **dict.fromkeys((".pt", ".pth", ".ckpt", ".bin", ".pkl", ".pth.tar", ".pt.tar"), checkpoints.read_torch),
    checkpoints.INDEX_SUFFIX: _read_shards,
    checkpoints.DISTRIBUTED_METADATA: checkpoints.read_distributed,
    **dict.fromkeys(IMAGE_SUFFIXES, _read_image),
    **dict.fromkeys(tables.TABLE_SUFFIXES, _read_table),
    **dict.fromkeys((".h5", ".hdf5"), hdf5.read_hdf5),
}
