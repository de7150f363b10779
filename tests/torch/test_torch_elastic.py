import copy
import os
import random
import signal
import time
from pathlib import Path

import pytest
import torch
from torch import nn
from torch_support import PAIR, assert_equal

import horovod.torch as hvd
from harness import CaseTable, run
from horovod.common.elastic import HostUpdateResult, ObjectState
from horovod.common.exceptions import HostsUpdatedInterrupt
from horovod.torch.elastic import ElasticSampler, TorchState
from horovod.torch.elastic import state as handlers

table = CaseTable(PAIR, setup=hvd.init)


def model_and_optimizer(seed):
    torch.manual_seed(seed)
    model = nn.Linear(2, 2)
    return model, hvd.DistributedOptimizer(torch.optim.Adam(model.parameters(), lr=0.1))


def step(state, value=1.0):
    state.optimizer.zero_grad()
    state.model(torch.full([2], float(value))).square().sum().backward()
    state.optimizer.step()


def snapshot(state):
    return copy.deepcopy([state.model.state_dict(), state.optimizer.state_dict()["state"]])


@table.case
def test_commits_are_copies():
    state = TorchState(*model_and_optimizer(0), losses=[])
    step(state)
    state.losses.append(torch.ones([], requires_grad=True) * 1)
    state.commit()
    committed = snapshot(state)
    for _ in range(2):
        step(state)
        state.losses.append(2)
        state.model(torch.ones(2)).sum().backward()  # A failure leaves reductions in flight.
        hvd.barrier()
        state.restore()
        assert_equal(snapshot(state), committed)
        assert state.losses == [1] and state.model.weight.grad is None


@table.case
def test_sync_takes_rank_zeros_state():
    model, optimizer = model_and_optimizer(hvd.rank())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1 + hvd.rank())
    state = TorchState(model, optimizer, scheduler=scheduler, epoch=5 + hvd.rank())
    state.epoch = 100  # Not saved, so not sent.
    for call in (state.sync, state.restore):
        call()
        assert_equal(model.state_dict(), model_and_optimizer(0)[0].state_dict())
        assert state.epoch == 5 and state.scheduler is scheduler and scheduler.step_size == 1


@table.case
def test_assignment_saves_and_handlers_can_be_added():
    class Counter:
        count = 0

    class CounterHandler(handlers.StateHandler):
        def save(self):
            self.saved = self.value.count

        def restore(self):
            self.value.count = self.saved

    registry = handlers.get_handler_registry()
    handlers.set_handler_registry([*registry, (Counter, CounterHandler)])
    state = TorchState(counter=Counter())
    handlers.set_handler_registry(registry)
    state.commit()
    state.model, counter = nn.Linear(1, 1), state.counter
    weight, counter.count = state.model.weight.item(), 7
    nn.init.zeros_(state.model.weight)
    state.restore()
    assert state.model.weight == weight and state.counter is counter and counter.count == 0


@table.case
def test_all_ranks_are_interrupted_together():
    state = ObjectState(hvd.broadcast_object, hvd.rank)
    for update in (HostUpdateResult.added, HostUpdateResult.removed):
        if hvd.rank() == 1:
            state.on_hosts_updated(time.time(), update)
        with pytest.raises(HostsUpdatedInterrupt) as caught:
            state.commit()
        assert caught.value.skip_sync == (update == HostUpdateResult.removed)
        state.commit()


@table.case
def test_run_restores_resets_and_retries():
    state, events = TorchState(n=0), []
    state.register_reset_callbacks([lambda: events.append("reset")])

    @hvd.elastic.run
    def train(state, last):
        events.append(state.n)
        state.n += 1
        if len(events) == 1:
            raise hvd.HorovodInternalError("as if a rank had died")
        if state.n < last:
            state.on_hosts_updated(0, HostUpdateResult.added)
            state.check_host_updates()
        return state.n

    assert train(state, last=2) == 2
    assert events == [0, "reset", 0, "reset", 1]
    with pytest.raises(hvd.HorovodInternalError, match="mismatched"):
        hvd.elastic.run(lambda state: hvd.allreduce(torch.ones(1 + hvd.rank())))(state)


@table.case
def test_the_sampler():
    rank = hvd.rank()
    sampler = ElasticSampler(range(7), seed=3)
    sampler.set_epoch(2)
    order = list(range(7))
    random.Random(5).shuffle(order)
    assert list(sampler) == (order + order[:1])[rank::2] and len(sampler) == 4
    for processed, expected in ((2, (order[2:] + order[2:3])[rank::2]), (6, order[6:]), (8, [])):
        sampler.load_state_dict({"epoch": 2, "processed_num": processed})
        assert list(sampler) == expected and len(sampler) == len(expected)
    sampler.set_epoch(3)
    sampler.record_batch(0, 2)
    assert sampler.state_dict() == {"epoch": 3, "processed_num": 4}


def count_to_twenty(signal_number):
    hvd.init()
    starts, pid = [], os.getpid()

    @hvd.elastic.run
    def train(state):
        starts.append((state.n, hvd.size()))
        while state.n < 20:
            if state.n == 7 and os.environ["HOROVOD_HOSTNAME"] == "localhost":
                os.kill(pid, signal_number)
            step(state, hvd.rank())
            state.n += 1
            if state.n % 5 == 0:
                state.commit()

    state = TorchState(*model_and_optimizer(hvd.rank()), n=0)
    train(state)
    assert os.environ["HOROVOD_RANK"] == str(hvd.rank())
    return starts, state.model.weight.tolist(), state.optimizer.state[state.model.weight]["step"]


@pytest.mark.parametrize(("signal_number", "resumed"), [(signal.SIGKILL, 5), (signal.SIGTERM, 10)])
def test_rank_zero_is_lost(signal_number, resumed):
    first, second = run(
        count_to_twenty, signal_number, hosts="localhost:1,127.0.0.1:2", flags=["--min-np", "2"]
    ).values
    assert first == second
    assert first[0] == [(0, 3), (resumed, 2)] and first[2] == 20


def one_epoch_with_a_resize(hosts_file, new_hosts):
    hvd.init()
    sampler = ElasticSampler(range(48), shuffle=False)

    @hvd.elastic.run
    def train(state):
        state.sizes.append(hvd.size())
        for index, batch in enumerate(torch.utils.data.DataLoader(range(48), 2, sampler=sampler)):
            step(state, batch.sum())
            state.seen += hvd.allgather(batch).tolist()
            sampler.record_batch(index, 2)
            state.commit()
            if index == 2 and len(state.sizes) == 1:
                if hvd.rank() == 0:
                    Path(hosts_file + ".new").write_text(new_hosts)
                    os.replace(hosts_file + ".new", hosts_file)
                while True:
                    time.sleep(0.05)
                    state.commit()

    state = TorchState(*model_and_optimizer(hvd.rank()), sampler=sampler, seen=[], sizes=[])
    train(state)
    return state.sizes, state.seen, state.model.weight.tolist()


@pytest.mark.parametrize(("before", "after"), [(3, 2), (2, 3)])
def test_no_sample_is_skipped_or_repeated(tmp_path, before, after):
    def hosts(count):
        return "".join(f"127.0.0.{number + 1}:1\n" for number in range(count))

    hosts_file = tmp_path / "hosts"
    hosts_file.write_text(hosts(before))
    flags = ["--min-np", "2", "--host-discovery-script", f"cat {hosts_file}"]
    values = run(
        one_epoch_with_a_resize, str(hosts_file), hosts(after), np=before, flags=flags
    ).values
    assert len(values) == after and all(value == values[0] for value in values)
    sizes, seen, _ = values[0]
    assert sizes == [before, after]
    assert set(seen) == set(range(48)) and len(seen) - 48 < after
