"""The bytes that reducescatter, gather, scatter and reduce send between hosts, in whole jobs."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest

from harness import Cluster, abi, fake_nvidia, run
from harness.abi import ALLTOALL, GATHER, REDUCE, REDUCESCATTER, SCATTER

CCL_ROOT = os.environ.get("CCL_ROOT", f"{sys.prefix}/oneccl")
has_oneccl = (abi.PACKAGE / "bin/hvd-oneccl").exists() and Path(CCL_ROOT).exists()
ONECCL = {"HOROVOD_CPU_OPERATIONS": "CCL", "CCL_ROOT": CCL_ROOT, "FI_PROVIDER": "tcp"}
ROOT = 1


def whole(ranks, elements, dtype):
    """Each rank's input. Sums of these are exact, and so are means of four or eight."""
    return np.random.default_rng(0).integers(-8, 9, (ranks, elements)).astype(dtype)


def expected(kind, inputs, rank, reduce_op):
    ranks = len(inputs)
    total = inputs.sum(0) / (ranks if reduce_op == abi.AVERAGE else 1)
    return {
        REDUCESCATTER: np.array_split(total, ranks)[rank],
        REDUCE: total if rank == ROOT else total[:0],
        GATHER: inputs.ravel() if rank == ROOT else total[:0],
        SCATTER: np.array_split(inputs[ROOT], ranks)[rank],
        ALLTOALL: inputs.reshape(ranks, ranks, -1)[:, rank].ravel(),
    }[kind]


def interface_bytes():
    return int(Path("/proc/net/dev").read_text().split("eth0:")[1].split()[8])


def nccl_bytes():
    return fake_nvidia.read_counters(os.environ["HVD_FAKE_GPU_COUNTERS"])["nccl_bytes_out"]


def count_bytes(counter, size, calls, tolerance=0):
    """For each call of `size` bytes from each rank: what the counter gains, over `size`."""
    job, gains = abi.Session(), []

    def read():
        job.vouch()
        job.value(abi.BARRIER)
        count = counter()
        job.value(abi.BARRIER)
        return count

    job.run(ALLTOALL, np.zeros(job.size))  # Opens the connections.
    for kind, dtype, reduce_op in calls:
        inputs = whole(job.size, size // np.dtype(dtype).itemsize, dtype)
        before = read()
        result = job.run(kind, inputs[job.rank], reduce_op=reduce_op, root_rank=ROOT)
        gains.append((read() - before) / size)
        wanted = expected(kind, inputs, job.rank, reduce_op)
        assert result.shape == wanted.shape and (abs(result - wanted) <= tolerance).all()
    job.close()
    return gains


# What hosts with ranks 0 and 1, with rank 2 and with rank 3 must send, in inputs of one rank.
LEAST = {
    (REDUCESCATTER, "f4", abi.SUM): [1 / 2, 3 / 4, 3 / 4],
    (REDUCE, "f4", abi.SUM): [0, 1, 1],
    (REDUCESCATTER, "f2", abi.AVERAGE): [1 / 2, 3 / 4, 3 / 4],
    (GATHER, "f4", abi.SUM): [0, 1, 1],
    (SCATTER, "f4", abi.SUM): [1 / 2, 0, 0],
    (ALLTOALL, "f4", abi.SUM): [1, 3 / 4, 3 / 4],
}


@pytest.fixture(scope="module")
def cluster():
    with Cluster(3) as hosts:
        yield hosts


@pytest.mark.root
@pytest.mark.parametrize(
    "env",
    [
        pytest.param({}, id="default"),
        pytest.param({"HVD_COMPRESSION": "int8"}, id="int8"),
        pytest.param(
            ONECCL,
            id="oneccl",
            marks=[pytest.mark.extended, pytest.mark.skipif(not has_oneccl, reason="needs oneCCL")],
        ),
        pytest.param(
            fake_nvidia.environment() | {"HVD_GPU_ROUTE": "peer-pinned"},
            id="peer-pinned",
            marks=[pytest.mark.extended, fake_nvidia.needed],
        ),
    ],
)
def test_each_host_sends_only_what_it_must(cluster, env):
    compressed = "HVD_COMPRESSION" in env
    calls = list(LEAST)[: 2 if compressed else None]
    # A mean of 16-bit floats is rounded on its way.
    tolerance = 0.25 if compressed else 2**-6
    hosts = cluster.host_list(2, 1, 1)
    job = cluster.run(count_bytes, interface_bytes, 6 << 20, calls, tolerance, hosts=hosts, env=env)
    for index, call in enumerate(calls):
        sent = [job.values[rank][index] * (256 / 65 if compressed else 1) for rank in (0, 2, 3)]
        # The rest is TCP's headers, acknowledgements and resends, and the agents' own messages.
        assert sent == pytest.approx([least + 0.04 for least in LEAST[call]], abs=0.041), call


@fake_nvidia.needed
@pytest.mark.parametrize("route", ["peer", "nccl"])
def test_gpus_send_only_what_they_must(route, tmp_path):
    size = 1 << 18
    env = fake_nvidia.environment(counters=tmp_path) | {
        "HVD_GPU_ROUTE": route,
        "HVD_GPU_CHUNK_BYTES": size // 2,
    }
    # Both hosts together. Among four GPUs, NCCL's own ring leaves each host with three quarters.
    least = {
        (REDUCESCATTER, "f4", abi.SUM): 1 if route == "peer" else 3 / 2,
        (REDUCESCATTER, "f2", abi.AVERAGE): 1,
        (REDUCE, "f4", abi.SUM): 1,
        (REDUCE, "f2", abi.AVERAGE): 1,
        (GATHER, "f4", abi.SUM): 2,
        (SCATTER, "f4", abi.SUM): 1 / 2,
        (ALLTOALL, "f4", abi.SUM): 2,
    }
    job = run(count_bytes, nccl_bytes, size, list(least), hosts="localhost:2,127.0.0.1:2", env=env)
    assert dict(zip(least, job.values[0], strict=True)) == least
