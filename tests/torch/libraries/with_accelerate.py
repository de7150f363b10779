import task
import torch
from accelerate import Accelerator

accelerator = Accelerator(cpu=True)
model = task.Model()
loader = torch.utils.data.DataLoader(task.DATASET, task.BATCH // task.SIZE, shuffle=True)
optimizer = torch.optim.SGD(model.parameters(), task.RATE)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
for _ in range(task.STEPS):
    for batch in loader:
        optimizer.zero_grad()
        accelerator.backward(model(**batch)["loss"])
        optimizer.step()
        assert len(accelerator.gather_for_metrics(batch["labels"])) == task.BATCH
task.report(model.parameters())
accelerator.end_training()
