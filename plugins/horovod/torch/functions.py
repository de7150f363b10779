"""Makes the ranks' models and optimizers equal to the root's."""

import collections
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from horovod.common.agreement import Comparison, fingerprint, raise_together
from horovod.common.exceptions import HorovodMismatchError
from horovod.common.objects import allgather_object, broadcast_object
from horovod.common.runtime import runtime
from horovod.torch.pickling import broadcast_in_place, broadcast_value
from horovod.torch.sharded.optimizer import sharded_of


def _named(params: Any) -> dict[str, Tensor]:
    if isinstance(params, torch.nn.Module):
        params = params.state_dict()
    if isinstance(params, Mapping):
        params = params.items()
    elif isinstance(params, Tensor) or not isinstance(params, Iterable):
        raise ValueError(f"expected a state_dict, or named or plain tensors, not {type(params)}")
    named: dict[str, Tensor] = {}
    for index, item in enumerate(params):
        name, tensor = item if isinstance(item, tuple) and len(item) == 2 else (None, item)
        name = f"parameter.{index}" if name is None else str(name)
        if not isinstance(tensor, Tensor):
            raise ValueError(
                f"{name} is a {type(tensor).__name__}, not a tensor: use broadcast_object() for it"
            )
        if named.setdefault(name, tensor) is not tensor:
            raise ValueError(f"two tensors are named {name}: broadcast each model on its own")
    return named


def _refuse_other_names(named: Mapping[str, Tensor], root_rank: int) -> None:
    roots = broadcast_object(set(named), root_rank, "parameters.names")
    mine = sorted(roots - set(named))[:10], sorted(set(named) - roots)[:10]
    for rank, (missing, extra) in enumerate(allgather_object(mine, "parameters.differences")):
        if missing or extra:
            raise HorovodMismatchError(
                f"broadcast_parameters(): compared with rank {root_rank}, "
                f"rank {rank} lacks {missing} and has in addition {extra}"
            )


def _materialize(named: Mapping[str, Tensor], root_rank: int) -> None:
    """Gives the tensors of lazy modules that have not run yet the root's shapes."""
    mine = {name: (t.shape, t.dtype) for name, t in named.items() if not is_lazy(t)}
    roots = broadcast_object(mine, root_rank, "parameters.shapes")
    if unknown := sorted(set(named) - set(roots)):
        raise ValueError(f"{unknown[:10]} have no values on rank {root_rank}: run the model once")
    for name, tensor in named.items():
        if is_lazy(tensor):
            tensor.materialize(roots[name][0], dtype=roots[name][1])


def broadcast_parameters(params: Any, root_rank: int) -> None:
    """Overwrites, in place, a state_dict or any iterable of tensors or of (name, tensor)."""
    named = _named(params)
    summary = fingerprint(sorted(named)), any(map(is_lazy, named.values()))
    names, (_, some_are_lazy) = Comparison("parameters.summary", summary).ranges()
    if names[0] != names[1]:
        _refuse_other_names(named, root_rank)
    if some_are_lazy:
        _materialize(named, root_rank)
    broadcast_in_place(named.items(), root_rank)


class _Member(NamedTuple):
    """Describes a parameter in an optimizer's group."""

    name: str | None
    shape: tuple[int, ...] | None  # None if the optimizer has no state for the parameter.


def _members(optimizer: Any, model: torch.nn.Module | None) -> list[list[_Member]]:
    names = dict(getattr(optimizer, "_parameter_names", {}))
    for group in optimizer.param_groups:
        names.update(zip(group["params"], group.get("param_names", ()), strict=False))
    if model is not None:
        names.update((parameter, name) for name, parameter in model.named_parameters())
    return [
        [
            _Member(names.get(p), tuple(p.shape) if optimizer.state.get(p) else None)
            for p in group["params"]
        ]
        for group in optimizer.param_groups
    ]


def _in_roots_order(
    groups: Sequence[dict[str, Any]], mine: list[list[_Member]], roots: list[list[_Member]]
) -> list[Tensor]:
    """This rank's parameters, matched with the root's by name if they have the same names."""
    sizes, root_sizes = list(map(len, mine)), list(map(len, roots))
    if sizes != root_sizes:
        raise ValueError(f"the optimizer's groups have {sizes} parameters, the root's {root_sizes}")
    parameters = [parameter for group in groups for parameter in group["params"]]
    names, root_names = ([m.name for m in itertools.chain(*each)] for each in (mine, roots))
    if len(set(names)) == len(names) and collections.Counter(names) == collections.Counter(
        root_names
    ):
        for index, (own, theirs) in enumerate(zip(mine, roots, strict=True)):
            if {m.name for m in own} != {m.name for m in theirs}:
                raise ValueError(
                    f"the optimizer's group {index} has other parameters than the root's"
                )
        by_name = dict(zip(names, parameters, strict=True))
        parameters = [by_name[name] for name in root_names]
    for index, (parameter, root) in enumerate(
        zip(parameters, itertools.chain(*roots), strict=True)
    ):
        if root.shape is not None and not is_lazy(parameter) and parameter.shape != root.shape:
            raise ValueError(
                f"the optimizer's parameter {root.name or index} has the shape "
                f"{list(parameter.shape)}, the root's {list(root.shape)}"
            )
    return parameters


def broadcast_optimizer_state(
    optimizer: torch.optim.Optimizer, root_rank: int, model: torch.nn.Module | None = None
) -> None:
    """Gives every rank the root's state and hyperparameters. `model` only supplies names."""
    if isinstance(optimizer, torch.optim.LBFGS):
        raise ValueError("cannot broadcast torch.optim.LBFGS state")
    if sharded := sharded_of(optimizer):
        if not broadcast_object(sharded.shares.is_whole, root_rank, "optimizer_state.is_whole"):
            with sharded.shares.showing():
                broadcast_plain_state(optimizer, root_rank, model)
            sharded.take_state_from(root_rank)
            return
        if not sharded.shares.is_whole:
            sharded.shares.forget()
    broadcast_plain_state(optimizer, root_rank, model)


def broadcast_plain_state(
    optimizer: torch.optim.Optimizer, root_rank: int, model: torch.nn.Module | None = None
) -> None:
    groups, mine = optimizer.param_groups, _members(optimizer, model)
    roots = broadcast_object(mine, root_rank, "optimizer_state.groups")
    with raise_together("optimizer_state.fits"):
        known: dict[Any, Tensor] = dict(enumerate(_in_roots_order(groups, mine, roots)))
    if runtime.topology.rank == root_rank:
        settings = [{k: v for k, v in group.items() if k != "params"} for group in groups]
        broadcast_value((settings, dict(optimizer.state)), root_rank, "optimizer_state", known)
        return
    optimizer.state.clear()  # First, so that two copies never exist at once.
    settings, state = broadcast_value(None, root_rank, "optimizer_state", known)
    optimizer.state.update(state)
    for group, values in zip(groups, settings, strict=True):
        if set(values.get("param_names", ())) == set(group.get("param_names", ())):
            values.pop("param_names", None)  # This rank's may be in another order.
        group.update(values)
