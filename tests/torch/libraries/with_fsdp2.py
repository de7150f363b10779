import task
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

mesh = init_device_mesh("cpu", (task.SIZE,))
model = task.Model()
for module in (model.first, model):
    fully_shard(module, mesh=mesh)
task.train(model)
task.report([each.full_tensor() for each in model.parameters()])
