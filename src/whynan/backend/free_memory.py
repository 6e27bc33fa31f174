"""How much memory is free, on the host and on a device, so that whynan's own needs never take the last of it."""

from __future__ import annotations

import contextlib
import functools
import gc
import math
import mmap
import os
import re
import time
import traceback
from collections import Counter
from pathlib import Path

import torch

HOST = torch.device("cpu")
# Below this, reading the system's counters takes longer than the copy.
WORTH_ASKING_BYTES = 4 << 20
_FRESH_SECONDS = 0.1
_CGROUP_ROOT, _OWN_CGROUPS = "/sys/fs/cgroup", "/proc/self/cgroup"
# A group's limit, what it uses, and the key of its file cache, which can be given up: cgroup v2, then v1.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}
_graphs_captured = 0


def can_spare(size: int, device: torch.device = HOST, share: float = 0.5) -> bool:
    """Whether `size` bytes are at most that share of what is spare there."""
    return size < WORTH_ASKING_BYTES or size <= share * spare_bytes(device)


def spare_bytes(device: torch.device = HOST) -> float:
    """What is free; on CUDA, what stays free at the script's own peak. Infinite where the system does not say."""
    if device.type == "cpu":
        return _free_on_host()
    try:
        return _spare_on_card(device) if device.type == "cuda" else math.inf
    except RuntimeError:
        return math.inf  # An allocator that the script has plugged in keeps no statistics.


def recently_spare_bytes(device: torch.device) -> float:
    """For a question on every step. Reading the host's counters takes longer than a small step does."""
    return _free_on_host_in(int(time.monotonic() / _FRESH_SECONDS)) if device.type == "cpu" else spare_bytes(device)


@functools.lru_cache(maxsize=1)
def _free_on_host_in(interval: int) -> float:
    return _free_on_host()


def spare_on_cards() -> float:
    """The least that is spare on a GPU that this process uses. Querying another would start a CUDA context there."""
    cards = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    try:
        used = [torch.device("cuda", index) for index in cards if torch.cuda.max_memory_allocated(index)]
    except RuntimeError:
        return math.inf
    return min(map(spare_bytes, used), default=math.inf)


def _spare_on_card(device: torch.device) -> int:
    free, total = torch.cuda.mem_get_info(device)
    usable = free + torch.cuda.memory_allocated(device)
    # Some builds of torch report neither their cache nor a limit that the script has set.
    with contextlib.suppress(AttributeError):
        usable = free + torch.cuda.memory_reserved(device)
        usable = min(usable, int(total * torch.cuda.get_per_process_memory_fraction(device)))
    idle_in_graphs = _idle_in_graph_pools(_graphs_captured).get(device.index or 0, 0) if _graphs_captured else 0
    return max(0, usable - idle_in_graphs - torch.cuda.max_memory_allocated(device))


def note_graph_capture() -> None:
    global _graphs_captured
    _graphs_captured += 1


@functools.lru_cache(maxsize=1)
def _idle_in_graph_pools(captures: int) -> Counter[int]:
    """By card. A CUDA graph keeps its pool to itself, although the allocator counts most of that as cached."""
    idle = Counter[int]()
    for segment in torch.cuda.memory_snapshot():
        if any(segment["segment_pool_id"]):
            idle[segment["device"]] += segment["total_size"] - segment["allocated_size"]
    return idle


def _free_on_host() -> float:
    """Linux kills a process that takes too much, and raises no error first."""
    limits = [math.inf]
    with contextlib.suppress(OSError, LookupError):
        limits.append(_number_after("MemAvailable:", "/proc/meminfo") * 1024)
    with contextlib.suppress(OSError, LookupError):
        mapped = _number_after("", "/proc/self/statm") * mmap.PAGESIZE
        limits.append(_number_after("Max address space", "/proc/self/limits") - mapped)
    for folder, (limit, used, cache) in _cgroups():
        with contextlib.suppress(OSError, LookupError):
            free = _number_after("", f"{folder}/{limit}") - _number_after("", f"{folder}/{used}")
            limits.append(free + _number_after(cache, f"{folder}/memory.stat"))
    return max(0, min(limits)) / _ranks_on_this_machine()


@functools.cache
def _cgroups() -> list[tuple[Path, tuple[str, str, str]]]:
    """Those that have a limit, from this process's own up. A container limits the root, and Slurm a job's group."""
    own = {"": "/", "memory": "/"}
    with contextlib.suppress(OSError, ValueError):
        for line in Path(_OWN_CGROUPS).read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            own |= dict.fromkeys(own.keys() & controllers.split(","), path)
    found = []
    for controller, names in _CGROUP_FILES.items():
        group = Path(own[controller].lstrip("/"))
        folders = (Path(_CGROUP_ROOT, controller, each) for each in (group, *group.parents))
        found += [(folder, names) for folder in folders if os.path.exists(folder / names[0])]
    return found


def _ranks_on_this_machine() -> int:
    """Each of them sees the same free memory, and wants its copy at the same moment."""
    counts = (os.environ.get(name, "") for name in ("LOCAL_WORLD_SIZE", "SLURM_NTASKS_PER_NODE"))
    return next((int(count) for count in counts if count.isdigit() and int(count)), 1)


def _number_after(label: str, path: str) -> int:
    return int(re.findall(rf"^{label}\s*(\d+)", Path(path).read_text(), re.MULTILINE)[0])


def is_out_of_memory(error: BaseException) -> bool:
    """The CPU's allocator and CUDA's libraries have no error class of their own for it."""
    words = ("can't allocate memory", "not enough memory", "out of memory", "bad_alloc", "ALLOC_FAILED")
    says_so = isinstance(error, RuntimeError) and any(word in str(error) for word in words)
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or says_so


def release(error: BaseException) -> None:
    """Free the tensors that a failed attempt left in its frames and in reference cycles."""
    traceback.clear_frames(error.__traceback__)
    gc.collect()
