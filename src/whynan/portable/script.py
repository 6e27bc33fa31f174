"""Choose the call that a stand-alone script shows, its device, and what it may say of the maths or the kernel."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from whynan.backend import torch_compat
from whynan.errors import UsageError
from whynan.kernels.judgement import Judgement, Verdict
from whynan.kernels.verdict import judge_operator
from whynan.portable import answer, failing_call, memory
from whynan.portable.failing_call import FailingCall, NoKernel, NoScript, where_like
from whynan.portable.reader import StoredStep
from whynan.portable.replay import replay
from whynan.portable.retarget import ACCELERATORS, CPU, devices_of, place_for
from whynan.portable.script_text import ON_THE_CPU, Placement, source
from whynan.portable.shrink import shrink
from whynan.portable.stored_trace import StoredTrace
from whynan.portable.views import worst_part
from whynan.support.trees import leaves
from whynan.trace.view import View

_OPENINGS: dict[Verdict, str] = {
    "maths": "It is the maths, which fails anywhere",
    "kernel": "It is that machine's kernel",
    "unknown": "Maths or kernel is not settled",
}
# By their keys in an environment. Each changes which of its kernels cuDNN picks.
_CUDNN_FLAGS = {"cudnn_benchmark": "benchmark", "cudnn_deterministic": "deterministic"}


@dataclass(frozen=True, slots=True)
class Script:
    """The source of a stand-alone reproduction."""

    text: str
    # Its first line.
    heading: str
    # Whether the operator failed on this machine. If not, the operands are the recorded ones.
    fails_here: bool


def build(stored: StoredStep, verdict_there: str = "unknown", environment: Mapping[str, str] | None = None) -> Script:
    """Raises `NoScript` with the reason when there can be none."""
    trace = stored.parts.get("operator")
    if trace is None:
        raise NoScript("the incident does not hold an operator that made the value")
    if len(trace.ops) != 1 or trace.birth is None or trace.birth.view not in trace.ops[0].outputs:
        raise NoScript("the incident does not hold the birth's operator on its own")

    def make() -> Script:
        anywhere = None if verdict_there == "kernel" else _for_the_cpu(trace, verdict_there)
        return anywhere or _for_its_device(trace, verdict_there, environment or {})

    with memory.capped(memory.LIMIT_BYTES, map(place_for, devices_of(trace))):
        # Kernels would warn on standard error about trial shapes that the user never had.
        return torch_compat.with_native_warnings_in_python(make)


def _for_the_cpu(trace: StoredTrace, verdict_there: str) -> Script | None:
    """Whoever is sent a fault of the maths needs no card to see it. None if it does not fail on this CPU."""
    try:
        alone = StoredStep({"operator": trace}, (), ())
        outcome, _ = replay(alone, device=CPU, verdict_there=verdict_there)
    except UsageError as error:
        raise NoScript(str(error)) from None
    if not outcome.reproduced or outcome.verdict == "kernel":
        return None
    try:
        (call, element), within = failing_call.from_trace(trace, CPU), ""
    except NoKernel as refused:
        if (inside := failing_call.inside_substitute(refused.call)) is None:
            return None
        (call, element), within = inside, f", in the portable form of {refused.call.function},"
    shrunk = shrink(call.with_tensors(call.tensors), element)
    if math.isfinite(shrunk.value):
        return None
    heading = _heading(outcome.verdict, f"{call.function}{within} gives {_named(shrunk.value)} on a CPU")
    return Script(source(shrunk.call, heading, outcome.verdict), heading, fails_here=True)


def _for_its_device(trace: StoredTrace, verdict_there: str, environment: Mapping[str, str]) -> Script:
    call, element = failing_call.from_trace(trace, None)
    placement, output = _placement(trace, environment), call.outputs()[call.output_path]
    if math.isfinite(value := worst_part(output[element])):
        verdict = answer.where_it_is_finite(verdict_there)
        seen = f"{call.function} failed on these operands in training, but not when this script was made"
        only_element = () if output.isfinite().all() else element
        heading = _heading(verdict, f"{seen}, on {output.device.type}")
        return Script(source(call, heading, verdict, placement, only_element), heading, fails_here=False)

    verdict = answer.where_it_fails_again(verdict_there, _judged(call, element, trace), is_other_device=False)
    smaller = shrink(call, element).call
    # Shrinking simplifies the values too, which may turn a kernel's fault into an overflow.
    if verdict != "kernel" or _is_still_the_kernel(smaller, value, trace):
        call = smaller
    heading = _heading(verdict, f"{call.function} gives {_named(value)} on {output.device.type}")
    return Script(source(call, heading, verdict, placement), heading, fails_here=True)


def _judged(call: FailingCall, element: tuple[int, ...], trace: StoredTrace) -> Judgement:
    assert trace.birth is not None
    return judge_operator(call.function, *call.split(), trace.ops[0].outputs.index(trace.birth.view), element)


def _is_still_the_kernel(call: FailingCall, bad: float, trace: StoredTrace) -> bool:
    output = call.output()
    places = [] if output is None else where_like(output, bad).nonzero()[:1].tolist()
    return bool(places) and _judged(call, tuple(places[0]), trace).verdict == "kernel"


def _placement(trace: StoredTrace, environment: Mapping[str, str]) -> Placement:
    """By the recording, since the machine that exports it may have no card."""
    op = trace.ops[0]
    kind = next((kind for kind in ACCELERATORS if any(device.type == kind for device in devices_of(trace))), None)
    if kind is None:
        return ON_THE_CPU
    fallback = f' if torch.{kind}.is_available() else "cpu"' if torch_compat.has_kernel(op.function, "cpu") else ""
    flags = (flag for key, flag in _CUDNN_FLAGS.items() if environment.get(key) == "True")
    lines = f'device = "{kind}"{fallback}', *(f"torch.backends.cudnn.{flag} = True" for flag in flags)
    on_it = (name for name, given in op.call.arguments.items() if any(v.device != CPU for v in leaves(given, View)))
    return Placement(lines, frozenset((*on_it, "device")))


def _heading(verdict: Verdict, seen: str) -> str:
    return f"{_OPENINGS[verdict]}: {seen} (torch {torch.__version__})."


def _named(value: float) -> str:
    return "NaN" if math.isnan(value) else str(value)
