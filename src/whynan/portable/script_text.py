"""Write one operator call as a script.

An incident may be a stranger's, and the script will be run. So no text of the incident is copied into it: names come
from this torch's own operator and schema, and values are printed from numbers and tensors. The one string that can
appear, an operator's mode, is written as a literal.
"""

from __future__ import annotations

import base64
import keyword
import math
from typing import NamedTuple

import torch

from whynan.backend.op_call import OpCall
from whynan.kernels.judgement import Verdict
from whynan.portable import failing_call
from whynan.portable.failing_call import FailingCall, NoScript
from whynan.portable.views import bytes_of
from whynan.support.numbers import describe_size
from whynan.support.trees import leaves, map_leaves

# A larger tensor is embedded as base64, up to a size that can still be attached to a bug report.
MAX_LISTED_ELEMENTS = 256
MAX_EMBEDDED_BYTES = 256 * 1024

_TAKEN_NAMES = frozenset(
    {"self", "input", "torch", "result", "nan", "inf", "b64decode", "print", "complex", "device", "is_finite"}
)
# What the script prints first: if its result is finite, and if it is not.
_ANSWERS: dict[Verdict, tuple[str, str]] = {
    "maths": ("It does not reproduce here.", "It is the maths, which fails anywhere: it reproduces here."),
    "kernel": (
        "It is that machine's kernel: the same call is finite here.",
        "It is the kernel, and this machine's is faulty too.",
    ),
    "unknown": ("It does not reproduce here.", "It reproduces here."),
}


class Placement(NamedTuple):
    """For a script that runs on an accelerator where there is one."""

    # Lines that define `device` and set its flags.
    lines: tuple[str, ...] = ()
    # The arguments that belong on it.
    arguments: frozenset[str] = frozenset()


ON_THE_CPU = Placement()


def source(
    call: FailingCall,
    heading: str,
    verdict: Verdict = "unknown",
    placement: Placement = ON_THE_CPU,
    only_element: tuple[int, ...] = (),
) -> str:
    """`only_element` is the one to look at, where others of the result are rightly not finite."""
    writer = _Writer()
    definitions, passed = [], {}
    for name, argument in call.arguments.items():
        writer.is_on_device = name in placement.arguments
        passed[name] = writer.literal(argument)
        if leaves(argument, torch.Tensor):
            definitions.append(f"{_variable(name)} = {passed[name]}")
            passed[name] = _variable(name)
    args, kwargs = OpCall(call.function, passed).split()
    args += [
        f"**{{{name!r}: {text}}}" if keyword.iskeyword(name) else f"{name}={text}" for name, text in kwargs.items()
    ]
    invocation = f"torch.ops.{call.function}({', '.join(args)})"

    holder, path = call.output_path
    result = (_variable(holder) if holder else invocation) + "".join(f"[{index}]" for index in path)
    checked = f"result{list(only_element)}" if only_element else "result"
    if_finite, if_not = _ANSWERS[verdict]
    lines = [
        f"# {heading}",
        *sorted(writer.imports),
        "import torch",
        "",
        *placement.lines,
        *([f"torch.manual_seed({failing_call.SEED})"] if call.traits.is_random else []),
        *definitions,
        *([invocation] if holder else []),
        f"result = {result}",
        f"is_finite = {checked}.isfinite().all()",
        f'print("{if_finite}" if is_finite else "{if_not}")',
        "print(result)",
        'assert is_finite, "the result is not finite"',
    ]
    return "\n".join(lines) + "\n"


def _variable(name: str) -> str:
    if name == "self":
        return "operand"
    return f"{name}_" if name in _TAKEN_NAMES or keyword.iskeyword(name) else name


class _Writer:
    """Python source for values, and the imports that it needs."""

    def __init__(self) -> None:
        self.imports: set[str] = set()
        self.is_on_device = False
        self._embedded = 0

    def literal(self, value: object) -> str:
        if isinstance(value, torch.Tensor):
            return self._tensor(value)
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(self.literal, value))}]"
        if isinstance(value, float) and not math.isfinite(value):
            return f"{'-' * (value < 0)}torch.{abs(value)}"
        if isinstance(value, complex):
            return f"complex({self.literal(value.real)}, {self.literal(value.imag)})"
        if isinstance(value, torch.device):
            return "torch.device(device)" if self.is_on_device else 'torch.device("cpu")'
        if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
            return str(value)
        if value is None or isinstance(value, int | float | str):
            return ascii(value)
        raise NoScript(f"an argument of type {type(value).__name__} cannot be written as source")

    def _tensor(self, tensor: torch.Tensor) -> str:
        options = f"dtype={tensor.dtype}" + (", device=device" if self.is_on_device else "")
        values = self._contiguous(tensor, options)
        if tensor.is_contiguous():
            return values
        # A layout such as `channels_last` chooses another kernel.
        return f"torch.empty_strided({list(tensor.shape)}, {list(tensor.stride())}, {options}).copy_({values})"

    def _contiguous(self, tensor: torch.Tensor, options: str) -> str:
        shape, flat = list(tensor.shape), tensor.cpu().flatten()
        if len(flat) == 0:
            return f"torch.empty({shape}, {options})"
        # Compared as bytes, so that NaN equals NaN and 0.0 is not -0.0.
        raw = bytes_of(flat.clone()).reshape(len(flat), -1)
        if len(flat) > 4 and bool((raw == raw[0]).all()):
            return f"torch.full({shape}, {self.literal(_shortest(flat[0].item(), tensor.dtype))}, {options})"
        if len(flat) <= MAX_LISTED_ELEMENTS:
            numbers = map_leaves(tensor.tolist(), float, lambda number: _shortest(number, tensor.dtype))
            return f"torch.tensor({self.literal(numbers)}, {options})"

        self._embedded += raw.numel()
        if self._embedded > MAX_EMBEDDED_BYTES:
            raise NoScript(f"the operands did not shrink below {describe_size(MAX_EMBEDDED_BYTES)}")
        self.imports.add("from base64 import b64decode")
        data = f'bytearray(b64decode("{base64.b64encode(raw.numpy().tobytes()).decode()}"))'
        move = ".to(device)" if self.is_on_device else ""
        return f"torch.frombuffer({data}, dtype={tensor.dtype}).reshape({shape}){move}"


def _shortest(number: complex, dtype: torch.dtype) -> complex:
    """The number with the fewest digits that is the same in `dtype`: 0.1 rather than 0.10000000149011612."""
    if not isinstance(number, float) or not math.isfinite(number):
        return number
    candidates = (float(f"{number:.{digits}g}") for digits in range(1, 18))
    largest = torch.finfo(dtype).max
    return next(
        (short for short in candidates if abs(short) <= largest and torch.tensor(short, dtype=dtype).item() == number),
        number,
    )
