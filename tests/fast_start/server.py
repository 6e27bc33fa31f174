"""The process that has torch loaded, and what a fork of it does to become a new Python."""

import atexit
import contextlib
import ctypes
import gc
import importlib
import importlib.machinery
import importlib.util
import io
import json
import linecache
import os
import pkgutil
import re
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import types
import weakref
from pathlib import Path

PRELOADED = """numpy.random torch torch._dynamo torch.fx.experimental.symbolic_shapes torch.distributed.fsdp
torch.distributed.launcher.api torch.distributed.elastic.rendezvous.c10d_rendezvous_backend
jinja2 msgspec rich.progress"""
FRAMEWORKS = """lightning accelerate transformers.trainer transformers.models.auto.modeling_auto
transformers.models.llama.modeling_llama diffusers.models.autoencoders.autoencoder_kl"""
# What a watched process and its diagnosis load.
WATCHING = "child.arming child.process rehearsal.whole_process investigate session.publishing report.page"
DIE_WITH_PARENT = 1
HIDDEN = ("torch", "lightning", "accelerate", "transformers", "peft", "diffusers")
# Python and the packages read these as they start, which a fork cannot do again.
READ_AT_START = ("PYTHON", "TORCH_", "ATEN_", "MKL_", "ONEDNN_", "STANDIN_", "LD_PRELOAD")
IMITATED = ("PYTHONPATH", "PYTHONHASHSEED", "PYTHONUNBUFFERED", "PYTHONDONTWRITEBYTECODE", "TORCH_EXTENSIONS_DIR")


def is_plain_python(command):
    words = without_flags(command)
    return command[0] == sys.executable and bool(words) and (words[0] in ("-m", "-c") or words[0].endswith(".py"))


def without_flags(command):
    return command[2:] if command[1:2] in (["-P"], ["-u"]) else command[1:]


def variables_read_at_start(environment):
    """A server can be forked only for programs that agree with it in these."""
    found = {name: environment[name] for name in environment if name.startswith(READ_AT_START) and name not in IMITATED}
    for folder in environment.get("PYTHONPATH", "").split(os.pathsep):
        if os.path.exists(os.path.join(folder, "standin.py")):
            found["PYTHONPATH"] = folder
    return found


class Preloaded:
    """Keeps torch out of sight until a program imports it, since that is when whynan starts to watch."""

    def __init__(self, variables, whynan):
        self.variables, self.whynan = variables, whynan
        self.hidden = {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] in HIDDEN}
        self.specs = {name: self.hidden[name].__spec__ for name in HIDDEN if name in self.hidden}
        self.path = [folder for folder in sys.path if folder not in ("", variables.get("PYTHONPATH"))]
        self.finders = [self, *sys.meta_path]

    def find_spec(self, name, path=None, target=None):
        if name not in self.specs:
            return None
        spec = importlib.machinery.ModuleSpec(name, self, origin=self.specs[name].origin)
        spec.submodule_search_locations = self.specs[name].submodule_search_locations
        return spec

    def create_module(self, spec):
        return self.hidden[spec.name]

    def exec_module(self, module):
        module.__spec__ = self.specs[module.__name__]
        module.__loader__ = module.__spec__.loader
        if module.__name__ == "torch":
            sys.modules.update(self.hidden)
            module.seed()
        else:
            importlib.import_module("torch")


class PreloadedWhynan:
    """Gives a watched process whynan's modules as they were just after import. The launcher loads its own."""

    def __init__(self):
        for name in WATCHING.split():
            importlib.import_module(f"whynan.{name}")
        page = sys.modules["whynan.report.page"]
        for template in Path(page.__file__).with_name("templates").glob("*.html"):
            page._environment().get_template(template.name)
        self.modules = {name: sys.modules.pop(name) for name in list(sys.modules) if name.startswith("whynan.")}
        self.specs = {name: module.__spec__ for name, module in self.modules.items()}

    def install(self):
        places = self.modules["whynan.source.places"]
        places.START_FOLDER = places.find_start_folder()
        sys.meta_path.insert(0, self)

    def find_spec(self, name, path=None, target=None):
        return importlib.machinery.ModuleSpec(name, self) if name in self.modules else None

    def create_module(self, spec):
        return self.modules[spec.name]

    def exec_module(self, module):
        module.__spec__ = self.specs[module.__name__]
        sys.modules.update(self.modules)


def serve(address, with_frameworks):
    variables = variables_read_at_start(os.environ)
    for name in f"{PRELOADED} {FRAMEWORKS if with_frameworks else ''}".split():
        # An environment of tests/stacks has only some of the frameworks.
        if importlib.util.find_spec(name.partition(".")[0]) is not None:
            importlib.import_module(name)
    whynan = PreloadedWhynan()
    preloaded = Preloaded(variables, whynan)
    gc.collect()
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        listener.listen()
        print("ready", flush=True)
        while listener in select.select([listener, sys.stdin], [], [])[0]:
            with listener.accept()[0] as connection:
                if not os.fork():
                    try:
                        answer(connection, preloaded)
                    finally:
                        os._exit(0)
    os._exit(0)


def answer(connection, preloaded):
    """Tell the client the program's process id, and later its exit status."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    streams = socket.recv_fds(connection, 1, 3)[1]
    channel = connection.makefile("rw")
    request = json.loads(channel.readline())
    if not (process := os.fork()):
        os.setsid()
        os.umask(request["umask"])
        become(preloaded, request["command"], request["cwd"], request["environment"], streams)
    print(process, file=channel, flush=True)
    print(os.waitstatus_to_exitcode(os.waitpid(process, 0)[1]), file=channel, flush=True)


def become(preloaded, command, cwd, environment, streams):
    """Never returns."""
    status = 70
    try:
        adopt_streams(streams, "PYTHONUNBUFFERED" in environment or command[1] == "-u")
        os.chdir(cwd or ".")
        os.environ.clear()
        os.environ.update(environment)
        forget_the_past(preloaded)
        words = without_flags(command)
        sys.orig_argv = command
        sys.argv = [words[0], *words[2:]] if words[0] in ("-m", "-c") else words
        if words[:2] == ["-m", "whynan"]:
            fork_jobs(preloaded)
        elif words[:2] == ["-m", "torch.distributed.run"]:
            fork_ranks(preloaded, int(re.search(r"--nproc.per.node[= ](\d+)", " ".join(words))[1]))
        with contextlib.suppress(ImportError):
            importlib.import_module("sitecustomize")
        status = run_main(words, is_path_safe=command[1] == "-P")
        status = finish(status)
    except BaseException:
        sys.__excepthook__(*sys.exc_info())
    finally:
        os._exit(status)


def adopt_streams(streams, is_unbuffered):
    for number, descriptor in enumerate(streams):
        if descriptor >= 0:
            os.dup2(descriptor, number)
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))
    # The objects of the process that was forked stay alive, so that none closes a descriptor that is in use again.
    gc.freeze()
    become.abandoned = sys.stdin, sys.stdout, sys.stderr, getattr(become, "abandoned", None)
    sys.stdin = sys.__stdin__ = open(0, closefd=False)  # noqa: SIM115
    for number, name in ((1, "stdout"), (2, "stderr")):
        binary = open(number, "wb", buffering=0 if is_unbuffered else -1, closefd=False)  # noqa: SIM115
        errors = "backslashreplace" if number == 2 else "strict"
        by_line = number == 2 or os.isatty(number)
        stream = io.TextIOWrapper(binary, errors=errors, line_buffering=by_line, write_through=is_unbuffered)
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)


def forget_the_past(preloaded):
    become.old_modules = dict(sys.modules), getattr(become, "old_modules", None)
    for name in [name for name in sys.modules if name.split(".")[0] in ("whynan", "sitecustomize")]:
        del sys.modules[name]
    sys.meta_path[:] = preloaded.finders
    if "WHYNAN_RUN" in os.environ:
        preloaded.whynan.install()
    sys.path[:] = [*filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)), *preloaded.path]
    sys.path_importer_cache.clear()
    sys.modules["__main__"] = types.ModuleType("__main__")
    sys.dont_write_bytecode = "PYTHONDONTWRITEBYTECODE" in os.environ
    sys.modules["numpy.random"].seed()
    linecache.clearcache()
    tempfile.tempdir = None
    atexit._clear()
    atexit.register(sys.modules["logging"].shutdown)
    weakref.finalize._registry.clear()
    weakref.finalize._registered_with_atexit = False
    if (processes := sys.modules.get("multiprocessing.util")) is not None:
        atexit.register(processes._exit_function)
    subprocess._fork_exec, subprocess._USE_POSIX_SPAWN = REAL_START
    threading.current_thread().name, threading.current_thread()._daemonic = "MainThread", False
    signal.signal(signal.SIGINT, signal.default_int_handler)


REAL_START = getattr(subprocess, "_fork_exec", None), getattr(subprocess, "_USE_POSIX_SPAWN", False)


def fork_jobs(preloaded):
    """In whynan's launcher, which leaves torch alone, a job can be a fork too."""

    def fork_exec(arguments, *rest):
        command, cwd, environment, streams = parts_of_start(arguments, rest)
        is_job = "WHYNAN_RUN" in environment and "torch" not in sys.modules
        if not (is_job and is_plain_python(command) and variables_read_at_start(environment) == preloaded.variables):
            return REAL_START[0](arguments, *rest)
        if not (process := os.fork()):
            become(preloaded, command, cwd, environment, streams)
        return process

    subprocess._fork_exec, subprocess._USE_POSIX_SPAWN = fork_exec, False


def fork_ranks(preloaded, count):
    """torchrun imports torch, so its ranks are forked before it starts, and wait to be told what to run."""
    waiting = []
    for _ in range(count):
        source, destination = os.pipe()
        if not (process := os.fork()):
            for descriptor in (destination, *(pipe for _, pipe in waiting)):
                os.close(descriptor)
            with open(source) as order:
                if not (text := order.read()):
                    os._exit(0)
            os.setsid()
            ctypes.CDLL(None).prctl(DIE_WITH_PARENT, signal.SIGKILL)
            become(preloaded, *json.loads(text), (-1, -1, -1))
        os.close(source)
        waiting.append((process, destination))

    def fork_exec(arguments, *rest):
        command, cwd, environment, streams = parts_of_start(arguments, rest)
        if not (waiting and "LOCAL_RANK" in environment and is_plain_python(command) and max(streams) < 0):
            return REAL_START[0](arguments, *rest)
        process, destination = waiting.pop()
        with open(destination, "w") as order:
            json.dump([command, cwd, environment], order)
        return process

    subprocess._fork_exec, subprocess._USE_POSIX_SPAWN = fork_exec, False


def parts_of_start(arguments, rest):
    """The command, folder, environment and streams, from the arguments of `subprocess._fork_exec`."""
    environment = dict(os.fsdecode(each).split("=", 1) for each in rest[4] or ())
    return list(map(os.fsdecode, arguments)), rest[3], environment, (rest[5], rest[8], rest[10])


def run_main(words, is_path_safe):
    """The exit status, or a signal's negative number."""
    main = vars(sys.modules["__main__"])
    try:
        if words[0] == "-m":
            sys.path[:0] = [] if is_path_safe else [os.getcwd()]
            runpy._run_module_as_main(words[1])
        elif words[0] == "-c":
            sys.path[:0] = [] if is_path_safe else [""]
            exec(compile(words[1], "<string>", "exec", dont_inherit=True), main)
        elif pkgutil.get_importer(script := os.path.join(os.getcwd(), words[0])) is not None:
            sys.path.insert(0, script)
            runpy._run_module_as_main("__main__", alter_argv=False)
        else:
            sys.path[:0] = [] if is_path_safe else [os.path.dirname(os.path.realpath(script))]
            loader = importlib.machinery.SourceFileLoader("__main__", script)
            main.update(__file__=script, __loader__=loader, __cached__=None)
            exec(compile(loader.get_data(script), script, "exec", dont_inherit=True), main)
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            return (stop.code or 0) % 256
        print(stop.code, file=sys.stderr)
        return 1
    except BaseException as error:
        failure = error.with_traceback(error.__traceback__.tb_next)
    else:
        return 0
    sys.last_type, sys.last_value, sys.last_traceback = type(failure), failure, failure.__traceback__
    sys.excepthook(sys.last_type, failure, sys.last_traceback)
    return -signal.SIGINT if isinstance(failure, KeyboardInterrupt) else 1


def finish(status):
    """As Python ends, less the half second in which it takes torch apart."""
    threading._shutdown()
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    # That closes the files which the script has left open. In a rank it could deadlock on gloo's threads.
    if "LOCAL_RANK" not in os.environ:
        vars(sys.modules["__main__"]).clear()
        gc.collect()
    if status < 0:
        signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    return status
