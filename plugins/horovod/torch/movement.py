"""The collectives that move data without reducing it, and those that move none."""

from collections.abc import Iterable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from horovod.common._native import Op
from horovod.common.constants import (
    ALLGATHER,
    ALLREDUCE,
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
from horovod.torch.handles import track
from horovod.torch.tensors import (
    Collective,
    gradient_name,
    needs_gradient,
    read_splits,
    resolved,
    result,
    results,
)

Splits: TypeAlias = Tensor | Iterable[int] | None


def _average(
    tensors: Sequence[Tensor], name: str | None, process_set: ProcessSet
) -> Sequence[Tensor]:
    """For gradients, which may be differentiated in their turn."""

    def average(inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        outputs = [torch.empty_like(tensor) for tensor in inputs]
        set_id = process_set.process_set_id
        runtime.session.run(ALLREDUCE, list(map(resolved, inputs)), outputs, name, set_id)
        return outputs

    return Collective.apply(average, lambda again: _average(again, name, process_set), *tensors)


def allgather(
    tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Tensor:
    """Concatenates the ranks' tensors on dimension 0, whose length may differ."""
    return grouped_allgather([tensor], name, process_set)[0]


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
    def forward(inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        done = runtime.session.run(ALLGATHER, list(inputs), None, name, process_set.process_set_id)
        return results(done, len(inputs))

    def backward(gradients: Sequence[Tensor]) -> Sequence[Tensor]:
        everyone = allgather(torch.tensor([rows], device="cpu"), gradient_name(name), process_set)
        starts = everyone[: process_set.rank()].sum(0).tolist()
        averages = _average(gradients, gradient_name(name), process_set)
        return [g.narrow(0, *span) for g, *span in zip(averages, starts, rows, strict=True)]

    group = list(map(resolved, tensors))
    if not needs_gradient(group):
        return list(forward(group)) if group else []
    rows = [len(tensor) if tensor.dim() else 0 for tensor in group]
    return list(Collective.apply(forward, backward, *group))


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

    def forward(inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        output, set_id = torch.empty_like(inputs[0]), process_set.process_set_id
        runtime.session.run(BROADCAST, inputs[0], output, name, set_id, *NO_REDUCTION, root_rank)
        return [output]

    def backward(gradients: Sequence[Tensor]) -> Sequence[Tensor]:
        (average,) = _average(gradients, gradient_name(name), process_set)
        if runtime.topology.rank == root_rank:
            return [average]
        return [average.masked_fill(average.new_ones((), dtype=torch.bool), 0)]

    group = [resolved(tensor)]
    return (
        Collective.apply(forward, backward, *group) if needs_gradient(group) else forward(group)
    )[0]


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


def _exchanged(op: Op, splits: Splits) -> tuple[Tensor, Tensor]:
    device = splits.device if isinstance(splits, Tensor) else "cpu"
    return result(op), torch.tensor(op.received_splits(), dtype=torch.int32, device=device)


def alltoall(
    tensor: Tensor,
    splits: Splits = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor | tuple[Tensor, Tensor]:
    """Sends splits[i] rows to member i. Given splits, it also returns the received ones."""
    arguments = name, process_set.process_set_id, *NO_REDUCTION, 0, read_splits(splits)
    received: list[int] = []

    def forward(inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        done = runtime.session.run(ALLTOALL, inputs[0], None, *arguments)
        received.extend(done.received_splits())
        return _exchanged(done, splits)

    def backward(gradients: Sequence[Tensor]) -> Sequence[Tensor]:
        sent, _ = alltoall(gradients[0], received, gradient_name(name), process_set)
        unsent = shape[0] - len(sent)
        return [torch.cat([sent, sent.new_zeros(unsent, *shape[1:])]) if unsent else sent]

    group = [resolved(tensor)]
    shape = tensor.shape
    pair = Collective.apply(forward, backward, *group) if needs_gradient(group) else forward(group)
    return pair[0] if splits is None else (pair[0], pair[1])


def alltoall_async(
    tensor: Tensor,
    splits: Splits = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Synchronizing it always gives the output and the received splits."""
    arguments = name, process_set.process_set_id, *NO_REDUCTION, 0, read_splits(splits)
    started = runtime.session.submit(ALLTOALL, resolved(tensor), None, *arguments)
    return track(started, None, lambda done: _exchanged(done, splits))


def barrier(process_set: ProcessSet = global_process_set) -> None:
    runtime.session.run(BARRIER, None, None, None, process_set.process_set_id)


def join(device: int = CPU) -> int:
    """Contributes zeros to allreduces until all ranks have joined. Returns the last to join."""
    arguments = None, GLOBAL_SET_ID, *NO_REDUCTION, 0, None, device
    return runtime.session.run(JOIN, None, None, *arguments).value()
