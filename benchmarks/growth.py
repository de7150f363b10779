"""Time and memory for ten times the bytes, and for ten times the tensors. Run it under hvdrun."""

import json
import statistics
import time

import torch

import horovod.torch as hvd

CASES = {
    "64 MiB": (1, 16 << 20),
    "640 MiB": (1, 160 << 20),
    "200 x 4 KiB": (200, 1024),
    "2,000 x 4 KiB": (2000, 1024),
}


def resident_mib():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) / 256


def measure(count, length):
    tensors = [torch.zeros(length).fill_(0) for _ in range(count)]
    names = [f"{count}.{length}.{index}" for index in range(count)]
    before, times = resident_mib(), []
    for _ in range(18):
        hvd.barrier()
        began = time.perf_counter()
        handles = [
            hvd.allreduce_async_(x, name=name) for x, name in zip(tensors, names, strict=True)
        ]
        for handle in handles:
            hvd.synchronize(handle)
        times.append(time.perf_counter() - began)
    return {"microseconds": statistics.median(times[3:]) * 1e6, "mib": resident_mib() - before}


if __name__ == "__main__":
    hvd.init()
    result = {name: measure(*case) for name, case in CASES.items()}
    if hvd.rank() == 0:
        print(json.dumps(result))
