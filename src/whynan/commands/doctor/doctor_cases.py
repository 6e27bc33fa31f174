"""The computations that `whynan doctor` tries.

Each reference is built from other operators than the one it checks, so a kernel that is wrong in every dtype does
not vouch for itself. Faulty kernels are often faulty for some shapes only, hence the many channel counts.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

Shape = tuple[int, ...]
EPS = 1e-5


@dataclass(frozen=True, slots=True)
class Case:
    """A computation on operands of these shapes, and another way to compute the same."""

    family: str
    name: str
    shapes: tuple[Shape, ...]
    run: Callable[..., Tensor]
    reference: Callable[..., Tensor]


def cases() -> list[Case]:
    # The slowest family comes last, so that a slow machine still gets through the others.
    return [*_matmuls(), *_norms(), *_attentions(), *_interpolations(), *_convolutions()]


def _matmuls() -> Iterator[Case]:
    def product(a: Tensor, b: Tensor) -> Tensor:
        return (a.unsqueeze(-1) * b.unsqueeze(-3)).sum(-2)

    def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return product(x, weight.T) + bias

    squares = [(size, size, size) for size in (8, 16, 32, 64, 128)]
    for rows, inner, columns in [*squares, (1, 256, 64), (33, 67, 17), (16, 1024, 32)]:
        name = f"{rows}x{inner} by {inner}x{columns}"
        yield Case("matmul", name, ((rows, inner), (inner, columns)), torch.matmul, product)
        shapes = ((rows, inner), (columns, inner), (columns,))
        yield Case("matmul", f"linear, {name}", shapes, functional.linear, linear)
    for rows, inner, columns in [(32, 32, 32), (17, 64, 9)]:
        name = f"batched, {rows}x{inner} by {inner}x{columns}"
        yield Case("matmul", name, ((4, rows, inner), (4, inner, columns)), torch.matmul, product)


def _standardised(x: Tensor, axes: Shape) -> Tensor:
    centred = x - x.mean(axes, keepdim=True)
    return centred / (centred.square().mean(axes, keepdim=True) + EPS).sqrt()


def _norms() -> Iterator[Case]:
    def layer(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return functional.layer_norm(x, weight.shape, weight, bias, EPS)

    def layer_reference(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return _standardised(x, (-1,)) * weight + bias

    def rms(x: Tensor, weight: Tensor) -> Tensor:
        return functional.rms_norm(x, list(weight.shape), weight, EPS)

    def rms_reference(x: Tensor, weight: Tensor) -> Tensor:
        return x / (x.square().mean(-1, keepdim=True) + EPS).sqrt() * weight

    def batch(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return functional.batch_norm(x, None, None, weight, bias, training=True, eps=EPS)

    def batch_reference(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return _standardised(x, (0, 2, 3)) * weight[:, None, None] + bias[:, None, None]

    def group(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return functional.group_norm(x, 4, weight, bias, EPS)

    def group_reference(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        standardised = _standardised(x.reshape(len(x), 4, -1), (2,)).view_as(x)
        return standardised * weight[:, None, None] + bias[:, None, None]

    for width in (8, 64, 100, 768):
        rows, each = (2, 8, width), (width,)
        yield Case("norm", f"layer norm, width {width}", (rows, each, each), layer, layer_reference)
        yield Case("norm", f"RMS norm, width {width}", (rows, each), rms, rms_reference)
    for channels in (8, 12, 64):
        shapes = ((4, channels, 8, 8), (channels,), (channels,))
        yield Case("norm", f"batch norm, {channels} channels", shapes, batch, batch_reference)
        yield Case("norm", f"group norm, {channels} channels", shapes, group, group_reference)


def _attentions() -> Iterator[Case]:
    def hidden(query: Tensor, kind: str) -> Tensor:
        ones = torch.ones(query.shape[-2], query.shape[-2], dtype=torch.bool, device=query.device)
        return {"plain": ~ones, "causal": ones.triu(1), "masked": ones.triu(4) | ones.tril(-4)}[kind]

    def run(query: Tensor, key: Tensor, value: Tensor, kind: str) -> Tensor:
        mask = ~hidden(query, kind) if kind == "masked" else None
        return functional.scaled_dot_product_attention(query, key, value, mask, is_causal=kind == "causal")

    def softmax(scores: Tensor) -> Tensor:
        return scores.exp() / scores.exp().sum(-1, keepdim=True)

    def reference(query: Tensor, key: Tensor, value: Tensor, kind: str) -> Tensor:
        scores = query @ key.mT / math.sqrt(query.shape[-1])
        return softmax(scores.masked_fill(hidden(query, kind), -math.inf)) @ value

    for length, width in [(16, 16), (37, 32), (128, 64), (48, 128)]:
        shapes = ((1, 2, length, width),) * 3
        for kind in ("plain", "causal", "masked"):
            name = f"{kind}, length {length}, head size {width}"
            yield Case("attention", name, shapes, partial(run, kind=kind), partial(reference, kind=kind))
    for width in (10, 128, 2049):
        yield Case("attention", f"softmax, width {width}", ((8, width),), partial(torch.softmax, dim=-1), softmax)


def _resampling_matrix(old: int, new: int, mode: str, align_corners: bool | None) -> Tensor:
    """The weight of each old pixel in each new one."""
    places = torch.arange(new, dtype=torch.float64)
    if mode == "nearest":
        return functional.one_hot((places * old / new).long(), old).double()
    centres = places * (old - 1) / (new - 1) if align_corners else (places + 0.5) * old / new - 0.5
    taps = centres.floor()[:, None] + torch.arange(-1, 3)
    gap = (taps - centres[:, None]).abs()
    if mode == "bilinear":
        weights = (1 - gap).clamp(min=0)
    else:  # Keys' cubic, with the a = -0.75 that torch uses.
        weights = torch.where(gap <= 1, (1.25 * gap - 2.25) * gap**2 + 1, -0.75 * (gap - 1) * (gap - 2) ** 2)
    return torch.zeros(new, old, dtype=torch.float64).scatter_add(1, taps.long().clamp(0, old - 1), weights)


def _interpolations() -> Iterator[Case]:
    def reference(x: Tensor, size: Shape, mode: str, align_corners: bool | None) -> Tensor:
        down, across = (_resampling_matrix(x.shape[2 + axis], size[axis], mode, align_corners) for axis in (0, 1))
        return down @ x @ across.T

    for shape, size in [((2, 8, 8, 8), (16, 16)), ((2, 3, 5, 7), (11, 17)), ((1, 16, 16, 16), (7, 9))]:
        for mode, align in [("nearest", None), ("bilinear", False), ("bilinear", True), ("bicubic", False)]:
            name = f"{mode}{', corners aligned' if align else ''}, {shape[2]}x{shape[3]} to {size[0]}x{size[1]}"
            run = partial(functional.interpolate, size=size, mode=mode, align_corners=align)
            yield Case(
                "interpolation", name, (shape,), run, partial(reference, size=size, mode=mode, align_corners=align)
            )


def _convolution(
    inputs: int,
    outputs: int,
    *,
    kernel: int = 3,
    stride: int = 1,
    groups: int = 1,
    size: Shape = (12, 12),
    channels_last: bool = False,
) -> Case:
    axes, padding = len(size), kernel // 2

    def run(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        if channels_last:
            x, weight = (each.contiguous(memory_format=torch.channels_last) for each in (x, weight))
        convolve = (functional.conv1d, functional.conv2d, functional.conv3d)[axes - 1]
        return convolve(x, weight, bias, stride, padding, groups=groups)

    def reference(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        windows = functional.pad(x, [padding] * 2 * axes)
        for axis in range(axes):
            windows = windows.unfold(2 + axis, kernel, stride)
        places = windows.shape[2 : 2 + axes]
        windows = windows.reshape(len(x), groups, inputs // groups, math.prod(places), -1)
        filters = weight.reshape(groups, outputs // groups, inputs // groups, -1)
        sums = torch.einsum("ngipk,goik->ngop", windows, filters).flatten(1, 2) + bias[:, None]
        return sums.reshape(len(x), outputs, *places)

    name = f"{axes}-d, {inputs} to {outputs} channels, kernel {kernel}"
    name += (
        f", stride {stride}" * (stride > 1) + f", {groups} groups" * (groups > 1) + ", channels last" * channels_last
    )
    shapes = ((2, inputs, *size), (outputs, inputs // groups, *[kernel] * axes), (outputs,))
    return Case("convolution", name, shapes, run, reference)


def _convolutions() -> Iterator[Case]:
    def transposed(x: Tensor, weight: Tensor) -> Tensor:
        return torch.einsum("nihw,ioab->nohawb", x, weight).flatten(4, 5).flatten(2, 3)

    for inputs, outputs in [(1, 8), (3, 3), (3, 8), (4, 4), (8, 8), (8, 16), (16, 8), (16, 16), (5, 7), (32, 32)]:
        yield _convolution(inputs, outputs)
    for channels in (8, 32):
        yield _convolution(channels, channels, kernel=1)
        yield _convolution(channels, channels, groups=channels)
        yield _convolution(channels, channels, channels_last=True)
        yield _convolution(channels, 2 * channels, stride=2)
    yield _convolution(16, 16, groups=4)
    yield _convolution(3, 64, kernel=7, stride=2, size=(24, 24))
    yield _convolution(16, 16, kernel=5, size=(50,))
    yield _convolution(8, 8, size=(5, 6, 6))
    for inputs, outputs in [(16, 8), (32, 32)]:
        name, shapes = f"transposed, {inputs} to {outputs} channels", ((2, inputs, 6, 6), (inputs, outputs, 2, 2))
        yield Case("convolution", name, shapes, partial(functional.conv_transpose2d, stride=2), transposed)
    for inputs, outputs, side in [(3, 64, 16), (64, 64, 12), (64, 128, 6), (128, 128, 6), (256, 256, 3)]:
        yield _convolution(inputs, outputs, size=(side, side))
