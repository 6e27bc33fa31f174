# aten.div.Tensor gives inf (torch 2.13.0+cpu).
import torch

operand = torch.tensor([0.2], dtype=torch.float32)
other = torch.tensor([0.0], dtype=torch.float32)
result = torch.ops.aten.div.Tensor(operand, other)
print(result)
assert result.isfinite().all(), "the result is not finite"
