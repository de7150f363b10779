"""Derivatives of collectives and of SyncBatchNorm, against one process on the whole batch."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_support import CASE_TIMEOUT, DEVICE, UNEVEN, assert_job_goes_on, start

import horovod.torch as hvd
from harness import CaseTable
from horovod.common.exceptions import HorovodMismatchError

pytestmark = pytest.mark.gpu
table = CaseTable(UNEVEN, setup=start, case_timeout=CASE_TIMEOUT)
SIZE = 3


def noise(seed, *shape):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float64).to(DEVICE)


def splits(rank):
    return [(rank + peer) % 3 for peer in range(SIZE)]


def exchanged(xs):
    return [torch.cat([x[:3].split(splits(s))[r] for s, x in enumerate(xs)]) for r in range(SIZE)]


# The collective; all ranks' results from all ranks' inputs; each rank's rows; and the factor by
# which Horovod's gradient exceeds that of the sum of the ranks' losses.
LINEAR = {
    "sum": (
        lambda x: hvd.allreduce(x, op=hvd.Sum, prescale_factor=0.5),
        lambda xs: [sum(xs) / 2] * SIZE,
        [2, 2, 2],
        1,
    ),
    "average": (
        lambda x: sum(hvd.grouped_allreduce([x, x * x], name="pair")),
        lambda xs: [sum(x + x * x for x in xs) / SIZE] * SIZE,
        [2, 2, 2],
        1,
    ),
    "allgather": (hvd.allgather, lambda xs: [torch.cat(xs)] * SIZE, [2, 0, 3], 1 / SIZE),
    "grouped_allgather": (
        lambda x: torch.cat(hvd.grouped_allgather([x, x[:1] * 2], name="pair")),
        lambda xs: [torch.cat([*xs, *(x[:1] * 2 for x in xs)])] * SIZE,
        [2, 0, 3],
        1 / SIZE,
    ),
    "broadcast": (lambda x: hvd.broadcast(x, 1), lambda xs: [xs[1]] * SIZE, [2, 2, 2], 1 / SIZE),
    "alltoall": (lambda x: hvd.alltoall(x, splits(hvd.rank()))[0], exchanged, [3, 5, 4], 1),
    "reducescatter": (
        hvd.reducescatter,
        lambda xs: (sum(xs) / SIZE).tensor_split(SIZE),
        [2] * 3,
        SIZE,
    ),
    "grouped_reducescatter": (
        lambda x: sum(hvd.grouped_reducescatter([x, x.flip(0)], op=hvd.Sum, postscale_factor=0.5)),
        lambda xs: (sum(x + x.flip(0) for x in xs) / 2).tensor_split(SIZE),
        [4, 4, 4],
        SIZE,
    ),
}


class ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.factor, None


def derivatives(losses, inputs):
    """The gradients of `losses`, then of a function of those gradients, and so on."""
    found = []
    for _ in range(3):
        gradients = torch.autograd.grad(losses, inputs, create_graph=True, materialize_grads=True)
        found.append(gradients)
        losses = sum(gradient.sin().sum() for gradient in gradients)
    return found


@table.case(kind=LINEAR)
def test_three_orders_of_derivatives(kind):
    collective, reference, rows, factor = kind
    rank = hvd.rank()
    xs = [noise(r, rows[r], 2).requires_grad_() for r in range(SIZE)]
    ws = [noise(10 + r, 2).requires_grad_() for r in range(SIZE)]
    ys = reference([ScaleGradient.apply(x, factor) for x in xs])
    expected = derivatives(sum((y * w).sin().sum() for y, w in zip(ys, ws, strict=True)), xs + ws)
    actual = derivatives((collective(xs[rank]) * ws[rank]).sin().sum(), [xs[rank], ws[rank]])
    torch.testing.assert_close(actual, [order[rank::SIZE] for order in expected])


@table.case(op=[hvd.Min, hvd.Max, hvd.Product])
def test_other_reductions_refuse_a_second_derivative(op):
    x = noise(hvd.rank(), 2).requires_grad_()
    (first,) = torch.autograd.grad(hvd.allreduce(x, op=op).square().sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        first.sum().backward()


@table.case(name=[None, "twice"], collective=[hvd.allreduce, hvd.allgather, hvd.alltoall])
def test_backward_passes_in_different_orders_are_refused(name, collective):
    losses = [collective(noise(i, SIZE).requires_grad_(), name=name).sum() for i in range(2)]
    with pytest.raises(HorovodMismatchError, match="gradients of different"):
        losses[hvd.rank() % 2].backward()
    assert_job_goes_on()


@table.case(logged=["before", "after"])
def test_a_logged_value_may_need_a_gradient_on_one_rank_only(logged):
    def log():
        return hvd.allreduce(noise(0, 1).requires_grad_(hvd.rank() == 0))

    kept = []
    for _ in range(2):
        x = noise(0, 1).requires_grad_()
        kept += [log()] if logged == "before" else []
        y = hvd.allreduce(x)
        kept += [log()] if logged == "after" else []
        (y * (hvd.rank() + 1)).backward()
        assert x.grad == 2


PENALTIES = {
    "last": lambda norm: [nn.Linear(4, 3), nn.Tanh(), norm(3)],
    "inner": lambda norm: [nn.Linear(4, 3), norm(3), nn.Tanh(), norm(3, affine=False)],
    "first": lambda norm: [norm(4), nn.Linear(4, 3)],
}


@table.case(layers=PENALTIES, bounds=[(0, 3, 6, 9), (0, 1, 1, 9)], orders=[1, 2])
def test_a_gradient_penalty_through_sync_batch_norm(layers, bounds, orders):
    def gradients(norm, rows):
        torch.manual_seed(0)
        model = nn.Sequential(*layers(norm)).to(DEVICE, torch.float64)
        for parameter in model.parameters():
            nn.init.normal_(parameter)
        x = (noise(0, 9, 4) + 2)[rows].requires_grad_()
        loss = term = (model(x) * noise(1, 9, 3)[rows]).sum()
        for _ in range(orders):
            term = torch.autograd.grad(term, x, create_graph=True)[0].square().sum()
            loss = loss + term
        loss.backward()
        return x.grad, [parameter.grad for parameter in model.parameters()]

    rows = slice(*bounds[hvd.rank() : hvd.rank() + 2])
    for_x, for_parameters = gradients(hvd.SyncBatchNorm, rows)
    expected_x, expected = gradients(ComposedBatchNorm if orders > 1 else nn.BatchNorm1d, slice(9))
    torch.testing.assert_close(for_x, expected_x[rows])
    torch.testing.assert_close(hvd.grouped_allreduce(for_parameters, op=hvd.Sum), expected)


class ComposedBatchNorm(nn.BatchNorm1d):
    """PyTorch's own batch norm treats its statistics as constants in a third derivative."""

    def forward(self, x):
        normalized = (x - x.mean(0)) * (x.var(0, correction=0) + self.eps).rsqrt()
        return normalized * self.weight + self.bias if self.affine else normalized


@table.case(dtype=[torch.float32, torch.bfloat16])
def test_a_gradient_penalty_on_images(dtype):
    def gradient(norm, rows, dtype):
        x = noise(0, 6, 3, 2, 2).to(torch.bfloat16).to(dtype)[rows].requires_grad_()
        y = norm(3).to(DEVICE)(x).float() * noise(1, 6, 3, 2, 2)[rows]
        torch.autograd.grad(y.sum(), x, create_graph=True)[0].square().sum().backward()
        return x.grad.float()

    rows, tolerance = slice(hvd.rank(), None, SIZE), 1e-4 if dtype == torch.float32 else 0.1
    expected = gradient(nn.BatchNorm2d, slice(None), torch.float32)[rows]
    actual = gradient(hvd.SyncBatchNorm, rows, dtype)
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


class Branches(nn.Module):
    def __init__(self, names="ab", channels=(3, 3)):
        super().__init__()
        self.norms = nn.ModuleDict(dict(zip(names, map(hvd.SyncBatchNorm, channels), strict=True)))
        self.to(DEVICE, torch.float64)

    def forward(self, order, rows=slice(None)):
        norms = [self.norms[name] for name in order]
        return [norm(noise(0, 6, norm.num_features)[rows].requires_grad_()) for norm in norms]


def assert_layers_are_refused(call):
    with pytest.raises(HorovodMismatchError, match="same SyncBatchNorm layers"):
        call()
    assert_job_goes_on()


@table.case(channels=[(3, 3), (3, 5)], warm=[False, True])
def test_layers_in_different_orders_are_refused(channels, warm):
    model = Branches(channels=channels)
    if warm:
        model("ab")
    before = copy.deepcopy(model.state_dict())
    assert_layers_are_refused(lambda: model("ba" if hvd.rank() == 1 else "ab"))
    torch.testing.assert_close(model.state_dict(), before)
    model("ab")


@table.case
def test_a_layer_that_one_rank_skips_is_refused():
    model = Branches()
    assert_layers_are_refused(lambda: model("a" if hvd.rank() else "ab")[-1].sum().backward())


@table.case
def test_layers_without_a_model_and_copies_of_a_model_are_told_apart():
    bare = [hvd.SyncBatchNorm(3).to(DEVICE, torch.float64) for _ in range(2)]
    assert_layers_are_refused(lambda: bare[hvd.rank() % 2](noise(0, 2, 3)))
    twins = [model := Branches(), copy.deepcopy(model)]
    assert_layers_are_refused(lambda: twins[hvd.rank() % 2]("a"))


@table.case
def test_backward_of_different_passes_through_a_layer_is_refused():
    outputs = Branches()("aa")
    assert_layers_are_refused(outputs[hvd.rank() % 2].sum().backward)


@table.case(difference=["order of making", "more layers", "wrapper"])
def test_ranks_may_make_their_models_differently(difference):
    odd = hvd.rank() == 0
    if odd and difference == "more layers":
        Branches()
    model = Branches("ba" if odd and difference == "order of making" else "ab")
    if odd and difference == "wrapper":
        model = torch.nn.Sequential(model)
    for _ in range(2):
        for output in model("ab"):
            torch.testing.assert_close(output, ComposedBatchNorm(3, affine=False)(noise(0, 6, 3)))
    if not odd and difference == "more layers":
        Branches()  # So that the cases below find equal counts.


@table.case(reentrant=[False, True])
def test_sync_batch_norm_under_activation_checkpoints(reentrant):
    def gradient(norm, rows):
        block = nn.Sequential(norm(3), nn.Tanh(), norm(3)).to(DEVICE, torch.float64)
        x = noise(0, 7, 3)[rows].requires_grad_()
        y = checkpoint(
            block, checkpoint(block, x, use_reentrant=reentrant), use_reentrant=reentrant
        )
        (y * noise(1, 7, 3)[rows]).sum().backward()
        return x.grad

    rows = slice(hvd.rank(), None, SIZE)
    expected = gradient(nn.BatchNorm1d, slice(None))[rows]
    torch.testing.assert_close(gradient(hvd.SyncBatchNorm, rows), expected)


@table.case
def test_sync_batch_norm_while_a_rank_has_joined():
    model = Branches()
    for _ in range(1 + (hvd.rank() != 1)):
        sum(model("ab")).square().sum().backward()
    hvd.join(torch.cuda.current_device() if DEVICE == "cuda" else -1)
    sum(model("ab")).square().sum().backward()
    assert model.norms["a"].num_batches_tracked == 2 + (hvd.rank() != 1)
