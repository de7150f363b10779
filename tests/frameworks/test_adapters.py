"""One table of cases, through every adapter and through a job that mixes three."""

import os

import adapters
import numpy as np
import pytest

from harness import CaseTable, Layout
from horovod.common.constants import DTYPE_NAMES, Adasum, Average, Max, Min, Product, Sum

HOSTS = "localhost:2,127.0.0.1:1"
RANKS = range(3)
OPS = {"Sum": Sum, "Min": Min, "Max": Max, "Product": Product}
# Only these are also tested in compiled functions: compiling every dtype would take minutes.
COMPILED_DTYPES = ("int8", "int64", "bfloat16", "float32", "bool", "complex64")


def setup():
    global adapter, modes, rank
    names = os.environ["ADAPTERS"].split()
    adapter = getattr(adapters, names[int(os.environ["HOROVOD_RANK"]) % len(names)])()
    if "bfloat16" in adapter.dtypes and "bfloat16" not in np.sctypeDict:
        import ml_dtypes  # noqa: F401  Teaches NumPy bfloat16.
    modes = adapter.modes if len(names) == 1 else ["eager", adapter.modes[:2][-1]]
    rank = adapter.rank


CPP = Layout("c++", HOSTS, {"ADAPTERS": "Cpp"})
# The mixed job has a rank for each of three frameworks, so their own jobs are extended.
table = CaseTable(
    Layout("torch", HOSTS, {"ADAPTERS": "Torch"}, marks=[pytest.mark.extended]),
    Layout("tensorflow", HOSTS, {"ADAPTERS": "TensorFlow"}, marks=[pytest.mark.extended]),
    Layout("jax", HOSTS, {"ADAPTERS": "Jax"}, marks=[pytest.mark.extended]),
    CPP,
    Layout("mixed", HOSTS, {"ADAPTERS": "Torch TensorFlow Jax"}),
    Layout(
        "mxnet",
        HOSTS,
        {"ADAPTERS": "MXNet", "PYTHONPATH": adapters.MXNET_PATH},
        marks=[pytest.mark.mxnet],
    ),
    setup=setup,
)


def values(of_rank, dtype="float32", shape=(4, 2)):
    """Small numbers, whose sums and products every dtype holds exactly."""
    numbers = np.random.default_rng(of_rank).integers(0 if dtype[0] in "ub" else -4, 5, shape)
    if dtype == "bool":
        return np.asarray(numbers % 2 == 1)
    return np.asarray(numbers * (1 + 1j if dtype.startswith("complex") else 1)).astype(dtype)


def every(dtype="float32", shape=(4, 2)):
    return [values(each, dtype, shape) for each in RANKS]


def check(collective, given, expected, ragged=False, **settings):
    """`ragged` results have shapes that depend on other ranks, which jax.jit can't express."""
    dtype = adapters.leaves(given)[0].dtype.name
    for mode in modes if dtype in COMPILED_DTYPES else modes[:1]:
        mode = "eager" if ragged and mode == "jit" else mode
        results = adapter.call(mode, collective, given, name="case", **settings)
        for result, wanted in zip(results, adapters.leaves(expected), strict=True):
            context = f"{dtype}, {mode}: {result!r} is not {wanted!r}"
            assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape), context
            assert (result == wanted).all(), context


def dtypes(without=()):
    return [x for x in DTYPE_NAMES if x in adapter.dtypes and not x.startswith(without)]


@table.case(op=OPS)
def test_allreduce(op):
    ufunc = {Sum: np.add, Min: np.minimum, Max: np.maximum, Product: np.multiply}[op]
    for dtype in dtypes(without=("complex",) if op in (Min, Max) else ()):
        first, second, third = inputs = every(dtype)
        check("allreduce", inputs[rank], ufunc(ufunc(first, second), third), op=op)


@table.case
def test_average():
    for dtype in dtypes(without="bool"):
        mean = np.array([1, 2, 3]).astype(dtype)
        check("allreduce", mean * np.array(rank).astype(dtype), mean)


@table.case
def test_an_integer_average_truncates_toward_zero():
    check("allreduce", np.array([-4, 5]) * (rank == 0), np.array([-1, 1]))


@table.case
def test_a_float16_average_neither_overflows_nor_flushes():
    extremes = np.array([30000, 2**-24], np.float16)
    check("allreduce", extremes, extremes)


@table.case
def test_scale_factors_keep_all_their_digits():
    scales = {"prescale_factor": 2, "postscale_factor": 0.1}
    check("allreduce", np.ones(2), np.full(2, 6 * 0.1), op=Sum, **scales)
    check("allreduce", np.array([10]), np.array([6]), op=Sum, **scales)


@table.case(shape=[(), (0, 3), (2, 1, 3, 2), (300_000,)])
def test_shapes(shape):
    inputs = every(shape=shape)
    check("allreduce", inputs[rank], np.asarray(sum(inputs), np.float32), op=Sum)
    check("broadcast", inputs[rank], inputs[1], root_rank=1)


@table.case
def test_allgather():
    for dtype in dtypes():
        check("allgather", values(rank, dtype), np.concatenate(every(dtype)))


@table.case
def test_allgather_of_unequal_rows():
    inputs = [values(each, shape=(2 * each, 3)) for each in RANKS]
    check("allgather", inputs[rank], np.concatenate(inputs), ragged=True)


@table.case
def test_broadcast():
    for dtype in dtypes():
        check("broadcast", values(rank, dtype), values(2, dtype), root_rank=2)


@table.case
def test_alltoall():
    for dtype in dtypes():
        inputs = every(dtype, (6, 2))
        check("alltoall", inputs[rank], np.concatenate([np.split(x, 3)[rank] for x in inputs]))


@table.case
def test_alltoall_with_splits_that_leave_rows_unsent():
    splits = np.array([[0, 1, 2], [3, 0, 0], [1, 1, 2]], np.int32)
    inputs = every(shape=(5, 2))
    parts = [np.split(inputs[each], splits[each].cumsum())[rank] for each in RANKS]
    expected = [np.concatenate(parts), splits[:, rank]]
    check("alltoall", inputs[rank], expected, ragged=True, splits=splits[rank].tolist())


@table.case
def test_reducescatter():
    for dtype in dtypes():
        first, second, third = inputs = every(dtype)
        share = np.array_split(first + second + third, 3)[rank]
        check("reducescatter", inputs[rank], share, op=Sum)
    rows = np.array([2, 4], np.float32)
    scaled = np.array_split(rows * 2, 3)[rank]
    check("reducescatter", rows * rank, scaled, op=Average, prescale_factor=4, postscale_factor=0.5)


@table.case
def test_groups():
    groups = [every(shape=shape) for shape in [(3,), (5, 2), (0, 2)]]
    own = [inputs[rank] for inputs in groups]
    check("allreduce", own, [sum(inputs) for inputs in groups], op=Sum)
    check("allgather", own, [np.concatenate(inputs) for inputs in groups])
    check("reducescatter", own, [np.array_split(sum(x), 3)[rank] for x in groups], op=Sum)


@table.case
def test_a_process_set():
    outer = adapter.add_process_set([0, 2])
    first, _, third = inputs = every()
    if rank == 1:
        refused("invalid", "process set", "allreduce", inputs[rank], process_set=outer)
    else:
        check("allreduce", inputs[rank], (first + third) / 2, process_set=outer)
        check("allgather", inputs[rank], np.concatenate([first, third]), process_set=outer)
        check("broadcast", inputs[rank], third, root_rank=2, process_set=outer)
        refused("invalid", "rank 1", "broadcast", first, root_rank=1, process_set=outer)
    adapter.remove_process_set(outer)


def refused(kind, message, collective, given, modes_to_try=None, **settings):
    for mode in modes_to_try or modes:
        with pytest.raises(adapter.errors(mode, kind), match=message):
            adapter.call(mode, collective, given, name="culprit", **settings)


FAULTS = {
    "shape": lambda: ("allreduce", values(0, shape=(2 + (rank == 1),)), {}),
    "dtype": lambda: ("allreduce", values(0, "float64" if rank else "float32"), {}),
    "op": lambda: ("allreduce", values(0), {"op": Sum if rank else Max}),
    "factor": lambda: ("allreduce", values(0), {"prescale_factor": rank + 1}),
    "root": lambda: ("broadcast", values(0), {"root_rank": rank}),
    "row shape": lambda: ("allgather", values(0, shape=(1, rank + 1)), {}),
    "no dimensions": lambda: ("allgather", values(0, shape=()), {}),
}


@table.case(layouts=[CPP])
def test_gather_scatter_and_reduce():
    mine, is_root = values(rank), rank == 1
    check("gather", mine, np.concatenate(every()) if is_root else mine[:0], root_rank=1)
    check("scatter", mine if is_root else mine[:0], np.array_split(values(1), 3)[rank], root_rank=1)
    check("reduce", mine, sum(every()) if is_root else mine, root_rank=1, op=Sum)


@table.case(fault=FAULTS)
def test_ranks_that_disagree_all_hear_of_it_and_go_on(fault):
    collective, given, settings = fault()
    refused("mismatch", "culprit", collective, given, **settings)
    check("allreduce", np.ones(1), np.full(1, 3.0), op=Sum)


@table.case
def test_bad_calls_are_refused_and_the_job_goes_on():
    refused("invalid", "rank 7", "broadcast", values(0), root_rank=7)
    refused("invalid", "multiple", "alltoall", values(0))
    for splits in ([1, 1], [2, 2, 2], [1, -1, 1]):
        refused("invalid", "splits", "alltoall", values(0), modes[:1], splits=splits)
    refused("invalid", "bool", "allreduce", values(0, "bool"))
    refused("unsupported", "power of two", "allreduce", values(0), op=Adasum)
    refused("wrong op", "Sum|Adasum", "reducescatter", values(0), op=Adasum)
    check("allreduce", np.ones(1), np.full(1, 3.0), op=Sum)
