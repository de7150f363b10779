"""The collectives. Each has finished when it returns, so `priority` has no effect."""

from collections.abc import Sequence
from typing import Any

import mxnet as mx
import numpy as np

from horovod.common import basics
from horovod.common.arrays import Collective
from horovod.common.basics import *  # noqa: F403
from horovod.common.constants import (
    ALLGATHER,
    ALLREDUCE,
    ALLTOALL,
    BROADCAST,
    REDUCESCATTER,
    Average,
)
from horovod.common.process_sets import ProcessSet, global_process_set
from horovod.common.util import resolve_op

__all__ = [
    *basics.__all__,
    *("allreduce", "allreduce_", "grouped_allreduce", "grouped_allreduce_", "alltoall"),
    *("allgather", "grouped_allgather", "broadcast", "broadcast_"),
    *("reducescatter", "grouped_reducescatter"),
]


def _like(tensor: Any, array: Any) -> Any:
    create = mx.np.array if isinstance(tensor, mx.np.ndarray) else mx.nd.array
    with mx.np_shape(True):  # Otherwise a size of 0 means "unknown".
        return create(array, ctx=tensor.context, dtype=array.dtype)


def _shape_of(tensor: Any) -> tuple[int, ...]:
    with mx.np_shape(True):
        return tuple(tensor.shape)


def _run(call: Collective, tensors: Sequence[Any]) -> list[Any]:
    arrays = call.on_arrays([tensor.asnumpy() for tensor in tensors])
    return [_like(tensor, array) for tensor, array in zip(tensors, arrays, strict=True)]


def _run_in_place(call: Collective, tensors: Sequence[Any]) -> Any:
    shapes = [_shape_of(tensor) for tensor in tensors]
    filled = [tensor for tensor, shape in zip(tensors, shapes, strict=True) if all(shape)]
    if all(x.context.device_type == "cpu" and x.stype == "default" for x in filled):
        # Each capsule waits until MXNet's engine is done with the tensor. An empty one has none.
        capsules = [
            tensor.to_dlpack_for_write() if all(shape) else np.empty(shape, tensor.dtype)
            for tensor, shape in zip(tensors, shapes, strict=True)
        ]
        if capsules:
            call.run(capsules, capsules)
    else:
        for tensor, shape, result in zip(tensors, shapes, _run(call, tensors), strict=True):
            if all(shape):
                result.copyto(tensor)
    return tensors


def grouped_allreduce(
    tensors: Sequence[Any],
    average: bool | None = None,
    name: str | None = None,
    priority: int = 0,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    op: int | None = None,
) -> list[Any]:
    op = resolve_op(op, average)
    call = Collective(ALLREDUCE, name, process_set, op, prescale_factor, postscale_factor)
    return _run(call, tensors)


def grouped_allreduce_(
    tensors: Sequence[Any],
    average: bool | None = None,
    name: str | None = None,
    priority: int = 0,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    op: int | None = None,
) -> Any:
    op = resolve_op(op, average)
    call = Collective(ALLREDUCE, name, process_set, op, prescale_factor, postscale_factor)
    return _run_in_place(call, tensors)


def allreduce(tensor: Any, *args: Any, **kwargs: Any) -> Any:
    """Takes the arguments of grouped_allreduce()."""
    return grouped_allreduce([tensor], *args, **kwargs)[0]


def allreduce_(tensor: Any, *args: Any, **kwargs: Any) -> Any:
    return grouped_allreduce_([tensor], *args, **kwargs)[0]


def grouped_allgather(
    tensors: Sequence[Any],
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    return _run(Collective(ALLGATHER, name, process_set), tensors)


def allgather(tensor: Any, *args: Any, **kwargs: Any) -> Any:
    return grouped_allgather([tensor], *args, **kwargs)[0]


def broadcast(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
) -> Any:
    return _run(Collective(BROADCAST, name, process_set, root_rank=root_rank), [tensor])[0]


def broadcast_(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
) -> Any:
    return _run_in_place(Collective(BROADCAST, name, process_set, root_rank=root_rank), [tensor])[0]


def alltoall(
    tensor: Any,
    splits: Any = None,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
) -> Any:
    rows = splits.asnumpy() if isinstance(splits, mx.nd.NDArray) else splits
    output, received = Collective(ALLTOALL, name, process_set).on_arrays([tensor.asnumpy()], rows)
    if splits is None:
        return _like(tensor, output)
    return _like(tensor, output), _like(tensor, received)


def grouped_reducescatter(
    tensors: Sequence[Any],
    op: int = Average,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[Any]:
    call = Collective(REDUCESCATTER, name, process_set, op, prescale_factor, postscale_factor)
    return _run(call, tensors)


def reducescatter(tensor: Any, *args: Any, **kwargs: Any) -> Any:
    return grouped_reducescatter([tensor], *args, **kwargs)[0]
