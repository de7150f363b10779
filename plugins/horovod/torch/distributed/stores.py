"""The back end needs no store, so under hvdrun init_process_group() does not wait for one."""

import functools
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import parse_qsl, urlparse

import torch.distributed as dist
from torch.distributed.rendezvous import _rendezvous_handlers

from horovod.common import basics, children, launchers, rank_hooks
from horovod.common.runtime import runtime
from horovod.torch.distributed.group import BACKEND

_Meeting = Iterator[tuple[dist.Store, int, int]]
_from_environment = _rendezvous_handlers["env"]
_stores: list[dist.Store] = []  # PyTorch does not keep the Python objects alive.


def means_hvd(backend: str | None) -> bool:
    """Whether a group that asks for this, such as "cpu:gloo,cuda:nccl", is to be one of hvd's."""
    names = {part.rpartition(":")[2] for part in str(backend or "undefined").lower().split(",")}
    # A rank's helper, such as the process that writes checkpoints, can't join hvd's job.
    stands_in = rank_hooks.puts_torch_on_hvd() and not (
        runtime.in_child or children.find_parent_rank()
    )
    return names <= ({BACKEND, "gloo", "nccl", "undefined"} if stands_in else {BACKEND})


class _LazyStore(dist.Store):
    """Connects when it is first used. Without `connect`, it refuses."""

    def __init__(self, connect: Callable[[], _Meeting] | None) -> None:
        super().__init__()
        self._connect = connect
        _stores.append(self)

    @functools.cached_property
    def _store(self) -> dist.Store:
        if self._connect is None:
            raise ValueError(
                'only the back end "hvd" works without a store: set MASTER_ADDR and MASTER_PORT '
                "yourself"
            )
        return next(self._connect())[0]


def _forward(name: str) -> Callable[..., Any]:
    return lambda lazy, *arguments: getattr(lazy._store, name)(*arguments)


for _name in ("set", "get", "add", "wait", "check", "compare_set", "delete_key", "num_keys"):
    setattr(_LazyStore, _name, _forward(_name))


def _is_for_hvd() -> bool:
    """PyTorch does not tell a rendezvous which back end it is for."""
    callers = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    caller = next((each for each in callers if each.f_code.co_name == "init_process_group"), None)
    return caller is not None and means_hvd(caller.f_locals.get("backend"))


def _rendezvous(url: str, **options: Any) -> _Meeting:
    given = dict(parse_qsl(urlparse(url).query))
    size = given.get("world_size") or os.environ.get("WORLD_SIZE")
    is_whole_job = size is None or launchers.job_size() in (None, int(size))
    has_address = "MASTER_ADDR" in os.environ
    is_hvdruns = rank_hooks.is_hvdruns_launch() and (
        not has_address or os.environ.get("MASTER_PORT") == os.environ.get("HVD_MASTER_PORT")
    )
    if is_hvdruns and (is_whole_job or runtime.started) and _is_for_hvd():
        basics.init()
        is_served = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        connect = functools.partial(_from_environment, url, **options) if is_served else None
        place = int(given.get("rank", basics.rank())), int(given.get("world_size", basics.size()))
        return iter([(_LazyStore(connect), *place)])
    is_left_over = size == "1" and not given and launchers.job_size() != 1
    if is_left_over and _is_for_hvd():  # A container's default, which hides mpirun or srun.
        basics.init()
        runtime.export_for_pytorch()
        # Or libhvd would now take the variables for torchrun's.
        os.environ.pop("MASTER_ADDR", None)
        has_address = False
    # Under other launchers, fill in what torchrun would have set, where PyTorch would give up.
    has_rank = "RANK" in os.environ or (has_address and "rank" in given)
    if not has_rank and is_whole_job and (not has_address or "HOROVOD_RANK" in os.environ):
        basics.init()
        runtime.export_for_pytorch()
    if not has_address and basics.is_initialized():
        return iter([(_LazyStore(None), basics.rank(), basics.size())])
    return _from_environment(url, **options)


def replace_rendezvous() -> None:
    _rendezvous_handlers["env"] = _rendezvous
