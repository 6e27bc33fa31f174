import torch
from monai.data import DataLoader, Dataset
from monai.losses import DiceLoss
from monai.networks.nets import UNet
from monai.transforms import Compose, EnsureTyped, RandFlipd, ScaleIntensityd
from monai.utils import set_determinism

set_determinism(0)
items = []
for i in range(16):
    label = torch.zeros(1, 16, 16)
    label[:, 4 : 8 + i % 4, 4:9] = 1
    image = label + 0.3 * torch.randn(1, 16, 16)
    if i == 9:
        image[0, 0, :3] = float("nan")  # outside the scanner's field of view
    items.append({"image": image, "label": label, "patient": f"patient_{100 + i}"})

transform = Compose(
    [EnsureTyped(["image", "label"]), ScaleIntensityd("image"), RandFlipd(["image", "label"], prob=0.5)]
)
model = UNet(2, 1, 1, channels=(4, 8), strides=(2,))
criterion = DiceLoss(sigmoid=True)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for step, batch in enumerate(DataLoader(Dataset(items, transform), batch_size=2)):
    loss = criterion(model(batch["image"]), batch["label"])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step} loss {loss.item():.6f}")
