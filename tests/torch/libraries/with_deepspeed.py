import sys

import deepspeed
import task
import torch

model = task.Model()
config = {
    "train_batch_size": task.BATCH,
    "zero_optimization": {"stage": int(sys.argv[1])},
    "zero_allow_untested_optimizer": True,
    "gradient_clipping": 0,
}
optimizer = torch.optim.SGD(model.parameters(), task.RATE)
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
for _ in range(task.STEPS):
    engine.backward(task.own_loss(engine))
    engine.step()
with deepspeed.zero.GatheredParameters(list(model.parameters())):
    task.report(model.parameters())
