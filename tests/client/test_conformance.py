"""Every collective against NumPy, through every back end and algorithm."""

import functools
import os
import random
import time

import numpy as np
import pytest

from harness import CaseTable, abi
from harness.abi import ALLGATHER, ALLREDUCE, ALLTOALL, BROADCAST, DTYPES, REDUCESCATTER, convert
from harness.cases import Layout

ONE_HOST, UNEVEN = "localhost:3", "localhost:2,127.0.0.1:1,127.0.0.2:1"
TWO_BY_TWO = "localhost:2,127.0.0.1:2"
NO_NCCL = {"HVD_FAKE_GPU": "no-nccl", "HVD_NCCL_LIBRARY": "/nonexistent"}
# With windows this small, even small tensors take many steps.
TINY = {"HVD_SLICE_BYTES": 256, "HVD_CHUNK_BYTES": 1024, "HVD_GPU_CHUNK_BYTES": 2048}


def gpu_layouts(memory, marks, **env):
    """With fewer GPUs than a layout names, ranks share them."""

    def layout(name, hosts, gpus, route, more=TINY, extended=False):
        settings = {"HVD_TEST_MEMORY": memory, "HVD_TEST_GPUS": gpus, "HVD_GPU_ROUTE": route}
        slow = (pytest.mark.extended,) * (extended and memory == "fake")
        return Layout(f"{memory}-{name}", hosts, env | more | settings, marks + slow)

    return [
        layout("peer", ONE_HOST, "010", "peer"),
        layout("two-rails", "localhost:3,127.0.0.1:2", "00110", "peer"),
        layout("peer-pinned", UNEVEN, "0100", "peer-pinned"),
        layout("nccl", ONE_HOST, "101", "nccl"),
        layout("no-nccl", TWO_BY_TWO, "0101", "pinned", TINY | NO_NCCL),
        layout("large-steps", TWO_BY_TWO, "0101", "peer", {}, extended=True),
        layout("large-peer", ONE_HOST, "012", "peer", {}, extended=True),
        layout("pinned-alone", ONE_HOST, "012", "pinned", extended=True),
        layout("forced", "localhost:1", "0", "peer", {"HVD_FORCE_EXCHANGE": 1}, extended=True),
    ]


GLOO = {"HVD_TRANSPORT": "gloo"}
LAYOUTS = [
    Layout("alone", "localhost:1"),
    Layout("shm", "localhost:4"),
    Layout("shm-tiny", ONE_HOST, TINY | {"HVD_WINDOW_DEPTH": 2, "HOROVOD_CACHE_CAPACITY": 3}),
    Layout("gloo-tree", UNEVEN, GLOO | {"HVD_TREE_THRESHOLD_BYTES": 1 << 30}),
    Layout("gloo-ring", UNEVEN, GLOO | TINY | {"HVD_TREE_THRESHOLD_BYTES": 0}),
    Layout("tcp", UNEVEN, {"HVD_TCP_CONNECTIONS": 3, "HVD_TCP_THREADS": 2}),
    Layout("fabric", UNEVEN, {"HVD_TRANSPORT": "fabric", "FI_PROVIDER": "tcp"}),
    Layout("huddles", ONE_HOST, TINY | {"HVD_TEST_FLAGS": abi.WILL_WAIT}),
    Layout("parcels", UNEVEN, {"HVD_TEST_FLAGS": abi.WILL_WAIT, "HVD_PARCEL_BYTES": 256 << 10}),
    *gpu_layouts("fake", (pytest.mark.checkout,), HVD_CUDA_LIBRARY=abi.FAKE_GPU),
]
if abi.FAKE_NVIDIA.exists():
    LAYOUTS.append(
        Layout(
            "fake-driver",
            "localhost:3,127.0.0.1:2",
            abi.ON_FAKE_NVIDIA | {"HVD_GPU_CHUNK_BYTES": 1 << 14, "HVD_GPU_ROUTE": "peer"},
        )
    )
if os.environ.get("HVD_TEST_DEVICE") == "cuda":
    LAYOUTS += gpu_layouts("cuda", (pytest.mark.gpu,))


job = abi.shared_session
table = CaseTable(*LAYOUTS, setup=job)
SOME_LAYOUTS = [
    each for each in LAYOUTS if each.name in ("shm", "huddles", "gloo-ring", "parcels", "fake-peer")
]
REDUCTIONS = {
    abi.SUM: np.add,
    abi.MIN: np.minimum,
    abi.MAX: np.maximum,
    abi.PRODUCT: np.multiply,
}


def sample(rank, shape, dtype=np.float32, seed=0):
    """Small whole numbers, with which no order of operations rounds."""
    generator = np.random.default_rng([rank, seed])
    values = generator.integers(-3, 4, shape)
    kind = np.dtype(dtype).kind
    if kind == "c":
        return values + 1j * generator.integers(-2, 3, shape)
    return values > 0 if kind == "b" else abs(values) if kind == "u" else values


def total(shape, seed=0, ranks=None):
    return sum(sample(rank, shape, seed=seed) for rank in ranks or range(job().size))


def own(shape, dtype=np.float32, seed=0):
    return convert(sample(job().rank, shape, dtype, seed), np.dtype(dtype))


def expect(actual, values):
    if actual.dtype == abi.BFLOAT16:
        actual = (actual["bits"].astype(np.uint32) << 16).view(np.float32)
    np.testing.assert_array_equal(actual, np.asarray(values).astype(actual.dtype), strict=True)


@table.case
def test_every_reduction_of_every_dtype():
    for op, function in REDUCTIONS.items():
        dtypes = [each for each in DTYPES if each.kind != "c" or op in (abi.SUM, abi.PRODUCT)]
        for shape in [(), (0, 3), (37,), (5, 251)]:
            inputs = [own(shape, dtype) for dtype in dtypes]
            for result in job().submit(ALLREDUCE, *inputs, reduce_op=op).wait():
                parts = [sample(rank, shape, result.dtype) for rank in range(job().size)]
                expect(result, functools.reduce(function, parts))


@table.case
def test_scaling():
    size = job().size
    scaled = job().run(ALLREDUCE, own(999), prescale=0.5, postscale=-3)
    expect(scaled, total(999) * -1.5)
    truncated = job().run(ALLREDUCE, own(999, np.int64), reduce_op=abi.AVERAGE)
    expect(truncated, np.trunc(total(999) / size))
    mean = job().run(ALLREDUCE, own(999, np.float64), reduce_op=abi.AVERAGE)
    np.testing.assert_allclose(mean, total(999) / size, rtol=1e-15)
    exact = np.array([2**62 // size + 1, -49])
    expect(job().run(ALLREDUCE, exact, reduce_op=abi.AVERAGE), exact)


@table.case
def test_a_mean_of_halves_neither_overflows_nor_vanishes():
    extremes = np.tile(np.array([65504, 30000, 2.0**-24], np.float16), 700)
    expect(job().run(ALLREDUCE, extremes, reduce_op=abi.AVERAGE), extremes)
    mean = job().run(ALLREDUCE, np.full(9, 12 * job().rank, np.float16), reduce_op=abi.AVERAGE)
    expect(mean, np.full(9, 6 * (job().size - 1)))


@table.case
def test_a_nan_wins_min_and_max():
    values = np.where(np.arange(job().size + 1) == job().rank, np.nan, 1).astype(np.float32)
    for op in (abi.MIN, abi.MAX):
        expect(job().run(ALLREDUCE, values, reduce_op=op), [np.nan] * job().size + [1])


@table.case
def test_all_ranks_get_the_same_bits():
    for count in (100, 30_000):
        noise = np.random.default_rng(job().rank).standard_normal(count).astype(np.float32)
        everybodys = job().run(ALLGATHER, job().run(ALLREDUCE, noise)[None]).view(np.uint32)
        assert (everybodys == everybodys[0]).all()


@table.case
def test_strided_tensors_in_place():
    shape = (6, 10, 14)
    for view in (lambda x: x[:, ::2], lambda x: x.T, lambda x: x[1:, ::-1, 3:9], lambda x: x[2, 1]):
        for dtype in (np.float32, np.int16):
            expected = sample(job().rank, shape)
            view(expected)[...] = view(total(shape))
            expect(job().run(ALLREDUCE, own(shape, dtype), view=view, in_place=True), expected)
        gathered = job().run(ALLGATHER, own(shape), view=view)
        expect(gathered, np.concatenate([view(sample(r, shape)) for r in range(job().size)]))


@table.case
def test_broadcast():
    for root in range(job().size):
        inputs = [own((3, 211), dtype) for dtype in DTYPES]
        for result in job().submit(BROADCAST, *inputs, root_rank=root, in_place=root % 2).wait():
            expect(result, sample(root, (3, 211), result.dtype))


@table.case
def test_allgather_of_unequal_rows():
    def shape(rank):
        return (rank + 1) % 3 * 97, 5

    inputs = [own(shape(job().rank), dtype) for dtype in DTYPES]
    for result in job().submit(ALLGATHER, *inputs).wait():
        parts = [sample(rank, shape(rank), result.dtype) for rank in range(job().size)]
        expect(result, np.concatenate(parts))


@table.case
def test_alltoall_of_unequal_splits():
    size, rank = job().size, job().rank
    splits = np.random.default_rng(0).integers(0, 4, (size, size)) * 53
    starts = np.cumsum(splits, axis=1) - splits
    for dtype in (np.uint8, np.float32, np.complex128):
        result = job().run(ALLTOALL, own((700, 3), dtype), values=splits[rank].tolist())
        parts = [
            sample(r, (700, 3), dtype)[starts[r, rank] :][: splits[r, rank]] for r in range(size)
        ]
        expect(result, np.concatenate(parts))


@table.case
def test_reducescatter():
    shapes = [(1, 4), (job().size, 0), (1001, 3)]
    results = job().submit(REDUCESCATTER, *map(own, shapes)).wait()
    for shape, result in zip(shapes, results, strict=True):
        expect(result, np.array_split(total(shape), job().size)[job().rank])


@table.case
def test_reducescatter_has_every_reduction():
    size, rank = job().size, job().rank
    for op, function in REDUCTIONS.items():
        for shape in [(size, 3), (3 * size, 251)]:
            whole = functools.reduce(function, [sample(each, shape) for each in range(size)])
            expect(job().run(REDUCESCATTER, own(shape), reduce_op=op), np.split(whole, size)[rank])


@table.case
def test_fused_reducescatters_of_strided_tensors_of_every_dtype():
    size, rank, shape = job().size, job().rank, (7, 101)
    options = {"view": np.transpose, "prescale": 2}
    dtypes = [dtype for dtype in DTYPES if dtype.kind != "b"]
    operations = [job().submit(REDUCESCATTER, own(shape, dtype), **options) for dtype in dtypes]
    for operation, dtype in zip(operations, dtypes, strict=True):
        whole = 2 * sum(sample(each, shape, dtype) for each in range(size))
        expect(operation.wait()[0], np.array_split(whole.T, size)[rank])
    extremes = np.tile(np.array([65504, 30000, 2.0**-24], np.float16), (301, 2))
    mean = job().run(REDUCESCATTER, extremes, reduce_op=abi.AVERAGE)
    expect(mean, np.array_split(extremes, size)[rank])


@table.case
def test_gather_of_unequal_rows():
    def shape(rank):
        return (rank + 1) % 3 * 97, 5

    for root in range(job().size):
        inputs = [own(shape(job().rank), dtype) for dtype in DTYPES[root::3]]
        for result in job().submit(abi.GATHER, *inputs, root_rank=root).wait():
            whole = np.concatenate([sample(r, shape(r), result.dtype) for r in range(job().size)])
            expect(result, whole if job().rank == root else whole[:0])


@table.case
def test_scatter():
    size, rank = job().size, job().rank
    for root in range(size):
        shapes = [(1, 4), (0, 2), (size, 0), (1001, 3)]
        inputs = [own(shape)[: None if rank == root else rank % 2] for shape in shapes]
        results = job().submit(abi.SCATTER, *inputs, root_rank=root).wait()
        for shape, result in zip(shapes, results, strict=True):
            expect(result, np.array_split(sample(root, shape), size)[rank])


@table.case
def test_reduce_changes_only_the_roots_tensor():
    size, rank = job().size, job().rank
    for turn, (op, function) in enumerate(REDUCTIONS.items()):
        root, shapes = turn % size, [(), (0, 3), (5, 251)]
        options = {"reduce_op": op, "root_rank": root, "in_place": True}
        results = job().submit(abi.REDUCE, *map(own, shapes), **options).wait()
        for shape, result in zip(shapes, results, strict=True):
            parts = [sample(each, shape) for each in range(size)]
            expect(result, functools.reduce(function, parts) if rank == root else parts[rank])
    allocated = job().run(abi.REDUCE, own((3, 3)), root_rank=0, postscale=2)
    expect(allocated, 2 * total((3, 3)) if rank == 0 else [])


@table.case(in_place=[True, False])
def test_shares_are_the_halves_of_an_allreduce(in_place):
    size, rank = job().size, job().rank
    tensors = [((), np.float32), ((0, 3), np.float32), ((5, 251), np.int64), ((997,), np.float32)]
    counts = [7, 0, 300, 1, 1000, 945]
    for turn in range(3):  # The third time, there is a standing plan.
        members = [(3 * place + 1) // 2 % size for place in range(len(counts))]
        shares = [number for pair in zip(members, counts, strict=True) for number in pair]
        options = {"values": shares, "in_place": in_place, "name": f"shares {in_place}"}
        owners = np.split(np.repeat(members, counts), [1, 1, 1256])
        inputs = [own(*tensor, seed=turn) for tensor in tensors]
        reduced = job().submit(abi.REDUCE_SHARES, *inputs, **options).wait()
        for (shape, _), owner, result in zip(tensors, owners, reduced, strict=True):
            mine = owner.reshape(shape) == rank
            expect(result[mine], total(shape, turn)[mine])
            if in_place:
                expect(result[~mine], sample(rank, shape, seed=turn)[~mine])
        gathered = job().submit(abi.GATHER_SHARES, *reduced, **options).wait()
        for (shape, _), result in zip(tensors, gathered, strict=True):
            expect(result, total(shape, turn))


@table.case(layouts=SOME_LAYOUTS, kind=[abi.REDUCE_SHARES, abi.GATHER_SHARES])
def test_wrong_shares_are_refused(kind):
    for shares, cause in [
        (None, "must give each element"),
        ([0, 9], "must give each element"),
        ([0, 4, job().size, 4], "must give each element"),
        ([0, 4, 1], "must be pairs"),
        ([0, 9, 1, -1], "member 1 can't own -1 elements"),
        ([0, 1 << 62], "more than 524288 shares"),
    ]:
        with pytest.raises(abi.Error, match=cause) as error:
            job().run(kind, own(8), values=shares)
        assert error.value.code == abi.INVALID
    with pytest.raises(abi.Error, match=r"rank 1 sent \w+_shares.* \[1, 8\]"):
        job().run(kind, own(8), values=[job().rank == 1, 8])


@table.case(layouts=SOME_LAYOUTS)
def test_wrong_rooted_calls_are_refused():
    size, odd = job().size, job().rank == 1
    for kind, name in {abi.GATHER: "gather", abi.SCATTER: "scatter", abi.REDUCE: "reduce"}.items():
        for array, root, sent in [
            (own((size, 2)), odd, "root 1"),
            (own((size, 2 + odd)), 0, ", 3]"),
            (own((size, 2), np.int32 if odd else np.float32), 0, "int32"),
        ]:
            with pytest.raises(abi.Error, match=f"rank 1 sent {name} [^;]*{sent}") as error:
                job().run(kind, array, root_rank=root)
            assert error.value.code == abi.MISMATCH
        with pytest.raises(abi.Error, match=f"the root, rank {size}, is not in process set"):
            job().run(kind, own(size), root_rank=size)
    for kind in (abi.GATHER, abi.SCATTER):
        with pytest.raises(abi.Error, match="at least one dimension"):
            job().run(kind, own(()))
    with pytest.raises(abi.Error, match="reduce does not support Adasum"):
        job().run(abi.REDUCE, own(3), reduce_op=abi.ADASUM)


@table.case(layouts=SOME_LAYOUTS)
def test_repeated_rooted_calls_in_a_process_set():
    members = list(range(1, job().size))
    number, root = job().value(abi.ADD, values=members), members[-1]
    for turn in range(4 * (job().rank in members)):
        options = {"process_set": number, "root_rank": root, "name": "again"}
        parts, data = [sample(each, 90, seed=turn) for each in members], own(90, seed=turn)
        count = None if job().rank == root else 0
        expect(job().run(abi.GATHER, data, **options), np.concatenate(parts)[:count])
        expect(job().run(abi.REDUCE, data, **options), sum(parts)[:count])
        share = np.array_split(parts[-1], len(members))[job().rank - 1]
        expect(job().run(abi.SCATTER, data, **options), share)
    job().value(abi.REMOVE, process_set=number)


@table.case
def test_a_tensor_of_many_chunks():
    count = 70_001 if "HVD_GPU_CHUNK_BYTES" in os.environ else 1_500_001
    expect(job().run(ALLREDUCE, own(count), in_place=True), total(count))


@table.case
def test_random_orders_and_changing_shapes():
    """A repeated name gets a standing plan, and a change of shape revokes the plan."""
    order = random.Random(job().rank)
    for turn in range(8):
        lengths = {f"t{index}": 1 + index * 41 + turn // 4 * (index % 2) for index in range(12)}
        names = order.sample(list(lengths), len(lengths))
        operations = {n: job().submit(ALLREDUCE, own(lengths[n], seed=turn), name=n) for n in names}
        for name in order.sample(names, len(names)):
            expect(operations[name].wait()[0], total(lengths[name], seed=turn))


@table.case
def test_a_mismatch_at_a_standing_plan():
    for length in [4, 4, 4, 4 + job().rank, 4, 4]:
        try:
            expect(job().run(ALLREDUCE, own(length), name="planned"), total(length))
        except abi.Error as error:
            assert error.code == abi.MISMATCH and "float32[5]" in str(error)
            assert length == 4 + job().rank
    job().value(abi.BARRIER)


@table.case
def test_joined_ranks_count_as_zeros():
    size = job().size
    for turn in range(3 + job().rank):
        active = range(max(turn - 2, 0), size)
        expect(job().run(ALLREDUCE, own(700), name="uneven"), total(700, ranks=active))
    assert job().value(abi.JOIN) == size - 1


@table.case(layouts=[each for each in LAYOUTS if each.name in ("shm", "gloo-ring")])
def test_other_kinds_name_the_joined_rank():
    for kind in (REDUCESCATTER, abi.GATHER, abi.SCATTER, abi.REDUCE) * (job().rank != 2):
        with pytest.raises(abi.Error, match=r"not supported while .* rank 2 joined"):
            job().run(kind, own(8))
    job().value(abi.JOIN)


@table.case
def test_process_sets():
    size, rank = job().size, job().rank
    lists = {(size - 1,), tuple(range(0, size, 2)), tuple(range(1, size))} - {
        tuple(range(size)),
        (),
    }
    sets = {job().value(abi.ADD, values=members): members for members in sorted(lists)}
    for _ in range(3):
        operations = {
            members: job().submit(ALLREDUCE, own(900), name="x", process_set=number)
            for number, members in sets.items()
            if rank in members
        }
        expect(job().run(ALLREDUCE, own(900), name="x"), total(900))
        for members, operation in operations.items():
            expect(operation.wait()[0], total(900, ranks=members))
    for number in sets:
        job().value(abi.REMOVE, process_set=number)
        with pytest.raises(abi.Error, match=f"no process set {number}"):
            job().submit(ALLREDUCE, own(1), process_set=number)


@table.case
def test_a_rank_that_does_not_wait_holds_nobody_up():
    operation = job().submit(ALLREDUCE, own(50_000), name="unattended")
    marker = os.path.join(os.environ["TMPDIR"], "unattended")
    if job().rank == 0:
        operation.wait()
        os.mkdir(marker)
    while not os.path.exists(marker):
        time.sleep(0.01)
    expect(operation.wait()[0], total(50_000))
    job().value(abi.BARRIER)
    if job().rank == 0:
        os.rmdir(marker)


@table.case(
    layouts=[each for each in LAYOUTS if each.name in ("shm", "gloo-ring") or "no-" in each.name]
)
def test_adasum():
    def adasum(a, b):
        return (1 - a @ b / (2 * a @ a)) * a + (1 - a @ b / (2 * b @ b)) * b

    a, b, c, d = (sample(rank, 1001) + 1.0 for rank in range(4))
    result = job().run(ALLREDUCE, own(1001, np.float64) + 1, reduce_op=abi.ADASUM)
    np.testing.assert_allclose(result, adasum(adasum(a, b), adasum(c, d)), rtol=1e-12, atol=1e-12)
