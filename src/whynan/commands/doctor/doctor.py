"""Running a device's common kernels, forward and backward, against a float64 reference."""

from __future__ import annotations

import re
import time
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from whynan.backend.tensors import widened
from whynan.commands.doctor.doctor_cases import Case, cases
from whynan.support.excerpts import describe_error
from whynan.support.numbers import dtype_name

# Leaves room within half a minute for importing torch and starting the device.
SECONDS_ALLOWED = 20.0
# The largest error allowed, as a share of the largest true value.
TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}
CheckupOutcome = Literal["ok", "non-finite", "wrong", "error", "unsupported", "skipped"]
FAILURES = ("non-finite", "wrong", "error")
UNSUPPORTED = re.compile(r"not implemented|not supported|unsupported|(does not|doesn't) support", re.IGNORECASE)


@dataclass(frozen=True, slots=True, kw_only=True)
class Checkup:
    """The result of one case in one dtype."""

    family: str
    case: str
    dtype: str
    outcome: CheckupOutcome
    detail: str = ""


def check_device(
    device: torch.device, chosen: Iterable[Case] | None = None, seconds: float = SECONDS_ALLOWED
) -> list[Checkup]:
    """Try each case in each dtype. Those that the time does not allow are returned as skipped."""
    dtypes = [torch.float32, torch.float16, torch.bfloat16] + ([] if device.type == "mps" else [torch.float64])
    deadline = time.monotonic() + seconds
    checkups = []
    outcome: CheckupOutcome
    for case in cases() if chosen is None else chosen:
        reference: _Reference | None = None
        for dtype in dtypes:
            if time.monotonic() >= deadline:
                outcome, detail = "skipped", "out of time"
            else:
                try:
                    reference = reference or _Reference(case)
                    outcome, detail = reference.compare(device, dtype)
                except Exception as error:
                    outcome, detail = _outcome_of(error), describe_error(error)
            name = dtype_name(dtype)
            checkups.append(Checkup(family=case.family, case=case.name, dtype=name, outcome=outcome, detail=detail))
    return checkups


class _Reference:
    """One case's operands and float64 results."""

    def __init__(self, case: Case) -> None:
        self._case = case
        self._operands = [_random(shape, seed) for seed, shape in enumerate(case.shapes, 1)]
        self._results = self._evaluate(case.reference, torch.device("cpu"), torch.float64)

    def compare(self, device: torch.device, dtype: torch.dtype) -> tuple[CheckupOutcome, str]:
        tolerance = _tolerance(device, dtype)
        for name, result in self._evaluate(self._case.run, device, dtype).items():
            expected = self._results[name]
            if result.shape != expected.shape:
                return "wrong", f"{name} has shape {list(result.shape)}, not {list(expected.shape)}"
            if bad := int((~result.isfinite()).sum()):
                return "non-finite", f"{bad} of {result.numel()} elements of {name} are NaN or infinite"
            if not expected.isfinite().all():
                return "error", f"the float64 reference for {name} is itself not finite"
            error = float((result - expected).abs().max() / expected.abs().max())
            if not error <= tolerance:
                return "wrong", f"{name} is off by {error:.2g} of its largest value; {tolerance:g} is allowed"
        return "ok", ""

    def _evaluate(self, function: Callable[..., Tensor], device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
        operands = [operand.to(dtype, copy=True).to(device).requires_grad_() for operand in self._operands]
        with torch.enable_grad(), warnings.catch_warnings(action="ignore"):
            output = function(*operands)
            gradients = torch.autograd.grad(output, operands, _random(output.shape, 0).to(dtype).to(device))
        named = {f"the gradient of operand {index}": gradient for index, gradient in enumerate(gradients)}
        return {name: widened(result) for name, result in ({"the output": output} | named).items()}


def _random(shape: tuple[int, ...], seed: int) -> Tensor:
    """Multiples of 1/32 below 4, which every dtype holds exactly, so that one reference serves them all."""
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32)
    return (values.clamp(-3.9, 3.9) * 32).round() / 32


def _tolerance(device: torch.device, dtype: torch.dtype) -> float:
    # cuDNN convolves float32 as TF32 by default, and TF32 has the precision of float16.
    return TOLERANCES[torch.float16 if dtype == torch.float32 and device.type == "cuda" else dtype]


def _outcome_of(error: Exception) -> CheckupOutcome:
    if isinstance(error, torch.OutOfMemoryError):
        return "skipped"
    # A "CUDA error: operation not supported" is a broken set-up, not a missing kernel.
    is_missing = UNSUPPORTED.search(str(error)) and "CUDA error" not in str(error)
    return "unsupported" if is_missing or isinstance(error, NotImplementedError) else "error"
