"""Start a Python program by forking a process that has torch loaded, which takes 0.1 s in place of several seconds.

The program gets its own arguments, folder, environment and streams, and runs `sitecustomize`. If it is whynan's
launcher, or torchrun, what it starts is forked in turn, as a true child: signals and the fence reach it as usual. What
cannot be forked is really started: spawned workers, and other interpreters or flags.
"""

import atexit
import contextlib
import functools
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import zlib
from pathlib import Path

from fast_start.server import READ_AT_START, is_plain_python, variables_read_at_start

_SERVER = Path(__file__).with_name("server.py")
# Under a generated name, so that whynan takes none of the server's frames for the user's.
_BOOT = f"exec(compile(open({str(_SERVER)!r}).read(), '<fast start>', 'exec')); serve(*sys.argv[1:])"
# Whether whynan prints any depends on the machine's speed, so no test gets to see one.
_NOTE_OF_PROGRESS = re.compile(r"whynan: .* s into the diagnosis\)\n")
_FRAMEWORK = re.compile(rb"^\s*(from|import) (lightning|transformers|accelerate|diffusers|peft)\b", re.MULTILINE)
# A variable for programs on a real card. Some imports start its driver, which does not survive a fork.
NEVER_FORK = "FAST_START_OFF"
_SHARED_FOLDER, _LIFELINE = "FAST_START_FOLDER", "lifeline"
_starting, _servers = threading.Lock(), []


def run(command, cwd, environment, stdin="", timeout=240, merges_streams=False, is_real=False):
    """Like `subprocess.run`. Whatever the command has started is ended with it."""
    command = list(map(str, command))
    with tempfile.TemporaryFile() as source:
        source.write(stdin.encode())
        source.seek(0)
        out, err = _Pipe(), _Pipe()
        streams = source, out.end, out.end if merges_streams else err.end
        is_forked = not is_real and sys.platform == "linux" and is_plain_python(command)
        is_forked &= "PYTHONIOENCODING" not in environment and NEVER_FORK not in environment
        try:
            status = (_forked if is_forked else _started)(command, cwd, environment, streams, timeout)
        finally:
            texts = [_NOTE_OF_PROGRESS.sub("", pipe.text()) for pipe in (out, err)]
    if status is None:
        raise subprocess.TimeoutExpired(command, timeout, *texts)
    return subprocess.CompletedProcess(command, status, *texts)


class _Pipe:
    """Not a file, which a test's limit on the size of files would cut short."""

    def __init__(self):
        source, destination = os.pipe()
        self.end, self._blocks = open(destination, "wb"), []  # noqa: SIM115
        self._reader = threading.Thread(target=self._read, args=(source,), daemon=True)
        self._reader.start()

    def _read(self, source):
        while block := os.read(source, 1 << 16):
            self._blocks.append(block)
        os.close(source)

    def text(self):
        self.end.close()
        self._reader.join(5)  # A daemon that the program has left may hold the pipe open.
        return b"".join(self._blocks).decode(errors="replace").replace("\r\n", "\n")


def _started(command, cwd, environment, streams, timeout):
    source, out, err = streams
    with subprocess.Popen(
        command, cwd=cwd, env=environment, stdin=source, stdout=out, stderr=err, start_new_session=True
    ) as process:
        try:
            return process.wait(timeout)
        except subprocess.TimeoutExpired:
            return None
        finally:
            _end_group(process.pid) if os.name == "posix" else process.kill()


def _forked(command, cwd, environment, streams, timeout):
    umask = os.umask(0o022)
    os.umask(umask)
    request = {"command": command, "cwd": os.path.abspath(cwd), "environment": dict(environment), "umask": umask}
    with _starting:
        address = _server(frozenset(variables_read_at_start(environment).items()), _uses_a_framework(cwd))
    with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rw") as channel:
        connection.connect(address)
        socket.send_fds(connection, [b"!"], [stream.fileno() for stream in streams])
        print(json.dumps(request), file=channel, flush=True)
        process = int(channel.readline())
        connection.settimeout(timeout)
        try:
            return int(channel.readline())
        except TimeoutError:
            return None
        finally:
            _end_group(process)


def _end_group(process):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process, signal.SIGKILL)


def _uses_a_framework(folder):
    return any(_FRAMEWORK.search(path.read_bytes()) for path in Path(folder).glob("*.py") if path.is_file())


@functools.cache
def share_servers():
    """With the processes that this one starts, such as pytest's workers. The servers end when this process does."""
    folder = tempfile.TemporaryDirectory(prefix="fast-start-")
    os.mkfifo(lifeline := os.path.join(folder.name, _LIFELINE))
    os.open(lifeline, os.O_RDWR)
    atexit.register(folder.cleanup)
    os.environ[_SHARED_FOLDER] = folder.name


@functools.cache
def _server(variables, with_frameworks):
    """Its address. Whichever process needs it first starts it."""
    import fcntl

    if not os.path.isdir(os.environ.get(_SHARED_FOLDER, "")):
        share_servers()
    shared = Path(os.environ[_SHARED_FOLDER])
    folder = shared / f"{zlib.crc32(repr((sys.executable, sorted(variables), with_frameworks)).encode()):x}"
    folder.mkdir(exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "socket").exists():
            _start_server(folder, shared / _LIFELINE, variables, with_frameworks)
    return str(folder / "socket")


def _start_server(folder, lifeline, variables, with_frameworks):
    environment = {name: value for name, value in os.environ.items() if not name.startswith((*READ_AT_START, "WHYNAN"))}
    with open(lifeline, "rb") as open_until_the_end:
        server = subprocess.Popen(
            [sys.executable, "-c", _BOOT, str(folder / "socket"), "frameworks" if with_frameworks else ""],
            env=environment | dict(variables) | {"OMP_NUM_THREADS": "1"},
            cwd=folder,
            stdin=open_until_the_end,
            stdout=subprocess.PIPE,
        )
    _servers.append(server)
    assert b"ready\n" in iter(server.stdout.readline, b""), "the fork server did not start"
