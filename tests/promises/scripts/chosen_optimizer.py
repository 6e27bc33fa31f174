"""The optimizer's class is chosen by name, and the script has settings of its own. Adam's eps is 0 in float16."""

import dataclasses

import torch


@dataclasses.dataclass
class Settings:
    optimizer: str
    learning_rate: float
    bits: int


settings = Settings(optimizer="Adam", learning_rate=1e-3, bits=16)
weight = torch.ones(2, dtype=getattr(torch, f"float{settings.bits}"), requires_grad=True)
optimizer = getattr(torch.optim, settings.optimizer)([weight], lr=settings.learning_rate)
for _step in range(3):
    optimizer.zero_grad()
    weight[0].square().backward()
    optimizer.step()
print("RESULT", "finite" if weight.isfinite().all() else "spoiled")
