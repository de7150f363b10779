"""allreduce and reducescatter, in all their forms."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from horovod.common.constants import ALLREDUCE, REDUCESCATTER, Average, Sum
from horovod.common.process_sets import ProcessSet, global_process_set
from horovod.common.runtime import runtime
from horovod.common.util import check_reducescatter_op, resolve_op
from horovod.torch import differentiable, steps
from horovod.torch.compression import Compression
from horovod.torch.differentiable import Rules
from horovod.torch.handles import track
from horovod.torch.tensors import resolved, result, results, start_sparse_allreduce


def _compressed(
    collective: Callable[..., Sequence[Tensor]],
    tensors: Iterable[Tensor],
    compression: Any,
    *arguments: Any,
) -> list[Tensor]:
    pairs = [compression.compress(resolved(tensor)) for tensor in tensors]
    if not pairs:
        return []
    outputs = collective([tensor for tensor, _ in pairs], *arguments)
    return [compression.decompress(out, ctx) for out, (_, ctx) in zip(outputs, pairs, strict=True)]


def _refuse_second_derivative(*_: Any) -> NoReturn:
    raise NotImplementedError("an allreduce has a second derivative only with Sum or Average")


def _allreduce(
    tensors: Sequence[Tensor], name: str | None, set_id: int | None, op: int, *factors: float
) -> Sequence[Tensor]:
    def reduce(inputs: Sequence[Tensor], name: str | None) -> Sequence[Tensor]:
        return steps.allreduce(inputs, name, set_id, op, *factors)

    rules = Rules(reduce, reduce, reduce)
    if op not in (Sum, Average):
        rules = Rules(reduce, reduce, _refuse_second_derivative)
    return differentiable.run(rules, tensors, name, set_id)


def allreduce(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    compression: Any = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """Returns postscale * op(prescale * tensor) over the ranks. `op` defaults to Average."""
    op = resolve_op(op, average)
    arguments = name, process_set.process_set_id, op, prescale_factor, postscale_factor
    if (
        compression is not Compression.none
        or resolved(tensor) is not tensor
        or tensor.requires_grad
    ):
        return _compressed(_allreduce, [tensor], compression, *arguments)[0]
    output = torch.empty_like(tensor)
    runtime.session.run(ALLREDUCE, tensor, output, *arguments)
    return output


def allreduce_(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    op = resolve_op(op, average)
    set_id = process_set.process_set_id
    runtime.session.run(
        ALLREDUCE, tensor, tensor, name, set_id, op, prescale_factor, postscale_factor
    )
    return tensor


def allreduce_async(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    op = resolve_op(op, average)
    arguments = name, process_set.process_set_id, op, prescale_factor, postscale_factor
    tensor = resolved(tensor)
    output = torch.empty_like(tensor)
    return track(runtime.session.submit(ALLREDUCE, tensor, output, *arguments), output)


def allreduce_async_(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    op = resolve_op(op, average)
    set_id = process_set.process_set_id
    started = runtime.session.submit(
        ALLREDUCE, tensor, tensor, name, set_id, op, prescale_factor, postscale_factor
    )
    return track(started, tensor)


def grouped_allreduce(
    tensors: Iterable[Tensor],
    average: bool | None = None,
    name: str | None = None,
    compression: Any = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> list[Tensor]:
    op = resolve_op(op, average)
    arguments = name, process_set.process_set_id, op, prescale_factor, postscale_factor
    return _compressed(_allreduce, tensors, compression, *arguments)


def grouped_allreduce_(
    tensors: Iterable[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> list[Tensor]:
    op = resolve_op(op, average)
    arguments = name, process_set.process_set_id, op, prescale_factor, postscale_factor
    if group := list(tensors):
        runtime.session.run(ALLREDUCE, group, group, *arguments)
    return group


def grouped_allreduce_async(
    tensors: Iterable[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    op = resolve_op(op, average)
    arguments = name, process_set.process_set_id, op, prescale_factor, postscale_factor
    group = list(map(resolved, tensors))
    outputs = [torch.empty_like(tensor) for tensor in group]
    started = runtime.session.submit(ALLREDUCE, group, outputs, *arguments) if group else None
    return track(started, tuple(outputs))


def grouped_allreduce_async_(
    tensors: Iterable[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    op = resolve_op(op, average)
    arguments = name, process_set.process_set_id, op, prescale_factor, postscale_factor
    group = list(tensors)
    started = runtime.session.submit(ALLREDUCE, group, group, *arguments) if group else None
    return track(started, tuple(group))


def sparse_allreduce_async(
    tensor: Tensor, name: str | None, op: int, process_set: ProcessSet = global_process_set
) -> Callable[[], Tensor]:
    """Returns a function that waits, and gives the uncoalesced result."""
    return start_sparse_allreduce(tensor, name, op, process_set)


def _reducescatter(
    tensors: Sequence[Tensor],
    name: str | None,
    process_set: ProcessSet,
    op: int,
    pre: float,
    post: float,
) -> Sequence[Tensor]:
    check_reducescatter_op(op)
    set_id = process_set.process_set_id
    factor = pre * post * (len(process_set.ranks) if op == Sum else 1)

    def forward(inputs: Sequence[Tensor], name: str | None) -> Sequence[Tensor]:
        return steps.reducescatter(inputs, name, set_id, op, pre, post)

    def gradient(inputs: Sequence[Tensor], name: str | None) -> Sequence[Tensor]:
        return steps.allgather([each * factor for each in inputs], name, set_id)

    def transposed(inputs: Sequence[Tensor], name: str | None) -> Sequence[Tensor]:
        return [each * factor for each in steps.reducescatter(inputs, name, set_id, Sum)]

    return differentiable.run(Rules(forward, gradient, transposed), tensors, name, set_id)


def reducescatter(
    tensor: Tensor,
    name: str | None = None,
    compression: Any = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Tensor:
    """Reduces, and returns this rank's share of the rows. Lower ranks get the spare ones."""
    tensor = resolved(tensor)
    if compression is not Compression.none or differentiable.is_needed_for(tensor):
        arguments = name, process_set, op, prescale_factor, postscale_factor
        return _compressed(_reducescatter, [tensor], compression, *arguments)[0]
    check_reducescatter_op(op)
    set_id = process_set.process_set_id
    done = runtime.session.run(
        REDUCESCATTER, tensor, None, name, set_id, op, prescale_factor, postscale_factor
    )
    return result(done)


def reducescatter_async(
    tensor: Tensor,
    name: str | None = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    check_reducescatter_op(op)
    arguments = name, process_set.process_set_id, op, prescale_factor, postscale_factor
    started = runtime.session.submit(REDUCESCATTER, resolved(tensor), None, *arguments)
    return track(started, None, result)


def grouped_reducescatter(
    tensors: Iterable[Tensor],
    name: str | None = None,
    compression: Any = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[Tensor]:
    arguments = name, process_set, op, prescale_factor, postscale_factor
    return _compressed(_reducescatter, tensors, compression, *arguments)


def grouped_reducescatter_async(
    tensors: Iterable[Tensor],
    name: str | None = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    check_reducescatter_op(op)
    arguments = name, process_set.process_set_id, op, prescale_factor, postscale_factor
    group = list(map(resolved, tensors))
    started = runtime.session.submit(REDUCESCATTER, group, None, *arguments) if group else None
    return track(started, (), lambda done: results(done, len(group)))
