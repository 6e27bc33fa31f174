"""`--on-fault pdb`: the debugger in the user's frame at the birth, with the operands at hand."""

from __future__ import annotations

import ast
import contextlib
import pdb
import sys
from dataclasses import replace
from types import FrameType
from typing import Any, TextIO

from whynan.diagnose.diagnosis import Diagnosis
from whynan.rehearsal.in_process import for_real
from whynan.source import expressions
from whynan.source.places import line_key
from whynan.support.messages import say
from whynan.support.sites import Site
from whynan.trace.probe import operands_of


def debug(diagnosis: Diagnosis) -> None:
    site = diagnosis.blame.where.site or diagnosis.capture.alarm.site
    if site is None:
        return
    birth, streams = diagnosis.blame.birth, (sys.stdout, sys.stderr)
    if birth is None:
        _interact(site, {}, streams)
        return
    op = birth.point.op
    operands = list(operands_of(op)[0])
    names: dict[str, Any] = {"operands": operands, "result": birth.point.value.data}
    call = expressions.call_at(site)
    if call is not None and call.name == op.name and op.where.node is None:
        names |= {
            node.id: value for node, value in zip(call.operands, operands, strict=False) if isinstance(node, ast.Name)
        }
    say(f"at the birth. `operands` holds what {op.label} was given, and `result` what it gave. Quit with `q`.")
    if op.where.module is None or diagnosis.blame.arrived is not None or diagnosis.reproduction is None:
        _interact(site, names, streams)
        return
    # Inside a module, a replay has the very frame with all its variables.
    reproducer = replace(diagnosis.reproduction.reproducer, is_together=False)
    reproducer.stop_at((op.where.maker or op).index, lambda _: _interact(site, names, streams))


def _interact(site: Site, names: dict[str, Any], streams: tuple[TextIO, TextIO]) -> None:
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not site[0]:
        frame = frame.f_back
    if frame is None or frame.f_lineno != line_key(site)[1]:
        frame = _frame_at(site, frame)
    with contextlib.redirect_stdout(streams[0]), contextlib.redirect_stderr(streams[1]), for_real():
        debugger = pdb.Pdb(nosigint=True)
        debugger.reset()
        local_names = frame.f_locals
        local_names.update({name: value for name, value in names.items() if name not in local_names})
        try:
            debugger.interaction(frame, None)
        finally:
            sys.settrace(None)


def _frame_at(site: Site, live: FrameType | None) -> FrameType:
    """The line has finished running, so a made-up frame points at it, with its function's variables if they remain."""
    filename, line = line_key(site)
    namespaces = (getattr(module, "__dict__", {}) for module in list(sys.modules.values()))
    owners = (namespace for namespace in namespaces if namespace.get("__file__") == filename)
    global_names = dict(live.f_globals if live is not None else next(owners, {}))
    code = compile("\n" * (line - 1) + "__import__('sys')._getframe()", filename, "eval").replace(
        co_name=site[0].co_name
    )
    return eval(code, global_names, dict(live.f_locals) if live is not None else {})  # type: ignore[no-any-return]
