"""A torch.distributed process group whose collectives are hvd's."""

import datetime
import functools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ReduceOp

from horovod.common import constants
from horovod.common._native import Op
from horovod.common.constants import (
    ALLGATHER,
    ALLREDUCE,
    ALLTOALL,
    BROADCAST,
    NO_REDUCTION,
    REDUCESCATTER,
)
from horovod.common.exceptions import HorovodInternalError, HorovodMismatchError
from horovod.common.runtime import runtime
from horovod.torch.compiler import never_compiled
from horovod.torch.distributed.channel import Channel
from horovod.torch.distributed.timeouts import Timeout
from horovod.torch.distributed.work import FINISHED, Work
from horovod.torch.tensors import resolved, result, results

BACKEND = "hvd"

_OPS = {
    "SUM": constants.Sum,
    "PREMUL_SUM": constants.Sum,
    "AVG": constants.Average,
    "MIN": constants.Min,
    "MAX": constants.Max,
    "PRODUCT": constants.Product,
}
_BITWISE = {"BAND": torch.bitwise_and, "BOR": torch.bitwise_or, "BXOR": torch.bitwise_xor}
# Reading the `name` of a pybind11 enum searches all of its members.
_OP_NAMES = {op.value: name for name, op in ReduceOp.RedOpType.__members__.items()}
_PLAIN_OPS = {value: _OPS.get(name) for value, name in _OP_NAMES.items() if name != "PREMUL_SUM"}
_SUM = ReduceOp.SUM
_SCATTERED_OPS = (constants.Sum, constants.Average)  # What hvd's reducescatter has.


def _read_op(options: Any) -> tuple[str, float]:
    """The reduction's name and its prescale factor, from any form that ProcessGroup accepts."""
    op = ReduceOp.SUM if options is None else getattr(options, "reduceOp", options)
    name = _OP_NAMES[getattr(op, "op", op).value]
    return name, float(op.__getstate__()[1]) if name == "PREMUL_SUM" else 1.0


def _as_list(tensors: Tensor | Sequence[Tensor]) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _is_one_cpu_tensor(tensors: Any) -> bool:
    is_one = type(tensors) is list and len(tensors) == 1
    return is_one and tensors[0].is_cpu and not tensors[0].is_sparse


def _flat(tensor: Tensor) -> Tensor:
    return resolved(tensor.detach()).reshape(-1)


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([_flat(tensor) for tensor in tensors])


def _fill(outputs: Sequence[Tensor], values: Tensor) -> None:
    for output, part in zip(outputs, values.split([o.numel() for o in outputs]), strict=True):
        output.copy_(part.view(output.shape))


def _targets(outputs: Sequence[Tensor]) -> tuple[list[Tensor], Callable[[Op], object] | None]:
    """Flat tensors to receive into, and a function that copies them to `outputs`, if need be."""
    flat = [_flat(output) for output in outputs]
    pairs = [(o, f) for o, f in zip(outputs, flat, strict=True) if o.data_ptr() != f.data_ptr()]

    def copy_back(_: Op) -> None:
        for output, copy in pairs:
            _fill([output], copy)

    return flat, copy_back if pairs else None


def _in_elements(splits: list[int], tensor: Tensor) -> list[int]:
    row = math.prod(tensor.shape[1:])
    return [rows * row for rows in splits]


def _check_received(op: Op, expected: list[int]) -> None:
    if (received := list(op.received_splits())) != expected:
        raise HorovodMismatchError(f"the ranks sent {received} elements, instead of {expected}")


def _plain_op(options: Any) -> int | None:
    """hvd's code for a reduction that it has, and that needs no factor."""
    op = options.reduceOp
    return constants.Sum if op == _SUM else _PLAIN_OPS.get(op.op.value)


@never_compiled
class ProcessGroupHvd(dist.ProcessGroup):
    """Some methods have several names, because PyTorch's versions call them differently.

    Those that programs call most often first try `self._run`, the short way of direct.py.
    """

    def __init__(
        self, name: str, ranks: list[int], is_default: bool, timeout: datetime.timedelta
    ) -> None:
        super().__init__(ranks.index(runtime.topology.rank), len(ranks))
        self._name, self._description = name, "undefined"
        self._ranks, self._is_default = ranks, is_default
        self._timeout = Timeout(timeout, ranks)
        self._channel = Channel(ranks, self._timeout)
        self._run, self._as_rows = self._channel.direct.run, runtime.session.as_rows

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
        self._timeout.seconds = timeout.total_seconds()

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
        """Waits for the other ranks, since this rank's exit would end their collectives."""
        is_rank = runtime.started and not runtime.in_child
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
        if not getattr(opts, "asyncOp", True) and _is_one_cpu_tensor(tensors):
            tensor, root = tensors[0], self._ranks[opts.rootRank]
            if self._run(opts, BROADCAST, tensor, tensor, 0, root):
                return FINISHED
        group, root = _as_list(tensors), self._ranks[getattr(opts, "rootRank", opts)]
        return self._start(opts, group, BROADCAST, group, group, *NO_REDUCTION, root)

    def allreduce(self, tensors: Any, opts: Any = None) -> dist.Work:
        if not getattr(opts, "asyncOp", True) and _is_one_cpu_tensor(tensors):
            tensor, op = tensors[0], _plain_op(opts)
            if op is not None and self._run(opts, ALLREDUCE, tensor, tensor, op):
                return FINISHED
        group, (name, factor) = _as_list(tensors), _read_op(opts)
        if group[0].is_sparse:
            return self._allreduce_sparse(group[0], name, opts)
        if name not in _BITWISE:
            return self._start(opts, group, ALLREDUCE, group, group, _OPS[name], factor)

        def fold(op: Op) -> None:
            for tensor, everyone in zip(group, results(op, len(group)), strict=True):
                tensor.copy_(functools.reduce(_BITWISE[name], everyone))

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
        is_root = opts.rootRank == self.rank()
        return self.allreduce(tensors if is_root else [t.detach().clone() for t in tensors], opts)

    def allgather(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        def spread(op: Op) -> None:
            for index, row in enumerate(outputs):
                _fill(row, result(op, index).view(-1))

        sources = []
        for row, source in zip(outputs, map(_flat, inputs), strict=True):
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
            row, whole = self._as_rows(inputs, 1), self._as_rows(outputs, len(self._ranks))
            if row and whole and self._run(opts, ALLGATHER, row, whole):
                return FINISHED
        targets, finish = _targets(_as_list(outputs))
        sources = [_flat(source)[None] for source in _as_list(inputs)]
        rows = [target.view(self.size(), len(target) // self.size()) for target in targets]
        return self._start(opts, _as_list(outputs), ALLGATHER, sources, rows, finish=finish)

    _allgather_base = all_gather_single_coalesced = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single

    def reduce_scatter_single(self, outputs: Any, inputs: Any, opts: Any = None) -> dist.Work:
        if not getattr(opts, "asyncOp", True) and (op := _plain_op(opts)) in _SCATTERED_OPS:
            whole, share = self._as_rows(inputs), self._as_rows(outputs)
            fits = whole and share and inputs.numel() == outputs.numel() * len(self._ranks)
            if fits and self._run(opts, REDUCESCATTER, whole, share, op):
                return FINISHED
        outputs, sources = _as_list(outputs), list(map(_flat, _as_list(inputs)))
        name, factor = _read_op(opts)
        for output, source in zip(outputs, sources, strict=True):
            if source.numel() != output.numel() * self.size():
                raise ValueError(f"the input must be {self.size()} times as large as the output")
        if _OPS.get(name) not in _SCATTERED_OPS:
            return self._reduce_and_pick(outputs, [s.view(self.size(), -1) for s in sources], opts)
        targets, finish = _targets(outputs)
        settings = _OPS[name], factor
        return self._start(opts, outputs, REDUCESCATTER, sources, targets, *settings, finish=finish)

    _reduce_scatter_base = reduce_scatter_single_coalesced = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single

    def reduce_scatter(
        self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None
    ) -> dist.Work:
        if all(len({part.numel() for part in parts}) == 1 for parts in inputs):
            return self.reduce_scatter_single(outputs, list(map(_joined, inputs)), opts)
        return self._reduce_and_pick(outputs, inputs, opts)

    def _reduce_and_pick(self, outputs: list[Tensor], inputs: Sequence[Any], opts: Any) -> Work:
        """For the shapes and operations that hvd's reducescatter lacks."""
        name, factor = _read_op(opts)
        if name in _BITWISE:
            raise NotImplementedError(f"reduce_scatter does not support {name}")

        def pick(op: Op) -> None:
            for index, (output, parts) in enumerate(zip(outputs, inputs, strict=True)):
                shares = result(op, index).split([part.numel() for part in parts])
                _fill([output], shares[self.rank()])

        sources = [_joined(list(parts)) for parts in inputs]
        return self._start(opts, outputs, ALLREDUCE, sources, None, _OPS[name], factor, finish=pick)

    def all_to_all_single(
        self,
        output: Tensor,
        source: Tensor,
        output_splits: list[int],
        input_splits: list[int],
        opts: Any = None,
    ) -> dist.Work:
        size = len(self._ranks)
        splits = _in_elements(input_splits, source) if input_splits else None
        expected = (
            _in_elements(output_splits, output)
            if output_splits
            else [output.numel() // size] * size
        )
        if not getattr(opts, "asyncOp", True):
            sent, received = self._as_rows(source), self._as_rows(output)
            if (
                sent
                and received
                and (op := self._run(opts, ALLTOALL, sent, received, 0, 0, splits))
            ):
                _check_received(op, expected)
                return FINISHED
        (target,), copy_back = _targets([output])

        def finish(op: Op) -> None:
            _check_received(op, expected)
            if copy_back:
                copy_back(op)

        settings = *NO_REDUCTION, 0, splits
        return self._start(
            opts, [output], ALLTOALL, _flat(source), target, *settings, finish=finish
        )

    alltoall_base = all_to_all_single

    def _exchange(
        self, outputs: list[Tensor], source: Tensor, splits: list[int], opts: Any = None
    ) -> Work:
        def spread(op: Op) -> None:
            if len(outputs) == self.size():
                _check_received(op, [output.numel() for output in outputs])
            if outputs:
                _fill(outputs, result(op))

        settings = *NO_REDUCTION, 0, splits
        return self._start(opts, outputs, ALLTOALL, source, None, *settings, finish=spread)

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Work:
        return self._exchange(outputs, _joined(inputs), [part.numel() for part in inputs], opts)

    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> Work:
        splits = [inputs[0].numel() * (rank == opts.rootRank) for rank in range(self.size())]
        return self._exchange(outputs[0] if outputs else [], _flat(inputs[0]), splits)

    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> Work:
        if opts.rootRank == self.rank():
            return self.alltoall(outputs, inputs[0])
        return self._exchange(outputs, outputs[0].new_empty(0), [0] * self.size())

    def send(self, tensors: list[Tensor], target: int, tag: int = 0) -> Work:
        ends = self._ranks[self.rank()], self._ranks[target]
        return Work(self._channel.transfer(_flat(tensors[0]), *ends, tag, None), tensors)

    def recv(self, tensors: list[Tensor], source: int, tag: int = 0) -> Work:
        (target,), finish = _targets(tensors)
        ends = self._ranks[source], self._ranks[self.rank()]
        return Work(self._channel.transfer(target, *ends, tag, finish), tensors, source)

    def recv_anysource(self, tensors: list[Tensor], tag: int = 0) -> NoReturn:
        raise NotImplementedError("the hvd back end can't receive from any source: give src")
