"""The commands that launch a run for a purpose of their own: rerun, headroom and demo. Each returns the exit status."""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
from pathlib import Path

import msgspec

from whynan import config
from whynan.channel import marks
from whynan.channel.plan import Job, Plan
from whynan.errors import FAULT_STATUS, UsageError
from whynan.incident import store, strict_json
from whynan.launch import launcher, reruns
from whynan.launch.rehearsals import Rehearsal, say_where_log_is
from whynan.support.messages import say
from whynan.tools.headroom import risks

_DEMO_SCRIPT = Path(__file__).parents[1] / "tools" / "demo" / "train.py"


def rerun(folder: Path, from_step: int | None, out: str | None, is_trusted: bool, allows_unfenced: bool) -> int:
    """Rehearse an incident's job from the same random state, watched in full around the failing step."""
    report, failed = store.read_report(folder), reruns.job_of(folder, is_trusted)
    # The NaN is only the end of a divergence, so the rerun stops and diagnoses where that began.
    onset = report.onset.step if report.onset is not None and report.spike is None and from_step is None else None
    from_step = failed.from_step if from_step is None else from_step
    from_step = from_step if onset is None else min(from_step, onset)
    rehearsal = Rehearsal(failed.job, folder, allows_unfenced)
    rehearsal.announce(f"running {rehearsal.shown_command} again, and watching in full from step {from_step}.")
    plan = failed.plan_in_full(report, from_step)._replace(onset_step=onset)
    settings = failed.watching_like_the_run(config.load(out=out or folder.parent, on_fault="stop", light=False))
    reruns.create_key()  # One that the job made would vanish with its other writes.
    with rehearsal.run(plan, settings) as (status, scratch, log):
        has_fault = marks.is_left(scratch, marks.FAULT)
    if status > 0 and not has_fault:
        say(f"the command failed with status {status}, and no non-finite value was seen to cause that.")
    elif status == 0:
        say(
            "the fault did not recur. The run depends on something that was not recorded (an unseeded "
            "`default_rng`, files, timing, a kernel that is not deterministic), or only compiled code shows it."
        )
    say_where_log_is(log)
    return launcher.exit_status(status)


def headroom(command: list[str], steps: int, json_file: Path | None, allows_unfenced: bool) -> int:
    """Survey the first `steps` updates of a job, and print what came closest to failing."""
    from whynan.report.terminal import clean

    if steps < 1:
        raise UsageError("--steps must be 1 or more")
    rehearsal = Rehearsal(Job(command, os.getcwd()), None, allows_unfenced)
    rehearsal.announce("running the script's first steps.")
    plan, settings = Plan(rehearsal.job, survey_steps=steps), config.load(on_fault="stop", light=False)
    reruns.create_key()
    with rehearsal.run(plan, settings) as (status, scratch, log):
        paths = sorted(Path(scratch).glob("headroom-*.json"))
        surveys = [msgspec.json.decode(path.read_bytes(), type=risks.Survey) for path in paths]
    say_where_log_is(log)
    if not surveys:
        say("the script called no module, so there is nothing to rank.")
        return launcher.exit_status(status)
    survey = risks.merged(surveys)
    say("\n".join(map(clean, risks.describe(survey, status == FAULT_STATUS))))
    if status not in (0, FAULT_STATUS):
        say(f"the job failed with status {status}, so this covers only what ran before that.")
    if json_file is not None:
        try:
            json_file.write_bytes(strict_json.encode(survey))
        except OSError as error:
            raise UsageError(f"cannot write {json_file}: {error.strerror}") from None
    return launcher.exit_status(status)


def rehearse_scan(words: list[str], allows_unfenced: bool) -> int:
    """Run `whynan scan` once more, inside a rehearsal, since this source is the user's code."""
    command = [sys.executable, "-P", "-m", "whynan", "scan", *words]
    rehearsal = Rehearsal(Job(command, os.getcwd()), None, allows_unfenced)
    rehearsal.announce("running your code to get at its data.")
    with rehearsal.run(Plan(rehearsal.job, is_watched=False), config.Settings()) as (status, _, log):
        say_where_log_is(log)
    return launcher.exit_status(status)


def demo(out: str | None) -> int:
    """Train a small U-Net until it fails, and diagnose it like any other script."""
    settings = config.Settings(out=config.load(out=out).out)
    # A copy, since files inside an installed package count as a library's and not as the user's.
    # It is left behind, so that `whynan fix` has something to patch.
    folder = tempfile.mkdtemp(prefix="whynan-demo-")
    shutil.copy(_DEMO_SCRIPT, folder)
    status = launcher.launch([sys.executable, _DEMO_SCRIPT.name], settings, folder=str(Path(folder).resolve()))
    if status != FAULT_STATUS:
        say(f"the demo should have stopped on its fault, but ended with status {status}.")
        return 1
    return 0
