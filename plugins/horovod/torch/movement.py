"""The collectives that move data without reducing it, and those that move none."""

from collections.abc import Iterable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from horovod.common._native import Op
from horovod.common.constants import (
    ALLGATHER,
    ALLTOALL,
    BARRIER,
    BROADCAST,
    CPU,
    GLOBAL_SET_ID,
    JOIN,
    NO_REDUCTION,
)
from horovod.common.process_sets import ProcessSet, global_process_set
from horovod.common.runtime import runtime
from horovod.torch import channels_last, differentiable, shape_check, steps
from horovod.torch.differentiable import Rules
from horovod.torch.handles import track
from horovod.torch.tensors import read_splits, resolved, result, results

Splits: TypeAlias = Tensor | Iterable[int] | None


def allgather(
    tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Tensor:
    """Concatenates the ranks' tensors on dimension 0, whose length may differ."""
    tensor = resolved(tensor)
    if differentiable.is_needed_for(tensor):
        return grouped_allgather([tensor], name, process_set)[0]
    return result(runtime.session.run(ALLGATHER, tensor, None, name, process_set.process_set_id))


def allgather_async(
    tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    set_id = process_set.process_set_id
    return track(
        runtime.session.submit(ALLGATHER, resolved(tensor), None, name, set_id), None, result
    )


def grouped_allgather(
    tensors: Iterable[Tensor], name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[Tensor]:
    group, set_id = list(map(resolved, tensors)), process_set.process_set_id
    if not group:
        return []
    shapes = [tensor.shape for tensor in group]

    def forward(inputs: Sequence[Tensor], name: str | None) -> Sequence[Tensor]:
        return steps.allgather(inputs, name, set_id)

    def gradient(inputs: Sequence[Tensor], name: str | None) -> Sequence[Tensor]:
        rows = [shape[0] for shape in shapes]
        (everyone,) = steps.allgather([torch.tensor([rows], device="cpu")], name, set_id)
        starts = everyone[: process_set.rank()].sum(0).tolist()
        averages = steps.allreduce(inputs, name, set_id)
        return [g.narrow(0, *span) for g, *span in zip(averages, starts, rows, strict=True)]

    def transposed(inputs: Sequence[Tensor], name: str | None) -> Sequence[Tensor]:
        return [whole / len(process_set.ranks) for whole in forward(inputs, name)]

    return list(differentiable.run(Rules(forward, gradient, transposed), group, name, set_id))


def grouped_allgather_async(
    tensors: Iterable[Tensor], name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    group, set_id = list(map(resolved, tensors)), process_set.process_set_id
    started = runtime.session.submit(ALLGATHER, group, None, name, set_id) if group else None
    return track(started, (), lambda done: results(done, len(group)))


def broadcast(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """Returns the root's tensor. `root_rank` is a global rank, even within a process set."""
    tensor = resolved(tensor)
    if differentiable.is_needed_for(tensor):
        return _differentiable_broadcast(tensor, root_rank, name, process_set)
    return _broadcast(tensor, root_rank, name, process_set.process_set_id)


def _broadcast(source: Tensor, root_rank: int, name: str | None, set_id: int | None) -> Tensor:
    output = torch.empty_like(source)
    runtime.session.run(BROADCAST, source, output, name, set_id, *NO_REDUCTION, root_rank)
    return output


def _differentiable_broadcast(
    tensor: Tensor, root_rank: int, name: str | None, process_set: ProcessSet
) -> Tensor:
    set_id = process_set.process_set_id

    def forward(inputs: Sequence[Tensor], name: str | None) -> Sequence[Tensor]:
        return [_broadcast(resolved(inputs[0]), root_rank, name, set_id)]

    def gradient(inputs: Sequence[Tensor], name: str | None) -> Sequence[Tensor]:
        (average,) = steps.allreduce(inputs, name, set_id)
        return [average if runtime.topology.rank == root_rank else average.zero_()]

    def transposed(inputs: Sequence[Tensor], name: str | None) -> Sequence[Tensor]:
        return [forward(inputs, name)[0] / len(process_set.ranks)]

    rules = Rules(forward, gradient, transposed)
    return differentiable.run(rules, [tensor], name, set_id)[0]


def broadcast_(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    set_id = process_set.process_set_id
    runtime.session.run(BROADCAST, tensor, tensor, name, set_id, *NO_REDUCTION, root_rank)
    return tensor


def broadcast_async(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    tensor = resolved(tensor)
    output = torch.empty_like(tensor)
    arguments = name, process_set.process_set_id, *NO_REDUCTION, root_rank
    return track(runtime.session.submit(BROADCAST, tensor, output, *arguments), output)


def broadcast_async_(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    arguments = name, process_set.process_set_id, *NO_REDUCTION, root_rank
    return track(runtime.session.submit(BROADCAST, tensor, tensor, *arguments), tensor)


def _splits_tensor(received: Sequence[int], given: Splits) -> Tensor:
    device = given.device if isinstance(given, Tensor) else "cpu"
    return torch.tensor(received, dtype=torch.int32, device=device)


def alltoall(
    tensor: Tensor,
    splits: Splits = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor | tuple[Tensor, Tensor]:
    """Sends splits[i] rows to member i. With `splits`, also returns the received splits."""
    tensor, sent, set_id = resolved(tensor), read_splits(splits), process_set.process_set_id
    if differentiable.is_needed_for(tensor):
        output, received = _differentiable_alltoall(tensor, sent, name, set_id)
    else:
        done = _alltoall(tensor, sent, name, set_id)
        output, received = result(done), done.received_splits()
    return output if splits is None else (output, _splits_tensor(received, splits))


def _alltoall(source: Tensor, rows: list[int] | None, name: str | None, set_id: int | None) -> Op:
    return runtime.session.run(ALLTOALL, source, None, name, set_id, *NO_REDUCTION, 0, rows)


def _differentiable_alltoall(
    tensor: Tensor, sent: list[int] | None, name: str | None, set_id: int | None
) -> tuple[Tensor, Sequence[int]]:
    shape = tensor.shape
    received: list[int] = []

    def forward(inputs: Sequence[Tensor], name: str | None) -> Sequence[Tensor]:
        done = _alltoall(resolved(inputs[0]), sent, name, set_id)
        received[:] = done.received_splits()
        return [result(done)]

    def gradient(inputs: Sequence[Tensor], name: str | None) -> Sequence[Tensor]:
        rows = result(_alltoall(resolved(inputs[0]), received, name, set_id))
        unsent = shape[0] - len(rows)
        return [torch.cat([rows, rows.new_zeros(unsent, *shape[1:])]) if unsent else rows]

    (output,) = differentiable.run(Rules(forward, gradient, forward), [tensor], name, set_id)
    return output, received


def alltoall_async(
    tensor: Tensor,
    splits: Splits = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """synchronize() of the handle always gives the output and the received splits."""
    arguments = name, process_set.process_set_id, *NO_REDUCTION, 0, read_splits(splits)
    started = runtime.session.submit(ALLTOALL, resolved(tensor), None, *arguments)
    return track(
        started, None, lambda done: (result(done), _splits_tensor(done.received_splits(), splits))
    )


def barrier(process_set: ProcessSet = global_process_set) -> None:
    runtime.session.run(BARRIER, None, None, None, process_set.process_set_id)


def join(device: int = CPU) -> int:
    """Contributes zeros to allreduces until all ranks have joined. Returns the last to join."""
    arguments = None, GLOBAL_SET_ID, *NO_REDUCTION, 0, None, device
    last = runtime.session.run(JOIN, None, None, *arguments).value()
    shape_check.forget(global_process_set)
    channels_last.forget()
    return last
