"""Put each tool on an unchanged script, and turn what it says into the source lines that it points at.

Each function runs the script, and returns None if the tool stayed quiet.
"""

from __future__ import annotations

import re
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import torch

Line = tuple[str, int]
Script = Callable[[], object]


class Alarm(BaseException):
    """Passes any `except Exception` in the script."""

    def __init__(self, lines: list[Line]) -> None:
        self.lines = lines


def _until_alarm(script: Script) -> list[Line] | None:
    try:
        script()
    except Alarm as alarm:
        return alarm.lines
    return None


def _innermost_frame(folder: str) -> FrameType | None:
    frame: FrameType | None = sys._getframe()
    while frame is not None and not frame.f_code.co_filename.startswith(folder):
        frame = frame.f_back
    return frame


def _lines_of(code: CodeType) -> Iterator[Line]:
    return ((Path(code.co_filename).name, line) for *_, line in code.co_lines() if line is not None)


def whynan(script: Script, folder: str) -> list[Line] | None:
    import whynan

    try:
        with whynan.watch(fix_seconds=0, incident=False):
            script()
    except whynan.Fault as fault:
        return [(Path(fault.report.birth.file).name, fault.report.birth.line)]
    return None


def anomaly(script: Script, folder: str) -> list[Line] | None:
    torch.autograd.set_detect_anomaly(True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            script()
        except RuntimeError as error:
            if "returned nan values" not in str(error):
                raise
        else:
            return None
    # One traceback for the node that failed, and in a double backward one more for each node that led to it.
    tracebacks = [str(warning.message) for warning in caught if "Traceback of forward call" in str(warning.message)]
    frames = [re.findall(rf'File "({re.escape(folder)}[^"]*)", line (\d+)', text) for text in tracebacks]
    return [(Path(found[-1][0]).name, int(found[-1][1])) for found in frames if found]


def underflow(script: Script, folder: str) -> list[Line] | None:
    from transformers.debug_utils import DebugUnderflowOverflow

    def lines_around(module: torch.nn.Module) -> Iterator[Line]:
        for kind in type(module).__mro__:
            for member in vars(kind).values():
                code = getattr(getattr(member, "__wrapped__", member), "__code__", None)
                if isinstance(code, CodeType) and code.co_filename.startswith(folder):
                    yield from _lines_of(code)
        caller = _innermost_frame(folder)
        if caller is not None and caller.f_code.co_name == "<module>":
            yield Path(caller.f_code.co_filename).name, caller.f_lineno
        elif caller is not None:
            yield from _lines_of(caller.f_code)

    class Debugger(DebugUnderflowOverflow):
        def forward_hook(self, module: torch.nn.Module, input: Any, output: Any) -> None:
            try:
                super().forward_hook(module, input, output)
            except ValueError:
                if not self.detected_overflow:
                    raise
                raise Alarm(sorted(set(lines_around(module)))) from None

    covered: set[torch.nn.Module] = set()

    def cover(module: torch.nn.Module, arguments: Any) -> None:
        if module not in covered:
            covered.update(module.modules())
            Debugger(module)

    torch.nn.modules.module.register_module_forward_pre_hook(cover)
    return _until_alarm(script)


def sherlorch(script: Script, folder: str) -> list[Line] | None:
    from sherlorch import ProvenanceTracker

    class Tracker(ProvenanceTracker):
        @classmethod
        def _capture_location(cls) -> Any:
            # The frame that its own `inspect.stack()` looks for, without reading source files for every operator.
            frame = _innermost_frame(folder)
            return None if frame is None else (Path(frame.f_code.co_filename).name, frame.f_lineno)

        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if func is torch.Tensor.backward and self.has_issue(args[0]):
                raise Alarm([node.location for node in self.diagnose(args[0]).culprits if node.location])
            return super().__torch_function__(func, types, args, kwargs)

    with Tracker(capture_stack=True):
        return _until_alarm(script)


TOOLS = {"whynan": whynan, "anomaly": anomaly, "underflow": underflow, "sherlorch": sherlorch}
