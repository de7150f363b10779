import copy
import os
import random
import signal
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch_support import PAIR, assert_equal, require_pytorch

import horovod.torch as hvd
from harness import CaseTable, run
from horovod.common.elastic import HostUpdateResult, ObjectState, restart
from horovod.common.exceptions import HorovodMismatchError, HostsUpdatedInterrupt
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
        state.restore()
        assert_equal(snapshot(state), committed)
        assert state.losses == [1] and state.model.weight.grad is None


@table.case
def test_sync_takes_rank_zeros_state():
    model, optimizer = model_and_optimizer(hvd.rank())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1 + hvd.rank())
    state = TorchState(model, optimizer, scheduler=scheduler, epoch=5 + hvd.rank())
    state.epoch = 100  # sync() sends the last saved value, not this one.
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
def test_restore_undoes_the_coming_and_going_of_a_module():
    teacher = nn.Linear(1, 1)
    weight = teacher.weight.item()
    state = TorchState(average=None, teacher=teacher)
    state.commit()
    for _ in range(2):
        nn.init.zeros_(teacher.weight)
        state.average, state.teacher = nn.Linear(1, 1), None
        state.restore()
        assert state.average is None and state.teacher is teacher and teacher.weight == weight
    state.average, state.teacher = teacher, None
    state.commit()
    state.restore()
    assert state.average is teacher and state.teacher is None


@table.case
def test_restore_keeps_what_completed_the_state_or_came_with_an_optimizer():
    state = TorchState(optimizer=None, body=None, head=None)
    body = state.body = nn.Linear(1, 1)
    state.restore()
    assert state.body is body
    state.commit()
    head = state.head = nn.Linear(1, 1)
    state.optimizer = torch.optim.SGD([body.weight, head.weight], lr=1)
    state.restore()
    assert state.head is head and state.optimizer.param_groups[0]["params"][1] is head.weight


@table.case(holder=[{}, {"epoch": 3, "best": [1]}], other=[{}, {"epoch": 0, "stale": 1}])
def test_sync_takes_the_holders_attributes(holder, other):
    state = ObjectState(hvd.broadcast_object, hvd.rank, **(other if hvd.rank() else holder), gone=1)
    state.own = hvd.rank()
    if hvd.rank() == 0:
        state.added, state.log = {"loss": torch.ones(1)}, sys.stdout
        del state.gone
        state.save()
    for call in (state.sync, state.restore):
        call()
        public = {k: v for k, v in vars(state).items() if k[0] != "_" and k != "log"}
        assert public == {**holder, "own": hvd.rank(), "added": {"loss": 1}}
        assert hasattr(state, "log") == (hvd.rank() == 0)


class Growing(nn.Module):
    """A model whose state changes form as it trains."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.LazyLinear(2), nn.LazyBatchNorm1d())
        self.frozen = nn.Linear(2, 2).requires_grad_(False)
        self.spare = nn.Linear(2, 2)
        self.register_buffer("queue", torch.zeros(0, 2))
        self.register_buffer("unset", None)
        self.register_buffer("cleared", torch.ones(1))
        self.register_buffer("cache", torch.tensor(hvd.rank()), persistent=False)
        self.register_parameter("gain", None)
        self.late, self.extra = None, None

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, extra):
        self.extra = extra

    def forward(self, x):
        return self.frozen(self.body(x))

    def grow(self):
        self(torch.randn(4, 3))
        self.body.extend([nn.Tanh(), nn.Linear(2, 2)])
        self.queue, self.unset, self.cleared = torch.randn(5, 2), torch.arange(3), None
        self.gain, self.extra = nn.Parameter(torch.randn(2)), torch.randn(7)
        del self.late, self.spare
        self.register_buffer("late", torch.randn(2, dtype=torch.float64))


def assert_same_as_on_rank_zero(value):
    assert_equal(value, hvd.broadcast_object(value))


@table.case(grown=[0, 1])
def test_sync_and_restore_change_the_form_of_a_model(grown):
    torch.manual_seed(hvd.rank())
    model = Growing()
    state = TorchState(model)
    if hvd.rank() == grown:
        model.grow()
    elif grown == 1:
        model(torch.randn(4, 3))
    weight = model.body[0].weight
    state.sync()
    assert_same_as_on_rank_zero(dict(model.state_dict()))
    assert_same_as_on_rank_zero(model.eval()(torch.ones(1, 3)).detach())
    assert ("late" in model.state_dict()) == (grown == 0) and model.cache == hvd.rank()
    assert model.body[0].weight is weight
    if grown == 1:
        committed = copy.deepcopy(dict(model.state_dict()))
        model.late = None
        model.grow()
        state.restore()
        assert_equal(dict(model.state_dict()), committed)
        assert len(model.body) == 2


@table.case
def test_lazy_modules_that_have_not_run_anywhere():
    state = TorchState(Growing())
    with pytest.warns(UserWarning, match="lazy"):
        state.sync()
    state.model(torch.ones(2, 3))
    state.restore()
    assert_same_as_on_rank_zero(state.model.frozen.weight.detach())


@table.case
def test_a_layer_that_only_the_holder_has_pruned():
    torch.manual_seed(hvd.rank())
    model = nn.Sequential(nn.Linear(2, 2))
    state = TorchState(model)
    if hvd.rank() == 0:
        prune.l1_unstructured(model[0], "weight", 2)
    for call in (state.sync, state.restore):
        call()
        assert_same_as_on_rank_zero(model(torch.eye(2)).detach())


@table.case
def test_the_model_handler_serves_a_type_that_is_no_module():
    layer = nn.Linear(2, 2)
    nn.init.constant_(layer.weight, hvd.rank() + 1)
    value = SimpleNamespace(state_dict=layer.state_dict, load_state_dict=layer.load_state_dict)
    handler = handlers.ModelStateHandler(value)
    handler.sync()
    assert layer.weight[0, 0] == 1
    handler.restore()
    assert layer.weight[0, 0] == hvd.rank() + 1


def fine_tuning():
    torch.manual_seed(hvd.rank())
    model = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 2))
    plain = torch.optim.Adam(model[1].parameters(), lr=0.1)
    optimizer = hvd.DistributedOptimizer(plain, model.named_parameters())
    return TorchState(model, optimizer, scheduler=None, average=None), plain


def start_next_generation():
    hvd.barrier()
    restart()


def thaw(state):
    layer = state.model[0].requires_grad_()
    state.optimizer.add_param_group({"params": layer.parameters(), "lr": 0.01})


@table.case(thawed=[0, 1])
def test_sync_takes_the_holders_groups_and_later_objects(thawed):
    state, plain = fine_tuning()
    if hvd.rank() == thawed:
        thaw(state)
        for parameter in state.model.parameters():
            plain.state[parameter] = {
                "step": torch.tensor(3.0),
                **{key: torch.rand_like(parameter) for key in ("exp_avg", "exp_avg_sq")},
            }
        state.scheduler = torch.optim.lr_scheduler.ExponentialLR(state.optimizer, 0.5)
        state.average = copy.deepcopy(state.model)
        state.untracked = nn.Linear(1, 1)
    state.save()
    start_next_generation()
    state.sync()
    for _ in range(2):
        step(state, hvd.rank())
        if state.scheduler:
            state.scheduler.step()
        state.commit()
    assert_same_as_on_rank_zero(snapshot(state))
    rates = [group["lr"] for group in plain.param_groups]
    if thawed == 0:
        assert rates == [0.025, 0.0025] and plain.state[state.model[0].weight]["step"] == 5
        assert_same_as_on_rank_zero([state.average.state_dict(), state.untracked.state_dict()])
    else:
        assert rates == [0.1] and state.scheduler is None and state.average is None


@table.case(change=["append", "replace", "reshape"])
def test_training_goes_on_with_the_holders_new_layers(change):
    state, plain = fine_tuning()
    model = state.model
    if hvd.rank() == 0:
        if change == "append":
            model.append(nn.Linear(2, 3))
            state.optimizer.add_param_group({"params": model[2].parameters()})
        elif change == "replace":
            model[1] = nn.Sequential(nn.Linear(2, 3))
            plain.param_groups[0]["params"] = list(model[1].parameters())
        else:
            model[1].weight.data, model[1].bias.data = torch.randn(3, 2), torch.randn(3)
    start_next_generation()
    state.sync()
    before = model(torch.ones(2)).detach()
    for _ in range(2):
        step(state, hvd.rank())
    assert_same_as_on_rank_zero(snapshot(state))
    assert before.shape == (3,) and (model(torch.ones(2)) != before).all()


@table.case
def test_parameters_outside_the_modules_match_in_order_or_are_refused():
    model, outside = nn.Linear(2, 2), [nn.Parameter(torch.ones(1)) for _ in range(2)]
    optimizer = torch.optim.SGD([outside[0], *model.parameters()], lr=1 + hvd.rank())
    state = TorchState(model, optimizer)
    state.sync()
    assert (
        optimizer.param_groups[0]["lr"] == 1
        and optimizer.param_groups[0]["params"][0] is outside[0]
    )
    if hvd.rank() == 0:
        optimizer.add_param_group({"params": outside[1:]})
    with pytest.raises(ValueError if hvd.rank() else HorovodMismatchError, match="outside"):
        state.sync()


@table.case
def test_restore_drops_a_group_that_came_after_the_commit():
    state, plain = fine_tuning()
    state.sync()
    step(state)
    state.commit()
    committed = snapshot(state)
    for _ in range(2):
        thaw(state)
        step(state, hvd.rank())
        assert_same_as_on_rank_zero(snapshot(state))
        state.restore()
        assert_equal(snapshot(state), committed)
        assert len(plain.param_groups) == 1 and not state.model[0].weight.requires_grad


@table.case
def test_sync_replaces_an_optimizer_of_another_kind_unless_it_is_distributed():
    model = nn.Linear(2, 2)
    state = TorchState(model, torch.optim.Adam(model.parameters()))
    if hvd.rank() == 0:
        state.optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)
        step(state)
    state.sync()
    step(state)
    assert type(state.optimizer) is torch.optim.SGD
    assert_same_as_on_rank_zero(snapshot(state))
    if hvd.rank() == 0:
        state.optimizer = hvd.DistributedOptimizer(torch.optim.Adam(model.parameters()))
    with pytest.raises(ValueError, match="DistributedOptimizer can't be sent"):
        state.sync()


@table.case
def test_sync_gives_samplers_one_order():
    sampler = ElasticSampler(range(10), seed=hvd.rank(), shuffle=hvd.rank() == 0)
    sampler.record_batch(0, 2 - hvd.rank())
    TorchState(sampler=sampler).sync()
    order = list(range(10))
    random.Random(0).shuffle(order)
    assert list(sampler) == order[4:][hvd.rank() :: 2]


@table.case
def test_broadcast_parameters_matches_by_name():
    rank = hvd.rank()
    values = {name: torch.full([2], 10.0 * rank + ord(name)) for name in ("ba" if rank else "ab")}
    hvd.broadcast_parameters(values, 0)
    assert (values["a"][0], values["b"][0]) == (ord("a"), ord("b"))
    with pytest.raises(HorovodMismatchError, match=r"rank 1 lacks \['a'\] .* \['b'\]"):
        hvd.broadcast_parameters({"ab"[rank]: torch.ones(1)}, 0)
    with pytest.raises(ValueError, match="two tensors are named a"):
        hvd.broadcast_parameters([("a", torch.ones(1)), ("a", torch.ones(1))], 0)
    lazy = nn.LazyLinear(2)
    with pytest.raises(ValueError, match="no values on rank 0"):
        hvd.broadcast_parameters(lazy.state_dict(), 0)
    if rank == 0:
        lazy(torch.ones(3))
    hvd.broadcast_parameters(lazy.state_dict(), 0)
    assert_same_as_on_rank_zero(lazy(torch.ones(3)).detach())


@table.case(names=["wrapper", "model", "groups"])
def test_broadcast_optimizer_state_matches_by_name(names):
    require_pytorch("2.6", names == "groups")
    model = nn.ParameterDict({name: torch.zeros(2) for name in "abc"})
    named = list(model.named_parameters())[:: -1 if hvd.rank() else 1]
    given = named if names == "groups" else [parameter for _, parameter in named]
    optimizer = torch.optim.SGD(given, lr=1, momentum=0.9)
    for name in "c" if hvd.rank() else "ba":  # State is made at a parameter's first gradient.
        optimizer.state[model[name]]["momentum_buffer"] = torch.full([2], float(ord(name)))
    if names == "wrapper":
        optimizer = hvd.DistributedOptimizer(optimizer, named)
    hvd.broadcast_optimizer_state(optimizer, 0, model if names == "model" else None)
    found = {n: optimizer.state[p]["momentum_buffer"][0] for n, p in named if p in optimizer.state}
    assert found == {"a": ord("a"), "b": ord("b")}


@table.case(shapes=[[[3], [2]], [[2]]])
def test_all_ranks_refuse_an_optimizer_that_does_not_fit(shapes):
    parameters = [torch.zeros(shape) for shape in (shapes if hvd.rank() else [[2], [3]])]
    with pytest.raises(ValueError if hvd.rank() else HorovodMismatchError, match="the root's"):
        hvd.broadcast_optimizer_state(torch.optim.Adagrad(parameters), 0)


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


@pytest.mark.parametrize(
    ("signal_number", "resumed"),
    [(signal.SIGKILL, 5), pytest.param(signal.SIGTERM, 10, marks=pytest.mark.extended)],
)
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
            if index == 1 and len(state.sizes) == 1:  # A newcomer has to catch up with this.
                state.model.register_buffer("first", batch * 0 + 7)
                state.scheduler = torch.optim.lr_scheduler.ExponentialLR(state.optimizer, 0.9)
            step(state, batch.sum())
            if state.scheduler:
                state.scheduler.step()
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

    values = {"sampler": sampler, "scheduler": None, "seen": [], "sizes": []}
    state = TorchState(*model_and_optimizer(hvd.rank()), **values)
    train(state)
    assert state.model.first.tolist() == [7, 7] and state.scheduler.optimizer is state.optimizer
    return state.sizes, state.seen, state.model.weight.tolist()


@pytest.mark.parametrize(
    ("before", "after"), [pytest.param(3, 2, marks=pytest.mark.extended), (2, 3)]
)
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
