"""`whynan headroom`: rank what is closest to failing in a job that is still healthy."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

import msgspec

from whynan import config
from whynan.channel import rerun_file
from whynan.channel.plan import Job, Plan
from whynan.channel.risks import Risk, RiskKind, Survey
from whynan.errors import FAULT_STATUS, UsageError
from whynan.incident import strict_json
from whynan.launch import launcher
from whynan.launch.rehearsals import Rehearsal, say_where_log_is
from whynan.report.outline import module_label
from whynan.support.messages import say
from whynan.support.numbers import number, plural

# Each kind's title, and how many of its risks are listed.
_SECTIONS: dict[RiskKind, tuple[str, int]] = {
    "autocast": ("Near or past float16's 65,504, in operators that autocast runs in float16", 8),
    "half": ("Also near or past it in a model cast with `.half()`", 3),
    "singularity": ("Near a singularity", 8),
}


def survey_job(command: list[str], steps: int, json_file: Path | None, allows_unfenced: bool) -> int:
    """Survey the first `steps` updates of a job, and print what came closest to failing."""
    from whynan.report.layout import clean

    if steps < 1:
        raise UsageError("--steps must be 1 or more")
    rehearsal = Rehearsal(Job(command, os.getcwd()), None, allows_unfenced)
    rehearsal.announce("running the script's first steps.")
    plan, settings = Plan(rehearsal.job, survey_steps=steps), config.load(on_fault="stop", light=False)
    rerun_file.create_key()
    with rehearsal.run(plan, settings) as (status, scratch, log):
        paths = sorted(Path(scratch).glob("headroom-*.json"))
        surveys = [msgspec.json.decode(path.read_bytes(), type=Survey) for path in paths]
    say_where_log_is(log)
    if not surveys:
        say("the script called no module, so there is nothing to rank.")
        return launcher.exit_status(status)
    survey = merged(surveys)
    say("\n".join(map(clean, describe(survey, status == FAULT_STATUS))))
    if status not in (0, FAULT_STATUS):
        say(f"the job failed with status {status}, so this covers only what ran before that.")
    if json_file is not None:
        try:
            json_file.write_bytes(strict_json.encode(survey))
        except OSError as error:
            raise UsageError(f"cannot write {json_file}: {error.strerror}") from None
    return launcher.exit_status(status)


def merged(surveys: Iterable[Survey]) -> Survey:
    """One survey from those of several ranks, with the worst value of each risk."""
    every = list(surveys)
    risks = sorted((risk for survey in every for risk in survey.risks), key=lambda risk: risk.closeness)
    worst = {(risk.kind, risk.module, risk.file, risk.line, risk.op): risk for risk in risks}
    return Survey(
        steps=max(survey.steps for survey in every),
        module_calls=max(survey.module_calls for survey in every),
        largest=max(survey.largest for survey in every),
        risks=tuple(sorted(worst.values(), key=lambda risk: -risk.closeness)),
    )


def describe(survey: Survey, has_failed: bool = False) -> list[str]:
    span = plural(survey.steps, "step") if survey.steps else plural(survey.module_calls, "module call")
    if not survey.risks:
        if has_failed:
            return [f"the fault above ended the survey. Nothing had come close in the {span} before it."]
        largest = f"The largest activation was {number(survey.largest)}."
        return [f"nothing came close to failing in {span}. {largest} Later batches were not seen; see --steps."]
    lines = [f"closest to failing, in {span}"]
    for kind, (title, most) in _SECTIONS.items():
        if risks := [risk for risk in survey.risks if risk.kind == kind]:
            lines += ["", title, *map(_line, risks[:most])]
            lines += [f"  and {len(risks) - most} more; --json lists all"] if len(risks) > most else []
    return lines


def _line(risk: Risk) -> str:
    place, module = f"{risk.file}:{risk.line}", module_label(risk.module, quote="")
    if risk.kind != "singularity":
        verdict = "overflows" if risk.closeness > 1 else "near"
        size = f"{number(risk.value):>10}  {risk.closeness:5.0%} of the limit"
        return f"  {verdict:10}{size}  {module or 'the root module'}  ({place})"
    role = "divisor" if risk.op == "div" else f"argument of {risk.op}"
    inside = f" in {module}" if module else ""
    return f"  {place}{inside}  {' '.join(risk.expression.split())[:60]}  the {role} came to {number(risk.value)}"
