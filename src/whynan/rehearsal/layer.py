"""A copy-on-write layer over the whole file system. All its state is on disk, so that processes can share it.

`files/` mirrors each path that was written. Whatever it lacks is looked up among the real files, unless a mark says
otherwise: `.whynan-marks/NAME` holds the real path that NAME was renamed from, or nothing if NAME was deleted. Marks
lie inside the mirrored folder, so they move with it. A real file is copied only when it is opened to be changed.
"""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Literal, NamedTuple

# What a call is about to do with a file: read it, write it from its start, edit it, or make it only if it is new.
Use = Literal["read", "replace", "change", "create"]

_MARKS = ".whynan-marks"
# Devices and the kernel's own files hold no user's data, and their links cannot be followed by name.
_SYSTEM_FOLDERS, _SHARED_MEMORY = ("/dev/", "/proc/", "/sys/"), "/dev/shm/"
_MOST_LINKS = 40
_BLOCK_BYTES = 1 << 20
_BINARY = getattr(os, "O_BINARY", 0)
_OWN_CALLS = (
    "access", "chmod", "getcwd", "link", "listdir", "lstat", "mkdir", "open", "readlink", "replace", "rmdir", "symlink",
    "unlink", "utime",
)  # fmt: skip


class Node(NamedTuple):
    """One name, as a program in the rehearsal sees it. A mode of 0 means that nothing is there."""

    # Absolute, and free of links.
    path: str
    # Its place in the layer.
    own: str
    own_mode: int
    # The real file or folder behind it.
    real: str | None
    real_mode: int

    @property
    def mode(self) -> int:
        return self.own_mode or self.real_mode

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def is_direct(self) -> bool:
        """Whether the layer leaves it alone, as it does a device."""
        return self.own == self.path

    @property
    def is_untouched(self) -> bool:
        return self.is_direct or (not self.own_mode and self.real == self.path)

    @property
    def place(self) -> str:
        """Where it is read. A folder that is in both places keeps the real one's times and inode."""
        if self.real is None or not self.real_mode:
            return self.own
        return self.own if self.own_mode and not self.is_folder else self.real


class Layer:
    """The layer in `folder`, which is made at the first write. Paths that begin as one of `direct` are left alone."""

    def __init__(self, folder: str, direct: tuple[str, ...] = ()) -> None:
        # As they are now, since a view is about to replace them.
        self._os = SimpleNamespace(**{name: getattr(os, name) for name in _OWN_CALLS})
        self.folder = os.path.realpath(folder)
        self.files = os.path.join(self.folder, "files")
        # A short name for the mirror of the temporary folder. A socket's path may have only about 100 characters.
        self.temporary = os.path.join(self.folder, "tmp")
        self._direct = (self.folder + os.sep, *direct)
        self._temporary_target = self._os.readlink(self.temporary) if os.path.islink(self.temporary) else None

    @property
    def is_empty(self) -> bool:
        return not self._os.access(self.files, os.F_OK)

    def mirror_temporary_folder(self, real: str) -> None:
        """Native tools are given that mirror, so that they and Python see one another's temporary files."""
        self._temporary_target = self.own_folder(self.find(real))
        self._os.symlink(self._temporary_target, self.temporary, target_is_directory=True)

    def as_seen(self, path: str) -> str:
        """A path into the mirror stands for the path that it mirrors."""
        if self._temporary_target is not None and (path + os.sep).startswith(self.temporary + os.sep):
            path = self._temporary_target + path.removeprefix(self.temporary)
        if not (path + os.sep).startswith(self.files + os.sep):
            return path
        inside = path.removeprefix(self.files)
        return f"{inside[1]}:{inside[2:] or os.sep}" if os.name == "nt" else inside or os.sep

    def find(self, path: str, follows_link: bool = True, links_followed: int = 0) -> Node:
        """Resolve `path` as the kernel would. Only its last name may be missing."""
        if not os.path.isabs(path):
            path = os.path.join(self._os.getcwd(), path)
        drive, rest = os.path.splitdrive(self.as_seen(os.path.abspath(path) if os.name == "nt" else path))
        names = [name for name in rest.split(os.sep) if name not in ("", ".")]
        follows_link |= rest.endswith((os.sep, os.sep + "."))
        mirror = os.path.join(self.files, drive.rstrip(":")).rstrip(os.sep)
        trail = [Node(drive + os.sep, mirror, self._mode_of(mirror), drive + os.sep, stat.S_IFDIR)]
        for position, name in enumerate(names, 1):
            parent = trail[-1]
            if not parent.is_folder:
                raise error_of(errno.ENOTDIR if parent.mode else errno.ENOENT)
            if name == "..":
                trail = trail[:-1] or trail
                continue
            entry = self._child(parent, name)
            if self._is_direct(entry.path):
                whole = os.path.join(entry.path, *names[position:])
                if self.as_seen(whole) != whole:
                    return self.find(whole, follows_link, links_followed)
                return Node(whole, whole, self._mode_of(whole), None, 0)
            if stat.S_ISLNK(entry.mode) and (follows_link or position < len(names)):
                if links_followed >= _MOST_LINKS:
                    raise error_of(errno.ELOOP)
                target = os.path.join(parent.path, self._os.readlink(entry.place), *names[position:])
                return self.find(target, follows_link, links_followed + 1)
            trail.append(entry)
        return trail[-1]

    def _is_direct(self, path: str) -> bool:
        is_system = path.startswith(_SYSTEM_FOLDERS) and not (path + "/").startswith(_SHARED_MEMORY)
        return is_system or (path + os.sep).startswith(self._direct)

    def _child(self, parent: Node, name: str) -> Node:
        own, own_mode = parent.own + os.sep + name, 0
        real = parent.real.rstrip(os.sep) + os.sep + name if parent.real and parent.real_mode else None
        if parent.own_mode:
            own_mode = self._mode_of(own)
            if self._os.access(mark := _mark_of(own), os.F_OK):
                real = os.fsdecode(b"".join(self._blocks(mark))) or None
        real_mode = 0 if real is None else self._mode_of(real)
        return Node(parent.path.rstrip(os.sep) + os.sep + name, own, own_mode, real, real_mode)

    def _mode_of(self, place: str) -> int:
        try:
            return int(self._os.lstat(place).st_mode)
        except (FileNotFoundError, NotADirectoryError):
            return 0

    def names_in(self, folder: Node) -> list[str]:
        if not folder.own_mode or not folder.is_folder:
            return list(self._os.listdir(folder.place))
        names = dict.fromkeys(self._os.listdir(folder.real) if folder.real_mode else ())
        own = self._os.listdir(folder.own)
        for name in self._os.listdir(os.path.join(folder.own, _MARKS)) if _MARKS in own else ():
            if self._child(folder, name).real_mode:
                names[name] = None
            else:
                names.pop(name, None)
        return list(names | dict.fromkeys(name for name in own if name != _MARKS))

    def place_for(self, entry: Node, use: Use) -> str:
        """Where a call that uses the file in that way has to be sent."""
        if use == "read" or entry.is_direct:
            return entry.place
        if use == "create" and entry.mode:
            raise error_of(errno.EEXIST)
        if entry.own_mode or (entry.real_mode and not stat.S_ISREG(entry.real_mode)):
            return entry.place
        self._make_folders(os.path.dirname(entry.own))
        if entry.real is not None and entry.real_mode:
            self._copy(entry.real, entry.own, with_contents=use == "change")
        return entry.own

    def own_folder(self, folder: Node) -> str:
        self._make_folders(folder.own)
        return folder.own

    def whole(self, entry: Node) -> str:
        """A path under which native code, which knows nothing of the layer, reads what the program would."""
        if entry.is_untouched:
            return entry.path
        if not (entry.real_mode or entry.is_folder) or (entry.own_mode and not entry.is_folder):
            return entry.own
        # Links, since a real path that has been renamed no longer means that file.
        holder = self._scratch_name()
        self._os.mkdir(holder)
        return self._linked(entry, os.path.join(holder, os.path.basename(entry.path)))

    def _linked(self, entry: Node, link: str) -> str:
        if not (entry.is_folder and entry.own_mode):
            self._os.symlink(entry.place, link)
            return link
        self._os.mkdir(link)
        for name in self.names_in(entry):
            self._linked(self._child(entry, name), os.path.join(link, name))
        return link

    def remove_file(self, entry: Node) -> None:
        if not entry.mode or entry.is_folder:
            raise error_of(errno.EISDIR if entry.mode else errno.ENOENT)
        self._forget_real(entry)
        if entry.own_mode:
            self._os.unlink(entry.own)

    def remove_folder(self, entry: Node) -> None:
        if not entry.is_folder:
            raise error_of(errno.ENOTDIR if entry.mode else errno.ENOENT)
        if self.names_in(entry):
            raise error_of(errno.ENOTEMPTY)
        self._forget_real(entry)
        if self._mode_of(marks := os.path.join(entry.own, _MARKS)):
            for name in self._os.listdir(marks):
                self._os.unlink(os.path.join(marks, name))
            self._os.rmdir(marks)
        if entry.own_mode:
            self._os.rmdir(entry.own)

    def rename(self, source: Node, target: Node) -> None:
        """Copies nothing. A file that is being replaced is never missing meanwhile."""
        if not source.mode:
            raise error_of(errno.ENOENT)
        if source.path == target.path:
            return
        if target.path.startswith(source.path + os.sep):
            raise error_of(errno.EINVAL)
        if target.mode and source.is_folder != target.is_folder:
            raise error_of(errno.EISDIR if target.is_folder else errno.ENOTDIR)
        if target.is_folder:
            self.remove_folder(target)
        self._make_folders(os.path.dirname(target.own))
        if source.place == source.own:
            self._forget_real(source)
            self._os.replace(source.own, target.own)
            return
        if target.is_direct:
            raise error_of(errno.EXDEV)
        self._mark(target, source.place)
        if source.own_mode:
            self._os.replace(source.own, target.own)
        elif target.own_mode and not target.is_folder:
            self._os.unlink(target.own)
        self._forget_real(source)

    def link(self, source: Node, target: Node) -> None:
        """A second name for a real file is a mark, since a write through a true link would reach that file."""
        place = self.place_for(target, "create")
        if source.place == source.own:
            self._os.link(source.own, place)
        elif source.is_folder or target.is_direct:
            raise error_of(errno.EPERM)
        else:
            self._mark(target, source.place)

    def changes(self) -> Iterator[tuple[str, bool]]:
        """Each path that differs from the real files, and whether there is a file for it in the layer."""
        for parent, folders, names in os.walk(self.files):
            is_marks = os.path.basename(parent) == _MARKS
            seen = self.as_seen(os.path.dirname(parent) if is_marks else parent)
            folders.sort()
            yield from ((os.path.join(seen, name), not is_marks) for name in sorted(names))

    def _forget_real(self, entry: Node) -> None:
        if entry.real_mode:
            self._mark(entry, "")

    def _mark(self, entry: Node, real: str) -> None:
        mark, scratch = _mark_of(entry.own), self._scratch_name()
        self._make_folders(os.path.dirname(mark))
        with open(self._os.open(scratch, os.O_WRONLY | os.O_CREAT | _BINARY, 0o600), "wb") as file:
            file.write(os.fsencode(real))
        self._os.replace(scratch, mark)

    def _copy(self, real: str, own: str, with_contents: bool) -> None:
        status, scratch = self._os.lstat(real), self._scratch_name()
        try:
            with open(self._os.open(scratch, os.O_WRONLY | os.O_CREAT | _BINARY, 0o600), "wb") as copy:
                for block in self._blocks(real) if with_contents else ():
                    # A memory map is often one large hole, and stays so.
                    if block.count(0) == len(block):
                        copy.seek(len(block), os.SEEK_CUR)
                    else:
                        copy.write(block)
                copy.truncate()
            self._os.chmod(scratch, stat.S_IMODE(status.st_mode))
            self._os.utime(scratch, ns=(status.st_atime_ns, status.st_mtime_ns))
            # Not a rename: another rank may have made its copy first, and be writing to it.
            with contextlib.suppress(FileExistsError):
                self._os.link(scratch, own)
        finally:
            with contextlib.suppress(OSError):
                self._os.unlink(scratch)

    def _blocks(self, place: str) -> Iterator[bytes]:
        descriptor = self._os.open(place, os.O_RDONLY | _BINARY)
        try:
            while block := os.read(descriptor, _BLOCK_BYTES):
                yield block
        finally:
            os.close(descriptor)

    def _scratch_name(self) -> str:
        self._make_folders(folder := os.path.join(self.folder, "scratch"))
        return os.path.join(folder, os.urandom(8).hex())

    def _make_folders(self, place: str) -> None:
        if not self._mode_of(place):
            self._make_folders(os.path.dirname(place))
            with contextlib.suppress(FileExistsError):
                self._os.mkdir(place, 0o700)


def _mark_of(own: str) -> str:
    folder, _, name = own.rpartition(os.sep)
    return f"{folder}{os.sep}{_MARKS}{os.sep}{name}"


def error_of(code: int) -> OSError:
    return OSError(code, os.strerror(code))
