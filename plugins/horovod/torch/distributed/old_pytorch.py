"""What older versions of PyTorch leave undone for a process group that is written in Python."""

import functools
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from torch.distributed import distributed_c10d

from horovod.common.util import release
from horovod.torch.distributed.group import ProcessGroupHvd
from horovod.torch.distributed.work import Work, unclaimed

# Those that PyTorch's C++ can call.
_METHODS = (
    *("allgather", "allgather_into_tensor_coalesced", "allreduce", "allreduce_coalesced"),
    *("alltoall_base", "barrier", "broadcast", "recv", "send"),
    *("reduce_scatter", "reduce_scatter_tensor_coalesced"),
)
_MOST_UNCLAIMED = 1024


def _keeping_work(method: Callable[..., Any], is_coalesced: bool) -> Callable[..., Any]:
    """C++ holds only its own half of a Work. Without the Python half, its wait() never returns."""

    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        work = method(*args, **kwargs)
        # PyTorch's Python functions hand the work to the program, which may rightly drop it.
        caller = sys._getframe().f_back
        from_python = caller and caller.f_globals is vars(distributed_c10d)
        if isinstance(work, Work) and not from_python:
            unclaimed[id(work)] = work
            if is_coalesced:  # Functional collectives wait once for each tensor.
                work.claims_left = len(args[1])
            oldest = list(unclaimed.values())[:-_MOST_UNCLAIMED]
            for dropped in filter(lambda each: each.pending.poll(), oldest):
                unclaimed.pop(id(dropped), None)
        return work

    return call


def _shut_down_when_destroyed() -> None:
    update = distributed_c10d._update_default_pg

    def update_default(group: Any) -> None:
        default = distributed_c10d._world.default_pg
        if group is None and isinstance(default, ProcessGroupHvd):
            default.shutdown()
        update(group)

    distributed_c10d._update_default_pg = update_default


def _allow_monitored_barrier() -> None:
    """PyTorch refuses it for every back end but Gloo."""
    refusing = distributed_c10d.monitored_barrier

    @functools.wraps(refusing)
    def monitored_barrier(
        group: Any = None, timeout: Any = None, wait_all_ranks: bool = False
    ) -> Any:
        chosen = distributed_c10d._world.default_pg if group is None else group
        if not isinstance(chosen, ProcessGroupHvd):
            return refusing(group, timeout, wait_all_ranks)
        return chosen.monitored_barrier(
            timedelta(seconds=timeout) if isinstance(timeout, float) else timeout
        )

    torch.distributed.monitored_barrier = distributed_c10d.monitored_barrier = monitored_barrier


def mend() -> None:
    if release(torch.__version__) < (2, 16):
        _allow_monitored_barrier()
    if release(torch.__version__) >= (2, 7):
        return
    for name in _METHODS:
        setattr(
            ProcessGroupHvd,
            name,
            _keeping_work(getattr(ProcessGroupHvd, name), name.endswith("_coalesced")),
        )
    # PyTorch would ask the C++ back ends for it, and this group has none.
    ProcessGroupHvd.group_name = property(ProcessGroupHvd.getGroupName)
    _shut_down_when_destroyed()
