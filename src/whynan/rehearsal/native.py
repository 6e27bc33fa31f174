"""The usual libraries that open files in native code. Each is handed a path in the layer in place of the program's."""

from __future__ import annotations

import functools
import os
import urllib.parse
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

from whynan.rehearsal.hooks import Hook
from whynan.rehearsal.layer import Use
from whynan.rehearsal.view import FileView, naming

# Beyond a file's uses: a folder that is written into, and one that a process starts in.
PathUse = Use | Literal["fill", "enter"]
_Chooser = Callable[[tuple[Any, ...], dict[str, Any]], PathUse]

# SQLite opens a database for writing whether or not it will write, so a larger one is opened read-only, not copied.
_COPIED_DATABASE_BYTES = 1 << 30


class _Paths(NamedTuple):
    """Calls whose argument at `position`, or of one of the `keywords`, is a path or a list of paths."""

    module: str
    names: str
    use: PathUse | _Chooser
    position: int = 0
    keywords: str = ""


def _by_mode(position: int, default: str = "r") -> _Chooser:
    def use(args: tuple[Any, ...], kwargs: dict[str, Any]) -> PathUse:
        mode = str(args[position] if len(args) > position else kwargs.get("mode", default))
        if mode in ("x", "w-"):
            return "create"
        return "read" if mode in ("r", "rb") else "replace" if mode.startswith("w") else "change"

    return use


def _if_shared(args: tuple[Any, ...], kwargs: dict[str, Any]) -> PathUse:
    return "change" if (args[1] if len(args) > 1 else kwargs.get("shared")) else "read"


def _by_storage_flags(args: tuple[Any, ...], kwargs: dict[str, Any]) -> PathUse:
    """The two lowest bits of OpenCV's flags choose between reading, writing and appending."""
    flags = args[1] if len(args) > 1 else kwargs.get("flags", 0)
    return "read" if not flags & 3 else "replace" if flags & 1 else "change"


_CALLS = (
    _Paths("torch", "_C.PyTorchFileWriter.__init__", "replace", 1),
    _Paths("torch", "_C.PyTorchFileReader.__init__", "read", 1),
    _Paths("torch", "_C.ScriptModule.save _C.ScriptFunction.save", "replace", 1, "filename"),
    _Paths("torch", "_C.ScriptModule._save_for_mobile", "replace", 1, "filename"),
    _Paths("torch", "_C.import_ir_module", "read", 1),
    _Paths("torch", "UntypedStorage.from_file from_file", _if_shared, 0, "filename"),
    _Paths("torch", "_C._autograd._ProfilerResult.save", "replace", 1),
    _Paths("torch", "distributed.FileStore.__init__", "change", 1, "file_name"),
    _Paths("torchvision.io.image", "read_file decode_image", "read", 0, "path input"),
    _Paths("torchvision.io.image", "write_file", "replace", 0, "filename"),
    _Paths("safetensors", "serialize_file", "replace", 1, "filename"),
    _Paths("safetensors", "safe_open", "read", 0, "filename"),
    _Paths("tokenizers", "Tokenizer.save", "replace", 1, "path"),
    _Paths("tokenizers", "Tokenizer.from_file", "read", 0, "path"),
    _Paths("tokenizers", "Tokenizer.train", "read", 1, "files"),
    _Paths("tokenizers", "models.Model.save", "fill", 1, "folder"),
    _Paths("tokenizers", "models.BPE models.BPE.from_file models.BPE.read_file", "read", 0, "vocab"),
    _Paths("tokenizers", "models.BPE models.BPE.from_file models.BPE.read_file", "read", 1, "merges"),
    _Paths("tokenizers", "models.WordPiece models.WordPiece.from_file models.WordPiece.read_file", "read", 0, "vocab"),
    _Paths("tokenizers", "models.WordLevel models.WordLevel.from_file models.WordLevel.read_file", "read", 0, "vocab"),
    _Paths("sentencepiece", "SentencePieceProcessor.LoadFromFile", "read", 1, "arg"),
    _Paths("h5py", "File.__init__", _by_mode(2), 1, "name"),
    _Paths("h5py", "is_hdf5", "read", 0, "fname"),
    _Paths("cv2", "imwrite imwritemulti imwriteanimation imwriteWithMetadata VideoWriter", "replace", 0, "filename"),
    _Paths("cv2", "imread imreadmulti imreadanimation imreadWithMetadata imcount VideoCapture", "read", 0, "filename"),
    _Paths("cv2", "FileStorage", _by_storage_flags, 0, "filename"),
    _Paths("pyarrow", "OSFile memory_map", _by_mode(1), 0, "path"),
    _Paths("pyarrow", "output_stream create_memory_map", "replace", 0, "source path"),
    _Paths("pyarrow", "input_stream", "read", 0, "source"),
    _Paths("pyarrow", "RecordBatchFileWriter.__init__ RecordBatchStreamWriter.__init__", "replace", 1, "sink"),
    _Paths("pyarrow", "RecordBatchFileReader.__init__ RecordBatchStreamReader.__init__", "read", 1, "source"),
    _Paths("pyarrow.parquet", "ParquetWriter.__init__", "replace", 1, "where"),
    _Paths("pyarrow.parquet", "ParquetFile.__init__ ParquetDataset.__init__", "read", 1, "source path_or_paths"),
    _Paths("pyarrow.parquet", "read_metadata read_schema", "read", 0, "where"),
    _Paths("pyarrow.feather", "write_feather", "replace", 1, "dest"),
    _Paths("pyarrow.feather", "read_table read_feather", "read", 0, "source"),
    _Paths("pyarrow.csv", "write_csv", "replace", 1, "output_file"),
    _Paths("pyarrow.csv", "CSVWriter", "replace", 0, "sink"),
    _Paths("pyarrow.csv", "read_csv open_csv", "read", 0, "input_file"),
    _Paths("pyarrow.json", "read_json open_json", "read", 0, "input_file"),
    _Paths("pyarrow.orc", "ORCWriter.__init__", "replace", 1, "where"),
    _Paths("pyarrow.orc", "ORCFile.__init__", "read", 1, "source"),
    _Paths("pyarrow.dataset", "write_dataset", "fill", 1, "base_dir"),
    _Paths("pyarrow.dataset", "dataset", "read", 0, "source"),
    _Paths("socket", "socket.bind", "create", 1),
    _Paths("socket", "socket.connect socket.connect_ex", "read", 1),
    _Paths("subprocess", "Popen.__init__", "enter", 10, "cwd"),
)


def hooks(view: FileView) -> Iterator[Hook]:
    by_name: dict[tuple[str, str], list[_Paths]] = {}
    for paths in _CALLS:
        for name in paths.names.split():
            by_name.setdefault((paths.module, name), []).append(paths)
    for (module, name), arguments in by_name.items():
        yield Hook(module, name, functools.partial(_redirected, view, arguments))
    yield Hook("sqlite3", "connect", functools.partial(_connect, view))
    yield Hook("lmdb", "Environment", functools.partial(_open_lmdb, view))


def _redirected(view: FileView, arguments: list[_Paths], original: Any, /, *args: Any, **kwargs: Any) -> Any:
    filesystem = kwargs.get("filesystem")
    if filesystem is not None and "local" not in type(filesystem).__name__.lower():
        return original(*args, **kwargs)  # The path is a key in a remote store.
    given = list(args)
    for _, _, use, position, keywords in arguments:
        chosen = use if isinstance(use, str) else use(args, kwargs)
        if position < len(given):
            given[position] = _place(view, given[position], chosen)
        for keyword in kwargs.keys() & keywords.split():
            kwargs[keyword] = _place(view, kwargs[keyword], chosen)
    return original(*given, **kwargs)


def _place(view: FileView, path: Any, use: PathUse) -> Any:
    """Anything that is no local path comes back as it is."""
    if isinstance(path, list):
        return [_place(view, each, use) for each in path]
    if not isinstance(path, str | bytes | os.PathLike):
        return path
    text = os.fsdecode(path).removeprefix("file://")
    if not text or "://" in text or "\0" in text:
        return path
    if use == "enter":
        return view.working_place(text)
    if use == "fill":
        os.makedirs(text, exist_ok=True)
        return view.layer.own_folder(view.find(text))
    view.note_open(text, use)
    try:
        entry = view.find(text)
    except OSError:
        # The library reports a missing folder in its own way, which for OpenCV is no exception.
        return os.path.join(view.layer.folder, "missing", os.path.basename(text))
    with naming(path):
        place = view.layer.whole(entry) if use == "read" else view.layer.place_for(entry, use)
    # Under the temporary folder that is the same file, by a name that is short enough for a socket.
    return path if text.startswith(view.layer.temporary + os.sep) and place == entry.own else place


def _open_lmdb(view: FileView, original: Any, /, path: Any, *args: Any, **kwargs: Any) -> Any:
    """Even a reader writes to a lock file, which it can do without while nobody writes to the database."""
    if kwargs.get("readonly"):
        return original(_place(view, path, "read"), *args, **kwargs | {"lock": False})
    if not kwargs.get("subdir", True):
        return original(_place(view, path, "change"), *args, **kwargs)
    folder = _place(view, path, "fill")
    if os.path.exists(data := os.path.join(os.fsdecode(path), "data.mdb")):
        _place(view, data, "change")
    return original(folder, *args, **kwargs)


def _connect(view: FileView, original: Any, /, database: Any, *args: Any, **kwargs: Any) -> Any:
    path, options = os.fsdecode(database), dict[str, str]()
    if path.startswith("file:") and kwargs.get("uri"):
        parts = urllib.parse.urlsplit(path)
        path, options = urllib.parse.unquote(parts.path), dict(urllib.parse.parse_qsl(parts.query))
    if path in ("", ":memory:") or options.get("mode") == "memory":
        return original(database, *args, **kwargs)
    if not os.path.isdir(os.path.dirname(path) or "."):
        return original(_place(view, path, "change"), *args, **kwargs)
    is_real = os.path.exists(path) and not view.find(path).own_mode
    if is_real and os.path.getsize(path) > _COPIED_DATABASE_BYTES:
        # Without `immutable`, even a reader may make files beside it.
        place, options = _place(view, path, "read"), options | {"mode": "ro", "immutable": "1"}
    else:
        # These hold what was committed but is not in the database yet, or what has to be rolled back.
        for journal in (path + "-wal", path + "-journal") if is_real else ():
            if os.path.exists(journal):
                _place(view, journal, "change")
        place = _place(view, path, "change")
    address = f"file:{urllib.parse.quote(os.fsencode(place))}?{urllib.parse.urlencode(options)}"
    return original(address, *args, **kwargs | {"uri": True})
