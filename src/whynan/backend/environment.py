"""The facts about a machine that can change a numerical result, and how two machines differ.

The facts travel in bug reports, so none of them names a host, a user or a path.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import platform
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

from whynan.backend.packages import imported_packages
from whynan.support.numbers import dtype_name

ABSENT = "(absent)"

# For a machine that is described with no run to go by.
PACKAGES = (
    "numpy",
    "torchvision",
    "torchaudio",
    "triton",
    "flash-attn",
    "xformers",
    "bitsandbytes",
    "deepspeed",
    "lightning",
    "pytorch-lightning",
    "transformers",
    "accelerate",
    "diffusers",
    "peft",
    "safetensors",
    "whynan",
)

# Each of these picks a kernel or a precision, and none holds a path.
VARIABLES = (
    "ATEN_CPU_CAPABILITY",
    "CUBLAS_WORKSPACE_CONFIG",
    "MKL_CBWR",
    "NVIDIA_TF32_OVERRIDE",
    "ONEDNN_DEFAULT_FPMATH_MODE",
    "ONEDNN_MAX_CPU_ISA",
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
)

# A recorded environment may be a stranger's.
_MOST_PACKAGES = 2000

Probes = dict[str, Callable[[], object]]


def collect() -> dict[str, str]:
    """Describe this process. A fact that does not apply or cannot be read is left out."""
    return _machine() | _installed(PACKAGES)


def of_this_run() -> tuple[dict[str, str], tuple[str, ...]]:
    """The facts with the version of every package that has been imported, and the keys that are those packages."""
    facts = _machine() | _installed(["whynan"])
    packages = {name: version for name, version in imported_packages().items() if name not in facts}
    return facts | packages, tuple(packages)


def beside(recorded: Mapping[str, str]) -> dict[str, str]:
    """This process, with the packages of another and no more. It need not have imported them."""
    facts = {key: value for key, value in collect().items() if key in recorded or key not in PACKAGES}
    return facts | _installed([key for key in recorded if key not in facts][:_MOST_PACKAGES])


def _installed(packages: Iterable[str]) -> dict[str, str]:
    return _read({name: partial(metadata.version, name) for name in packages})


def _machine() -> dict[str, str]:
    """The card is described only if CUDA is already in use: starting it costs seconds and breaks a later fork."""
    probes: Probes = {
        "python": platform.python_version,
        "system": lambda: f"{platform.system()} {platform.machine()}",
        "cpu": _processor_name,
    }
    with contextlib.suppress(Exception):
        import torch

        probes |= _torch_probes(torch)
        if torch.version.cuda or torch.version.hip:
            probes |= _cuda_probes(torch)
    probes |= {name: partial(os.environ.get, name) for name in VARIABLES}
    return _read(probes)


def driver() -> dict[str, str]:
    """What the NVIDIA driver says of itself. `collect` asks only if torch was built to use it."""
    return _read(_driver_probes())


def differences(a: Mapping[str, str], b: Mapping[str, str]) -> list[tuple[str, str, str]]:
    """Each key on which two environments differ, with its value in `a` and in `b`."""
    rows = [(key, a.get(key, ABSENT), b.get(key, ABSENT)) for key in {**a, **b}]
    return [(key, first, second) for key, first, second in rows if first != second]


def _read(probes: Probes) -> dict[str, str]:
    facts = {}
    for key, probe in probes.items():
        with contextlib.suppress(Exception):
            if (value := probe()) not in (None, ""):
                facts[key] = str(value)
    return facts


def _driver_probes() -> Probes:
    return {"driver": _driver_version, "driver_cuda": _newest_cuda_of_driver}


def _torch_probes(torch: Any) -> Probes:
    return {
        "cpu_capability": lambda: torch.backends.cpu.get_cpu_capability(),
        "torch": lambda: torch.__version__,
        "cuda": lambda: torch.version.cuda or "none",
        "rocm": lambda: torch.version.hip,
        "device": lambda: torch.cuda.get_device_name() if torch.cuda.is_initialized() else "cpu",
        "threads": lambda: torch.get_num_threads(),
        "default_dtype": lambda: dtype_name(torch.get_default_dtype()),
        "float32_matmul_precision": lambda: torch.get_float32_matmul_precision(),
        "deterministic_algorithms": lambda: torch.are_deterministic_algorithms_enabled(),
        "onednn": lambda: torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled,
    }


def _cuda_probes(torch: Any) -> Probes:
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    probes: Probes = {
        # Asking loads the library, and the process aborts if memory does not allow that.
        "cudnn": lambda: cudnn.version() if torch.cuda.is_initialized() else None,
        **_driver_probes(),
        "cudnn_enabled": lambda: cudnn.enabled,
        "cudnn_benchmark": lambda: cudnn.benchmark,
        "cudnn_deterministic": lambda: cudnn.deterministic,
        "cudnn_tf32": lambda: _allows_tf32(getattr(cudnn, "conv", None), cudnn),
        "matmul_tf32": lambda: _allows_tf32(cuda.matmul, cuda.matmul),
        "float16_reduced_reduction": lambda: cuda.matmul.allow_fp16_reduced_precision_reduction,
        "bfloat16_reduced_reduction": lambda: cuda.matmul.allow_bf16_reduced_precision_reduction,
        "float16_accumulation": lambda: cuda.matmul.allow_fp16_accumulation,
        "flash_attention": lambda: cuda.flash_sdp_enabled(),
        "efficient_attention": lambda: cuda.mem_efficient_sdp_enabled(),
        "cudnn_attention": lambda: cuda.cudnn_sdp_enabled(),
    }
    if torch.cuda.is_initialized():
        probes |= {
            "device_capability": lambda: "{}.{}".format(*torch.cuda.get_device_capability()),
            "device_count": lambda: torch.cuda.device_count(),
            "built_for": lambda: " ".join(torch.cuda.get_arch_list()),
        }
    return probes


def _allows_tf32(new_flags: Any, old_flags: Any) -> bool:
    try:
        return bool(old_flags.allow_tf32)
    except RuntimeError:  # From torch 2.9 the old flag refuses to be read once the new one has been set.
        return bool(new_flags.fp32_precision == "tf32")


def _processor_name() -> str:
    with contextlib.suppress(OSError), open("/proc/cpuinfo", encoding="utf-8", errors="replace") as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor()


def _driver_version() -> str | None:
    with contextlib.suppress(OSError):
        banner = Path("/proc/driver/nvidia/version").read_text(encoding="utf-8", errors="replace")
        if found := re.search(r"\s(\d{3,}\.\d+(?:\.\d+)?)\s", banner):
            return found[1]
    nvml = ctypes.CDLL("nvml.dll" if sys.platform == "win32" else "libnvidia-ml.so.1")
    if nvml.nvmlInit_v2() != 0:
        return None
    try:
        text = ctypes.create_string_buffer(80)
        return text.value.decode() if nvml.nvmlSystemGetDriverVersion(text, len(text)) == 0 else None
    finally:
        nvml.nvmlShutdown()


def _newest_cuda_of_driver() -> str | None:
    # This one call of the driver needs no cuInit, so it starts nothing.
    library = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    version = ctypes.c_int()
    if library.cuDriverGetVersion(ctypes.byref(version)) != 0 or version.value == 0:
        return None
    return f"{version.value // 1000}.{version.value % 1000 // 10}"
