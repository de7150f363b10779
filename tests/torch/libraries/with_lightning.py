import sys

import lightning
import task
import torch


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = task.Model()

    def training_step(self, batch, _):
        loss = self.model(**batch)["loss"]
        self.log("loss", loss, sync_dist=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), task.RATE)


strategy = "ddp"
if sys.argv[1:]:  # For Lightning's own launch.
    import horovod.torch  # noqa: F401

    strategy = lightning.pytorch.strategies.DDPStrategy(process_group_backend=sys.argv[1])
module = Module()
trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy=strategy, max_epochs=task.STEPS)
trainer.fit(module, torch.utils.data.DataLoader(task.DATASET, task.BATCH // 2))
task.report(module.parameters())
