"""The same trace for another device or another floating-point type."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

import torch

from whynan.errors import UsageError
from whynan.portable.stored_trace import StoredOp, StoredTrace
from whynan.portable.views import map_arguments, map_views, timed_views, typed
from whynan.support.numbers import dtype_name

CPU = torch.device("cpu")
ACCELERATORS = ("cuda", "mps", "xpu")

_COMPLEX = {torch.float16: torch.complex32, torch.float32: torch.complex64, torch.float64: torch.complex128}


def is_present(device: torch.device) -> bool:
    if device.type == "cpu":
        return True
    backend = getattr(torch, device.type, None) if device.type in ACCELERATORS else None
    return backend is not None and backend.is_available() and (device.index or 0) < backend.device_count()


def devices_of(trace: StoredTrace) -> set[torch.device]:
    return {view.device for _, view in timed_views(trace)}


def place_for(recorded: torch.device) -> torch.device:
    """The recorded device, else the first of its kind, else the CPU."""
    return next(device for device in (recorded, torch.device(recorded.type, 0), CPU) if is_present(device))


def on_device(trace: StoredTrace, wanted: torch.device | None) -> StoredTrace:
    """Move to `wanted`, or with None to the nearest that this machine has."""
    # An accelerator's kernels expect some tensors, such as sequence lengths, to stay on the CPU.
    accelerated = any(device.type != "cpu" for device in devices_of(trace))

    def moved(device: torch.device) -> torch.device:
        return place_for(device) if wanted is None or (accelerated and device.type == "cpu") else wanted

    def moved_op(op: StoredOp) -> StoredOp:
        # One kind of device cannot load the generator state of another.
        keeps_kind = all(moved(view.device).type == view.device.type for view in op.outputs)
        return replace(map_arguments(op, torch.device, moved), rng_state=op.rng_state if keeps_kind else None)

    ops = list(map(moved_op, trace.ops))
    return map_views(replace(trace, ops=ops), lambda view: replace(view, device=moved(view.device)))


def in_dtype(trace: StoredTrace, wanted: torch.dtype) -> StoredTrace:
    """Every floating-point tensor, and every cast to one, in `wanted`."""

    def changed(dtype: torch.dtype) -> torch.dtype:
        if dtype.is_complex and wanted not in _COMPLEX:
            raise UsageError(f"this stored step has complex tensors, which have no {dtype_name(wanted)} form")
        return _COMPLEX[wanted] if dtype.is_complex else wanted if dtype.is_floating_point else dtype

    kinds: defaultdict[int, set[torch.dtype]] = defaultdict(set)
    for _, view in timed_views(trace):
        if view.numel:
            kinds[view.storage].add(view.dtype.to_real())
    storages = dict(trace.storages)
    for storage, dtypes in kinds.items():
        if not any(dtype.is_floating_point for dtype in dtypes):
            continue
        if len(dtypes) > 1:
            names = " and ".join(sorted(map(dtype_name, dtypes)))
            raise UsageError(f"this stored step reads the same bytes as {names}, so it cannot change its dtype")
        if storage in storages:
            storages[storage] = typed(storages[storage].clone(), *dtypes).to(wanted).view(torch.uint8)

    ops = [map_arguments(op, torch.dtype, changed) for op in trace.ops]
    return map_views(replace(trace, ops=ops, storages=storages), lambda view: replace(view, dtype=changed(view.dtype)))
