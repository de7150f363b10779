"""DistributedOptimizer(sharded=True) against one process on the whole batch."""

import contextlib
import copy
import functools
import io
import pickle
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn, optim
from torch_support import (
    CASE_TIMEOUT,
    DEVICE,
    PAIR,
    UNEVEN,
    assert_equal,
    assert_job_goes_on,
    assert_same_on_all_ranks,
    require_pytorch,
    start,
)

import horovod.torch as hvd
from harness import CaseTable, Cluster
from horovod.common.exceptions import HorovodMismatchError
from horovod.torch.sharded import blocks
from horovod.torch.sharded.optimizer import sharded_of

pytestmark = pytest.mark.gpu
table = CaseTable(UNEVEN, setup=start, case_timeout=CASE_TIMEOUT)
BATCH = 6
IN_SHARES = "only its share"


class Net(nn.Module):
    """Odd sizes, channels_last, a transposed weight, a scalar, and tied, frozen and idle ones."""

    def __init__(self, dtype=torch.float64):
        super().__init__()
        torch.manual_seed(0)
        self.convolution = nn.Conv2d(3, 7, 2).to(memory_format=torch.channels_last)
        self.first, self.tied, self.frozen = (nn.Linear(7, 7) for _ in range(3))
        self.tied.weight = self.first.weight
        self.frozen.requires_grad_(False)
        self.turned = nn.Parameter(torch.randn(23, 7).T / 5)
        self.row = nn.Parameter(torch.randn(1, 23))
        self.scale = nn.Parameter(torch.ones(()))
        self.empty = nn.Parameter(torch.zeros(0, 3))
        self.rare = nn.Parameter(torch.ones(7))
        self.to(DEVICE, dtype)

    def forward(self, batch):
        """Only the first sample uses `rare`, so only one rank has a gradient for it."""
        images, is_first = batch
        values = self.frozen(self.tied(self.first(self.convolution(images).flatten(1)).tanh()))
        if is_first.any():
            values = torch.where(is_first[:, None], values * self.rare, values)
        return (values @ self.turned * self.row * self.scale).square().mean() + self.empty.sum()


def batch_of(step, rank=0, size=1, dtype=torch.float64):
    images = torch.randn(BATCH, 3, 2, 2, generator=torch.Generator().manual_seed(step))
    is_first = torch.arange(BATCH) == 0
    return images[rank::size].to(DEVICE, dtype), is_first[rank::size].to(DEVICE)


class Side:
    """A model and its optimizer: this rank's, or that of one process with the whole batch."""

    def __init__(self, make, is_sharded, build=Net, **options):
        self.model = build()
        self.plain = self.optimizer = make(list(self.model.parameters()))
        self.rank, self.size, self.steps = 0, 1, 0
        if is_sharded:
            team = options.get("process_set", hvd.global_process_set)
            self.rank, self.size = (team.rank(), team.size()) if team.included() else (0, 1)
            self.optimizer = hvd.DistributedOptimizer(self.plain, sharded=True, **options)

    def loss(self):
        self.steps += 1
        dtype = next(self.model.parameters()).dtype
        return self.model(batch_of(self.steps, self.rank, self.size, dtype))

    def step(self):
        self.optimizer.zero_grad()
        self.loss().backward()
        self.optimizer.step()


def adamw(parameters):
    return optim.AdamW(parameters, 0.01)


def sgd(parameters):
    return optim.SGD(parameters, 0.1, momentum=0.9)


def assert_close(actual, expected, tolerance=1e-9):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, check_device=False)


def assert_alike(sharded, alone, tolerance=1e-9):
    assert_close(sharded.model.state_dict(), alone.model.state_dict(), tolerance)
    full, expected = sharded.optimizer.full_state_dict(), alone.optimizer.state_dict()
    assert_close(full["state"], expected["state"], tolerance)
    assert full["param_groups"] == expected["param_groups"]
    if sharded.size == hvd.size():
        assert_same_on_all_ranks(sharded.model.parameters())


def compare(step=Side.step, make=adamw, steps=3, tolerance=1e-9, **options):
    sharded, alone = Side(make, True, **options), Side(make, False, **options)
    for _ in range(steps):
        results = [step(side) for side in (sharded, alone)]
        if results[1] is not None:
            assert_close(*results, tolerance)
    assert_alike(sharded, alone, tolerance)
    return sharded, alone


def state_elements(optimizer):
    parts = sharded_of(optimizer).shares.holding().parts
    tensors = [it for part in parts for it in part.values.values() if torch.is_tensor(it)]
    return sum(it.untyped_storage().nbytes() // it.element_size() for it in tensors if it.ndim)


class Lamb(optim.Optimizer):
    """With `max_norm`, all gradients are clipped together, as some libraries' LAMB does."""

    def __init__(self, parameters, max_norm=None):
        super().__init__(parameters, {"lr": 0.01})
        self.max_norm = max_norm

    @torch.no_grad()
    def step(self, closure=None):
        loss = closure and torch.enable_grad()(closure)()
        self.state["steps"] = self.state.get("steps", 0) + 1
        trained = [p for group in self.param_groups for p in group["params"] if p.grad is not None]
        factor = 1
        if self.max_norm:
            factor = min(1, self.max_norm / sum(p.grad.square().sum() for p in trained) ** 0.5)
        for p in trained:
            mean = self.state[p].setdefault("mean", torch.zeros_like(p)).lerp_(p.grad * factor, 0.1)
            p -= self.param_groups[0]["lr"] * mean * p.norm() / (mean.norm() + 1e-9)
        return loss


class Subclass(optim.Adam):
    def step(self, closure=None):
        return super().step(closure)


class JointMatrices(optim.Optimizer):
    @torch.no_grad()
    def step(self):
        trained = [p for p in matrices(self.param_groups[0]["params"]) if p.grad is not None]
        for p in trained:
            p -= p.grad / sum(it.grad.norm() for it in trained)


class MomentumInGroups(optim.Optimizer):
    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for number, p in enumerate(group["params"]):
            if p.grad is not None:
                p -= group.setdefault(f"sum{number}", torch.zeros_like(p)).add_(p.grad)


def matrices(parameters):
    return [it for it in parameters if it.ndim == 2 and it.numel()]


ELEMENTWISE = ["SGD", "ASGD", "Adadelta", "Adagrad", "RMSprop", "Rprop"]
ELEMENTWISE += ["Adam", "AdamW", "Adamax", "NAdam", "RAdam"]
OPTIMIZERS = {
    **{name: functools.partial(getattr(optim, name), lr=0.01) for name in ELEMENTWISE},
    "nesterov": functools.partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True, foreach=True),
    "amsgrad": functools.partial(optim.Adam, amsgrad=True, foreach=True),
    "Lamb": Lamb,
    "Subclass": Subclass,
}


@table.case(make=OPTIMIZERS)
def test_optimizers(make):
    compare(make=make)


@table.case(make={name: OPTIMIZERS[name] for name in [*ELEMENTWISE, "nesterov", "amsgrad"]})
def test_optimizers_block_by_block(make):
    def step(side):
        if side.steps == 2 and side.optimizer.defaults.get("momentum") == 0:
            side.optimizer.param_groups[0]["momentum"] = 0.5 * (type(side.plain) is optim.SGD)
        side.step()

    with mock.patch.object(blocks, "ELEMENTS", 5):
        compare(step, make, steps=4)


@table.case(name=["Adafactor", "Muon"])
def test_optimizers_that_need_whole_tensors(name):
    if not hasattr(optim, name):
        pytest.skip(f"this PyTorch has no {name}")
    # Muon computes in bfloat16.
    compare(make=lambda it: getattr(optim, name)(matrices(it), 0.01), tolerance=1e-6)


@table.case
def test_a_fused_optimizer_on_rows_that_are_not_dense():
    require_pytorch("2.4")
    compare(make=lambda it: optim.AdamW([p for p in it if p.numel()], 0.01, fused=True))


@table.case(layouts=[PAIR, UNEVEN])
def test_a_large_model_goes_in_stages_and_each_rank_keeps_its_share():
    def build():
        torch.manual_seed(0)
        layers = [nn.Linear(12, 701), *(nn.Linear(701, 701) for _ in range(3))]
        model = nn.Sequential(*layers).to(DEVICE, torch.float64)
        model.register_forward_pre_hook(lambda _, args: args[0][0].flatten(1))
        model.register_forward_hook(lambda *call: call[-1].square().mean())
        return model

    sharded, _ = compare(build=build, tolerance=1e-7)
    overlaps = hvd.local_size() < hvd.size() or DEVICE == "cuda"
    assert (len(sharded_of(sharded.optimizer).plan().stages) > 1) == overlaps
    whole = 2 * sum(it.numel() for it in sharded.model.parameters())
    assert state_elements(sharded.optimizer) == pytest.approx(whole / hvd.size(), rel=0.01)


@table.case(make={"rows": adamw, "parameters": Subclass})
def test_frozen_parameters_do_not_count_in_the_shares(make):
    sizes = [(600, 600), (600, 2), (600, 2)] * 3
    weights = [nn.Parameter(torch.ones(it, device=DEVICE), 2 in it) for it in sizes]
    optimizer = hvd.DistributedOptimizer(make(weights), sharded=True)
    sum(it.sum() for it in weights).backward()
    optimizer.step()
    assert state_elements(optimizer) == pytest.approx(2 * 6 * 1200 / hvd.size(), rel=0.05)


@table.case
def test_what_cannot_be_sharded_is_refused():
    weights = list(Net().parameters())

    def refused(optimizer, message, kind=NotImplementedError, **options):
        with pytest.raises(kind, match=message):
            hvd.DistributedOptimizer(optimizer, **{"sharded": True} | options)

    refused(optim.LBFGS(weights), "LBFGS can't be sharded")
    refused(Lamb(weights, max_norm=1), "depended on the others")
    refused(optim.Adam(weights, differentiable=True), "differentiable")
    refused(sgd(weights), "Adasum", op=hvd.Adasum)
    refused(sgd(weights), "needs sharded", ValueError, sharded=False, master_weights=True)
    layers = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)).to(DEVICE)
    refused(JointMatrices(layers.parameters(), {}), "depended on the others")
    refused(MomentumInGroups(layers.parameters(), {}), "outside optimizer.state")
    stepped = Side(adamw, True)
    stepped.step()
    refused(stepped.optimizer, "wrapped again")
    outer = Lamb(weights)
    outer.inner = sgd(weights)
    refused(outer, "wraps another")
    aliases = [nn.Parameter(weights[0].detach()) for _ in range(2)]
    with pytest.raises(NotImplementedError, match="share memory"):
        hvd.DistributedOptimizer(sgd(aliases), sharded=True).step()


@table.case(make={"rows": adamw, "parameters": Lamb})
def test_groups_a_scheduler_and_added_parameters(make):
    def step(side):
        if side.steps == 0:
            side.scheduler = optim.lr_scheduler.StepLR(side.optimizer, 1, 0.5)
        if side.steps == 2:
            side.model.frozen.requires_grad_(True)
        side.model.zero_grad()
        side.loss().backward()
        if side.steps == 2:  # After backward, so the gradients have been dealt without them.
            side.optimizer.add_param_group({"params": [side.model.turned], "lr": 0.3})
        side.optimizer.step()
        side.scheduler.step()

    compare(step, lambda it: make([p for p in it if p.shape != (7, 23)]), steps=4)


@table.case(order=[2, 1, 3.5, torch.inf], foreach=[None, False], op=[hvd.Average, hvd.Sum])
def test_clipping_by_norm(order, foreach, op):
    def step(side):
        side.optimizer.zero_grad()
        (side.loss() / (side.size if op == hvd.Sum else 1)).backward()
        weights = [it for it in side.model.parameters() if it.numel()]
        norms = [
            nn.utils.clip_grad_norm_(some, 1e-3, order, foreach=foreach)
            for some in (weights[:3], weights[3:], weights)
        ]
        side.optimizer.step()
        return norms

    compare(step, sgd, op=op)


@table.case(foreach=[None, False])
def test_clipping_by_value(foreach):
    def step(side):
        side.optimizer.zero_grad(set_to_none=False)
        side.loss().backward()
        nn.utils.clip_grad_value_(side.model.parameters(), 1e-3, foreach=foreach)
        side.optimizer.step()

    compare(step, sgd)


@table.case(after_all=[False, True])
def test_one_rank_measures_the_norm_alone(after_all):
    def step(side):
        side.optimizer.zero_grad()
        side.loss().backward()
        if after_all:
            nn.utils.clip_grad_norm_(side.model.parameters(), 1e-3)
        norm = None
        if hvd.rank() == 0:
            norm = nn.utils.clip_grad_norm_(side.model.parameters(), torch.inf)
        side.optimizer.step()
        return norm

    compare(step, sgd)


@table.case(fused=[False, True], unscales=[False, True])
def test_a_loss_scaler_skips_a_step_that_overflows_on_one_rank(fused, unscales):
    require_pytorch("2.4")

    def step(side):
        side.scaler = getattr(side, "scaler", None) or torch.amp.GradScaler(DEVICE, init_scale=8)
        side.optimizer.zero_grad()
        loss = side.loss()
        if side.steps == 2 and side.rank == side.size - 1:
            loss = loss + side.model.turned[0, 0] * torch.inf  # In one rank's rows alone.
        side.scaler.scale(loss).backward()
        if unscales:
            side.scaler.unscale_(side.optimizer)
            nn.utils.clip_grad_norm_(side.model.parameters(), 0.01)
        side.scaler.step(side.optimizer)
        side.scaler.update()
        return side.scaler.get_scale()

    def make(weights):
        return optim.AdamW([it for it in weights if it.numel()], 0.01, fused=fused)

    build = functools.partial(Net, torch.float32)
    assert compare(step, make, 4, 1e-4, build=build)[0].scaler.get_scale() == 4


@table.case
def test_accumulation():
    def step(side):
        side.optimizer.zero_grad()
        for _ in range(3):
            side.loss().backward()
        side.optimizer.step()

    compare(step, backward_passes_per_step=3)


@table.case(make={"rows": adamw, "parameters": Lamb})
def test_gradients_that_are_never_zeroed_add_up(make):
    def step(side):
        side.loss().backward()
        side.optimizer.step()

    compare(step, make)


@table.case
def test_a_closure_and_step_hooks_run_once():
    def step(side):
        calls = []

        def note(optimizer, *_):
            calls.append(optimizer.param_groups[0]["params"] == list(side.model.parameters()))

        def closure():
            side.optimizer.zero_grad()
            side.loss().backward()
            return 7

        optimizer = side.optimizer
        with optimizer.register_step_pre_hook(note), optimizer.register_step_post_hook(note):
            assert optimizer.step(closure) == 7
        assert calls == [True, True]

    compare(step)
    compare(step, Lamb)


class Doubling(hvd.Compression.none):
    compress = staticmethod(lambda tensor: (tensor.flatten().flip(0) * 2, tensor.shape))
    decompress = staticmethod(lambda tensor, shape: tensor.flip(0).view(shape) / 2)


@table.case(compression=[hvd.Compression.fp16, hvd.Compression.bf16, Doubling])
def test_compression(compression):
    compare(make=sgd, tolerance=5e-3, compression=compression)


@table.case(name=["SparseAdam", "Adagrad"], as_dense=[False, True])
def test_sparse_gradients(name, as_dense):
    class Table(nn.Embedding):
        def forward(self, batch):
            return (
                super().forward((batch[0][:, 0, 0, 0] * 3 + 5).long().clamp(0, 10)).square().mean()
            )

    def build():
        torch.manual_seed(0)
        return Table(11, 5, sparse=True, device=DEVICE, dtype=torch.float64)

    compare(make=getattr(optim, name), build=build, sparse_as_dense=as_dense)


@table.case
def test_a_process_set():
    team = hvd.add_process_set([0, 2])
    compare(process_set=team)  # Rank 1 trains by itself, as it would unsharded.
    hvd.remove_process_set(team)


@table.case(whole_step=[False, True])
def test_a_compiled_model(whole_step):
    require_pytorch("2.4")
    torch._dynamo.reset()

    def train(model, optimizer, batch):
        optimizer.zero_grad()
        model(batch).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
        optimizer.step()
        return norm

    def step(side):
        side.steps += 1
        model, batch = side.model, batch_of(side.steps, side.rank, side.size)
        if side.size == 1:
            return train(model, side.optimizer, batch)
        if whole_step:
            return torch.compile(train, backend="aot_eager")(model, side.optimizer, batch)
        return train(torch.compile(model, backend="aot_eager"), side.optimizer, batch)

    compare(step, sgd)


# Other uses of `.grad`.

USES = {
    "norm": lambda p: p.grad.norm(),
    "item": lambda p: p.grad[0, 0].item(),
    "copy": lambda p: p.grad.detach().cpu().float().sum(),
    "clone": lambda p: p.grad.data.clone(),
    "scale": lambda p: p.grad.mul_(1),
    "operand": lambda p: torch.zeros_like(p).add_(p.grad),
    "pickle": lambda p: pickle.dumps(p.grad),
    "plain_optimizer": lambda p: optim.SGD([p], 0).step(),
}


@table.case(use=USES)
def test_a_gradient_in_shares_is_never_shown(use):
    def step(side):
        side.optimizer.zero_grad()
        side.loss().backward()
        weight = side.model.first.weight
        for _ in range(2):
            assert (weight.grad.shape, weight.grad.dtype) == (weight.shape, weight.dtype)
            if side.size > 1 and hvd.rank() == 1:
                with pytest.raises(NotImplementedError, match=IN_SHARES):
                    use(weight)
            if _ == 0:
                side.optimizer.step()

    compare(step, steps=2)


@table.case
def test_a_compiled_function_never_takes_a_gradient_in_shares_for_none():
    require_pytorch("2.4")
    torch._dynamo.reset()
    side = Side(sgd, True)

    @torch.compile(backend="aot_eager")
    def total(weights):
        return sum(it.grad.sum() for it in weights if it.grad is not None)

    weights = list(side.model.parameters())
    assert total(weights) == 0
    side.step()
    with pytest.raises(Exception, match=IN_SHARES):
        total(weights)


@table.case
def test_native_code_gets_no_address_for_a_gradient_in_shares():
    require_pytorch("2.4")
    side = Side(sgd, True)
    side.step()
    with pytest.raises(RuntimeError, match="data pointer"):
        side.model.row.grad.data_ptr()


@table.case
def test_synchronize_gives_whole_gradients():
    def step(side):
        side.optimizer.zero_grad()
        side.loss().backward()
        early = side.model.turned.grad
        if side.size > 1:
            side.optimizer.synchronize()
        side.model.row.grad *= 3
        seen = [early.clone(), side.model.convolution.weight.grad.clone()]
        with side.optimizer.skip_synchronize() if side.size > 1 else contextlib.nullcontext():
            side.optimizer.step()
        return [*seen, side.model.row.grad.clone()]

    compare(step, sgd)


@table.case(holder=["list", "views", "buffer"])
def test_gradients_that_the_program_holds_are_whole(holder):
    def step(side):
        weights = [side.model.row, side.model.first.weight]
        if not side.steps:
            flat = torch.zeros(23 + 49, dtype=torch.float64, device=DEVICE)
            for weight, part in zip(weights, flat.split([23, 49]), strict=True):
                weight.grad = part.view_as(weight) if holder == "buffer" else weight.detach() * 0
            side.held = {
                "list": [it.grad for it in weights],
                "views": [it.grad.detach() for it in weights],
                "buffer": [flat],
            }[holder]
        side.optimizer.zero_grad(set_to_none=False)
        side.loss().backward()
        side.optimizer.step()
        return [it.clone() for it in side.held]

    compare(step)


@table.case(when=["between passes", "in a hook"])
def test_gradients_that_the_program_takes_on_the_way_are_whole(when):
    require_pytorch("2.4")  # Before, sharded or not, a copy is reduced and these stay local.

    def step(side):
        held, weight = [], side.model.first.weight

        def take(parameter):
            if when == "in a hook":
                held.append(parameter.grad)

        side.optimizer.zero_grad()
        side.loss().backward()
        if when == "between passes":
            held.append(weight.grad)
        with weight.register_post_accumulate_grad_hook(take):
            side.loss().backward()
        side.optimizer.step()
        return held

    compare(step, backward_passes_per_step=2)


@table.case
def test_assigning_a_gradients_data():
    def step(side):
        side.optimizer.zero_grad()
        side.loss().backward()
        side.model.row.grad.data = torch.ones_like(side.model.row)
        side.optimizer.step()

    compare(step, sgd)


@table.case
def test_ranks_must_clip_alike():
    side = Side(sgd, True)
    side.loss().backward()
    nn.utils.clip_grad_norm_(side.model.parameters(), 1e-4 * (1 + hvd.rank()))
    with pytest.raises(AssertionError, match="in different ways"):
        side.optimizer.step()


@table.case
def test_zeroing_in_place_gathers_nothing_and_a_model_can_be_converted():
    require_pytorch("2.4")
    side = Side(sgd, True)
    for _ in range(3):
        side.optimizer.zero_grad(set_to_none=False)
        side.loss().backward()
        side.optimizer.step()
        assert "in shares" in repr(side.model.row.grad)
    side.model.float().cpu()
    assert (side.model.row.grad.dtype, side.model.row.grad.is_cpu) == (torch.float32, True)
    side.optimizer.zero_grad(set_to_none=False)
    assert_equal(side.model.row.grad, torch.zeros(1, 23))


@table.case
def test_local_gradients_must_be_equal():
    side = Side(sgd, True, backward_passes_per_step=2)
    side.loss().backward()
    with pytest.raises(NotImplementedError, match="own grad"), side.optimizer.skip_synchronize():
        side.optimizer.step()


@table.case(setting=["lr", "weight_decay"], form=[float, torch.tensor])
def test_settings_must_be_equal(setting, form):
    require_pytorch("2.4", form is not float)
    side = Side(sgd, True)
    side.optimizer.param_groups[0][setting] = form(0.1 + hvd.rank())
    with pytest.raises(HorovodMismatchError, match="different learning rates"):
        side.step()


# Master weights and state_dicts.


@table.case(make={"rows": adamw, "parameters": Subclass}, dtype=[torch.bfloat16, torch.float16])
def test_master_weights_keep_updates_that_16_bits_would_lose(make, dtype):
    def run(steps, loaded=None):
        weight = nn.Parameter(torch.ones(5, 3, dtype=dtype, device=DEVICE))
        optimizer = hvd.DistributedOptimizer(make([weight]), sharded=True, master_weights=True)
        optimizer.param_groups[0]["lr"] = 1e-4
        if loaded:
            weight.data.copy_(loaded[0])
            optimizer.load_state_dict(loaded[1])
        for _ in range(steps):
            optimizer.zero_grad()
            (weight * 0.25).sum().backward()
            optimizer.step()
        return weight.detach(), optimizer.full_state_dict()

    wide = nn.Parameter(torch.ones(5, 3, device=DEVICE))
    plain = make([wide])
    plain.param_groups[0]["lr"] = 1e-4
    for _ in range(30):
        wide.grad = torch.full_like(wide, 0.25)
        plain.step()
    weight, full = run(15, run(15))
    assert weight.max() < 1
    assert_equal(weight, wide.detach().to(dtype))
    assert_close(full["state"][0], plain.state[wide] | {"master_weight": wide.detach()}, 1e-6)
    # The weights count, not their master, once the program has written to them.
    assert run(1, (weight * 4, full))[0].min() > 3.9


@table.case
def test_float16_with_master_weights_and_a_loss_scaler():
    require_pytorch("2.4")
    weight = nn.Parameter(torch.ones(6, dtype=torch.float16, device=DEVICE))
    plain = optim.SGD([weight], 1, fused=True)
    optimizer = hvd.DistributedOptimizer(plain, sharded=True, master_weights=True)
    scaler = torch.amp.GradScaler(DEVICE, init_scale=1024)
    scaler.scale(weight.float().sum() * 2**-20).backward()
    scaler.step(optimizer)
    assert (optimizer.full_state_dict()["state"][0]["master_weight"] == 1 - 2**-20).all()


@table.case(make={"rows": adamw, "parameters": Lamb}, loader=["all", "root"])
def test_the_full_state_goes_to_a_plain_optimizer_and_back(make, loader):
    sharded, alone = compare(make=make)
    file = io.BytesIO()
    torch.save(sharded.optimizer.full_state_dict(), file)
    file.seek(0)
    alone.optimizer.load_state_dict(torch.load(file))
    alone.step()
    sharded.model.load_state_dict(alone.model.state_dict())
    if loader == "all" or hvd.rank() == 0:
        sharded.optimizer.load_state_dict(copy.deepcopy(alone.optimizer.state_dict()))
    if loader == "root":
        hvd.broadcast_optimizer_state(sharded.optimizer, 0)
    sharded.steps += 1
    for side in (sharded, alone):
        side.step()
    hvd.broadcast_optimizer_state(sharded.optimizer, 1)
    for side in (sharded, alone):
        side.step()
    assert_alike(sharded, alone)


@table.case
def test_a_state_that_one_rank_loads_alone_is_refused():
    sharded, alone = compare()
    if hvd.rank() == 0:
        sharded.optimizer.load_state_dict(alone.optimizer.state_dict())
    with pytest.raises(HorovodMismatchError, match="broadcast_optimizer_state"):
        sharded.step()


@table.case
def test_one_rank_cannot_save_its_share_as_the_state():
    side = Side(adamw, True)
    assert side.optimizer.state_dict()["state"] == {}
    side.step()
    ways = [
        side.optimizer.state_dict,
        side.plain.state_dict,
        functools.partial(pickle.dumps, side.optimizer),
        functools.partial(copy.deepcopy, side.optimizer),
        lambda: side.optimizer.state[side.model.row],
    ]
    for way in ways if hvd.rank() == 0 else ():
        with pytest.raises(NotImplementedError, match="full_state_dict"):
            way()
    with pytest.raises(ValueError, match="parameter group"):
        side.optimizer.load_state_dict({"state": {}, "param_groups": []})
    assert side.optimizer.full_state_dict()["state"][0]["step"] == 1
    assert_job_goes_on()


@table.case(layouts=["localhost:1"])
def test_a_lone_rank_has_the_whole_state():
    sharded, alone = compare()
    assert_close(sharded.optimizer.state_dict()["state"], alone.optimizer.state_dict()["state"])
    assert_close(sharded.model.row.grad, alone.model.row.grad)


@table.case
def test_join_is_refused():
    side = Side(sgd, True)
    side.step()
    if hvd.rank() > 0:
        with pytest.raises(HorovodMismatchError, match="join"):
            side.step()
    hvd.join()


def bytes_of_steps():
    """What this host sends for some steps with clipping: unsharded, and then sharded."""
    start()

    def sent():
        hvd.barrier()
        count = int(Path("/proc/net/dev").read_text().split("eth0:")[1].split()[8])
        hvd.barrier()
        return count

    totals = []
    for sharded in (False, True):
        model = nn.Sequential(*(nn.Linear(701, 701) for _ in range(4))).to(DEVICE)
        optimizer = hvd.DistributedOptimizer(adamw(model.parameters()), sharded=sharded)
        for step in range(4):
            if step == 1:
                before = sent()
            optimizer.zero_grad()
            model(torch.ones(701, device=DEVICE)).sum().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
        totals.append(sent() - before)
    return totals


@pytest.mark.root
@pytest.mark.parametrize("slots", [(2, 2), (2, 1, 1)], ids=str)
def test_no_more_bytes_travel_between_hosts(slots):
    with Cluster(len(slots)) as cluster:
        totals = cluster.run(bytes_of_steps, hosts=cluster.host_list(*slots)).values
    firsts = [totals[sum(slots[:host])] for host in range(len(slots))]
    unsharded, sharded = map(sum, zip(*firsts, strict=True))
    assert 0.9 * unsharded < sharded < 1.02 * unsharded  # TCP's resends vary.
