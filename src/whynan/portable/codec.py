"""Translate stored traces to and from the records of tape.json.

Decoding trusts nothing. It raises ValueError with the end of a sentence that says what is wrong.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any

import msgspec
import torch

from whynan.portable import policy
from whynan.portable.step_format import OpRecord, PartRecord, Scope, TargetRecord, ViewRecord
from whynan.portable.stored_trace import StoredOp, StoredTrace, Summary, Target
from whynan.portable.views import inputs_of, timed_views
from whynan.support.excerpts import printable
from whynan.support.numbers import dtype_name
from whynan.trace.view import View

# Far above any real trace. They bound the work that a hostile file can ask for.
MAX_OPS = 200_000
MAX_AXES = 64
MAX_NESTING = 4
MAX_RNG_BYTES = 16_384
_MAX_INDEX = 2**62

# Names are looked up here and never on the torch module. An entry that this torch lacks is left out.
DTYPES: dict[str, torch.dtype] = {
    name: getattr(torch, name)
    for name in (
        *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
        *("float16", "bfloat16", "float32", "float64", "complex32", "complex64", "complex128"),
        *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
    )
    if hasattr(torch, name)
}
_CONSTANTS: dict[str, Mapping[str, object]] = {
    "dtype": DTYPES,
    "layout": {"strided": torch.strided},
    "memory_format": {
        "contiguous_format": torch.contiguous_format,
        "preserve_format": torch.preserve_format,
        "channels_last": torch.channels_last,
        "channels_last_3d": torch.channels_last_3d,
    },
}
_DEVICE = re.compile(r"(cpu|cuda|mps|xpu|hpu|xla|mtia)(:[0-9]{1,2})?")


class UnknownOperator(ValueError):
    """The trace may be sound, but it was recorded with an operator that this torch lacks."""


def encode_part(scope: Scope, trace: StoredTrace) -> tuple[PartRecord, dict[str, torch.Tensor]]:
    """The record of a trace, and the bytes that it names."""
    storages = {storage: f"{scope}.storage.{storage}" for storage in trace.storages}
    blobs = {name: trace.storages[storage] for storage, name in storages.items()}
    ops = []
    for index, op in enumerate(trace.ops):
        rng_name = None
        if op.rng_state is not None:
            rng_name = f"{scope}.rng.{index}"
            blobs[rng_name] = op.rng_state
        if reason := policy.refusal(op.function):
            raise ValueError(f"{op.function} at {op.label or f'operator {index}'} {reason}")
        ops.append(
            OpRecord(
                op=str(op.function),
                args=_encode_value(op.args),
                kwargs={name: _encode_value(value) for name, value in op.kwargs.items()},
                outputs=[_encode_view(view) for view in op.outputs],
                summaries=[None if ends is None else (float(ends.low), float(ends.high)) for ends in op.summaries],
                rng_state=rng_name,
                label=op.label,
            )
        )
    birth = None if trace.birth is None else _encode_target(trace.birth)
    return PartRecord(scope, storages, ops, birth, _encode_target(trace.symptom)), blobs


def _encode_view(view: View) -> ViewRecord:
    layout = tuple(view.size), tuple(view.stride), view.offset
    return ViewRecord(view.storage, dtype_name(view.dtype), *layout, str(view.device), view.conjugate, view.negative)


def _encode_target(target: Target) -> TargetRecord:
    return TargetRecord(target.after, _encode_view(target.view), tuple(target.element))


def _encode_value(value: object) -> Any:
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, float):
        # Tagged, since strict JSON turns these into strings, and an argument may really be the string "NaN".
        return value if math.isfinite(value) else {"float": value}
    if isinstance(value, list | tuple):
        return [_encode_value(item) for item in value]
    if isinstance(value, View):
        return {"tensor": _encode_view(value)}
    if isinstance(value, complex):
        return {"complex": [value.real, value.imag]}
    if isinstance(value, torch.device):
        return {"device": str(value)}
    if isinstance(value, torch.Generator):
        # The replay loads the operator's `rng_state` into the default generator.
        return None
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return {type(value).__name__: dtype_name(value)}
    raise ValueError(f"an argument of type {type(value).__name__} cannot be stored")


def decode_part(record: PartRecord, blobs: Mapping[str, torch.Tensor]) -> StoredTrace:
    """A trace that holds only allowed operators, and whose every view lies inside memory that exists by then."""
    if len(record.steps) > MAX_OPS:
        raise ValueError(f"it has {len(record.steps)} operators, over the limit of {MAX_OPS}")
    ops = [_decode_op(op, blobs) for op in record.steps]
    storages = {storage: _blob(name, blobs) for storage, name in record.storages.items()}
    birth = None if record.birth is None else _decode_target(record.birth, len(ops))
    trace = StoredTrace(ops, storages, birth, _decode_target(record.symptom, len(ops)))
    _check_storages(trace)
    return trace


def _blob(name: str, blobs: Mapping[str, torch.Tensor]) -> torch.Tensor:
    if name not in blobs:
        raise ValueError(f"the tensor {name!r} is missing")
    return blobs[name]


def _decode_op(record: OpRecord, blobs: Mapping[str, torch.Tensor]) -> StoredOp:
    function = policy.find(record.op)
    if function is None and record.op.startswith("aten."):
        raise UnknownOperator(f"torch {torch.__version__} has no operator {printable(record.op)}")
    if function is None:
        raise ValueError(f"{record.op} is not one of torch's own aten operators")
    if reason := policy.refusal(function):
        raise ValueError(f"{function} {reason}")
    policy.check_arguments(function, record.args, record.kwargs)
    if len(record.summaries) != len(record.outputs):
        raise ValueError(f"{function} does not have one summary for each output")
    rng_state = None if record.rng_state is None else _blob(record.rng_state, blobs)
    if rng_state is not None and len(rng_state) > MAX_RNG_BYTES:
        raise ValueError(f"the generator state of {function} is too large")
    return StoredOp(
        function=function,
        args=tuple(_decode_value(value) for value in record.args),
        kwargs={name: _decode_value(value) for name, value in record.kwargs.items()},
        outputs=tuple(_decode_view(view) for view in record.outputs),
        summaries=tuple(None if summary is None else Summary(*summary) for summary in record.summaries),
        rng_state=rng_state,
        label=printable(record.label),
    )


def _decode_value(value: object, depth: int = 0) -> object:
    if depth > MAX_NESTING:
        raise ValueError("an argument is nested too deeply")
    match value:
        case None | int() | float() | str():
            return value
        case list():
            return [_decode_value(item, depth + 1) for item in value]
        case {"tensor": view}:
            return _decode_view(view if isinstance(view, ViewRecord) else _convert(view, ViewRecord))
        case {"float": number}:
            return _convert(number, float)
        case {"complex": parts}:
            return complex(*_convert(parts, tuple[float, float]))
        case {"device": str(name)}:
            return _decode_device(name)
        case dict() if len(value) == 1:
            ((kind, name),) = value.items()
            return _decode_constant(kind, name)
    raise ValueError("an argument is of no known kind")


def _convert(value: object, kind: Any) -> Any:
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        raise ValueError(f"an argument is malformed: {error}") from None


def _decode_constant(kind: str, name: object) -> Any:
    if not isinstance(name, str) or name not in _CONSTANTS.get(kind, {}):
        raise ValueError(f"the {kind} {name} is not supported")
    return _CONSTANTS[kind][name]


def _decode_device(name: str) -> torch.device:
    try:
        if _DEVICE.fullmatch(name):
            return torch.device(name)
    except RuntimeError:
        pass
    raise ValueError(f"the device {name} is not supported")


def _decode_view(record: ViewRecord) -> View:
    if len(record.size) != len(record.stride) or len(record.size) > MAX_AXES:
        raise ValueError(f"a view of storage {record.storage} has unusable axes")
    numbers = (record.offset, *record.size, *record.stride, math.prod(record.size))
    if not all(0 <= number < _MAX_INDEX for number in numbers):
        raise ValueError(f"a view of storage {record.storage} has a negative or enormous size, stride or offset")
    dtype, device = _decode_constant("dtype", record.dtype), _decode_device(record.device)
    layout = record.size, record.stride, record.offset
    return View(record.storage, dtype, *layout, device, record.conjugate, record.negative)


def _decode_target(record: TargetRecord, op_count: int) -> Target:
    view = _decode_view(record.view)
    if not -1 <= record.step < op_count:
        raise ValueError(f"the bad value is said to follow operator {record.step} of {op_count}")
    inside = all(0 <= index < length for index, length in zip(record.element, view.size, strict=False))
    if not inside or len(record.element) != len(view.size):
        raise ValueError("the bad element lies outside its tensor")
    return Target(record.step, view, record.element)


def _check_storages(trace: StoredTrace) -> None:
    devices: dict[int, torch.device] = {}
    for _, view in timed_views(trace):
        if not view.numel:
            continue
        if devices.setdefault(view.storage, view.device) != view.device:
            raise ValueError(f"storage {view.storage} is on two devices")
        if view.storage in trace.storages and view.byte_range[1] > len(trace.storages[view.storage]):
            raise ValueError(f"a view reaches outside storage {view.storage}")

    made = dict.fromkeys(trace.storages, -1)
    reads = [(target.after, target.view) for target in (trace.birth, trace.symptom) if target is not None]
    for index, op in enumerate(trace.ops):
        reads += [(index - 1, view) for view in inputs_of(op)]
        for view in op.outputs:
            made.setdefault(view.storage, index)
    for after, view in reads:
        if view.numel and made.get(view.storage, math.inf) > after:
            raise ValueError(f"storage {view.storage} is read before anything stores or writes it")
