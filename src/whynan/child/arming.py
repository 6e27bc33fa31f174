"""Start watching just after `import torch`, in whichever process imports it."""

from __future__ import annotations

import functools
import os
import sys

from whynan.channel import marks
from whynan.child import seeds, stopping
from whynan.support.import_hooks import when_imported
from whynan.support.own_errors import note_swallowed


def wait_for_torch() -> None:
    folder = os.environ["WHYNAN_RUN"]
    # Only a rehearsal needs its plan this early, and reading one takes imports.
    if "WHYNAN_REHEARSAL" in os.environ and not _enter_rehearsal(folder, os.environ["WHYNAN_REHEARSAL"]):
        return
    stopping.listen(folder)
    when_imported("random", seeds.at_start)
    when_imported("torch", _arm)


def _enter_rehearsal(folder: str, layer: str) -> bool:
    """Returns whether the job is to be watched."""
    from whynan.channel import plan as plans
    from whynan.rehearsal import whole_process

    plan = plans.read(folder)
    patched = () if plan is None else plan.patched_files
    whole_process.enter(layer, functools.partial(_note_open, folder, patched) if patched else None)
    seeds.starts_file = plan and plan.starts_file
    return plan is None or plan.is_watched


def _note_open(folder: str, patched: tuple[str, ...], path: str) -> None:
    may_be_patched = path.endswith(tuple(map(os.path.basename, patched))) or os.path.islink(path)
    if may_be_patched and (real := os.path.realpath(path)) in patched:
        marks.leave(folder, marks.was_read(patched.index(real)))


def _arm() -> None:
    from whynan.errors import UsageError
    from whynan.support import torch_support
    from whynan.support.messages import say

    folder = os.environ.get("WHYNAN_RUN", "")
    if not os.path.isdir(folder):
        return  # The run is over: this is a daemon that it left behind, or a process that inherited its variables.
    try:
        torch_support.require(sys.modules["torch"].__version__)
        from whynan.child.process import WatchedProcess

        WatchedProcess(folder).start()
    except Exception as error:
        if not isinstance(error, UsageError):
            note_swallowed()
        # So that the launcher does not add that no process imported torch.
        marks.leave(folder, marks.WATCHED)
        reason = str(error) if isinstance(error, UsageError) else f"could not start ({error!r})"
        say(f"{reason}. This process runs unwatched.")
