"""faulty_job.py's "replace" for torchft: two replicas, of which one is killed and started again.

torchft leaves restarts to a scheduler. The parent does that at once, and serves the lighthouse.
Its servers listen on all interfaces, so faults.py runs it in a network namespace.
"""

import signal
import subprocess
import sys

import torch
import torchft
from faulty_job import FAULT_STEP, TIMEOUT, say
from torchft.coordination import LighthouseServer

# Far below the defaults, of 5 s and 60 s.
HEARTBEAT_MS, JOIN_MS = 500, 100


def replica(lighthouse, role):
    torch.set_num_threads(1)
    model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.ReLU(), torch.nn.Linear(256, 10))
    plain = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    parts = {"model": model, "optimizer": plain}
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(TIMEOUT),
        lambda saved: [it.load_state_dict(saved[name]) for name, it in parts.items()],
        lambda: {name: it.state_dict() for name, it in parts.items()},
        min_replica_size=2,
        use_async_quorum=False,
        timeout=TIMEOUT,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        lighthouse_addr=lighthouse,
        replica_id=role,
    )
    wrapper = torchft.DistributedDataParallel(manager, model)
    optimizer = torchft.Optimizer(manager, plain)
    while True:
        if role == "victim" and manager.current_step() == FAULT_STEP:
            say("fault")
            signal.raise_signal(signal.SIGKILL)
        optimizer.zero_grad()
        wrapper(torch.randn(32, 64)).square().mean().backward()
        optimizer.step()
        if role == "replacement" and manager.current_step() > FAULT_STEP:
            return say("resumed")


def main():
    server = LighthouseServer("127.0.0.1:0", 2, JOIN_MS, 10, HEARTBEAT_MS)
    command = [sys.executable, __file__, server.address()]
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    survivor = subprocess.Popen([*command, "survivor"])
    try:
        for role in "victim", "replacement":
            subprocess.run([*command, role])
    finally:
        survivor.kill()


if __name__ == "__main__":
    replica(*sys.argv[1:]) if sys.argv[1:] else main()
