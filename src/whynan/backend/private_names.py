"""The private names of torch and of the engines that whynan relies on, and whether an installed release has them.

`torch_compat.py`, `engines.py` and `resuming/frameworks.py` use them. Python files are read and not imported, which
would take seconds and can have effects.
"""

from __future__ import annotations

import importlib.util
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch


class NeededNames(NamedTuple):
    """Names that one part of whynan needs."""

    purpose: str
    # A pattern for the files that define them, starting at the package. Empty for attributes of torch's native code.
    files: str
    names: str

    @property
    def package(self) -> str:
        return self.files.partition("/")[0] or "torch"


class NameCheck(NamedTuple):
    """Which of the names for one purpose a package lacks."""

    package: str
    purpose: str
    total: int
    missing: tuple[str, ...]


TABLE = (
    NeededNames(
        "the tape",
        "",
        """_C._push_on_torch_function_stack _C._pop_torch_function_stack _C._len_torch_function_stack
        _C._get_function_stack_at _C._is_torch_function_mode_enabled _C._EnableTorchFunction _C._is_any_autocast_enabled
        _C._are_functorch_transforms_active _C._is_tracing _C._functorch _C._FunctionBase _C._nn
        _C._AutoDispatchBelowADInplaceOrView _C._get_flash_sdp_enabled _C._get_mem_efficient_sdp_enabled
        _C._get_math_sdp_enabled _C._get_cudnn_sdp_enabled
        _foreach_norm _foreach_copy_ Tensor._version Tensor._base Tensor._values Tensor._indices
        Tensor._post_accumulate_grad_hooks UntypedStorage._cdata
        _tensor _utils _ops _functorch jit._script""",
    ),
    NeededNames(
        "the tape",
        "torch/autograd/*.py",
        "_engine_run_backward _get_grad_fn_or_grad_acc _SingleLevelFunction _forward_cls",
    ),
    NeededNames(
        "the tape", "torch/autograd/profiler.py", "_record_function_enter_new _record_function_exit _RecordFunction"
    ),
    NeededNames("the tape", "torch/_functorch/*.py", "vmap_impl grad_impl grad_and_value_impl"),
    NeededNames("the tape", "torch/nn/utils/stateless.py", "_functional_call"),
    NeededNames("the tape", "torch/utils/_device.py", "DeviceContext old_device"),
    NeededNames(
        "modules",
        "torch/nn/modules/module.py",
        "_parameters _buffers _modules _apply _forward_hooks _forward_pre_hooks _compiled_call_impl",
    ),
    NeededNames("modules", "torch/jit/_script.py", "_c _concrete_type OrderedDictWrapper"),
    NeededNames(
        "updates",
        "torch/optim/optimizer.py",
        "_global_optimizer_pre_hooks _global_optimizer_post_hooks _optimizer_step_pre_hooks "
        "_optimizer_step_post_hooks hooked",
    ),
    NeededNames("updates", "torch/amp/grad_scaler.py", "_scale _growth_tracker _per_optimizer_states found_inf"),
    NeededNames(
        "data loaders",
        "torch/utils/data/dataloader.py",
        """_BaseDataLoaderIter _MultiProcessingDataLoaderIter _next_index _dataset _collate_fn _auto_collation
        _num_workers _rcvd_idx _send_idx _in_order""",
    ),
    NeededNames("data loaders", "torch/utils/data/_utils/fetch.py", "_MapDatasetFetcher"),
    NeededNames("data loaders", "torch/_utils.py", "ExceptionWrapper reraise"),
    NeededNames(
        "a replay",
        "",
        """_C._push_on_torch_dispatch_stack _C._pop_torch_dispatch_stack _C._len_torch_dispatch_stack
        _C._get_dispatch_mode _C._TorchDispatchModeKey _C._dispatch_has_kernel _C._dispatch_has_kernel_for_dispatch_key
        _C._dispatch_key_for_device _C._current_autograd_node _C._autograd._get_sequence_nr
        _C._FunctionBase._sequence_nr _neg_view Tensor._is_zerotensor""",
    ),
    NeededNames("a replay", "torch/_ops.py", "_op _schema _qualified_op_name _higher_order_ops"),
    NeededNames(
        "a replay", "torch/utils/_python_dispatch.py", "_disable_current_modes _get_current_dispatch_mode_stack"
    ),
    NeededNames("a replay", "torch/utils/checkpoint.py", "recompute_fn"),
    NeededNames("torch.compile", "", "_C._dynamo.eval_frame.set_eval_frame"),
    NeededNames(
        "torch.compile", "torch/_dynamo/eval_frame.py", "_TorchDynamoContext OptimizeContext _stance _orig_mod"
    ),
    NeededNames("torch.compile", "torch/_dynamo/variables/functions.py", "_torchdynamo_inline"),
    NeededNames("DDP", "torch/distributed/algorithms/join.py", "_join_config"),
    NeededNames("DDP", "torch/distributed/distributed_c10d.py", "_get_default_store _device_types"),
    NeededNames("sharding", "torch/distributed/tensor/_api.py", "_local_tensor"),
    NeededNames("sharding", "torch/distributed/_functional_collectives.py", "_c10d_functional"),
    NeededNames(
        "sharding", "torch/distributed/fsdp/*.py", "_fsdp_flattened _is_flat_param _fsdp_wrapped_module _inter_node_pg"
    ),
    NeededNames("sharding", "torch/distributed/algorithms/_checkpoint/*.py", "_checkpoint_wrapped_module"),
    NeededNames("updates", "deepspeed/runtime/engine.py", "_take_model_step zero_optimization_partition_weights"),
    NeededNames("updates", "deepspeed/runtime/fp16/fused_optimizer.py", "loss_scale overflow"),
    NeededNames("updates", "deepspeed/runtime/fp16/unfused_optimizer.py", "loss_scale overflow"),
    NeededNames("updates", "deepspeed/runtime/zero/stage_1_and_2.py", "loss_scale overflow"),
    NeededNames("updates", "deepspeed/runtime/zero/stage3.py", "loss_scale overflow"),
    NeededNames("sharding", "deepspeed/runtime/zero/partition_parameters.py", "ds_tensor"),
    NeededNames(
        "a replay",
        "deepspeed/runtime/engine.py",
        "_backward_prologue _backward_prologue_per_tensor _backward_post_hook",
    ),
    NeededNames(
        "the saved state",
        "transformers/trainer.py",
        "_save_checkpoint _load_from_checkpoint _load_optimizer_and_scheduler _load_scaler",
    ),
    NeededNames("the saved state", "accelerate/accelerator.py", "_models _optimizers _schedulers _custom_objects"),
    NeededNames("the saved state", "lightning/pytorch/loops/training_epoch_loop.py", "_batches_that_stepped"),
    NeededNames("modules", "lightning/fabric/wrappers.py", "_FabricModule _forward_module"),
)
PACKAGES = tuple(dict.fromkeys(entry.package for entry in TABLE))


def check(package: str) -> list[NameCheck]:
    """One for each purpose. Empty if the package is not installed."""
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        return []
    by_purpose: dict[str, list[NeededNames]] = {}
    for entry in TABLE:
        if entry.package == package:
            by_purpose.setdefault(entry.purpose, []).append(entry)
    site = Path(spec.origin).parents[1]
    return [
        NameCheck(
            package,
            purpose,
            total=sum(len(entry.names.split()) for entry in entries),
            missing=tuple(dict.fromkeys(name for entry in entries for name in _missing(entry, site))),
        )
        for purpose, entries in by_purpose.items()
    ]


def _missing(entry: NeededNames, site: Path) -> Iterator[str]:
    if not entry.files:
        return (path for path in entry.names.split() if not _is_in_torch(path))
    source = "".join(path.read_text(encoding="utf-8") for path in site.glob(entry.files))
    # A comment may well speak of a name that has gone.
    words = set(re.findall(r"\w+", re.sub(r"#.*", "", source)))
    return (name for name in entry.names.split() if name not in words)


def _is_in_torch(path: str) -> bool:
    found: object = torch
    for name in path.split("."):
        found = getattr(found, name, None)
    return found is not None


def shortfall(package: str) -> str:
    """A sentence on what whynan needs and this release of the package lacks. Empty if there is nothing."""
    lacking = [each for each in check(package) if each.missing]
    parts = (f"{', '.join(each.missing)} (for {each.purpose})" for each in lacking)
    return f"this release of {package} lacks {'; '.join(parts)}" if lacking else ""
