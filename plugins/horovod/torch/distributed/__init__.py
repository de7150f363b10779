"""Registers "hvd" as a back end of torch.distributed. See docs/torch-distributed.md."""

import os
from collections.abc import Iterator
from typing import Any, NoReturn

import torch.distributed as dist
from torch.distributed.rendezvous import _rendezvous_handlers

from horovod.common import basics
from horovod.torch.distributed.group import BACKEND, ProcessGroupHvd
from horovod.torch.distributed.ordering import follow_callbacks


class _NoStore(dist.Store):
    """hvd needs no store, and PyTorch's own would listen on the network without a password."""

    def _refuse(self, *_: Any) -> NoReturn:
        raise ValueError(
            'only the back end "hvd" works without a store: set MASTER_ADDR and MASTER_PORT'
        )

    set = get = add = wait = check = compare_set = delete_key = num_keys = _refuse


_no_store = _NoStore()  # A global, because PyTorch does not keep the Python object alive.
_from_environment = _rendezvous_handlers["env"]


def _rendezvous(url: str, **options: Any) -> Iterator[tuple[dist.Store, int, int]]:
    """Fills in what torchrun would have set, where PyTorch would otherwise give up."""
    has_address = "MASTER_ADDR" in os.environ
    has_rank = "RANK" in os.environ or (has_address and "rank=" in url)
    if not has_rank and (not has_address or "HOROVOD_RANK" in os.environ):
        basics.init()
        os.environ.update(
            RANK=str(basics.rank()),
            WORLD_SIZE=str(basics.size()),
            LOCAL_RANK=str(basics.local_rank()),
            LOCAL_WORLD_SIZE=str(basics.local_size()),
        )
    if not has_address and basics.is_initialized():
        return iter([(_no_store, basics.rank(), basics.size())])
    return _from_environment(url, **options)


def _create_group(options: Any, _backend_options: Any) -> ProcessGroupHvd:
    basics.init()
    ranks = list(options.global_ranks_in_group) or list(range(options.group_size))
    if ranks[options.group_rank] != basics.rank() or max(ranks) >= basics.size():
        raise ValueError(
            f"torch.distributed takes this process for rank {ranks[options.group_rank]}, but its "
            f"launcher made it rank {basics.rank()} of {basics.size()}: use hvdrun or torchrun"
        )
    if ranks != sorted(ranks):
        raise NotImplementedError(f"a group's ranks must ascend, unlike {ranks}")
    follow_callbacks()
    is_default = not options.global_ranks_in_group
    return ProcessGroupHvd(options.group_id, ranks, is_default, options.timeout)


_rendezvous_handlers["env"] = _rendezvous
# Older versions of PyTorch would make a newly registered back end the default for its devices.
_defaults = dict(dist.Backend.default_device_backend_map)
dist.Backend.register_backend(BACKEND, _create_group, extended_api=True, devices=["cpu", "cuda"])
dist.Backend.default_device_backend_map.update(_defaults)
