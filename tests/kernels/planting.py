"""Faulty kernels that stand in for a broken vendor library, and are taken out again."""

import contextlib
import warnings

import torch


@contextlib.contextmanager
def overridden(name, kernel):
    library = torch.library.Library("aten", "IMPL")
    try:
        with warnings.catch_warnings(action="ignore"):
            library.impl(name, kernel, "CPU")
        yield
    finally:
        library._destroy()


def spoiled_convolution(when):
    """Gives NaN in the first channel whenever `when(input, weight)` holds."""

    def convolution(x, weight, *rest):
        out = torch._convolution(x, weight, *rest, False, False, True, True)
        if when(x, weight):
            out[:, 0] = torch.nan
        return out

    return overridden("convolution", convolution)
