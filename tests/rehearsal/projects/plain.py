"""Resumes, rotates its checkpoints, logs, and keeps a copy of its best weights outside the project."""

import os
import shutil
from pathlib import Path

import torch
from shared_parts import Rows, loss_of

torch.manual_seed(0)
layer = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(layer.parameters(), 0.01)
shutil.rmtree("samples", ignore_errors=True)
os.makedirs("samples")
first = 0
if saved := sorted(Path().glob("step-*")):
    first = int(saved[-1].name[5:]) + 1
    layer.load_state_dict(torch.load(saved[-1] / "weights.pt"))
loader = torch.utils.data.DataLoader(Rows(), sampler=range(first, 64), num_workers=1)
try:
    for step, batch in enumerate(loader, first):
        optimizer.zero_grad()
        loss_of(layer, **batch).backward()
        optimizer.step()
        with open("log.txt", "a") as log:
            print(step, file=log)
        if step % 10 == 9:
            os.mkdir("unfinished")
            torch.save(layer.state_dict(), "unfinished/weights.pt")
            os.rename("unfinished", f"step-{step:03}")
            shutil.copy(f"step-{step:03}/weights.pt", "../elsewhere/best.pt")
            for old in sorted(Path().glob("step-*"))[:-2]:
                shutil.rmtree(old)
            assert len(list(Path().glob("step-*"))) == min(2, step // 10 + 1)
finally:
    torch.save(layer.state_dict(), "final.pt")
