"""Run a scan of the user's code so that it changes none of their files."""

from __future__ import annotations

import os
import sys

from whynan import config
from whynan.channel.plan import Job, Plan
from whynan.launch import launcher
from whynan.launch.rehearsals import Rehearsal, say_where_log_is


def rehearse_scan(words: list[str], allows_unfenced: bool) -> int:
    """Run `whynan scan` once more, inside a rehearsal, since this source is the user's code."""
    command = [sys.executable, "-P", "-m", "whynan", "scan", *words]
    rehearsal = Rehearsal(Job(command, os.getcwd()), None, allows_unfenced)
    rehearsal.announce("running your code to get at its data.")
    with rehearsal.run(Plan(rehearsal.job, is_watched=False), config.Settings()) as (status, _, log):
        say_where_log_is(log)
    return launcher.exit_status(status)
