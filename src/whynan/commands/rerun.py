"""`whynan rerun`: make a new incident of the same fault, with nothing left unseen."""

from __future__ import annotations

from pathlib import Path

from whynan import config
from whynan.channel import marks, rerun_file
from whynan.incident import store
from whynan.launch import launcher, reruns, starts
from whynan.launch.rehearsals import Rehearsal, say_where_log_is
from whynan.report import outline
from whynan.support.messages import say

_STEPS_PAST_A_JUMP = 10


def rerun_incident(
    folder: Path, from_step: int | None, out: str | None, is_trusted: bool, allows_unfenced: bool
) -> int:
    """Rehearse an incident's job from the same random state, watched in full around the failing step."""
    report, failed = store.read_report(folder), reruns.job_of(folder, is_trusted)
    # The NaN is only the end of a divergence, so the rerun stops and diagnoses where that began.
    onset = report.onset.step if report.onset is not None and report.spike is None and from_step is None else None
    from_step = failed.from_step if from_step is None else from_step
    from_step = from_step if onset is None else min(from_step, onset)
    rehearsal = Rehearsal(failed.job, folder, allows_unfenced)
    first = outline.iteration_at(report, from_step)
    rehearsal.announce(f"running {rehearsal.shown_command} again, and watching in full from step {first}.")
    plan = failed.plan_in_full(report, from_step)._replace(onset_step=onset)
    settings = failed.watching_like_the_run(config.load(out=out or folder.parent, on_fault="stop", light=False))
    rerun_file.create_key()  # One that the job made would vanish with its other writes.
    # A value that was made before the failing step is not seen from there.
    may_jump = from_step >= report.step - 1 and not set(report.unseen_kinds) & {"earlier step for rerun", "untaped"}
    loaded: list[str] | None = None
    for start in starts.for_rehearsal(folder, report, may_jump):
        if loaded is not None and start.would_repeat(loaded):
            break
        if loaded is not None:
            say("the fault did not recur from there.")
        say(start.described())
        last_step = None if start.jump is None else report.symptom.step + _STEPS_PAST_A_JUMP
        with rehearsal.run(start.applied_to(plan)._replace(last_step=last_step), settings) as (
            status,
            scratch,
            log,
        ):
            has_fault, loaded = marks.is_left(scratch, marks.FAULT), marks.loaded(scratch)
        if has_fault or status < 0:
            break
    if status > 0 and not has_fault:
        say(f"the command failed with status {status}, and no non-finite value was seen to cause that.")
    elif status == 0:
        say(
            "the fault did not recur. The run depends on something that was not recorded (an unseeded "
            "`default_rng`, files, timing, a kernel that is not deterministic), or only compiled code shows it."
        )
    say_where_log_is(log)
    return launcher.exit_status(status)
