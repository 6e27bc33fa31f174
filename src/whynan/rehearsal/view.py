"""Python's own file functions, made to read through a layer and to write only into it."""

from __future__ import annotations

import contextlib
import functools
import os
import stat
from collections.abc import Callable, Iterator
from typing import Any, Self

from whynan.rehearsal.hooks import Hook, Replacement
from whynan.rehearsal.layer import Layer, Node, Use

# A larger real file is not copied merely to give it another mode, owner or time.
_COPIED_FOR_METADATA_BYTES = 16 << 20
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_NAMELESS = getattr(os, "O_TMPFILE", None)
_NO_FOLLOW = getattr(os, "O_NOFOLLOW", 0)


class FileView:
    """Each method takes the original function first. With `lets_append`, a line may be added to a real log."""

    def __init__(self, layer: Layer, lets_append: bool = False) -> None:
        self.layer, self._lets_append = layer, lets_append
        # Told of each path that is opened to be read, as the program spelled it.
        self.on_open: Callable[[str], object] | None = None
        self._open, self._stat, self._readlink = os.open, os.stat, os.readlink
        # The folder that each descriptor was last opened on.
        self._folders: dict[int, str] = {}

    def hooks(self) -> Iterator[Hook]:
        by_names: dict[str, Replacement] = {
            "open": self._open_descriptor,
            "stat access statvfs getxattr listxattr": functools.partial(self._look, follows_link=True),
            "lstat readlink": functools.partial(self._look, follows_link=False),
            "listdir": self._listdir,
            "scandir": self._scandir,
            "mkdir mkfifo mknod": self._create,
            "symlink": self._symlink,
            "link": functools.partial(self._move, self.layer.link),
            "rename replace": functools.partial(self._move, self.layer.rename),
            "remove unlink": functools.partial(self._remove, self.layer.remove_file),
            "rmdir": functools.partial(self._remove, self.layer.remove_folder),
            "truncate": self._truncate,
            "chmod chown utime setxattr removexattr chflags": functools.partial(self._set, follows_link=True),
            "lchmod lchown lchflags": functools.partial(self._set, follows_link=False),
            "chdir": self._chdir,
            "getcwd getcwdb": self._getcwd,
        }
        for names, replacement in by_names.items():
            yield from (Hook("os", name, replacement) for name in names.split())
        yield Hook("io", "open", self._open_file)
        yield Hook("io", "FileIO", self._open_raw)
        yield Hook("io", "open_code", self._open_code)

    def find(self, path: Any, dir_fd: int | None = None, follows_link: bool = True) -> Node:
        text = os.fsdecode(path)
        if not text:
            raise FileNotFoundError(2, os.strerror(2))
        if dir_fd is not None and not os.path.isabs(text):
            text = os.path.join(self._folder_of(dir_fd), text)
        return self.layer.find(text, follows_link)

    def note_open(self, path: Any, use: Use) -> None:
        if self.on_open is not None and use in ("read", "change"):
            self.on_open(os.fsdecode(path))

    def working_place(self, path: Any) -> str:
        """Where a process has to be, to be in that folder."""
        with naming(path):
            entry = self.find(path)
            return entry.place if entry.real == entry.path or not entry.is_folder else self.layer.own_folder(entry)

    def _folder_of(self, descriptor: int) -> str:
        if (path := self._folders.get(descriptor)) is not None:
            with contextlib.suppress(OSError):
                if os.path.samestat(os.fstat(descriptor), self._stat(self.layer.find(path).place)):
                    return path
        return self._readlink(f"/proc/self/fd/{descriptor}")

    def _open_descriptor(
        self, original: Any, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None
    ) -> int:
        use = _use_of(flags)
        if not flags & os.O_WRONLY:
            self.note_open(path, use)
        with naming(path):
            entry = self.find(path, dir_fd, follows_link=use != "create" and not flags & _NO_FOLLOW)
            if _NAMELESS is not None and flags & _NAMELESS == _NAMELESS and entry.is_folder:
                place = self.layer.own_folder(entry)
            elif self._lets_append and flags & os.O_APPEND and entry.is_untouched:
                place = entry.path
            else:
                place = self.layer.place_for(entry, use)
            descriptor: int = original(place, flags, mode)
        if entry.is_folder:
            self._folders[descriptor] = entry.path
        return descriptor

    def _opener(self, path: Any, flags: int) -> int:
        return self._open_descriptor(self._open, path, flags, 0o666)

    def _open_file(self, original: Any, file: Any, *args: Any, **kwargs: Any) -> Any:
        """By way of an opener, so that the file's `name` is the one that the program gave."""
        if not isinstance(file, int) and len(args) < 7 and kwargs.get("opener") is None:
            kwargs["opener"] = self._opener
        return original(file, *args, **kwargs)

    def _open_raw(self, original: Any, file: Any, mode: str = "r", closefd: bool = True, opener: Any = None) -> Any:
        return original(file, mode, closefd, opener or self._opener)

    def _open_code(self, original: Any, path: str) -> Any:
        self.note_open(path, "read")
        with naming(path):
            return original(self.layer.whole(self.find(path)))

    def _look(self, original: Any, path: Any, *args: Any, follows_link: bool, **kwargs: Any) -> Any:
        if isinstance(path, int) or self.layer.is_empty:
            return original(path, *args, **kwargs)
        try:
            with naming(path):
                entry = self.find(path, kwargs.pop("dir_fd", None), kwargs.get("follow_symlinks", follows_link))
                return original(_like(path, entry.place), *args, **kwargs)
        except OSError:
            if original.__name__ == "access":
                return False
            raise

    def _listed(self, path: Any) -> Node | None:
        """None if the system's own listing of `path` is the right one."""
        if self.layer.is_empty:
            return None
        spelled = "." if path is None else path
        entry = self.find(self._folder_of(path) if isinstance(path, int) else spelled)
        with contextlib.suppress(OSError):
            if entry.is_untouched and os.path.samestat(self._stat(spelled), self._stat(entry.path)):
                return None
        return entry

    def _listdir(self, original: Any, path: Any = None) -> Any:
        with naming(path):
            if (entry := self._listed(path)) is None:
                return original(path)
            return [_like(path, name) for name in self.layer.names_in(entry)]

    def _scandir(self, original: Any, path: Any = None) -> Any:
        if self.layer.is_empty:
            return original(path)
        spelled = "" if isinstance(path, int) else os.fsdecode("." if path is None else path)
        folder = self._folder_of(path) if isinstance(path, int) else os.path.join(os.getcwd(), spelled)

        def listed(name: Any) -> _Listed:
            text = os.fsdecode(name)
            return _Listed(_like(path, text), _like(path, os.path.join(spelled, text)), os.path.join(folder, text))

        with naming(path):
            if (entry := self._listed(path)) is not None:
                return _Listing(map(listed, self.layer.names_in(entry)))
            with original(path) as real:
                # A link may lead to a file that has changed.
                return _Listing(iter([listed(each.name) if each.is_symlink() else each for each in real]))

    def _create(self, original: Any, path: Any, *args: Any, dir_fd: int | None = None, **kwargs: Any) -> None:
        with naming(path):
            entry = self.find(os.fsdecode(path).rstrip(os.sep) or path, dir_fd, follows_link=False)
            original(self.layer.place_for(entry, "create"), *args, **kwargs)

    def _symlink(self, original: Any, src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
        self._create(functools.partial(original, src), dst, *args, **kwargs)

    def _move(
        self,
        action: Callable[[Node, Node], None],
        original: Any,
        src: Any,
        dst: Any,
        *,
        src_dir_fd: int | None = None,
        dst_dir_fd: int | None = None,
        follow_symlinks: bool = False,
    ) -> None:
        with naming(src, dst):
            action(self.find(src, src_dir_fd, follow_symlinks), self.find(dst, dst_dir_fd, follows_link=False))

    def _remove(self, action: Callable[[Node], None], original: Any, path: Any, *, dir_fd: int | None = None) -> None:
        with naming(path):
            action(self.find(path, dir_fd, follows_link=False))

    def _truncate(self, original: Any, path: Any, length: int) -> None:
        with naming(path):
            use: Use = "change" if length else "replace"
            original(path if isinstance(path, int) else self.layer.place_for(self.find(path), use), length)

    def _set(self, original: Any, path: Any, *args: Any, follows_link: bool, **kwargs: Any) -> None:
        """A mode, an owner or a time."""
        if isinstance(path, int):
            if self._is_writable(path):
                original(path, *args, **kwargs)
            return
        with naming(path):
            entry = self.find(path, kwargs.pop("dir_fd", None), kwargs.get("follow_symlinks", follows_link))
            if entry.place == entry.own:
                original(entry.own, *args, **kwargs)
            elif stat.S_ISREG(entry.mode) and self._stat(entry.place).st_size <= _COPIED_FOR_METADATA_BYTES:
                original(self.layer.place_for(entry, "change"), *args, **kwargs)

    def _is_writable(self, descriptor: int) -> bool:
        """A real file is only ever open for reading."""
        try:
            os.write(descriptor, b"")
        except OSError:
            return False
        return True

    def _chdir(self, original: Any, path: Any) -> None:
        place = self.working_place(self._folder_of(path) if isinstance(path, int) else path)
        with naming(path):
            original(place)

    def _getcwd(self, original: Any) -> Any:
        folder = original()
        return _like(folder, self.layer.as_seen(os.fsdecode(folder)))


class _Listed:
    """An `os.DirEntry`, which cannot be made from Python."""

    def __init__(self, name: Any, path: Any, whole_path: str) -> None:
        self.name, self.path, self._whole_path = name, path, whole_path

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._whole_path, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self._whole_path) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self._whole_path) and (follow_symlinks or not self.is_symlink())

    def is_symlink(self) -> bool:
        return os.path.islink(self._whole_path)

    def is_junction(self) -> bool:
        return False


class _Listing:
    """What `os.scandir` returns."""

    def __init__(self, entries: Iterator[_Listed]) -> None:
        self._entries = entries

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> _Listed:
        return next(self._entries)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())


@contextlib.contextmanager
def naming(path: Any, second: Any = None) -> Iterator[None]:
    """An error names the paths that the program gave, and none in the layer."""
    try:
        yield
    except OSError as error:
        error.filename = os.fspath(path) if isinstance(path, os.PathLike) else path
        if second is not None:
            error.filename2 = os.fspath(second)
        raise


def _use_of(flags: int) -> Use:
    if not flags & _WRITING:
        return "read"
    if flags & os.O_CREAT and flags & os.O_EXCL:
        return "create"
    return "replace" if flags & os.O_TRUNC else "change"


def _like(given: Any, text: str) -> Any:
    """A call that is given bytes answers in bytes."""
    is_bytes = isinstance(os.fspath(given) if isinstance(given, os.PathLike) else given, bytes)
    return os.fsencode(text) if is_bytes else text
