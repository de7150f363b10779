"""Subsets of the ranks that run collectives among themselves."""

import itertools
import operator
import os
import sys
from collections.abc import Iterable
from typing import Any

from horovod.common.constants import (
    ADD_PROCESS_SET,
    FIND_PROCESS_SET,
    GLOBAL_SET_ID,
    NO_REDUCTION,
    REMOVE_PROCESS_SET,
)
from horovod.common.runtime import is_elastic, runtime


def is_mpi_communicator(value: object) -> bool:
    return hasattr(value, "Get_group")


def world_ranks(communicator: Any) -> list[int]:
    """The launcher's numbers for the members of an mpi4py communicator."""
    from mpi4py import MPI

    members = list(range(communicator.Get_size()))
    return list(MPI.Group.Translate_ranks(communicator.Get_group(), members, MPI.COMM_WORLD.group))


class ProcessSet:
    """Some ranks, given as numbers or as an mpi4py communicator.

    A set is usable once it has been passed to init() or add_process_set().
    """

    def __init__(self, ranks_or_comm: Iterable[int] | Any) -> None:
        self.process_set_id: int | None = None
        self.mpi_comm: Any = ranks_or_comm if is_mpi_communicator(ranks_or_comm) else None
        ranks = ranks_or_comm if self.mpi_comm is None else world_ranks(self.mpi_comm)
        try:
            self.ranks = sorted(operator.index(rank) for rank in ranks)
        except TypeError:
            raise ValueError(
                f"a process set takes a list of ranks or an mpi4py communicator, not {ranks!r}"
            ) from None

    def size(self) -> int | None:
        return None if self.process_set_id is None else len(self.ranks)

    def rank(self) -> int | None:
        """This process's position in the set."""
        if self.process_set_id is None:
            return None
        if not self.included():
            raise ValueError(f"rank {runtime.topology.rank} is not a member of {self}")
        return self.ranks.index(runtime.topology.rank)

    def included(self) -> bool | None:
        return None if self.process_set_id is None else runtime.topology.rank in self.ranks

    def __repr__(self) -> str:
        return (
            f"ProcessSet(process_set_id={self.process_set_id}, ranks={self.ranks}, "
            f"mpi_comm={self.mpi_comm})"
        )


global_process_set = ProcessSet([])
global_process_set.process_set_id = GLOBAL_SET_ID


class Registry:
    """The process sets of the current session, by id."""

    def __init__(self) -> None:
        self.sets: dict[int, ProcessSet] = {}
        self._dynamic = False

    def open(self, static_sets: Iterable[ProcessSet], dynamic: bool) -> None:
        global_process_set.ranks = list(range(runtime.topology.size))
        self.sets = {GLOBAL_SET_ID: global_process_set}
        self._dynamic = dynamic
        for process_set in static_sets:
            if process_set is not global_process_set:
                self.add(process_set, is_static=True)
        if is_elastic() and len(self.sets) > 1:
            self._keep_ranks_named()

    def _keep_ranks_named(self) -> None:
        """Has the rendezvous form no later generation that is too small for these sets."""
        count = 1 + max(it.ranks[-1] for it in self.sets.values() if it is not global_process_set)
        os.environ["HVD_RANKS_NEEDED"] = str(count)
        if runtime.topology.generation == 1 and runtime.topology.rank == 0 and not runtime.in_child:
            print(
                f"hvd: a process set names rank {count - 1}, so this elastic job never goes on "
                f"with fewer than {count} ranks. Ranks are numbered afresh after each change, and "
                "a set keeps its numbers, not its processes.",
                file=sys.stderr,
            )

    def close(self) -> None:
        for process_set in self.sets.values():
            if process_set is not global_process_set:
                process_set.process_set_id = None
        self.sets = {}

    def require_dynamic(self) -> None:
        if not runtime.started or not self._dynamic:
            raise ValueError(
                'to add or remove process sets, first call init(process_sets="dynamic"), '
                "or set HOROVOD_DYNAMIC_PROCESS_SETS=1 before init()"
            )

    def find(self, ranks: list[int]) -> ProcessSet | None:
        return next((known for known in self.sets.values() if known.ranks == ranks), None)

    def add(self, process_set: ProcessSet, is_static: bool = False) -> None:
        ranks, size = process_set.ranks, runtime.topology.size
        if not ranks or len(set(ranks)) < len(ranks) or ranks[0] < 0 or ranks[-1] >= size:
            raise ValueError(f"a process set needs distinct ranks from 0 to {size - 1}: {ranks}")
        # A job may shrink until a static set has all ranks. libhvd adds no such set, but finds one.
        has_all = (
            is_static and len(ranks) == size and is_elastic() and runtime.topology.generation > 1
        )
        if not has_all and (duplicate := self.find(ranks)):
            raise ValueError(f"a process set with these ranks exists already: {duplicate}")
        if runtime.in_child:  # A script that a loader's worker imports may make sets at its top.
            set_id = next(free for free in itertools.count() if free not in self.sets)
        else:
            arguments = None, GLOBAL_SET_ID, *NO_REDUCTION, 0, ranks
            kind = FIND_PROCESS_SET if has_all else ADD_PROCESS_SET
            set_id = runtime.session.run(kind, None, None, *arguments).value()
        process_set.process_set_id = set_id
        self.sets[set_id] = process_set

    def remove(self, process_set: ProcessSet) -> bool:
        set_id = process_set.process_set_id
        if set_id is None or set_id == GLOBAL_SET_ID or set_id not in self.sets:
            return False
        if not runtime.in_child:
            runtime.session.run(REMOVE_PROCESS_SET, None, None, None, set_id)
        self.sets.pop(set_id).process_set_id = process_set.process_set_id = None
        return True


registry = Registry()


def add_process_set(process_set: ProcessSet | Iterable[int]) -> ProcessSet:
    """Registers a set. All ranks must call this, members or not, in the same order."""
    registry.require_dynamic()
    if not isinstance(process_set, ProcessSet):
        process_set = ProcessSet(process_set)
    registry.add(process_set)
    return process_set


def remove_process_set(process_set: ProcessSet) -> bool:
    """The reverse of add_process_set(). False for the global set or an unregistered one."""
    registry.require_dynamic()
    return registry.remove(process_set)
