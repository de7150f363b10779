"""Compression, oneCCL and autotuning in real jobs."""

import contextlib
import csv
import os
import sys
from pathlib import Path

import pytest
import torch

import horovod.torch as hvd
from harness import CaseTable, Cluster, Layout, run

HOSTS = "localhost:2,127.0.0.1:1"
# The greatest error of one rounding, over the largest value of a block.
ROUNDING = {"fp16": 2**-11, "bf16": 2**-8, "int8": 1 / 254}
CCL_ROOT = os.environ.get("CCL_ROOT", f"{sys.prefix}/oneccl")
has_oneccl = (Path(hvd.__file__).parents[1] / "bin/hvd-oneccl").exists() and Path(CCL_ROOT).exists()
needs_oneccl = pytest.mark.skipif(not has_oneccl, reason="needs oneCCL")
ONECCL = {"HOROVOD_CPU_OPERATIONS": "CCL", "CCL_ROOT": CCL_ROOT, "FI_PROVIDER": "tcp"}

table = CaseTable(setup=hvd.init)
int8 = Layout("int8", HOSTS, {"HVD_COMPRESSION": "int8", "HVD_CHUNK_BYTES": 20032})
oneccl = Layout("oneccl", HOSTS, ONECCL, (needs_oneccl,))


def inputs(*shape):
    """One for each rank."""
    return torch.rand(hvd.size(), *shape, generator=torch.Generator().manual_seed(0)) * 2 - 1


def same_on_all_ranks(tensor):
    return all(torch.equal(tensor, other) for other in hvd.allgather(tensor[None]))


@table.case(layouts=[int8])
def test_only_large_float32_sums_are_compressed():
    whole = (inputs(7000) * 1000).round()
    group = [whole[:, :1000], whole.double(), whole[:, :0], whole * 2**-30, whole.int(), whole]
    sums = hvd.grouped_allreduce([each[hvd.rank()] for each in group], op=hvd.Sum)
    for index, (result, each) in enumerate(zip(sums, group, strict=True)):
        exact = each.sum(0, dtype=each.dtype)
        assert torch.equal(result, exact) == (index not in (3, 5)) and same_on_all_ranks(result)
    assert (sums[3] * 2**30 - whole.sum(0)).abs().max() < 5000 * ROUNDING["int8"]
    assert torch.equal(hvd.allreduce(whole[hvd.rank()], op=hvd.Max), whole.amax(0))
    assert torch.equal(hvd.broadcast(whole[hvd.rank()], 2), whole[2])


@table.case(layouts=[int8])
def test_rounding_errors_are_fed_back_however_tensors_are_fused():
    tensors = {"a": inputs(12_345), "b": inputs(3000) * 100, "c": inputs(5000) / 100}
    totals = dict.fromkeys(tensors, 0)
    for step in range(60):
        names = sorted(tensors, reverse=step % 2 == 0)
        handles = [hvd.allreduce_async(tensors[name][hvd.rank()], name=name) for name in names]
        for name, handle in zip(names, handles, strict=True):
            totals[name] += hvd.synchronize(handle).double() / 60
    for name, each in tensors.items():
        assert (totals[name] - each.mean(0)).abs().max() < each.max() * ROUNDING["int8"] / 10


@table.case(layouts=[int8])
def test_no_tensor_gets_the_rounding_errors_of_another():
    data, zeros = inputs(2048)[hvd.rank()], torch.zeros(2048)
    for _ in range(3):
        hvd.grouped_allreduce([data, torch.zeros(5)], name="two models")
    assert not hvd.grouped_allreduce([zeros, torch.zeros(6)], name="two models")[0].any()
    torch.distributed.init_process_group("hvd")
    for _ in range(3 * 64):
        torch.distributed.all_reduce(data.clone())
    torch.distributed.all_reduce(zeros)
    torch.distributed.destroy_process_group()
    assert not zeros.any()


@table.case(layouts=[oneccl])
def test_oneccl_carries_every_collective():
    data, rank = (inputs(3, 300_000) * 100).round(), hvd.rank()
    assert torch.equal(hvd.allreduce(data[rank], op=hvd.Sum), data.sum(0))
    assert torch.equal(hvd.allreduce(data[rank].half(), op=hvd.Min), data.amin(0).half())
    assert torch.equal(hvd.allgather(data[rank]), data.flatten(0, 1))
    assert torch.equal(hvd.broadcast(data[rank], 2), data[2])
    assert torch.equal(hvd.alltoall(data[rank]), data[:, rank])
    assert torch.equal(hvd.reducescatter(data[rank], op=hvd.Sum)[0], data.sum(0)[rank])
    maps = [Path(f"/proc/{pid}/maps") for pid in oneccl_workers()]
    loaded = ["libccl.so" in each.read_text() for each in maps]
    hvd.barrier()
    assert loaded == [True, True]


def oneccl_workers():
    """This job's."""
    job = f"HOROVOD_GLOO_RENDEZVOUS_PORT={os.environ['HOROVOD_GLOO_RENDEZVOUS_PORT']}\0".encode()
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            is_worker = (process / "comm").read_text() == "hvd-oneccl\n"
            if is_worker and job in (process / "environ").read_bytes():
                yield process.name


SUM_OF_4_MB = """
    import os, numpy
    from horovod.common import basics, constants
    from horovod.common.runtime import runtime
    for compression in ["none", "fp16", "bf16", "int8"]:
        os.environ["HVD_COMPRESSION"] = compression
        basics.init()
        data = numpy.random.default_rng(0).uniform(-1, 1, (2, 1_000_000)).astype("float32")
        exact, mine = data.sum(0), data[basics.rank()]
        sent = lambda: int(open("/proc/net/dev").read().split("eth0:")[1].split()[8])
        before = sent()
        runtime.session.run(constants.ALLREDUCE, mine, mine, "x", 0, constants.Sum)
        basics.shutdown()
        print(compression, sent() - before, abs(mine - exact).max())
"""


@pytest.mark.root
def test_compression_saves_bytes_on_the_wire():
    with Cluster(2) as cluster:
        lines = cluster.run(SUM_OF_4_MB).stdout.splitlines()
    assert len(lines) == 8
    for line in lines:
        compression, sent, error = line.split(":")[-1].split()
        assert int(sent) / 1e6 == pytest.approx({"none": 4, "int8": 1}.get(compression, 2), rel=0.1)
        bound = 3 * ROUNDING.get(compression, 0)
        assert bound / 10 <= float(error) <= bound


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"HVD_COMPRESSION": "int4"}, "must be one of none, fp16, bf16, int8"),
        ({"HOROVOD_AUTOTUNE": 1, "HOROVOD_AUTOTUNE_LOG": "/no/log.csv"}, "/no/log.csv: No such"),
        pytest.param(ONECCL | {"CCL_ROOT": "/no"}, "no lib/libccl.so.1", marks=needs_oneccl),
    ],
)
def test_bad_settings_fail_init(env, message):
    program = "import horovod.common.basics as hvd; hvd.init()"
    result = run(program, hosts="localhost:1,127.0.0.1:1", env=env, check=False)
    assert result.returncode != 0 and message in result.stdout + result.stderr


def steps_while_tuning():
    hvd.init()
    data, rank = (inputs(3, 400_000) * 100).round(), hvd.rank()
    for _ in range(30):
        handles = [
            hvd.allreduce_async(data[rank], name="large", op=hvd.Sum),
            hvd.allreduce_async(data[rank, 0, :9000], name="small", op=hvd.Sum),
            hvd.allgather_async(data[rank, 0], name="gathered"),
        ]
        expected = data.sum(0), data.sum(0)[0, :9000], data[:, 0].flatten()
        assert all(map(torch.equal, map(hvd.synchronize, handles), expected))


def steps_of_nameless_tensors(through_pytorch):
    hvd.init()
    torch.distributed.init_process_group("hvd")
    for _ in range(30):
        if through_pytorch:
            torch.distributed.all_reduce(torch.ones(1024))
        else:
            for handle in [hvd.allreduce_async(torch.ones(1024)) for _ in range(100)]:
                hvd.synchronize(handle)


@pytest.mark.parametrize("through_pytorch", [False, True])
def test_autotuning_finds_steps_without_names(tmp_path, through_pytorch):
    flags = ["--autotune", "--autotune-log-file", "log.csv", "--autotune-warmup-samples", 0]
    flags += ["--autotune-steps-per-sample", 2, "--autotune-bayes-opt-max-samples", 4]
    run(steps_of_nameless_tensors, through_pytorch, hosts=HOSTS, flags=flags, cwd=tmp_path)
    rows = list(csv.DictReader((tmp_path / "log.csv").read_text().splitlines()))
    assert rows[-1]["sample"] == "best"
    one_tensor_a_nanosecond = 4096 * 1000
    assert all(float(row["score"]) < one_tensor_a_nanosecond for row in rows)


@pytest.mark.parametrize(
    ("hosts", "flags", "searched"),
    [
        (HOSTS, ["--fusion-threshold-mb", 64], {"chunk_bytes", "tree_threshold_bytes"}),
        ("localhost:2", [], {"fusion_threshold_bytes"}),
    ],
)
def test_autotuning_logs_its_search_and_changes_no_result(tmp_path, hosts, flags, searched):
    flags = [*flags, "--autotune", "--autotune-log-file", "log.csv", "--autotune-warmup-samples", 1]
    flags += ["--autotune-steps-per-sample", 2, "--autotune-bayes-opt-max-samples", 8]
    run(steps_while_tuning, hosts=hosts, flags=flags, cwd=tmp_path)
    rows = list(csv.DictReader((tmp_path / "log.csv").read_text().splitlines()))
    assert [row.pop("sample") for row in rows] == [*"12345678", "best"]
    assert all(float(row.pop("score")) > 0 for row in rows)
    assert {column for column in rows[0] if len({row[column] for row in rows}) > 1} == searched
    assert rows[-1] in rows[-3:-1]
