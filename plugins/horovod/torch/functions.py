"""Makes the ranks' models and optimizers equal to the root's."""

import io
import pickle
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from horovod.common.constants import BROADCAST, GLOBAL_SET_ID, NO_REDUCTION
from horovod.common.objects import broadcast_object
from horovod.common.runtime import runtime

# Well below libhvd's limit on operations in flight.
_BATCH = 4096


def _named(params: Any) -> list[tuple[str, Tensor]]:
    if isinstance(params, torch.nn.Module):
        params = params.state_dict()
    if isinstance(params, Mapping):
        params = params.items()
    elif isinstance(params, Tensor) or not isinstance(params, Iterable):
        raise ValueError(f"expected a state_dict, or named or plain tensors, not {type(params)}")
    named = []
    for index, item in enumerate(params):
        name, tensor = item if isinstance(item, tuple) and len(item) == 2 else (None, item)
        name = f"parameter.{index}" if name is None else str(name)
        if not isinstance(tensor, Tensor):
            raise ValueError(
                f"{name} is a {type(tensor).__name__}, not a tensor: use broadcast_object() for it"
            )
        named.append((name, tensor))
    return named


def broadcast_parameters(params: Any, root_rank: int) -> None:
    """Overwrites, in place, a state_dict or any iterable of tensors or of (name, tensor)."""
    named = _named(params)
    if len(named) > _BATCH:  # The ranks' batches must hold the same names.
        named.sort(key=lambda pair: pair[0])
    session, settings = runtime.session, (GLOBAL_SET_ID, *NO_REDUCTION, root_rank)
    for start in range(0, len(named), _BATCH):
        batch = named[start : start + _BATCH]
        session.wait_all([session.submit(BROADCAST, t, t, name, *settings) for name, t in batch])


def _pickle_without_tensors(value: Any, parameters: list[Tensor]) -> tuple[bytes, list[Tensor]]:
    """Parameters become their positions. Dense tensors become layouts, and are set aside."""
    import cloudpickle

    positions = {id(parameter): index for index, parameter in enumerate(parameters)}
    tensors: list[Tensor] = []

    class Pickler(cloudpickle.Pickler):
        def persistent_id(self, item: Any) -> Any:
            if not isinstance(item, Tensor):
                return None
            if id(item) in positions:
                return "parameter", positions[id(item)]
            # The receiver's GPU is that of a parameter which shares this tensor's GPU here.
            near = (i for i, parameter in enumerate(parameters) if parameter.device == item.device)
            neighbour = None if item.is_cpu else next(near, 0)
            if item.layout != torch.strided:
                return "sparse", neighbour, cloudpickle.dumps(item.cpu())
            tensors.append(item)
            # Fused optimizers rely on state that is laid out like its parameter.
            strides = torch.empty_like(item, device="meta").stride()
            return "dense", neighbour, tuple(item.shape), strides, item.dtype

    file = io.BytesIO()
    Pickler(file).dump(value)
    return file.getvalue(), tensors


def _unpickle_with_blanks(data: bytes, parameters: list[Tensor]) -> tuple[Any, list[Tensor]]:
    tensors: list[Tensor] = []

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, record: Any) -> Tensor:
            kind, position, *details = record
            if kind == "parameter":
                return parameters[position]
            device = "cpu" if position is None else parameters[position].device
            if kind == "sparse":
                return pickle.loads(details[0]).to(device)
            shape, strides, dtype = details
            tensors.append(torch.empty_strided(shape, strides, dtype=dtype, device=device))
            return tensors[-1]

    return Unpickler(io.BytesIO(data)).load(), tensors


def broadcast_optimizer_state(
    optimizer: torch.optim.Optimizer, root_rank: int, model: torch.nn.Module | None = None
) -> None:
    """Gives every rank the root's state and hyperparameters. `model` is not needed."""
    if isinstance(optimizer, torch.optim.LBFGS):
        raise ValueError("cannot broadcast torch.optim.LBFGS state")
    groups = optimizer.param_groups
    parameters = [parameter for group in groups for parameter in group["params"]]
    is_root = runtime.started and runtime.topology.rank == root_rank
    data, tensors = b"", list[Tensor]()
    if is_root:
        settings = [{k: v for k, v in group.items() if k != "params"} for group in groups]
        data, tensors = _pickle_without_tensors((settings, dict(optimizer.state)), parameters)
    sizes = [len(group["params"]) for group in groups]
    root_sizes, data = broadcast_object((sizes, data), root_rank, "optimizer_state")
    if sizes != root_sizes:
        raise ValueError(
            f"the optimizer's groups have {sizes} parameters here, "
            f"but {root_sizes} on rank {root_rank}"
        )
    if not is_root:
        optimizer.state.clear()  # First, so that two copies never exist at once.
        (settings, state), tensors = _unpickle_with_blanks(data, parameters)
    broadcast_parameters(((f"optimizer_state.{i}", t) for i, t in enumerate(tensors)), root_rank)
    if not is_root:
        optimizer.state.update(state)
        for group, values in zip(groups, settings, strict=True):
            group.update(values)
