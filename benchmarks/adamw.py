"""AdamW through one library: the time of a step, or the memory of the optimizer's state.

    hvdrun -np 2 python adamw.py time sharded wide:30 deep:100    # or unsharded
    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 adamw.py time ddp wide:30    # zero, fsdp
    hvdrun -np 2 python adamw.py memory wide deep

`time-fused` takes PyTorch's fused AdamW. Lone and distributed steps alternate, as in train.py.
Rank 0 prints one JSON line. sharding.py runs this.
"""

import atexit
import copy
import ctypes
import functools
import gc
import json
import statistics
import sys
from pathlib import Path

import torch
import train
from torch import nn

OPTIONS = {"lr": 1e-4, "fused": sys.argv[1] == "time-fused" or None}


def adamw(model):
    return torch.optim.AdamW(model.parameters(), **OPTIONS)


def with_hvd(sharded):
    """Returns the rank, a barrier, and a function that gives a distributed model and optimizer."""
    import horovod.torch as hvd

    def distribute(model):
        names = model.named_parameters()
        return model, hvd.DistributedOptimizer(adamw(model), names, sharded=sharded)

    hvd.init()
    return hvd.rank(), hvd.barrier, distribute


def with_pytorch(library):
    import torch.distributed as dist
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def distribute(model):
        if library == "fsdp":
            fully_shard(model, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
            return model, adamw(model)
        ddp = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
        if library == "ddp":
            return ddp, adamw(model)
        options = OPTIONS | {"parameters_as_bucket_view": True}
        return ddp, ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, **options)

    dist.init_process_group("gloo")
    atexit.register(dist.destroy_process_group)  # Or Gloo's threads may abort the process.
    return dist.get_rank(), dist.barrier, distribute


LIBRARIES = {
    "sharded": functools.partial(with_hvd, True),
    "unsharded": functools.partial(with_hvd, False),
    **{name: functools.partial(with_pytorch, name) for name in ("ddp", "zero", "fsdp")},
}


def times(library, *choices):
    """Per model: the median milliseconds of a lone and a distributed step, and of their ratio."""
    rank, barrier, distribute = LIBRARIES[library]()
    result = {}
    for name, _, steps in (choice.partition(":") for choice in choices):
        torch.manual_seed(0)
        model, shape = train.MODELS[name]()
        twin = copy.deepcopy(model)
        lone, distributed = (twin, adamw(twin)), distribute(model)
        batch = torch.randn(shape, generator=torch.Generator().manual_seed(rank))
        rows = []
        for _ in range(train.WARMUP + int(steps)):
            alone, together = (
                train.step_ms(*lone, batch, barrier),
                train.step_ms(*distributed, batch),
            )
            rows.append((alone, together, together / alone))
        medians = map(statistics.median, zip(*rows[train.WARMUP :], strict=True))
        result[name] = dict(zip(["lone", "step", "ratio"], medians, strict=True))
    return rank, result


def resident_mib():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # Freed gradients and temporaries would count otherwise.
    lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("Anonymous")) / 1024


def state_mib(name, distribute):
    """What a rank's resident memory gains between having reduced gradients and having stepped."""
    torch.manual_seed(0)
    model, shape = train.MODELS[name]()
    _, optimizer = distribute(model)
    batch = torch.randn(shape)
    for _ in range(train.WARMUP):
        model(batch).sum().backward()
        optimizer.synchronize()
        optimizer.zero_grad()
    before = resident_mib()
    for _ in range(train.WARMUP):
        train.step_ms(model, optimizer, batch)
    optimizer.zero_grad()
    return resident_mib() - before


def memory(*names):
    """Per model and library: the MiB of the rank with the most."""
    import horovod.torch as hvd

    result = {name: {} for name in names}
    for library in ("unsharded", "sharded"):
        rank, _, distribute = LIBRARIES[library]()
        state_mib("deep", distribute)  # What a first step sets up once is not state.
        for name in names:
            result[name][library] = max(hvd.allgather_object(state_mib(name, distribute)))
    return rank, result


if __name__ == "__main__":
    torch.set_num_threads(1)
    rank, result = (memory if sys.argv[1] == "memory" else times)(*sys.argv[2:])
    if rank == 0:
        print(json.dumps(result), flush=True)
