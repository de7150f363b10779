"""PowerSGD and DiLoCo."""

import copy
import math

import pytest
import torch
from torch import nn

import horovod.torch as hvd
from harness import CaseTable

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
