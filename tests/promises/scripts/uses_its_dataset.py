"""Reads `loader.dataset.classes` when it saves, after 320 steps. Item 13 holds NaN."""

import torch


class Items(torch.utils.data.Dataset):
    classes = ("cat", "dog")

    def __len__(self):
        return 64

    def __getitem__(self, index):
        return torch.full((4,), float("nan")) if index == 13 else torch.randn(4)


torch.manual_seed(0)
model = torch.nn.Linear(4, 2)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
loader = torch.utils.data.DataLoader(Items(), 8)
for _epoch in range(40):
    for x in loader:
        optimizer.zero_grad()
        model(x).pow(2).mean().backward()
        optimizer.step()
torch.save({"model": model.state_dict(), "classes": loader.dataset.classes}, "model.pt")
print("RESULT saved")
