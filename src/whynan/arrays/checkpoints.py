"""Read the tensors of a pickled checkpoint. Every other object in it becomes an inert record, so no code of it runs."""

from __future__ import annotations

import io
import json
import pickle
import tarfile
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

import numpy as np

from whynan.arrays.leaves import Leaf, arrays_in
from whynan.arrays.settings import with_settings_set_aside
from whynan.arrays.unreadable import UnreadableFile
from whynan.support.excerpts import printable

DISTRIBUTED_METADATA, INDEX_SUFFIX = ".metadata", ".index.json"
_ZIP_START = b"PK\x03\x04"
# torch's older format starts with this number, pickled.
_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")
_TENSOR_MAKERS = (
    "_rebuild_tensor",
    "_rebuild_tensor_v2",
    "_rebuild_tensor_v3",
    "_rebuild_qtensor",
    "_rebuild_sparse_tensor",
    "_rebuild_meta_tensor_no_storage",
    "_rebuild_nested_tensor",
)
# The tables of a pickled module, whose names are no part of a tensor's.
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")


class _Record(dict[Any, Any]):
    """Takes the place of any object. It only keeps what it is given, in case there are tensors among that."""

    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__

    def __new__(cls, *args: Any, **kwargs: Any) -> _Record:
        record = super().__new__(cls)
        record.update([*enumerate(args), *kwargs.items()])
        return record

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __call__(self, *args: Any) -> _Record:
        return _Record(*args)

    def __setstate__(self, state: Any) -> None:
        for key, value in state.items() if isinstance(state, dict) else [("state", state)]:
            self.update(value if key in _MODULE_TABLES and isinstance(value, dict) else {key: value})

    def extend(self, items: list[Any]) -> None:
        self.update(enumerate(items, len(self)))

    def append(self, item: Any) -> None:
        self.extend([item])

    add = append


class _ArrayType:
    """NumPy's own dtype trusts its pickled state, so only the name and the byte order are taken."""

    def __init__(self, code: str, *_: Any) -> None:
        self._code, self._order = code, "="

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._order = state[1]

    def array(self, data: Any, shape: Any = (), order: str = "C") -> Any:
        if isinstance(data, list):
            return np.fromiter(data, object)
        if self._code[0] not in "biufc":
            # Only the kind is kept: text and dates hold no numbers, and records go unread.
            return np.empty(0, "U1" if self._code[0] in "USMm" else "V1")
        return np.frombuffer(data, np.dtype(self._order + self._code)).reshape(
            shape, order="F" if order == "F" else "C"
        )


class _Array:
    """An array that pickle makes empty and fills afterwards."""

    def __init__(self, *_: Any) -> None:
        self._values: Any = np.empty(0, "V1")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, kind, is_fortran, data = state[-4:]
        self._values = kind.array(data, shape, "F" if is_fortran else "C")

    def __array__(self, *_: Any, **__: Any) -> Any:
        return self._values


_PLAIN: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": OrderedDict,
    "_codecs.encode": lambda text, _: text.encode("latin-1"),
    "numpy.dtype": _ArrayType,
    "numpy.multiarray._reconstruct": _Array,
    "numpy.multiarray.scalar": lambda kind, data: kind.array(data),
    "numpy.numeric._frombuffer": lambda data, kind, shape, order, *_: kind.array(data, shape, order),
    "torch._utils._rebuild_parameter": lambda data, *_: data,
    "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
    "torch._tensor._rebuild_from_type_v2": lambda make, _, args, state: _subclass(make(*args), state),
}


def _subclass(base: Any, state: Any) -> Any:
    """A wrapper subclass, such as DTensor, keeps its values in its attributes."""
    return state if isinstance(base, _Record) else base


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        import torch

        found: Any = _PLAIN.get(f"{module.replace('._core.', '.').replace('.core.', '.')}.{name}")
        if module == "torch._utils" and name in _TENSOR_MAKERS:
            found = getattr(torch._utils, name)
        elif (module, name) == ("torch.serialization", "_get_layout"):
            found = torch.serialization._get_layout
        elif (module, name) == ("torch", "Size"):
            found = torch.Size
        elif (module, name) == ("torch.storage", "UntypedStorage"):
            return SimpleNamespace(dtype=torch.uint8)
        elif module == "torch" and isinstance(constant := vars(torch).get(name), torch.dtype | torch.qscheme):
            return constant
        # A new object each time, since a pickle can set attributes on whatever it is given.
        return type("Record", (_Record,), {}) if found is None else lambda *args: found(*args)


_INERT_PICKLE = SimpleNamespace(
    __name__="inert", Unpickler=_InertUnpickler, load=lambda file, **options: _InertUnpickler(file, **options).load()
)


def is_torch_file(start: bytes) -> bool:
    """Whether a file that starts with these bytes was written by `torch.save`."""
    return start.startswith(_ZIP_START) or (start.startswith(pickle.PROTO) and _MAGIC_NUMBER in start[:32])


def _load(path: Path, source: Path | IO[bytes]) -> Any:
    import torch

    with source.open("rb") if isinstance(source, Path) else source as file:
        start = file.read(tarfile.BLOCKSIZE)
        is_zip = start.startswith(_ZIP_START)
        file.seek(0)
        # torch would hand these two kinds to loaders that take no unpickler, or that unpack files.
        if is_zip and "constants.pkl" in vars(torch)["PyTorchFileReader"](file).get_all_records():
            raise UnreadableFile(path, "is a TorchScript program, which whynan never loads; save its `state_dict()`")
        if not is_zip and (not is_torch_file(start) or _is_tar_header(start)):
            raise UnreadableFile(path, "is not a torch file: it is damaged, or of another format")
        file.seek(0)
        is_mapped = is_zip and isinstance(source, Path)
        with warnings.catch_warnings(action="ignore"):
            return torch.load(source if is_mapped else file, "cpu", _INERT_PICKLE, weights_only=False, mmap=is_mapped)


def _is_tar_header(block: bytes) -> bool:
    try:
        tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape")
    except tarfile.HeaderError:
        return False
    return True


def read_torch(path: Path) -> Iterator[Leaf]:
    return with_settings_set_aside(arrays_in(_load(path, path)), path.name)


def read_distributed(path: Path) -> Iterator[Leaf]:
    """`torch.distributed.checkpoint` saves each piece of a tensor as a small torch file inside a shard."""
    with path.open("rb") as file:
        pieces = _InertUnpickler(file).load()["storage_data"]
    for index, place in pieces.items():
        with shard_beside(path, place["relative_path"]).open("rb") as shard:
            shard.seek(place["offset"])
            piece = io.BytesIO(shard.read(place["length"]))
        start = [f"from {list(offset)}"] if any(offset := index.get("offset") or ()) else []
        yield from with_settings_set_aside(arrays_in(_load(path, piece), (index["fqn"], *start)), path.name)


def shard_names(index: Path) -> list[str]:
    return sorted(set(map(str, json.loads(index.read_bytes())["weight_map"].values())))


def shard_beside(path: Path, name: str) -> Path:
    if Path(name).name != name or name.endswith(INDEX_SUFFIX) or not path.with_name(name).is_file():
        raise UnreadableFile(path, f"names the shard {printable(name)}, which is not in its folder")
    return path.with_name(name)
