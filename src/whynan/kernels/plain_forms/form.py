"""What a plain form is, and the one way to derive a backward form from a forward one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from whynan.support.trees import leaves, map_leaves

# By their names in the operator's schema, with the defaults filled in.
Arguments = Mapping[str, Any]
# It gives the operator's leading outputs in the kernel's own order. What a kernel returns only for its own backward
# pass, such as a seed or a workspace, may be missing, so a backward form computes from the forward's operands.
PlainForm = Callable[[Arguments], list[Tensor]]


class NoPlainForm(Exception):
    """This call uses an option of its operator, named by the message, that the plain form lacks."""


def gradients(
    forward: PlainForm, named: Arguments, of: Sequence[str], upstream: Sequence[Tensor | None]
) -> list[Tensor]:
    """The gradient of each tensor under the names `of`, given those of the leading outputs of `forward`."""
    with torch.inference_mode(False), torch.enable_grad():
        # Autograd refuses to save an inference tensor, and a copy of one is an ordinary tensor.
        copies = map_leaves(dict(named), Tensor, lambda tensor: tensor.detach().clone())
        inputs = [tensor.requires_grad_() for tensor in leaves([copies[name] for name in of], Tensor)]
        pairs = zip(forward(copies), upstream, strict=False)
        used = {output: given.to(output.dtype) for output, given in pairs if given is not None}
        return list(torch.autograd.grad(list(used), inputs, list(used.values()), materialize_grads=True))


def only_wanted(results: Sequence[Tensor | None], mask: Sequence[bool]) -> list[Tensor]:
    return [result for result, is_wanted in zip(results, mask, strict=False) if is_wanted and result is not None]
