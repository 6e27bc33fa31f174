"""Name incident folders, and delete the oldest so that disk use stays bounded."""

from __future__ import annotations

import json
import os
import platform
import re
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from whynan.incident import files, saved_states
from whynan.incident.files import GIB, MANIFEST, STARTER
from whynan.support.excerpts import printable
from whynan.support.messages import say
from whynan.support.numbers import describe_size, plural

KEEP_COUNT = 20
KEEP_BYTES = 2 * GIB
# The logs of a sweep point to its incidents, and nothing tells that a sweep on other machines is over.
KEEP_DAYS = 7
# An unfinished folder that was touched this recently may belong to a job that is still writing it.
WRITING_SECONDS = 3600

_NAME_FORMAT = "incident-%Y%m%d-%H%M%S-%f"
_NAME = re.compile(r"incident-[0-9]{8}-[0-9]{6}-[0-9]{6}")
_WRITTEN_HERE = (*files.LISTED, MANIFEST, STARTER, files.JOB_NOTES, files.IGNORE_FILE)
_SCRATCH_OR_LOG = re.compile(r"\.[0-9a-f]{12}\.partial|rehearsal-\d+\.log")
_SWEEP_VARIABLES = ("SLURM_ARRAY_JOB_ID", "WANDB_SWEEP_ID")


def name_at(moment: datetime) -> str:
    """Names sort by age, which survives a copy where file times do not."""
    return moment.strftime(_NAME_FORMAT)


def moment_of(name: str) -> datetime | None:
    with suppress(ValueError):
        return datetime.strptime(name, _NAME_FORMAT).replace(tzinfo=UTC)
    return None


def is_our_name(name: str) -> bool:
    return _NAME.fullmatch(name) is not None


def note_starter(folder: Path) -> None:
    """What started this job may go on to start others, as a sweep's script, its shell or its scheduler does."""
    groups = sorted({os.getpgid(0), os.getsid(0)}) if os.name == "posix" else []
    starter = {"incident": folder.name, "host": platform.node(), "process_groups": groups, "sweep": _own_sweep()}
    files.write_bytes(folder / STARTER, json.dumps(starter).encode())


def incidents_in(out: Path) -> list[Path]:
    """Newest first."""
    return sorted((path for path in out.iterdir() if is_our_name(path.name)), reverse=True)


def prune(out: Path, *, keep_count: int, keep_bytes: int) -> None:
    """Keep the newest incidents that fit both limits. One that was renamed, or given any file, is the user's."""
    count = total = 0
    removed: list[str] = []
    has_kept_a_state = False
    for folder in incidents_in(out):
        # Another job may be pruning the same folder.
        with suppress(OSError):
            if folder.is_symlink():
                continue
            state = saved_states.files_in(folder)
            entries = [entry for entry in os.scandir(folder) if Path(entry) not in state]
            is_newest_state, has_kept_a_state = bool(state) and not has_kept_a_state, has_kept_a_state or bool(state)
            if not all(map(_is_whynans, entries)):
                continue
            count += 1
            total += sum(entry.stat().st_size for entry in entries)
            if (count <= keep_count and total <= keep_bytes) or is_newest_state or _may_be_in_use(folder, entries):
                continue
            # One by one, so that a file which the user adds at this moment stays.
            for path in (*state, *map(Path, entries)):
                saved_states.remove(path)
            folder.rmdir()
            removed.append(folder.name)
    if removed:
        limits = f"the newest {KEEP_COUNT}, up to {describe_size(KEEP_BYTES)}, and all of the last {KEEP_DAYS} days"
        span = removed[0] if len(removed) == 1 else f"{removed[-1]} to {removed[0]}"
        say(f"removed {plural(len(removed), 'old incident')} from {printable(out)}: {span}. It keeps {limits}.")


def _is_whynans(entry: os.DirEntry[str]) -> bool:
    is_known = entry.name in _WRITTEN_HERE or _SCRATCH_OR_LOG.fullmatch(entry.name) is not None
    # An incident gets those two only inside an archive.
    return is_known and entry.name not in (files.SUMMARY, files.SCRIPT) and entry.is_file(follow_symlinks=False)


def _may_be_in_use(folder: Path, entries: list[os.DirEntry[str]]) -> bool:
    if folder.name > name_at(datetime.now(UTC) - timedelta(days=KEEP_DAYS)):
        return True
    touched = max(os.stat(path).st_mtime for path in (folder, *entries))
    if not (folder / MANIFEST).exists() and time.time() - touched <= WRITING_SECONDS:
        return True
    with suppress(files.IncidentError, ValueError, LookupError, TypeError):
        starter = json.loads(files.read_bytes(folder, STARTER, files.MIB))
        is_own_sweep = bool(starter["sweep"]) and starter["sweep"] == _own_sweep()
        is_running = starter["host"] == platform.node() and any(map(_is_alive, starter["process_groups"]))
        return starter["incident"] == folder.name and (is_own_sweep or is_running)
    return False


def _own_sweep() -> str:
    return " ".join(os.environ[name] for name in _SWEEP_VARIABLES if name in os.environ)


def _is_alive(process_group: int) -> bool:
    # A container's first process lives as long as the container, and tells nothing.
    if os.name != "posix" or process_group <= 1:
        return False
    try:
        os.killpg(process_group, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    return True
