import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from shared_parts import Rows, loss_of


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        self.log("step", float(self.global_step))
        return loss_of(self.layer, **batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


torch.manual_seed(0)
saver = ModelCheckpoint("saved", monitor="step", mode="max", save_top_k=2, every_n_train_steps=2, save_last="link")
loggers = [CSVLogger("logs"), TensorBoardLogger("logs")]
trainer = lightning.Trainer(max_epochs=1, callbacks=[saver], logger=loggers, enable_progress_bar=False)
trainer.fit(Model(), torch.utils.data.DataLoader(Rows()))
assert torch.load(saver.best_model_path, weights_only=False)["global_step"] == trainer.global_step
