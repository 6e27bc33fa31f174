"""Print a diagnosed fault and write its incident: the verdict first, then the tensors, then the fixes."""

from __future__ import annotations

import contextlib
import logging
import math
import sys

from whynan.config import Settings
from whynan.records import Report
from whynan.report import outline, sharing
from whynan.session.filing import Filing
from whynan.session.host import Host
from whynan.session.response import Response
from whynan.support.excerpts import describe_error, printable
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


class Publication:
    """Past the cap on incidents, only the verdict is printed."""

    def __init__(self, response: Response, host: Host, settings: Settings, is_over_the_cap: bool) -> None:
        self._response, self._host, self._settings, self._is_over_the_cap = response, host, settings, is_over_the_cap
        self._is_printed = host.prints_report or response.policy != "stop"
        self.filing = Filing(settings.out if host.writes_incident and not is_over_the_cap else None, response.folder)
        self._written: Report | None = None
        self._has_ended = False

    def begin(self, world: int) -> None:
        response, filing = self._response, self.filing
        report, diagnosis = response.report, response.diagnosis
        filing.write_report(report)
        response.folder = filing.folder
        if self._is_printed:
            with contextlib.suppress(AttributeError, OSError, ValueError):
                sys.stdout.flush()
            _print(report, filing.argument(), None)
        _log(report, filing.argument())
        for name, data in self._host.extras(report).items():
            filing.write_extra(name, data)
        if diagnosis is not None and not self._is_over_the_cap:
            filing.write_tensors(diagnosis)
            seconds = min(self._settings.fix_seconds, _DISTRIBUTED_FIX_SECONDS if world > 1 else math.inf)
            if seconds and not diagnosis.capture.progress.is_hurried:
                from whynan.investigate import with_fixes

                response.report = report = with_fixes(report, diagnosis, seconds)
        # Complete from here on, since saving the job's state may take longer than its scheduler allows.
        filing.finish(report)
        self._written = report

    def finish(self, report: Report) -> None:
        if self._written is None:
            return  # `begin` failed, which is said elsewhere.
        if report != self._written:
            self.filing.finish(report)
        if self._has_ended and (work := outline.saved_work(report)):
            say(work)
        self.print_ending(report)

    def print_ending(self, report: Report) -> None:
        if self._is_printed and not self._has_ended:
            action = _GOING_ON if self._response.fails_the_run else _ACTIONS.get(self._response.policy, "")
            action += "No incident is written: this run has enough." * self._is_over_the_cap
            _print(report, self.filing.argument(), action.strip())
        self._has_ended = True


def _log(report: Report, incident: str | None) -> None:
    """Into the script's own log files, which would otherwise read like those of a run that ended well."""
    loggers = [logging.root, *(each for each in logging.root.manager.loggerDict.values() if hasattr(each, "handlers"))]
    handlers = {id(handler): handler for logger in loggers for handler in logger.handlers}.values()
    pointer = "" if incident is None else f". More: whynan show {incident}"
    text = printable(f"whynan: {outline.headline(sharing.without_secrets(report))}{pointer}", 1000)
    for handler in handlers:
        if isinstance(handler, logging.FileHandler):
            with contextlib.suppress(Exception):  # The script's own formatter may want fields of its own.
                handler.handle(
                    logging.LogRecord("whynan", logging.ERROR, report.birth.file, report.birth.line, text, (), None)
                )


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
