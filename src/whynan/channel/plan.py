"""What the launcher asks of the processes of one run. It lies in the run's scratch folder, beside their marks."""

from __future__ import annotations

import functools
import json
import os
from typing import NamedTuple

# The scratch folder; and the layer's folder, in a job that whynan rehearses.
RUN_VARIABLE, REHEARSAL_VARIABLE = "WHYNAN_RUN", "WHYNAN_REHEARSAL"
_FILE = "plan.json"


class Job(NamedTuple):
    """A command as its user started it."""

    command: list[str]
    folder: str
    # Empty for a job that has not run yet.
    hash_seed: str = ""
    # Those variables that can matter and are no secret; and the names of the secret ones. None if not recorded.
    environment: dict[str, str] | None = None
    secret_names: tuple[str, ...] = ()


class Jump(NamedTuple):
    """After `after` updates a rehearsal is given the saved state, and goes on as of `step`."""

    after: int
    step: int
    iteration: int
    incident: str
    state: str
    has_framework: bool


class Handover(NamedTuple):
    """The checkpoint that the job's trainer is to resume from, and the settings that the failed job was given."""

    # Empty for a script that resumes by itself.
    checkpoint: str
    given_settings: tuple[str, ...]


class Plan(NamedTuple):
    """The job, and what is special about this run of it."""

    job: Job
    is_watched: bool = True
    # Holds the random states that the processes are to start from.
    starts_file: str | None = None
    # From this step on everything is copied and checked, with `checks_asserts` also what a kernel would assert.
    thorough_from: int | None = None
    checks_asserts: bool = False
    # The step at which a divergence began, which is to be diagnosed in place of its end.
    onset_step: int | None = None
    # Each update's loss is written down, and the job is ended after this step.
    last_step: int | None = None
    # It is given this much longer, in case it gets to what it does after training.
    seconds_past_last_step: float = 0.0
    # The job is surveyed for headroom, and ended after this many steps.
    survey_steps: int | None = None
    # A process that reads one of these says so with a mark.
    patched_files: tuple[str, ...] = ()
    # In a rehearsal these do not exist.
    hidden_files: tuple[str, ...] = ()
    jump: Jump | None = None
    handover: Handover | None = None


def write(folder: str, plan: Plan) -> None:
    with open(os.path.join(folder, _FILE), "w", encoding="utf-8") as file:
        json.dump(plan._asdict() | {"job": plan.job._asdict()}, file)


@functools.cache
def read(folder: str) -> Plan | None:
    """None if the disk was too full for it, or the run is over."""
    try:
        with open(os.path.join(folder, _FILE), encoding="utf-8") as file:
            fields = json.load(file)
    except (OSError, ValueError):
        return None
    jump, handover = fields["jump"] and Jump(*fields["jump"]), fields["handover"] and Handover(*fields["handover"])
    return Plan(**fields | {"job": Job(**fields["job"]), "jump": jump, "handover": handover})
