"""Finds out whether an optimizer can be sharded, and how finely."""

import collections
import copy
import itertools
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, optim
from torch.nn import Parameter
from torch.utils._pytree import tree_flatten

# Each element's update depends only on that element's gradient and state. Subclasses may differ.
_ELEMENTWISE = (
    *(optim.SGD, optim.ASGD, optim.Adadelta, optim.Adagrad, optim.RMSprop, optim.Rprop),
    *(optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
)
_TRIAL_STEPS = 10
_TRIAL_LENGTH = 4  # Of each dimension.


def shards_by_rows(optimizer: optim.Optimizer) -> bool:
    """Otherwise it shards by parameter. Raises if it can't even do that."""
    if isinstance(optimizer, optim.LBFGS):
        _refuse(optimizer, "it treats all parameters as one vector")
    if any(group.get("differentiable") for group in optimizer.param_groups):
        _refuse(optimizer, "autograd can't follow a differentiable step to other ranks")
    if type(optimizer) in _ELEMENTWISE:
        return True
    if any(isinstance(value, optim.Optimizer) for value in vars(optimizer).values()):
        _refuse(optimizer, "it wraps another optimizer. Shard that one, and wrap the result")
    if type(optimizer).__module__.startswith("torch.optim."):
        return False
    try:
        obstacle = _obstacle(optimizer)
    except Exception as error:
        warnings.warn(
            f"hvd shards {type(optimizer).__name__} by parameter, which is right only if no "
            "parameter's update depends on another parameter. It could not check that, because a "
            f"trial on small tensors raised {error!r}.",
            stacklevel=4,
        )
        return False
    if obstacle:
        _refuse(optimizer, f"in a trial on small tensors, {obstacle}")
    return False


def _refuse(optimizer: optim.Optimizer, reason: str) -> None:
    raise NotImplementedError(f"{type(optimizer).__name__} can't be sharded: {reason}.")


class _Outcome(NamedTuple):
    moves: list[Tensor]  # Of each parameter.
    rest: list[float]  # The numbers that the optimizer keeps outside its parameters' state.


def _obstacle(optimizer: optim.Optimizer) -> str | None:
    """Looks at what changes when half of the parameters have no gradients."""
    kinds = [it.ndim for group in optimizer.param_groups for it in group["params"]]
    counters: dict[int, Iterator[int]] = collections.defaultdict(itertools.count)
    # Every other parameter is often a bias, so the second split parts those of each kind.
    for sides in [n % 2 for n in range(len(kinds))], [next(counters[it]) % 2 for it in kinds]:
        together, again = (_trial(optimizer, sides, {0, 1}, seed) for seed in (0, 1))
        for side in set(sides):
            apart = _trial(optimizer, sides, {side}, seed=0)
            expected, noisy, actual = (
                torch.cat([move for move, its in zip(it.moves, sides, strict=True) if its == side])
                for it in (together, again, apart)
            )
            if (actual - expected).norm() > 1e-3 * expected.norm() + 10 * (noisy - expected).norm():
                return (
                    "one parameter's update depended on the others, as with a global gradient "
                    "norm. If it has an option for that, turn it off, and call clip_grad_norm_()"
                )
            if together.rest == again.rest != apart.rest:
                return "it kept some of its parameters' state outside optimizer.state[parameter]"
    return None


def _trial(optimizer: optim.Optimizer, sides: list[int], trained: set[int], seed: int) -> _Outcome:
    """Steps a miniature, with gradients on the `trained` sides. `seed` is for its own draws."""
    generator = torch.Generator().manual_seed(0)

    def draw(like: Tensor) -> Tensor:
        return torch.randn(like.shape, generator=generator, device="cpu").to(like)

    miniature, parameters = _miniature(optimizer)
    starts, trends = [0.01 * draw(it) for it in parameters], list(map(draw, parameters))
    for parameter, start in zip(parameters, starts, strict=True):
        parameter.detach().copy_(start)
    gpus = sorted({it.get_device() for it in parameters if it.is_cuda})
    with torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            torch.cuda.default_generators[gpu].manual_seed(seed)
        for _ in range(_TRIAL_STEPS):
            # Sizes that vary show a shared norm even to an optimizer that divides by the size.
            sizes = (10 ** (2 * torch.rand(2, generator=generator, device="cpu") - 1)).tolist()
            for parameter, trend, side in zip(parameters, trends, sides, strict=True):
                gradient = (trend + 0.5 * draw(parameter)) * sizes[side]
                parameter.grad = gradient if side in trained else None
            type(optimizer).step.__wrapped__(miniature)  # type: ignore[attr-defined]
    pairs = zip(parameters, starts, strict=True)
    moves = [(parameter.detach() - start).flatten().cpu() for parameter, start in pairs]
    common = {key: it for key, it in miniature.state.items() if not isinstance(key, Tensor)}
    leaves = tree_flatten(vars(miniature) | {"state": common})[0]
    rest = [it for it in leaves if isinstance(it, float | int)]
    tensors = [it for it in leaves if isinstance(it, Tensor) and not isinstance(it, Parameter)]
    return _Outcome(moves, rest + [it.detach().abs().sum().item() for it in tensors])


def _miniature(optimizer: optim.Optimizer) -> tuple[optim.Optimizer, list[Tensor]]:
    """A copy for small parameters. Of the state it has only what the constructor may have made."""
    memo: dict[int, Any] = {}
    parameters = []
    state: dict[Any, Any] = collections.defaultdict(dict)
    for real in (it for group in optimizer.param_groups for it in group["params"]):
        corner = tuple(slice(_TRIAL_LENGTH) for _ in real.size())
        dtype = torch.promote_types(real.dtype, torch.float32)
        small = memo[id(real)] = Parameter(real.detach()[corner].to(dtype, copy=True))
        vars(small).update(vars(real))
        parameters.append(small)
        entry = optimizer.state.get(real, {})
        tensors = [it for it in entry.values() if isinstance(it, Tensor) and it.ndim]
        if entry and all(it.shape == real.shape for it in tensors):
            memo.update((id(it), it[corner].to(dtype, copy=True)) for it in tensors)
            state[small] = copy.deepcopy(entry, memo)
    miniature = object.__new__(type(optimizer))
    memo[id(optimizer)], memo[id(optimizer.state)] = miniature, state
    for name, value in vars(optimizer).items():
        if name.endswith("_hooks"):
            memo[id(value)] = collections.OrderedDict()
        if name != "step":  # A scheduler's, which would step the real optimizer.
            vars(miniature)[name] = copy.deepcopy(value, memo)
    for group in miniature.param_groups:
        if isinstance(group.get("lr"), float | int):
            group["lr"] = max(group["lr"], 0.01)  # A warm-up begins at 0.
    return miniature, parameters
