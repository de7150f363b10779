"""A job for processes that no launcher knows as ranks, such as those of mp.spawn().

They meet through PyTorch's store, and then set the variables that a launcher would have.
"""

import os
import secrets
import socket
from collections.abc import Callable, Mapping
from pathlib import Path

import torch.distributed as dist

from horovod.common import basics, launchers


def is_needed(size: int) -> bool:
    """Never for one process: beside a larger launch, that size is more likely a mistake."""
    return size > 1 and not basics.is_initialized() and launchers.job_size() not in (None, size)


def form(store: dist.Store, rank: int, size: int) -> Callable[[], None]:
    """Joins the job, and returns the function that leaves it."""
    # A store may outlive the group, and must not give a later one this job's values.
    meeting = dist.PrefixStore(f"hvd.{(store.add('hvd.arrivals', 1) - 1) // size}", store)
    if rank == 0:
        # The store has no password, so the token stays the one from ~/.hvd/key.
        meeting.set("job", f"torch.{secrets.token_hex(8)} {_machine()} {_own_name(store)}")
    job, machine, address = meeting.get("job").decode().split()
    meeting.add("elsewhere", int(machine != _machine()))
    if meeting.add("counted", 1) == size:
        meeting.set("one_machine", str(int(meeting.add("elsewhere", 0) == 0)))
    one_machine = meeting.get("one_machine") == b"1"

    changes: dict[str, str | None] = {"HOROVOD_RANK": str(rank), "HOROVOD_SIZE": str(size)}
    changes |= {"HVD_JOB_ID": job, "HOROVOD_LOCAL_SIZE": str(size) if one_machine else None}
    if is_supervised := launchers.SUPERVISED in launchers.present():
        changes |= dict.fromkeys(["HVD_WORKER_ID", "HOROVOD_GLOO_RENDEZVOUS_PORT"])
    if is_supervised or "HOROVOD_GLOO_RENDEZVOUS_ADDR" not in os.environ:
        changes["HOROVOD_GLOO_RENDEZVOUS_ADDR"] = None if one_machine else address
    before = {name: os.environ.get(name) for name in changes}

    def leave() -> None:
        basics.shutdown()
        _change_environment(before)

    _change_environment(changes)
    try:
        basics.init()
    except BaseException:
        leave()
        raise
    return leave


def _machine() -> str:
    """Processes can share an agent only if they see the same abstract sockets."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot}.{os.stat('/proc/self/ns/net').st_ino}.{socket.gethostname()}"


def _own_name(store: dist.Store) -> str:
    """For rank 0. The other ranks are known to reach the host of a TCPStore."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    host = getattr(store, "host", "localhost")
    return socket.gethostname() if host in ("localhost", "127.0.0.1") else host


def _change_environment(changes: Mapping[str, str | None]) -> None:
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
