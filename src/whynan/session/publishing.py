"""Print a diagnosed fault and write its incident: the verdict first, then the tensors, then the fixes."""

from __future__ import annotations

import contextlib
import sys

from whynan.config import Settings
from whynan.records import Report
from whynan.report import outline
from whynan.session.filing import Filing
from whynan.session.host import Host
from whynan.session.response import Response
from whynan.support.excerpts import describe_error
from whynan.support.messages import say
from whynan.support.own_errors import note_swallowed

# Other ranks wait meanwhile, perhaps in a collective that has a time limit.
_DISTRIBUTED_FIX_SECONDS = 20.0
_ACTIONS = {
    "skip": "This update is skipped. ",
    "continue": "The run goes on. ",
    "raise": "whynan.Fault is raised in the script. ",
}
_GOING_ON = "Training goes on, and the run will end as a failure. "


def publish(
    response: Response, host: Host, settings: Settings, world: int, is_over_the_cap: bool
) -> tuple[Report, Filing]:
    """Past the cap on incidents, only the verdict is printed."""
    report, diagnosis = response.report, response.diagnosis
    is_printed = host.prints_report or response.policy != "stop"
    filing = Filing(settings.out if host.writes_incident and not is_over_the_cap else None, response.folder)
    filing.write_report(report)
    response.folder = filing.folder
    if is_printed:
        with contextlib.suppress(AttributeError, OSError, ValueError):
            sys.stdout.flush()
        _print(report, filing.argument(), None)
    for name, data in host.extras(report).items():
        filing.write_extra(name, data)
    if diagnosis is not None and not is_over_the_cap:
        filing.write_tensors(diagnosis)
        seconds = min(settings.fix_seconds, _DISTRIBUTED_FIX_SECONDS) if world > 1 else settings.fix_seconds
        if seconds and not diagnosis.capture.progress.is_hurried:
            from whynan.investigate import with_fixes

            response.report = report = with_fixes(report, diagnosis, seconds)
    filing.finish(report)
    if is_printed:
        incident = filing.argument()
        action = _GOING_ON if response.fails_the_run else _ACTIONS.get(response.policy, "")
        _print(report, incident, (action + ("No incident is written: this run has enough." * is_over_the_cap)).strip())
    return report, filing


def _print(report: Report, incident: str | None, ending: str | None) -> None:
    """The verdict; or, with the words to end on, the rest."""
    try:
        from whynan.report import layout, terminal

        screen = terminal.Screen(report, incident=incident)
        lines = [layout.BLANK, *screen.verdict()] if ending is None else screen.ending(ending)
        terminal.show(lines, sys.stderr)
    except Exception as error:
        note_swallowed()
        if ending is None:
            say(f"{outline.in_one_line(report)} The full screen could not be drawn ({describe_error(error)}).")
        elif ending or incident:
            say(f"{ending} {'' if incident is None else f'More: whynan show {incident}'}".strip())
