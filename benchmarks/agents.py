"""Measures each host's agent. It loads no framework, so that one machine can hold many hosts.

    hvdrun -np 3 -H 127.0.0.1:1,127.0.0.2:1,127.0.0.3:1 python agents.py [BYTES]

Rank 0 prints one JSON line: the most that any agent needed, and its own median times. With BYTES
it also times an allreduce of that size.
"""

import json
import os
import statistics
import sys
import time
from array import array
from pathlib import Path

from processes import cpu_seconds, memory_mib, process_tree

from horovod.common import basics
from horovod.common.constants import ALLREDUCE, BARRIER, Sum
from horovod.common.objects import allgather_object
from horovod.common.runtime import runtime

REPEATS = 100


def own_agent():
    names = {Path(f"/proc/{pid}/comm").read_text(): pid for pid in process_tree(os.getppid())}
    return names["hvd-agent\n"]


def tcp_connections(pid):
    tables = [path.read_text() for path in Path(f"/proc/{pid}/net").glob("tcp*")]
    rows = [line.split() for table in tables for line in table.splitlines()]
    established = {f"socket:[{row[9]}]" for row in rows if row[3] == "01"}
    return sum(os.readlink(fd) in established for fd in Path(f"/proc/{pid}/fd").iterdir())


def timed_allreduce(size):
    data = array("d", [1]) * (size // 8)
    start = time.perf_counter()
    runtime.session.run(ALLREDUCE, data, data, str(size), 0, Sum)
    elapsed = time.perf_counter() - start
    if data[0] != basics.size() or data[-1] != basics.size():
        sys.exit(f"rank {basics.rank()}: wrong sum")
    return elapsed


def timed_barrier():
    start = time.perf_counter()
    runtime.session.run(BARRIER, None, None, None, 0)
    return time.perf_counter() - start


def main():
    basics.init()
    agent = own_agent()
    timed_allreduce(1 << 20)
    mine = {"start_cpu_ms": cpu_seconds([agent]) * 1e3}
    result = {}
    for name, collective in {
        "barrier": timed_barrier,
        "1KiB": lambda: timed_allreduce(1024),
    }.items():
        before = cpu_seconds([agent])
        result[f"{name}_us"] = statistics.median(collective() for _ in range(REPEATS)) * 1e6
        mine[f"{name}_cpu_us"] = (cpu_seconds([agent]) - before) / REPEATS * 1e6
    for size in sys.argv[1:]:
        result["large_us"] = statistics.median(timed_allreduce(int(size)) for _ in range(3)) * 1e6
    mine |= {"connections": tcp_connections(agent), "memory_mib": memory_mib([agent])}
    everyone = allgather_object(mine)
    if basics.rank() == 0:
        print(json.dumps(result | {key: max(each[key] for each in everyone) for key in mine}))


if __name__ == "__main__":
    main()
