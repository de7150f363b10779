"""The back end "hvd" of torch.distributed."""

import copy
import os
import re
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch_support import (
    CASE_TIMEOUT,
    DEVICE,
    PAIR,
    UNEVEN,
    assert_equal,
    assert_same_on_all_ranks,
    require_pytorch,
    sample,
    samples,
    start,
    tensor,
)

import horovod.torch as hvd
from harness import CaseTable, run, run_command, wait_until
from horovod.torch.distributed import group as hvd_group


def set_up():
    dist.init_process_group("hvd")
    start()


pytestmark = pytest.mark.gpu
table = CaseTable(PAIR, UNEVEN, setup=set_up, case_timeout=CASE_TIMEOUT)


def blanks(like):
    return [torch.zeros_like(each) for each in like]


@table.case
def test_the_group_is_the_job():
    assert (dist.get_rank(), dist.get_world_size()) == (hvd.rank(), hvd.size())
    assert dist.get_backend() == "hvd" and os.environ["LOCAL_RANK"] == str(hvd.local_rank())
    dist.barrier()


REDUCTIONS = {
    "SUM": lambda x: x.sum(0),
    "AVG": lambda x: x.mean(0),
    "MIN": lambda x: x.amin(0),
    "MAX": lambda x: x.amax(0),
    "PRODUCT": lambda x: x.prod(0),
    "PREMUL_SUM": lambda x: x.sum(0) / 2,
}


@table.case(name=list(REDUCTIONS))
def test_reductions(name):
    rank, size = hvd.rank(), hvd.size()
    op = dist._make_nccl_premul_sum(0.5) if name == "PREMUL_SUM" else getattr(dist.ReduceOp, name)
    everyone = samples((size * 2, 3))
    mine, expected = everyone[rank], REDUCTIONS[name](torch.stack(everyone))
    dist.all_reduce(total := mine.clone(), op)
    torch.testing.assert_close(total, expected)
    dist.reduce(total := mine.clone(), 1, op)
    torch.testing.assert_close(total, expected if rank == 1 else mine)
    dist.reduce_scatter_tensor(share := mine.new_zeros(2, 3), mine, op)
    torch.testing.assert_close(share, expected.chunk(size)[rank])
    for parts in ([2] * size, [size + 1] + [1] * (size - 1)):
        dist.reduce_scatter(share := mine.new_zeros(parts[rank], 3), list(mine.split(parts)), op)
        torch.testing.assert_close(share, expected.split(parts)[rank])


@table.case
def test_bitwise_and_sparse_reductions():
    dist.all_reduce(bits := tensor([1 << hvd.rank()]), dist.ReduceOp.BOR)
    assert bits == 2 ** hvd.size() - 1
    everyone = samples((4, 2))
    dist.all_reduce(sparse := everyone[hvd.rank()].to_sparse(1))
    assert_equal(sparse.to_dense(), sum(everyone))


@table.case
def test_data_movement():
    rank, size = hvd.rank(), hvd.size()
    everyone = samples((size, 3))
    mine, column = everyone[rank], [each[rank] for each in everyone]
    dist.broadcast(copied := mine.clone(), 1)
    assert_equal(copied, everyone[1])
    dist.all_gather(gathered := blanks(everyone), mine)
    assert_equal(gathered, everyone)
    for whole in (mine.new_zeros(size * size, 3), mine.new_zeros(3, size * size).t()):
        dist.all_gather_into_tensor(whole, mine)
        assert_equal(whole, torch.cat(everyone))
    gathered = blanks(everyone) if rank == 1 else None
    dist.gather(mine, gathered, 1)
    assert_equal(gathered, everyone if rank == 1 else None)
    dist.scatter(part := torch.zeros_like(mine), everyone[::-1] if rank == 1 else None, 1)
    assert_equal(part, everyone[::-1][rank])
    dist.all_to_all(received := blanks(column), list(mine))
    assert_equal(received, column)
    dist.all_to_all_single(received := torch.zeros_like(mine), mine)
    assert_equal(received, torch.stack(column))
    source = mine.new_full((size * (size - 1) // 2, 2), rank)
    dist.all_to_all_single(
        received := mine.new_zeros(size * rank, 2), source, [rank] * size, list(range(size))
    )
    assert received[:, 1].tolist() == [sender for sender in range(size) for _ in range(rank)]
    dist.all_gather_object(objects := [None] * size, "x" * rank)
    assert objects == ["x" * r for r in range(size)]


@table.case(rows=[2, 200_000])
@pytest.mark.skipif(DEVICE != "cpu", reason="a GPU refuses such overlaps")
def test_an_output_may_overlap_its_input(rows):
    rank, size = hvd.rank(), hvd.size()
    everyone = samples((size * rows,))
    mine = everyone[rank].clone()
    dist.reduce_scatter_tensor(mine[:rows], mine)
    assert_equal(mine[:rows], sum(everyone).chunk(size)[rank])
    # Each rank sends all to its successor, which is not where its own rows lie.
    mine = everyone[rank].clone()
    sent, received = ([len(mine) * (r == (rank + d) % size) for r in range(size)] for d in (1, -1))
    dist.all_to_all_single(mine[:], mine, received, sent)
    assert_equal(mine, everyone[rank - 1])
    whole = torch.cat([everyone[rank], everyone[rank]])
    dist.all_to_all_single(shifted := whole[1 : size * rows + 1], whole[: size * rows])
    assert_equal(shifted, torch.cat([each.chunk(size)[rank] for each in everyone]))


@table.case
def test_many_calls_in_flight():
    values = [tensor([float(index)]) for index in range(200)]
    works = [dist.all_reduce(value, async_op=True) for value in values]
    assert works[-1].get_future().wait()[0] == 199 * hvd.size()
    assert all(work.wait() for work in works)
    assert torch.cat(values).tolist() == [index * hvd.size() for index in range(200)]
    wait_until(lambda: all(work.is_completed() for work in works), "the calls to complete")


@table.case(barrier=["barrier", "monitored_barrier"])
def test_a_barrier_finishes_the_calls_before_it(barrier):
    everyone = samples((2,))
    dist.all_gather(gathered := blanks(everyone), everyone[hvd.rank()], async_op=True)
    getattr(dist, barrier)()
    assert_equal(gathered, everyone)


@table.case
def test_send_and_receive():
    rank, size = hvd.rank(), hvd.size()
    after, before = (rank + 1) % size, (rank - 1) % size
    received = tensor([[0.0] * 3] * 2).t()
    batch = [
        dist.P2POp(dist.isend, sample(rank, (3, 2)), after),
        dist.P2POp(dist.irecv, received, before),
    ]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    assert_equal(received, sample(before, (3, 2)))
    if rank == 0:
        for work in [dist.isend(tensor([n]), size - 1, tag=tag) for n, tag in enumerate([7, 7, 8])]:
            work.wait()
    elif rank == size - 1:
        for expected, tag in [(2, 8), (0, 7), (1, 7)]:
            assert dist.recv(value := tensor([-1]), 0, tag=tag) == 0
            assert value == expected


@table.case(rows=[3, 40000])
def test_a_receive_from_any_source_says_who_sent(rows):
    rank, size = hvd.rank(), hvd.size()
    group = dist.new_group(list(range(size - 2, size)))
    if rank == size - 1:
        senders = set()
        for _ in range(size - 1):
            senders.add(sender := dist.recv(received := torch.zeros_like(sample(0, (rows,)))))
            assert_equal(received, sample(sender, (rows,)))
        assert senders == set(range(size - 1))
        assert dist.recv(received, group=group) == size - 2
        assert_equal(received, -sample(size - 2, (rows,)))
    else:
        # The same tag in another group must not be taken for the first message.
        work = rank == size - 2 and dist.isend(-sample(rank, (rows,)), size - 1, group=group)
        dist.send(sample(rank, (rows,)), size - 1)
        assert not work or work.wait()


@table.case(layouts=[PAIR])
def test_messages_resolve_lazy_views_and_refuse_a_mismatch():
    values = sample(0, (4,))
    if hvd.rank() == 0:
        dist.send(torch._neg_view(values), 1)
    else:
        dist.recv(received := torch._neg_view(torch.zeros_like(values)), 0)
        assert_equal(received.resolve_neg(), -values)
    call = dist.recv if hvd.rank() else dist.send
    with pytest.raises(hvd.HorovodInternalError, match=r"sent float32\[2\].* float32\[3\]"):
        call(tensor([0.0] * (2 + hvd.rank())), 1 - hvd.rank())


@table.case(large_group=[False, True])
def test_gather_and_scatter_check_their_sizes(large_group):
    rank, size = hvd.rank(), hvd.size()
    parts = [sample(each, (each + 1,)) for each in range(size)]
    dist.gather(parts[rank], gathered := blanks(parts) if rank == 0 else None, 0)
    assert_equal(gathered, parts if rank == 0 else None)
    if rank == 0:
        with pytest.raises(hvd.HorovodInternalError, match=r"sent \[1, 2"):
            dist.gather(parts[0], blanks(parts[::-1]), 0)
    else:
        dist.gather(parts[rank], None, 0)
    parts = samples((2, 3)) if large_group else parts
    with mock.patch.object(hvd_group, "MOST_RANKS_FOR_UNEVEN_SCATTER", 1 if large_group else 512):
        dist.scatter(part := torch.zeros_like(parts[rank]), parts if rank == 1 else None, 1)
    assert_equal(part, parts[rank])


@table.case(layouts=[UNEVEN])
def test_subgroups():
    rank = hvd.rank()
    for ranks in ([0, 2], [1], [0, 2], [1, 2], [0, 1, 2]):
        group = dist.new_group(ranks)
        if rank in ranks:
            dist.all_reduce(total := tensor([rank + 1]), group=group)
            assert total == sum(ranks) + len(ranks)
            dist.broadcast(value := tensor([rank]), ranks[-1], group=group)
            assert value == ranks[-1]
            dist.destroy_process_group(group)


def collective_of(kind, mine, group=None, async_op=False):
    """Starts one. Returns its Work, its output, and the right result if rank r gives r + 1."""
    size, options = hvd.size(), {"group": group, "async_op": async_op}
    everyone = [torch.full_like(mine, rank + 1) for rank in range(size)]
    if kind == "all_reduce":
        return dist.all_reduce(mine, **options), mine, sum(everyone)
    if kind == "broadcast":
        return dist.broadcast(mine, 0, **options), mine, everyone[0]
    expected = {
        "all_gather_into_tensor": torch.cat(everyone),
        "reduce_scatter_tensor": sum(everyone).chunk(size)[0],
        "all_to_all_single": torch.cat([each.chunk(size)[0] for each in everyone]),
    }[kind]
    output = mine.new_zeros(expected.shape)
    return getattr(dist, kind)(output, mine, **options), output, expected


KINDS = [
    *("all_reduce", "broadcast"),
    *("all_gather_into_tensor", "reduce_scatter_tensor", "all_to_all_single"),
]


@table.case(kind=KINDS, rows=[0, 2, 20000])
def test_each_rank_may_block_or_not_with_any_strides(kind, rows):
    for turn in range(4):
        mine = tensor(hvd.rank() + 1.0).repeat(rows * hvd.size(), 3)
        if (turn + hvd.rank()) % 4 == 0:
            mine = mine.t().contiguous().t()
        work, output, expected = collective_of(kind, mine, async_op=(turn + hvd.rank()) % 4 == 1)
        assert work is None or work.wait()
        assert_equal(output, expected)


@table.case(layouts=[PAIR])
def test_blocking_calls_pass_one_that_nobody_has_waited_for():
    work = dist.all_reduce(first := tensor([7.0]), async_op=True)
    assert [total_of(index) for index in range(140)] == list(range(140))
    assert work.wait() and first == 14


SHORT, LONG = timedelta(seconds=0.2), timedelta(minutes=30)
on_cpu_only = pytest.mark.skipif(DEVICE != "cpu", reason="a timeout on a GPU ends the job")


@table.case(kind=KINDS, rows=[2, 20000])
@on_cpu_only
def test_after_a_timeout_the_tensors_are_left_alone(kind, rows):
    group = dist.new_group(timeout=SHORT if hvd.rank() == 0 else LONG)
    mine = tensor(hvd.rank() + 1.0).repeat(rows * hvd.size(), 3)
    if hvd.rank() == 0:
        work, output, _ = collective_of(kind, mine, group, async_op=True)
        for _ in range(2):
            with pytest.raises(dist.DistBackendError, match="Timed out after 0.2 s"):
                work.wait()
        mine.fill_(-1), output.fill_(-1)
    dist.barrier()
    if hvd.rank() > 0:  # Late ranks still get what rank 0 had given.
        _, output, expected = collective_of(kind, mine, group)
        assert_equal(output, expected)
    dist.barrier()
    if hvd.rank() == 0:
        with pytest.raises(dist.DistBackendError, match="earlier timeout"):
            total_of(1, group)
        assert (mine == -1).all() and (output == -1).all()


def poll_to_the_end(work):
    while not work.is_completed():
        time.sleep(0.01)


WAYS_TO_WAIT = {
    "blocking": lambda group: total_of(1, group),
    "future": lambda group: future_of(1, group).wait(),
    "polling": lambda group: poll_to_the_end(
        dist.all_reduce(tensor([1.0]), group=group, async_op=True)
    ),
    "barrier": lambda group: dist.barrier(group),
}


@table.case(layouts=[PAIR], wait=WAYS_TO_WAIT)
@on_cpu_only
def test_every_way_to_wait_has_the_timeout(wait):
    group = dist.new_group()
    if hvd.rank() == 0:
        group.set_timeout(SHORT)
        with pytest.raises(RuntimeError, match="Timed out .* waiting for rank 1"):
            wait(group)
    dist.barrier()
    if hvd.rank() == 1:
        wait(group)
    dist.barrier()


@table.case(layouts=[UNEVEN])
@on_cpu_only
def test_a_timeout_names_the_missing_rank():
    group = dist.new_group(timeout=timedelta(seconds=3))
    if hvd.rank() != 1:
        with pytest.raises(dist.DistBackendError, match="waiting for rank 1 on host"):
            total_of(1, group)
    dist.barrier()
    if hvd.rank() == 1:
        assert total_of(1, group) == 1


@table.case(rows=[2, 20000], sends=[False, True])
@on_cpu_only
def test_a_message_that_times_out_leaves_its_tensor_alone(rows, sends):
    group, last = dist.new_group(timeout=SHORT if hvd.rank() == 0 else LONG), hvd.size() - 1
    values = torch.full((rows,), 7.0 + hvd.rank())
    if hvd.rank() == 0:
        with pytest.raises(dist.DistBackendError, match=f"waiting for rank {last}"):
            (dist.send if sends else dist.recv)(values, last, group)
        values.fill_(-1)
    dist.barrier()
    if hvd.rank() == last and sends:
        dist.recv(values, 0, group)
        assert (values == 7).all()
    elif hvd.rank() == last:
        with pytest.raises(dist.DistBackendError, match="waiting for rank 0"):
            dist.isend(values, 0, group).wait(SHORT)
    dist.barrier()
    assert hvd.rank() > 0 or (values == -1).all()


@table.case(layouts=[PAIR])
def test_a_wait_with_its_own_timeout_leaves_the_call_running():
    value = tensor([1.0])
    if hvd.rank() == 0:
        work = dist.all_reduce(value, async_op=True)
        with pytest.raises(RuntimeError, match="Timed out .* rank 1"):
            work.wait(SHORT)
    hvd.barrier()
    if hvd.rank() == 1:
        work = dist.all_reduce(value, async_op=True)
    assert work.wait() and value == 2


@table.case
def test_a_mismatch_is_an_error():
    with pytest.raises(hvd.HorovodInternalError, match=r"(?s)\[5\].*\[6\]"):
        dist.all_reduce(tensor([0.0] * (5 + (hvd.rank() == 1))))
    work = dist.all_reduce(tensor([0.0] * (5 + (hvd.rank() == 1))), async_op=True)
    with pytest.raises(RuntimeError, match=r"(?s)\[5\].*\[6\]"):
        work.get_future().wait()
    dist.barrier()


@table.case(layouts=[UNEVEN])
def test_parts_of_the_wrong_size_are_an_error_even_if_their_total_fits():
    rank, size = hvd.rank(), hvd.size()
    sizes = [1, 3] + [2] * (size - 2)
    mine, whole = tensor([1.0] * sizes[rank]), tensor([0.0] * 2 * size)
    with pytest.raises(hvd.HorovodInternalError, match=r"(?s), 1\].*, 3\]"):
        dist.all_gather(list(whole.chunk(size)), mine)
    with pytest.raises(hvd.HorovodInternalError, match=r"(?s), 1\].*, 3\]"):
        dist.all_gather_into_tensor(mine.repeat(size), mine)
    if rank < 2:
        with pytest.raises(ValueError, match="does not fit"):
            dist.all_gather_into_tensor(whole, mine)
    with pytest.raises(hvd.HorovodInternalError, match=r"sent \[1, 3"):
        dist.all_to_all_single(whole, mine.repeat(size))
    with pytest.raises(hvd.HorovodInternalError, match=r"sent \[1, 3"):
        dist.all_to_all(list(whole.chunk(size)), [mine] * size)
    dist.all_gather(list(whole.zero_().split(sizes)), mine)
    assert whole.sum() == 2 * size
    dist.barrier()


@table.case(layouts=[PAIR], by_future=[False, True])
def test_a_call_may_finish_outside_the_inference_mode_that_began_it(by_future):
    everyone = samples((3,))
    with torch.inference_mode():
        work = dist.all_gather(gathered := blanks(everyone), everyone[hvd.rank()], async_op=True)
    (work.get_future() if by_future else work).wait()
    assert_equal(gathered, everyone)


def network():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(6, 6), nn.Tanh()) for _ in range(6))).to(DEVICE)


def train(model, part=slice(None), backward=None):
    """Three steps, on this part of the batch's rows."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)
    for step in range(3):
        batch = sample(step, (12, 6))[part]
        optimizer.zero_grad()
        if backward:
            backward(batch)
        else:
            nn.functional.mse_loss(model(batch), batch).backward()
        optimizer.step()
    return model


def own_rows():
    return slice(hvd.rank(), None, hvd.size())


DDP_OPTIONS = {
    "default": {},
    "views": {"gradient_as_bucket_view": True, "bucket_cap_mb": 0.0002},
    "unused": {"find_unused_parameters": True},
    "static": {"static_graph": True},
}


@table.case(options=DDP_OPTIONS)
def test_ddp_equals_one_process(options):
    model = network()
    if hvd.rank() > 0:
        nn.init.zeros_(model[0][0].weight)  # DDP must replace it by rank 0's.
    train(DistributedDataParallel(model, **options), own_rows())
    torch.testing.assert_close(model.state_dict(), train(network()).state_dict())


@table.case(layouts=[PAIR])
def test_under_torch_compile():
    model = network()
    train(torch.compile(DistributedDataParallel(model), backend="eager"), own_rows())
    torch.testing.assert_close(model.state_dict(), train(network()).state_dict())

    @torch.compile(backend="aot_eager")
    def share(x):
        dist.broadcast(x := 2 * x, 1)
        dist.barrier()
        return x + 1

    assert share(tensor([float(hvd.rank())])) == 3

    @torch.compile(backend="eager")
    def with_horovod(x):
        x = hvd.alltoall(hvd.allgather(x + 1))
        return 2 * hvd.broadcast(hvd.reducescatter(x, op=hvd.Sum), 1)

    assert with_horovod(tensor([float(hvd.rank())])) == 6


@table.case(layouts=[PAIR])
def test_ddp_with_a_hook_that_chains_collectives():
    from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power

    model = DistributedDataParallel(network())
    state = power.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=1)
    model.register_comm_hook(state, power.powerSGD_hook)
    weight = train(model, own_rows()).module[0][0].weight.detach()
    assert_equal(hvd.broadcast(weight, 0), weight)
    torch.testing.assert_close(weight, train(network())[0][0].weight, atol=0.1, rtol=0)


@table.case
def test_chained_collectives_over_several_buckets():
    from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power

    def trained(waits):
        def reduce(state, bucket):
            buckets.add(bucket.index())
            time.sleep(0.003 * ((bucket.index() + hvd.rank()) % 3))  # Varies who wins each race.
            future = power.powerSGD_hook(state, bucket)
            if waits:
                future.wait()
            return future

        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(6))).to(DEVICE)
        wrapped, buckets = DistributedDataParallel(model, bucket_cap_mb=0.25), set()
        wrapped.register_comm_hook(power.PowerSGDState(None, start_powerSGD_iter=2), reduce)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(8):
            optimizer.zero_grad()
            wrapped(sample(10 * step + hvd.rank(), (4, 256))).square().mean().backward()
            optimizer.step()
        assert len(buckets) >= 3
        return list(model.parameters())

    overlapped = trained(waits=False)
    assert_same_on_all_ranks(overlapped)
    assert_equal(overlapped, trained(waits=True))


def total_of(value, group=None):
    dist.all_reduce(total := tensor([float(value)]), group=group)
    return total.item() / dist.get_world_size(group)


def future_of(value, group=None):
    return dist.all_reduce(tensor([float(value)]), group=group, async_op=True).get_future()


@table.case(late=[0, 1], source=["then", "collect_all", "nested"])
def test_callbacks_match_whenever_they_run(late, source):
    """The late rank runs each callback as it attaches it. The others run theirs on a thread."""
    futures = []
    for index in range(3):
        time.sleep(0.02 * (hvd.rank() == late))
        future = future_of(0)
        if hvd.rank() == late:
            future.wait()
            future.add_done_callback(lambda _: None)  # As for a log.
        if source == "collect_all":
            future = torch.futures.collect_all([future])

        def chain(_, index=index):
            if source == "nested":
                return future_of(-1).then(lambda _: total_of(index)).wait()
            return total_of(index)

        futures.append(future.then(chain).then(lambda done: total_of(done.value() + 10)))
        mine = dist.all_reduce(value := tensor([100.0]), async_op=True)
        futures.append(mine.get_future().then(lambda _, value=value: value.item() / hvd.size()))
    assert torch.futures.wait_all(futures) == [10, 100, 11, 100, 12, 100]


@table.case(layouts=[UNEVEN])
def test_a_callback_may_use_another_group():
    hosts, leaders = [dist.new_group([0, 1]), dist.new_group([2])], dist.new_group([0, 2])
    for index in range(1 + (hvd.rank() < 2)):  # The hosts' groups make different numbers of calls.
        future = future_of(index, hosts[hvd.rank() // 2])
    if hvd.rank() != 1:
        assert future.then(lambda _: total_of(hvd.rank(), leaders)).wait() == 1
    future.wait()


@table.case(layouts=[PAIR])
def test_messages_from_callbacks():
    def swap(index):
        received, peer = tensor([-1]), 1 - hvd.rank()
        for work in (dist.isend(tensor([index]), peer), dist.irecv(received, peer)):
            work.wait()
        return received.item()

    starts = [torch.futures.Future() for _ in range(2)]
    results = [each.then(lambda done: swap(done.value())) for each in starts]
    with ThreadPoolExecutor(2) as pool:
        for index in (hvd.rank(), 1 - hvd.rank()):
            pool.submit(starts[index].set_result, index)
            time.sleep(0.05)
    assert torch.futures.wait_all(results) == [0, 1]


@table.case
def test_threads_with_a_group_each():
    def work(index):
        time.sleep(0.02 * ((index + hvd.rank()) % 3))
        group = groups[index]
        return {
            future_of(0, group).then(lambda _: total_of(index, group)).wait() for _ in range(20)
        }

    groups = [dist.new_group() for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(work, range(3))) == [{0}, {1}, {2}]


@table.case(layouts=[PAIR])
def test_threads_that_share_a_group_must_take_turns():
    require_pytorch("2.8")  # The first to tell a back end that a call blocks.
    refused = Path("refused")  # A file, since the group is busy.
    if hvd.rank() == 1:
        wait_until(refused.exists, "rank 0")
        assert [total_of(1), total_of(2)] == [1, 2]
        return
    calls = dist.group.WORLD._channel._order.main.recent
    with ThreadPoolExecutor(1) as pool:
        blocked = pool.submit(total_of, 1)
        wait_until(lambda: any(c.blocked_thread and not c.poll() for c in list(calls)), "the call")
        with pytest.raises(ValueError, match="two threads"):
            total_of(2)
        refused.touch()
        assert blocked.result() == 1
    with pytest.warns(UserWarning, match="several threads"):
        assert total_of(2) == 2


@table.case(layouts=[PAIR])
def test_a_thread_is_refused_during_a_blocking_call_of_the_main_thread():
    require_pytorch("2.8")
    group, refused = dist.new_group(), Path("refused beside the main thread")
    if hvd.rank() == 1:
        wait_until(refused.exists, "rank 0")
        assert total_of(1, group) == 1
        return

    def intrude():
        track = group._channel._order.main
        wait_until(lambda: track.calls, "the main thread's call")
        try:
            total_of(2, group)
        finally:
            refused.touch()

    with ThreadPoolExecutor(1) as pool:
        intruder = pool.submit(intrude)
        assert total_of(1, group) == 1
        with pytest.raises(ValueError, match="two threads"):
            intruder.result()


@table.case(layouts=[PAIR])
def test_training_goes_on_during_an_asynchronous_save():
    require_pytorch("2.7")
    from torch.distributed import checkpoint

    saving = checkpoint.async_save({"w": tensor([1.0, 2.0])}, checkpoint_id="during")
    time.sleep(0.5 * hvd.rank())
    assert [total_of(index) for index in range(50)] == list(range(50))
    saving.result()
    checkpoint.load(loaded := {"w": tensor([0.0, 0.0])}, checkpoint_id="during")
    assert loaded["w"].tolist() == [1, 2]


@table.case(layouts=[UNEVEN])
def test_groups_match_though_pytorch_numbers_them_differently():
    require_pytorch("2.16")  # Older ones number them alike.
    if hvd.rank() < 2:
        dist.new_group([0, 1], use_local_synchronization=True)
    groups = [dist.new_group(), dist.new_group()]
    assert len(set(hvd.allgather_object(groups[0].group_name))) == 2
    futures = [future_of(index, group) for index, group in enumerate(groups)]
    assert [future.wait()[0].item() for future in futures] == [0, hvd.size()]
    if hvd.rank() == 2:  # FSDP2 and the checkpoints below rely on PyTorch's own numbers.
        dist.new_group([2], use_local_synchronization=True)


@table.case
def test_fsdp2_equals_one_process():
    require_pytorch("2.7")
    from torch.distributed.fsdp import fully_shard

    model, mesh = network(), dist.device_mesh.init_device_mesh(DEVICE, (hvd.size(),))
    for module in [*model, model]:
        fully_shard(module, mesh=mesh)
    whole = {
        name: shard.full_tensor() for name, shard in train(model, own_rows()).state_dict().items()
    }
    torch.testing.assert_close(whole, dict(train(network()).state_dict()))


@table.case(layouts=[PAIR])
def test_checkpoints_of_fsdp2():
    require_pytorch("2.7")
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint import state_dict
    from torch.distributed.fsdp import fully_shard

    mesh = dist.device_mesh.init_device_mesh(DEVICE, (2,))
    first, second = (fully_shard(network(), mesh=mesh) for _ in range(2))
    trained = {name: value.cpu() for name, value in train(network()).state_dict().items()}
    options = state_dict.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    state_dict.set_model_state_dict(first, {} if hvd.rank() else dict(trained), options=options)
    checkpoint.async_save(first.state_dict(), checkpoint_id="shards").result()
    checkpoint.load(second.state_dict(), checkpoint_id="shards")
    assert_equal([x.full_tensor().cpu() for x in second.parameters()], list(trained.values()))


@table.case(layouts=[PAIR])
def test_tensor_parallelism_equals_one_process():
    require_pytorch("2.7")
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        RowwiseParallel,
        parallelize_module,
    )

    model, mesh = network()[:2], dist.device_mesh.init_device_mesh(DEVICE, (2,))
    expected = train(copy.deepcopy(model)).state_dict()
    parallelize_module(model, mesh, {"0.0": ColwiseParallel(), "1.0": RowwiseParallel()})
    whole = {name: shard.full_tensor() for name, shard in train(model).state_dict().items()}
    torch.testing.assert_close(whole, dict(expected))


@table.case(schedule=["ScheduleGPipe", "Schedule1F1B"])
def test_a_pipeline_equals_one_process(schedule):
    require_pytorch("2.16")  # 2.6 does not average gradients, and 2.9 sends an int64 to a float32.
    from torch.distributed import pipelining

    rank, size = hvd.rank(), hvd.size()
    layers = slice(rank * 6 // size, (rank + 1) * 6 // size)
    part = network()[layers]
    stage = pipelining.PipelineStage(part, rank, size, tensor(0).device)
    steps = getattr(pipelining, schedule)(stage, n_microbatches=4, loss_fn=nn.functional.mse_loss)
    train(
        part,
        backward=lambda batch: steps.step(
            *[batch][: rank == 0], target=batch if rank == size - 1 else None
        ),
    )
    torch.testing.assert_close(part.state_dict(), train(network())[layers].state_dict())


def lose_a_rank_in_ddp():
    set_up()
    model = DistributedDataParallel(network())
    train(model)
    if hvd.rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    with pytest.raises(RuntimeError) as caught:
        train(model)
    return str(caught.value)


def test_ddp_names_a_dead_rank():
    (message,) = run(lose_a_rank_in_ddp, check=False).values
    assert "rank 1" in message


def time_out_on_a_stopped_rank():
    """Rank 1 stops once it has submitted, so the bytes begin to move, and never all arrive."""
    dist.init_process_group("hvd", timeout=timedelta(seconds=60))
    start()
    pids = hvd.allgather_object(os.getpid())
    values = tensor(1.0).repeat(1 << 22)
    if hvd.rank() == 1:
        work = dist.all_reduce(values, async_op=True)
        work.is_completed()
        os.kill(os.getpid(), signal.SIGSTOP)
        return None
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    wait_until(lambda: ") T " in Path(f"/proc/{pids[1]}/stat").read_text(), "rank 1 to stop")
    dist.group.WORLD.set_timeout(SHORT)
    with pytest.raises(dist.DistBackendError) as caught:
        dist.all_reduce(values)
    values.zero_()
    os.kill(pids[1], signal.SIGCONT)
    with pytest.raises(hvd.HorovodInternalError, match="Timed out"):
        hvd.barrier()
    dist.destroy_process_group()
    return str(caught.value), values.any().item()


def test_a_timeout_in_the_middle_of_a_collective_ends_the_job():
    message, was_written = run(time_out_on_a_stopped_rank, check=False).values[0]
    assert "Timed out" in message and not was_written


def test_under_torchrun(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys, torch, torch.distributed as dist, horovod.torch\n"
        "dist.init_process_group('hvd')\n"
        "dist.all_reduce(total := torch.tensor(dist.get_rank() + 1))\n"
        "sys.stdout.write(f'total {total}\\n')\n"
        "dist.destroy_process_group()\n"
    )
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
    ]
    output = run_command([*torchrun, "--nproc-per-node=2", script], env={"HOME": tmp_path}).stdout
    assert re.findall(r"total (\d+)", output) == ["3", "3"]
