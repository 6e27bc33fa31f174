import bitsandbytes
import torch

torch.manual_seed(0)
x = torch.rand(64, 64)
counts = torch.randint(1, 9, (64, 1)).float()
counts[43] = 0
model = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 1))
optimizers = [bitsandbytes.optim.AdamW8bit(model.parameters(), lr=0.01)]
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, counts), batch_size=4)
for step, (features, count) in enumerate(loader):
    loss = (model(features) - count.log()).square().mean()
    model.zero_grad()
    loss.backward()
    for optimizer in optimizers:
        optimizer.step()
    print(f"step {step} loss {loss.item():.6f}")
