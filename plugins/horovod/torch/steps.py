"""Blocking collectives on lists of tensors, from which the differentiable ones are built."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from horovod.common.constants import ALLGATHER, ALLREDUCE, REDUCESCATTER
from horovod.common.runtime import runtime
from horovod.torch.tensors import resolved, results


def allreduce(tensors: Sequence[Tensor], name: str | None, *settings: Any) -> Sequence[Tensor]:
    """`settings` are the process set's id, and optionally the operation and the two factors."""
    outputs = [torch.empty_like(tensor) for tensor in tensors]
    runtime.session.run(ALLREDUCE, list(map(resolved, tensors)), outputs, name, *settings)
    return outputs


def allgather(tensors: Sequence[Tensor], name: str | None, set_id: int | None) -> Sequence[Tensor]:
    done = runtime.session.run(ALLGATHER, list(map(resolved, tensors)), None, name, set_id)
    return results(done, len(tensors))


def reducescatter(tensors: Sequence[Tensor], name: str | None, *settings: Any) -> Sequence[Tensor]:
    """`settings` are as for allreduce()."""
    done = runtime.session.run(REDUCESCATTER, list(map(resolved, tensors)), None, name, *settings)
    return results(done, len(tensors))
