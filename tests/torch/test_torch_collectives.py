import functools
import inspect
import random
import resource
import threading
import time
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from torch_support import (
    CASE_TIMEOUT,
    DEVICE,
    FOUR,
    PAIR,
    UNEVEN,
    assert_equal,
    assert_job_goes_on,
    sample,
    samples,
    start,
    tensor,
)

import horovod.torch as hvd
from harness import CaseTable, wait_until
from horovod.common import tensors as descriptions
from horovod.common.constants import ALLGATHER, ALLREDUCE
from horovod.common.runtime import runtime

pytestmark = pytest.mark.gpu
table = CaseTable(PAIR, FOUR, setup=start, case_timeout=CASE_TIMEOUT)

INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
UNSIGNED = [getattr(torch, name) for name in ("uint16", "uint32", "uint64") if hasattr(torch, name)]
DTYPES = [*INTEGERS, *UNSIGNED, *FLOATS, torch.bool, torch.complex64, torch.complex128]
SHAPES = [(), (0,), (3, 0, 2), (1,), (17,), (5, 3, 7), (300_001,)]
VIEWS = {
    "columns": lambda x: x[:, ::2],
    "transposed": lambda x: x.permute(2, 0, 1),
    "offset": lambda x: x[1:, 1:, 1:],
    "diagonal": lambda x: x.diagonal(dim1=0, dim2=2),
}
REFERENCE = {hvd.Sum: np.add, hvd.Min: np.minimum, hvd.Max: np.maximum, hvd.Product: np.multiply}


def reduced(tensors, op=hvd.Sum):
    dtype = tensors[0].dtype
    wide = [t.cpu().to(torch.complex128 if dtype.is_complex else torch.float64) for t in tensors]
    result = functools.reduce(REFERENCE[op], [t.numpy() for t in wide])
    return torch.as_tensor(result).to(dtype).to(DEVICE)


def share_of(whole):
    return whole.tensor_split(hvd.size())[hvd.rank()]


@table.case(dtype=DTYPES)
def test_allreduce(dtype):
    for shape in SHAPES:
        everyone = samples(shape, dtype)
        for op in [hvd.Sum, hvd.Product] if dtype.is_complex else REFERENCE:
            mine = everyone[hvd.rank()].clone()
            assert_equal(hvd.allreduce(mine, op=op), reduced(everyone, op))
            assert_equal(mine, everyone[hvd.rank()])
            assert hvd.allreduce_(mine, op=op) is mine
            assert_equal(mine, reduced(everyone, op))


@table.case(dtype=[torch.int8, torch.int32, torch.int64, *FLOATS], layouts=[PAIR, UNEVEN])
def test_average_and_factors(dtype):
    everyone = samples((100,), dtype)
    mine, total = everyone[hvd.rank()], reduced(everyone).double()
    torch.testing.assert_close(hvd.allreduce(mine), (total / hvd.size()).to(dtype))
    halves = reduced([(x.double() * 0.5).to(dtype) for x in everyone])
    scaled = hvd.allreduce(mine, op=hvd.Sum, prescale_factor=0.5, postscale_factor=3)
    assert_equal(scaled, halves * 3)
    assert_equal(
        hvd.allreduce(mine, op=hvd.Max, postscale_factor=2), reduced(everyone, hvd.Max) * 2
    )


@table.case
def test_integer_average_truncates_and_is_exact():
    assert hvd.allreduce(tensor([-3 if hvd.rank() == 0 else 0])).item() == int(-3 / hvd.size())
    assert hvd.allreduce(tensor([2**55 + 1])).item() == 2**55 + 1


@table.case
def test_16_bit_average_neither_overflows_nor_flushes():
    for value in (30000, 2**-24):
        assert hvd.allreduce(tensor([value], torch.float16)).item() == value
    compressed = hvd.allreduce(tensor([30000.0]), compression=hvd.Compression.fp16)
    assert_equal(compressed, tensor([30000.0]))
    assert hvd.allreduce(tensor([1.5 + hvd.rank()], torch.bfloat16)).item() == 1 + hvd.size() / 2
    assert_equal(hvd.allreduce(tensor([70001]), compression=hvd.Compression.fp16), tensor([70001]))


@table.case
def test_adasum():
    def combine(parts):
        if len(parts) == 1:
            return parts[0]
        a, b = combine(parts[: len(parts) // 2]), combine(parts[len(parts) // 2 :])
        return (1 - a @ b / (2 * a @ a)) * a + (1 - a @ b / (2 * b @ b)) * b

    if DEVICE != "cpu":
        pytest.skip("on GPUs, a host's ranks are averaged first")
    everyone = samples((1000,), torch.float64)
    torch.testing.assert_close(
        hvd.allreduce(everyone[hvd.rank()], op=hvd.Adasum), combine(everyone)
    )
    torch.testing.assert_close(hvd.allreduce(everyone[0], op=hvd.Adasum), everyone[0])


@table.case(dtype=DTYPES)
def test_data_movement(dtype):
    rank, size = hvd.rank(), hvd.size()
    uneven = [sample(r, (r * 3, 2, 5), dtype) for r in range(size)]
    assert_equal(hvd.allgather(uneven[rank]), torch.cat(uneven))
    for shape in SHAPES:
        everyone = samples(shape, dtype)
        assert_equal(hvd.broadcast(everyone[rank], size - 1), everyone[-1])
        assert_equal(hvd.broadcast_(everyone[rank].clone(), 1), everyone[1])
        if shape:
            assert_equal(hvd.allgather(everyone[rank]), torch.cat(everyone))
            assert_equal(hvd.reducescatter(everyone[rank], op=hvd.Sum), share_of(reduced(everyone)))
    everyone = samples((size * 2, 3), dtype)
    assert_equal(hvd.alltoall(everyone[rank]), torch.cat([share_of(x) for x in everyone]))


@table.case(view=VIEWS, shape=[(5, 6, 5), (70, 90, 70)])
def test_strides(view, shape):
    bases = samples(shape)
    everyone = [view(base) for base in bases]
    mine = everyone[hvd.rank()]
    # Ranks need not agree on the layout.
    given = mine.contiguous() if hvd.rank() == 1 else mine
    assert_equal(hvd.allreduce(given, op=hvd.Sum), reduced(everyone))
    assert_equal(hvd.allgather(given), torch.cat(everyone))
    assert_equal(hvd.broadcast(given, 0), everyone[0])
    assert_equal(hvd.reducescatter(given, op=hvd.Sum), share_of(reduced(everyone)))
    assert_equal(hvd.alltoall(given[: hvd.size()]), torch.stack([x[hvd.rank()] for x in everyone]))
    expected = bases[hvd.rank()].clone()
    view(expected).copy_(reduced(everyone))
    hvd.allreduce_(mine, op=hvd.Sum)
    assert_equal(bases[hvd.rank()], expected)


@table.case
def test_lazy_and_expanded_views():
    everyone = samples((5,), torch.complex64)
    for view in (torch.conj, lambda x: x.conj().imag, lambda x: x.real.expand(3, 5)):
        mine = view(everyone[hvd.rank()])
        plain = [view(x).resolve_conj().resolve_neg() for x in everyone]
        assert_equal(hvd.allreduce(mine, op=hvd.Sum), reduced(plain))
        assert_equal(hvd.allgather(mine), torch.cat(plain))
        with pytest.raises(ValueError, match="resolve_conj|expanded"):
            hvd.allreduce_(mine)


@table.case
def test_tensors_without_the_exchange_table():
    class Old(torch.Tensor):
        __dlpack_c_exchange_api__ = None

    everyone = [x[:, ::2] for x in samples((3, 8), torch.bfloat16)]
    expected = reduced(everyone)
    hvd.allreduce_(everyone[hvd.rank()].as_subclass(Old), op=hvd.Sum)
    assert_equal(everyone[hvd.rank()], expected)


@table.case
def test_numpy_arrays_and_capsules():
    values = np.arange(6.0).reshape(2, 3)[::-1].T
    gathered = descriptions.output_array(runtime.session.run(ALLGATHER, values, None, None, 0))
    np.testing.assert_array_equal(gathered, np.concatenate([values] * hvd.size()))
    ones = np.ones(3, np.int16)
    capsule = ones.__dlpack__()
    runtime.session.run(ALLREDUCE, capsule, capsule, None, 0, hvd.Sum)
    assert ones.tolist() == [hvd.size()] * 3


@table.case(kind={"list": list, "tensor": lambda s: tensor(s, torch.int32)})
def test_alltoall_with_splits(kind):
    def splits(rank):
        return [(rank + peer) % 3 for peer in range(hvd.size())]

    everyone = samples((3 * hvd.size(), 2))  # Some rows stay unsent.
    blocks = [x[: sum(splits(r))].split(splits(r))[hvd.rank()] for r, x in enumerate(everyone)]
    arguments = everyone[hvd.rank()], kind(splits(hvd.rank()))
    for output, received in (
        hvd.alltoall(*arguments),
        hvd.synchronize(hvd.alltoall_async(*arguments)),
    ):
        assert_equal(output, torch.cat(blocks))
        assert received.dtype == torch.int32
        assert received.tolist() == [len(block) for block in blocks]
    assert hvd.synchronize(hvd.alltoall_async(arguments[0]))[1].tolist() == [3] * hvd.size()


@table.case
def test_grouped_and_async_forms():
    columns = [samples((7,)), samples((0, 2), torch.float64), samples((5, 3), torch.int32)]
    sums = [reduced(column) for column in columns]
    gathered, shares = [torch.cat(column) for column in columns], [share_of(s) for s in sums]

    def mine():
        return [column[hvd.rank()].clone() for column in columns]

    for name, expected, options in [
        ("allreduce", sums, {"op": hvd.Sum}),
        ("allgather", gathered, {}),
        ("reducescatter", shares, {"op": hvd.Sum}),
    ]:
        grouped, grouped_async = (getattr(hvd, f"grouped_{name}{end}") for end in ("", "_async"))
        outputs = grouped(mine(), **options)
        assert isinstance(outputs, list)
        assert_equal(outputs, expected)
        outputs = hvd.synchronize(grouped_async(mine(), **options))
        assert isinstance(outputs, tuple)
        assert_equal(outputs, expected)
        assert grouped([]) == [] and hvd.synchronize(grouped_async([])) == ()
        single = getattr(hvd, f"{name}_async")(mine()[0], **options)
        assert_equal(hvd.synchronize(single), expected[0])
    first, second, third = mine(), mine(), mine()
    hvd.grouped_allreduce_(first, op=hvd.Sum)
    assert hvd.synchronize(hvd.grouped_allreduce_async_(second, op=hvd.Sum))[0] is second[0]
    assert_equal([first, second], [sums, sums])
    assert_equal(hvd.synchronize(hvd.broadcast_async(third[0], 1)), columns[0][1])
    assert hvd.synchronize(hvd.broadcast_async_(third[2], 1)) is third[2]
    assert_equal(third[2], columns[2][1])


@table.case
def test_handles():
    parameter = torch.nn.Parameter(tensor([1.0]))
    if hvd.rank() == 0:
        handle = hvd.allreduce_async_(parameter, name="late", op=hvd.Sum)
        assert not hvd.poll(handle)
    hvd.barrier()  # The barrier completes while rank 0's allreduce still waits.
    if hvd.rank() != 0:
        handle = hvd.allreduce_async_(parameter, name="late", op=hvd.Sum)
    while not hvd.poll(handle):
        time.sleep(0.001)
    assert isinstance(handle, int) and hvd.synchronize(handle) is parameter
    assert parameter.item() == hvd.size()
    assert hvd.synchronize(handle) is None


@table.case
def test_a_dropped_operation_keeps_its_tensor():
    values = tensor([1.0])
    watched = weakref.ref(values)
    if hvd.rank() == 0:
        runtime.session.submit(ALLREDUCE, values, values, "dropped", 0)
        del values
        assert watched() is not None
    hvd.barrier()
    if hvd.rank() != 0:
        assert hvd.allreduce_(values, name="dropped").item() == 1
        del values
    hvd.barrier()
    hvd.barrier()
    assert watched() is None


@table.case
def test_sparse_allreduce():
    everyone = [x * (r != 1) for r, x in enumerate(samples((6, 2)))]
    for op, divisor in ((hvd.Sum, 1), (hvd.Average, hvd.size())):
        output = hvd.sparse_allreduce_async(everyone[hvd.rank()].to_sparse(1), "sparse", op)()
        assert output.is_sparse and not output.is_coalesced()
        assert_equal(output.to_dense(), reduced(everyone) / divisor)


@table.case(seed=[0, 1], layouts=[PAIR, UNEVEN, FOUR])
def test_random_orders(seed):
    shared, own = random.Random(seed), random.Random(seed * 100 + hvd.rank())
    calls = []
    for index in range(60):
        shape = (shared.choice([0, 1, 5, 1000, 100_000]), shared.randint(1, 3))
        everyone = [x.roll(index) for x in samples(shape, shared.choice(INTEGERS + FLOATS))]
        op, root = shared.choice(list(REFERENCE)), shared.randrange(hvd.size())
        function, options, expected = shared.choice(
            [
                (hvd.allreduce_async, {"op": op}, reduced(everyone, op)),
                (hvd.allgather_async, {}, torch.cat(everyone)),
                (hvd.broadcast_async, {"root_rank": root}, everyone[root]),
                (hvd.reducescatter_async, {"op": hvd.Sum}, share_of(reduced(everyone))),
            ]
        )
        calls.append(
            (
                functools.partial(
                    function, everyone[hvd.rank()], name=f"random.{index}", **options
                ),
                expected,
            )
        )
    for _ in range(4):  # Repeated names take the faster paths.
        started = [(call(), expected) for call, expected in own.sample(calls, len(calls))]
        for handle, expected in own.sample(started, len(started)):
            assert_equal(hvd.synchronize(handle), expected)


@table.case
def test_threads():
    totals = {}

    def work(index):
        ones = torch.ones(1, device=device)
        totals[index] = sum(
            hvd.allreduce(ones * index, name=f"thread.{index}").item() for _ in range(50)
        )

    device = tensor(0).device
    threads = [threading.Thread(target=work, args=[index]) for index in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert totals == {index: 50 * index for index in range(4)}


@table.case
def test_gradients():
    rank, size = hvd.rank(), hvd.size()
    mean = (size + 1) / 2

    def gradient(function, rows):
        x = torch.ones(rows, 2, device=DEVICE, requires_grad=True)
        y = function(x)
        y.backward(torch.full_like(y, rank + 1))
        return x.grad[:, 0].tolist()

    assert gradient(hvd.allreduce, 1) == [mean]
    assert gradient(lambda x: hvd.allreduce(x, op=hvd.Sum, prescale_factor=2), 1) == [
        2 * size * mean
    ]
    assert gradient(lambda x: hvd.grouped_allreduce([x, x.long()], name="g")[0], 1) == [mean]
    assert gradient(lambda x: hvd.allreduce(x, compression=hvd.Compression.fp16), 1) == [mean]
    weights = torch.arange(size * (size + 1) // 2, device=DEVICE)[:, None]
    rows = range(rank * (rank + 1) // 2, (rank + 1) * (rank + 2) // 2)
    assert gradient(lambda x: hvd.allgather(x) * weights, rank + 1) == [mean * row for row in rows]
    assert gradient(lambda x: hvd.broadcast(x, 1), 1) == [mean if rank == 1 else 0]
    senders = list(range(1, size + 1))
    assert gradient(hvd.alltoall, size) == senders
    assert gradient(lambda x: hvd.alltoall(x, [1] * size)[0], size + 1) == [*senders, 0]
    assert gradient(hvd.reducescatter, size) == senders
    summed = gradient(lambda x: hvd.reducescatter(x, op=hvd.Sum, postscale_factor=2), size)
    assert summed == [2 * size * sender for sender in senders]


@table.case
def test_second_derivatives():
    x = tensor([3.0], requires_grad=True)
    for collective in (hvd.allreduce, hvd.allgather):
        (first,) = torch.autograd.grad(collective(x).pow(3).sum(), x, create_graph=True)
        (second,) = torch.autograd.grad(first.sum(), x)
        assert first.item() == 27
        assert second.item() == (18 if collective is hvd.allreduce else 18 / hvd.size())


@table.case
def test_objects():
    rank, size = hvd.rank(), hvd.size()
    assert hvd.broadcast_object({"f": lambda: 7} if rank == 1 else None, 1)["f"]() == 7
    assert hvd.allgather_object("x" * rank) == ["x" * r for r in range(size)]
    unpicklable = threading.Lock() if rank == 0 else None
    for collective in (hvd.broadcast_object, hvd.allgather_object):
        with pytest.raises(TypeError if rank == 0 else hvd.HorovodInternalError, match="pickle"):
            collective(unpicklable)


def join():
    return hvd.join(torch.cuda.current_device() if DEVICE == "cuda" else -1)


@table.case(layouts=[PAIR, UNEVEN])
def test_join_with_uneven_data():
    rank, size = hvd.rank(), hvd.size()
    steps = 3 if rank == 1 else 1
    seen = [hvd.allreduce(tensor([2.0])).item() for _ in range(steps)]
    assert seen == pytest.approx([2, 2 / size, 2 / size][:steps])
    if rank == 1:
        assert hvd.allreduce(tensor([5]), op=hvd.Min).item() == 0
        x = tensor([1.0] * size)
        for call in (hvd.allgather, hvd.alltoall, hvd.reducescatter, lambda x: hvd.broadcast(x, 1)):
            with pytest.raises(hvd.HorovodInternalError, match="join"):
                call(x)
    assert join() == 1
    assert_job_goes_on()
    assert len(set(hvd.allgather_object(join()))) == 1


@table.case(layouts=[UNEVEN, FOUR])
def test_process_sets():
    rank, size = hvd.rank(), hvd.size()
    outer, inner = (
        hvd.add_process_set([size - 1, 0]),
        hvd.add_process_set(hvd.ProcessSet(range(1, size - 1))),
    )
    assert (outer.process_set_id, inner.process_set_id) == (1, 2)
    assert str(outer) == f"ProcessSet(process_set_id=1, ranks=[0, {size - 1}], mpi_comm=None)"
    own, other = (outer, inner) if outer.included() else (inner, outer)
    mine = tensor([rank] * own.size())
    assert own.ranks[own.rank()] == rank
    assert hvd.allreduce(mine, op=hvd.Sum, process_set=own)[0] == sum(own.ranks)
    assert hvd.allgather(mine[:1], process_set=own).tolist() == own.ranks
    assert hvd.alltoall(mine, process_set=own).tolist() == own.ranks
    assert hvd.reducescatter(mine, op=hvd.Sum, process_set=own).tolist() == [sum(own.ranks)]
    assert hvd.broadcast(mine, own.ranks[-1], process_set=own)[0] == own.ranks[-1]
    assert hvd.broadcast_object(rank, own.ranks[-1], process_set=own) == own.ranks[-1]
    if own is outer:
        hvd.barrier(outer)
        with pytest.raises(NotImplementedError):
            hvd.allreduce(mine.float(), op=hvd.Adasum, process_set=own)
    for call in (
        other.rank,
        lambda: hvd.allreduce(mine, process_set=other),
        lambda: hvd.broadcast(mine, other.ranks[0], process_set=own),
        lambda: hvd.add_process_set(outer.ranks),
        lambda: hvd.add_process_set(range(size)),
        lambda: hvd.add_process_set([size]),
    ):
        with pytest.raises(ValueError):
            call()
    assert hvd.remove_process_set(inner) and hvd.remove_process_set(outer)
    assert (outer.process_set_id, outer.size(), outer.rank()) == (None, None, None)
    assert not hvd.remove_process_set(outer) and not hvd.remove_process_set(hvd.global_process_set)
    with pytest.raises(ValueError, match="not registered"):
        hvd.barrier(outer)
    assert hvd.add_process_set(outer).process_set_id == 2
    hvd.remove_process_set(outer)
    assert_job_goes_on()


@table.case(layouts=[FOUR])
def test_topology():
    mine = hvd.local_rank(), hvd.local_size(), hvd.cross_rank(), hvd.cross_size()
    assert hvd.allgather_object(mine) == [(0, 1, 0, 3), (0, 2, 1, 3), (1, 2, 0, 1), (0, 1, 2, 3)]
    assert not hvd.is_homogeneous()
    assert hvd.global_process_set.ranks == [0, 1, 2, 3]


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype, device=DEVICE)


MISMATCHES = {
    "shape": (lambda odd: hvd.allreduce(ones(3 + odd, 7), name="bad"), r"3, 7.*4, 7"),
    "dtype": (
        lambda odd: hvd.allreduce(ones(1, dtype=torch.int32 if odd else torch.float32), name="bad"),
        "float32.*int32",
    ),
    "op": (
        lambda odd: hvd.allreduce(ones(1), name="bad", op=hvd.Max if odd else hvd.Sum),
        "(?i:sum.*max)",
    ),
    "factor": (lambda odd: hvd.allreduce(ones(1), name="bad", prescale_factor=1 + odd / 2), "1.5"),
    "root": (lambda odd: hvd.broadcast(ones(1), int(odd), name="bad"), "root"),
    "columns": (lambda odd: hvd.allgather(ones(2, 8 + odd), name="bad"), "8.*9"),
    "dimensions": (lambda odd: hvd.alltoall(ones(4, *[5] * odd), name="bad"), ", 5"),
    "group": (lambda odd: hvd.grouped_allreduce([ones(1), ones(5 + odd)], name="bad"), "5.*6"),
    "scalar": (lambda odd: hvd.allgather(ones(), name="bad"), ""),
}


@table.case(mismatch=MISMATCHES)
def test_mismatches(mismatch):
    call, details = mismatch
    for _ in range(2):
        with pytest.raises(hvd.HorovodInternalError, match=f"(?s)bad.*{details}"):
            call(hvd.rank() == 1)
        if details:
            for _ in range(4):  # The name is free again, and gets cached.
                call(False)
    assert_job_goes_on()


@table.case
def test_bad_calls():
    size = hvd.size()
    for error, message, call in [
        (ValueError, "1024", lambda: hvd.allreduce(ones(1), name="n" * 1025)),
        (ValueError, "32", lambda: hvd.allreduce(ones(*[1] * 33))),
        (ValueError, "8192", lambda: hvd.grouped_allreduce([ones(1)] * 8193)),
        (ValueError, "NUL", lambda: hvd.allreduce(ones(1), name="a\0b")),
        (TypeError, "string", lambda: hvd.allreduce(ones(1), name=1)),
        (ValueError, "list", lambda: hvd.allreduce([1.0])),
        (ValueError, "list", lambda: hvd.allgather([1.0])),
        (ValueError, "float8", lambda: hvd.allreduce(ones(1).to(torch.float8_e5m2))),
        (ValueError, "meta", lambda: hvd.allreduce(ones(1).to("meta"))),
        (ValueError, "sparse_allreduce_async", lambda: hvd.allreduce_(ones(1).to_sparse())),
        (ValueError, "only one", lambda: hvd.allreduce(ones(1), average=True, op=hvd.Sum)),
        (ValueError, "", lambda: hvd.allreduce(ones(1), op=17)),
        (ValueError, "root", lambda: hvd.broadcast(ones(1), size)),
        (ValueError, "", lambda: hvd.alltoall(ones(size + 1))),
        (ValueError, "splits", lambda: hvd.alltoall(ones(size), [2] * size)),
        (ValueError, "splits", lambda: hvd.alltoall(ones(size), [1] * (size - 1))),
        (ValueError, "splits", lambda: hvd.alltoall(ones(size), [-1] + [1] * (size - 1))),
        (ValueError, "splits", lambda: hvd.alltoall(ones(size), ones(size))),
        (hvd.HorovodInternalError, "Sum", lambda: hvd.reducescatter(ones(size), op=hvd.Max)),
        (hvd.HorovodInternalError, "", lambda: hvd.reducescatter(ones())),
    ]:
        with pytest.raises(error, match=message or None):
            call()
    with pytest.warns(DeprecationWarning) as caught:
        assert hvd.allreduce(ones(1), average=False).item() == size
    assert caught[0].filename == __file__
    assert hvd.allreduce(ones(*[1] * 32), name="é" * 512).item() == 1


@table.case(layouts=[UNEVEN])
def test_adasum_needs_a_power_of_two():
    with pytest.raises(NotImplementedError):
        hvd.allreduce(torch.ones(1), op=hvd.Adasum)
    assert_job_goes_on()


@table.case
def test_a_name_in_flight_is_refused():
    handle = hvd.allreduce_async(ones(1), name="twice") if hvd.rank() == 0 else None
    if handle:
        with pytest.raises(ValueError, match="twice"):
            hvd.allreduce_async(ones(1), name="twice")
    hvd.barrier()
    assert hvd.synchronize(handle or hvd.allreduce_async(ones(1), name="twice")).item() == 1


@table.case(layouts=[PAIR])
def test_the_limit_on_operations_in_flight():
    limit, one = 32768, torch.ones(1)
    full = Path("full")  # A file signals this, since a barrier would pass the limit.
    if hvd.rank() == 1:
        wait_until(full.exists, "rank 0")
    handles = [hvd.allreduce_async(one, name=f"many.{i}") for i in range(limit)]
    if hvd.rank() == 0:
        with pytest.raises(ValueError, match=str(limit)):
            hvd.allreduce_async(one, name="one too many")
        full.touch()
    assert torch.cat([hvd.synchronize(handle) for handle in handles]).sum() == limit


@table.case
def test_running_out_of_memory_gives_the_size():
    rows, limits = torch.ones(1).expand(2**25), resource.getrlimit(resource.RLIMIT_AS)
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**27, limits[1]))
    try:
        with pytest.raises(MemoryError, match=f"too.large.* {2**27 * hvd.size()} bytes"):
            hvd.allgather(rows, name="too large")
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
    assert_job_goes_on()


def test_argument_order():
    def parameters(function):
        return " ".join(inspect.signature(function).parameters)

    factors = "prescale_factor postscale_factor"
    assert parameters(hvd.allreduce) == f"tensor average name compression op {factors} process_set"
    assert (
        parameters(hvd.grouped_allreduce_async_) == f"tensors average name op {factors} process_set"
    )
    assert parameters(hvd.reducescatter) == f"tensor name compression op process_set {factors}"
    assert hvd.mpi_ops.allgather is hvd.allgather
    ops = hvd.mpi_ops.Average, hvd.Sum, hvd.Adasum, hvd.Min, hvd.Max, hvd.Product
    assert ops == (0, 1, 2, 3, 4, 5)
