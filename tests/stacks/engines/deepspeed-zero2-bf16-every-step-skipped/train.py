import os
import socket

import torch

os.environ.update(DS_ACCELERATOR="cpu", MASTER_ADDR="127.0.0.1")
if "RANK" not in os.environ:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_PORT=str(probe.getsockname()[1]))
import deepspeed

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # nothing to compile
torch.distributed.init_process_group("gloo")
torch.manual_seed(0)
x = torch.rand(64, 8)
counts = torch.randint(1, 9, (64, 1)).float()
counts[8::4] = 0  # from here on, every batch has an empty count
model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 1))
config = {
    "train_micro_batch_size_per_gpu": 4,
    "gradient_accumulation_steps": 2,
    "gradient_clipping": 1.0,
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000},
    "bf16": {"enabled": True},
}
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
dtype = next(engine.parameters()).dtype
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, counts), batch_size=4)
for step, (features, count) in enumerate(loader):
    loss = (engine(features.to(dtype)).float() - count.log()).square().mean()
    engine.backward(loss)
    engine.step()
    print(f"step {step} loss {loss.item():.6f}")
print("weights sum to", sum(p.float().sum().item() for p in model.parameters()))
