"""Registers "hvd" as a back end of torch.distributed. See docs/torch-distributed.md."""

import functools
import inspect
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d

from horovod.common import basics, rank_hooks
from horovod.torch.distributed import old_pytorch, own_job, renewal, stores
from horovod.torch.distributed.group import BACKEND, ProcessGroupHvd
from horovod.torch.distributed.ordering import follow_callbacks


def _create_group(options: Any, _backend_options: Any) -> ProcessGroupHvd:
    is_default = not options.global_ranks_in_group
    leave = None
    if is_default and own_job.is_needed(options.group_size):
        leave = own_job.form(options.store, options.group_rank, options.group_size)
    basics.init()
    ranks = list(options.global_ranks_in_group) or list(range(options.group_size))
    if ranks[options.group_rank] != basics.rank() or max(ranks) >= basics.size():
        raise ValueError(
            f"torch.distributed takes this process for rank {ranks[options.group_rank]}, but hvd "
            f"knows it as rank {basics.rank()} of {basics.size()}, from its launcher or an earlier "
            "init()"
        )
    if ranks != sorted(ranks):
        raise NotImplementedError(f"a group's ranks must ascend, unlike {ranks}")
    follow_callbacks()
    return ProcessGroupHvd(options.group_id, ranks, is_default, options.timeout, leave)


def _put_all_groups_on_hvd() -> None:
    """Every group is made by this helper, however the program has imported PyTorch's functions."""
    make = distributed_c10d._new_process_group_helper
    signature = inspect.signature(make)

    @functools.wraps(make)
    def make_on_hvd(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        if stores.means_hvd(call.arguments["backend"]):
            call.arguments["backend"] = dist.Backend(BACKEND)
            for name in call.arguments.keys() & {"backend_options", "pg_options"}:
                call.arguments[name] = None  # They are Gloo's or NCCL's.
        return make(*call.args, **call.kwargs)

    distributed_c10d._new_process_group_helper = make_on_hvd


# Older versions of PyTorch would make a newly registered back end the default for its devices.
_defaults = dict(dist.Backend.default_device_backend_map)
dist.Backend.register_backend(BACKEND, _create_group, extended_api=True, devices=["cpu", "cuda"])
dist.Backend.default_device_backend_map.update(_defaults)
stores.replace_rendezvous()
old_pytorch.mend()
renewal.follow_wrappers()
rank_hooks.confine_hvdruns_store()
if rank_hooks.puts_torch_on_hvd():
    _put_all_groups_on_hvd()
