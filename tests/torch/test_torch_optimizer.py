"""DistributedOptimizer's edges: gradients' memory, accesses to `.grad`, names and attributes."""

import copy
import functools
import gc
import pickle
import time
import warnings
import weakref

import numpy
import pytest
import torch
from optimizer_programs import names_submitted
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_support import (
    CASE_TIMEOUT,
    DEVICE,
    PAIR,
    assert_equal,
    assert_job_goes_on,
    pytorch_from,
    require_pytorch,
    start,
    tensor,
)

import horovod.torch as hvd
from harness import CaseTable, run

pytestmark = pytest.mark.gpu
table = CaseTable(PAIR, setup=start, case_timeout=CASE_TIMEOUT)
# What the reduction makes of a gradient of k, which is 1 on rank 0 and 2 on rank 1.
OPS = {"Average": (hvd.Average, 1.5), "Sum": (hvd.Sum, 3)}
GROUPS = {"together": None, "apart": []}


def k():
    return hvd.rank() + 1.0


def zeros(count, shape=(4,), **options):
    weights = [nn.Parameter(torch.zeros(shape, device=DEVICE)) for _ in range(count)]
    return *weights, hvd.DistributedOptimizer(torch.optim.SGD(weights, lr=1), **options)


def assert_all(actual, value):
    assert_equal(actual.detach(), torch.full_like(actual, value))


def let_reductions_finish(_):
    """As a hook, it stands for a slow layer."""
    time.sleep(0.05)
    hvd.barrier()


# A gradient's memory.


@table.case(table_first=[False, True], compression=[hvd.Compression.none, hvd.Compression.fp16])
def test_a_view_of_a_buffer_that_backward_still_reads(table_first, compression):
    w, positions, bias, scale, optimizer = zeros(4, groups=[], compression=compression)
    hidden = (w * k())[None]
    hidden.register_hook(let_reductions_finish)
    # The gradient of `bias` comes between that of `positions` and the slow layer.
    out = (hidden + bias * 1) + positions[None]
    ((out if table_first else out + scale * 1) * k()).sum().backward()
    optimizer.step()
    assert_all(w.grad, 2.5)
    assert_all(positions.grad, 1.5)


@table.case(op=OPS, groups=GROUPS)
def test_two_gradients_in_one_buffer(op, groups):
    a, b, optimizer = zeros(2, op=op[0], groups=groups)
    for step in (1, 2):
        optimizer.zero_grad(set_to_none=False)
        ((a[None] + b[None]) * k()).sum().backward()
        optimizer.step()
        assert_all(torch.cat([a, b]), -step * op[1])


@table.case(holder=["caller", "hook", "numpy"])
def test_memory_that_the_program_holds_is_left_alone(holder):
    if holder == "numpy" and DEVICE != "cpu":
        pytest.skip("NumPy has no GPU memory")
    w, optimizer = zeros(1)
    held = torch.zeros(1, 4, device=DEVICE).add_(k())
    array = numpy.full(4, k(), numpy.float32)

    class FromNumpy(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, _: torch.from_numpy(array))

    for _ in range(2):
        kept = []
        w.grad = None
        if holder == "caller":
            w[None].backward(held)
        elif holder == "numpy":
            FromNumpy.apply(w).sum().backward()
        else:
            with w.register_hook(lambda gradient, kept=kept: kept.append(gradient.detach())):
                (w * k()).sum().backward()
        optimizer.step()
        assert_all(w.grad, 1.5)
        for each in (held, torch.from_numpy(array), *kept):
            assert_all(each, k())


@table.case
def test_a_later_hook_changes_the_gradient_before_its_reduction():
    w, optimizer = zeros(1)

    def double_on_rank_one(parameter):
        let_reductions_finish(None)
        parameter.grad.mul_(k())

    w.register_post_accumulate_grad_hook(double_on_rank_one)
    (w * k()).sum().backward()
    optimizer.step()
    assert_all(w, -2.5)


ASSIGNED = {
    "same": lambda values: (values[:4],) * 2,
    "same_without_base": lambda values: (values[:4].clone(),) * 2,
    "overlapping": lambda values: (values[:4], values[2:6]),
    "expanded": lambda values: (values[:1].expand(4), values[1:2].clone().expand(4).detach()),
    "negated": lambda values: (torch.complex(values, -values).conj().imag[:4], values[:4]),
}


@table.case(make=ASSIGNED, ranks=[(0,), (0, 1)], optimizers=[1, 2])
def test_assigned_gradients_that_overlap(make, ranks, optimizers):
    a, b = (nn.Parameter(torch.zeros(4, device=DEVICE)) for _ in range(2))
    lists = [[a, b]] if optimizers == 1 else [[a], [b]]
    wrapped = [hvd.DistributedOptimizer(torch.optim.SGD(p, lr=1), op=hvd.Sum) for p in lists]
    values = torch.full((8,), k(), device=DEVICE)
    a.grad, b.grad = make(values) if hvd.rank() in ranks else (values[:4] * 1, values[:4] * 1)
    for optimizer in wrapped:
        optimizer.step()
    assert_all(torch.cat([a, b]), -3)


@table.case
def test_a_gradient_that_is_its_parameter():
    w, optimizer = zeros(1, op=hvd.Sum)
    w.grad = w.detach().fill_(1)
    optimizer.step()
    assert_all(w, -1)


@table.case(views=["rows", "columns", "detached", "from_a_hook"], groups=GROUPS)
def test_a_flat_buffer_gets_the_result(views, groups):
    *weights, optimizer = zeros(3, op=hvd.Sum, groups=groups)
    flat = torch.zeros(12, device=DEVICE)
    parts = flat.view(4, 3).unbind(1) if views == "columns" else flat.chunk(3)
    for weight, part in zip(weights, parts, strict=True):
        if views == "from_a_hook":
            weight.register_post_accumulate_grad_hook(
                lambda p, part=part: setattr(p, "grad", part.copy_(p.grad))
            )
        else:
            weight.grad = part.detach() if views == "detached" else part
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PyTorch finds columns slow.
        for step in (1, 2):
            flat.zero_()
            sum(weight.sum() * k() for weight in weights).backward()
            optimizer.step()
            assert_all(flat, 3)
            assert_all(torch.cat(weights), -3 * step)


@table.case(op=OPS)
def test_a_penalty_on_the_gradient(op):
    w, optimizer = zeros(1, op=op[0])
    w.data += 1
    with pytest.warns(UserWarning, match="create_graph"):
        torch.set_warn_always(True)
        (k() * w.square() / 2).sum().backward(create_graph=True)
    torch.set_warn_always(False)
    (w.grad.square().sum() / 2).backward()
    optimizer.step()
    assert_all(w, 1 - op[1] - op[1] ** 2)


@table.case(sparse_as_dense=[False, True])
def test_sparse_values_that_backward_still_reads(sparse_as_dense):
    w, rows, optimizer = zeros(2, (2, 2), groups=[], sparse_as_dense=sparse_as_dense)
    for _ in range(2):
        optimizer.zero_grad()
        hidden = w * k()
        hidden.register_hook(let_reductions_finish)
        looked_up = nn.functional.embedding(tensor([0, 1]), rows, sparse=True)
        ((hidden + looked_up) * k()).sum().backward()
        optimizer.step()
        assert_all(w.grad, 2.5)
        assert rows.grad.is_sparse
        assert_all(rows.grad.to_dense(), 1.5)


@table.case
def test_gradients_with_memory_of_their_own_are_not_copied():
    require_pytorch("2.4")
    model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 4)).to(DEVICE)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=0), groups=[])
    addresses = {}
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(
            lambda p: addresses.update({p: p.grad.data_ptr()})
        )
    for set_to_none in (True, True, False):
        optimizer.zero_grad(set_to_none)
        model(torch.rand(2, 4, device=DEVICE)).square().sum().backward()
        optimizer.step()
        assert addresses == {p: p.grad.data_ptr() for p in model.parameters()}


# Accesses to `.grad`.


@table.case(op=OPS, groups=GROUPS, readers=[(), (0,), (0, 1)])
def test_a_look_between_two_passes(op, groups, readers):
    a, b, optimizer = zeros(2, (), op=op[0], groups=groups)
    (a * k()).backward()
    if hvd.rank() in readers:
        assert (a.grad, b.grad) == (op[1], 0)
    assert_job_goes_on()  # The look has not waited for the other rank's step.
    (b * k()).backward()
    optimizer.step()
    assert (a, b) == (-op[1], -op[1])


@table.case(op=OPS)
def test_a_look_allows_another_pass_and_counts_each_once(op):
    w, optimizer = zeros(1, (), op=op[0])
    for passes in (1, 2, 3):
        (w * k()).backward()
        assert w.grad == passes * op[1]
        assert torch.autograd.grad(w * 7, w) == (7,) and w.grad == passes * op[1]
    optimizer.step()
    assert w == -3 * op[1]


@table.case(op=OPS)
def test_clipping_after_every_pass(op):
    w, optimizer = zeros(1, (), op=op[0], backward_passes_per_step=4)
    for _ in range(2):
        (w * k()).backward()
        nn.utils.clip_grad_value_([w], 1.25 * op[1])
    (w * k()).backward()
    optimizer.step()
    assert w == -2.25 * op[1]


@table.case(op=OPS)
def test_one_rank_takes_the_norm_by_clipping_to_infinity(op):
    a, b, optimizer = zeros(2, (), op=op[0])
    (a * k()).backward()
    if hvd.rank() == 0:
        nn.utils.clip_grad_norm_([a, b], torch.inf)
    (b * k()).backward()
    optimizer.step()
    assert (a, b) == (-op[1], -op[1])


@table.case
def test_more_passes_than_rounds_may_be_in_flight():
    *weights, optimizer = zeros(70, (), op=hvd.Sum, groups=[])
    for weight in weights[:: 1 if hvd.rank() else -1]:
        (weight * k()).backward()
    optimizer.step()
    assert_all(torch.stack(weights), -3)


@table.case(op=OPS)
def test_sparse_gradients_in_two_passes(op):
    rows, other, optimizer = zeros(2, (2, 2), op=op[0])
    for step in (1, 2):
        optimizer.zero_grad()
        looked_up = nn.functional.embedding(tensor([0, 1]), rows, sparse=True)
        for part in [looked_up, other][:: 1 if hvd.rank() else -1]:
            (part * k()).sum().backward()
            assert hvd.rank() == 1 or rows.grad.is_sparse
        optimizer.step()
        assert rows.grad.is_sparse and not other.grad.is_sparse
        assert_all(torch.cat([rows, other]), -op[1] * step)


@table.case(op=OPS)
def test_a_read_while_the_other_rank_is_in_a_blocking_collective(op):
    first, *own, optimizer = zeros(3, groups=[], op=op[0])
    (first * k()).sum().backward()
    (own[hvd.rank()] * 3).sum().backward()
    if hvd.rank() == 0:
        assert_all(own[0].grad, op[1])
    hvd.barrier()
    optimizer.step()
    assert_all(torch.cat([first, *own]), -op[1])


@table.case
def test_a_rank_that_was_joined_during_the_first_step_takes_the_next():
    a, optimizer = zeros(1, (7, 11))
    if hvd.rank() == 0:
        a.sum().backward()
        optimizer.step()
    hvd.join(torch.cuda.current_device() if DEVICE == "cuda" else -1)
    optimizer.zero_grad()
    (a * k()).sum().backward()
    optimizer.step()
    assert_all(a.grad, 1.5)


@table.case
def test_two_passes_beside_a_joined_rank():
    a, b, optimizer = zeros(2, ())
    if hvd.rank() == 0:
        a.backward()
        a.grad *= 2
        b.backward()
        optimizer.step()
        assert (a, b) == (-1, -0.5)
    hvd.join(torch.cuda.current_device() if DEVICE == "cuda" else -1)


@table.case
def test_max_refuses_a_gradient_in_parts():
    a, b, optimizer = zeros(2, (), op=hvd.Max)
    for weight in (a, b):
        (weight * k()).backward()
    optimizer.step()
    assert (a, b) == (-2, -2)
    optimizer.zero_grad()
    for weight in (a, b) if hvd.rank() else (b, a):
        (weight * k()).backward()
    with pytest.raises(NotImplementedError, match="only Average and Sum"):
        optimizer.step()
    assert_job_goes_on()


WRITES = {
    "scale": lambda w: w.grad.mul_(2),
    "negate_data": lambda w: w.grad.data.neg_(),
    "one_element": lambda w: w.grad[0].zero_(),
    "drop": lambda w: setattr(w, "grad", None),
}


@table.case(write=WRITES, peer_reads=[False, True], then=["step", "pass", "clip"])
def test_a_write_on_one_rank_is_an_error(write, peer_reads, then):
    a, b, optimizer = zeros(2)
    (a * k()).sum().backward()
    if hvd.rank() == 0:
        write(a)
    elif peer_reads:
        assert_all(a.grad, 1.5)
    if then == "pass":
        b.sum().backward()
    finish = (
        functools.partial(nn.utils.clip_grad_value_, b, 9) if then == "clip" else optimizer.step
    )
    if hvd.rank() == 0 or peer_reads:
        with pytest.raises(AssertionError, match=r"noname\.0\.0.*replicas would differ"):
            finish()
        assert_all(a, 0)
    else:
        finish()


@table.case(peer_reads=[False, True])
def test_a_peers_look_does_not_hide_a_small_write(peer_reads):
    w, optimizer = zeros(1)
    w.sum().backward()
    if hvd.rank() == 0:
        w.grad *= 1.0001
        with pytest.raises(AssertionError, match="another rank did not"):
            optimizer.step()
    else:
        assert not peer_reads or w.grad.sum() == 4
        optimizer.step()


@table.case(dtype=[torch.float32, torch.bfloat16, torch.complex64], write=WRITES)
def test_a_write_to_a_large_gradient_is_found(dtype, write):
    w = nn.Parameter(torch.zeros(40, 50, 60, dtype=dtype, device=DEVICE))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([w], lr=1))
    w.backward(torch.ones_like(w))
    nn.utils.clip_grad_norm_([w], 10)
    if hvd.rank() == 0:
        write(w)
    with pytest.raises(AssertionError, match="replicas would differ"):
        optimizer.step()


@table.case
def test_clipping_to_different_limits_is_an_error():
    w, optimizer = zeros(1)
    w.sum().backward()
    nn.utils.clip_grad_norm_([w], k() / 2)
    with pytest.raises(AssertionError, match="in different ways"):
        optimizer.step()


@table.case
def test_ranks_may_round_their_clipping_differently():
    w, optimizer = zeros(1)
    w.sum().backward()
    nn.utils.clip_grad_norm_([w], 1 + 1e-6 * hvd.rank())
    optimizer.step()
    torch.testing.assert_close(w.detach(), torch.full_like(w, -0.5))


@table.case(changes=[False, True])
def test_one_rank_synchronizes_while_the_other_steps(changes):
    w, optimizer = zeros(1, op=hvd.Sum)
    (w * k()).sum().backward()
    if hvd.rank() == 0:
        optimizer.synchronize()
    if hvd.rank() == 0 and changes:
        w.grad /= 2
        with pytest.raises(AssertionError, match="another rank did not"):
            optimizer.step()
    else:
        optimizer.step()
        assert_all(w, -3)


@table.case(op=OPS, through=["optimizer", "model"])
def test_a_step_that_all_ranks_drop_after_a_look(op, through):
    w, optimizer = zeros(1, op=op[0])
    (w * torch.nan).sum().backward()
    assert w.grad.isnan().all()
    (optimizer if through == "optimizer" else nn.ParameterList([w])).zero_grad(set_to_none=False)
    if hvd.rank() == 0:
        optimizer.load_state_dict(optimizer.state_dict())
    (w * k()).sum().backward()
    optimizer.step()
    assert_all(w, -op[1])


@table.case(op=OPS, loaders=[[0], [0, 1]])
def test_loading_a_state_after_backward_keeps_the_gradients(op, loaders):
    w, optimizer = zeros(1, op=op[0])
    time.sleep(0.1 * hvd.rank())  # Rank 0 loads while its reduction still waits for rank 1.
    (w * k()).sum().backward()
    if hvd.rank() in loaders:
        optimizer.load_state_dict(optimizer.state_dict())
    assert_all(w.grad, op[1])
    optimizer.step()
    assert_all(w, -op[1])


@table.case
def test_a_pass_that_raises_on_one_rank():
    a, b, optimizer = zeros(2, ())
    hidden = a * k()
    if hvd.rank() == 0:
        hidden.register_hook(lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            (hidden + b * k()).backward()
        assert b.grad == 1.5
    else:
        (hidden + b * k()).backward()
    optimizer.step()
    assert (a, b) == (-1, -1.5)


@table.case
def test_reentrant_checkpoints_make_one_pass():
    a, b, c, optimizer = zeros(3, groups=[])

    def nested(x):
        return checkpoint(lambda y: y + c, x + b, use_reentrant=True)

    x = torch.zeros(4, device=DEVICE, requires_grad=True)
    with names_submitted() as names:
        out = checkpoint(
            nested, checkpoint(lambda y: y + a, x, use_reentrant=True), use_reentrant=True
        )
        (out * k()).sum().backward()
    # Each gradient once, and the notes. With an older PyTorch, step() sends the last of them.
    count = sum(not name.startswith("optimizer_shapes") for name in names)
    assert count == 4 if pytorch_from("2.9") else count <= 4
    optimizer.step()
    assert_all(torch.cat([a, b, c]), -1.5)


@table.case(compiled=["step", "autograd"])
@pytest.mark.extended
def test_compiled_code_that_clips(compiled):
    require_pytorch("2.6", compiled == "autograd")
    w, unused, optimizer = zeros(2)

    def train():
        optimizer.zero_grad()
        loss = (w * k()).sum()
        if compiled == "autograd":
            with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
                loss.backward()
        else:
            loss.backward()
        nn.utils.clip_grad_value_([w, unused], 1.25)
        optimizer.step()

    torch.compiler.reset()
    for step in (1, 2, 3):
        (torch.compile(train, backend="eager") if compiled == "step" else train)()
        assert_all(w, -1.25 * step)


@table.case
def test_the_warning_begins_as_programs_expect():
    w, optimizer = zeros(1)
    w.sum().backward()
    optimizer.synchronize()
    beginning = r"^optimizer\.step\(\) called without optimizer\.skip_synchronize\(\)"
    with pytest.warns(UserWarning, match=beginning) as caught:
        optimizer.step()
    assert caught[0].filename == __file__


@table.case
def test_adasum_shares_overflows_after_a_skipped_step():
    require_pytorch("2.3")
    w, optimizer = zeros(1, op=hvd.Adasum)
    scaler = torch.amp.GradScaler(DEVICE, init_scale=8)
    for overflowing in (0, 1, None):
        w.grad = None
        scaler.scale(w.sum() * (torch.inf if hvd.rank() == overflowing else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert_all(w, -1)
    assert scaler.get_scale() == 2


# Names.


@table.case
def test_optimizers_that_share_some_names():
    a, b, c = (nn.Parameter(tensor(0.0)) for _ in range(3))
    first = hvd.DistributedOptimizer(torch.optim.SGD([a], lr=1), groups=[])
    second = hvd.DistributedOptimizer(torch.optim.SGD([b, c], lr=1), groups=[])
    for loss in [a * k(), (10 * b + c) * k()][:: 1 if hvd.rank() else -1]:
        loss.backward()
    first.step()
    second.step()
    assert (a, b, c) == (-1.5, -15, -1.5)


@table.case(reverse=[False, True])
def test_optimizers_that_share_all_names_but_not_all_shapes(reverse):
    (a, first), (b, second) = zeros(1, (2, 3)), zeros(1, (3, 2))
    losses = [(a * k()).sum(), (10 * b * k()).sum()]
    for loss in losses[:: -1 if reverse and hvd.rank() else 1]:
        loss.backward()
    first.step()
    second.step()
    assert_all(a, -1.5)
    assert_all(b, -15)


DIFFERING_RANKS = """
import torch, horovod.torch as hvd
hvd.init()
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, {width}))
optimizer = torch.optim.SGD(model.parameters(), lr=1)
optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters(), groups={groups})
for _ in range(2):
    try:
        model(torch.ones(4)).sum().backward()
        optimizer.step()
    except hvd.HorovodInternalError as error:
        print(type(error).__name__, error, flush=True)
hvd.barrier()
"""


@pytest.mark.parametrize(
    ("width", "groups", "cause"),
    [
        ("2 + hvd.rank()", None, "The ranks disagree on the shape of the parameter 1.bias"),
        (2, "1 + hvd.rank()", "The ranks group the gradients of 0.bias"),
    ],
)
def test_ranks_whose_parameters_differ_are_told(width, groups, cause):
    output = run(DIFFERING_RANKS.format(width=width, groups=groups)).stdout
    assert output.count(f"HorovodMismatchError {cause}") == 2
    assert output.count(f"HorovodMismatchError An earlier step failed. {cause}") == 2


@table.case
def test_a_pass_that_reaches_a_namesake_on_one_rank_alone():
    (a, first), (b, second) = zeros(1, (5, 13)), zeros(1, (13, 5))
    for weight in [b, a] if hvd.rank() else [a]:
        weight.sum().backward()
    first.step()
    hvd.barrier()
    second.step()
    assert_all(a, -1)
    assert_all(b, -0.5)


@table.case
def test_optimizers_that_share_all_names_and_shapes_take_turns():
    (a, first), (b, second) = zeros(1, ()), zeros(1, ())
    (a * k()).backward()
    let_reductions_finish(None)
    with pytest.raises(ValueError, match="Give each its own names"):
        (b * 10).backward()
    first.step()
    second.step()
    assert (a, b) == (-1.5, -10)


@table.case(groups=[None, 2], op=[hvd.Average, hvd.Adasum])
def test_ranks_that_came_to_one_optimizer_in_different_ways(groups, op):
    """Rank 0 is like a survivor of an elastic job, and rank 1 like a newcomer."""
    named = [(f"layer{index}", nn.Parameter(tensor(0.0))) for index in range(5)]
    weights = [weight for _, weight in named]
    older = [zeros(5) for _ in range(2 * (1 - hvd.rank()))]
    weights[3].requires_grad = hvd.rank() == 1
    inner = torch.optim.SGD(weights if hvd.rank() else weights[2:], lr=1)
    optimizer = hvd.DistributedOptimizer(inner, named, groups=groups, op=op)
    if older:
        optimizer.add_param_group({"params": weights[:2]})
        weights[3].requires_grad = True
    sum(index * weight for index, weight in enumerate(weights)).backward()
    optimizer.step()
    assert [-weight.item() for weight in weights] == list(range(5))


@table.case(op=[hvd.Average, hvd.Adasum])
def test_a_newcomer_whose_parameters_were_regrouped_and_reshaped(op):
    a, b, dropped = (nn.Parameter(tensor([0.0])) for _ in range(3))
    if hvd.rank() == 0:
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD([a, b], lr=1), op=op)
    else:
        a.data = a.data.double()
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD([b, dropped, a], lr=1), op=op)
        a.data = a.data.float()
        optimizer.param_groups[0]["params"] = [a, b]
    assert optimizer._parameter_names == {a: "allreduce.noname.0.0", b: "allreduce.noname.0.1"}
    (a + 2 * b + dropped).backward()
    optimizer.step()
    assert (a, b) == (-1, -2)


@table.case(how=["add", "append", "replace"], op=OPS)
def test_a_parameter_that_arrives_between_backward_and_step(how, op):
    a, b, optimizer = zeros(2, (), op=op[0])
    late = nn.Parameter(tensor(0.0))
    for step in (1, 2):
        optimizer.zero_grad()
        ((a + late) * k()).backward()
        if step == 1 and how == "add":
            optimizer.add_param_group({"params": [late]})
        elif step == 1:
            optimizer.param_groups[0]["params"][1:] = [b, late] if how == "append" else [late]
        optimizer.step()
        assert (a, late) == (-step * op[1], -step * op[1])


@table.case
def test_optimizers_that_take_turns_on_one_parameter_sum_it_once():
    w, first = zeros(1, (), op=hvd.Sum)
    second = hvd.DistributedOptimizer(torch.optim.SGD([w], lr=1), op=hvd.Sum)
    for steps, optimizer in enumerate([first, second, first], 1):
        optimizer.zero_grad()
        (w * k()).backward()
        optimizer.step()
        assert w == -3 * steps


@table.case(owner_steps_first=[False, True])
def test_two_optimizers_refuse_to_sum_one_gradient_twice(owner_steps_first):
    w, first = zeros(1, (), op=hvd.Sum)
    owner = hvd.DistributedOptimizer(torch.optim.SGD([w], lr=1), op=hvd.Sum)
    (w * k()).backward()
    if owner_steps_first:
        owner.step()
    with pytest.raises(NotImplementedError, match="its own backward pass"):
        first.step()
    if not owner_steps_first:
        owner.step()
    assert w == -3


# Attributes.


class Counting(torch.optim.SGD):
    __slots__ = ("in_a_slot",)
    steps = 0
    label = None

    def __init__(self, parameters):
        super().__init__(parameters, lr=1)
        self.in_a_slot = 0
        # Names that a wrapper might want for itself.
        self._local = self._settings = self._groups = self._reducer = "mine"

    @property
    def doubled(self):
        return 2 * self.steps

    @doubled.setter
    def doubled(self, value):
        self.steps = value // 2

    @functools.cached_property
    def cached(self):
        return self.steps

    def step(self, closure=None):
        self.steps += 1
        self.in_a_slot += 1
        self.seen_label = self.label
        vars(self).pop("cached", None)
        return super().step(closure)

    def step_and_clear(self):
        self.step()
        self.zero_grad()

    def __getstate__(self):
        return super().__getstate__() | {"steps": self.steps}


def counting(op):
    w = nn.Parameter(tensor(0.0))
    original = Counting([w])
    return w, original, hvd.DistributedOptimizer(original, op=op)


@table.case(op=[hvd.Average, hvd.Adasum])
def test_the_wrapper_shows_what_the_optimizer_sets(op):
    w, original, optimizer = counting(op)
    for steps in range(1, 5):
        (w * 2 * hvd.rank()).backward()
        optimizer.step_and_clear()
        assert (optimizer.steps, optimizer.in_a_slot, optimizer.cached) == (steps,) * 3
    assert w == hvd.allreduce(w.detach(), op=hvd.Max) and w < 0
    assert optimizer.doubled == 8 and vars(optimizer) is vars(original)
    assert {optimizer._local, optimizer._settings, optimizer._groups} == {"mine"}
    assert {"seen_label", "synchronize"} <= set(dir(optimizer))
    original.step_and_clear = lambda: "replaced"
    assert optimizer.step_and_clear() == "replaced" and not hasattr(optimizer, "absent")


@table.case(op=[hvd.Average, hvd.Adasum])
def test_the_optimizer_sees_what_the_wrapper_sets(op):
    _, original, optimizer = counting(op)
    optimizer.label, optimizer.doubled, optimizer.in_a_slot, optimizer.new = "outer", 20, 5, 1
    optimizer.step()
    assert (original.seen_label, original.steps, original.in_a_slot) == ("outer", 11, 6)
    del optimizer.label, optimizer.new
    assert original.label is None and not hasattr(original, "new")
    # A patch of a method that the wrapper overrides goes around the wrapper's.
    calls, zero_grad = [], optimizer.zero_grad
    optimizer.zero_grad = lambda: calls.append(zero_grad())
    optimizer.zero_grad()
    original.zero_grad()
    assert len(calls) == 1


@table.case(op=[hvd.Average, hvd.Adasum])
def test_copies_are_made_as_the_optimizer_would_make_them(op):
    _, original, optimizer = counting(op)
    optimizer.step()
    for duplicate in (copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))):
        twin = duplicate(optimizer)
        assert type(twin) is Counting and twin is not original and twin.steps == 1
    assert type(type(optimizer)([tensor(0.0)])) is Counting and original.steps == 1
    outer, inner = copy.deepcopy([optimizer, original])
    assert outer is inner
    assert b"horovod" not in pickle.dumps(
        hvd.DistributedOptimizer(torch.optim.SGD([tensor(0.0)], 1))
    )


@table.case(op=[hvd.Average, hvd.Adasum])
def test_dropping_the_wrapper_frees_the_optimizer_at_once(op):
    w, original, optimizer = counting(op)
    w.backward()
    optimizer.step()
    reference = weakref.ref(original)
    gc.disable()
    try:
        del original, optimizer
        assert reference() is None
    finally:
        gc.enable()
