"""Run a job so that it leaves the user's files as they were. Every command that starts a job by itself comes here."""

from __future__ import annotations

import contextlib
import functools
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from whynan import config
from whynan.channel.plan import REHEARSAL_VARIABLE, Job, Plan
from whynan.errors import UsageError
from whynan.incident import retention, store
from whynan.launch import launcher
from whynan.launch.job_log import JobLog
from whynan.launch.signals import forwarded_to
from whynan.rehearsal import fence, trackers
from whynan.rehearsal.layer import Layer
from whynan.support import janitor
from whynan.support.excerpts import printable
from whynan.support.messages import say
from whynan.support.secrets import masked, masked_arguments

_POLL_SECONDS = 0.2
# Compilers write and load their files in native code, so each gets a folder that is really there.
_CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "CUDA_CACHE_PATH", "NUMBA_CACHE_DIR")
_NO_FENCE = (
    "this system cannot fence a job in, which takes Linux 5.19 with Landlock. What Python and the usual libraries "
    "write is still kept from your files, but a shell command or other native code could change them."
)


class RehearsedRun(NamedTuple):
    """What came of one run. `scratch` holds its marks, and the incidents of a run that was out of sight."""

    status: int
    scratch: str
    log: JobLog


class Rehearsal:
    """Any number of runs of one job, each from the user's files as they are. Logs go into `incident`, if given."""

    def __init__(self, job: Job, incident: Path | None, allows_unfenced: bool) -> None:
        self.job, self._incident = job, incident
        if not (fence.is_available() or allows_unfenced):
            _ask_to_run_unfenced()

    @property
    def shown_command(self) -> str:
        return shown_command(self.job)

    def announce(self, purpose: str) -> None:
        safety = "Your files stay as they are" if fence.is_available() else "There is no fence around your files"
        say(f"{purpose} {safety}, and trackers are off. Anything else that it sends over a network is really sent.")
        if missing := [name for name in self.job.secret_names if name not in os.environ]:
            say(f"the job had these secret variables, which are not stored and not set now: {', '.join(missing)}.")

    @contextlib.contextmanager
    def run(
        self,
        plan: Plan,
        settings: config.Settings,
        patched: Mapping[Path, bytes] | None = None,
        meanwhile: Callable[[str, subprocess.Popen[bytes]], None] | None = None,
    ) -> Iterator[RehearsedRun]:
        """With `meanwhile`, which is called while the job lasts, the job is out of sight, and so are its incidents."""
        with contextlib.ExitStack() as ending:
            try:
                layer = _layer_with(ending.enter_context(janitor.scratch_folder("whynan-")), patched or {})
                for path in filter(os.path.exists, plan.hidden_files):
                    _hide(layer, Path(path))
                os.mkdir(scratch := os.path.join(layer.folder, "run"))
            except OSError as error:
                raise launcher.no_temporary_folder(error) from None
            log = JobLog(self._incident, is_shown=meanwhile is None)
            runner = functools.partial(_run, layer, log, meanwhile and functools.partial(meanwhile, scratch))
            settings = settings._replace(save_state=False)
            plan = plan._replace(patched_files=tuple(map(str, patched or ())))
            if meanwhile is not None:
                settings = settings._replace(out=Path(scratch))
            status = launcher.watch(plan, settings, scratch, runner, is_shown=meanwhile is None)
            _keep_incidents(layer, settings.out)
            yield RehearsedRun(status, scratch, log)


def shown_command(job: Job) -> str:
    return printable(shlex.join(masked_arguments(job.command)), 1000)


def say_where_log_is(log: JobLog, indent: str = "") -> None:
    for line in log.refusals:
        say(f"{indent}a write that whynan cannot redirect seems to have been refused: {printable(masked(line), 300)}")
    if log.path is not None:
        say(f"{indent}the job's output is in {printable(store.shown_path(log.path), 1000)}")


def _ask_to_run_unfenced() -> None:
    if sys.stdin is None or not sys.stdin.isatty():
        raise UsageError(f"{_NO_FENCE} To run the job all the same, add --unfenced.")
    say(f"{_NO_FENCE} Run the job? [y/N]")
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise UsageError("the job was not run.")


def _layer_with(folder: Path, patched: Mapping[Path, bytes]) -> Layer:
    layer = Layer(str(folder))
    layer.mirror_temporary_folder(tempfile.gettempdir())
    for cache in Path(tempfile.gettempdir()).glob("torchinductor_*"):
        # Inductor keeps headers there whatever its variable says. Python would find them, and the C++ compiler not.
        _hide(layer, cache)
    for path, text in patched.items():
        Path(layer.place_for(layer.find(str(path)), "replace")).write_bytes(text)
    return layer


def _hide(layer: Layer, path: Path) -> None:
    with contextlib.suppress(OSError):
        hidden = os.path.join(layer.temporary, f".{os.urandom(8).hex()}")
        layer.rename(layer.find(str(path), follows_link=False), layer.find(hidden))


def _run(
    layer: Layer,
    log: JobLog,
    meanwhile: Callable[[subprocess.Popen[bytes]], None] | None,
    job: Job,
    environment: dict[str, str],
) -> tuple[int, int]:
    environment = environment | trackers.variables(layer.folder)
    environment |= {name: os.path.join(layer.folder, name.lower()) for name in _CACHES}
    environment |= dict.fromkeys(("TMPDIR", "TMP", "TEMP"), layer.temporary)
    environment |= {REHEARSAL_VARIABLE: layer.folder, "PYTHONDONTWRITEBYTECODE": "1", "PYTHONUNBUFFERED": "1"}
    # A question that nobody sees must not wait for an answer.
    streams = (None if meanwhile is None else subprocess.DEVNULL, *log.descriptors)
    start = functools.partial(launcher.start, job, environment, streams)
    with contextlib.ExitStack() as ending:
        ending.callback(log.finish)
        try:
            child = fence.start_fenced(start, layer.folder) if fence.is_available() else start()
        finally:
            log.let_go_of_descriptors()
        ending.enter_context(forwarded_to(child))
        # Not before, since that forks.
        log.start()
        while meanwhile is not None and child.poll() is None:
            meanwhile(child)
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(_POLL_SECONDS)
        return child.pid, child.wait()


def _keep_incidents(layer: Layer, out: Path) -> None:
    """They are the only thing that a rehearsal is meant to leave."""
    try:
        mirror = layer.find(str(out))
        made = [] if mirror.is_direct else sorted(Path(mirror.own).glob("incident-*"))
    except OSError:
        return
    for folder in made:
        if retention.is_our_name(folder.name) and not (out / folder.name).exists():
            try:
                store.adopt(out, folder)
            except OSError as error:
                say(f"could not write the incident under {out}: {error.strerror}.")
