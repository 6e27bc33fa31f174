"""Three bounds on what a trace may allocate: what it declares, what each operator would make, and the process."""

from __future__ import annotations

import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import accumulate
from pathlib import Path

import torch

from whynan.backend.op_call import OpCall
from whynan.incident.files import GIB, IncidentError
from whynan.portable.stored_trace import StoredTrace
from whynan.portable.views import storage_spans, timed_views
from whynan.support.numbers import describe_size
from whynan.support.trees import leaves

LIMIT_BYTES = 4 * GIB

# For thread stacks, the allocator's own arenas and modules that torch imports late.
_PROCESS_SLACK = 2 * GIB
_META = torch.device("meta")


def lifetimes(trace: StoredTrace) -> dict[int, tuple[int, int]]:
    """The indices of the first and the last operator to use each storage."""
    spans: dict[int, tuple[int, int]] = {}
    for index, view in timed_views(trace):
        first, last = spans.get(view.storage, (index, index))
        spans[view.storage] = min(first, index), max(last, index)
    return spans


def check_declared(trace: StoredTrace, limit: int) -> None:
    """Refuse a trace whose live storages, or a dense copy of any one view, would pass the limit."""
    changes: Counter[int] = Counter()
    used = lifetimes(trace)
    for storage, (_, size) in storage_spans(trace).items():
        first, last = used[storage]
        changes[first] += size
        changes[last + 1] -= size
    peak = max(accumulate(changes[index] for index in sorted(changes)), default=0)
    _check(max(peak, *(view.dense_bytes for _, view in timed_views(trace))), limit, "this stored step")


def check_predicted(call: OpCall, limit: int) -> None:
    """Refuse an operator that would make more than the limit, whatever outputs the trace declares for it."""
    on_meta = call.changed(torch.Tensor, lambda _, tensor: torch.empty_like(tensor, device=_META))
    if "device" in call.traits.parameters:
        on_meta = OpCall(call.function, on_meta.arguments | {"device": _META})
    elif not call.tensors:
        return
    try:
        results = leaves(on_meta.invoke(), torch.Tensor)
    except Exception:  # No meta kernel, or a size that depends on the data: `capped` is the bound for those.
        return
    size = sum(max(result.nbytes, result.untyped_storage().nbytes()) for result in results)
    _check(size, limit, str(call.function))


def _check(size: int, limit: int, subject: str) -> None:
    if size > limit:
        raise IncidentError(
            f"{subject} needs {describe_size(size)} of memory, over the limit of {describe_size(limit)}; "
            "`whynan replay --max-memory` raises the limit"
        )


@contextmanager
def capped(limit: int, devices: Iterable[torch.device]) -> Iterator[None]:
    """On Linux, make an allocation fail once the process has grown by twice the limit, and some slack.

    Twice, because each result exists for a moment both where the kernel put it and in its recorded layout.
    """
    # Accelerator drivers map far more address space than they use, so the cap is for the CPU only.
    if sys.platform != "linux" or any(device.type != "cpu" for device in devices):
        yield
        return
    import resource

    before = resource.getrlimit(resource.RLIMIT_DATA)
    with suppress(OSError, ValueError, OverflowError):
        if used := re.search(rb"VmData:\s*(\d+) kB", Path("/proc/self/status").read_bytes()):
            ceiling = int(used[1]) * 1024 + 2 * limit + _PROCESS_SLACK
            if before[0] == resource.RLIM_INFINITY or ceiling < before[0]:
                resource.setrlimit(resource.RLIMIT_DATA, (ceiling, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)
