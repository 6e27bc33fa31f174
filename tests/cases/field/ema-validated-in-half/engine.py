import copy

import torch
import torch.nn.functional as F


class Average:
    def __init__(self, model, decay=0.9):
        self.model = copy.deepcopy(model).eval().requires_grad_(False)
        self.decay = decay

    @torch.no_grad()
    def update(self, model):
        for ours, theirs in zip(self.model.state_dict().values(), model.state_dict().values(), strict=False):
            if ours.is_floating_point():
                ours.lerp_(theirs, 1 - self.decay)


@torch.no_grad()
def validate(model, images, labels):
    model = model.half()
    loss = F.cross_entropy(model(images.half()).float(), labels)
    model.float()
    return loss.item()
