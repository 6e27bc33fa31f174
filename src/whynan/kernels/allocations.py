"""Catching the tensors and arrays that a kernel allocates for itself, to move them between guard zones."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from whynan.backend.op_call import OpCall
from whynan.backend.operators import traits_of
from whynan.backend.torch_compat import EagerDispatchMode, OpOverload, call_backend_kernel, compiler_off, schema_of
from whynan.kernels.blocks import Extent, extent_of
from whynan.support.trees import leaves, map_leaves

_FILLS = {"zeros", "zeros_like", "ones", "ones_like", "full", "full_like"}
# With `torch.empty` and its kin, these always get guard zones.
TORCH_ALLOCATORS = _FILLS | {"new_zeros", "new_ones", "new_full", "clone", "_to_copy"}
NUMPY_ALLOCATORS = _FILLS | {"empty", "empty_like", "copy", "ascontiguousarray", "asfortranarray"}
# Native code may be handed any operator's result, but zones around thousands of temporaries would exhaust memory.
MOST_MOVED_TEMPORARIES = 128

# Takes the new memory and whether it is uninitialised; returns its copy between zones.
CopyBetweenZones = Callable[[Extent, bool], Any]


@contextlib.contextmanager
def allocations_between_zones(copy_between_zones: CopyBetweenZones) -> Iterator[None]:
    mode = _MovingMode(copy_between_zones)
    with compiler_off(), _numpy_allocators_through(mode), mode:
        yield


class _MovingMode(EagerDispatchMode):
    def __init__(self, copy_between_zones: CopyBetweenZones) -> None:
        super().__init__()
        self._copy_between_zones = copy_between_zones
        self._temporaries = 0
        self._is_copying = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._is_copying or not isinstance(func, OpOverload):  # Higher-order operators have no schema.
            return func(*args, **kwargs)
        traits, operands = traits_of(func), leaves((args, kwargs), torch.Tensor)
        if not traits.is_builtin:
            return self._enter_custom_operator(func, operands, args, kwargs)
        if traits.exact_name in ("resize_", "resize_as_") and not args[0].untyped_storage().resizable():
            args[0].set_(args[0].clone())  # A block cannot grow, so this tensor goes on without zones.
        result = func(*args, **kwargs)
        if any(returned.alias_info for returned in schema_of(func).returns):
            return result
        if not traits.is_empty and traits.exact_name not in TORCH_ALLOCATORS:
            if self._temporaries >= MOST_MOVED_TEMPORARIES:
                return result
            self._temporaries += 1
        # Some operators, such as _unsafe_view, return an alias without declaring it.
        taken = {tensor.untyped_storage().data_ptr() for tensor in operands if extent_of(tensor)}

        def move_if_new(leaf: Any) -> Any:
            is_new = extent_of(leaf) and leaf.untyped_storage().data_ptr() not in taken
            return self.move(leaf, traits.is_empty) if is_new else leaf

        return map_leaves(result, object, move_if_new)

    def move(self, made: Any, is_uninitialised: bool) -> Any:
        if self._is_copying or (extent := extent_of(made)) is None:
            return made
        self._is_copying = True
        try:
            return self._copy_between_zones(extent, is_uninitialised)
        finally:
            self._is_copying = False

    def _enter_custom_operator(self, func: Any, operands: list[torch.Tensor], args: Any, kwargs: Any) -> Any:
        if not operands or not all(extent_of(tensor) or not tensor.numel() for tensor in operands):
            return func(*args, **kwargs)
        with self:
            return call_backend_kernel(func, OpCall.of(func, args, kwargs).device, args, kwargs)


@contextlib.contextmanager
def _numpy_allocators_through(mode: _MovingMode) -> Iterator[None]:
    """NumPy's allocator hook is for C only, so its allocating functions are wrapped, for this thread alone."""
    threads = {threading.get_ident()}

    def wrap(name: str, allocate: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(allocate)
        def allocate_between_zones(*args: Any, **kwargs: Any) -> Any:
            made = allocate(*args, **kwargs)
            is_new = isinstance(made, np.ndarray) and made.flags.owndata
            is_new = is_new and not any(made is given for given in (*args, *kwargs.values()))
            return mode.move(made, name.startswith("empty")) if is_new and threading.get_ident() in threads else made

        return allocate_between_zones

    originals = {name: getattr(np, name) for name in NUMPY_ALLOCATORS}
    try:
        for name, allocate in originals.items():
            setattr(np, name, wrap(name, allocate))
        yield
    finally:
        threads.clear()  # A module imported meanwhile may have kept a wrapper.
        for name, allocate in originals.items():
            setattr(np, name, allocate)
