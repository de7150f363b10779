"""A torch.distributed process group whose collectives are hvd's."""

import datetime
import functools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from horovod.common._native import Op
from horovod.common.constants import (
    ALLGATHER,
    ALLREDUCE,
    ALLTOALL,
    ANY_RANK,
    BROADCAST,
    GATHER,
    NO_REDUCTION,
    REDUCE,
    REDUCESCATTER,
    SCATTER,
)
from horovod.common.exceptions import HorovodInternalError, HorovodMismatchError
from horovod.common.runtime import runtime
from horovod.torch.compiler import never_compiled
from horovod.torch.distributed.buffers import (
    as_list,
    check_received,
    fill,
    flattened,
    in_elements,
    is_one_cpu_tensor,
    joined,
    targets_for,
)
from horovod.torch.distributed.channel import Channel
from horovod.torch.distributed.messages import Post
from horovod.torch.distributed.reduce_ops import BITWISE, OPS, plain_op, read_op, scattered_op
from horovod.torch.distributed.timeouts import Timeout
from horovod.torch.distributed.work import Work, finished
from horovod.torch.tensors import result, results

BACKEND = "hvd"

# Up to this size a scatter is an alltoall from the root, which sends the same bytes and lets the
# parts differ in size. But every rank hears of all splits, so larger groups take hvd's scatter.
MOST_RANKS_FOR_UNEVEN_SCATTER = 512


@never_compiled
class ProcessGroupHvd(dist.ProcessGroup):
    """Some methods have several names, because PyTorch's versions call them differently.

    Those that programs call most often first try `self._run`, the short way of direct.py.
    """

    def __init__(
        self,
        name: str,
        ranks: list[int],
        is_default: bool,
        timeout: datetime.timedelta,
        leave_job: Callable[[], None] | None = None,
    ) -> None:
        """`leave_job` is for a default group that has formed a job of its own."""
        self._leave_job, self.first_timeout = leave_job, timeout
        self._rank, self._size = ranks.index(runtime.topology.rank), len(ranks)
        super().__init__(self._rank, self._size)
        self._name, self._description = name, "undefined"
        self._ranks, self._is_default = ranks, is_default
        self._timeout = Timeout(timeout, ranks)
        self._channel = Channel(ranks, self._timeout)
        self._run, self._as_rows = self._channel.direct.run, runtime.session.as_rows
        self._post = Post(self._channel, ranks, self._timeout)

    # PyTorch asks in most calls, and its own methods spend a microsecond looking for these.
    def rank(self) -> int:
        return self._rank

    def size(self) -> int:
        return self._size

    @property
    def is_outdated(self) -> bool:
        return self._channel.is_outdated

    def getBackendName(self) -> str:
        return BACKEND

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def set_timeout(self, timeout: datetime.timedelta) -> None:
        self._timeout.set(timeout)

    setTimeout = set_timeout

    def _get_backend(self, device: torch.device) -> "ProcessGroupHvd":
        return self

    supports_coalescing = supports_splitting = False

    @property
    def _device_types(self) -> list[torch.device]:
        """Empty during set-up, when PyTorch would attach hooks that need a group in C++."""
        if self not in dist.distributed_c10d._world.pg_map:
            return []
        return [torch.device("cpu"), *[torch.device("cuda")] * torch.cuda.is_available()]

    def shutdown(self) -> None:
        try:
            self._await_others()
        finally:
            if self._leave_job and not runtime.in_child:
                self._leave_job()

    def _await_others(self) -> None:
        """This rank's exit would end their collectives."""
        is_rank = runtime.started and not runtime.in_child
        is_rank = is_rank and not self.is_outdated
        if not self._is_default or not is_rank or sys.exc_info()[0] is not None:
            return
        # The others may rightly have more to do than the timeout allows for a call.
        if not Timeout.has_any_expired:
            self._timeout.seconds = math.inf
        self._timeout.refusal = None
        try:
            self.barrier().wait()
        except HorovodMismatchError:
            raise
        except (HorovodInternalError, dist.DistBackendError):
            pass  # A rank that has met a timeout may leave without the others.

    def barrier(self, opts: Any = None, **_: Any) -> Work:
        return Work(self._channel.barrier(opts), [])

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        self.barrier().wait(timeout)

    def _start(self, opts: Any, results: list[Tensor], *call: Any, finish: Any = None) -> Work:
        return Work(self._channel.start(*call, finish=finish, options=opts), results)

    def broadcast(self, tensors: Any, opts: Any = 0) -> dist.Work:
        if not getattr(opts, "asyncOp", True) and is_one_cpu_tensor(tensors):
            tensor, root = tensors[0], self._ranks[opts.rootRank]
            if self._run(opts, BROADCAST, tensor, tensor, 0, root):
                return finished(tensor)
        group, root = as_list(tensors), self._ranks[getattr(opts, "rootRank", opts)]
        return self._start(opts, group, BROADCAST, group, group, *NO_REDUCTION, root)

    def allreduce(self, tensors: Any, opts: Any = None) -> dist.Work:
        if not getattr(opts, "asyncOp", True) and is_one_cpu_tensor(tensors):
            tensor, op = tensors[0], plain_op(opts)
            if op is not None and self._run(opts, ALLREDUCE, tensor, tensor, op):
                return finished(tensor)
        group, (name, factor) = as_list(tensors), read_op(opts)
        if group[0].is_sparse:
            return self._allreduce_sparse(group[0], name, opts)
        if name not in BITWISE:
            return self._start(opts, group, ALLREDUCE, group, group, OPS[name], factor)

        def fold(op: Op) -> None:
            for tensor, everyone in zip(group, results(op, len(group)), strict=True):
                tensor.copy_(functools.reduce(BITWISE[name], everyone))

        return self._start(opts, group, ALLGATHER, [t[None] for t in group], None, finish=fold)

    allreduce_coalesced = allreduce

    def _allreduce_sparse(self, tensor: Tensor, name: str, opts: Any) -> Work:
        def add_up(op: Op) -> None:
            indices, values = results(op, 2)
            total = torch.sparse_coo_tensor(
                indices.t(), values, tensor.shape, check_invariants=False
            )
            tensor.copy_(total.coalesce())

        if name != "SUM":
            raise NotImplementedError("sparse tensors can be reduced only with SUM")
        parts = [tensor._indices().t(), tensor._values()]
        return self._start(opts, [tensor], ALLGATHER, parts, None, finish=add_up)

    def reduce(self, tensors: list[Tensor], opts: Any) -> dist.Work:
        name, factor = read_op(opts)
        if name in OPS and not tensors[0].is_sparse:
            settings = OPS[name], factor, 1.0, self._ranks[opts.rootRank]
            return self._start(opts, tensors, REDUCE, tensors, tensors, *settings)
        is_root = opts.rootRank == self.rank()
        return self.allreduce(tensors if is_root else [t.detach().clone() for t in tensors], opts)

    def allgather(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        def spread(op: Op) -> None:
            for index, row in enumerate(outputs):
                fill(row, result(op, index).view(-1))

        sources = []
        for row, source in zip(outputs, map(flattened, inputs), strict=True):
            sizes = [output.numel() for output in row]
            if len(set(sizes)) == 1:
                sources.append(source[None])  # As one row, so that unequal lengths are an error.
            elif source.numel() == sizes[self.rank()]:
                sources.append(source)
            else:
                raise ValueError(f"the input has {source.numel()} elements, the outputs {sizes}")
        everything = [tensor for row in outputs for tensor in row]
        return self._start(opts, everything, ALLGATHER, sources, None, finish=spread)

    def allgather_coalesced(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        return self.allgather([list(row) for row in zip(*outputs, strict=True)], inputs, opts)

    def all_gather_single(self, outputs: Any, inputs: Any, opts: Any = None) -> dist.Work:
        # Each input is sent as one row, so that unequal lengths are an error.
        if not getattr(opts, "asyncOp", True):
            row, whole = self._as_rows(inputs, 1), self._as_rows(outputs, self._size)
            if row and whole and self._run(opts, ALLGATHER, row, whole):
                return finished(outputs)
        targets, finish = targets_for(as_list(outputs))
        sources = [flattened(source)[None] for source in as_list(inputs)]
        rows = [target.view(self.size(), len(target) // self.size()) for target in targets]
        return self._start(opts, as_list(outputs), ALLGATHER, sources, rows, finish=finish)

    _allgather_base = all_gather_single_coalesced = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single

    def reduce_scatter_single(self, outputs: Any, inputs: Any, opts: Any = None) -> dist.Work:
        if not getattr(opts, "asyncOp", True) and (op := plain_op(opts)) is not None:
            whole, share = self._as_rows(inputs), self._as_rows(outputs)
            fits = whole and share and inputs.numel() == outputs.numel() * self._size
            if fits and self._run(opts, REDUCESCATTER, whole, share, op):
                return finished(outputs)
        outputs, sources = as_list(outputs), list(map(flattened, as_list(inputs)))
        settings = scattered_op(opts)
        for output, source in zip(outputs, sources, strict=True):
            if source.numel() != output.numel() * self.size():
                raise ValueError(f"the input must be {self.size()} times as large as the output")
        targets, finish = targets_for(outputs)
        return self._start(opts, outputs, REDUCESCATTER, sources, targets, *settings, finish=finish)

    _reduce_scatter_base = reduce_scatter_single_coalesced = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single

    def reduce_scatter(
        self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None
    ) -> dist.Work:
        if all(len({part.numel() for part in parts}) == 1 for parts in inputs):
            return self.reduce_scatter_single(outputs, list(map(joined, inputs)), opts)
        return self._reduce_and_pick(outputs, inputs, opts)

    def _reduce_and_pick(self, outputs: list[Tensor], inputs: Sequence[Any], opts: Any) -> Work:
        """For parts of unequal size, which hvd's reducescatter lacks."""
        settings = scattered_op(opts)

        def pick(op: Op) -> None:
            for index, (output, parts) in enumerate(zip(outputs, inputs, strict=True)):
                shares = result(op, index).split([part.numel() for part in parts])
                fill([output], shares[self.rank()])

        sources = [joined(list(parts)) for parts in inputs]
        return self._start(opts, outputs, ALLREDUCE, sources, None, *settings, finish=pick)

    def all_to_all_single(
        self,
        output: Tensor,
        source: Tensor,
        output_splits: list[int],
        input_splits: list[int],
        opts: Any = None,
    ) -> dist.Work:
        size = self._size
        splits = in_elements(input_splits, source) if input_splits else None
        expected = (
            in_elements(output_splits, output) if output_splits else [output.numel() // size] * size
        )
        if not getattr(opts, "asyncOp", True):
            sent, received = self._as_rows(source), self._as_rows(output)
            if (
                sent
                and received
                and (op := self._run(opts, ALLTOALL, sent, received, 0, 0, splits))
            ):
                check_received(op, expected)
                return finished(output)
        (target,), copy_back = targets_for([output])

        def finish(op: Op) -> None:
            check_received(op, expected)
            if copy_back:
                copy_back(op)

        settings = *NO_REDUCTION, 0, splits
        return self._start(
            opts, [output], ALLTOALL, flattened(source), target, *settings, finish=finish
        )

    alltoall_base = all_to_all_single

    def _exchange(
        self, outputs: list[Tensor], source: Tensor, splits: list[int], opts: Any = None
    ) -> Work:
        def spread(op: Op) -> None:
            if len(outputs) == self.size():
                check_received(op, [output.numel() for output in outputs])
            if outputs:
                fill(outputs, result(op))

        settings = *NO_REDUCTION, 0, splits
        return self._start(opts, outputs, ALLTOALL, source, None, *settings, finish=spread)

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Work:
        return self._exchange(outputs, joined(inputs), [part.numel() for part in inputs], opts)

    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> Work:
        parts = outputs[0] if outputs else []

        def spread(op: Op) -> None:
            check_received(op, [part.numel() for part in parts])
            fill(parts, result(op))

        call = GATHER, flattened(inputs[0]), None, *NO_REDUCTION, self._ranks[opts.rootRank]
        return self._start(opts, parts, *call, finish=spread if parts else None)

    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> Work:
        parts = inputs[0] if opts.rootRank == self.rank() else []
        source = joined(parts) if parts else outputs[0].new_empty(0)
        splits = [part.numel() for part in parts] or [0] * self.size()
        if self.size() <= MOST_RANKS_FOR_UNEVEN_SCATTER:
            return self._exchange(outputs, source, splits, opts)
        if len(set(splits)) > 1:
            raise ValueError("in a group of this size, a scatter's tensors must have one size")
        (target,), finish = targets_for(outputs)
        settings = *NO_REDUCTION, self._ranks[opts.rootRank]
        return self._start(opts, outputs, SCATTER, source, target, *settings, finish=finish)

    def send(self, tensors: list[Tensor], target: int, tag: int = 0) -> Work:
        return self._post.start(self._post.send, tensors, self._ranks[target], tag)

    def recv(self, tensors: list[Tensor], source: int, tag: int = 0) -> Work:
        return self._post.start(self._post.receive, tensors, self._ranks[source], tag)

    def recv_anysource(self, tensors: list[Tensor], tag: int = 0) -> Work:
        return self._post.start(self._post.receive, tensors, ANY_RANK, tag)
