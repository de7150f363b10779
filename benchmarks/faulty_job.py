"""faulty_job.py horovod|ddp FAULT: trains a small model until its last rank causes the fault.

It prints "fault", "error" and "resumed" with the time of each. faults.py runs it.
"""

import datetime
import itertools
import os
import signal
import sys
import time
from pathlib import Path

import torch

FAULT_STEP = 50
SPARE_SECONDS = 8  # For one to load.
# DDP gets the time after which hvd gives up a silent host. Its own default is 30 minutes.
TIMEOUT = datetime.timedelta(seconds=4)


def say(event):
    os.write(1, f"{event} at {time.monotonic()}\n".encode())


def signal_agent(number):
    """The agent is a child of the supervisor, as this rank is."""
    for path in Path(f"/proc/{os.getppid()}/task").glob("*/children"):
        for pid in path.read_text().split():
            if Path(f"/proc/{pid}/comm").read_text().strip() == "hvd-agent":
                os.kill(int(pid), number)


def cause(fault, other_collective):
    if fault == "spare":
        time.sleep(SPARE_SECONDS)
    say("fault")
    if fault in ("agent", "host"):
        signal_agent(signal.SIGKILL if fault == "agent" else signal.SIGSTOP)
    if fault in ("kill", "replace", "spare", "shrink"):
        signal.raise_signal(signal.SIGKILL)
    if fault in ("stop", "host"):
        signal.raise_signal(signal.SIGSTOP)
    if fault == "deadlock":
        other_collective()


def train(model, optimizer, resumed, at_fault_step, after_step=lambda: None):
    try:
        for step in range(sys.maxsize):
            if step == FAULT_STEP and not resumed:
                at_fault_step()
            optimizer.zero_grad()
            model(torch.randn(32, 64)).square().mean().backward()
            optimizer.step()
            after_step()
            if resumed:
                return say("resumed")
    except RuntimeError:
        say("error")
        raise


def main(library, fault):
    torch.set_num_threads(1)
    model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.ReLU(), torch.nn.Linear(256, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    if library == "horovod":
        import horovod.torch as hvd

        hvd.init()
        victim = hvd.rank() == hvd.size() - 1
        is_replacement = int(os.environ["HVD_WORKER_ID"]) >= hvd.size()
        attempts = itertools.count()
        optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())

        def at_fault_step():
            return victim and cause(fault, hvd.barrier)

        @hvd.elastic.run
        def run(state):
            resumed = next(attempts) > 0 or is_replacement
            train(model, optimizer, resumed, at_fault_step, state.commit)

        run(hvd.elastic.TorchState(model, optimizer))
    else:
        import torch.distributed as dist

        # A restart would otherwise find the addresses of the dead ranks in torchrun's store.
        restarts = os.environ["TORCHELASTIC_RESTART_COUNT"]
        store, rank, size = next(dist.rendezvous("env://"))
        store = dist.PrefixStore(restarts, store)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=TIMEOUT)

        def at_fault_step():
            return rank == size - 1 and cause(fault, lambda: dist.recv(torch.ones(1), 0))

        model = torch.nn.parallel.DistributedDataParallel(model)
        train(model, optimizer, restarts != "0", at_fault_step)


if __name__ == "__main__":
    main(*sys.argv[1:])
