"""Drop a diagnosis's writes to the files that the script already had open.

The real step has made those writes, so a replay that reads them back finds them. Other threads' writes go through.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import io
import os
import stat
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from whynan.rehearsal.hooks import Hook, Hooks, Replacement

# A module, and a class in it.
ClassName = tuple[str, str]
_FILE, _DATABASE, _MEMORY_MAP = ("io", "IOBase"), ("sqlite3", "Connection"), ("numpy", "memmap")
# Writers that keep an account of their file, which a write that was dropped further down would falsify.
_WRITERS = {
    ("zipfile", "ZipFile"): "write writestr close",
    ("tarfile", "TarFile"): "add addfile close",
    ("pyarrow.parquet", "ParquetWriter"): "write_table close",
    ("pyarrow", "RecordBatchFileWriter"): "write write_table write_batch close",
    ("pyarrow", "RecordBatchStreamWriter"): "write write_table write_batch close",
}
_IN_PLACE_OPERATORS = "iadd isub imul itruediv ifloordiv imod ipow iand ior ixor"


@contextlib.contextmanager
def protected(hooks: Hooks, others: Iterable[Hook]) -> Iterator[None]:
    """`others` are put in place along with its own, which saves a search of all modules."""
    instances = _instances_of([_FILE, _DATABASE, _MEMORY_MAP, *_WRITERS])
    with contextlib.ExitStack() as undo:
        nowhere = undo.enter_context(open(os.devnull, "r+b", buffering=0))
        # All are made ready before any is hooked, since that flushes what the script has written.
        files = [file for file in instances[_FILE] if _make_ready(file, undo)]
        for file in files:
            _replace_methods(hooks, file, _file_methods(file, nowhere))
        for kind, methods in _WRITERS.items():
            for writer in instances[kind]:
                _replace_methods(hooks, writer, dict.fromkeys(methods.split(), _do_nothing))
        for connection in instances[_DATABASE]:
            _quietly(connection.set_authorizer, functools.partial(_authorize, hooks.applies))
            undo.callback(_quietly, _stop_authorizing, connection)
        hooks.install([*_memory_map_hooks(instances[_MEMORY_MAP]), *_hdf5_hooks(), *others])
        del instances
        # First, since what is undone after it flushes.
        undo.callback(hooks.remove)
        yield


def _instances_of(classes: list[ClassName]) -> dict[ClassName, list[Any]]:
    """From one walk over the heap. No other object is held, so the script's tensors die when it lets them go."""
    alive = gc.get_objects()
    kinds = set(map(type, alive))
    found: dict[ClassName, list[Any]] = {}
    for module, name in classes:
        base = getattr(sys.modules.get(module), name, ())
        wanted = {kind for kind in kinds if issubclass(kind, base)}
        found[module, name] = [each for each in alive if type(each) in wanted] if wanted else []
    return found


def _make_ready(file: Any, undo: contextlib.ExitStack) -> bool:
    """False unless it is a file on disk that is open for writing."""
    try:
        if not file.writable() or file.fileno() <= 2 or not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            return False
        if isinstance(file, io.TextIOWrapper) and not file.write_through:
            # `csv.writer` keeps the bound method, so its text can only be caught as it enters the buffer.
            file.reconfigure(write_through=True)
            undo.callback(_quietly, file.reconfigure, write_through=False)
        elif file.readable():
            file.flush()  # A read would otherwise do that, into the hook below.
    except Exception:  # It is closed or detached, or of a class that answers in its own way.
        return False
    return hasattr(file, "__dict__")


def _file_methods(file: Any, nowhere: io.FileIO) -> dict[str, Replacement]:
    methods: dict[str, Replacement] = {
        "write": lambda _, data: len(data) if isinstance(data, str) else memoryview(data).nbytes,
        "truncate": _do_nothing,
        "flush": _do_nothing,
        "close": _do_nothing,
    }
    if not file.readable():
        # NumPy writes to the descriptor, and then seeks to where it has got.
        methods["fileno"] = lambda _: nowhere.fileno()
        methods["seek"] = lambda _, offset, whence=0: offset
    return methods


def _replace_methods(hooks: Hooks, owner: Any, methods: dict[str, Replacement]) -> None:
    for name, replacement in methods.items():
        with contextlib.suppress(AttributeError):
            hooks.set_attribute(owner, name, hooks.switched(getattr(owner, name), replacement))


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    pass


def _quietly(action: Callable[..., object], *args: Any, **kwargs: Any) -> None:
    """What is closed, or belongs to another thread, is of no use to a replay either."""
    with contextlib.suppress(Exception):
        action(*args, **kwargs)


def _authorize(applies: Callable[[], bool], action: int, *_: object) -> int:
    sqlite3: Any = sys.modules["sqlite3"]
    reads = sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE
    if action in reads or not applies():
        return int(sqlite3.SQLITE_OK)
    # Told to ignore a deletion, SQLite deletes the rows one by one.
    return int(sqlite3.SQLITE_DENY if action == sqlite3.SQLITE_DELETE else sqlite3.SQLITE_IGNORE)


def _stop_authorizing(connection: Any) -> None:
    # Only a new authorizer makes SQLite compile again the cached statements, which now do nothing.
    connection.set_authorizer(_do_nothing)
    connection.set_authorizer(None)


def _memory_map_hooks(arrays: list[Any]) -> Iterator[Hook]:
    # Held, so that no map which a replay opens in the layer gets one of these ids.
    real_maps = {id(array._mmap): array._mmap for array in arrays if array.mode in ("r+", "w+")}

    def write(original: Any, array: Any, *args: Any) -> Any:
        return array if id(array._mmap) in real_maps else original(array, *args)

    names = ("__setitem__", "fill", *(f"__{operator}__" for operator in _IN_PLACE_OPERATORS.split()))
    yield from (Hook("numpy", f"memmap.{name}", write) for name in names if real_maps)


def _hdf5_hooks() -> Iterator[Hook]:
    h5py: Any = sys.modules.get("h5py")
    if h5py is None:
        return
    kinds = h5py.h5f.OBJ_FILE | h5py.h5f.OBJ_GROUP | h5py.h5f.OBJ_DATASET
    real_files = {identifier.fileno for identifier in h5py.h5f.get_obj_ids(types=kinds)}

    def change(original: Any, node: Any, *args: Any, **kwargs: Any) -> Any:
        return None if node._id.fileno in real_files else original(node, *args, **kwargs)

    def add(original: Any, group: Any, *args: Any, **kwargs: Any) -> Any:
        """The caller gets a new member to work with, in a file that is only in memory."""
        return original(h5py.File(io.BytesIO(), "w") if group._id.fileno in real_files else group, *args, **kwargs)

    changes = """Dataset.__setitem__ Dataset.resize Dataset.write_direct Group.__setitem__ Group.__delitem__ Group.move
    AttributeManager.create AttributeManager.modify AttributeManager.__delitem__ File.flush File.close"""
    yield from (Hook("h5py", name, change) for name in changes.split())
    yield from (Hook("h5py", f"Group.{name}", add) for name in ("create_dataset", "create_group"))
