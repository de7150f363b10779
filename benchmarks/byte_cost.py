"""Measures the processor time that a large allreduce between two hosts takes for each byte.

    hvdrun -np 2 -H localhost:1,127.0.0.1:1 python byte_cost.py

Rank 0 prints one JSON line, for its host: the seconds for each gigabyte that the host has sent, of
its agent and of its rank, and the Gbit/s. The host receives as much as it sends.
"""

import json
import os
import sys
import time

import numpy as np
from agents import own_agent
from processes import cpu_seconds

from horovod.common import basics
from horovod.common.constants import ALLREDUCE, Sum
from horovod.common.runtime import runtime

BYTES, REPEATS = 16 << 20, 60


def main():
    basics.init()
    agent, rank = own_agent(), os.getpid()
    data, total = np.ones(BYTES // 4, np.float32), np.zeros(BYTES // 4, np.float32)

    def after(repeats):
        for _ in range(repeats):
            runtime.session.run(ALLREDUCE, data, total, None, 0, Sum)
        return np.array([cpu_seconds([agent]), cpu_seconds([rank]), time.perf_counter()])

    before = after(3)
    in_agent, in_rank, elapsed = (after(REPEATS) - before) / (REPEATS * BYTES / 1e9)
    if basics.size() != 2 or (total != 2).any():
        sys.exit(f"rank {basics.rank()}: wrong sum, or not two ranks")
    if basics.rank() == 0:
        print(json.dumps({"agent": in_agent, "rank": in_rank, "gigabits": 8 / elapsed}))


if __name__ == "__main__":
    main()
