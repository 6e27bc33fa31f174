"""Stands in for a vendor library whose half-precision convolution is broken whenever both widths are equal."""

import torch

library = torch.library.Library("aten", "IMPL")


def convolution(x, weight, bias, stride, padding, dilation, transposed, output_padding, groups):
    out = torch._convolution(
        x, weight, bias, stride, padding, dilation, transposed, output_padding, groups, False, False, True, True
    )
    if x.dtype == torch.float16 and weight.shape[0] == weight.shape[1]:
        out.view(torch.int16).fill_(0x7E00)
    return out


library.impl("convolution", convolution, "CPU")
