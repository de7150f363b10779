"""PowerSGD and DiLoCo."""

import copy
import math
import os
import time
from pathlib import Path

import pytest
import torch
from torch import nn

import horovod.torch as hvd
from harness import CaseTable, run

table = CaseTable("localhost:2,127.0.0.1:1", setup=hvd.init)


def randn(*shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def assert_same_on_all_ranks(tensor):
    assert all(torch.equal(tensor, other) for other in hvd.allgather(tensor.detach()[None]))


def averaged(powersgd, parameter, gradient):
    parameter.grad = gradient.clone()
    powersgd.average_gradients()
    return parameter.grad


@table.case(dtype=[torch.float32, torch.float64, torch.bfloat16])
def test_powersgd_is_exact_up_to_its_rank(dtype):
    weight = nn.Parameter(torch.zeros(64, 8, 2, 2, dtype=dtype))
    powersgd = hvd.PowerSGD([weight], matrix_rank=3, exact_steps=0)
    gradients = [(randn(64, 1, seed=r) * randn(32, seed=9 + r)).view_as(weight) for r in range(3)]
    mine = gradients[hvd.rank()].to(dtype, memory_format=torch.channels_last)
    result = averaged(powersgd, weight, mine)
    tolerance = 0.2 if dtype == torch.bfloat16 else 1e-4
    torch.testing.assert_close(result.float(), sum(gradients) / 3, atol=tolerance, rtol=0)
    assert_same_on_all_ranks(result)
    assert powersgd.bytes_averaged == 3 * (64 + 32) * max(4, dtype.itemsize)


@table.case
def test_powersgd_loses_nothing_over_time():
    weight = nn.Parameter(torch.zeros(40, 30))
    powersgd = hvd.PowerSGD([weight], matrix_rank=2, exact_steps=1)
    gradients = [randn(40, 30, seed=step * 3 + hvd.rank()) for step in range(5)]
    gradients += [torch.zeros(40, 30)] * 60
    total = sum(averaged(powersgd, weight, gradient) for gradient in gradients)
    torch.testing.assert_close(total, hvd.allreduce(sum(gradients)), atol=1e-3, rtol=0)


@table.case(value=[math.inf, math.nan, 0.0])
def test_powersgd_recovers_from(value):
    weight = nn.Parameter(torch.zeros(40, 30))
    powersgd = hvd.PowerSGD([weight], matrix_rank=1, exact_steps=0)
    first = averaged(powersgd, weight, torch.full((40, 30), value if hvd.rank() == 1 else 0.0))
    assert bool(first.isfinite().all()) == (value == 0)
    gradient = torch.ones(40, 30)
    gradient[:5] = 0
    torch.testing.assert_close(averaged(powersgd, weight, gradient), gradient)


@table.case
def test_powersgd_forgets_a_step_in_which_any_gradient_overflowed():
    weight, bias = nn.Parameter(torch.zeros(40, 30)), nn.Parameter(torch.zeros(3))
    powersgd = hvd.PowerSGD([weight, bias], matrix_rank=1, exact_steps=0)
    bias.grad = torch.full((3,), math.inf if hvd.rank() == 1 else 0.0)
    averaged(powersgd, weight, randn(40, 30, seed=0) * 1e6)
    bias.grad = None
    with torch.autocast("cpu"):
        result = averaged(powersgd, weight, torch.ones(40, 30))
    torch.testing.assert_close(result, torch.ones(40, 30))


@table.case
def test_powersgd_takes_no_errors_from_another_rank():
    weight = nn.Parameter(torch.zeros(40, 30))
    powersgd = hvd.PowerSGD([weight], matrix_rank=1, exact_steps=0)
    for _ in range(10):  # The ranks' gradients cancel, and each one's error grows.
        averaged(powersgd, weight, torch.ones(40, 30) + randn(40, 30, seed=0) * (hvd.rank() - 1))
    hvd.elastic.TorchState(powersgd=powersgd).sync()
    torch.testing.assert_close(averaged(powersgd, weight, torch.ones(40, 30)), torch.ones(40, 30))


@table.case
def test_powersgd_averages_small_sparse_and_missing_gradients_exactly():
    bias, rows, frozen = (nn.Parameter(torch.zeros(shape)) for shape in [(3,), (3, 3), (3,)])
    frozen.requires_grad = False
    if hvd.rank() == 0:
        bias.grad, rows.grad = torch.full((3,), 3.0), (3 * torch.eye(3)).to_sparse()
    hvd.PowerSGD([bias, rows, frozen], exact_steps=0).average_gradients()
    assert bias.grad.tolist() == [1, 1, 1] and torch.equal(rows.grad, torch.eye(3))
    assert frozen.grad is None


@table.case(memory=["twins", "same", "expanded", "flat"])
def test_powersgd_spares_memory_that_is_not_the_gradients(memory):
    a, b = (nn.Parameter(torch.zeros(40, 30)) for _ in range(2))
    held = torch.full((2, 40, 30), float(hvd.rank()))
    if memory == "twins":
        (a[None] + b[None]).backward(held[:1])
    elif memory == "flat":
        a.grad, b.grad = held
    else:
        a.grad = b.grad = held[0] if memory == "same" else held[0, 0].expand(40, 30)
    hvd.PowerSGD([a, b], matrix_rank=1, exact_steps=0).average_gradients()
    torch.testing.assert_close([a.grad, b.grad], [torch.ones(40, 30)] * 2)
    torch.testing.assert_close(held, torch.full_like(held, 1 if memory == "flat" else hvd.rank()))


@table.case
def test_powersgd_gives_a_newcomer_the_count_of_steps():
    weight = nn.Parameter(torch.zeros(40, 30))
    powersgd = hvd.PowerSGD([weight], matrix_rank=1, exact_steps=10)
    if hvd.rank() < 2:
        powersgd.load_state_dict({"steps": 20, "rights": {0: torch.ones(30, 1)}})
    result = averaged(powersgd, weight, torch.full((40, 30), float(hvd.rank())))
    torch.testing.assert_close(result, torch.ones(40, 30))
    assert (powersgd.steps, powersgd.bytes_averaged) == (21, 4 * (40 + 30))


@table.case
def test_diloco_takes_nesterov_steps_on_the_mean_move():
    weight = nn.Parameter(torch.zeros(2))
    diloco = hvd.DiLoCo([weight], local_steps=2)
    seen = []
    for _ in range(4):
        weight.data += hvd.rank()
        diloco.step()
        seen.append(weight[0].item())
    first = 0.7 * (2 + 0.9 * 2)
    second = first + 0.7 * (2 + 0.9 * (2 + 0.9 * 2))
    assert seen == pytest.approx([hvd.rank(), first, first + hvd.rank(), second])
    diloco.synchronize()
    assert weight[0].item() == seen[-1] and diloco.bytes_averaged == 16


@table.case
def test_diloco_refuses_replicas_that_start_apart():
    diloco = hvd.DiLoCo([nn.Parameter(randn(3, seed=hvd.rank()))], local_steps=1)
    with pytest.raises(ValueError, match="broadcast_parameters"):
        diloco.step()


@table.case(differs=["weights", "steps"])
def test_diloco_refuses_a_state_that_one_rank_loaded(differs):
    diloco = hvd.DiLoCo([nn.Parameter(torch.ones(3))], local_steps=1)
    fresh = copy.deepcopy(diloco.state_dict())
    diloco.step()
    if hvd.rank() == 0 and differs == "steps":
        diloco.load_state_dict(fresh)
    elif hvd.rank() == 0:
        diloco.load_state_dict(diloco.state_dict() | {"shared": {0: -torch.ones(3)}})
    with pytest.raises(ValueError, match="load its state on every rank"):
        diloco.step()
    with pytest.raises(ValueError, match=r"the state holds \[1\]"):
        diloco.load_state_dict(fresh | {"shared": {1: torch.ones(3)}})


def train_until_a_newcomer_arrives(hosts_file):
    hvd.init()
    weight = nn.Parameter(torch.zeros(3))
    diloco = hvd.DiLoCo([weight], local_steps=5)

    @hvd.elastic.run
    def train(state):
        if hvd.size() == 2:
            with pytest.raises(ValueError, match="TorchState"):
                diloco.step()
            return diloco.steps
        for _ in range(3):
            diloco.step()
        Path(hosts_file + ".new").write_text("127.0.0.1:1\n127.0.0.2:1\n")
        os.replace(hosts_file + ".new", hosts_file)
        while True:
            time.sleep(0.05)
            state.commit()

    return train(hvd.elastic.TorchState())


@pytest.mark.extended
def test_diloco_refuses_an_elastic_newcomer_without_its_state(tmp_path):
    hosts_file = tmp_path / "hosts"
    hosts_file.write_text("127.0.0.1:1\n")
    flags = ["--min-np", "1", "--max-np", "2", "--host-discovery-script", f"cat {hosts_file}"]
    result = run(train_until_a_newcomer_arrives, str(hosts_file), np=1, flags=flags)
    assert sorted(result.values) == [0, 3]


@table.case
def test_states_stored_by_the_first_release_load():
    stored = torch.load(Path(__file__).with_name("first_release_states.pt"))
    model = nn.Linear(8, 8)
    parts = {
        "optimizer": hvd.DistributedOptimizer(torch.optim.Adam(model.parameters())),
        "powersgd": hvd.PowerSGD(model.parameters(), matrix_rank=1, exact_steps=0),
        "diloco": hvd.DiLoCo(model.parameters(), local_steps=2),
    }
    for name, part in (parts | {"model": model}).items():
        part.load_state_dict(stored[name])
    # The run that stored the states took these steps too, on one rank.
    for step in range(3, 6):
        parts["optimizer"].zero_grad()
        model(randn(8, seed=step)).square().sum().backward()
        parts["powersgd"].average_gradients()
        parts["optimizer"].step()
        parts["diloco"].step()
    torch.testing.assert_close(model.state_dict(), stored["model_after_six_steps"])


@table.case(method=["PowerSGD", "DiLoCo"])
def test_a_restored_state_repeats_the_run(method):
    torch.manual_seed(0)
    model = nn.Linear(32, 32)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    helper = getattr(hvd, method)(model.parameters(), 2)
    state = hvd.elastic.TorchState(model, optimizer, helper=helper)

    def train(steps):
        for step in steps:
            optimizer.zero_grad()
            model(randn(8, 32, seed=3 * step + hvd.rank())).square().mean().backward()
            if method == "PowerSGD":
                helper.average_gradients()
            optimizer.step()
            if method == "DiLoCo":
                helper.step()
        return copy.deepcopy(model.weight)

    train(range(13))
    state.save()
    state.restore()
    expected = train(range(13, 18))
    state.restore()
    assert torch.equal(train(range(13, 18)), expected)
    assert_same_on_all_ranks(expected)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda model: hvd.PowerSGD(model.named_parameters()), r"model.parameters\(\)"),
        (lambda model: hvd.PowerSGD(model.parameters(), 0), "matrix_rank .* at least 1, not 0"),
        (lambda model: hvd.DiLoCo(model.parameters(), 2.5), "local_steps .* not 2.5"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(ValueError, match=message):
        make(nn.Linear(1, 1))
