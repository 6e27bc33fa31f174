"""Where the bad value is born once a fix is in place."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import replace

from whynan.backend import free_memory
from whynan.capture.symptoms import BadGradient, BadLoss
from whynan.diagnose.birth import births, explaining
from whynan.diagnose.diagnosis import Diagnosis
from whynan.fixes.change import Change
from whynan.fixes.running_edits import RunningEdit
from whynan.fixes.trials import TrialResult
from whynan.support.own_errors import note_swallowed
from whynan.trace import slicing
from whynan.trace.graph import batch_part


def next_birth(diagnosis: Diagnosis, change: Change, failure: TrialResult, deadline: float) -> Diagnosis | None:
    """A short diagnosis of the trial that failed. None if a traced replay does not fail."""
    assert diagnosis.reproduction is not None
    reproducer = diagnosis.reproduction.reproducer
    alarm = reproducer.capture.alarm
    # With the first birth gone, the trouble may show in another place than it did in the run.
    if failure.kind == "bad gradient":
        alarm = replace(alarm, symptom=BadGradient())
    elif failure.kind == "bad loss" and not alarm.symptom.is_in_loss:
        alarm = replace(alarm, symptom=BadLoss(slot=alarm.losses[0][0]))
    capture = replace(reproducer.capture, alarm=alarm)
    try:
        again = replace(reproducer, capture=capture, variation=change, deadline=deadline).run()
        if again.symptom is None:
            return None
        chain = slicing.follow(again.trace, *again.symptom)
        blame = births.blame(capture, again.trace, chain)
        mask = explaining.masking_op(again.trace, chain)
    except TimeoutError:
        return None
    except Exception as error:
        # The trial's own verdict stands without this.
        note_swallowed()
        free_memory.release(error)
        return None
    return Diagnosis(capture, blame, blame.cause, again, chain, mask=mask)


def is_another_birth(diagnosis: Diagnosis, edits: Iterable[RunningEdit], later: Diagnosis) -> bool:
    """And not the first again, at a line that was changed or just after it."""
    first_site, blame = diagnosis.blame.where.site, later.blame
    changed = [edit.script.site for edit in edits]
    if later.chain is None or blame.where.site in (None, first_site, *changed):
        return False
    if blame.birth is None:
        return blame.arrived is not None
    feeding = itertools.dropwhile(lambda link: link is not blame.birth, later.chain.links)
    if any(link.point.op.where.site in changed and not link.point.op.where.node for link in feeding):
        return False  # The guard has only turned a NaN into an infinity.
    nearest = [link.point.op.where for link in later.chain.links[-2:]]
    follows_the_first = any(where.site == first_site and not where.node for where in nearest)
    return diagnosis.blame.birth is None or not follows_the_first


def is_spoiled_by_the_run(diagnosis: Diagnosis, later: Diagnosis) -> bool:
    """Whether the trial failed on a value that was bad before it began, which the fix may have prevented."""
    first, arrived = diagnosis.blame, later.blame.arrived
    if arrived is None:
        return later.chain is not None and later.chain.end == "unseen"
    is_same = first.arrived is not None and first.arrived.memory.storage() is arrived.memory.storage()
    # For a value that was never made by torch, or that came with a batch, the trial has seen all that there is to see.
    is_from_outside = is_same or batch_part(arrived) is not None
    return later.blame.birth is not None or not is_from_outside
