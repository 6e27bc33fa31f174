"""Fixes that turn off the vendor's library whose kernel is at fault, so that torch picks another."""

from __future__ import annotations

import ast
import cmath
import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

from whynan.backend.operators import CONVOLUTIONS, MATMULS
from whynan.backend.switches import attention_without, turned_off
from whynan.fixes.change import Change
from whynan.fixes.phrases import phrase
from whynan.fixes.proposals import Placed, Proposal, Situation, placed
from whynan.source import syntax
from whynan.source.syntax import callee
from whynan.source.user_file import UserFile, script_at
from whynan.trace.graph import Op


class Switch(NamedTuple):
    """One of torch's global flags."""

    name: str
    # Below `torch.backends`: an attribute to assign to, or a function to call.
    target: str
    is_function: bool
    off: Callable[[], contextlib.AbstractContextManager[Any]]
    # The context managers that set it too.
    blocks: tuple[str, ...] = ("flags",)


def _for_attention(name: str, kernel: str) -> Switch:
    return Switch(
        name, f"cuda.enable_{kernel}_sdp", True, partial(attention_without, kernel), ("sdpa_kernel", "sdp_kernel")
    )


_CUDNN = Switch("cuDNN", "cudnn.enabled", False, partial(turned_off, torch.backends.cudnn))
_ONEDNN = Switch("oneDNN", "mkldnn.enabled", False, partial(turned_off, torch.backends.mkldnn))
# By a part of the operator's name. The first that fits wins, and cuDNN's flag is MIOpen's too.
_BY_NAME = {
    "flash_attention": _for_attention("flash attention", "flash"),
    "efficient_attention": _for_attention("memory-efficient attention", "mem_efficient"),
    "cudnn_attention": _for_attention("cuDNN's attention", "cudnn"),
    "cudnn": _CUDNN,
    "miopen": _CUDNN._replace(name="MIOpen"),
    "mkldnn": _ONEDNN,
}
_WITHOUT_THE_LIBRARY = ("no-cudnn", "no-onednn", "attention-maths-path")


def for_kernel(situation: Situation) -> Iterator[Proposal]:
    birth, kernel = situation.diagnosis.blame.birth, situation.diagnosis.blame.kernel
    without_it = [rerun for rerun in (kernel.experiments if kernel else ()) if rerun.kind in _WITHOUT_THE_LIBRARY]
    if not all(cmath.isfinite(value) for rerun in without_it for value in rerun.values):
        return  # The operator alone has failed without it already.
    switch = None if birth is None else _switch_for(birth.point.op, birth.point.value.device)
    if switch is not None:
        summary, experiment = phrase("backend off", name=switch.name), Change(setting=switch.off)
        edits = _edits(situation, switch)
        yield Proposal(summary, phrase("avoids kernel"), edits, experiment=experiment, effect="hides")


def _switch_for(op: Op, device: torch.device) -> Switch | None:
    if not op.traits.is_builtin:
        return None
    if op.name in CONVOLUTIONS and device.type == "cuda":
        return _BY_NAME["miopen" if torch.version.hip else "cudnn"] if torch.backends.cudnn.enabled else None
    if op.name in CONVOLUTIONS + MATMULS and device.type == "cpu":
        return _ONEDNN if torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled else None
    return next((switch for part, switch in _BY_NAME.items() if part in op.name), None)


def _edits(situation: Situation, switch: Switch) -> Placed:
    """Where the program sets the flag, as many do for cuDNN; or else below the imports of the file that trains."""
    if any(callee(call) in switch.blocks for script in situation.project.scripts for call in script.calls()):
        return []  # Inside such a block the flag is whatever the block says.
    given = [(script, value) for script in situation.project.scripts for value in _values_given(script, switch)]
    if not all(isinstance(value, ast.Constant) for _, value in given):
        return []  # An option decides, and a line of ours would override it or be overridden.
    if given:
        return [(script, script.replace(value, "False")) for script, value in given if getattr(value, "value", False)]
    diagnosis = situation.diagnosis
    scripts = filter(None, map(script_at, (diagnosis.capture.alarm.site, *reversed(diagnosis.blame.where.stack))))
    if (script := next(scripts, None)) is None:
        return []
    statement = f"torch.backends.{switch.target}" + ("(False)" if switch.is_function else " = False")
    return placed(script, script.below_imports(statement))


def _values_given(script: UserFile, switch: Switch) -> Iterator[ast.expr]:
    def is_target(node: ast.expr) -> bool:
        first, dot, rest = ast.unparse(node).partition(".")
        return f"{script.imported_as(first)}{dot}{rest}" == f"torch.backends.{switch.target}"

    for assignment in syntax.nodes_of_kind(script.tree, ast.Assign):
        if any(map(is_target, assignment.targets)):
            yield assignment.value
    for call in script.calls():
        if is_target(call.func):
            yield from (*call.args, *(keyword.value for keyword in call.keywords))
