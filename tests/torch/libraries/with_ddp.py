import task
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(task.Model())
task.train(model)
task.report(model.parameters())
dist.destroy_process_group()
