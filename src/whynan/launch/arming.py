"""Start watching just after `import torch`, in whichever process imports it."""

from __future__ import annotations

import os
import sys

from whynan.launch import seeds, stopping
from whynan.support.import_hooks import when_imported


def wait_for_torch() -> None:
    stopping.listen(os.environ["WHYNAN_RUN"])
    when_imported("random", seeds.at_start)
    if "WHYNAN_CHECK_FILES" in os.environ:
        from whynan.launch import stand_ins

        stand_ins.install()
    when_imported("torch", _arm)


def _arm() -> None:
    from whynan.errors import UsageError
    from whynan.launch import marks
    from whynan.support import torch_support
    from whynan.support.messages import say

    folder = os.environ.get("WHYNAN_RUN", "")
    if not os.path.isdir(folder):
        return  # The run is over: this is a daemon that it left behind, or a process that inherited its variables.
    try:
        torch_support.require(sys.modules["torch"].__version__)
        from whynan.launch.process import WatchedProcess

        WatchedProcess(folder).start()
    except Exception as error:
        # So that the launcher does not add that no process imported torch.
        marks.leave(folder, marks.WATCHED)
        reason = str(error) if isinstance(error, UsageError) else f"could not start ({error!r})"
        say(f"{reason}. This process runs unwatched.")
