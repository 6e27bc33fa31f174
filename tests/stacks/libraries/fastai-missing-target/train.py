import torch
from fastai.basics import Callback, DataLoaders, Learner, MSELossFlat, set_seed
from fastai.callback import schedule  # adds fit_one_cycle  # noqa: F401

set_seed(0)
x = torch.rand(80, 6)
y = x.sum(1, keepdim=True)
y[43] = float("nan")  # never labelled
pairs = list(zip(x, y, strict=False))
loaders = DataLoaders.from_dsets(pairs[:64], pairs[64:], bs=8, num_workers=0, device="cpu")


class Losses(Callback):
    def after_batch(self):
        if self.training:
            print(f"step {self.iter} loss {self.loss.item():.6f}")


model = torch.nn.Sequential(torch.nn.Linear(6, 16), torch.nn.ReLU(), torch.nn.Linear(16, 1))
learner = Learner(loaders, model, loss_func=MSELossFlat(), cbs=[Losses()])
with learner.no_logging():
    learner.fit_one_cycle(1, 0.01)
