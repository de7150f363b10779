"""Measures what a job costs beside its collectives.

    LAUNCHED_AT=$(date +%s.%N) hvdrun -np 2 python resources.py

Rank 0 prints one JSON line. CPU time and memory cover the whole job: launcher, agent and ranks.
"""

import json
import os
import time
from pathlib import Path

from processes import cpu_seconds, memory_mib, process_tree

started = time.time()
import torch  # noqa: E402

torch_imported = time.time()

IDLE_SECONDS = 5
STEPS = 20_000
MODEL_MIB = 512


def launcher():
    pid = os.getpid()
    while True:
        parent = int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])
        if Path(f"/proc/{parent}/comm").read_text().strip() != "hvdrun":
            return pid
        pid = parent


def step(model, optimizer):
    optimizer.zero_grad(set_to_none=False)
    sum(parameter.sum() for parameter in model.parameters()).backward()
    optimizer.step()


def model_and_optimizer(tensors, elements):
    model = torch.nn.ParameterList(torch.zeros(elements) for _ in range(tensors))
    return model, torch.optim.SGD(model.parameters(), lr=1e-3)


def main():
    before_hvd = memory_mib([os.getpid()])
    import horovod.torch as hvd

    def distribute(model, optimizer):
        return model, hvd.DistributedOptimizer(optimizer, named_parameters=model.named_parameters())

    hvd.init()
    hvd.allreduce(torch.ones(1))
    elapsed = time.time() - float(os.environ["LAUNCHED_AT"])
    start_up_mib = memory_mib([os.getpid()]) - before_hvd
    result = {"launch_s": elapsed - max(hvd.allgather_object(torch_imported - started))}
    job = process_tree(launcher())

    before = cpu_seconds(job)
    time.sleep(IDLE_SECONDS)
    result["idle_percent"] = (cpu_seconds(job) - before) / IDLE_SECONDS * 100

    large = model_and_optimizer(MODEL_MIB // 16, 4 << 20)
    step(*large)
    # PyTorch loads much on an optimizer's first step, so the ranks' baseline is taken after one.
    alone = memory_mib([os.getpid()]) - start_up_mib
    large = distribute(*large)
    for _ in range(3):
        step(*large)
    baseline = sum(hvd.allgather_object(alone))
    result["extra_mib_per_rank"] = (memory_mib(job) - baseline) / hvd.size()
    hvd.barrier()

    small = distribute(*model_and_optimizer(4, 1024))
    readings = []
    for count in (STEPS // 10, STEPS):
        for _ in range(count):
            step(*small)
        readings.append(memory_mib(job))
    result["growth_mib"] = readings[1] - readings[0]
    hvd.barrier()
    if hvd.rank() == 0:
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
