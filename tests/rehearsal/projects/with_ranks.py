"""Each rank writes a shard, and reads the other's. Rank 0 rotates the folders."""

import os
import shutil
from pathlib import Path

import torch
import torch.distributed as dist
from shared_parts import Rows, loss_of

dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
layer = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(layer.parameters(), 0.01)
if rank == 0:
    shutil.rmtree("saved", ignore_errors=True)
dist.barrier()
for step, batch in enumerate(torch.utils.data.DataLoader(Rows())):
    optimizer.zero_grad()
    loss_of(layer, **batch).backward()
    optimizer.step()
    if step % 4 == 0:
        os.makedirs(f"saved/{step:03}", exist_ok=True)
        torch.save({"step": step}, f"saved/{step:03}/{rank}.pt")
        dist.barrier()
        assert torch.load(f"saved/{step:03}/{1 - rank}.pt") == {"step": step}
        for old in sorted(Path("saved").iterdir())[:-2] if rank == 0 else ():
            shutil.rmtree(old)
        dist.barrier()
dist.destroy_process_group()
