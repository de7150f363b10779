"""PyTorch jobs that go on from a state folder, or with DDP. Each equals one process."""

import os
import signal

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel
from torch_support import DEVICE, TWO_HOSTS, start

import horovod.torch as hvd
from harness import fake_torch_gpu, run, run_command

pytestmark = pytest.mark.gpu

STEPS, BATCH = 8, 6
GPU = pytest.param(fake_torch_gpu.environment, marks=[fake_torch_gpu.needed, pytest.mark.extended])


def share_of(step, rank, size):
    generator = torch.Generator().manual_seed(step)
    return torch.randn(BATCH, 3, 2, 2, generator=generator)[rank::size]


class Net(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        torch.manual_seed(0)
        self.convolution = nn.Conv2d(3, width, 2).to(memory_format=torch.channels_last)
        self.first, self.tied = nn.Linear(width, width), nn.Linear(width, width)
        self.tied.weight = self.first.weight
        self.heads = nn.ModuleList()
        self.register_buffer("mask", torch.full((2,), -torch.inf, dtype=torch.bfloat16))

    def forward(self, batch):
        values = self.tied(self.first(self.convolution(batch.to(self.mask.device)).flatten(1)))
        for head in self.heads:
            values = head(values)
        return values.square().mean()


def grow_and_step(state, rank, size):
    """The model, the optimizer and the state all change their form on the way."""
    if state.step == 2:
        torch.manual_seed(1)
        state.model.heads.append(nn.Linear(4, 2).to(state.model.mask.device))
        state.optimizer.add_param_group({"params": state.model.heads.parameters(), "lr": 0.05})
        state.scheduler = torch.optim.lr_scheduler.StepLR(state.optimizer, 2, 0.5)
    state.optimizer.zero_grad()
    state.model(share_of(state.step, rank, size)).backward()
    state.optimizer.step()
    if state.scheduler:
        state.scheduler.step()
    state.step += 1


def train_to(last, width=4):
    start()
    model = Net(width).to(DEVICE)
    optimizer = hvd.DistributedOptimizer(torch.optim.Adam(model.parameters(), 0.01))
    sampler = hvd.elastic.ElasticSampler(range(100), seed=last)
    state = hvd.elastic.TorchState(model, optimizer, scheduler=None, sampler=sampler, step=0)

    @hvd.elastic.run
    def train(state):
        first = state.step
        while state.step < last:
            grow_and_step(state, hvd.rank(), hvd.size())
            sampler.record_batch(0, BATCH // hvd.size())
            state.commit()
        return first

    first = train(state)
    assert model.tied.weight is model.first.weight
    assert (
        optimizer.state[model.convolution.weight]["exp_avg"].stride()
        == model.convolution.weight.stride()
    )
    return first, (sampler.seed, sampler.processed_num), model.cpu().state_dict()


def alone(steps):
    state = type("State", (), {"model": Net(), "scheduler": None, "step": 0})
    state.optimizer = torch.optim.Adam(state.model.parameters(), 0.01)
    while state.step < steps:
        grow_and_step(state, 0, 1)
    return state


@pytest.mark.parametrize("environment", [dict, GPU], ids=["cpu", "fake-gpu"])
def test_a_job_resumes_at_another_size_and_is_exported(tmp_path, environment):
    options = {
        "flags": ["--state-dir", tmp_path / "state", "--state-interval", 0],
        "env": environment(),
    }
    run(train_to, 5, np=2, **options)
    expected = alone(STEPS)
    for first, sampler, weights in run(train_to, STEPS, np=3, **options).values:
        assert first == 5 and sampler == (5, STEPS * BATCH)
        torch.testing.assert_close(weights, expected.model.state_dict())
    run_command(["hvdctl", "export-state", tmp_path / "state", tmp_path / "last.pt"])
    checkpoint = torch.load(tmp_path / "last.pt", weights_only=True)
    assert checkpoint["step"] == STEPS
    torch.testing.assert_close(checkpoint["model"], expected.model.state_dict())
    torch.testing.assert_close(
        checkpoint["optimizer"]["state"], expected.optimizer.state_dict()["state"]
    )
    refused = run(train_to, STEPS, 5, np=1, check=False, **options).stderr
    assert "model/convolution.weight is float32 [4, 3, 2, 2] there, and float32 [5, 3" in refused


def commit_in_place():
    hvd.init()
    model = Net().to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters())
    state = hvd.elastic.TorchState(model, optimizer)

    def addresses():
        model(share_of(0, 0, 1)).backward()
        optimizer.step()
        with torch.inference_mode(bool(optimizer.state[model.first.bias]["step"] == 1)):
            state.commit()
        moments = state._handlers["optimizer"]._saved["state"].values()
        tensors = [*state._handlers["model"]._saved.values(), *(it["exp_avg"] for it in moments)]
        return [it.data_ptr() for it in tensors], tensors

    (first, _kept), (second, _) = addresses(), addresses()
    return first == second, len(first) - len(set(first))


def test_a_commit_reuses_its_buffers_and_keeps_a_tied_weight_once():
    assert run(commit_in_place, np=1).values == [(True, 1)]


def with_ddp(where):
    hvd.init()
    model = Net().to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)

    def wrap():
        wrapper = DistributedDataParallel(
            model, bucket_cap_mb=1e-5, static_graph=where == "all outside"
        )
        wrapper.register_comm_hook(None, default_hooks.allreduce_hook)
        return wrapper

    if where != "all inside":
        dist.init_process_group("hvd")
    outer = wrap() if where == "all outside" else None

    @hvd.elastic.run
    def train(state):
        if where == "all inside":
            dist.init_process_group("hvd")
        wrapper = outer or wrap()
        while state.step < STEPS:
            optimizer.zero_grad()
            loss = wrapper(share_of(state.step, dist.get_rank(), dist.get_world_size()))
            if state.step == 4 and os.environ["HVD_WORKER_ID"] == "0":
                os.kill(os.getpid(), signal.SIGKILL)
            loss.backward()
            optimizer.step()
            state.step += 1
            state.commit()

    train(hvd.elastic.TorchState(model, optimizer, step=0))
    dist.destroy_process_group()
    return model.cpu().state_dict()


@pytest.mark.parametrize(
    ("where", "flags"),
    [
        ("all outside", ["--max-restarts", 1]),
        ("DDP inside", ["--min-np", 1]),
        ("all inside", ["--max-restarts", 1]),
        pytest.param("all outside", ["--min-np", 1], marks=pytest.mark.extended),
        pytest.param("DDP inside", ["--max-restarts", 1], marks=pytest.mark.extended),
    ],
    ids=str,
)
def test_ddp_survives_the_loss_of_a_rank(where, flags):
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for step in range(STEPS):
        optimizer.zero_grad()
        model(share_of(step, 0, 1)).backward()
        optimizer.step()
    result = run(with_ddp, where, hosts=TWO_HOSTS, flags=flags)
    assert len(result.values) == 1 + ("--max-restarts" in flags)
    assert "starting all ranks again" not in result.stderr
    for weights in result.values:
        torch.testing.assert_close(weights, model.state_dict())


def with_an_old_group_and_a_set():
    pair = hvd.ProcessSet([0, 1])
    hvd.init(process_sets=[pair])
    dist.init_process_group("hvd")
    group, weight = dist.new_group(), torch.zeros((), requires_grad=True)
    wrapper = DistributedDataParallel(nn.Linear(1, 1), process_group=group)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], 1), op=hvd.Sum, process_set=pair)

    @hvd.elastic.run
    def train(state):
        if os.environ["HVD_WORKER_ID"] == "0":
            os.kill(os.getpid(), signal.SIGKILL)
        hvd.barrier()
        with pytest.raises(ValueError, match="before the job's last reset|not initialized"):
            dist.all_reduce(torch.ones(1), group=group)
        with pytest.raises(ValueError, match="before the job's last reset|not initialized"):
            wrapper(torch.ones(1))
        optimizer.zero_grad()
        weight.backward()
        optimizer.step()

    train(hvd.elastic.TorchState())
    return weight.item()


def test_after_a_reset_an_old_group_refuses_and_a_set_has_its_new_members():
    assert run(with_an_old_group_and_a_set, np=3, flags=["--min-np", 2]).values == [-2, -2]
