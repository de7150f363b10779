"""A sharded optimizer's state in the plain optimizer's format."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from horovod.common.shares.parts import Part
from horovod.torch.sharded.state import Shares


def load(
    optimizer: torch.optim.Optimizer, shares: Shares, by_rows: bool, *args: Any, **kwargs: Any
) -> Any:
    """PyTorch gives the state its parameter's dtype and device, so it is shown other parameters.

    Master weights thus stay in float32, and a GPU never holds the whole of a state cut by rows.
    """
    lists = [group["params"] for group in optimizer.param_groups]
    real = [list(each) for each in lists]
    originals: dict[Any, Tensor] = {}
    for each in lists:
        for index, parameter in enumerate(each):
            if by_rows or shares.has_master(parameter):
                dtype = torch.float32 if shares.has_master(parameter) else parameter.dtype
                blank = torch.empty([], dtype=dtype, device="cpu" if by_rows else parameter.device)
                each[index] = blank.expand(parameter.size())
                originals[each[index]] = parameter
    try:
        result = optimizer.load_state_dict(*args, **kwargs)
    finally:
        for each, parameters in zip(lists, real, strict=True):
            each[:] = parameters
    state = {originals.get(key, key): entry for key, entry in optimizer.state.items()}
    shares.forget()
    optimizer.state = collections.defaultdict(dict, state)
    for group, parameters in zip(optimizer.param_groups, real, strict=True):
        group["params"][:] = parameters
        for parameter in parameters if by_rows else ():
            _move_scalars(state.get(parameter, {}), parameter.device, group)
    return result


def _move_scalars(entry: dict[str, Any], device: torch.device, group: Mapping[str, Any]) -> None:
    """To where PyTorch's own load_state_dict() puts them."""
    counts_on_device = group.get("capturable") or group.get("fused")
    for name, value in entry.items():
        if isinstance(value, Tensor) and not value.ndim and (name != "step" or counts_on_device):
            entry[name] = value.to(device)


def completed(rest: dict[str, Any], names: Sequence[str], parts: Sequence[Part]) -> dict[str, Any]:
    """`rest` is a state_dict without the parameters' state, and `names` are in its order."""
    values = {part.key: part.values for part in parts}
    numbers = [number for group in rest["param_groups"] for number in group["params"]]
    pairs = zip(numbers, names, strict=True)
    state = {number: values[name] for number, name in pairs if name in values}
    return rest | {"state": state | rest["state"]}
