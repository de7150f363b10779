"""The names that every framework's module offers. Adapters import them all."""

import atexit
import os
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

from horovod.common import _native, time_summary  # noqa: F401 (It follows each session.)
from horovod.common.constants import Adasum, Average, Max, Min, Product, Sum
from horovod.common.exceptions import HorovodInternalError
from horovod.common.process_sets import (
    ProcessSet,
    add_process_set,
    global_process_set,
    is_mpi_communicator,
    registry,
    remove_process_set,
    world_ranks,
)
from horovod.common.runtime import env_flag, is_elastic, runtime

__all__ = [
    "Adasum",
    "Average",
    "HorovodInternalError",
    "Max",
    "Min",
    "ProcessSet",
    "Product",
    "Sum",
    "add_process_set",
    "ccl_built",
    "cross_rank",
    "cross_size",
    "cuda_built",
    "ddl_built",
    "global_process_set",
    "gloo_built",
    "gloo_enabled",
    "init",
    "is_homogeneous",
    "is_initialized",
    "local_rank",
    "local_size",
    "mpi_built",
    "mpi_enabled",
    "mpi_threads_supported",
    "nccl_built",
    "rank",
    "remove_process_set",
    "rocm_built",
    "shutdown",
    "size",
    "start_timeline",
    "stop_timeline",
]


class _Settings(NamedTuple):
    ranks: Sequence[int] = ()
    static_sets: Sequence[ProcessSet] = ()
    dynamic_sets: bool = False
    timeline: bool = False


class _Lifecycle:
    """Starts and stops the session together with its process sets."""

    def __init__(self) -> None:
        self.settings = _Settings()
        self._lock = threading.RLock()

    def start(self, settings: _Settings) -> None:
        with self._lock:
            while not runtime.started:
                self.settings = settings
                runtime.start(settings.ranks)
                # Exit handlers run last in, first out, and shutdown() must precede the frameworks'.
                atexit.unregister(shutdown)
                atexit.register(shutdown)
                try:
                    registry.open(settings.static_sets, settings.dynamic_sets)
                except BaseException as error:
                    self.stop()
                    # A rank was lost while the sets were added, so there is a next generation.
                    if type(error) is not HorovodInternalError or not is_elastic():
                        raise

    def stop(self) -> None:
        with self._lock:
            runtime.stop()
            registry.close()

    def after_fork(self) -> None:
        """A fork server outlives an elastic job's changes, so each of its forks looks again."""
        if runtime.started:
            runtime.follow_parent()
            global_process_set.ranks = list(range(runtime.topology.size))


_lifecycle = _Lifecycle()
os.register_at_fork(after_in_child=_lifecycle.after_fork)


def init(comm: Any = None, process_sets: Sequence[ProcessSet] | str | None = None) -> None:
    """Joins the job, or becomes rank 0 of 1 if there is no launcher. Harmless if repeated.

    `comm` picks the launcher's ranks that take part: a list of them, or an mpi4py communicator.
    `process_sets` is the same list of ProcessSet on every rank, or "dynamic".

    A child process of a rank does not join: it only learns its parent's rank and size.
    """
    dynamic = isinstance(process_sets, str) and process_sets.lower() == "dynamic"
    given = [] if dynamic or process_sets is None else list(process_sets)
    static_sets = [item for item in given if isinstance(item, ProcessSet)]
    if len(static_sets) < len(given):
        raise ValueError(
            f'process_sets must be a list of ProcessSet or "dynamic", not {process_sets!r}'
        )
    if is_mpi_communicator(comm):
        comm = world_ranks(comm)
    ranks = [] if comm is None else list(comm)
    dynamic = dynamic or env_flag("HOROVOD_DYNAMIC_PROCESS_SETS")
    timeline = bool(os.environ.get("HOROVOD_TIMELINE"))
    _lifecycle.start(_Settings(ranks, static_sets, dynamic, timeline))


def shutdown() -> None:
    """Ends the job for all ranks. init() may follow."""
    _lifecycle.stop()


def init_again() -> None:
    """Repeats the last init() with its arguments."""
    _lifecycle.start(_lifecycle.settings)


def is_initialized() -> bool:
    return runtime.started


def size() -> int:
    return runtime.topology.size


def rank() -> int:
    return runtime.topology.rank


def local_size() -> int:
    return runtime.topology.local_size


def local_rank() -> int:
    return runtime.topology.local_rank


def cross_size() -> int:
    """The number of hosts that have this local rank."""
    return runtime.topology.cross_size


def cross_rank() -> int:
    """This host's position among those that have this local rank."""
    return runtime.topology.cross_rank


def is_homogeneous() -> bool:
    """Whether all hosts have the same number of ranks."""
    return bool(runtime.topology.is_homogeneous)


def _require_timeline() -> None:
    if not runtime.started or not _lifecycle.settings.timeline:
        raise ValueError("to control the timeline, set HOROVOD_TIMELINE=DYNAMIC and call init()")


def start_timeline(file_path: str | os.PathLike[str], mark_cycles: bool = False) -> None:
    _require_timeline()
    runtime.session.start_timeline(os.fsencode(os.path.abspath(file_path)), mark_cycles)


def stop_timeline() -> None:
    _require_timeline()
    runtime.session.stop_timeline()


def mpi_threads_supported() -> bool:
    raise ValueError("MPI is not enabled: hvd does not use it")


def mpi_enabled() -> bool:
    return False


def gloo_enabled() -> bool:
    return True


mpi_built = ddl_built = ccl_built = rocm_built = mpi_enabled
gloo_built = gloo_enabled


def cuda_built() -> bool:
    return _native.cuda_built()


def nccl_built() -> int:
    """The version code of the NCCL that the agent would load, or 0."""
    return _native.nccl_version()
