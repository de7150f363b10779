"""Finds out whether an optimizer can be sharded, and how finely."""

import collections
import copy
import warnings
from typing import Any

import torch
from torch import Tensor, optim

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
        is_coupled = _couples_parameters(optimizer)
    except Exception as error:
        warnings.warn(
            f"hvd shards {type(optimizer).__name__} by parameter, which is right only if no "
            "parameter's update depends on another parameter. It could not check that, because a "
            f"trial on small tensors raised {error!r}.",
            stacklevel=4,
        )
        return False
    if is_coupled:
        _refuse(
            optimizer,
            "in a trial on small tensors, one parameter's update depended on the others, as with "
            "a global gradient norm. If it has an option for that, turn it off, and call "
            "clip_grad_norm_() instead",
        )
    return False


def _refuse(optimizer: optim.Optimizer, reason: str) -> None:
    raise NotImplementedError(f"{type(optimizer).__name__} can't be sharded: {reason}.")


def _couples_parameters(optimizer: optim.Optimizer) -> bool:
    """Whether half of the parameters move differently when the other half have no gradients."""
    together, again = _trial(optimizer, {0, 1}, seed=0), _trial(optimizer, {0, 1}, seed=1)
    for half in 0, 1:
        if expected := together[half::2]:
            moves = [torch.cat(it[half::2]) for it in (again, _trial(optimizer, {half}, seed=0))]
            noise, difference = ((it - torch.cat(expected)).norm() for it in moves)
            if difference > 1e-3 * torch.cat(expected).norm() + 10 * noise:
                return True
    return False


def _trial(optimizer: optim.Optimizer, halves: set[int], seed: int) -> list[Tensor]:
    """How far each parameter of a miniature moves. `seed` is for the optimizer's own draws."""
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
            sizes = 10 ** (2 * torch.rand(2, generator=generator, device="cpu") - 1)
            for number, (parameter, trend) in enumerate(zip(parameters, trends, strict=True)):
                gradient = (trend + 0.5 * draw(parameter)) * sizes[number % 2].item()
                parameter.grad = gradient if number % 2 in halves else None
            type(optimizer).step.__wrapped__(miniature)  # type: ignore[attr-defined]
    pairs = zip(parameters, starts, strict=True)
    return [(parameter.detach() - start).flatten().cpu() for parameter, start in pairs]


def _miniature(optimizer: optim.Optimizer) -> tuple[optim.Optimizer, list[Tensor]]:
    """A copy for small parameters. Of the state it has only what the constructor may have made."""
    memo: dict[int, Any] = {}
    parameters = []
    state: dict[Any, Any] = collections.defaultdict(dict)
    for real in (it for group in optimizer.param_groups for it in group["params"]):
        corner = tuple(slice(_TRIAL_LENGTH) for _ in real.size())
        dtype = torch.promote_types(real.dtype, torch.float32)
        small = memo[id(real)] = torch.nn.Parameter(real.detach()[corner].to(dtype, copy=True))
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
