"""Seeded random training programs, and two ways to run them: on the ranks, and in one process.

A program is a list of steps, each a list of instructions. The one process runs the passes of every
rank, with each loss weighted as the reduction would weight it. Its gradients are always copies of
its own, so it is free of the aliasing that the programs provoke.
"""

import contextlib
import dataclasses
import pprint
import random
import time

import torch
import torch.utils.checkpoint
from torch import nn
from torch_support import DEVICE

import horovod.torch as hvd
from horovod.common.runtime import runtime

SIDE = 3  # Every parameter is a square of this side.


@contextlib.contextmanager
def names_submitted():
    """Lists the names of the collectives that start meanwhile, which run as usual."""
    session, names = runtime.session, []

    class Recorder:
        def __getattr__(self, name):
            return getattr(session, name)

        def submit(self, kind, inputs, outputs, name, *rest):
            names.append(name)
            return session.submit(kind, inputs, outputs, name, *rest)

    runtime.session = Recorder()
    try:
        yield names
    finally:
        runtime.session = session


class SlowIdentity(torch.autograd.Function):
    """Reads its incoming gradient only after reductions have had time to overwrite it."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        time.sleep(0.002)
        return gradient.clone()


# Each takes two parameters, perhaps the same, and this rank's data.
TERMS = {
    "product": lambda a, b, x: (a * x).sin() @ b,
    "linear": lambda a, b, x: nn.functional.linear(x, a, b[0]),
    # The gradients of both are views of one buffer.
    "twins": lambda a, b, x: (a[None] + b[None]) * x,
    "halves": lambda a, b, x: torch.cat([a, b]) * torch.cat([x, x.T]),
    # The gradient of `b` is a view of a buffer from which that of `a` has yet to be computed.
    "table": lambda a, b, x: (SlowIdentity.apply(a * x)[None] + b[None]) * x,
    "expanded": lambda a, b, x: (a + b).sum() * x[0, 0],
    "one": lambda a, b, x: a.square() * x,
    "checkpoint": lambda a, b, x: torch.utils.checkpoint.checkpoint(
        lambda y: y * a, x.clone().requires_grad_(), use_reentrant=True
    ),
}


@dataclasses.dataclass
class Program:
    seed: int
    parameters: int
    op: str
    passes: int
    groups: object
    compression: str
    flat_buffer: bool
    scaler: bool
    steps: list
    sharded: bool = False

    def __str__(self):
        return pprint.pformat(dataclasses.asdict(self), width=140, sort_dicts=False)


def generate(seed, size):
    choose = random.Random(seed)
    count, passes = choose.randint(1, 6), choose.choice([1, 1, 1, 2, 3])
    some = choose.sample(range(count), choose.randint(0, count))
    program = Program(
        seed=seed,
        parameters=count,
        op=choose.choice(["Average", "Sum"]),
        passes=passes,
        groups=choose.choice([None, [], [], 2, [some]]),
        compression=choose.choice(["none", "none", "none", "fp16"]),
        flat_buffer=choose.random() < 0.2,
        scaler=choose.random() < 0.2,
        steps=[],
    )
    for _ in range(3):
        program.steps.append(_generate_step(choose, program, size))
    return program


def sharded(program):
    """Without the writes to reduced gradients, which a sharded optimizer refuses."""
    steps = [[item for item in step if item[0] != "multiply"] for step in program.steps]
    return dataclasses.replace(program, steps=steps, sharded=True)


def _generate_step(choose, program, size):
    everyone, indices = list(range(size)), range(program.parameters)

    def some_ranks():
        return sorted(choose.sample(everyone, choose.randint(1, size)))

    def reads():
        kinds = ["tensor", "inference_mode", "all", "same_value"]
        return [
            ("read", some_ranks(), choose.choice(indices), choose.choice(kinds))
            for _ in range(choose.choice([0, 0, 1, 2]))
        ]

    step = [("zero_grad", choose.choice(["optimizer", "optimizer_keeps", "model"]))]
    used = [[0] * program.parameters for _ in everyone]
    fence = program.scaler or choose.random() < 0.4
    if not program.flat_buffer and not program.scaler and choose.random() < 0.2:
        kind = choose.choice(["same_tensor", "expanded", "overlapping", "columns"])
        step.append(("assign", some_ranks(), kind))
        if kind != "columns":  # Autograd can't add to the others as if they were separate.
            return [*step, *reads(), ("step", "plain")]
    # With Sum, a step that GradScaler skips stays open, so the next step's passes are all reduced.
    skipped = any(item[0] == "unscale" and item[1] for old in program.steps[-1:] for item in old)
    stays_local = not (skipped and program.op == "Sum")
    in_step = True  # Whether all ranks have used the same parameters in each pass.
    same_rounds = program.passes == 1  # Whether every pass so far was a round on every rank.
    for _ in range(choose.randint(1, 4)):
        alike = choose.random() < 0.5
        terms = [
            _generate_terms(choose, program, used[rank])
            for rank in everyone[: 1 if alike else size]
        ]
        if alike:
            fits = all(_fits(program, terms[0], each) for each in used[1:])
            terms += [terms[0] if fits else [] for _ in everyone[1:]]
            for rank in everyone[1:]:
                _count(terms[rank], used[rank])
        in_step &= all(each == terms[0] for each in terms)
        options = choose.choice(["", "", "", "create_graph", "keep"])
        step += [("backward", terms, choose.getrandbits(30), options), *reads()]
        same_rounds &= all(terms)
        if same_rounds and program.seed % 2:
            step.append(("log_loss",))
        if in_step and choose.random() < 0.2:
            step.append(("multiply", choose.choice(indices), choose.choice([0.0, -0.5, 2.0])))
        elif stays_local and max(map(max, used)) < program.passes and choose.random() < 0.3:
            step.append(("multiply_own", some_ranks(), choose.choice(indices), 3.0))
    if fence and not all(map(any, used)):
        step[0] = ("zero_grad", "optimizer_keeps")  # How a rank without a pass learns of the step.
    if program.scaler:
        overflowing = [rank for rank in everyone if any(used[rank]) and choose.random() < 0.15]
        step.append(("unscale", overflowing))
    if fence and choose.random() < 0.8:
        step += [("clip", choose.choice(["norm", "value"])), *reads()]
    ways = ["plain", "plain"] if program.scaler else ["plain", "synchronize", "one_synchronizes"]
    return [*step, ("step", choose.choice(ways))]


def _parameters_of(terms):
    """A reentrant checkpoint adds to its parameter's gradient in a pass of its own."""
    alone = [a for kind, a, _ in terms if kind == "checkpoint"]
    rest = {
        p for kind, a, b in terms if kind != "checkpoint" for p in (a, a if kind == "one" else b)
    }
    return [*alone, *rest]


def _count(terms, used):
    for index in _parameters_of(terms):
        used[index] += 1


def _fits(program, terms, used):
    after = list(used)
    _count(terms, after)
    return max(after) <= program.passes


def _generate_terms(choose, program, used):
    # PyTorch itself adds twice to gradients that share their memory, if further passes follow.
    kinds = [kind for kind in TERMS if kind not in ("twins", "table") or program.passes == 1]
    terms = []
    for _ in range(choose.choice([0, 1, 1, 2, 3])):
        a, b = (choose.randrange(program.parameters) for _ in range(2))
        term = choose.choice(kinds), a, b
        if _fits(program, [*terms, term], used):
            terms.append(term)
    _count(terms, used)
    return terms


def _data(seed, rank):
    generator = torch.Generator().manual_seed(seed + rank)
    return torch.randn(SIDE, SIDE, generator=generator, dtype=torch.float64).to(DEVICE)


def _assigned(kind, count, rank):
    """Gradients whose memory is not their own, for each of `count` parameters."""
    data = _data(7, rank)
    if kind == "same_tensor":
        return [data] * count
    if kind == "expanded":
        return [data[index % SIDE].expand(SIDE, SIDE) for index in range(count)]
    pool = torch.cat([data.flatten() * (1 + index) for index in range(count + 1)])
    if kind == "overlapping":
        return [pool.as_strided((SIDE, SIDE), (2, 1), index) for index in range(count)]
    return list(pool[: count * SIDE * SIDE].view(SIDE, SIDE, count).unbind(2))


class _Run:
    """Each method carries out the instruction of its name."""

    def __init__(self, program):
        self.program = program
        self.weights = [nn.Parameter(_data(1000, index)) for index in range(program.parameters)]
        self.optimizer = torch.optim.SGD(self.weights, lr=0.02, momentum=0.5, weight_decay=0.1)

    def run(self):
        for step in self.program.steps:
            for name, *arguments in step:
                getattr(self, name)(*arguments)
        return torch.stack(self.weights).detach()

    def loss(self, terms, seed, rank):
        x, weights = _data(seed, rank), self.weights
        return sum(TERMS[kind](weights[a], weights[b], x).sum() for kind, a, b in terms)

    def clip(self, kind):
        if kind == "norm":
            nn.utils.clip_grad_norm_(self.weights, 0.5)
        else:
            nn.utils.clip_grad_value_(self.weights, 0.5)


class OneProcess(_Run):
    def __init__(self, program, size):
        super().__init__(program)
        self.share = 1 / size if program.op == "Average" else 1
        self.shape = size, program.parameters, SIDE, SIDE

    def zero_grad(self, how):
        self.by_rank = self.weights[0].new_zeros(self.shape)
        self.is_summed = self.skips = False

    def assign(self, ranks, kind):
        for rank in ranks:
            self.by_rank[rank] = torch.stack(_assigned(kind, len(self.weights), rank))

    def backward(self, terms, seed, options):
        for rank, own in enumerate(terms):
            for weight in self.weights:
                weight.grad = torch.zeros_like(weight)
            if own:
                self.loss(own, seed, rank).backward()
            self.by_rank[rank] += torch.stack([weight.grad for weight in self.weights])

    def read(self, *_):
        pass

    def log_loss(self):
        pass

    def multiply(self, index, factor):
        self.by_rank[:, index] *= factor

    def multiply_own(self, ranks, index, factor):
        self.by_rank[ranks, index] *= factor

    def sum(self):
        if not self.is_summed:
            for weight, total in zip(self.weights, self.by_rank.sum(0), strict=True):
                weight.grad = total * self.share
        self.is_summed = True

    def unscale(self, overflowing):
        self.skips = bool(overflowing)

    def clip(self, kind):
        self.sum()
        super().clip(kind)

    def step(self, how):
        self.sum()
        if not self.skips:
            self.optimizer.step()


class OneRank(_Run):
    def __init__(self, program, reads=True):
        super().__init__(program)
        self.reads, self.kept = reads, []
        groups = program.groups
        if isinstance(groups, list):
            groups = [[self.weights[index] for index in group] for group in groups]
        self.optimizer = hvd.DistributedOptimizer(
            self.optimizer,
            op=getattr(hvd, program.op),
            backward_passes_per_step=program.passes,
            groups=groups,
            compression=getattr(hvd.Compression, program.compression),
            sharded=program.sharded,
        )
        self.scaler = torch.amp.GradScaler(DEVICE, init_scale=4, enabled=program.scaler)
        self.scaler.scale(torch.zeros((), device=DEVICE))
        self.flat = torch.zeros_like(torch.stack(self.weights).detach())
        if program.flat_buffer:
            for weight, view in zip(self.weights, self.flat, strict=True):
                weight.grad = view
        self.remaining = [item for step in program.steps for item in step if item[0] == "unscale"]

    def zero_grad(self, how):
        self.overflows = bool(self.remaining) and hvd.rank() in self.remaining.pop(0)[1]
        if self.program.flat_buffer or how == "optimizer_keeps":
            if how != "model":
                self.optimizer.zero_grad(set_to_none=False)
            else:
                nn.ParameterList(self.weights).zero_grad(set_to_none=False)
        elif how == "optimizer":
            self.optimizer.zero_grad()
        else:
            nn.ParameterList(self.weights).zero_grad()

    def assign(self, ranks, kind):
        if hvd.rank() in ranks:
            gradients = _assigned(kind, len(self.weights), hvd.rank())
            for weight, gradient in zip(self.weights, gradients, strict=True):
                weight.grad = gradient

    def backward(self, terms, seed, options):
        if not (own := terms[hvd.rank()]):
            return
        loss = self.scaler.scale(self.loss(own, seed, hvd.rank()))
        loss = loss * torch.inf if self.overflows else loss
        reentrant = any(kind == "checkpoint" for kind, _, _ in own)
        keeps = options == "keep" and self.program.passes == 1 and not reentrant
        with contextlib.ExitStack() as hooks:
            for weight in self.weights if keeps else ():
                hooks.enter_context(weight.register_hook(self.keep))
            # A graph makes autograd replace `.grad`, which would cut it off from the flat buffer.
            loss.backward(create_graph=options == "create_graph" and not self.program.flat_buffer)

    def keep(self, gradient):
        self.kept.append((gradient.detach(), gradient.detach().clone()))

    def read(self, ranks, index, kind):
        if hvd.rank() in ranks and self.reads:
            with contextlib.suppress(*[NotImplementedError] * self.program.sharded):
                self.read_here(self.weights[index], kind)

    def read_here(self, weight, kind):
        if kind == "all":
            sum(each.grad.norm() for each in self.weights if each.grad is not None)
        elif kind == "same_value":
            weight.grad = weight.grad
        else:
            with torch.inference_mode(kind == "inference_mode"):
                repr(weight.grad is None or weight.grad.sum().item())

    def log_loss(self):
        hvd.allreduce(torch.ones(()), name="loss")

    def multiply(self, index, factor):
        if (gradient := self.weights[index].grad) is not None:
            gradient.data.mul_(factor)

    def multiply_own(self, ranks, index, factor):
        if hvd.rank() in ranks:
            self.multiply(index, factor)

    def unscale(self, overflowing):
        self.scaler.unscale_(self.optimizer)

    def step(self, how):
        if how == "synchronize":
            self.optimizer.synchronize()
            with self.optimizer.skip_synchronize():
                self.optimizer.step()
        else:
            if how == "one_synchronizes" and hvd.rank() == 0:
                self.optimizer.synchronize()
            self.scaler.step(self.optimizer)
            self.scaler.update()
        while self.kept:
            torch.testing.assert_close(*self.kept.pop(), rtol=0, atol=0, equal_nan=True)
        for weight, view in zip(self.weights, self.flat, strict=True):
            assert not self.program.flat_buffer or weight.grad.data_ptr() == view.data_ptr()
        if not self.program.flat_buffer and any(
            not weight.grad.is_contiguous() or weight.grad._base is not None
            for weight in self.weights
        ):
            for weight in self.weights:  # Assigned views must not outlast their step.
                weight.grad = weight.grad.detach().clone()
