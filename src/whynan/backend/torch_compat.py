"""Every private torch name that whynan uses. No other module may touch one."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import linecache
import operator
import os
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FrameType, TracebackType
from typing import Any, TypeVar

import torch
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils.data import dataloader
from torch.utils.data._utils import fetch

from whynan.support import torch_support

torch_support.require(torch.__version__)

Function = TypeVar("Function", bound=Callable[..., Any])
Result = TypeVar("Result")
_C: Any = torch._C

# Operators

OpOverload = torch._ops.OpOverload
OpOverloadPacket = torch._ops.OpOverloadPacket


def schema_of(op: Any) -> Any:
    return op._schema


def qualified_name(op: Any) -> str:
    """Such as "aten::add", for an overload or a packet."""
    return str(op._qualified_op_name if isinstance(op, OpOverloadPacket) else op._schema.name)


foreach_norm: Any = torch._foreach_norm
foreach_copy: Any = torch._foreach_copy_
flatten_dense: Callable[[list[torch.Tensor]], torch.Tensor] = _C._nn.flatten_dense_tensors

# Tensors

version_of: Callable[[torch.Tensor], int] = operator.attrgetter("_version")
is_functorch_wrapper: Callable[[torch.Tensor], bool] = _C._functorch.is_functorch_wrapped_tensor


def storage_id(tensor: torch.Tensor) -> int:
    """The same for all views of one storage, while that storage lives."""
    return int(tensor.untyped_storage()._cdata)


class _ReferenceBefore210(weakref.ref[Any]):
    """Before torch 2.10, a plain weak reference mishandles a tensor or a storage that only native code still uses."""

    __slots__ = ()

    def __new__(cls, target: Any, callback: Callable[[Any], object] | None = None) -> _ReferenceBefore210:
        if isinstance(target, torch.UntypedStorage):
            # Or the garbage collector clears this reference when it finds the object in a dead cycle, though a tensor
            # still uses it. A storage refers to nothing, so no cycle is left uncollected.
            ctypes.pythonapi.PyObject_GC_UnTrack(ctypes.py_object(target))
        return super().__new__(cls, target, callback)

    def __call__(self) -> Any:
        target = super().__call__()
        if target is None or (isinstance(target, torch.UntypedStorage) and target._expired(target._cdata)):
            return None
        target._fix_weakref()  # Or torch frees it under the caller.
        return target


# For a tensor or a storage, in place of `weakref.ref`.
weak_reference: Callable[..., weakref.ref[Any]] = weakref.ref if torch.__version__ >= "2.10" else _ReferenceBefore210


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's shard of a DTensor, the stored values of a sparse tensor, or else the tensor."""
    if tensor.layout is not torch.strided:
        return tensor._values() if tensor.is_sparse else tensor.values()
    return getattr(tensor, "_local_tensor", tensor)


def plain_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The ordinary tensors that hold this rank's values: for a quantized subclass, its codes and scales."""
    if not has_own_dispatch(type(tensor)) or hasattr(tensor, "_local_tensor"):
        local = local_part(tensor.detach())
        return plain_parts(local) if has_own_dispatch(type(local)) else [local]
    names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else list(vars(tensor))
    inner = (getattr(tensor, name) for name in names)
    return [part for value in inner if isinstance(value, torch.Tensor) for part in plain_parts(value)]


def is_sharded(tensor: torch.Tensor) -> bool:
    """Whether DTensor, FSDP or DeepSpeed's ZeRO 3 has split it among ranks."""
    return any(hasattr(tensor, mark) for mark in ("_local_tensor", "_fsdp_flattened", "_is_flat_param", "ds_tensor"))


def owns_its_memory(tensor: torch.Tensor) -> bool:
    """Whether no other tensor views its storage. The storage object that is asked counts as a user too."""
    storage = tensor.untyped_storage()
    # Only builds for CUDA have it in torch 2.6.
    return hasattr(_C, "_storage_Use_Count") and bool(_C._storage_Use_Count(storage._cdata) == 2)


def post_accumulate_hooks(parameter: torch.Tensor) -> dict[Any, Any]:
    return parameter._post_accumulate_grad_hooks or {}


def has_own_dispatch(kind: type) -> bool:
    """Whether this tensor subclass defines `__torch_dispatch__`."""
    return bool(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__)  # type: ignore[attr-defined]


def is_zero_tensor(tensor: torch.Tensor) -> bool:
    """Autograd's placeholder for zeros, which has no memory."""
    return bool(tensor._is_zerotensor())


def view_base(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


# Modes

push_function_mode: Callable[[Any], None] = _C._push_on_torch_function_stack
pop_function_mode: Callable[[], Any] = _C._pop_torch_function_stack
function_mode_count: Callable[[], int] = _C._len_torch_function_stack
function_modes_on: Callable[[], bool] = _C._is_torch_function_mode_enabled
# The modules whose functions call their own global `handle_torch_function`.
PYTHON_FUNCTION_MODULES = (torch.nn.functional, torch._tensor)
# What `record_function` calls at its start and at its end.
PROFILER_ENTER = (torch.ops.profiler._record_function_enter_new, "_op")
PROFILER_EXIT = (torch.ops.profiler._record_function_exit._RecordFunction, "_op")
dispatch_mode_count: Callable[[], int] = _C._len_torch_dispatch_stack
without_function_modes: Callable[[], Any] = _C.DisableTorchFunction
# Unlike `no_grad`, it also spares each view its bookkeeping, which is a quarter of the cost of flattening.
without_autograd: Callable[[], Any] = _C._AutoDispatchBelowADInplaceOrView


def autocast_test(has_mps: bool) -> Callable[[], bool]:
    """torch's quick test for autocast on any device leaves MPS out."""
    quick: Callable[[], bool] = _C._is_any_autocast_enabled
    return (lambda: quick() or torch.is_autocast_enabled("mps")) if has_mps else quick


any_autocast_enabled = autocast_test(torch.backends.mps.is_built())
_functorch_active = _C._are_functorch_transforms_active
_jit_tracing = _C._is_tracing
_TRACING_MODES = [getattr(_C._TorchDispatchModeKey, name) for name in ("FAKE", "PROXY", "FUNCTIONAL")]


def is_being_traced() -> bool:
    """Whether tensors are placeholders just now: under torch.func, export, fake mode or the JIT's tracer."""
    return bool(
        _functorch_active()
        or _jit_tracing()
        or (dispatch_mode_count() and any(_C._get_dispatch_mode(key) is not None for key in _TRACING_MODES))
    )


def remove_function_mode(mode: Any) -> int:
    """Take `mode` off this thread's stack. Returns how many modes stood above it, or -1 if it was not there."""
    above = []
    found = False
    while not found and function_mode_count():
        top = pop_function_mode()
        found = top is mode
        if not found:
            above.append(top)
    for other in reversed(above):
        push_function_mode(other)
    return len(above) if found else -1


def insert_function_mode(mode: Any, below: int) -> None:
    """Put `mode` under `below` others, each of which will pop whatever is on top when it exits."""
    above = [pop_function_mode() for _ in range(min(below, function_mode_count()))]
    for other in (mode, *reversed(above)):
        push_function_mode(other)


def _has_default_device() -> bool:
    """The mode of `set_default_device` insists on being the lowest.

    `with torch.device(...)` pushes the same class without entering it, and pops whatever is on top, like any mode.
    """
    lowest = _C._get_function_stack_at(0) if function_mode_count() else None
    return isinstance(lowest, DeviceContext) and hasattr(lowest, "old_device")


def has_foreign_function_mode() -> bool:
    return function_mode_count() > _has_default_device()


def insert_lowest_function_mode(mode: Any) -> None:
    insert_function_mode(mode, function_mode_count() - _has_default_device())


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    """Run whynan's own tensor work unseen by any mode, the user's or its own."""
    with without_function_modes(), torch.utils._python_dispatch._disable_current_modes():
        yield


def is_dispatch_mode_active(mode: Any) -> bool:
    return any(active is mode for active in torch.utils._python_dispatch._get_current_dispatch_mode_stack())


push_dispatch_mode: Callable[[Any], None] = _C._push_on_torch_dispatch_stack


def pop_dispatch_mode() -> None:
    _C._pop_torch_dispatch_stack(None)


class EagerDispatchMode(TorchDispatchMode):
    """A mode for code that is never compiled, which spares it the import of the compiler."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        if not hasattr(TorchDispatchMode, "supports_higher_order_operators"):
            # An older torch wants a rule for each pair of such an operator and a mode's class.
            for op in torch._ops._higher_order_ops.values():
                op.python_key_table.setdefault(type(self), functools.partial(_dispatch_whole, op))

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def _dispatch_whole(op: Any, mode: Any, /, *args: Any, **kwargs: Any) -> Any:
    return mode.__torch_dispatch__(op, (), args, kwargs)


with_function_modes: Callable[[], Any] = _C._EnableTorchFunction


@functools.lru_cache(maxsize=4096)
def is_composite(op: Any, device_type: str) -> bool:
    """Whether `op` is a composite on that device, which reaches a dispatch mode whole only when autograd is excluded.

    A device may have a kernel of its own for it, as CUDA has for `_fused_rms_norm`.
    """
    return isinstance(op, OpOverload) and bool(
        _C._dispatch_has_kernel(op.name())
        and _C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd")
        and not _C._dispatch_has_kernel_for_dispatch_key(op.name(), _C._dispatch_key_for_device(device_type))
    )


def has_kernel(op: Any, device_type: str) -> bool:
    """Whether this build of torch has any implementation of `op` for that device."""
    composites = "CompositeImplicitAutograd", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"
    keys = _C._dispatch_key_for_device(device_type), *composites
    return any(_C._dispatch_has_kernel_for_dispatch_key(op.name(), key) for key in keys)


# Autograd

next_node_number: Callable[[], int] = _C._autograd._get_sequence_nr
current_node: Callable[[], Any] = _C._current_autograd_node
# Behind both `backward` and `grad`, on whichever thread calls them.
ENGINE_ENTRY = "_engine_run_backward"
RUN_BACKWARD = torch.autograd, ENGINE_ENTRY
# Behind `get_gradient_edge`, which its users import by name.
NODE_OF_EDGE = torch.autograd.graph, "_get_grad_fn_or_grad_acc"
native_apply = _C._FunctionBase.__dict__["apply"]
# The class whose `apply` to hook. Up to torch 2.13 `Function.apply` is Python and calls its base's, so a hook on the
# base also catches aliases taken earlier. From 2.14 it is the native method itself, and such aliases bypass any hook.
IS_APPLY_NATIVE = vars(torch.autograd.Function).get("apply") is native_apply
FunctionBase = torch.autograd.Function if IS_APPLY_NATIVE else torch.autograd.function._SingleLevelFunction


def sparse_rows(tensor: torch.Tensor) -> torch.Tensor:
    """With repeats. The public `indices` insists on sorting them first."""
    return tensor._indices()[0]


def negative_view(tensor: torch.Tensor) -> torch.Tensor:
    return torch._neg_view(tensor)


_MASKED_FILL = torch.ops.aten.masked_fill.Scalar


def laid_out_as_without_modes(op: Any, args: Any, result: Any) -> Any:
    """From torch 2.14, two derivatives fill a contiguous copy under a dispatch mode, and fill in place otherwise.

    The sums that follow would add up in another order than the run's.
    """
    if op is not _MASKED_FILL or result.stride() == args[0].stride() or result.shape != args[0].shape:
        return result
    node = current_node()
    if node is None or node.name() not in ("MinimumBackward0", "MaximumBackward0"):
        return result
    return torch.empty_like(args[0]).copy_(result)


def is_dispatcher_op(op: Any) -> bool:
    """False for the built-ins of TorchScript, such as `aten.save` and `aten.manual_seed`, which share the namespace."""
    return bool(_C._dispatch_has_kernel(op.name()))


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def is_made_after_its_operator(node: Any) -> bool:
    """Autograd makes a node just before the operator runs, except the one for an in-place write to a view."""
    return "CopySlices" in node.name()


# Frames

TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
# The files that only pass a call on to an operator or a module.
DISPATCH_FILES = tuple(
    os.path.join(TORCH_FOLDER, *parts.split("/"))
    for parts in ("_ops.py", "_tensor.py", "overrides.py", "_dynamo", "_compile.py", "utils/_", "nn/modules/module.py")
)
_CHECKPOINT_FILE = os.path.join(TORCH_FOLDER, "utils", "checkpoint.py")


def is_checkpoint_recompute(code: CodeType) -> bool:
    """Whether this function runs a checkpointed forward again during backward, in either of torch's two ways."""
    return code.co_filename == _CHECKPOINT_FILE and code.co_name in ("recompute_fn", "backward")


# Modules, optimizers and scalers

MODULE_CAST = "_apply"
FUNCTIONAL_CALL = (torch.nn.utils.stateless, "_functional_call")
# What `torch.func.vmap`, `grad` and `grad_and_value` call when the function that they return is called.
TRANSFORMS = (
    (torch._functorch.apis, "vmap_impl"),
    (torch._functorch.eager_transforms, "grad_impl"),
    (torch._functorch.eager_transforms, "grad_and_value_impl"),
)
_TABLES = ("_parameters", "_buffers", "_modules")


class _ScriptTable(torch.jit._script.OrderedDictWrapper):
    """A ScriptModule's table, with the two methods of a dict that torch leaves out."""

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())  # type: ignore[no-any-return,no-untyped-call]

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401


# One per table, since tables are told apart by identity.
_script_tables: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def _as_dict(table: Any) -> Any:
    return table if isinstance(table, dict) else _script_tables.setdefault(table, _ScriptTable(table._c))


def python_behind(scripted: Any) -> Any:
    """The Python function, or `forward`, that this process compiled to TorchScript. None for anything else."""
    if isinstance(scripted, torch.jit.ScriptFunction):
        return getattr(scripted, "_torchdynamo_inline", None)
    if type(scripted) is not torch.jit._script.RecursiveScriptModule or has_call_hooks(scripted, with_forward=False):
        return None
    forward = getattr(getattr(vars(scripted).get("_concrete_type"), "py_class", None), "forward", None)
    return forward if hasattr(forward, "__code__") else None


def state_tables(module: torch.nn.Module) -> tuple[dict[str, Any], ...]:
    """Its own parameters and buffers. One that is half built, or half unpickled, may have neither table."""
    return vars(module).get("_parameters", {}), vars(module).get("_buffers", {})


def buffer_table(module: torch.nn.Module) -> dict[str, Any]:
    return _as_dict(module._buffers)  # type: ignore[no-any-return]


def parameter_table(module: torch.nn.Module) -> dict[str, Any]:
    return _as_dict(module._parameters)  # type: ignore[no-any-return]


def child_table(module: torch.nn.Module) -> dict[str, Any]:
    return module._modules


def is_built(module: torch.nn.Module) -> bool:
    return "_modules" in vars(module) and "_buffers" in vars(module)


def table_holding(module: torch.nn.Module, name: str) -> dict[str, Any]:
    """The dict in which `module` keeps the attribute `name`."""
    attributes = module.__dict__
    return next((attributes[table] for table in _TABLES if name in attributes.get(table, ())), attributes)


def runs_step_hooks(optimizer: Any) -> bool:
    """A wrapper that never calls `Optimizer.__init__` does not."""
    return bool(getattr(type(optimizer).step, "hooked", False))


def has_step_hooks(optimizer: Any) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks) or len(_optimizer_module._global_optimizer_pre_hooks) > 1


def step_hook_tables(optimizer: Any) -> list[dict[int, Any]]:
    """The hooks around its step, in the order in which torch runs them."""
    own = [vars(optimizer).get(f"_optimizer_step_{side}_hooks", {}) for side in ("pre", "post")]
    return [_optimizer_module._global_optimizer_pre_hooks, *own, _optimizer_module._global_optimizer_post_hooks]


def step_cell(optimizer: Any, frame: FrameType) -> CellType | None:
    """Where the wrapper that runs the step hooks, and is now in `frame`, keeps the optimizer's own `step`."""
    if "func" not in frame.f_code.co_freevars:
        return None
    position = frame.f_code.co_freevars.index("func")
    own_step = frame.f_locals["func"]
    for owner in (optimizer, *type(optimizer).__mro__):
        method = vars(owner).get("step")
        while method is not None:
            is_wrapper = getattr(method, "__code__", None) is frame.f_code
            if is_wrapper and (cell := method.__closure__[position]).cell_contents is own_step:
                return cell  # type: ignore[no-any-return]
            method = getattr(method, "__wrapped__", None)
    return None


_optimizer_module: Any = sys.modules["torch.optim.optimizer"]
register_step_pre_hook = _optimizer_module.register_optimizer_step_pre_hook
register_step_post_hook = _optimizer_module.register_optimizer_step_post_hook


def scale_tensor(scaler: Any) -> torch.Tensor | None:
    return scaler._scale  # type: ignore[no-any-return]


def has_unscaled(scaler: Any, optimizer: Any) -> bool:
    state = scaler._per_optimizer_states.get(id(optimizer))
    return state is not None and state["stage"].name != "READY"


def forget_unscaling(scaler: Any, optimizer: Any) -> None:
    scaler._per_optimizer_states.pop(id(optimizer), None)


def is_joining(ddp: Any) -> bool:
    """Whether DDP's `join()` is in use, so that ranks may take different numbers of steps."""
    return bool(ddp._join_config.enable)


def device_for_collective(group: Any, preferred: torch.device) -> torch.device:
    """FSDP may keep its weights on the CPU, while its group has only NCCL."""
    group = group or torch.distributed.group.WORLD
    served = [device.type for device in group._device_types]
    return preferred if preferred.type in served or not served else torch.device(served[0])


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


# The prefixes that wrappers add to module names, by the wrapper's class.
WRAPPER_CHILDREN = {
    "DataParallel": "module",
    "DeepSpeedEngine": "module",
    "DistributedDataParallel": "module",
    "OptimizedModule": "_orig_mod",
    "ActivationWrapper": "_checkpoint_wrapped_module",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "_FabricModule": "_forward_module",
    "_LightningModuleWrapperBase": "_forward_module",
}

# Data loaders

LoaderIterator = dataloader._BaseDataLoaderIter
WorkerLoaderIterator = dataloader._MultiProcessingDataLoaderIter
MapFetcher = fetch._MapDatasetFetcher
ErrorCarrier = torch._utils.ExceptionWrapper
NEXT_INDEX = "_next_index"


def delivered_task(iterator: Any) -> int | None:
    """The number of the batch that a loader with workers has just handed over, if it keeps their order."""
    return iterator._rcvd_idx - 1 if getattr(iterator, "_in_order", True) else None


def next_task(iterator: Any) -> int:
    return int(iterator._send_idx)


def loader_settings(iterator: Any) -> tuple[Any, Any, bool, int]:
    """The dataset, the collate function, whether it is given lists of items, and the number of workers."""
    return iterator._dataset, iterator._collate_fn, bool(iterator._auto_collation), iterator._num_workers


# The compiler

DYNAMO_PACKAGE, DYNAMO_FRAMES = "torch._dynamo", "torch._dynamo.eval_frame"


def compile_context_class() -> Any:
    return sys.modules[DYNAMO_FRAMES]._TorchDynamoContext


def is_compiling_context(context: Any) -> bool:
    return isinstance(context, sys.modules[DYNAMO_FRAMES].OptimizeContext)


def claim_compiled_wrapper(wrapper: Any) -> None:
    """Let the compiler unwrap `wrapper` as it would the compiled function inside."""
    if hasattr(wrapper, "_torchdynamo_wrapper_id"):
        wrapper._torchdynamo_wrapper_id = id(wrapper)


def is_compiled_module(module: torch.nn.Module) -> bool:
    return type(module).__name__ == "OptimizedModule" or module._compiled_call_impl is not None


# torch 2.6 cannot be told ahead to skip a function's callees. Its frame callback has to say so, at the first call.
CAN_SKIP_CALLEES = hasattr(_C._dynamo.eval_frame, "set_code_exec_strategy")
DYNAMO_CALLBACKS = "torch._dynamo.convert_frame"
_skipped_with_callees: set[CodeType] = set()


def frame_callback_class() -> Any:
    return sys.modules[DYNAMO_CALLBACKS].CatchErrorsWrapper


def skipping_callees(original: Any) -> Any:
    """The compiler's frame callback, for a torch without `CAN_SKIP_CALLEES`."""

    def callback(wrapper: Any, frame: Any, *args: Any, **kwargs: Any) -> Any:
        if frame.f_code in _skipped_with_callees:
            return _C._dynamo.eval_frame.skip_code_recursive_flag
        return original(wrapper, frame, *args, **kwargs)

    return callback


def hide_from_compiler(hook: Function, traced_instead: Any = None, callees_too: bool = False) -> Function:
    """Keep the compiler from compiling `hook`'s frames, and have it trace `traced_instead` where it inlines one."""
    if traced_instead is not None:
        hook._torchdynamo_inline = getattr(traced_instead, "_torchdynamo_inline", traced_instead)  # type: ignore[attr-defined]
    frames = _C._dynamo.eval_frame
    if CAN_SKIP_CALLEES:
        action = frames._FrameAction
        strategy = frames._FrameExecStrategy(action.SKIP, action.SKIP if callees_too else action.DEFAULT)
        frames.set_code_exec_strategy(hook.__code__, strategy)
    elif callees_too:
        _skipped_with_callees.add(hook.__code__)
    else:
        frames.skip_code(hook.__code__)
    return hook


def trace_hook_itself(hook: Any) -> None:
    """Undo the `traced_instead` of `hide_from_compiler`."""
    del hook._torchdynamo_inline


def stay_eager() -> None:
    """Stop compiling for good. Unlike `set_stance`, this may be called from inside a compiled region."""
    frames: Any = sys.modules[DYNAMO_FRAMES]
    frames._stance = frames.DynamoStance("force_eager")


@contextlib.contextmanager
def compiler_off() -> Iterator[None]:
    """Run compiled callables eagerly, even when called from inside one."""
    if DYNAMO_FRAMES not in sys.modules:
        yield
        return
    set_callback = _C._dynamo.eval_frame.set_eval_frame
    callback = set_callback(None)
    try:
        with torch.compiler.set_stance("force_eager"):
            yield
    finally:
        set_callback(callback)


def has_call_hooks(module: torch.nn.Module, with_forward: bool = True) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or (with_forward and "forward" in vars(module)))


def wait_for_collective(tensor: torch.Tensor) -> None:
    torch.ops._c10d_functional.wait_tensor(tensor)


def with_native_warnings_in_python(action: Callable[[], Result]) -> Result:
    """An operator that is called directly prints its C++ warnings to standard error, where no filter reaches them.

    Inside a call from torch's Python binding they become Python warnings, and `apply_` is one that calls back.
    """
    results = []

    def call(_: float) -> float:
        results.append(action())
        return 0.0

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.zeros(1, device="cpu").apply_(call)
    return results[0]


def call_backend_kernel(op: Any, device: torch.device, args: Any, kwargs: Any) -> Any:
    """Run the device's kernel for `op` directly, so that an active dispatch mode sees the operators inside it."""
    key = getattr(torch._C.DispatchKey, torch._C._dispatch_key_for_device(device.type))
    return op.redispatch(torch._C.DispatchKeySet(key), *args, **kwargs)


def items_being_collated(traceback: TracebackType) -> list[Any] | None:
    """At the frame of a DataLoader's fetcher, if it had got as far as the collate function."""
    frame = traceback.tb_frame
    is_fetcher = frame.f_code.co_name == "fetch" and frame.f_globals.get("__name__") == "torch.utils.data._utils.fetch"
    is_collating = is_fetcher and "collate_fn" in linecache.getline(frame.f_code.co_filename, traceback.tb_lineno)
    return frame.f_locals.get("data") if is_collating else None


def error_being_reraised(frame: FrameType) -> Any:
    """The `ErrorCarrier` from a worker, in the frame that raises its error in the trainer."""
    carrier = frame.f_locals.get("self") if frame.f_code.co_name == "reraise" else None
    return carrier if isinstance(carrier, ErrorCarrier) else None


def fsdp_groups(module: Any) -> list[Any]:
    """Those of an FSDP1 wrapper: over which it shards, and with hybrid sharding over which it replicates."""
    is_wrapper = type(module).__name__ == "FullyShardedDataParallel"
    groups = (vars(module).get(name) for name in ("process_group", "_inter_node_pg") if is_wrapper)
    return [group for group in groups if group is not None]


def scaler_state(scaler: Any) -> list[torch.Tensor]:
    """What its `update` writes to."""
    return [scaler._scale, scaler._growth_tracker]


def allowed_attention_kernels() -> tuple[bool, ...]:
    """The flash, the efficient, the plain and cuDNN's. The public functions would each add a call in Python."""
    return (
        _C._get_flash_sdp_enabled(),
        _C._get_mem_efficient_sdp_enabled(),
        _C._get_math_sdp_enabled(),
        _C._get_cudnn_sdp_enabled(),
    )


def is_offloading_saved_tensors() -> bool:
    """Whether hooks such as `save_on_cpu` are on. Those of activation checkpointing belong to one graph only."""
    hooks = _top_saved_tensors_hooks(True)
    return hooks is not None and "checkpoint" not in getattr(hooks[0], "__module__", "")


# Older releases cannot be asked.
_top_saved_tensors_hooks = getattr(_C._autograd, "_top_saved_tensors_default_hooks", lambda _: None)


def is_placeholder_among(types: Any) -> bool:
    """Whether an operator runs on the fake tensors of a tracer, or under its mode."""
    is_tracing = any(_C._get_dispatch_mode(key) is not None for key in _TRACING_MODES)
    return is_tracing or any(kind.__name__ in ("FakeTensor", "FunctionalTensor") for kind in types)


def function_of_node(node: Any) -> type:
    """The custom Function whose backward this autograd node runs."""
    return node._forward_cls  # type: ignore[no-any-return]
