import copy
import gc
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch_support import (
    CASE_TIMEOUT,
    DEVICE,
    PAIR,
    UNEVEN,
    assert_equal,
    assert_job_goes_on,
    assert_same_on_all_ranks,
    pytorch_from,
    require_pytorch,
    start,
    tensor,
)

import horovod.torch as hvd
from harness import CaseTable

pytestmark = pytest.mark.gpu
table = CaseTable(PAIR, setup=start, case_timeout=CASE_TIMEOUT)
BOTH = [PAIR, UNEVEN]
ROWS = 4  # Of each rank's batch.


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 16), nn.Linear(16, 6)).to(
        DEVICE
    )


def batches(step, *shape):
    """All ranks' batch, and this rank's part."""
    generator = torch.Generator().manual_seed(step)
    whole = torch.randn(ROWS * hvd.size(), *(shape or [6]), generator=generator).to(DEVICE)
    return whole, whole.chunk(hvd.size())[hvd.rank()]


def loss_of(model, batch):
    return (model(batch) - batch).square().mean()


def plain_step(model, optimizer, batch, step):
    optimizer.zero_grad()
    loss_of(model, batch).backward()
    optimizer.step()


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.01)


def assert_trains_like_one_process(
    train=plain_step, make=sgd, build=network, tolerance=1e-5, **options
):
    alone, model = build(), build()
    local = make(alone.parameters())
    distributed = hvd.DistributedOptimizer(
        make(model.parameters()), model.named_parameters(), **options
    )
    for step in range(4):
        whole, part = batches(step)
        train(alone, local, whole, step)
        train(model, distributed, part, step)
    torch.testing.assert_close(
        model.state_dict(), alone.state_dict(), atol=tolerance, rtol=tolerance
    )
    assert_same_on_all_ranks(model.parameters())
    assert "grad" not in vars(nn.Parameter)


def scalars(*values, lr=1, **options):
    weights = [nn.Parameter(tensor(float(value))) for value in values]
    return *weights, hvd.DistributedOptimizer(torch.optim.SGD(weights, lr=lr), **options)


OPTIONS = {
    "default": {},
    "groups": {"groups": 4},
    "predivide": {"gradient_predivide_factor": 8.0},
    "fp16": {"compression": hvd.Compression.fp16, "tolerance": 1e-3},
    "bf16": {"compression": hvd.Compression.bf16, "tolerance": 1e-2},
    "adam": {"make": lambda p: torch.optim.AdamW(p, fused=pytorch_from("2.4"))},
}


@table.case(options=OPTIONS, layouts=BOTH)
def test_ranks_equal_one_process(options):
    assert_trains_like_one_process(**options)


@table.case(layouts=BOTH)
def test_many_buckets():
    def build():
        torch.manual_seed(0)
        small = [nn.Linear(6, 6) for _ in range(3)]
        return nn.Sequential(
            nn.Linear(6, 1100), nn.Linear(1100, 1100), nn.Linear(1100, 6), *small
        ).to(DEVICE)

    assert_trains_like_one_process(build=build, make=lambda p: torch.optim.SGD(p, lr=0.01))


def clamp(parameters):
    for parameter in parameters:
        parameter.grad.data.clamp_(-0.01, 0.01)


def replace(parameters):
    for parameter in parameters:
        parameter.grad = parameter.grad.sign() / 100


CLIPS = {"norm": lambda p: nn.utils.clip_grad_norm_(p, 0.05), "clamp": clamp, "replace": replace}


@table.case(clip=CLIPS, synchronize=[False, True])
def test_clipping(clip, synchronize):
    def train(model, optimizer, batch, step):
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        if synchronize and hasattr(optimizer, "synchronize"):
            optimizer.synchronize()
            clip(model.parameters())
            with optimizer.skip_synchronize():
                optimizer.step()
        else:
            clip(model.parameters())
            optimizer.step()

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_trains_like_one_process(train)


@table.case
def test_a_gradient_is_reduced_once_however_it_is_awaited():
    w, optimizer = scalars(0, op=hvd.Sum)
    w.backward()
    if hvd.rank() == 0:
        assert w.grad == 2
    optimizer.synchronize()
    assert w.grad == 2
    with pytest.warns(UserWarning, match="skip_synchronize"):
        optimizer.step()
    assert w == -4


@table.case
def test_a_rank_that_skips_backward_still_clips():
    w, optimizer = scalars(0)
    optimizer.zero_grad()
    if hvd.rank() == 0:
        (10 * w).backward()
    nn.utils.clip_grad_value_([w], 2)
    optimizer.step()
    assert w == -2


@table.case(clip=CLIPS)
def test_clipping_that_one_rank_misses_is_an_error(clip):
    w, optimizer = scalars(0)
    if hvd.rank() == 1:
        optimizer.step()
    else:
        (10 * w).backward()
        clip([w])
        with pytest.raises(AssertionError, match=r"call optimizer\.synchronize"):
            optimizer.step()
    assert_job_goes_on()


@table.case
def test_one_rank_may_look_at_the_gradients():
    w, optimizer = scalars(0)
    (2 * hvd.rank() * w).backward()
    assert hvd.rank() == 1 or w.grad == 1
    optimizer.step()
    assert w == -1


@table.case
def test_an_optimizer_from_another_thread_clips():
    with ThreadPoolExecutor() as pool:
        w, optimizer = pool.submit(scalars, 0).result()
    (10 * hvd.rank() * w).backward()
    nn.utils.clip_grad_value_([w], 2)
    optimizer.step()
    assert w == -2


@table.case(groups=["none", "count", "lists"])
def test_gradients_match_by_name_in_any_order(groups):
    named = [(f"layer{index}", nn.Parameter(tensor(0.0))) for index in range(12)]
    mine = named[:1] + named[-2:0:-1] + named[-1:] if hvd.rank() else named
    weights = [weight for _, weight in mine]
    groups = {"none": None, "count": 2, "lists": [weights[1:-1]]}[groups]
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(weights, lr=1), mine, groups=groups)
    sum(index * weight for index, (_, weight) in enumerate(named)).backward()
    optimizer.step()
    assert [-weight.item() for _, weight in named] == list(range(12))


@table.case
def test_a_collective_between_backward_and_step():
    a, b, optimizer = scalars(0, 0)
    (a + b if hvd.rank() == 0 else a + 0).backward()
    assert_job_goes_on()
    optimizer.step()
    assert (a, b) == (-1, -0.5)


@table.case(groups=[None, 1, 2])
def test_unused_parameters(groups):
    a, b, unused, optimizer = scalars(1, 1, 1, groups=groups)
    (2 * a if hvd.rank() == 0 else 4 * b).backward()
    optimizer.step()
    assert (a, b, unused.grad) == (0, -1, 0)
    a, b, optimizer = scalars(1, 1, groups=groups)
    (2 * a + 4 * b if hvd.rank() == 0 else 2 * a).backward()
    optimizer.step()
    assert (a, b) == (-1, -1)


@table.case
def test_explicit_groups():
    a, b, c = weights = [nn.Parameter(tensor(0.0)) for _ in range(3)]
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(weights, lr=1), groups=[[c, a]])
    ((a + 2 * b + 3 * c) * (2 * hvd.rank() + 1)).backward()
    optimizer.step()
    assert (a, b, c) == (-2, -4, -6)


@table.case
def test_accumulation_with_a_short_last_group():
    w, optimizer = scalars(0, backward_passes_per_step=4)
    for passes, expected in ((4, -6), (2, -9)):
        for done in range(1, passes + 1):
            ((hvd.rank() + 1) * w).backward()
            assert done == 4 or w.grad == done * (hvd.rank() + 1)
        optimizer.step()
        optimizer.zero_grad()
        assert w == expected
    optimizer.set_backward_passes_per_step(2)
    w.backward()
    with pytest.raises(AssertionError, match="zero_grad"):
        optimizer.zero_grad()
    w.backward()
    with pytest.raises(AssertionError, match="backward_passes_per_step"):
        w.backward()
    optimizer.synchronize()


@table.case(style=["synchronize", "plain", "unscale", "fused", "short_group", "adasum"])
def test_grad_scaler(style):
    require_pytorch("2.4")
    w = nn.Parameter(tensor([0.0]))
    optimizer = hvd.DistributedOptimizer(
        torch.optim.SGD([w], lr=1, fused=style == "fused"),
        backward_passes_per_step=3 if style == "short_group" else 1,
        op=hvd.Adasum if style == "adasum" else hvd.Average,
    )
    scaler = torch.amp.GradScaler(DEVICE, init_scale=1024)
    for first in (True, False):
        optimizer.zero_grad()
        loss = (hvd.rank() + 1) * w.sum()
        scaler.scale(loss * torch.inf if first and hvd.rank() == 1 else loss).backward()
        if style == "synchronize":
            optimizer.synchronize()
            with optimizer.skip_synchronize():
                scaler.step(optimizer)
        else:
            if style == "unscale":
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
        scaler.update()
        assert (w.item(), scaler.get_scale()) == (0 if first else -1.5, 512)


@table.case(made=["before", "after"])
def test_schedulers(made):
    w = nn.Parameter(tensor(0.0))
    original = torch.optim.SGD([w], lr=1)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        if made == "before":
            scheduler = torch.optim.lr_scheduler.StepLR(original, 1, 0.5)
        optimizer = hvd.DistributedOptimizer(original)
        if made == "after":
            scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        optimizer.load_state_dict(optimizer.state_dict())
        for _ in range(3):
            optimizer.zero_grad(set_to_none=True)
            (2 * hvd.rank() * w).backward()
            optimizer.step()
            scheduler.step()
    assert (w, optimizer.param_groups[0]["lr"]) == (-1.75, 0.125)


@table.case
def test_the_wrapper_is_like_the_optimizer():
    model = network()
    original = torch.optim.Adam(model.parameters(), lr=0.5)
    plain_step(model, original, batches(0)[0], 0)
    optimizer = hvd.DistributedOptimizer(original)
    assert optimizer is not original and isinstance(optimizer, torch.optim.Adam)
    assert str(type(optimizer)) == "<class 'horovod.torch.optimizer.Adam'>"
    assert optimizer.param_groups[0] is original.param_groups[0] and optimizer.defaults["lr"] == 0.5
    assert optimizer._parameter_names[model[0].bias] == "allreduce.noname.0.1"
    calls = []
    optimizer.register_step_post_hook(lambda *_: calls.append(1))
    plain_step(model, optimizer, batches(1)[1], 1)
    assert calls == [1] and optimizer.state[model[0].bias]["step"] == 2
    for duplicate in (copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))):
        assert type(duplicate) is torch.optim.Adam
        assert_equal(duplicate.state_dict()["state"], optimizer.state_dict()["state"])


@table.case
def test_bad_arguments():
    model = network()
    named, first = list(model.named_parameters()), model[0].weight
    for options in (
        {"named_parameters": model.parameters()},
        {"named_parameters": [("same", p) for _, p in named]},
        {"named_parameters": named[1:]},
        {"backward_passes_per_step": 0},
        {"gradient_predivide_factor": 2, "op": hvd.Sum},
        {"groups": -1},
        {"groups": [first]},
        {"groups": [[first], [first]]},
        {"process_set": hvd.ProcessSet([0])},
    ):
        with pytest.raises(ValueError):
            hvd.DistributedOptimizer(sgd(model.parameters()), **options)
    with pytest.warns(DeprecationWarning, match="num_groups"):
        hvd.DistributedOptimizer(sgd([first]), named, num_groups=1)


@table.case
def test_layers_that_thaw_freeze_and_arrive():
    def build():
        model = network()
        model[0].requires_grad_(False)
        return model

    def train(model, optimizer, batch, step):
        if step == 1:
            model[0].requires_grad_(True)
        if step == 2:
            optimizer.add_param_group({"params": model[3].parameters(), "lr": 0.05})
        if step == 3:
            model[2].requires_grad_(False)
        model.zero_grad()
        plain_step(model, optimizer, batch, step)

    assert_trains_like_one_process(train, lambda p: sgd(list(p)[:4]), build)


@table.case(
    make={
        "sgd": sgd,
        "lbfgs": lambda p: torch.optim.LBFGS(p, max_iter=2, line_search_fn="strong_wolfe"),
    }
)
def test_closures(make):
    def train(model, optimizer, batch, step):
        def closure():
            optimizer.zero_grad()
            loss = loss_of(model, batch)
            loss.backward()
            return loss

        optimizer.step(closure)

    assert_trains_like_one_process(train, make, tolerance=1e-3)


@table.case
def test_a_second_optimizer_takes_over():
    w, first = scalars(0)
    second = hvd.DistributedOptimizer(torch.optim.SGD([w], lr=1))
    for steps, optimizer in enumerate([second, second, first, first, second], 1):
        optimizer.zero_grad()
        (2 * hvd.rank() * w).backward()
        optimizer.step()
        assert w == -steps
    del first, second, optimizer
    gc.collect()
    w.grad = None
    w.backward()
    w.backward()
    assert w.grad == 2


@table.case
def test_two_optimizers_as_in_a_gan():
    generator, critic = (nn.Parameter(tensor(1.0)) for _ in range(2))
    for_generator = hvd.DistributedOptimizer(torch.optim.SGD([generator], lr=1), [("g", generator)])
    for_critic = hvd.DistributedOptimizer(torch.optim.SGD([critic], lr=1), [("c", critic)])
    (generator * critic * (hvd.rank() + 1)).backward()
    for_generator.step()
    critic.grad = None
    (critic * 4 * hvd.rank()).backward()
    for_critic.step()
    assert (generator, critic) == (-0.5, -1)


@table.case(sparse_as_dense=[False, True], layouts=BOTH)
def test_sparse_gradients(sparse_as_dense):
    embedding = nn.Embedding(5, 2, sparse=True, device=DEVICE)
    nn.init.zeros_(embedding.weight)
    other = nn.Parameter(tensor(0.0))
    optimizer = torch.optim.SGD([embedding.weight, other], lr=hvd.size())
    optimizer = hvd.DistributedOptimizer(optimizer, sparse_as_dense=sparse_as_dense)
    for step in range(3):
        optimizer.zero_grad()
        # At each step, even the first, one rank has no gradient for the table.
        rows = embedding(tensor([step, 4])).sum() if hvd.rank() != step % 2 else 0
        (other + rows).backward()
        optimizer.step()
        assert embedding.weight.grad.is_sparse
    expected = tensor([1.0, 1, 1, 0, 3]) * (1 - hvd.size())
    torch.testing.assert_close(embedding.weight.detach(), expected[:, None].expand(5, 2))
    assert other == -3 * hvd.size()


@table.case
def test_complex_parameters():
    w = nn.Parameter(tensor([1 + 1j]))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([w], lr=1))
    (w.conj() * (2j if hvd.rank() else 4)).real.sum().backward()
    optimizer.step()
    assert w == -1


@table.case(layouts=[UNEVEN])
def test_an_optimizer_on_a_process_set():
    members = hvd.add_process_set([0, 2])
    w, optimizer = scalars(0, process_set=members)
    ((hvd.rank() ** 2 + 1) * w).backward()
    optimizer.step()
    assert w == (-3 if members.included() else -2)
    hvd.remove_process_set(members)


@table.case(layouts=BOTH)
def test_a_joined_rank_contributes_zeros():
    w, optimizer = scalars(0, lr=hvd.size())
    for _ in range(2 * hvd.rank()):
        optimizer.zero_grad()
        w.backward()
        optimizer.step()
    last = hvd.join(torch.cuda.current_device() if DEVICE == "cuda" else -1)
    hvd.broadcast_parameters([w], last)
    assert w.item() == pytest.approx(-hvd.size() * (hvd.size() - 1))


@table.case
def test_adasum_combines_the_steps():
    if DEVICE != "cpu":
        pytest.skip("on GPUs, a host's ranks are averaged first")
    w = nn.Parameter(tensor([5.0, 5.0]))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([w], lr=1), op=hvd.Adasum)
    w[hvd.rank()].backward()
    optimizer.synchronize()
    optimizer.step()
    assert w.tolist() == [4, 4]
    optimizer.zero_grad()
    w.sum().backward()
    optimizer.step()
    assert w.tolist() == [3, 3]
    with pytest.raises(AssertionError), optimizer.skip_synchronize():
        pass


@table.case
def test_the_calls_that_lightning_makes():
    class Adapter:
        pass

    w, optimizer = scalars(0, backward_passes_per_step=2)
    # Lightning copies the attributes into an instance of a further subclass.
    adapter = object.__new__(type("Lightning", (Adapter, type(optimizer)), {}))
    adapter.__dict__ = {k: v for k, v in vars(optimizer).items() if k != "step"}

    def closure():
        (2 * hvd.rank() * w).backward()
        optimizer.synchronize()

    with optimizer.skip_synchronize():
        for _ in range(2):
            adapter.zero_grad()
            closure()
            optimizer.step(closure=closure)
            hvd.join()
    assert w == -4 and adapter.param_groups is optimizer.param_groups


@table.case(whole_step=[False, True])
def test_torch_compile(whole_step):
    require_pytorch("2.4", whole_step)
    compiled = {}

    def train(model, optimizer, batch, step):
        if not hasattr(optimizer, "synchronize"):
            return plain_step(model, optimizer, batch, step)
        if whole_step:
            return torch.compile(plain_step, backend="aot_eager")(model, optimizer, batch, 0)
        fast = compiled.setdefault(model, torch.compile(model, backend="aot_eager", fullgraph=True))
        with torch._dynamo.config.patch(error_on_recompile=True):
            return plain_step(fast, optimizer, batch, step)

    torch.compiler.reset()
    assert_trains_like_one_process(train)


@table.case(reentrant=[False, True])
def test_activation_checkpointing(reentrant):
    from torch.utils.checkpoint import checkpoint

    def train(model, optimizer, batch, step):
        def forward(x):
            return checkpoint(model[1:], model[0](x), use_reentrant=reentrant)

        plain_step(forward, optimizer, batch, step)

    assert_trains_like_one_process(train)


@table.case
def test_channels_last():
    torch.manual_seed(hvd.rank())
    model = nn.Conv2d(3, 4, 3).to(DEVICE, memory_format=torch.channels_last)
    hvd.broadcast_parameters(model.state_dict(), 0)
    optimizer = hvd.DistributedOptimizer(
        torch.optim.Adam(model.parameters(), fused=pytorch_from("2.4"))
    )
    for step in range(2):
        optimizer.zero_grad()
        model(batches(step, 3, 5, 5)[1]).square().sum().backward()
        optimizer.step()
        hvd.broadcast_optimizer_state(optimizer, 0)
    assert_same_on_all_ranks(model.parameters())
    for each in (model.weight, model.weight.grad, optimizer.state[model.weight]["exp_avg"]):
        assert each.is_contiguous(memory_format=torch.channels_last)


FORMS = {
    "dict": lambda model: model.state_dict(),
    "named": lambda model: list(model.named_parameters()),
    "generator": lambda model: model.parameters(),
}


@table.case(form=FORMS)
def test_broadcast_parameters(form):
    model = network(seed=hvd.rank())
    hvd.broadcast_parameters(form(model), 1)
    assert_equal(model.state_dict(), network(seed=1).state_dict())


@table.case
def test_broadcast_of_unusual_buffers():
    rank = hvd.rank()
    buffers = {"mask": tensor([rank == 0, rank == 1]), "phase": tensor(rank + 1 + 2j)}
    hvd.broadcast_parameters(buffers, 0)
    assert buffers["mask"].tolist() == [True, False] and buffers["phase"] == 1 + 2j
    with pytest.raises(ValueError, match="note is a str"):
        hvd.broadcast_parameters({"note": "text"}, 0)


@table.case(
    kind=[torch.optim.AdamW, torch.optim.Adagrad, torch.optim.NAdam, torch.optim.SGD], layouts=BOTH
)
def test_resuming_on_the_root_alone(kind):
    trained, model = network(), network(seed=1 + hvd.rank())
    saved = kind(trained.parameters(), lr=0.01, weight_decay=0.1)
    for step in range(3):
        plain_step(trained, saved, batches(step)[0], step)
    optimizer = hvd.DistributedOptimizer(kind(model.parameters(), lr=0.1))
    if hvd.rank() == 0:
        model.load_state_dict(trained.state_dict())
        optimizer.load_state_dict(copy.deepcopy(saved.state_dict()))
    hvd.broadcast_parameters(model.state_dict(), 0)
    hvd.broadcast_optimizer_state(optimizer, 0)
    assert_equal(model.state_dict(), trained.state_dict())
    saved.load_state_dict(saved.state_dict())  # This moves NAdam's mu_product to the GPU.
    assert_equal(optimizer.state_dict()["state"], saved.state_dict()["state"])
    assert optimizer.state_dict()["param_groups"] == saved.state_dict()["param_groups"]
    with pytest.raises(ValueError, match="LBFGS"):
        hvd.broadcast_optimizer_state(torch.optim.LBFGS(model.parameters()), 0)


NORMS = {
    "default": {},
    "cumulative": {"momentum": None},
    "bare": {"affine": False, "track_running_stats": False},
}


@table.case(options=NORMS, shape=[(3,), (3, 4, 5)], layouts=BOTH)
def test_sync_batch_norm(options, shape):
    plain = (nn.BatchNorm1d if len(shape) == 1 else nn.BatchNorm2d)(3, **options).to(DEVICE)
    synced = hvd.SyncBatchNorm(3, **options).to(DEVICE)
    for step in range(3):
        whole = (batches(step, *shape)[0] * 3 + 20).requires_grad_()
        # The ranks' batches are unequal, and rank 0's is empty in the first step.
        bounds = [0, step, *range(5, 3 + hvd.size()), len(whole)]
        rows = slice(*bounds[hvd.rank() : hvd.rank() + 2])
        part, weights = whole[rows].detach().requires_grad_(), batches(9, *shape)[0]
        expected, actual = plain(whole), synced(part)
        (expected * weights).sum().backward()
        (actual * weights[rows]).sum().backward()
        torch.testing.assert_close(actual, expected[rows], atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(part.grad, whole.grad[rows], atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(synced.state_dict(), plain.state_dict())
    for ours, theirs in zip(synced.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(
            hvd.allreduce(ours.grad, op=hvd.Sum), theirs.grad, atol=1e-3, rtol=1e-4
        )
    if synced.track_running_stats and hvd.rank() == 0:
        torch.testing.assert_close(synced.eval()(whole), plain.eval()(whole))


@table.case
def test_sync_batch_norm_in_low_precision():
    whole, part = (x.bfloat16().requires_grad_() for x in batches(0, 3, 4))
    actual = hvd.SyncBatchNorm(3).to(DEVICE)(part)
    actual[0].sum().backward()
    expected = nn.BatchNorm1d(3).to(DEVICE)(whole).chunk(hvd.size())[hvd.rank()]
    torch.testing.assert_close(actual, expected)
    assert part.grad.dtype == torch.bfloat16
    with pytest.raises(ValueError, match="2D"):
        hvd.SyncBatchNorm(3)(tensor([1.0]))
