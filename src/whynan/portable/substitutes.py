"""Run an operator whose own kernel this machine lacks, or has only for other dtypes."""

from __future__ import annotations

import warnings
from typing import Any, Literal, NamedTuple

import torch

from whynan.backend import torch_compat
from whynan.backend.op_call import OpCall
from whynan.backend.tensors import HALF_TYPES
from whynan.errors import UsageError
from whynan.kernels.plain_forms import NoPlainForm, plain_form_of
from whynan.kernels.reruns import promoted
from whynan.portable import memory, policy
from whynan.support.trees import leaves

Substitute = Literal["plain form", "float32"]


class NotPortable(Exception):
    """Why an operator cannot run here, as the end of a sentence about it."""


class Ran(NamedTuple):
    """One operator's result, and how it was come by."""

    # The call that was made. What it wrote to may be wider copies.
    call: OpCall
    returned: Any
    substitutes: frozenset[Substitute] = frozenset()


def invoke_untrusted(call: OpCall, memory_limit: int) -> Any:
    """Run an allowed operator on a stranger's arguments."""
    policy.check_pooling_indices(call)
    # Grad mode is on, with nothing that requires a gradient: oneDNN's LSTM keeps its workspace only then.
    with warnings.catch_warnings(action="ignore"), torch.enable_grad():
        memory.check_predicted(call, memory_limit)
        return call.invoke()


def run_somehow(call: OpCall, memory_limit: int, needs_plain_form: bool = False) -> Ran:
    """By its own kernel, else by its plain form, else by either in float32, as a card computes half precision."""
    try:
        return _run_in_its_dtype(call, memory_limit, needs_plain_form)
    except (UsageError, NotPortable):
        raise
    except Exception as error:
        dtypes = {tensor.dtype for tensor in call.tensors} | set(leaves(call.arguments, torch.dtype))
        if dtypes.isdisjoint((*HALF_TYPES, torch.complex32)) or torch.float64 in dtypes:
            raise
        try:
            ran = _run_in_its_dtype(promoted(call, torch.float32), memory_limit, needs_plain_form)
        except Exception:
            raise error from None
    return ran._replace(substitutes=ran.substitutes | {"float32"})


def _run_in_its_dtype(call: OpCall, memory_limit: int, needs_plain_form: bool) -> Ran:
    plain_form, device = plain_form_of(call), call.device.type
    has_kernel = not call.tensors or torch_compat.has_kernel(call.function, device)
    if plain_form is None and not has_kernel:
        raise NotPortable(f"torch has no kernel of it for {device}, and whynan has no portable form of it")
    if plain_form is None and needs_plain_form:
        raise NotPortable("it reads the workspace of a kernel that this machine lacks")
    if has_kernel and not needs_plain_form:
        try:
            return Ran(call, invoke_untrusted(call, memory_limit))
        except RuntimeError:  # A build has every vendor's kernels by name, and a card may be too old for one.
            if plain_form is None:
                raise
    assert plain_form is not None
    memory.check_predicted(call, memory_limit)
    try:
        with warnings.catch_warnings(action="ignore"):
            return Ran(call, plain_form(call.with_defaults), frozenset({"plain form"}))
    except NoPlainForm as option:
        raise NotPortable(f"its kernel does not run on {device}, and its portable form lacks {option}") from None
