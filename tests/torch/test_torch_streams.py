"""Which of PyTorch's streams wait for what, as the fake NVIDIA driver records it.

A gate holds a stream back, so a thread that waited for the GPU inside one would hang its case.
"""

import contextlib
import functools
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel
from torch_support import PAIR, TWO_HOSTS, assert_equal, assert_job_goes_on, samples, start

import horovod.torch as hvd
from harness import CaseTable, fake_nvidia, fake_torch_gpu, wait_until
from horovod.common.constants import ALLREDUCE
from horovod.common.runtime import runtime
from horovod.torch.distributed.work import Work
from horovod.torch.streams import note_use


def set_up():
    dist.init_process_group("hvd")
    start()
    assert_job_goes_on()  # The first collective checks the route, and waits for the GPU.


extended = functools.partial(fake_torch_gpu.layout, extended=True)
table = CaseTable(
    fake_torch_gpu.layout("one-host", PAIR),
    extended("two-hosts", TWO_HOSTS, HVD_GPU_ROUTE="peer", HVD_FAKE_GPU="mps"),
    extended("pinned", TWO_HOSTS, HVD_GPU_ROUTE="peer-pinned"),
    setup=set_up,
    case_timeout=30,
)
ONE_RANK = extended("forced", "localhost:1", HVD_GPU_ROUTE="peer-pinned", HVD_FORCE_EXCHANGE=1)
# PyTorch hands out the streams of a priority in turn. Neither futures nor hvd use this one.
new_stream = functools.partial(torch.cuda.Stream, priority=-2)
STREAMS = {"null": torch.cuda.default_stream, "side": new_stream}
# The caching allocator gives a tensor of this many floats a block of its own.
OWN_BLOCK = (1 << 18,)


@functools.cache
def driver():
    return fake_nvidia.Driver(torch.cuda.current_device())


def mark(stream=None):
    driver().make_current()  # Hooks run on autograd's thread.
    return driver().mark((stream or torch.cuda.current_stream()).cuda_stream)


def follows(earlier, stream=None):
    """Whether work that is queued on the stream now would come after the mark."""
    return driver().is_ordered(earlier, mark(stream))


def gate(stream=None):
    return driver().gate((stream or torch.cuda.current_stream()).cuda_stream)


@contextlib.contextmanager
def computing_on(stream):
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        yield
    torch.cuda.synchronize()


class Chain(nn.Module):
    """Backward reaches the weights from the last to the first. Its gradients are small integers."""

    def __init__(self, *sizes):
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(size, device="cuda") for size in sizes)

    def term(self, index, factor):
        return self.weights[index] * (factor * (index + 1))

    def forward(self, factor, before_gradient=lambda index: None):
        total = 0
        for index in range(len(self.weights)):
            scaled = self.term(index, factor)
            scaled.register_hook(lambda _, index=index: before_gradient(index))
            total = total + scaled.sum()
        return total

    def assert_moved_by(self, steps):
        """With the factor 2 * rank + 1, whose average is the number of ranks."""
        for index, weight in enumerate(self.weights):
            assert_equal(weight, torch.full_like(weight, -steps * hvd.size() * (index + 1)))


def own_factor():
    return 2 * hvd.rank() + 1


def distributed_sgd(model, **options):
    one_each = [[weight] for weight in model.parameters()]
    sgd = torch.optim.SGD(model.parameters(), lr=1)
    return hvd.DistributedOptimizer(sgd, model.named_parameters(), groups=one_each, **options)


@contextlib.contextmanager
def collected_futures():
    futures, get_future = [], Work.get_future

    def collect(work):
        futures.append(get_future(work))
        return futures[-1]

    with mock.patch.object(Work, "get_future", collect):
        yield futures


@table.case(
    stream=STREAMS,
    hook={"built-in": None, "fp16": default_hooks.fp16_compress_hook},
)
def test_ddp_computes_while_its_buckets_travel(stream, hook):
    with computing_on(stream()), collected_futures() as futures:
        model = Chain(300, 300, 300, 300)
        ddp = DistributedDataParallel(model, bucket_cap_mb=1000 / 2**20)
        if hook:
            ddp.register_comm_hook(None, hook)
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        for _ in range(2):  # DDP waits for the GPU as it makes its buckets for the second pass.
            ddp(own_factor()).backward()
        torch.cuda.synchronize()
        optimizer.zero_grad()
        futures.clear()
        before, buckets, stalls = [], [], []

        def before_gradient(_):
            wait_until(lambda: all(future.done() for future in futures), "the buckets so far")
            buckets.extend([driver().last_launch()] * bool(futures))
            stalls.extend(map(follows, buckets))
            before.append(mark())

        with gate():
            ddp(own_factor(), before_gradient).backward()
            assert len(futures) == 4 and stalls == [False] * 6
            buckets.append(driver().last_launch())
            assert list(map(driver().is_ordered, before, buckets)) == [True] * 4
            assert all(map(follows, buckets))
            optimizer.step()
        model.assert_moved_by(1)


@table.case(layouts=[*table.layouts, ONE_RANK], stream=STREAMS)
def test_the_optimizer_computes_while_its_buckets_travel(stream):
    with computing_on(stream()):
        model = Chain(1, 1, 6 << 20)  # The last is large enough to go without a wait.
        optimizer = distributed_sgd(model)
        launches, marks = driver().counter("launches"), []

        def before_gradient(index):
            if index == 2:
                marks.append(mark())
            if index == 0:
                wait_until(lambda: driver().counter("launches") > launches, "the first bucket")
                marks.append(driver().last_launch())

        with gate():
            model(own_factor(), before_gradient).backward()
            before_bucket, bucket = marks
            assert driver().is_ordered(before_bucket, bucket) and not follows(bucket)
        optimizer.step()
        assert follows(driver().last_launch())
        model.assert_moved_by(1)


def one_pass(model, optimizer):
    model(own_factor()).backward()
    optimizer.step()


def accumulating(model, optimizer):
    optimizer.backward_passes_per_step = 2
    model(own_factor() - 1).backward()
    model(1).backward()
    optimizer.step()


def in_two_rounds(model, optimizer):
    model.term(0, own_factor()).sum().backward()
    model.term(1, own_factor()).sum().backward()
    optimizer.step()


def with_clipping(model, optimizer):
    model(own_factor()).backward()
    optimizer.synchronize()
    nn.utils.clip_grad_value_(model.parameters(), 100)
    with optimizer.skip_synchronize():
        optimizer.step()


@table.case(
    train=[one_pass, accumulating, in_two_rounds, with_clipping],
    compression={"plain": hvd.Compression.none, "fp16": hvd.Compression.fp16},
)
def test_the_training_thread_runs_ahead_of_the_gpu(train, compression):
    model = Chain(5, 7)
    optimizer = distributed_sgd(model, compression=compression)
    with gate():
        for _ in range(2):
            optimizer.zero_grad()
            train(model, optimizer)
    model.assert_moved_by(2)


@table.case
def test_the_check_of_changed_gradients_waits_once_and_only_in_step():
    model = Chain(5, 7, 9)
    optimizer = distributed_sgd(model)
    with gate():
        model(own_factor()).backward()
        nn.utils.clip_grad_value_(model.parameters(), 100)
    waits = driver().counter("host_waits")
    optimizer.step()
    assert driver().counter("host_waits") == waits + 1
    model.assert_moved_by(1)


@table.case
def test_the_first_step_shows_reduced_gradients_although_hooks_run_on_another_thread():
    model = Chain(5, 7)
    optimizer = distributed_sgd(model)
    model.term(hvd.rank(), 2).sum().backward()
    assert [weight.grad.unique().item() for weight in model.weights] == [1, 2]
    optimizer.step()


@table.case(ranks={"all": (0, 1), "one": (1,)})
def test_channels_last_gradients_take_the_wide_path_after_the_first_step(ranks):
    shapes = [(4 + len(ranks), 4, 4, 4), (8, 4, 2, 2, 2), (8,)]
    weights = [torch.zeros(shape, device="cuda") for shape in shapes]
    if hvd.rank() in ranks:
        weights[:2] = [w.movedim(1, -1).contiguous().movedim(-1, 1) for w in weights[:2]]
    model = nn.ParameterList(weights)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=1))
    gradients = [samples(shape) for shape in shapes]

    def has_scalar_moves():
        before = driver().counter("scalar_bytes")
        optimizer.zero_grad()
        sum((w * g[hvd.rank()]).sum() for w, g in zip(model, gradients, strict=True)).backward()
        optimizer.step()
        torch.cuda.synchronize()
        return driver().counter("scalar_bytes") > before

    if hvd.rank() == 1:  # Rank 0 misses this step's agreement, which must not outlast the join.
        has_scalar_moves()
    hvd.join(torch.cuda.current_device())
    torch._foreach_zero_([weight.data for weight in model])
    wanted = hvd.rank() in ranks
    assert [has_scalar_moves(), has_scalar_moves()] == [wanted, not wanted]
    assert_equal([weight.data for weight in model], [-sum(each) for each in gradients])


@table.case(late=STREAMS)
def test_a_bucket_waits_for_each_stream_that_made_a_gradient(late):
    weights = [nn.Parameter(torch.zeros(5, device="cuda")) for _ in range(3)]
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(weights, lr=1), groups=[weights[1:]])
    streams, marks, losses = [new_stream(), new_stream(), late()], [], []
    torch.cuda.synchronize()
    for weight, stream in zip(weights, streams, strict=True):
        with torch.cuda.stream(stream):
            losses.append((weight * own_factor()).sum())
    weights[2].register_hook(lambda _: marks.append(mark()))
    sent_at = []  # The first weight's hook sends the bucket of the other two.
    weights[0].register_post_accumulate_grad_hook(lambda _: sent_at.append(mark()))
    with torch.cuda.stream(new_stream()):
        torch.autograd.backward(losses)
        optimizer.step()
    torch.cuda.synchronize()
    assert driver().is_ordered(*marks, *sent_at)
    assert torch.cat(weights).unique().tolist() == [-hvd.size()]


def start_all_reduce(mine, everyone):
    return dist.all_reduce(mine, async_op=True), [mine], [sum(everyone)]


def start_all_gather(mine, everyone):
    """Its outputs are filled by copies that follow the collective."""
    outputs = [torch.empty_like(mine) for _ in range(hvd.size())]
    return dist.all_gather(outputs, mine, async_op=True), outputs, everyone


def start_transfer(mine, everyone):
    call = dist.irecv if hvd.rank() else dist.isend
    return call(mine, 1 - hvd.rank()), [mine], everyone[:1]


WAITS = {"wait": lambda work: work.wait(), "future": lambda work: work.get_future().wait()}


@table.case(begin=[start_all_reduce, start_all_gather, start_transfer], wait=WAITS)
def test_each_stream_that_waits_gets_the_results_and_no_other_waits(begin, wait):
    producer, consumers = new_stream(), [new_stream(), torch.cuda.default_stream()]
    everyone, seen = samples((100,)), []
    with computing_on(producer):
        mine = torch.zeros_like(everyone[0])
        with gate():
            work, outputs, expected = begin(mine.copy_(everyone[hvd.rank()]), everyone)
            for consumer in consumers:
                with torch.cuda.stream(consumer):
                    wait(work)
                    assert follows(driver().last_launch())
                    seen.append([output.clone() for output in outputs])
            assert not follows(driver().last_launch(), producer)
    assert_equal(seen, [expected] * 2)


@table.case
def test_a_barrier_orders_each_stream_after_the_earlier_collectives():
    future = dist.all_reduce(torch.ones(5, device="cuda"), async_op=True).get_future()
    wait_until(future.done, "the future")
    launch = driver().last_launch()
    dist.all_reduce(torch.ones(1))  # The group now forgets the finished call.
    assert not follows(launch)
    barrier = dist.barrier(async_op=True)
    for stream in (new_stream(), torch.cuda.default_stream()):
        with torch.cuda.stream(stream):
            barrier.wait()
            assert follows(launch)


@table.case
def test_neither_polling_nor_many_calls_hold_up_the_stream():
    values = torch.ones(70, 4, device="cuda")
    with gate():
        first = dist.all_reduce(values[0], async_op=True)
        wait_until(first.pending.poll, "the first call")
        launch = driver().last_launch()
        works = [dist.all_reduce(row, async_op=True) for row in values[1:]]
        assert not first.is_completed() and not follows(launch)
    wait_until(lambda: all(work.is_completed() for work in works), "the GPU")
    assert not follows(launch)
    assert values.unique().tolist() == [hvd.size()]


def on_another_stream(work):
    with torch.cuda.stream(new_stream()):
        work.wait()


ENDINGS = {
    "future": (lambda work: wait_until(work.get_future().done, "the future"), False),
    "other-stream": (on_another_stream, False),
    "same-stream": (lambda work: work.wait(), True),
}


@table.case(ending=ENDINGS)
def test_the_allocator_reuses_tensors_only_behind_their_collective(ending):
    end, is_behind = ending
    with computing_on(new_stream()), gate():
        tensors = [torch.ones(OWN_BLOCK, device="cuda") for _ in range(1 + hvd.size())]
        addresses, alive = {t.data_ptr() for t in tensors}, list(map(weakref.ref, tensors))
        end(dist.all_gather(tensors[1:], tensors[0], async_op=True))
        del tensors
        wait_until(lambda: not any(each() is not None for each in alive), "the tensors' end")
        fresh = [torch.empty(OWN_BLOCK, device="cuda") for _ in addresses]
        assert addresses & {t.data_ptr() for t in fresh} == (addresses if is_behind else set())


@table.case
def test_the_allocator_does_not_reuse_a_result_that_another_stream_has_yet_to_read():
    producer, consumer = new_stream(), new_stream()
    with computing_on(producer), gate(consumer):
        handle = hvd.allreduce_async(values := torch.ones(OWN_BLOCK, device="cuda"), op=hvd.Sum)
        with torch.cuda.stream(consumer):
            seen = hvd.synchronize(handle).clone()
        litter = [torch.full_like(values, torch.nan) for _ in range(8)]
        producer.synchronize()
    assert seen.unique().tolist() == [hvd.size()] and litter[-1].isnan().all()


@table.case(view={"conjugated": torch.conj, "negated": lambda values: values.conj().imag})
def test_the_allocator_does_not_reuse_the_memory_behind_a_lazy_view(view):
    reader = new_stream()
    with computing_on(new_stream()), gate(reader):
        values = torch.ones(OWN_BLOCK, dtype=torch.cfloat, device="cuda")
        address = values.data_ptr()
        note_use(view(values), reader)
        del values
        blocks = [block for segment in torch.cuda.memory_snapshot() for block in segment["blocks"]]
        assert [it["state"] for it in blocks if it["address"] == address] == ["active_pending_free"]


@table.case
def test_the_allocator_does_not_reuse_the_tensor_of_a_dropped_send():
    with computing_on(new_stream()), gate():
        alive = weakref.ref(values := torch.ones(OWN_BLOCK, device="cuda"))
        address = values.data_ptr()
        work = (dist.irecv if hvd.rank() else dist.isend)(values, 1 - hvd.rank())
        wait_until(work.pending.poll, "the send")
        del work, values
        hvd.barrier()  # A submission lets go of the dropped operations that have finished.
        assert alive() is None and torch.empty(OWN_BLOCK, device="cuda").data_ptr() != address


@table.case(
    case={"fp16": (hvd.Compression.fp16, torch.half), "plain": (hvd.Compression.none, torch.float)}
)
def test_what_a_side_stream_sent_is_not_reused_before_step_reads_it(case):
    compression, dtype = case
    model, side = Chain(1, *OWN_BLOCK), new_stream()
    optimizer = distributed_sgd(model, compression=compression)
    with computing_on(side):
        for index in range(2):  # The second pass makes an increment, which step() adds.
            model.term(index, own_factor()).sum().backward()
    with gate():
        optimizer.step()
        with torch.cuda.stream(side):
            litter = [
                torch.full(OWN_BLOCK, torch.nan, dtype=dtype, device="cuda") for _ in range(8)
            ]
        side.synchronize()
    model.assert_moved_by(1)
    assert litter[-1].isnan().all()


@table.case
def test_our_threads_create_no_context_on_another_gpu():
    dist.all_reduce(torch.ones(5, device="cuda"), async_op=True).get_future().wait()
    model = Chain(5, 7, 9)
    optimizer = distributed_sgd(model)
    model.term(2, own_factor()).sum().backward()
    # The ranks' second passes reach different buckets. Rank 0 reads the result, so a thread of
    # rank 1 must send zeros for rank 0's bucket.
    model.term(hvd.rank(), 4).sum().backward()
    if hvd.rank() == 0:
        assert model.weights[0].grad.unique().item() == 2
    hvd.barrier()
    optimizer.step()
    model.assert_moved_by(1)
    assert driver().counter("peak_contexts") == 1


@contextlib.contextmanager
def refused_in_a_graph():
    refused = pytest.raises(NotImplementedError, match="CUDA graph")
    with computing_on(stream := new_stream()), driver().capture(stream.cuda_stream), refused:
        yield
    assert_job_goes_on()


@table.case(call={"hvd": hvd.allreduce_, "dist": dist.all_reduce})
def test_a_collective_is_not_captured(call):
    values = torch.ones(5, device="cuda")
    with refused_in_a_graph():
        call(values)


@table.case
def test_a_wait_is_not_captured():
    work = dist.all_reduce(values := torch.ones(5, device="cuda"), async_op=True)
    with refused_in_a_graph():
        work.wait()
    work.wait()
    assert values.unique().item() == hvd.size()


@table.case
def test_backward_is_not_captured():
    model = Chain(5, 7)
    optimizer = distributed_sgd(model)
    with refused_in_a_graph():
        model(own_factor()).backward()
    optimizer.zero_grad()
    one_pass(model, optimizer)
    model.assert_moved_by(1)


@table.case(synchronized=[False, True])
def test_a_step_is_not_captured(synchronized):
    model = Chain(5, 7)
    optimizer = distributed_sgd(model)
    model(own_factor()).backward()
    if synchronized:  # This step would submit nothing, and its replays would not wait.
        optimizer.synchronize()
    with optimizer.skip_synchronize() if synchronized else contextlib.nullcontext():
        with refused_in_a_graph():
            optimizer.step()
        optimizer.step()
    model.assert_moved_by(1)


@table.case
def test_diloco_is_not_captured():
    diloco = hvd.DiLoCo(Chain(5).parameters(), local_steps=10)
    with refused_in_a_graph():
        diloco.step()


@table.case
def test_a_capture_does_not_free_the_tensor_of_a_dropped_collective():
    with computing_on(new_stream()):
        alive = weakref.ref(values := torch.ones(5, device="cuda"))
        op = runtime.session.submit(ALLREDUCE, values, values, "dropped", 0)
        wait_until(op.poll, "the collective")
        del op, values
        with driver().capture(torch.cuda.current_stream().cuda_stream):
            hvd.barrier()
            assert alive() is not None
        hvd.barrier()
        assert alive() is None and follows(driver().last_launch())
