"""`check_kernel`: the test that a kernel's author runs."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from whynan.kernels.blocks import Fill, extent_of
from whynan.kernels.findings import Finding, KernelCheck
from whynan.kernels.memory import MemorySearch
from whynan.kernels.trials import Bench, Plan, Trial, operand_name
from whynan.kernels.values import differing, is_inexact, snapshot, widened
from whynan.nesting import keyed_leaves, leaves
from whynan.torch_compat import OpOverload, schema_of

# Loose enough for another order of summation. Anything narrower than these two is allowed four roundings.
TOLERANCES = {torch.float64: 1e-9, torch.complex128: 1e-9, torch.float32: 1e-4, torch.complex64: 1e-4}


def check_kernel(
    fn: Callable[..., Any],
    *args: Any,
    reference: Callable[..., Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    outputs: Collection[int | str] = (),
    rtol: float | None = None,
    atol: float | None = None,
    guard_bytes: int | None = None,
) -> KernelCheck:
    """Run `fn(*args, **kwargs)` between guard zones and report its memory faults.

    `fn` is called several times, always on copies of the tensors and arrays, so it must take its pointers from the
    arguments it is given. `outputs` lists the positions or keywords of arguments that it should fill completely.
    `reference` takes the same arguments and gives the right answer, to within `atol + rtol * abs(answer)`.
    `guard_bytes` is the width of each guard zone; an access beyond it is neither seen nor contained.
    """
    kwargs = dict(kwargs or {})
    _validate(fn, reference, args, kwargs, outputs, guard_bytes)
    if any(tolerance is not None and not tolerance >= 0 for tolerance in (rtol, atol)):
        raise ValueError(f"rtol and atol must not be negative or NaN, but are {rtol} and {atol}")
    bench = Bench(fn, args, kwargs, {*outputs, *declared_outputs(fn, kwargs)}, guard_bytes)
    search = MemorySearch(bench)
    if not search.clean.buffers:
        raise ValueError("nothing to guard: pass the kernel's tensors or arrays as arguments, not their addresses")
    findings = search.findings()
    if reference is not None:
        expected = Bench(reference, args, kwargs, bench.outputs).run(Plan(Fill.ZERO))
        if expected.error is not None:
            raise expected.error
        findings += _mismatches(bench, search.clean, expected, rtol, atol)
    return KernelCheck(findings=tuple(findings), runs=bench.runs)


def declared_outputs(fn: Callable[..., Any], kwargs: Mapping[str, Any]) -> list[str]:
    if isinstance(fn, OpOverload):
        return [argument.name for argument in schema_of(fn).arguments if argument.is_out]
    return ["out"] if "out" in kwargs else []


def _validate(
    fn: object,
    reference: object,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    outputs: Collection[int | str],
    guard_bytes: int | None,
) -> None:
    if not callable(fn):
        raise TypeError(f"the kernel must be callable, not {type(fn).__name__}")
    if reference is not None and not callable(reference):
        raise TypeError(f"reference must be a function of the kernel's arguments, not {type(reference).__name__}")
    if guard_bytes is not None and (not isinstance(guard_bytes, int) or guard_bytes < 1):
        raise ValueError(f"guard_bytes must be a positive whole number, not {guard_bytes!r}")
    if isinstance(outputs, str) or not isinstance(outputs, Collection):
        raise TypeError(f"outputs must be a list of positions or keywords, such as [{outputs!r}]")
    operands: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
    for key in outputs:
        if not any(extent_of(leaf) for leaf in leaves(operands.get(key))):
            raise ValueError(f"outputs names argument {key!r}, which is not a tensor or array with elements")


def _mismatches(bench: Bench, got: Trial, expected: Trial, rtol: float | None, atol: float | None) -> Iterator[Finding]:
    if expected.returned:
        results, answers = _results_to_compare(bench, got, len(expected.returned)), list(expected.returned.values())
    else:
        results, answers = got.operands, list(expected.operands.values())
        if got.returned and not _written_operands(bench, expected):
            raise ValueError("the reference returned no tensor, array or number, and wrote to no argument")
    if len(results) != len(answers):
        yield Finding(kind="mismatch", text=f"gives {len(results)} results where the reference gives {len(answers)}")
        return
    for (name, result), answer in zip(results.items(), answers, strict=True):
        if finding := _mismatch(name, result, answer, rtol, atol):
            yield finding


def _results_to_compare(bench: Bench, got: Trial, wanted: int) -> dict[str, Tensor]:
    """A C function fills its arguments and returns nothing or a status, where its reference returns the answer."""
    written = _written_operands(bench, got)
    returns_status = all(result.ndim == 0 and not is_inexact(result) for result in got.returned.values())
    return written if returns_status and len(written) == wanted else got.returned


def _written_operands(bench: Bench, trial: Trial) -> dict[str, Tensor]:
    written = {}
    for path, original in keyed_leaves(bench.operands):
        name = operand_name(path)
        if (after := trial.operands.get(name)) is not None and (before := snapshot(original)) is not None:
            changed = before.shape != after.shape or bool(differing(before, after).any())
            if path[0] in bench.outputs or changed:
                written[name] = after
    return written


def _mismatch(name: str, result: Tensor, answer: Tensor, rtol: float | None, atol: float | None) -> Finding | None:
    if result.shape != answer.shape:
        text = f"gives {name} the shape {list(result.shape)} where the reference gives {list(answer.shape)}"
        return Finding(kind="mismatch", text=text, buffer=name)
    if not result.numel():
        return None
    got, wanted = torch.broadcast_tensors(widened(result), widened(answer))
    common = torch.promote_types(got.dtype, wanted.dtype)
    default = max(_tolerance(result), _tolerance(answer))
    rtol = default if rtol is None else rtol
    # Cancellation leaves an error that is small beside the typical element, not beside the one it lands on.
    atol = default * float(wanted.abs().nan_to_num(0, 0, 0).mean()) if atol is None else atol
    places = (~torch.isclose(got.to(common), wanted.to(common), rtol=rtol, atol=atol, equal_nan=True)).nonzero()
    if not len(places):
        return None
    first = tuple(places[0].tolist())
    text = (
        f"differs from the reference in {len(places)} of {result.numel()} elements of {name}; "
        f"at {list(first)} it gives {got[first].item():.6g}, not {wanted[first].item():.6g}"
    )
    return Finding(kind="mismatch", text=text, buffer=name, elements=len(places))


def _tolerance(tensor: Tensor) -> float:
    return TOLERANCES.get(tensor.dtype, 4 * torch.finfo(tensor.dtype).eps) if is_inexact(tensor) else 0.0
