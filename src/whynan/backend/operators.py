"""What whynan knows of torch's operators: what their schemas say, and the families that they belong to."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from whynan.backend import torch_compat
from whynan.support.trees import leaves

# Every name below is a `Traits.name`.

MATMULS = ("mm", "bmm", "addmm", "baddbmm", "addbmm", "mv", "addmv", "dot", "matmul", "linear")
# The matmuls whose last two tensors are the factors. Any tensor before them is added to the product.
CTC_LOSSES = ("ctc_loss", "cudnn_ctc_loss", "miopen_ctc_loss")
MATRIX_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm")
CONVOLUTIONS = ("convolution", "convolution_backward", "conv1d", "conv2d", "conv3d")
POOLS = ("max_pool2d_with_indices", "max_pool3d_with_indices", "avg_pool2d", "avg_pool3d")
REDUCTIONS = ("sum", "mean", "amax", "amin", "logsumexp", "linalg_vector_norm", "std", "var", "prod")
# Each output element depends only on its own row along `dim`.
ROW_WISE = ("softmax", "log_softmax", "safe_softmax", "softmax_backward_data", "log_softmax_backward_data", "cumsum")
# They select or rearrange elements, and compute nothing.
MOVES = ("index", "index_select", "gather", "masked_select", "cat", "stack", "repeat", "flip", "roll")
ATTENTION = (
    "scaled_dot_product_flash_attention_for_cpu",
    "scaled_dot_product_flash_attention",
    "scaled_dot_product_efficient_attention",
    "scaled_dot_product_cudnn_attention",
    "scaled_dot_product_fused_attention_overrideable",
)
ATTENTION_BACKWARD = tuple(f"{name}_backward" for name in ATTENTION)
# What the attention kernels call their mask.
MASK_PARAMETERS = ("attn_mask", "attn_bias")
# Like `_foreach_` operators, these take lists and treat each element by itself.
FUSED_UPDATES = ("fused_adam", "fused_adamw", "fused_adagrad", "fused_sgd")

# These write to their running statistics in training, though their schemas do not declare it.
_BATCH_NORMS = {
    "native_batch_norm",
    "cudnn_batch_norm",
    "miopen_batch_norm",
    "batch_norm_update_stats",
    "batch_norm_gather_stats",
    "batch_norm_gather_stats_with_counts",
}
_METADATA = {"resize", "resize_as", "set", "record_stream", "is_same_size", "is_pinned", "is_nonzero"}
_COPIES = {"copy", "to_copy", "clone", "fill", "zero", "lift_fresh_copy"}
_NOT_POINTWISE_FOREACH = {"norm", "max", "powsum"}
_WITH_WORKSPACE = ("ctc_loss", "_rnn", "rnn_layer", "attention", "attention_forward", "cudnn_batch_norm")
_DISTRIBUTED_NAMESPACES = ("c10d", "_c10d_functional", "_c10d_functional_autograd", "c10d_functional", "_dtensor")


class Traits(NamedTuple):
    """The facts about one operator. A function without a schema has only a name."""

    # Without namespace, `_foreach_` or underscores at the ends: `_foreach_div_` is "div".
    name: str
    # Without namespace only: "_foreach_div_".
    exact_name: str = ""
    parameters: tuple[str, ...] = ()
    defaults: tuple[Any, ...] = ()
    positional: tuple[str, ...] = ()
    out_parameters: tuple[str, ...] = ()
    written: frozenset[str] = frozenset()
    # Also true of an operator that only reads or changes metadata.
    is_view: bool = False
    is_pointwise: bool = False
    is_random: bool = False
    is_collective: bool = False
    is_foreach: bool = False
    # In the aten namespace.
    is_builtin: bool = False
    # It reaches other ranks or files. A collective that one rank runs again alone would hang.
    has_side_effects: bool = False

    @property
    def is_empty(self) -> bool:
        """Whether it returns uninitialised memory, as `torch.empty` does."""
        return self.name.startswith(("empty", "new_empty"))

    @property
    def returns_workspace(self) -> bool:
        """Whether outputs after the first are notes for the backward pass, padded with uninitialised memory."""
        return self.exact_name.endswith(_WITH_WORKSPACE)

    def positional_names(self) -> Iterable[str]:
        return self.positional or map("operand {}".format, itertools.count())


@functools.lru_cache(maxsize=4096)
def traits_of(function: Any) -> Traits:
    if not isinstance(function, torch_compat.OpOverload):
        return Traits(getattr(function, "__name__", "call"))
    schema = torch_compat.schema_of(function)
    namespace, exact_name = schema.name.split("::")
    name = exact_name.removeprefix("_foreach_").strip("_")
    is_foreach = exact_name.startswith("_foreach_") or name in FUSED_UPDATES
    written = {a.name for a in schema.arguments if a.alias_info is not None and a.alias_info.is_write}
    if name in _BATCH_NORMS:
        written |= {"running_mean", "running_var"}
    is_collective = "c10d" in namespace and "wait" not in name
    if is_collective and namespace == "c10d" and schema.arguments:
        # These fill their first argument, and do not declare it either.
        written.add(schema.arguments[0].name)
    aliases = any(result.alias_info is not None and not result.alias_info.is_write for result in schema.returns)
    is_metadata = name in _METADATA or torch.Tag.inplace_view in function.tags or namespace in ("prim", "profiler")
    return Traits(
        name,
        exact_name,
        parameters=tuple(argument.name for argument in schema.arguments),
        defaults=tuple(argument.default_value for argument in schema.arguments),
        positional=tuple(argument.name for argument in schema.arguments if not argument.kwarg_only),
        out_parameters=tuple(argument.name for argument in schema.arguments if argument.is_out),
        written=frozenset(written),
        is_view=(aliases and name != "lift_fresh") or is_metadata,
        is_pointwise=_is_pointwise(function, name, is_foreach),
        is_random=torch.Tag.nondeterministic_seeded in function.tags,
        is_collective=is_collective,
        is_foreach=is_foreach,
        is_builtin=namespace == "aten",
        has_side_effects=namespace in _DISTRIBUTED_NAMESPACES or schema.name == "aten::from_file",
    )


def is_taken_apart(function: Any, args: tuple[Any, ...]) -> bool:
    """Whether, without a dispatch mode, this call would have run as several operators."""
    device = next((value.device.type for value in args if isinstance(value, Tensor)), "cpu")
    return torch_compat.is_composite(function, device)


def _is_pointwise(function: Any, name: str, is_foreach: bool) -> bool:
    if is_foreach:
        return name not in _NOT_POINTWISE_FOREACH
    # Several in-place forms lack the tag that their functional form has.
    twin = getattr(torch.ops.aten, name, None)
    overloads = [function, *(getattr(twin, overload) for overload in twin.overloads())] if twin else [function]
    is_tagged = torch.Tag.pointwise in function.tags or (
        bool(torch_compat.schema_of(function).is_mutable) and any(torch.Tag.pointwise in o.tags for o in overloads)
    )
    return name in _COPIES or is_tagged


def named_arguments(traits: Traits, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {**dict(zip(traits.positional_names(), args, strict=False)), **kwargs}


def written_by_name(traits: Traits, named: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that this call writes to."""
    if traits.name in _BATCH_NORMS and named.get("training") is False:
        return {}
    return {name: value for name, value in named.items() if name in traits.written}


def written_tensors(traits: Traits, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    return leaves(written_by_name(traits, named_arguments(traits, args, kwargs)), Tensor) if traits.written else []


def outputs_of(result: Any, written: list[Tensor]) -> list[Tensor]:
    """What an operator returned, then whatever else it wrote to."""
    returned = leaves(result, Tensor)
    seen = set(map(id, returned))
    return returned + [tensor for tensor in written if id(tensor) not in seen]
