"""Measure, compare and copy tensors of any dtype or layout, with as few device syncs as possible."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from whynan.backend import torch_compat
from whynan.support.weak_ids import Note, WeakIdMap

# A number already on the host, or a one-element tensor that has not been read.
PendingScalar = float | Tensor

HALF_TYPES = (torch.float16, torch.bfloat16)
PLAIN_TYPES = frozenset((Tensor, torch.nn.Parameter))

# Below this, one copy and one dot product beat a call per tensor.
_FLATTEN_ELEMENTS = 1 << 16
_BLAS_TYPES = (torch.float32, torch.float64)
# Few operators take float8, so it is widened, this many elements at a time.
_WIDENED_ELEMENTS = 1 << 20
# Small tensors are flattened this many at a time, which bounds the size of the copy.
_FLATTEN_TENSORS = 64
_kind_of = operator.attrgetter("device", "dtype", "layout")


def is_host(tensor: Tensor) -> bool:
    """Whether `tensor` can be read without a device sync."""
    return tensor.is_cpu


def pending_scalar(scalar: Tensor) -> PendingScalar:
    if type(scalar) is Tensor and scalar.dtype in _BLAS_TYPES and is_host(scalar) and not scalar.dim():
        return scalar.item()
    scalar = torch_compat.local_part(scalar.detach())
    if scalar.is_meta or scalar.numel() != 1 or scalar.is_complex():
        return 0.0
    if is_host(scalar):
        return float(scalar.item())
    # A copy, since a CUDA graph or the script may overwrite the original.
    return scalar.reshape(()).to(torch.float64 if scalar.dtype is torch.float64 else torch.float32, copy=True)


def squared_norms(tensors: list[Tensor]) -> list[PendingScalar]:
    """Scalars whose sum is the squared norm of all `tensors`: non-finite if any element is, or if it overflows."""
    if not tensors:
        return []
    groups = _by_device_and_dtype(tensors)
    with torch_compat.without_autograd():
        return [_squared_norm(group) for group in groups if is_inexact(group[0]) and not group[0].is_meta]


def _squared_norm(alike: list[Tensor]) -> PendingScalar:
    """Of plain tensors that have one device and one dtype."""
    if alike[0].is_complex():
        alike = [torch.view_as_real(tensor.resolve_conj()) for tensor in alike]
    dtype = alike[0].dtype
    if dtype in _BLAS_TYPES and is_host(alike[0]):
        return _host_squared_norm(alike)
    if dtype.itemsize == 1:
        squares = [torch.linalg.vector_norm(piece).square() for tensor in alike for piece in _real_pieces(tensor)]
        return pending_scalar(torch.stack(squares).sum()) if squares else 0.0
    wide = torch.float32 if dtype.itemsize < 4 else None
    total = torch.stack(torch_compat.foreach_norm(alike, 2, dtype=wide)).square_().sum()
    return total.item() if is_host(total) else total


def _by_device_and_dtype(tensors: list[Tensor]) -> Iterable[list[Tensor]]:
    # The usual case is told without a loop in Python, which for many small tensors costs as much as their norms.
    is_usual = PLAIN_TYPES.issuperset(map(type, tensors)) and tensors[0].layout is torch.strided
    if is_usual and len(set(map(_kind_of, tensors))) == 1:
        return (tensors,)
    groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for tensor in tensors:
        is_plain = type(tensor) in PLAIN_TYPES and tensor.layout is torch.strided
        for part in (tensor,) if is_plain else torch_compat.plain_parts(tensor):
            groups.setdefault((part.device, part.dtype), []).append(part)
    return groups.values()


def are_small_and_alike(parameters: list[Tensor]) -> bool:
    """Whether they are few, dense and float32 on the CPU, so that `small_squared_norm` suits their gradients."""
    kinds = {(type(p), p.dtype, p.layout, is_host(p)) for p in parameters}
    is_plain = kinds == {(torch.nn.Parameter, torch.float32, torch.strided, True)}
    return is_plain and sum(parameter.numel() for parameter in parameters) < 4 * _FLATTEN_ELEMENTS


def small_squared_norm(gradients: list[Tensor]) -> list[PendingScalar]:
    """Like `squared_norms`, with one copy and one dot product."""
    if not gradients:
        return []
    try:
        flat = torch_compat.flatten_dense(gradients)
        return [flat.dot(flat).item()] if is_host(flat) and flat.dtype is torch.float32 else squared_norms(gradients)
    except (RuntimeError, ValueError, TypeError):
        # A sparse gradient, or a model that was cast or moved after `are_small_and_alike`.
        return squared_norms(gradients)


def _host_squared_norm(tensors: list[Tensor]) -> float:
    total = 0.0
    are_all_small = max(map(Tensor.numel, tensors)) < _FLATTEN_ELEMENTS
    small = tensors if are_all_small else []
    for tensor in () if are_all_small else tensors:
        if tensor.numel() < _FLATTEN_ELEMENTS:
            small.append(tensor)
        elif tensor.is_contiguous():
            flat = tensor.view(-1)
            total += flat.dot(flat).item()
        else:
            total += torch.linalg.vector_norm(tensor).square().item()
    for start in range(0, len(small), _FLATTEN_TENSORS):
        flat = torch_compat.flatten_dense(small[start : start + _FLATTEN_TENSORS])
        total += flat.dot(flat).item()
    return total


def read_scalars(groups: list[list[PendingScalar]]) -> list[list[float]]:
    """The same groups as plain numbers. This is the watcher's only device sync."""
    waiting = [scalar for group in groups for scalar in group if type(scalar) is not float]
    if not waiting:
        return groups  # type: ignore[return-value]
    values = iter(transfer(waiting))  # type: ignore[arg-type]
    return [[scalar if type(scalar) is float else next(values) for scalar in group] for group in groups]


def transfer(scalars: list[Tensor]) -> list[float]:
    device = next((scalar.device for scalar in scalars if not scalar.is_cpu), scalars[0].device)
    dtype = torch.float64 if any(scalar.dtype is torch.float64 for scalar in scalars) else torch.float32
    return torch.stack([scalar.to(device, dtype, non_blocking=True) for scalar in scalars]).tolist()


def non_finite_flag(scalars: list[PendingScalar]) -> PendingScalar:
    """1 if any of them is non-finite, and 0 otherwise. No device is waited for."""
    waiting = [scalar for scalar in scalars if isinstance(scalar, Tensor)]
    if not all_finite(scalar for scalar in scalars if not isinstance(scalar, Tensor)):
        return 1.0
    return flag_of(torch.stack([scalar.to(waiting[0].device) for scalar in waiting])) if waiting else 0.0


def flag_of(numbers: Tensor) -> Tensor:
    """As a float32. Zero times a non-finite number is NaN, which takes fewer kernels than `isfinite` does."""
    return numbers.mul(0).sum().nan_to_num_(1.0).float()


def all_finite(numbers: Iterable[float]) -> bool:
    return all(map(math.isfinite, numbers))


def non_finite(tensor: Tensor) -> Tensor:
    """A mask of the NaNs and infinities in this rank's part of `tensor`."""
    values = torch_compat.local_part(tensor.detach())
    if values.is_meta or values.is_quantized:
        return torch.zeros(0, dtype=torch.bool)
    return ~without_float8(values).isfinite()


def is_bad(tensor: Tensor) -> bool:
    """Whether any element is NaN or infinite. Exact, but it costs a device sync."""
    return not all_finite(_extremes(tensor))


def has_nan(tensor: Tensor) -> bool:
    return any(map(math.isnan, _extremes(tensor)))


def has_nan_or_positive_infinity(tensor: Tensor) -> bool:
    """As against -inf alone, which is how a mask rules something out."""
    return not all(extreme < math.inf for extreme in _extremes(tensor))


def _extremes(tensor: Tensor) -> Iterator[float]:
    """Maxima and minima. They show any NaN or infinity, and unlike a mask they need no memory on a full GPU."""
    for part in torch_compat.plain_parts(tensor):
        for piece in _real_pieces(part):
            yield float(piece.amax())
            yield float(piece.amin())


def _real_pieces(tensor: Tensor) -> Iterator[Tensor]:
    """Its floating-point values, in a form that reductions take."""
    if tensor.is_meta or not tensor.numel():
        return
    if tensor.is_complex():
        yield torch.view_as_real(tensor.resolve_conj())
    elif is_float8(tensor):
        yield from (piece.float() for piece in tensor.reshape(-1).split(_WIDENED_ELEMENTS))
    elif tensor.is_floating_point():
        yield tensor


def is_inexact(tensor: Tensor) -> bool:
    """Whether its dtype can hold NaN."""
    return tensor.is_floating_point() or tensor.is_complex()


def is_float8(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.element_size() == 1


def without_float8(tensor: Tensor) -> Tensor:
    """torch implements few operators for float8, so that becomes float32."""
    return tensor.float() if is_float8(tensor) else tensor


def as_real(tensor: Tensor) -> Tensor:
    """The values in a dtype that can be ordered. A complex number becomes its two parts, on a last axis."""
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    return tensor.float() if tensor.element_size() == 1 and tensor.dtype is not torch.uint8 else tensor


def value_range(tensor: Tensor) -> tuple[float, float]:
    """The least and the greatest element of a tensor that is not empty. NaN if it holds a NaN."""
    low, high = as_real(tensor).aminmax()
    return float(low), float(high)


def dense(tensor: Tensor) -> Tensor:
    return tensor.detach() if tensor.layout is torch.strided else tensor.detach().to_dense()


def widened(tensor: Tensor) -> Tensor:
    """On the CPU in double precision, where every comparison is implemented."""
    return dense(tensor).cpu().to(torch.complex128 if tensor.is_complex() else torch.float64)


def as_float(scalar: Tensor) -> float:
    return float(pending_scalar(scalar))


def has_storage(tensor: Tensor) -> bool:
    """Whether it is a plain strided tensor, whose elements have addresses."""
    return (
        tensor.layout is torch.strided
        and not tensor.is_nested
        and not tensor.is_meta
        and not torch_compat.has_own_dispatch(type(tensor))
        and not torch_compat.is_functorch_wrapper(tensor)
        and not torch.nn.parameter.is_lazy(tensor)
    )


def is_plain_float(tensor: Tensor) -> bool:
    """Whether it has floating-point elements whose maximum torch can take."""
    is_float = tensor.is_floating_point() and tensor.element_size() > 1
    return is_float and has_storage(tensor) and tensor.numel() > 0 and is_backed(tensor)


def copy_into(target: Tensor, values: Tensor) -> None:
    """Like `copy_`, which refuses an expanded target because its elements share addresses."""
    once = tuple(slice(1) if stride == 0 else slice(None) for stride in target.stride())
    target[once].copy_(values[once])


def write_quietly(target: Tensor, values: Tensor) -> None:
    """Copy without bumping the version counter. Autograd would refuse a backward pass through a bumped tensor."""
    with torch.inference_mode(target.is_inference()), torch.no_grad():
        copy_into(torch_compat.local_part(target.data), torch_compat.local_part(values))


def same_bits(first: Tensor, second: Tensor) -> bool:
    """Equal, with NaN equal to NaN."""
    first, second = torch_compat.local_part(first.detach()), torch_compat.local_part(second.detach())
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    second = second.to(first.device)
    return bool(((first == second) | ((first != first) & (second != second))).all())


class StorageMap(WeakIdMap[Note]):
    """A note per storage, dropped when no tensor uses the storage any more."""

    _refer_to = staticmethod(torch_compat.weak_reference)


def storage_of(tensor: Tensor | None) -> object:
    """The storage of its values on this rank, or None if it has none."""
    local = None if tensor is None else torch_compat.local_part(tensor)
    return local.untyped_storage() if local is not None and has_storage(local) else None


def place_in_memory(tensor: Tensor) -> tuple[object, ...]:
    """The id of its storage, and then its geometry there. Aliases have the same."""
    local = torch_compat.local_part(tensor)
    return torch_compat.storage_id(local), local.storage_offset(), local.shape, local.stride()


def is_backed(tensor: Tensor) -> bool:
    """False once FSDP has freed the memory under a tensor, when touching it would crash."""
    return tensor.layout is not torch.strided or tensor.numel() == 0 or tensor.untyped_storage().nbytes() > 0
