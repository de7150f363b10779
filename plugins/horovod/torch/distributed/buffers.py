"""Fits the tensors of torch.distributed's calls to hvd's, which differ in shape and number."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from horovod.common._native import Op
from horovod.common.exceptions import HorovodMismatchError
from horovod.torch.tensors import resolved


def as_list(tensors: Tensor | Sequence[Tensor]) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def is_one_cpu_tensor(tensors: Any) -> bool:
    is_one = type(tensors) is list and len(tensors) == 1
    return is_one and tensors[0].is_cpu and not tensors[0].is_sparse


def flattened(tensor: Tensor) -> Tensor:
    return resolved(tensor.detach()).reshape(-1)


def joined(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([flattened(tensor) for tensor in tensors])


def fill(outputs: Sequence[Tensor], values: Tensor) -> None:
    for output, part in zip(outputs, values.split([o.numel() for o in outputs]), strict=True):
        output.copy_(part.view(output.shape))


def targets_for(outputs: Sequence[Tensor]) -> tuple[list[Tensor], Callable[[Op], object] | None]:
    """Flat tensors to receive into, and a function that copies them to `outputs`, if need be."""
    flat = [flattened(output) for output in outputs]
    pairs = [(o, f) for o, f in zip(outputs, flat, strict=True) if o.data_ptr() != f.data_ptr()]

    def copy_back(_: Op) -> None:
        for output, copy in pairs:
            fill([output], copy)

    return flat, copy_back if pairs else None


def in_elements(splits: list[int], tensor: Tensor) -> list[int]:
    row = math.prod(tensor.shape[1:])
    return [rows * row for rows in splits]


def check_received(op: Op, expected: list[int]) -> None:
    if (received := list(op.received_splits())) != expected:
        raise HorovodMismatchError(f"the ranks sent {received} elements, instead of {expected}")
